"""Stating a node of one opset in the form that another gives the same op.

Most versions of an op differ in form alone: an attribute becomes an input, or a new one appears
whose default is the old behaviour. The schemas tell that much. Where the meaning changes as well,
the op has an adapter.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx

from onnxpass import Builder, DType, Node, OtherType, Value
from onnxpass_passes.legalize.building import fits_float_attribute


class NoEqualError(Exception):
    """Why a node cannot be stated at the opset wanted. A decomposition may still help."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        super().__init__(reason)
        self.node = node


@dataclass(frozen=True)
class OldNode:
    """A node as its former opset defined it, in a model that is now at the new one."""

    node: Node
    version: int
    input_names: tuple[str, ...]
    defaults: dict[str, Any]

    @classmethod
    def of(cls, node: Node) -> OldNode:
        """Remember what `node` means. Call it before the opset changes."""
        known, version = node.signature, node.graph.opsets[node.domain]
        if known is None:
            return cls(node, version, (), {})
        return cls(node, version, known.input_names, dict(known.defaults))

    @property
    def x(self) -> Value:
        """The first operand."""
        return self.node.operands[0]

    def get(self, attribute: str, default: Any = None) -> Any:
        """An attribute, or its default at the former opset."""
        return self.node.attributes.get(attribute, self.defaults.get(attribute, default))

    def restated(self, b: Builder, *inputs: Any, op_type: str = "", **changes: Any) -> Node:
        """The node at the new opset: itself, if it is the same there.

        Args:
            inputs: Other operands than its own.
            op_type: Another op than its own.
            changes: Other attributes than its own. None removes one.
        """
        node, op_type = self.node, op_type or self.node.op_type
        schema = schema_at(op_type, node.domain, b.graph.opsets[node.domain])
        if schema is None:
            raise NoEqualError("that opset has no such op")
        operands, settings = list(inputs or node.inputs), {**node.attributes, **changes}
        if len(operands) > schema.max_input:
            settings |= self._inputs_as_attributes(schema, operands)
            del operands[schema.max_input :]
        settings = {
            name: value
            for name, value in settings.items()
            if value is not None and self._has_place(schema, name, value)
        }
        if not node.domain and b.opset < _NEGATIVE_AXES <= self.version:
            settings = _with_positive_axes(node, settings)
        _require_choices(op_type, settings, b.opset)
        _require_kinds(node, schema)
        count = max(slot + 1 for slot, value in enumerate(node.outputs) if value)
        if count > schema.max_output:
            raise NoEqualError(f"the op has no result {count - 1} there")
        has_same_inputs = list(map(id, operands)) == list(map(id, node.inputs))
        is_same = has_same_inputs and (op_type, settings) == (node.op_type, node.attributes)
        if is_same and node.output_count <= schema.max_output and _are_known(schema, settings):
            return node
        if node.bodies or node.has_references:
            raise NoEqualError("its form differs there")
        outputs = min(node.output_count, schema.max_output)
        return b.node(op_type, *operands, outputs=outputs, domain=node.domain, **settings)

    def _inputs_as_attributes(self, schema: Any, operands: Sequence[Any]) -> dict[str, Any]:
        settings = {}
        for name, value in list(zip(self.input_names, operands, strict=False))[schema.max_input :]:
            if value is None or value.shape == (0,):
                continue
            if (array := value.array) is None:
                raise NoEqualError(f"its {name} must be a constant there")
            attribute = schema.attributes.get(_FORMER_NAMES.get(name, name))
            kind = attribute and attribute.type.name
            if kind == "FLOAT" and not fits_float_attribute(array):
                raise NoEqualError(f"an attribute would round its {name}")
            is_single = kind in ("FLOAT", "INT")
            setting = array.item() if is_single else tuple(array.ravel().tolist())
            settings[attribute.name if attribute else name] = setting
        return settings

    def _has_place(self, schema: Any, name: str, value: Any) -> bool:
        """Whether a setting is kept. One that the opset lacks must make no difference."""
        inputs = (_FORMER_NAMES.get(parameter.name, parameter.name) for parameter in schema.inputs)
        if name in schema.attributes or name in inputs:
            return True
        if value == self.defaults.get(name) or (name in _IDLE and _IDLE[name](self.node, value)):
            return False
        raise NoEqualError(f"the op has no {name}={value!r} there")


Adapter: TypeAlias = Callable[[Builder, OldNode], Node | Sequence[Value | None]]
"""Builds a node anew at the new opset, and returns the new node or its new results."""


def schema_at(op_type: str, domain: str, version: int) -> onnx.defs.OpSchema | None:
    """An op as this opset defines it, unless it lacks the op or has withdrawn it."""
    if not onnx.defs.has(op_type, version, domain):
        return None
    schema = onnx.defs.get_schema(op_type, version, domain)
    return None if schema.deprecated else schema


