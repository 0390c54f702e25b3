"""Rules for cutting tensors apart and joining them."""

from __future__ import annotations

import itertools

from onnxpass import Builder, Node, Value, op, rule, variables
from onnxpass_passes.common.slices import Piece, slice_ranges
from onnxpass_passes.common.values import END, axes_of, axis_of, producer

(x,) = variables("x")

_MAX_SIBLINGS = 256
_MAX_PARTS = 64


@rule(op.Slice(op.Slice(x, ...).named("inner"), ...))
def merge_slices(b: Builder, root: Node, inner: Node, x: Value) -> Value | None:
    """Two Slices are one if they cut different axes, or count forward from the front."""
    ranges, outer = slice_ranges(inner), slice_ranges(root)
    if ranges is None or outer is None:
        return None
    for axis, (start, end, step) in outer.items():
        if axis in ranges:
            first, last, stride = ranges[axis]
            if min(first, last, start, end) < 0 or min(stride, step) < 1:
                return None
            merged = first + start * stride, min(last, first + end * stride), stride * step
            start, end, step = (min(number, END) for number in merged)
        ranges[axis] = start, end, step
    starts, ends, steps = map(list, zip(*ranges.values(), strict=True))
    strides = None if set(steps) == {1} else steps
    return b.Slice(x, starts=starts, ends=ends, axes=list(ranges), steps=strides)


@rule(op.Slice(x, ...), since_opset=2)
def slices_to_split(b: Builder, root: Node, x: Value) -> dict[Value, Value] | None:
    """Slices that share out an axis among them are one Split."""
    own = Piece.of(root) if 1 < x.user_count <= _MAX_SIBLINGS else None
    if own is None or own.start or x.shape is None or x.constant:
        return None
    slices = (n for n in x.users if n.is_op("Slice") and n.graph is root.graph and n.input(0) is x)
    pieces = {node: Piece.of(node) for node in slices if node.output.user_count}
    by_start = {p.start: (p, n) for n, p in pieces.items() if p and p.axis == own.axis}
    chain = [(own, root)]
    while (after := by_start.get(chain[-1][0].stop)) and after[0].stop > after[0].start:
        chain.append(after)
    if len(chain) < 2 or chain[-1][0].stop != x.shape[own.axis]:
        return None
    sizes = [piece.stop - piece.start for piece, _ in chain]
    split = b.node("Split", x, axis=own.axis, split=sizes, outputs=len(sizes))
    return {node.output: part for (_, node), part in zip(chain, split.results, strict=True)}


@rule(op.Squeeze(op.Slice(x, ...).named("inner"), ...))
def slice_to_gather(b: Builder, root: Node, inner: Node, x: Value) -> Value | None:
    """A Slice of one element, whose axis is then dropped, is a Gather."""
    piece = Piece.of(inner)
    if piece is None or piece.stop != piece.start + 1 or axes_of(root) != (piece.axis,):
        return None
    return b.Gather(x, piece.start, axis=piece.axis)


@rule(op.Slice(op.Concat(...).named("joined"), ...), shared=True)
def slice_undoes_concat(b: Builder, root: Node, joined: Node) -> Value | None:
    """A Slice that takes just one part of a Concat is that part."""
    piece, offset = Piece.of(root), 0
    if piece is None or axis_of(joined) != piece.axis:
        return None
    for part in joined.operands:
        size = part.shape[piece.axis] if part.shape else None
        if not isinstance(size, int):
            return None
        if (offset, offset + size) == (piece.start, piece.stop):
            return part
        offset += size
    return None


@rule(op.Concat(...))
def simplify_concat(b: Builder, root: Node) -> Value | None:
    """A Concat takes in an inner one, drops empty parts, and undoes a Split."""
    axis, parts = axis_of(root), root.operands
    if axis is None:
        return None
    new = [piece for part in parts for piece in _inner_parts(part, root, axis)]
    new = _rejoined([p for p in new if not (p.shape and p.shape[axis] == 0)] or new[:1], axis)
    return (
        b.Concat(*new, axis=axis)
        if new != parts and len(new) <= max(_MAX_PARTS, len(parts))
        else None
    )


def _inner_parts(part: Value, root: Node, axis: int) -> list[Value]:
    inner = producer(part, "Concat")
    is_private = part.user_count == 1 and part.graph is root.graph
    return inner.operands if inner and is_private and axis_of(inner) == axis else [part]


def _rejoined(parts: list[Value], axis: int) -> list[Value]:
    """`parts`, with each run of all the results of a Split replaced by what was split."""
    result: list[Value] = []
    for split, group in itertools.groupby(parts, lambda part: producer(part, "Split")):
        run = list(group)
        is_whole = split is not None and list(split.outputs) == run and axis_of(split) == axis
        result += split.operands[:1] if split and is_whole else run
    return result


RULES = (merge_slices, slice_undoes_concat, slice_to_gather, slices_to_split, simplify_concat)
