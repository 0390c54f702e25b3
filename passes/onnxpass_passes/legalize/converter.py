"""onnx's version converter, applied to one node at a time.

Given a whole model it drops functions and metadata, and does not say which node it fails on.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import inliner, version_converter
from onnx.defs import OpSchema

from onnxpass import (
    Builder,
    DType,
    InvalidModelError,
    Model,
    Node,
    Output,
    PassError,
    RunError,
    Runner,
    Tensor,
    TensorType,
    Type,
    Value,
    oldest_ir_version,
)

Recipe: TypeAlias = Callable[[Builder, Node], tuple[Node, Sequence[Value]]]
"""Builds a node anew. Returns the new node that takes its name, and the new results."""

FROM_CALLER = "an attribute comes from the function's caller. Run inline_functions first."

_SETTING_ELEMENTS = 64
"""A constant up to this size may be a setting that an older opset holds in an attribute."""
_BROADCASTING_OPSET = 8
"""Before this opset, how an op converts depends on the sizes of its operands."""
_WIDENED = {"BatchNormalization": 9, "Identity": 1, "LpPool": 11, "Pow": 7}
"""Ops that onnx cannot convert down, though since that opset they have only gained options."""
_NEW_MEANING = frozenset({"DFT", "GridSample", "GroupNormalization", "RoiAlign", "Split"})
"""Ops of which a node that keeps its form may still need changes."""
_CONVERTER_ERRORS = (
    RuntimeError,
    ValueError,
    IndexError,
    version_converter.ConvertError,
    onnx.shape_inference.InferenceError,
)


class ConversionError(Exception):
    """Why a node has no equal at the opset wanted."""


class NodeConverter:
    """Works out how nodes change on the way to one opset. Nodes that are alike share the work."""

    def __init__(self, version: int, convert_model: Callable[[Model, int], None]) -> None:
        self._version, self._convert_model = version, convert_model
        self._recipes: dict[tuple[object, ...], Recipe | None] = {}

    def recipe(self, node: Node) -> Recipe | None:
        """How to build `node` anew, or None if it can stay as it is."""
        old, new = node.signature, schema_at(node.op_type, self._version)
        if old is None:
            raise ConversionError(f"opset {node.graph.opsets.get('')} has no such op")
        if new is not None and new.since_version == old.schema.since_version:
            return None
        if node.bodies or node.has_references or node.is_op("Constant"):
            _require_same_form(node, old.schema, new)
            return None
        operands = [self._outline(node, value) for value in node.inputs]
        key = (
            node.op_type,
            node.graph.opsets[""],
            *(_hashable(item) for pair in node.attributes.items() for item in pair),
            *map(_hashable, operands),
            *(value is None for value in node.outputs),
        )
        if key not in self._recipes:
            self._recipes[key] = self._convert(node, operands)
        return self._recipes[key]

    def _outline(self, node: Node, value: Value | None) -> Tensor | Type | None:
        """As little of an operand as the converter needs, so that more nodes are alike."""
        if value is None:
            return None
        tensor, source = value.constant, node.graph.opsets[""]
        if tensor and self._version < source and tensor.size <= _SETTING_ELEMENTS:
            return tensor
        if value.shape is None or min(source, self._version) < _BROADCASTING_OPSET:
            return value.type or TensorType(DType.UNDEFINED)
        return TensorType.of(value.dtype, [None] * len(value.shape))

    def _convert(self, node: Node, operands: Sequence[Tensor | Type | None]) -> Recipe | None:
        model = _isolate(node, operands)
        was_valid, was_runnable = _checker_fault(model) is None, load_fault(model) is None
        if schema_at(node.op_type, self._version) is None:
            self._spell_out(model)
        elif self._version < model.opset and self._version >= _WIDENED.get(node.op_type, math.inf):
            _relabel(model, self._version)
        else:
            _run_onnx_converter(model, self._version)
        if was_valid and (fault := _checker_fault(model)):
            raise ConversionError(fault)
        if was_runnable and (fault := load_fault(model)):
            raise ConversionError(f"{fault}. Choose another opset.")
        return None if _is_same(node, model) else functools.partial(_splice, model)

    def _spell_out(self, model: Model) -> None:
        """Replace an op that the opset lacks, such as Gelu, by its definition in simpler ops."""
        [op_type] = model.op_counts()
        with contextlib.suppress(*_CONVERTER_ERRORS):
            model.transform_proto(
                lambda proto: inliner.inline_selected_functions(
                    proto, [("", op_type)], inline_schema_functions=True
                )
            )
        if any(node.op_type == op_type or node.bodies for node in model.walk()):
            raise ConversionError("that opset has no such op")
        try:
            self._convert_model(model, self._version)
        except PassError as error:
            raise ConversionError("that opset has no such op, nor all that defines it") from error


def schema_at(op_type: str, version: int) -> OpSchema | None:
    """A standard op as this opset defines it."""
    return onnx.defs.get_schema(op_type, version) if onnx.defs.has(op_type, version) else None


def load_fault(model: Model) -> str | None:
    """Why onnxruntime cannot load `model`."""
    try:
        Runner(model).open_session()
    except RunError as error:
        return str(error)
    return None


def _run_onnx_converter(model: Model, version: int) -> None:
    try:
        model.transform_proto(lambda proto: version_converter.convert_version(proto, version))
    except _CONVERTER_ERRORS as error:
        reason = re.sub(r"^.*?Assertion `.*?` failed: ", "", " ".join(str(error).split()))
        raise ConversionError(f"onnx's converter says: {reason}") from error


def _relabel(model: Model, version: int) -> None:
    """Call the node one of an older opset, without the newer attributes that change nothing."""
    [node] = model.graph.nodes
    schema, defaults = schema_at(node.op_type, version), node.signature and node.signature.defaults
    for name, value in node.attributes.items():
        if schema and defaults and name not in schema.attributes and defaults.get(name) == value:
            node.set_attribute(name, None)
    model.opsets = {"": version}


def _checker_fault(model: Model) -> str | None:
    try:
        model.to_proto()
    except InvalidModelError as error:
        return str(error)
    return None


def _require_same_form(node: Node, old: OpSchema, new: OpSchema | None) -> None:
    """Check a node that cannot be taken out of its graph: it has to be valid as it stands."""
    if new is None:
        raise ConversionError("that opset has no such op")
    forms = [
        (
            [port.name for port in schema.inputs[: node.input_count]],
            {name: setting.default_value for name, setting in schema.attributes.items()},
        )
        for schema in (old, new)
    ]
    (old_inputs, old_defaults), (new_inputs, new_defaults) = forms
    changed = (old_defaults.get(name) != new_defaults.get(name) for name in node.attributes)
    if old_inputs != new_inputs or any(changed) or node.op_type in _NEW_MEANING:
        raise ConversionError(FROM_CALLER if node.has_references else "its form differs there")


def _isolate(node: Node, operands: Sequence[Tensor | Type | None]) -> Model:
    """A model of this node alone, whose operands are named by their slots."""
    model = Model(node.graph.opsets[""])
    model.ir_version = oldest_ir_version(max(model.opset, 21))
    graph = model.graph
    inputs = [
        graph.add_source(_slot_name(slot), initializer=item, declared=item.type.to_proto())
        if isinstance(item, Tensor)
        else graph.add_input(_slot_name(slot), item)
        if item
        else None
        for slot, item in enumerate(operands)
    ]
    names = [f"result{slot}" if value else None for slot, value in enumerate(node.outputs)]
    results = graph.add_node(node.op_type, inputs, node.attributes, names).results
    graph.set_outputs([Output(value.name, value) for value in results])
    return model


def _is_same(node: Node, converted: Model) -> bool:
    first, *others = converted.graph.nodes
    slots = [value and _slot_name(slot) for slot, value in enumerate(node.inputs)]
    return (
        not others
        and first.op_type == node.op_type
        and [value and value.name for value in first.inputs] == slots
        and first.attributes.keys() == node.attributes.keys()
        and all(_hashable(v) == _hashable(node.attributes[k]) for k, v in first.attributes.items())
    )


def _splice(converted: Model, b: Builder, node: Node) -> tuple[Node, list[Value]]:
    operands = {_slot_name(slot): value for slot, value in enumerate(node.inputs)}
    copies: dict[Value, Value] = {}

    def copy(value: Value) -> Value:
        return copies.get(value) or operands.get(value.name) or b.constant(value.constant)

    made = []
    for inner in converted.graph.nodes:
        if not inner.is_op("Constant") or inner.output.is_output:
            inputs = [value and copy(value) for value in inner.inputs]
            names = [
                f"{inner.op_type.lower()}_output" if value else None for value in inner.outputs
            ]
            made.append(b.graph.add_node(inner.op_type, inputs, inner.attributes, names))
            copies.update(zip(inner.results, made[-1].results, strict=True))
    heir = next((new for new in made if new.op_type == node.op_type), made[-1])
    return heir, [copy(output.value) for output in converted.graph.outputs]


def _slot_name(slot: int) -> str:
    return f"operand{slot}"


def _hashable(item: Any) -> object:
    if isinstance(item, Tensor):
        return item.digest
    return str(item) if isinstance(item, Type) else repr(item)
