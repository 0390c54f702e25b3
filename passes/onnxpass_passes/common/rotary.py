"""Recognizing rotary position embeddings: `x * cos + rotate_half(x) * sin`."""

from __future__ import annotations

import numpy as np

from onnxpass import Builder, DType, Node, Value, op, ops, variables
from onnxpass.ops import Places, Trait
from onnxpass_passes.common.slices import Piece
from onnxpass_passes.common.values import axis_of, broadcast, producer

x, cos, sin, front, back = variables("x cos sin front back")

_MAX_SEARCH = 10

ROTATION = x * cos + op.Concat(op.Neg(back), front, ...).named("joined") * sin


def half_angles(
    b: Builder, x: Value, cos: Value, sin: Value, front: Value, back: Value, joined: Node
) -> tuple[Value, Value] | None:
    """For a match of `ROTATION` that is one: its cosines and sines as [batch, length, half]."""
    shape = x.shape
    if shape is None or len(shape) != 4 or x.dtype is not DType.FLOAT32:
        return None
    batch, _, length, width = shape
    if not isinstance(width, int) or width % 2 or joined.input_count != 2 or axis_of(joined) != 3:
        return None
    half = width // 2
    if (_piece(front, x), _piece(back, x)) != (Piece(3, 0, half), Piece(3, half, width)):
        return None
    halves = []
    for table in cos, sin:
        sizes = table.shape
        if sizes is None or sizes[-2:] != (length, width) or not _has_equal_halves(table):
            return None
        if broadcast(sizes, (batch, 1, length, width)) != (batch, 1, length, width):
            return None
        part = b.Slice(table, starts=[0], ends=[half], axes=[len(sizes) - 1])
        part = b.Squeeze(part, axes=[1]) if len(sizes) == 4 else part
        if part.shape != (batch, length, half):
            part = b.Expand(part, b.Concat(b.Gather(b.Shape(x), [0]), [1, 1], axis=0))
        halves.append(part)
    return halves[0], halves[1]


def _piece(part: Value, whole: Value) -> Piece | None:
    node = producer(part, "Slice", "Split")
    if node is None or node.operands[0] is not whole:
        return None
    if node.is_op("Slice"):
        return Piece.of(node)
    axis, size = axis_of(node), part.shape[-1] if part.shape else None
    if axis != 3 or node.output_count != 2 or not isinstance(size, int):
        return None
    start = 0 if part is node.outputs[0] else size
    return Piece(axis, start, start + size)


def _has_equal_halves(value: Value, budget: int = _MAX_SEARCH) -> bool:
    """Whether the second half of the last axis is proven to repeat the first."""
    shape, node = value.shape, value.producer
    if shape is None or not budget:
        return False
    if shape[-1:] in ((), (1,)):
        return True
    if (array := value.array) is not None:
        first, second = np.array_split(array, 2, axis=-1)
        return np.array_equal(first, second)
    if node is None or node.domain or node.has_references:
        return False
    if node.is_op("Concat") and axis_of(node) == len(shape) - 1:
        return node.input_count == 2 and node.inputs[0] is node.inputs[1]
    if ops.has(node, Trait.ELEMENTWISE):
        varying = [node.operands[slot] for slot in ops.data_slots(node)]
        return len(varying) <= 2 and all(_has_equal_halves(v, budget - 1) for v in varying)
    # What only moves whole rows about leaves each of them as it is.
    rule = ops.axis_rule(node) if ops.has(node, Trait.MOVING) else None
    last = rule and rule.of_result(0, len(shape) - 1)
    source = node.operands[0] if last else value
    if not last or last.places is not Places.INDEPENDENT or source.rank is None:
        return False
    return last.operands == {0: source.rank - 1} and _has_equal_halves(source, budget - 1)
