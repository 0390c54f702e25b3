"""Names, types, attributes and nodes as ONNX's text syntax spells them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx

from onnxpass import dims
from onnxpass.errors import printable
from onnxpass.ir.attributes import AttributeRef
from onnxpass.ir.graph import Graph, Node
from onnxpass.ir.tensors import Tensor
from onnxpass.ir.types import DType, TensorType, Type, type_from_proto

MOST_ELEMENTS = 16
"""The data of larger tensors is neither read nor shown."""

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def quoted(text: str) -> str:
    """A string literal, in which control characters are spelled out."""
    return '"' + printable(re.sub(r'(["\\])', r"\\\1", text)) + '"'


def name_text(name: str) -> str:
    """A name, in quotes unless it is an identifier."""
    return name if _IDENTIFIER.fullmatch(name) else quoted(name)


def op_name(node: Node) -> str:
    """A node's op, with its domain unless that is the standard one."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def type_text(kind: Type | None) -> str:
    """A type as a declaration spells it."""
    if kind is None:
        return ""
    if isinstance(kind, TensorType):
        dtype = _dtype_text(kind.dtype)
        if kind.shape is None:
            return f"{dtype}[]"
        return f"{dtype}[{','.join(map(_dim_text, kind.shape))}]" if kind.shape else dtype
    field = kind.proto.WhichOneof("value") or ""
    inner = getattr(kind.proto, field)
    if keyword := {"sequence_type": "seq", "optional_type": "optional"}.get(field):
        return f"{keyword}({type_text(type_from_proto(inner.elem_type))})"
    if field == "map_type":
        values = type_text(type_from_proto(inner.value_type))
        return f"map({_dtype_text(DType(inner.key_type))}, {values})"
    return str(kind)


def data_text(tensor: Tensor | onnx.SparseTensorProto) -> str:
    """The elements of a small tensor, in braces."""
    if not isinstance(tensor, Tensor) or tensor.size > MOST_ELEMENTS:
        return "{...}"
    array = tensor.array.ravel()
    items = array.astype(int) if tensor.dtype is DType.BOOL else array
    return "{" + ", ".join(quoted(i) if isinstance(i, str) else str(i) for i in items) + "}"


def stored_type(tensor: Tensor | onnx.SparseTensorProto) -> TensorType:
    """The type of a dense or sparse tensor."""
    if isinstance(tensor, Tensor):
        return tensor.type
    return TensorType(DType(tensor.values.data_type), tuple(tensor.dims))


def attribute_text(value: Any, body_text: Callable[[Graph], str] = lambda _: "{...}") -> str:
    """The value of an attribute."""
    match value:
        case tuple():
            return f"[{', '.join(attribute_text(item, body_text) for item in value)}]"
        case str():
            return quoted(value)
        case float():
            return str(np.float32(value))
        case Graph():
            return body_text(value)
        case AttributeRef():
            return f"@{name_text(value.name)}"
        case Tensor() | onnx.SparseTensorProto():
            return f"{type_text(stored_type(value))} {data_text(value)}"
        case onnx.TypeProto():
            return type_text(type_from_proto(value))
    return str(value)


def attributes_text(
    attributes: Iterable[tuple[str, Any]], body_text: Callable[[Graph], str]
) -> str:
    """A list of attributes, each with its kind where the value does not show that."""
    return ", ".join(
        f"{name_text(name)}{_kind_text(value)} = {attribute_text(value, body_text)}"
        for name, value in attributes
    )


def _kind_text(value: Any) -> str:
    if isinstance(value, AttributeRef):
        return f": {onnx.AttributeProto.AttributeType.Name(value.kind).lower()}"
    if isinstance(value, onnx.TypeProto):
        return ": type_proto"
    return ": ints" if value == () else ""


def _dtype_text(dtype: DType) -> str:
    return onnx.TensorProto.DataType.Name(dtype).lower()


def _dim_text(dim: dims.Dim) -> str:
    if isinstance(dim, int):
        return str(dim)
    return name_text(str(dim)) if dims.is_named(dim) else "?"
