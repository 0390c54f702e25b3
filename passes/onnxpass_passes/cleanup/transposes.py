"""Rules that merge Transposes, and move them until they meet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxpass import Builder, Node, Value, op, rule, variables
from onnxpass_passes.common.values import (
    REDUCTIONS,
    SOFTMAXES,
    axes_of,
    axis_of,
    data_slots,
    depth,
    is_elementwise,
    producer,
)

x, perm, inner = variables("x perm inner")

_MAX_REGION = 24
_MAX_COPIED_BYTES = 1024


@rule(op.Transpose(x, perm=perm))
def remove_identity_transpose(b: Builder, x: Value, perm: tuple[int, ...]) -> Value | None:
    """Remove a Transpose that moves nothing."""
    return x if _is_identity(perm) else None


@rule(op.Transpose(op.Transpose(x, perm=inner), perm=perm), shared=True)
def merge_transposes(b: Builder, x: Value, inner: Sequence[int], perm: Sequence[int]) -> Value:
    """Two Transposes are one."""
    both = [inner[axis] for axis in perm]
    return x if _is_identity(both) else b.Transpose(x, perm=both)


@rule(op.Transpose(x, perm=perm))
def move_transpose_up(b: Builder, root: Node, x: Value, perm: tuple[int, ...]) -> Value | None:
    """Move a Transpose before the ops that do not mind the layout, if it meets others there."""
    region, edge = [root], {x}
    while len(region) <= _MAX_REGION:
        inside = [v for v in edge if _can_cross(v, region, perm)]
        if not inside:
            return None
        value = max(inside, key=lambda v: (depth(v), v.id))
        assert value.producer is not None
        region.append(value.producer)
        edge = edge - {value} | set(_data(value.producer))
        if sum(_cost(v, region, perm) for v in edge) < 1:
            return _rebuilt(b, region[:0:-1], sorted(edge, key=lambda v: v.id), perm)
    return None


def _is_identity(perm: Sequence[int]) -> bool:
    return list(perm) == list(range(len(perm)))


def _data(node: Node) -> list[Value]:
    """The operands that have the layout of the node's result."""
    if is_elementwise(node):
        return [node.operands[slot] for slot in data_slots(node)]
    return node.operands if node.is_op("Concat") else node.operands[:1]


def _is_private(value: Value, region: list[Node]) -> bool:
    return value.user_count <= len(region) and all(user in region for user in value.users)


def _can_cross(value: Value, region: list[Node], perm: tuple[int, ...]) -> bool:
    node = value.producer
    if node is None or node.graph is not region[0].graph or value.rank != len(perm):
        return False
    return _is_private(value, region) and _settings(node, perm) is not None


def _settings(node: Node, perm: tuple[int, ...]) -> dict[str, Any] | None:
    """What changes in `node` if its operands are transposed, or None if it cannot work so."""
    if is_elementwise(node):
        return {}
    if node.domain or node.has_references or node.output_count != 1 or not node.operands:
        return None
    if node.is_op("Concat") or (node.is_op(*SOFTMAXES) and node.graph.opsets[""] >= 13):
        axis = axis_of(node)
        # Along another axis than the last, a Softmax transposes inside.
        is_slower = not node.is_op("Concat") and axis == len(perm) - 1
        return None if axis is None or is_slower else {"axis": perm.index(axis)}
    if node.is_op(*REDUCTIONS) and node.get("keepdims") and (axes := axes_of(node)):
        # Over the last axis it may be part of a normalization that runtimes fuse.
        return None if axes == (len(perm) - 1,) else {"axes": [perm.index(a) for a in axes]}
    if node.is_op("Slice") and (axes := axes_of(node)):
        is_narrow = any(value.dtype.bits < 64 for value in node.operands[1:])
        return None if is_narrow else {"axes": [perm.index(axis) for axis in axes]}
    pads = node.get("pads") if node.is_op("Pad") and node.get("axes") is None else None
    if isinstance(pads, tuple) and len(pads) == 2 * len(perm):
        return {"pads": [pads[side + axis] for side in (0, len(perm)) for axis in perm]}
    return None


def _is_scalar(value: Value, perm: tuple[int, ...]) -> bool:
    return value.shape is not None and set(value.shape) <= {1} and len(value.shape) <= len(perm)


def _cost(value: Value, region: list[Node], perm: tuple[int, ...]) -> int:
    """How many nodes are gained by transposing an operand of the region."""
    is_private = _is_private(value, region)
    if _is_scalar(value, perm):
        return 0
    if tensor := value.constant:
        return 0 if is_private or tensor.nbytes <= _MAX_COPIED_BYTES else _MAX_REGION
    if value.rank != len(perm):
        return _MAX_REGION
    before = producer(value, "Transpose")
    if before is None:
        return 1
    cancels = _is_identity([before.get("perm")[axis] for axis in perm])
    return (not cancels) - is_private


def _rebuilt(b: Builder, nodes: list[Node], edge: list[Value], perm: tuple[int, ...]) -> Value:
    moved: dict[Value, Value] = {}
    for value in edge:
        array = value.array
        if _is_scalar(value, perm):
            moved[value] = value
        elif array is not None:
            widened = array.reshape((1,) * (len(perm) - array.ndim) + array.shape)
            moved[value] = b.constant(widened.transpose(perm))
        else:
            moved[value] = b.Transpose(value, perm=perm)
    for node in nodes:
        data = [moved[value] for value in _data(node)]
        inputs = [*data, *node.inputs[len(data) :]]
        moved[node.output] = b.like(node, *inputs, **_settings(node, perm) or {}).output
    return moved[nodes[-1].output]


RULES = (remove_identity_transpose, merge_transposes, move_transpose_up)
