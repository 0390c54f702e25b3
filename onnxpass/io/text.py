"""Writing the text formats. Each text is read back, so none is written that means another model."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message

from onnxpass.errors import FileError, OnnxpassWarning
from onnxpass.io.read import parse_proto
from onnxpass.ir.tensors import Tensor
from onnxpass.ir.types import DType

# Fields that do not change what a model computes. ONNX's text syntax lacks most of them.
_NOTES = frozenset(
    {
        "configuration",
        "denotation",
        "device_configurations",
        "doc_string",
        "metadata_props",
        "quantization_annotation",
    }
)
# A size that no tensor has, which marks the stand-ins in the printer's text.
_MARKER = 7 << 60


def to_text_format(proto: onnx.ModelProto, form: str, path: Path) -> bytes:
    """`proto` in one of onnx's text formats. `path` is for the messages."""
    way_out = "Save it as .onnx, which holds everything."
    try:
        if form == "onnxtxt":
            data = _onnx_text(proto).encode()
        else:
            data = onnx.serialization.registry.get(form).serialize_proto(proto)
        again = parse_proto(data, "the text", form)
    except (FileError, ValueError, TypeError) as error:
        cause = "a string that is not UTF-8" if isinstance(error, UnicodeError) else "this model"
        cause = _first_sparse(proto) or cause
        raise FileError(f"cannot write {path}: {form} cannot hold {cause}. {way_out}") from error
    if lost := _first_difference(proto, again, ignoring=_NOTES):
        raise FileError(f"cannot write {path}: {form} cannot hold the model's {lost}. {way_out}")
    if form == "onnxtxt" and _first_difference(proto, again, ignoring=frozenset()):
        message = (
            ".onnxtxt holds no doc strings or metadata below the model's own; "
            ".onnx, .json and .textproto hold everything"
        )
        warnings.warn(message, OnnxpassWarning, stacklevel=2)
    return data


def _onnx_text(proto: onnx.ModelProto) -> str:
    """onnx prints "..." for complex and packed data, which its parser can read all the same.

    So each such tensor is printed as a stand-in with the same numbers, and gets its type back.
    """
    types: dict[str, str] = {}
    printed = onnx.ModelProto()
    printed.CopyFrom(proto)
    for tensor in [item for _, item in _fields(printed) if isinstance(item, onnx.TensorProto)]:
        if not tensor.external_data and (numbers := _stored_numbers(Tensor(tensor))) is not None:
            stand_in = onnx.helper.make_tensor(
                tensor.name, DType.of(numbers.dtype), numbers.shape, numbers
            )
            stand_in.dims[:] = [_MARKER + len(types)]
            types[_type_text(stand_in)] = _type_text(tensor)
            tensor.CopyFrom(stand_in)
    text = onnx.printer.to_text(printed)
    for stand_in_type, own_type in types.items():
        text = text.replace(stand_in_type, own_type)
    return text


def _stored_numbers(tensor: Tensor) -> np.ndarray[Any, Any] | None:
    """What a TensorProto's typed field holds for a tensor, if the printer fails at it."""
    if tensor.dtype in (DType.COMPLEX64, DType.COMPLEX128):
        return tensor.array.ravel().view(tensor.array.real.dtype)
    if tensor.dtype is DType.STRING and not tensor.size:  # It would lack its opening brace.
        return np.zeros(0, np.int32)
    if tensor.dtype.bits >= 8:
        return None
    if 8 % tensor.dtype.bits:  # These are packed in raw data only.
        return tensor.array.ravel().view(np.uint8).astype(np.int32)
    return np.frombuffer(b"".join(tensor.chunks()), np.uint8).astype(np.int32)


def _type_text(tensor: onnx.TensorProto) -> str:
    name = onnx.TensorProto.DataType.Name(tensor.data_type).lower()
    return f"{name}[{','.join(map(str, tensor.dims))}]" if tensor.dims else name


def _first_sparse(proto: onnx.ModelProto) -> str | None:
    return "a sparse tensor" if any("sparse" in place for place, _ in _fields(proto)) else None


def _first_difference(old: Message, new: Message, ignoring: frozenset[str]) -> str | None:
    """The place of the first field that differs, such as "graph.node[3].input[0]"."""
    for a, b in itertools.zip_longest(_fields(old, ignoring), _fields(new, ignoring)):
        if a is None or b is None or (a[0], _comparable(a[1])) != (b[0], _comparable(b[1])):
            return str((a or b)[0])
    return None


def _fields(
    message: Message, ignoring: frozenset[str] = frozenset(), path: str = ""
) -> Iterator[tuple[str, Any]]:
    """Each tensor and each plain value that is set, with its place."""
    for field, value in message.ListFields():
        is_set = value or field.containing_oneof  # A dim of size 0 differs from one of no size.
        if field.name in ignoring or not is_set:
            continue
        is_single = isinstance(value, Message | str | bytes | int | float)
        for index, item in enumerate([value] if is_single else value):
            place = path + field.name if is_single else f"{path}{field.name}[{index}]"
            if isinstance(item, Message) and not isinstance(item, onnx.TensorProto):
                if field.name == "shape":  # An empty shape is a scalar's, and none is no rank.
                    yield place, True
                yield from _fields(item, ignoring, f"{place}.")
            else:
                yield place, item


def _comparable(item: Any) -> object:
    """A form in which equal contents are equal, however they are stored. So are all NaNs."""
    if not isinstance(item, onnx.TensorProto):
        return repr(item)
    tensor = Tensor(item)
    if item.external_data:
        return item.name, tensor.type, list(item.external_data)
    if tensor.dtype in (DType.FLOAT32, DType.FLOAT64):
        array = tensor.array
        tensor = Tensor(np.where(np.isnan(array), np.nan, array))
    return item.name, tensor.digest
