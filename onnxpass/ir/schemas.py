"""What ONNX's operator schemas say, in the form that the IR asks for it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx
from onnx.defs import OpSchema

from onnxpass.ir.types import DType

# Settings that were renamed when they turned from an attribute into an input.
_RENAMED = {"Pad": {"value": "constant_value"}, "TopK": {"k": "K"}}


@dataclass(frozen=True)
class Signature:
    """One version of one op. Reading a schema's fields is slow, so they are copied here."""

    schema: OpSchema
    input_names: tuple[str, ...]
    input_types: tuple[str, ...]
    output_types: tuple[str, ...]
    variadic: bool
    dtypes: Mapping[str, frozenset[DType]]
    """The tensor dtypes that each entry of `input_types` and `output_types` allows."""
    attribute_kinds: Mapping[str, int]
    defaults: Mapping[str, Any]

    def input_type(self, slot: int) -> str:
        """The type variable of an input, such as "T"."""
        return self.input_types[min(slot, len(self.input_types) - 1)]

    def setting_name(self, setting: str) -> str:
        """What this version of the op calls a setting that other versions call `setting`."""
        for old, new in _RENAMED.get(self.schema.name, {}).items():
            if setting in (old, new):
                return old if old in self.attribute_kinds else new
        return setting


@functools.cache
def signature(op_type: str, domain: str, opset: int | None) -> Signature | None:
    """The op as it is defined at `opset`, or None if onnx does not know it there."""
    if opset is None:
        return None
    try:
        schema = onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    attributes: dict[str, Any] = schema.attributes
    types = {parameter.type_str for parameter in [*schema.inputs, *schema.outputs]}
    return Signature(
        schema,
        tuple(parameter.name for parameter in schema.inputs),
        tuple(parameter.type_str for parameter in schema.inputs),
        tuple(parameter.type_str for parameter in schema.outputs),
        schema.max_input > len(schema.inputs),
        {name: _tensor_dtypes(allowed.get(name, [name])) for name in types},
        {name: int(attribute.type) for name, attribute in attributes.items()},
        {
            name: plain_value(attribute.default_value)
            for name, attribute in attributes.items()
            if attribute.default_value.type
        },
    )


def plain_value(attribute: onnx.AttributeProto) -> Any:
    """An attribute's value, with tuples for lists and text for bytes."""
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, list):
        return tuple(map(_text, value)) if attribute.type == attribute.STRINGS else tuple(value)
    return _text(value) if isinstance(value, bytes) else value


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _tensor_dtypes(type_names: Any) -> frozenset[DType]:
    names = (name[len("tensor(") : -1] for name in type_names if name.startswith("tensor("))
    numbers = (onnx.TensorProto.DataType.Value(name.upper()) for name in names)
    return frozenset(DType(number) for number in numbers if number <= max(DType))
