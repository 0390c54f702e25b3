"""Computing only the rows that are read.

`Gather(Tanh(x @ w), [0], axis=1)` is `Tanh(Gather(x, [0], axis=1) @ w)`. The axis is followed
backwards through all nodes that treat its places alone and that nothing else reads, and the rows
are taken where it enters them.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from onnxpass import Builder, Node, RulePass, Value, op, ops, rule, variables
from onnxpass.ops import Trait
from onnxpass_passes.common.reshapes import reshaped
from onnxpass_passes.common.shapes import known_shape
from onnxpass_passes.common.slices import slice_ranges
from onnxpass_passes.common.values import axis_of, depth

(x,) = variables("x")

_MAX_REGION = 2000


@rule(op.Gather(x, ...), since_opset=11)
def push_gather_up(b: Builder, root: Node, x: Value) -> Value | None:
    """One row of a result is computed from one row of the operands."""
    index, axis = root.get("indices"), axis_of(root)
    places = (index,) if isinstance(index, int) else index
    if not isinstance(places, tuple) or len(places) != 1:
        return None
    if axis is None or known_shape(x)[axis] == 1:
        return None
    row = _narrowed(b, root, axis, lambda value, axis: b.Gather(value, list(places), axis=axis))
    return b.Squeeze(row, axes=[axis]) if row and isinstance(index, int) else row


@rule(op.Slice(x, ...), since_opset=11)
def push_slice_up(b: Builder, root: Node, x: Value) -> Value | None:
    """Some rows of a result are computed from those rows of the operands."""
    ranges, old, new = slice_ranges(root), x.shape, root.output.shape
    if ranges is None or len(ranges) != 1 or old is None or new is None:
        return None
    [(axis, (start, end, step))] = ranges.items()
    if step < 1 or old[axis] in (1, new[axis]):
        return None
    return _narrowed(b, root, axis, lambda v, axis: b.Slice(v, [start], [end], [axis], [step]))


@dataclass(frozen=True)
class PushDownSlices(RulePass):
    """Compute only the rows that a Slice or Gather takes, such as a classifier's first token."""

    rules = (push_gather_up, push_slice_up)


class _Passage(NamedTuple):
    """How the axis of the rows goes through one node."""

    result_axis: int
    operands: dict[int, tuple[Value, int]]
    """By slot, each operand that has the axis, and where."""


def _narrowed(
    b: Builder, root: Node, axis: int, take: Callable[[Value, int], Value]
) -> Value | None:
    """What `take` makes of the root's operand, with `take` moved as far up as it goes."""
    region = _region(root, axis)
    if not any(node.is_op("MatMul", "Gemm") for node in region):
        return None
    rows: dict[tuple[Value, int], Value] = {}
    for node, (result_axis, operands) in reversed(region.items()):
        inputs = list(node.inputs)
        for slot, operand in operands.items():
            inputs[slot] = rows[operand] = rows.get(operand) or take(*operand)
        result: Value | None
        if ops.has(node, Trait.RESHAPING):
            part, shape = rows[operands[0]], list(known_shape(node.output))
            shape[result_axis] = known_shape(part)[operands[0][1]]
            result = reshaped(b, part, tuple(shape))
        else:
            result = b.like(node, *inputs).output
        if result is None:
            return None
        rows[node.output, result_axis] = result
    return rows[root.operands[0], axis]


def _region(root: Node, axis: int) -> dict[Node, _Passage]:
    """The nodes of which only the root's rows are read, last first."""
    region: dict[Node, _Passage] = {}
    reads: dict[Value, list[int]] = {}
    deepest_first: list[tuple[int, int, Value]] = []  # So a value comes after all its readers.

    def read(value: Value, along: int) -> None:
        if value not in reads:
            heapq.heappush(deepest_first, (-depth(value), value.id, value))
        reads.setdefault(value, []).append(along)

    read(root.operands[0], axis)
    while deepest_first and len(region) < _MAX_REGION:
        value = heapq.heappop(deepest_first)[2]
        node, along = value.producer, reads[value]
        if node is None or node.graph is not root.graph or len(set(along)) > 1:
            continue
        if len(along) < value.user_count or len(along) < len(value.uses):
            continue
        if passage := _passage(node, along[0]):
            region[node] = passage
            for operand in passage.operands.values():
                read(*operand)
    return region


def _passage(node: Node, axis: int) -> _Passage | None:
    axes = ops.source_axes(node, axis)
    if not axes:
        return None
    operands = {slot: (v, axes[slot]) for slot, v in enumerate(node.inputs) if v and slot in axes}
    # Taking columns of a weight would copy it on every run, or in the file.
    weight = operands[1][0].constant if 1 in operands else None
    is_layer = not ops.has(node, Trait.ELEMENTWISE | Trait.MOVING)
    return None if is_layer and weight and len(weight.shape) > 1 else _Passage(axis, operands)
