"""Computing only the rows that are read."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from dataclasses import dataclass

from onnxpass import Builder, Node, RulePass, Value, op, rule, variables
from onnxpass_passes.common.axes import source_axes
from onnxpass_passes.common.reshapes import reshaped
from onnxpass_passes.common.slices import slice_ranges
from onnxpass_passes.common.values import RESHAPES, axis_of, depth

(x,) = variables("x")

_MAX_REGION = 2000


@rule(op.Gather(x, ...), since_opset=11)
def push_gather_up(b: Builder, root: Node, x: Value) -> Value | None:
    """One row of a result is computed from one row of the operands."""
    index, axis = root.get("indices"), axis_of(root)
    places = [index] if isinstance(index, int) else index
    if (
        not (isinstance(places, list | tuple) and len(places) == 1)
        or axis is None
        or (x.shape or ())[axis] == 1
    ):
        return None
    row = _narrowed(b, root, axis, lambda value, axis: b.Gather(value, list(places), axis=axis))
    return b.Squeeze(row, axes=[axis]) if row and isinstance(index, int) else row


@rule(op.Slice(x, ...), since_opset=11)
def push_slice_up(b: Builder, root: Node, x: Value) -> Value | None:
    """Some rows of a result are computed from those rows of the operands."""
    ranges = slice_ranges(root) or {}
    if len(ranges) != 1 or x.shape is None:
        return None
    [(axis, (start, end, step))] = ranges.items()
    if step < 1 or x.shape[axis] in (1, (root.output.shape or ())[axis]):
        return None
    return _narrowed(b, root, axis, lambda v, axis: b.Slice(v, [start], [end], [axis], [step]))


@dataclass(frozen=True)
class PushDownSlices(RulePass):
    """Compute only the rows that a Slice or Gather takes, such as a classifier's first token."""

    rules = (push_gather_up, push_slice_up)


def _narrowed(
    b: Builder, root: Node, axis: int, take: Callable[[Value, int], Value]
) -> Value | None:
    """What `take` makes of the root's operand, with `take` moved as far up as it goes."""
    region = _region(root, axis)
    if not any(node.is_op("MatMul", "Gemm") for node in region):
        return None
    rows: dict[tuple[Value, int], Value] = {}
    for node, (own, axes) in reversed(region.items()):
        inputs = list(node.inputs)
        for slot, source in axes.items():
            key = node.operands[slot], source
            inputs[slot] = rows[key] = rows.get(key) or take(*key)
        result: Value | None
        if node.is_op(*RESHAPES):
            part, shape = rows[node.operands[0], axes[0]], list(node.output.shape or ())
            shape[own] = (part.shape or ())[axes[0]]
            result = reshaped(b, part, tuple(shape))
        else:
            result = b.like(node, *inputs).output
        if result is None:
            return None
        rows[node.output, own] = result
    return rows[root.operands[0], axis]


def _region(root: Node, axis: int) -> dict[Node, tuple[int, dict[int, int]]]:
    """The nodes of which only the root's rows are read, last first, each with its axes."""
    region: dict[Node, tuple[int, dict[int, int]]] = {}
    reads: dict[Value, list[int]] = {}
    pending: list[tuple[int, int, Value]] = []

    def read(value: Value, along: int) -> None:
        if value not in reads:
            heapq.heappush(pending, (-depth(value), value.id, value))
        reads.setdefault(value, []).append(along)

    read(root.operands[0], axis)
    while pending and len(region) < _MAX_REGION:
        value = heapq.heappop(pending)[2]
        node, along = value.producer, reads[value]
        if node is None or node.graph is not root.graph or len(set(along)) > 1:
            continue
        if len(along) < value.user_count or len(along) < len(value.uses):
            continue
        axes = source_axes(node, along[0])
        # Taking columns of a weight would copy it on every run, or in the file.
        if axes and not (node.is_op("MatMul") and node.operands[1].constant and 1 in axes):
            region[node] = along[0], axes
            for slot, source in axes.items():
                read(node.operands[slot], source)
    return region
