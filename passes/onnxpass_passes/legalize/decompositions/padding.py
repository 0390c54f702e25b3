"""Decompositions of Pad."""

from __future__ import annotations

import numpy as np

from onnxpass import Builder, DType, Node, Value, dims
from onnxpass_passes.common.values import END, axes_of
from onnxpass_passes.legalize import building
from onnxpass_passes.legalize.building import size_of
from onnxpass_passes.legalize.decompositions.declaring import decomposition


@decomposition("Pad", since_opset=18)
def pad_every_axis(b: Builder, root: Node) -> Node | None:
    """Pad with axes -> one that lists the pads of every axis."""
    x, pads, axes = root.operands[0], root.operands[1], axes_of(root)
    if axes is None or x.rank is None:
        return None
    count = len(axes)
    # The other axes read a zero, which is put after the pads.
    places = np.full((2, x.rank), 2 * count)
    places[:, list(axes)] = np.arange(2 * count).reshape(2, count)
    if (array := pads.array) is not None:
        return b.like(root, x, np.append(array, 0)[places.ravel()], root.input(2))
    return b.like(root, x, b.Gather(b.Concat(pads, [0], axis=0), places.ravel()), root.input(2))


@decomposition("Pad")
def crop_before_padding(b: Builder, root: Node) -> Value | None:
    """Pad with negative pads -> a Slice, and a Pad with the others."""
    x, pads = root.operands[0], root.get("pads")
    if not isinstance(pads, tuple) or root.input(3) or min(pads, default=0) >= 0:
        return None
    rank, cuts = len(pads) // 2, [min(pad, 0) for pad in pads]
    # A cut through the whole axis goes on into the other side's padding.
    if x.shape is None or not all(
        dims.known_le(-sum(cuts[axis::rank]), x.shape[axis]) for axis in range(rank)
    ):
        return None
    starts, ends = [-cut for cut in cuts[:rank]], [cut or END for cut in cuts[rank:]]
    y, added = b.Slice(x, starts=starts, ends=ends), [max(pad, 0) for pad in pads]
    return b.like(root, y, *root.inputs[1:], pads=added).output if any(added) else y


def _pads_by_axis(node: Node) -> list[tuple[int, int, int]] | None:
    """Each axis that is padded, with the places before and after, if they are constant."""
    pads = node.get("pads")
    if not isinstance(pads, tuple) or node.input(3) or min(pads, default=0) < 0:
        return None
    rank = len(pads) // 2
    return [(axis, pads[axis], pads[rank + axis]) for axis in range(rank) if any(pads[axis::rank])]


@decomposition("Pad")
def pad_by_gather(b: Builder, root: Node) -> Value | None:
    """A Pad that reflects, wraps or repeats the edge -> a Gather on each axis of fixed size."""
    y, mode, padded = root.operands[0], root.get("mode"), _pads_by_axis(root)
    if padded is None or mode == "constant":
        return None
    for axis, before, after in padded:
        if not isinstance(size := size_of(b, y, axis), int) or size == 0:
            return None
        y = b.Gather(y, np.pad(np.arange(size), (before, after), mode), axis=axis)
    return y


@decomposition("Pad", since_opset=11)
def pad_by_concat(b: Builder, root: Node) -> Value | None:
    """A Pad that reflects, wraps or repeats the edge -> Concats, for axes of any size."""
    y, mode, padded = root.operands[0], root.get("mode"), _pads_by_axis(root)
    if padded is None or mode == "constant":
        return None
    for axis, before, after in padded:
        if mode == "reflect":
            head, tail = np.arange(before, 0, -1), np.arange(-2, -2 - after, -1)
        elif mode == "edge":
            head, tail = np.full(before, 0), np.full(after, -1)
        else:
            head, tail = np.arange(-before, 0), np.arange(after)
        ends = [b.constant(places, "int64") for places in (head, tail)]
        if mode == "wrap":
            # It may go round more than once.
            size = building.vector(b, [size_of(b, y, axis)])
            ends = [b.Mod(places, size) for places in ends]
        parts = [b.Gather(y, ends[0], axis=axis)] if before else []
        parts += [y, b.Gather(y, ends[1], axis=axis)] if after else [y]
        y = b.Concat(*parts, axis=axis)
    return y


@decomposition("Pad")
def pad_constant_by_concat(b: Builder, root: Node) -> Value | None:
    """A Pad with a constant -> Concats with blocks of that constant."""
    y, padded = root.operands[0], _pads_by_axis(root)
    if padded is None or root.get("mode") != "constant" or y.rank is None:
        return None
    if y.dtype is DType.STRING:
        return None
    fill, rank = root.input(2) or b.constant(root.attributes.get("value", 0), y.dtype), y.rank
    for axis, before, after in padded:
        sizes = [size_of(b, y, other) for other in range(rank)]
        head, tail = (
            [b.Expand(fill, building.vector(b, [*sizes[:axis], count, *sizes[axis + 1 :]]))]
            if count
            else []
            for count in (before, after)
        )
        y = b.Concat(*head, y, *tail, axis=axis)
    return y


RULES = (pad_every_axis, crop_before_padding, pad_by_gather, pad_by_concat, pad_constant_by_concat)
