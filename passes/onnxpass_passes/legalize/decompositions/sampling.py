"""GridSample as Gathers of each point's neighbours, weighted and summed."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from onnxpass import Builder, DType, Node, Value
from onnxpass_passes.legalize import building
from onnxpass_passes.legalize.building import scalar
from onnxpass_passes.legalize.decompositions.declaring import decomposition

_CUBIC = -0.75
"""The coefficient of the cubic kernel, which GridSample does not let one choose."""


class _Neighbour(NamedTuple):
    """Along one axis, a pixel near each point of the grid."""

    place: Value
    weight: Value | None
    is_outside: Value | None
    """Where it lies outside the image and counts as zero."""


@decomposition("GridSample")
def grid_sample_by_gather(b: Builder, root: Node) -> Value | None:
    """GridSample -> a Gather for each corner, from a table with a row for each pixel."""
    x, grid = root.operands
    rank = x.rank
    if rank is None or not x.dtype.is_float or x.dtype is not grid.dtype or x.dtype.bits < 32:
        return None
    batch, channels, *sizes = building.sizes_of(b, x)
    shape = building.vector(b, [building.product(b, [batch, *sizes]), channels])
    table = building.reshape(b, b.Transpose(x, perm=[0, *range(2, rank), 1]), shape)
    # The grid lists the axes from the last to the first.
    axes = [
        _neighbours(b, root, b.Gather(grid, column, axis=rank - 1), scalar(b, size, x.dtype))
        for column, size in zip(reversed(range(len(sizes))), sizes, strict=True)
    ]
    image = building.along(b, building.positions(b, batch), 0, rank - 1)
    terms = []
    for corner in itertools.product(*axes):
        rows = building.flat_places(b, [image, *(n.place for n in corner)], [batch, *sizes])
        term = b.Gather(table, rows)
        if outside := [n.is_outside for n in corner if n.is_outside]:
            term = b.Where(b.Unsqueeze(functools.reduce(b.Or, outside), [rank - 1]), 0, term)
        if weights := [n.weight for n in corner if n.weight]:
            term = b.Mul(term, b.Unsqueeze(functools.reduce(b.Mul, weights), [rank - 1]))
        terms.append(term)
    return b.Transpose(functools.reduce(b.Add, terms), perm=[0, rank - 1, *range(1, rank - 1)])


def _neighbours(b: Builder, node: Node, points: Value, size: Value) -> list[_Neighbour]:
    """The neighbours along an axis of this size, of points that run from -1 to 1."""
    last, aligned, padding = b.Sub(size, 1), node.get("align_corners"), node.get("padding_mode")
    if aligned:
        pixels = b.Mul(b.Div(b.Add(points, 1), 2), last)
    else:
        pixels = b.Div(b.Sub(b.Mul(b.Add(points, 1), size), 1), 2)
    neighbours = []
    for place, weight in _taps(b, pixels, node.get("mode")):
        outside = b.Or(b.Less(place, 0), b.Greater(place, last)) if padding == "zeros" else None
        if padding == "reflection":
            edge, span = (0, b.Max(last, 1)) if aligned else (-0.5, size)
            distance, period = b.Abs(b.Sub(place, edge)), b.Mul(span, 2)
            phase = b.Sub(distance, b.Mul(b.Floor(b.Div(distance, period)), period))
            place = b.Add(b.Sub(span, b.Abs(b.Sub(phase, span))), edge)
        inside = b.Where(b.Greater(place, 0), b.Min(place, last), 0)
        neighbours.append(_Neighbour(b.Cast(inside, to=DType.INT64), weight, outside))
    return neighbours


def _taps(b: Builder, pixels: Value, mode: str) -> list[tuple[Value, Value | None]]:
    """The whole pixels that a mode reads around `pixels`, each with its weight."""
    if mode == "nearest":
        return [(b.Round(pixels), None)]
    below = b.Floor(pixels)
    past = b.Sub(pixels, below)
    short = b.Sub(1, past)
    if mode.endswith("linear"):
        return [(below, short), (b.Add(below, 1), past)]

    def near(distance: Value) -> Value:
        slope = b.Sub(b.Mul(distance, _CUBIC + 2), _CUBIC + 3)
        return b.Add(b.Mul(slope, b.Mul(distance, distance)), 1)

    def far(distance: Value, rest: Value) -> Value:
        return b.Mul(b.Mul(distance, _CUBIC), b.Mul(rest, rest))

    weights = far(past, short), near(past), near(short), far(short, past)
    return [(b.Add(below, step), weight) for step, weight in enumerate(weights, -1)]


RULES = (grid_sample_by_gather,)
