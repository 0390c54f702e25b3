"""Decompositions that compute beforehand what does not depend on the model's inputs."""

from __future__ import annotations

import numpy as np

from onnxpass import Builder, Node, Replacement, Tensor, Value, op, rule
from onnxpass_passes.common.evaluation import Evaluator, static_bytes
from onnxpass_passes.common.values import depth
from onnxpass_passes.legalize.building import fixed

_SMALL_BYTES = 1024
_MAX_NODES = 64
"""The most nodes that are evaluated to find one constant."""


@rule(op.If(...))
def take_known_branch(b: Builder, root: Node) -> Replacement:
    """If with a known condition -> the branch that it takes."""
    condition = _known(root.operands[0])
    if condition is None or condition.size != 1:
        return None
    return b.inline(root.get("then_branch" if condition.array.item() else "else_branch"), [])


@rule(op.any)
def fold_small(b: Builder, root: Node) -> Replacement:
    """A node of constants -> its results, if they are no larger than what it reads."""
    read = sum(tensor.nbytes for value in root.operands if (tensor := value.constant))
    sizes = [static_bytes(value) for value in root.results]
    if None in sizes or sum(filter(None, sizes)) > read + _SMALL_BYTES:
        return None
    return _folded(b, root)


@rule(op.any)
def fold_at_any_size(b: Builder, root: Node) -> Replacement:
    """A node of constants -> its results, as a last resort."""
    return _folded(b, root)


@rule(op.any)
def fold_settings(b: Builder, root: Node) -> Node | None:
    """Small operands that are computed from constants, such as axes or pads -> constants."""
    computed = (value for value in root.inputs[1:] if value and value.constant is None)
    small = (value for value in computed if (static_bytes(value) or 0) <= _SMALL_BYTES)
    known = {value: tensor for value in small if (tensor := _known(value))}
    if root.bodies or not known:
        return None
    return b.like(root, *(b.constant(known[v]) if v in known else v for v in root.inputs))


def _folded(b: Builder, node: Node) -> list[Value | None] | None:
    tensors = [_known(value) if value else None for value in node.outputs]
    if node.is_op("Constant") or sum(map(bool, tensors)) < len(node.results):
        return None
    return [b.constant(tensor) if tensor else None for tensor in tensors]


def _known(value: Value) -> Tensor | None:
    """The data of `value`, if inference knows it or a few nodes compute it from constants."""
    if tensor := value.constant or _inferred(value):
        return tensor
    model = value.graph.module
    nodes: dict[Node, None] = {}
    inferred: dict[Value, Tensor] = {}
    pending = [value]
    while pending:
        source = pending.pop()
        if source.constant:
            continue
        node = source.producer
        if tensor := _inferred(source):
            inferred[source] = tensor
        elif node is None or node.has_references or not model.is_deterministic(node):
            return None
        elif node not in nodes:
            nodes[node] = None
            pending += node.dependencies
        if len(nodes) > _MAX_NODES:
            return None
    start, b = model.checkpoint(), Builder(value.graph)
    ordered = sorted(nodes, key=lambda node: depth(node.output))
    copies = b.copy(ordered, {source: b.constant(data) for source, data in inferred.items()})
    made = [node for old in ordered if (node := copies[old.output].producer)]
    results = Evaluator().evaluate(made, [copies[value]])
    start.rollback()
    return results[0] if results else None


def _inferred(value: Value) -> Tensor | None:
    elements, shape = fixed(value.elements), fixed(value.shape)
    if elements is None or shape is None:
        return None
    return Tensor(np.array(elements, value.dtype.numpy).reshape(shape))


RULES = (take_known_branch, fold_small, fold_settings)
