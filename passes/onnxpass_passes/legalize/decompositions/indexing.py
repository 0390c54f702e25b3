"""Decompositions of the ops that pick, place or count elements by their position."""

from __future__ import annotations

import numpy as np

from onnxpass import Builder, DType, Node, Value
from onnxpass_passes.common.values import END, axes_of, axis_of
from onnxpass_passes.legalize import building
from onnxpass_passes.legalize.building import Size, along, cast, positions, size_of, sizes_of
from onnxpass_passes.legalize.decompositions.declaring import decomposition

_OPEN_ENDS = (2**31 - 1, END)


def _places_of_tuples(b: Builder, data: Value, indices: Value, batch: int) -> tuple[Value, Value]:
    """`data` with the axes that the index tuples address made one, and the places along it."""
    sizes, rank, count = sizes_of(b, data), len(sizes_of(b, indices)), _tuple_length(data, indices)
    whole = cast(b, indices, DType.INT64)
    coordinates = [along(b, positions(b, sizes[axis]), axis, rank - 1) for axis in range(batch)]
    for column in range(count):
        picked = b.Gather(whole, column, axis=rank - 1)
        picked = picked if whole.array is None else b.constant(whole.array[..., column])
        coordinates.append(building.from_the_front(b, picked, sizes[batch + column]))
    merged = [building.product(b, sizes[: batch + count]), *sizes[batch + count :]]
    table = data if batch + count == 1 else building.reshape(b, data, building.vector(b, merged))
    return table, building.flat_places(b, coordinates, sizes)


def _tuple_length(data: Value, indices: Value) -> int:
    """How many axes each index tuple addresses, or 0 if that or the ranks are not known."""
    count = indices.shape[-1] if indices.shape else None
    return count if data.rank is not None and isinstance(count, int) else 0


@decomposition("GatherND")
def gather_tuples_by_gather(b: Builder, root: Node) -> Value | None:
    """GatherND -> a Gather from the flattened axes."""
    data, indices = root.operands
    if not _tuple_length(data, indices):
        return None
    return b.Gather(*_places_of_tuples(b, data, indices, root.get("batch_dims", 0)))


@decomposition("ScatterND")
def scatter_tuples_by_elements(b: Builder, root: Node) -> Value | None:
    """ScatterND -> a ScatterElements into the flattened axes."""
    data, indices, updates = root.operands
    if not _tuple_length(data, indices):
        return None
    table, places = _places_of_tuples(b, data, indices, 0)
    row = sizes_of(b, data)[_tuple_length(data, indices) :]
    shape = building.vector(b, [building.product(b, sizes_of(b, indices)[:-1]), *row])
    spread = b.Expand(b.Reshape(places, [-1] + [1] * len(row)), shape)
    rows = building.reshape(b, updates, shape)
    scattered = b.ScatterElements(table, spread, rows, **root.attributes)
    return building.reshape(b, scattered, b.Shape(data))


@decomposition("GatherElements")
def gather_elements_by_gather(b: Builder, root: Node) -> Value | None:
    """GatherElements -> a Gather from the flattened tensor."""
    (data, indices), axis = root.operands, axis_of(root)
    if axis is None or data.rank is None or indices.rank != data.rank:
        return None
    sizes, rank = sizes_of(b, data), data.rank
    coordinates = [
        building.from_the_front(b, cast(b, indices, DType.INT64), sizes[axis])
        if other == axis
        else along(b, positions(b, size_of(b, indices, other)), other, rank)
        for other in range(rank)
    ]
    return b.Gather(b.Reshape(data, [-1]), building.flat_places(b, coordinates, sizes))


@decomposition("Slice", since_opset=10)
def slice_by_gather(b: Builder, root: Node) -> Value | None:
    """Slice -> a Gather on each axis, of the places that the bounds and a constant step give."""
    y, starts, ends = root.operands[:3]
    count = starts.shape[0] if starts.shape else None
    if not isinstance(count, int) or y.rank is None:
        return None
    axes = axes_of(root) if root.input(3) else range(count)
    steps = root.get("steps", (1,) * count)
    if axes is None or not isinstance(steps, tuple):
        return None
    has_step = set(steps) != {1}
    for index, (axis, step) in enumerate(zip(axes, steps, strict=True)):
        start, end = (_entry(b, bounds, index) for bounds in (starts, ends))
        if has_step and step == 1:
            y = b.Slice(y, building.vector(b, [start]), building.vector(b, [end]), [axis])
        else:
            y = b.Gather(y, _sliced_places(b, size_of(b, y, axis), start, end, step), axis=axis)
    return y


def _entry(b: Builder, bounds: Value, index: int) -> Size:
    if (array := bounds.array) is not None:
        return int(array[index])
    return b.Gather(cast(b, bounds, DType.INT64), [index])


def _sliced_places(b: Builder, size: Size, start: Size, end: Size, step: int) -> Value:
    """The places that a Slice takes along an axis, whose bounds are clipped as ONNX says."""
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        # onnxruntime reads the greatest integer as "to the end", in either direction.
        stop = None if end in _OPEN_ENDS else end
        return b.constant(np.arange(size)[max(start, -size) : stop : step], "int64")
    length = building.vector(b, [size])
    last = b.Sub(length, 1)

    def clipped(bound: Size, low: int, high: Value) -> Value:
        place = building.from_the_front(b, building.vector(b, [bound]), size)
        return b.Min(b.Max(place, low), high)

    if step > 0:
        first = clipped(start, 0, length)
        span = b.Sub(clipped(end, 0, length), first)
    else:
        first = clipped(start, 0, last)
        span = b.Sub(first, -1 if end in _OPEN_ENDS else clipped(end, -1, last))
    stride = min(abs(step), _OPEN_ENDS[0])
    count = b.Div(b.Add(b.Max(span, 0), stride - 1), stride)
    return b.Add(b.Mul(positions(b, count), stride if step > 0 else -stride), first)


