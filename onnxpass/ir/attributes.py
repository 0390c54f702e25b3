"""Attribute values as the IR holds them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from onnxpass.errors import UsageError, did_you_mean
from onnxpass.ir.schemas import Signature
from onnxpass.ir.tensors import Tensor

_CONSTANT_DTYPES = {"float": np.float32, "int": np.int64, "string": object}
_FIELDS: dict[type, tuple[str, str]] = {
    float: ("f", "floats"),
    int: ("i", "ints"),
    str: ("s", "strings"),
    Tensor: ("t", "tensors"),
    onnx.SparseTensorProto: ("sparse_tensor", "sparse_tensors"),
    onnx.TypeProto: ("tp", "type_protos"),
}
_KINDS: dict[str, Any] = {
    "f": AttributeProto.FLOAT,
    "i": AttributeProto.INT,
    "s": AttributeProto.STRING,
    "t": AttributeProto.TENSOR,
    "g": AttributeProto.GRAPH,
    "tp": AttributeProto.TYPE_PROTO,
} | {
    field: AttributeProto.AttributeType.Value(field.upper())
    for field in (
        "floats",
        "ints",
        "strings",
        "tensors",
        "graphs",
        "type_protos",
        "sparse_tensor",
        "sparse_tensors",
    )
}


@dataclass(frozen=True)
class AttributeRef:
    """In a function, an attribute that takes its value from the call's attribute `name`."""

    name: str
    kind: int


def constant_tensor(attributes: Mapping[str, Any]) -> Tensor | None:
    """The value of a Constant node, unless it is sparse or comes from a caller."""
    for name, value in attributes.items():
        if isinstance(value, Tensor):
            return value
        dtype = _CONSTANT_DTYPES.get(name.removeprefix("value_").removesuffix("s"))
        if dtype and not isinstance(value, AttributeRef):
            return Tensor(np.array(value, dtype))
    return None


def normalize_attribute(known: Signature | None, name: str, value: Any) -> Any:
    """`value` as it would be read back from a file, as the kind that the schema asks for."""
    if value is None or isinstance(value, AttributeRef):
        return value
    kind = None
    if known is not None:
        if name not in known.attribute_kinds:
            hint = did_you_mean(name, known.attribute_kinds)
            raise UsageError(f"{known.schema.name} has no attribute {name!r} at this opset.{hint}")
        kind = known.attribute_kinds[name]
    try:
        return _convert(value, kind)
    except (TypeError, ValueError, OverflowError) as error:
        wanted = AttributeProto.AttributeType.Name(kind or 0).lower()
        raise UsageError(f"attribute {name!r} takes {wanted}, not {value!r}") from error


def attribute_to_proto(
    proto: AttributeProto,
    name: str,
    value: Any,
    kind: int | None,
    write_other: Callable[[Any, Any], None] | None = None,
) -> None:
    """Fill `proto`. `kind` settles an empty list, and `write_other` fills tensors and graphs."""
    proto.name = name
    if isinstance(value, AttributeRef):
        proto.ref_attr_name, proto.type = value.name, value.kind  # type: ignore[assignment]
        return
    items = value if isinstance(value, tuple) else (value,)
    if not items:
        proto.type = kind or AttributeProto.INTS  # type: ignore[assignment]
        return
    is_float = any(isinstance(item, float) for item in items)
    single, many = _FIELDS.get(float if is_float else type(items[0]), ("g", "graphs"))
    field = many if isinstance(value, tuple) else single
    proto.type = _KINDS[field]
    if single in ("f", "i", "s"):
        if single == "s":
            items = tuple(item.encode(errors="surrogateescape") for item in items)
        getattr(proto, many).extend(items) if field == many else setattr(proto, single, items[0])
        return
    for item in items:
        target = getattr(proto, many).add() if field == many else getattr(proto, single)
        if write_other and single in ("t", "g"):
            write_other(target, item)
        else:
            target.CopyFrom(item.to_proto() if isinstance(item, Tensor) else item)


def _convert(value: Any, kind: int | None) -> Any:
    match kind:
        case AttributeProto.FLOAT:
            return float(np.float32(value))
        case AttributeProto.INT if int(value) == value and -(2**63) <= value < 2**63:
            return int(value)
        case AttributeProto.STRING if isinstance(value, str):
            return value
        case AttributeProto.INT | AttributeProto.STRING:
            raise TypeError
        case AttributeProto.TENSOR:
            return value if isinstance(value, Tensor) else Tensor(value)
        case AttributeProto.FLOATS:
            return tuple(_convert(item, AttributeProto.FLOAT) for item in value)
        case AttributeProto.INTS:
            return tuple(_convert(item, AttributeProto.INT) for item in value)
        case AttributeProto.STRINGS if not isinstance(value, str):
            return tuple(_convert(item, AttributeProto.STRING) for item in value)
    if isinstance(value, list | tuple):
        return tuple(_convert(item, None) for item in value)
    if isinstance(value, np.ndarray | onnx.TensorProto):
        return Tensor(value)
    if isinstance(value, float | np.floating):
        return _convert(value, AttributeProto.FLOAT)
    return int(value) if isinstance(value, int | np.integer) else value