_NEGATIVE_AXES = 11
"""The first opset in which axes may count from the back."""

# Inputs that had another name while they were attributes.
_FORMER_NAMES = {"constant_value": "value", "K": "k"}

# Values that an attribute gained later than the attribute itself, with the opset.
_LATER_CHOICES = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    ("ScatterElements", "reduction", "max"): 18,
    ("ScatterElements", "reduction", "min"): 18,
    ("ScatterND", "reduction", "max"): 18,
    ("ScatterND", "reduction", "min"): 18,
}


def _are_known(schema: onnx.defs.OpSchema, settings: dict[str, Any]) -> bool:
    return all(name in schema.attributes for name in settings)


def _is_float8_free(node: Node, _: Any) -> bool:
    target = node.attributes.get("to") or node.attributes.get("output_dtype")
    types = [DType(target)] if target else [value.dtype for value in node.operands[1:]]
    return all(dtype and not (dtype.is_float and dtype.bits <= 8) for dtype in types)


def _has_one_scale(node: Node, _: Any) -> bool:
    is_quantizer = node.is_op("QuantizeLinear", "DequantizeLinear")
    return is_quantizer and node.operands[1].shape in ((), (1,))


def _has_axes(node: Node, _: Any) -> bool:
    axes = node.input(1)
    return bool(axes and axes.shape and isinstance(axes.shape[0], int) and axes.shape[0])


def _is_implied_type(node: Node, dtype: Any) -> bool:
    source = node.input(2 if node.is_op("QuantizeLinear") else 1)
    return bool(dtype == (source.dtype if source else DType.UINT8))


# By setting: whether it makes no difference to a node, although it is not the default.
_IDLE: dict[str, Callable[[Node, Any], bool]] = {
    "axis": _has_one_scale,
    "consumed_inputs": lambda node, _: True,
    "dilations": lambda node, steps: set(steps) == {1},
    "is_test": lambda node, _: True,
    "noop_with_empty_axes": _has_axes,
    "output_dtype": _is_implied_type,
    "output_sequence": lambda node, _: True,
    "precision": lambda node, dtype: dtype == node.operands[0].dtype == node.operands[1].dtype,
    "round_mode": _is_float8_free,
    "saturate": _is_float8_free,
    "sorted": lambda node, _: node.is_op("TopK"),
    "stash_type": lambda node, _: node.operands[0].dtype.bits >= 32,
    "steps": lambda node, steps: set(steps) == {1},
    "storage_order": lambda node, _: len(node.results) == 1,
}


def _with_positive_axes(node: Node, settings: dict[str, Any]) -> dict[str, Any]:
    def positive(axis: int) -> int:
        if axis >= 0 or (axis == -1 and node.is_op("OneHot", "TopK")):
            return axis
        if (rank := node.operands[0].rank) is None or node.bodies:
            raise NoEqualError("it counts axes from the back, and the rank is not known")
        added = len(settings["axes"]) if node.is_op("Unsqueeze") else int(node.is_op("OneHot"))
        return axis + rank + added

    changed = dict(settings)
    for name, setting in settings.items():
        if name == "axis" and isinstance(setting, int):
            changed[name] = positive(setting)
        elif name.endswith("axes") and isinstance(setting, tuple):
            changed[name] = tuple(map(positive, setting))
    if node.is_op("Squeeze", "Unsqueeze") and "axes" in changed:
        # The inference of those opsets takes them to be in order.
        changed["axes"] = tuple(sorted(changed["axes"]))
    return changed


def _require_choices(op_type: str, settings: dict[str, Any], version: int) -> None:
    for name, value in settings.items():
        if isinstance(value, str) and version < _LATER_CHOICES.get((op_type, name, value), 0):
            raise NoEqualError(f"the op has no {name}={value!r} there")


def _require_kinds(node: Node, schema: onnx.defs.OpSchema) -> None:
    """Control flow is not probed, so the types that pass through it are checked here."""
    allowed = " ".join(t for c in schema.type_constraints for t in c.allowed_type_strs)
    returned = [output.value for body in node.bodies for output in body.outputs]
    for value in (*node.operands, *returned) if node.bodies else ():
        if isinstance(value.type, OtherType):
            spelled = "optional(" if value.type.proto.HasField("optional_type") else "seq("
        else:
            spelled = f"tensor({onnx.TensorProto.DataType.Name(value.dtype).lower()})"
        if spelled not in allowed and (value.dtype or isinstance(value.type, OtherType)):
            raise NoEqualError(f"{value.type} cannot pass through it there")
