"""Switching a whole model to another opset, and finding out first which nodes cannot follow."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import onnx

from onnxpass import (
    Builder,
    Model,
    Node,
    RunError,
    Runner,
    Runtime,
    UsageError,
    Value,
    excerpt,
    oldest_ir_version,
    ops,
    remove_if_unused,
)
from onnxpass_passes.common.keys import operation_key
from onnxpass_passes.legalize.opsets.adapters import adapter_for
from onnxpass_passes.legalize.opsets.restating import NoEqualError, OldNode, schema_at

RUNTIME_OPS = (
    *("Affine", "Crop", "DynamicSlice", "ImageScaler", "ParametricSoftplus", "Scale"),
    *("ScaledTanh", "SimplifiedLayerNormalization"),
)
"""Ops that onnxruntime has in the standard domain, though no opset of onnx does."""

_SETTING_ELEMENTS = 64
"""A constant up to this size may be a setting that another opset holds in an attribute."""


def switch_opset(model: Model, domain: str, version: int) -> None:
    """Set the version of a domain, and restate each of its nodes.

    Raises:
        NoEqualError: A node has no equal there. The model is then left halfway.
    """
    olds = [OldNode.of(node) for node in model.walk() if _may_change(node, domain, version)]
    model.opsets = {**model.opsets, domain: version}
    model.ir_version = max(model.ir_version, _oldest_ir_version(domain, version))
    for function in model.functions.values():
        if domain in function.graph.opsets:
            function.graph.own_opsets = {**function.graph.opsets, domain: version}
    # In this order the operands of a node have their types again by the time that it needs them.
    for old in olds:
        if old.node.alive:
            _restate(old)


class Probe:
    """Tells why a node has no equal at an opset, by switching a model of that node alone."""

    def __init__(self, domain: str, version: int) -> None:
        self._domain, self._version = domain, version
        self._verdicts: dict[Hashable, str | None] = {}

    def __call__(self, node: Node) -> str | None:
        if not _may_change(node, self._domain, self._version):
            return None
        if node.bodies or node.has_references:
            return self._in_place(node)
        key = likeness(node)
        if key not in self._verdicts:
            self._verdicts[key] = self._alone(node)
        return self._verdicts[key]

    def _in_place(self, node: Node) -> str | None:
        """Such a node is never built anew, so it is enough to ask whether it may stay."""
        old, elsewhere = OldNode.of(node), Model()
        if node.has_references and adapter_for(node, old.version, self._version):
            return "an attribute comes from the function's caller"
        elsewhere.opsets = {**node.graph.opsets, self._domain: self._version}
        try:
            _build(Builder(elsewhere), old)
        except NoEqualError as error:
            return str(error)
        return None

    def _alone(self, node: Node) -> str | None:
        model = alone(node)
        for value, operand in zip(model.graph.inputs, inputs_when_alone(node), strict=True):
            value.name = f"input {node.inputs.index(operand)}"  # A fault names it.
        start = model.checkpoint()
        try:
            switch_opset(model, self._domain, self._version)
        except NoEqualError as error:
            return str(error)
        invalid = _fault(model)
        # Loading is slow. It is needless for a node that stays as it is and has an older kernel.
        is_kept = not start.touched_nodes and self._version < node.graph.opsets[node.domain]
        is_plain = is_kept and all(map(_has_own_kernel, model.walk()))
        unloadable = None if invalid or is_plain else load_fault(model)
        # What was wrong with the node before is not held against the conversion.
        start.rollback()
        if invalid and (node.signature is None or not _fault(model)):
            return invalid
        return unloadable if unloadable and not load_fault(model) else None


def alone(node: Node) -> Model:
    """A model of `node`, in which its weights are inputs and its small constants are kept."""
    return excerpt([node], inputs=inputs_when_alone(node))


def inputs_when_alone(node: Node) -> list[Value]:
    """The operands that are the inputs of `alone(node)`."""
    return [value for value in dict.fromkeys(node.operands) if _setting(value) is None]


def likeness(node: Node) -> Hashable:
    """A key that is equal for nodes whose models by `alone` are."""
    operands = (
        value and (node.inputs.index(value), _setting(value) or value.shape, str(value.type))
        for value in node.inputs
    )
    results = (value and bool(value.user_count) for value in node.outputs)
    version = node.graph.opsets[node.domain]
    return operation_key(node), version, tuple(operands), tuple(results)


def load_fault(model: Model) -> str | None:
    """Why onnxruntime cannot load `model`, if it cannot."""
    try:
        Runner(model, Runtime(threads=1), in_process=True).load()
    except RunError as error:
        return str(error)
    return None


def _setting(value: Value) -> object:
    tensor = value.constant
    return tensor.digest if tensor and tensor.size <= _SETTING_ELEMENTS else None


def _has_own_kernel(node: Node) -> bool:
    """Whether onnxruntime is known to run `node`, and not by way of the op's definition."""
    return node.signature is not None and not _is_defined(node) and ops.has_kernel(node)


def _is_defined(node: Node) -> bool:
    """Whether onnx defines the op by a function."""
    schema: Any = node.signature and node.signature.schema
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def _fault(model: Model) -> str | None:
    return next(filter(None, map(ops.fault, model.walk())), None)


def _may_change(node: Node, domain: str, version: int) -> bool:
    if node.domain != domain or node.graph.module.callee(node):
        return False
    if node.signature is None:
        # Of an op that nobody defines, nothing is known to change.
        return node.op_type in RUNTIME_OPS or onnx.defs.has(node.op_type, domain)
    old, new = node.signature.schema, schema_at(node.op_type, domain, version)
    if new is None or new.since_version != old.since_version:
        return True
    # Without a kernel, onnxruntime runs an op's definition, but not at every opset.
    return _is_defined(node)


def _oldest_ir_version(domain: str, version: int) -> int:
    if not domain:
        return oldest_ir_version(version)
    return min(row[1] for row in onnx.helper.VERSION_TABLE if row[3] >= version)


def _build(b: Builder, old: OldNode) -> Node | list[Value | None]:
    adapter = adapter_for(old.node, old.version, b.graph.opsets[old.node.domain])
    try:
        built = adapter(b, old) if adapter else old.restated(b)
    except (NoEqualError, UsageError) as error:
        raise NoEqualError(str(error), old.node) from error
    return built if isinstance(built, Node) else list(built)


def _restate(old: OldNode) -> None:
    node = old.node
    start, operands = node.graph.module.checkpoint(), node.operands
    built = _build(Builder(node.graph), old)
    made = start.touched_nodes
    results = built.outputs if isinstance(built, Node) else built
    if built is not node:
        for former, new in zip(node.outputs, results, strict=False):
            if former and new:
                _inherit(new, former)
                new.declared = former.declared
                former.replace_uses(new)
        _inherit(next((new for new in made if new.op_type == node.op_type), made[-1]), node)
        node.graph.remove_node(node)
    spare = [value for new in made for value in (*new.results, *new.operands)]
    if any(value.user_count for value in results if value):
        remove_if_unused([*spare, *(value for value in operands if value.constant)])


def _inherit(new: Node | Value, old: Node | Value) -> None:
    new.name, new.doc_string, new.metadata = old.name, old.doc_string, old.metadata
