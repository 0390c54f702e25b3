"""Reading what a Slice takes."""

from __future__ import annotations

from dataclasses import dataclass

from onnxpass import Node, NotKnown, slice_extent
from onnxpass_passes.common.values import axes_of


@dataclass(frozen=True)
class Piece:
    """Consecutive elements along one axis of known size."""

    axis: int
    start: int
    stop: int

    @staticmethod
    def of(node: Node) -> Piece | None:
        """What a Slice takes, if it is that simple."""
        shape, ranges = node.operands[0].shape, slice_ranges(node)
        if shape is None or ranges is None:
            return None
        pieces = []
        for axis, (start, end, step) in ranges.items():
            try:
                first, count = slice_extent(shape[axis], start, end, step)
            except NotKnown:
                return None
            if step == 1 and count == shape[axis]:
                continue
            if step != 1 or not (isinstance(first, int) and isinstance(count, int)):
                return None
            pieces.append(Piece(axis, first, first + count))
        return pieces[0] if len(pieces) == 1 else None


def slice_ranges(node: Node) -> dict[int, tuple[int, int, int]] | None:
    """The start, end and step for each axis of a Slice, if all are constant."""
    if not node.is_op("Slice") or node.has_references:
        return None
    starts, ends = node.get("starts"), node.get("ends")
    if not (isinstance(starts, tuple) and isinstance(ends, tuple)):
        return None
    axes = range(len(starts)) if node.get("axes") is None else axes_of(node)
    steps = node.get("steps", (1,) * len(starts))
    if axes is None or not isinstance(steps, tuple):
        return None
    if not len(set(axes)) == len(starts) == len(ends) == len(steps):
        return None
    return dict(zip(axes, zip(starts, ends, steps, strict=True), strict=True))
