"""Following an axis through a node that treats each place along it alone."""

from __future__ import annotations

from onnxpass import Node, Shape, Value, dims
from onnxpass_passes.common.values import (
    REDUCTIONS,
    RESHAPES,
    SOFTMAXES,
    axes_of,
    axis_of,
    data_slots,
    is_elementwise,
)


def source_axes(node: Node, axis: int) -> dict[int, int] | None:
    """By slot, the axis of each operand that place `i` of the result's `axis` reads at `i` only.

    The other operands are the same for every place. None if the node is not known to work so.
    """
    shape = node.output.shape if node.results else None
    if shape is None or node.domain or node.has_references or node.output_count != 1:
        return None
    found = _candidates(node, axis, shape)
    if found is None:
        return None
    axes = {}
    for slot, source in found.items():
        sizes = node.operands[slot].shape
        if sizes is None:
            return None
        if source >= 0 and sizes[source] == shape[axis]:
            axes[slot] = source
        elif source >= 0 and sizes[source] != 1:
            return None
    return axes


def _candidates(node: Node, axis: int, shape: Shape) -> dict[int, int] | None:
    """As `source_axes`, but an operand may lack the axis, which is then negative, or broadcast."""
    operands, rank = node.operands, len(shape)

    def aligned(value: Value) -> int:
        return axis - rank + (value.rank or 0)

    if is_elementwise(node):
        return {slot: aligned(operands[slot]) for slot in data_slots(node)}
    if node.is_op("MatMul") and all((value.rank or 0) >= 2 for value in operands):
        slots = {rank - 1: [1], rank - 2: [0]}.get(axis, [0, 1])
        return {slot: aligned(operands[slot]) for slot in slots}
    if node.is_op("Gemm") and axis == 0 and not node.get("transA"):
        return {0: 0, 2: aligned(operands[2])} if len(operands) > 2 else {0: 0}
    if node.is_op("Transpose"):
        return {0: node.get("perm")[axis]} if node.get("perm") else None
    if node.is_op(*RESHAPES):
        source = kept_axis(shape, operands[0].shape or (), axis)
        return None if source is None else {0: source}
    if node.is_op("Gather"):
        return _gather(node, axis)
    if node.is_op(*REDUCTIONS) and (reduced := axes_of(node)):
        if node.get("keepdims"):
            return None if axis in reduced else {0: axis}
        return {0: [a for a in range(operands[0].rank or 0) if a not in reduced][axis]}
    if node.is_op("Concat", *SOFTMAXES, "LayerNormalization", "RMSNormalization"):
        own = axis_of(node)
        is_single = node.is_op("Concat") or (node.is_op(*SOFTMAXES) and node.graph.opsets[""] >= 13)
        if own is not None and (axis < own or (is_single and axis != own)):
            return {slot: aligned(value) for slot, value in enumerate(operands)}
    return None


def kept_axis(shape: Shape, other: Shape, axis: int) -> int | None:
    """The axis of `other` that is `axis` of `shape`, where one is a reshaping of the other."""
    before = dims.product(shape[:axis])
    same = (a for a, size in enumerate(other) if size == shape[axis])
    return next((a for a in same if dims.product(other[:a]) == before), None)


def _gather(node: Node, axis: int) -> dict[int, int] | None:
    own, count = axis_of(node), node.operands[1].rank
    if own is None or count is None:
        return None
    if own <= axis < own + count:
        return {1: axis - own}
    return {0: axis if axis < own else axis - count + 1}