@decomposition("OneHot")
def one_hot_by_comparison(b: Builder, root: Node) -> Value | None:
    """OneHot -> a comparison of the indices with every class."""
    indices, depth, values = root.operands
    if indices.rank is None:
        return None
    rank, classes = indices.rank + 1, building.as_size(b, depth)
    axis = root.get("axis") % rank
    chosen = building.from_the_front(b, cast(b, indices, DType.INT64), classes)
    is_hot = b.Equal(b.Unsqueeze(chosen, axes=[axis]), along(b, positions(b, classes), axis, rank))
    return b.Gather(values, b.Cast(is_hot, to=DType.INT32))


@decomposition("Trilu")
def triangle_by_where(b: Builder, root: Node) -> Value | None:
    """Trilu -> Where, on a comparison of the rows' and the columns' numbers."""
    x, offset = root.operands[0], root.input(1)
    if x.dtype is DType.STRING:
        return None
    rows, columns = (positions(b, size_of(b, x, axis)) for axis in (-2, -1))
    diagonals = b.Sub(columns, building.unsqueezed(b, rows, [1]))
    is_dropped = b.op("Less" if root.get("upper") else "Greater", diagonals, offset or 0)
    return b.Where(is_dropped, np.zeros((), x.dtype.numpy), x)


@decomposition("CumSum", "CumProd")
def running_total_by_doubling(b: Builder, root: Node) -> Value | None:
    """CumSum or CumProd along an axis of fixed size -> log2(size) steps with shifted copies.

    After the steps with shifts of 1, 2 and 4, each place holds the total of the 8 up to it.
    """
    y, axis = root.operands[0], root.operands[1].array
    if axis is None or y.rank is None:
        return None
    rank, place = y.rank, int(axis.item()) % y.rank
    size = size_of(b, y, place)
    if not isinstance(size, int) or size == 0:
        return None
    combine, neutral = ("Add", 0) if root.is_op("CumSum") else ("Mul", 1)

    def shifted(x: Value, distance: int) -> Value:
        pads = [0] * 2 * rank
        pads[place + rank if root.get("reverse") else place] = distance
        padded = b.Pad(x, pads, neutral)
        start, end = (distance, size + distance) if root.get("reverse") else (0, size)
        return b.Slice(padded, starts=[start], ends=[end], axes=[place])

    y = shifted(y, 1) if root.get("exclusive") else y
    for power in range((size - 1).bit_length()):
        y = b.op(combine, y, shifted(y, 2**power))
    return y


@decomposition("CumSum")
def running_sum_by_product(b: Builder, root: Node) -> Value | None:
    """CumSum of integers along an axis of any size -> a product with a triangle of ones."""
    x, axis = root.operands[0], root.operands[1].array
    if axis is None or x.rank is None or not x.dtype.is_integer:
        return None
    place, swap = int(axis.item()) % x.rank, list(range(x.rank))
    swap[place], swap[-1] = swap[-1], swap[place]
    columns = positions(b, size_of(b, x, place))
    rows = building.unsqueezed(b, columns, [1])
    earlier, later = (columns, rows) if root.get("reverse") else (rows, columns)
    counts = b.Less(earlier, later) if root.get("exclusive") else b.Not(b.Less(later, earlier))
    total = b.MatMul(building.transposed(b, x, swap), b.Cast(counts, to=x.dtype))
    return building.transposed(b, total, swap)


@decomposition("Range")
def range_by_positions(b: Builder, root: Node) -> Value:
    """Range -> start + step * the places of a vector of ones."""
    start, _, step = root.operands
    # The count is worked out in doubles, as onnxruntime does it.
    first, end, stride = (cast(b, value, DType.FLOAT64) for value in root.operands)
    count = b.Div(b.Sub(end, first), stride)
    whole = b.Cast(count, to=DType.INT64)
    rounded_up = b.Add(whole, cast(b, b.Less(cast(b, whole, DType.FLOAT64), count), DType.INT64))
    length = b.Max(rounded_up, 0)
    places = building.positions_without_range(b, b.Reshape(length, [1]))
    return b.Add(b.Mul(cast(b, places, start.dtype), step), start)


@decomposition("TopK", since_opset=11)
def smallest_by_negation(b: Builder, root: Node) -> list[Value] | None:
    """TopK of the smallest floats -> TopK of the largest of their negatives."""
    x, count = root.operands
    if root.get("largest") or not x.dtype.is_float:
        return None
    values, places = b.like(root, b.Neg(x), count, largest=None).results
    return [b.Neg(values), places]


RULES = (
    gather_tuples_by_gather,
    scatter_tuples_by_elements,
    gather_elements_by_gather,
    slice_by_gather,
    one_hot_by_comparison,
    triangle_by_where,
    running_total_by_doubling,
    running_sum_by_product,
    range_by_positions,
    smallest_by_negation,
)
