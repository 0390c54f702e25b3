"""The standard ops that move, pick or pad elements."""

from __future__ import annotations

from collections.abc import Collection, Hashable

from onnxpass import dims
from onnxpass.dims import Dim
from onnxpass.ir.graph import Node
from onnxpass.ops.axes import (
    AxisRule,
    NoRule,
    aligned,
    chosen_axes,
    chosen_axis,
    entries,
    every_axis,
    relate,
    shape_of,
)
from onnxpass.ops.table import Trait, declare


def _in_place(node: Node, changed: Collection[int], operands: int = 1) -> AxisRule:
    """Each axis stays where it is, and along some, places are added, dropped or moved."""
    labels = every_axis(node.input(0))
    results = [labels] * node.output_count
    return relate(node, [labels] * operands, results, positional=changed, resized=changed)


def _reshape(node: Node) -> AxisRule:
    """An axis is kept if it has the same size, and as many elements lie before or after it."""
    old, new = shape_of(node.input(0)), shape_of(node.output)
    waiting: dict[Hashable, list[int]] = {}
    for axis, size in enumerate(old):
        waiting.setdefault((dims.product(old[:axis]), size), []).append(axis)
    strides = {(dims.product(old[a + 1 :]), size): a for a, size in enumerate(old) if size != 1}
    labels = []
    for axis, size in enumerate(new):
        sources = waiting.get((dims.product(new[:axis]), size))
        by_stride = strides.get((dims.product(new[axis + 1 :]), size))
        labels.append(sources.pop(0) if sources else by_stride)
    kept = [axis if axis in labels else None for axis in range(len(old))]
    return relate(node, [kept], [labels], stated=labels)


def _squeeze(node: Node) -> AxisRule:
    labels = every_axis(node.input(0))
    if not (gone := chosen_axes(node, "axes", len(labels))):
        return _reshape(node)
    kept = [axis for axis in labels if axis not in gone]
    return relate(node, [labels], [kept], positional=gone, stated=gone)


def _unsqueeze(node: Node) -> AxisRule:
    labels = every_axis(node.input(0))
    rank = len(labels) + len(entries(node, "axes") or ())
    added, remaining = chosen_axes(node, "axes", rank) or (), iter(labels)
    result = [None if axis in added else next(remaining, None) for axis in range(rank)]
    return relate(node, [labels], [result])


def _transpose(node: Node) -> AxisRule:
    labels = every_axis(node.input(0))
    return relate(node, [labels], [chosen_axes(node, "perm", len(labels)) or labels[::-1]])


def _expand(node: Node) -> AxisRule:
    labels, target = every_axis(node.output), node.operands[1].elements
    source = aligned(node.input(0), labels)
    asked = zip(reversed(labels), reversed(target or ()), strict=False)
    stated = labels if target is None else [axis for axis, size in asked if size != 1]
    return relate(node, [source], [labels], stated=stated, broadcasts={0: stated})


def _tile(node: Node) -> AxisRule:
    repeats = entries(node, "repeats")
    if repeats is None:
        raise NoRule
    return _in_place(node, [axis for axis, count in enumerate(repeats) if count != 1])


def _concat(node: Node) -> AxisRule:
    return _in_place(node, [chosen_axis(node, len(shape_of(node.output)), 1)], node.input_count)


def _split(node: Node) -> AxisRule:
    return _in_place(node, [chosen_axis(node, len(shape_of(node.input(0))), 0)])


def _known(node: Node, name: str) -> tuple[Dim, ...] | None:
    """The integers in a setting, unless it is absent or they are not known."""
    try:
        return entries(node, name)
    except NoRule:
        return None


def _slice(node: Node) -> AxisRule:
    rank, starts, ends = len(shape_of(node.input(0))), _known(node, "starts"), _known(node, "ends")
    axes: Collection[int] | None = chosen_axes(node, "axes", rank)
    if axes is None:
        axes = range(rank if starts is None else len(starts))
    steps = _known(node, "steps") if node.input(4) else (1,) * len(axes)
    if starts and ends and steps:
        ranges = zip(axes, starts, ends, steps, strict=False)
        axes = [
            axis
            for axis, start, end, step in ranges
            if (start, step) != (0, 1) or not dims.known_le(dims.MAX_SIZE, end)
        ]
    return _in_place(node, axes)


def _pad(node: Node) -> AxisRule:
    rank = len(shape_of(node.input(0)))
    axes, pads = chosen_axes(node, "axes", rank) or range(rank), _known(node, "pads")
    if pads is None or len(pads) != 2 * len(axes):
        return _in_place(node, axes)
    sides = zip(axes, pads, pads[len(axes) :], strict=False)
    return _in_place(node, [axis for axis, before, after in sides if (before, after) != (0, 0)])


def _resize(node: Node) -> AxisRule:
    shape, labels = shape_of(node.input(0)), every_axis(node.input(0))
    axes = chosen_axes(node, "axes", len(shape)) or labels
    scales, sizes = node.get("scales"), node.get("sizes")
    if sizes:
        targets = _known(node, "sizes")
        kept = [a for a, size in zip(axes, targets or (), strict=False) if size == shape[a]]
    else:
        factors = scales if isinstance(scales, tuple) else ()
        kept = [axis for axis, factor in zip(axes, factors, strict=False) if factor == 1]
    # These shift or rescale even an axis whose size stays.
    is_shifted = node.get("coordinate_transformation_mode", "").startswith("tf_")
    if is_shifted or node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        kept = []
    changed, stated = set(axes) - set(kept), axes if sizes else ()
    return relate(node, [labels], [labels], mixed=changed, resized=changed, stated=stated)


def _gather(node: Node) -> AxisRule:
    data = every_axis(node.input(0))
    axis, indices = chosen_axis(node, len(data)), [("index", a) for a in every_axis(node.input(1))]
    result = [*data[:axis], *indices, *data[axis + 1 :]]
    return relate(node, [data, indices], [result], positional=[axis])


def _unmatched(node: Node, axis: int) -> list[int]:
    """The other axes, along which the indices may have fewer places than the data."""
    pairs = enumerate(zip(shape_of(node.input(0)), shape_of(node.input(1)), strict=False))
    return [other for other, (a, b) in pairs if other != axis and a != b]


def _by_elements(node: Node) -> AxisRule:
    data = every_axis(node.input(0))
    axis = chosen_axis(node, len(data))
    indices, cut = ["index" if a == axis else a for a in data], _unmatched(node, axis)
    result = indices if node.is_op("GatherElements") else data
    return relate(node, [data, indices, indices], [result], positional=[axis, *cut], resized=cut)


def _index_tuples(node: Node, batch_dims: int) -> tuple[range, list[Hashable], range]:
    """For GatherND and ScatterND: labels of the data and the tuples, and the indexed axes."""
    data, shape = every_axis(node.input(0)), shape_of(node.input(1))
    if not shape or not isinstance(shape[-1], int):
        raise NoRule
    tuples: list[Hashable] = [a if a < batch_dims else ("index", a) for a in range(len(shape) - 1)]
    return data, tuples, range(batch_dims, batch_dims + shape[-1])


def _gather_nd(node: Node) -> AxisRule:
    data, tuples, indexed = _index_tuples(node, node.get("batch_dims", 0))
    return relate(node, [data, tuples], [[*tuples, *data[indexed.stop :]]], positional=indexed)


def _scatter_nd(node: Node) -> AxisRule:
    data, tuples, indexed = _index_tuples(node, 0)
    updates = [*tuples, *data[indexed.stop :]]
    return relate(node, [data, tuples, updates], [data], positional=indexed)


def _compress(node: Node) -> AxisRule:
    data = every_axis(node.input(0))
    axis = [chosen_axis(node, len(data))]
    return relate(node, [data, axis], [data], positional=axis, resized=axis)


def _one_hot(node: Node) -> AxisRule:
    indices = every_axis(node.input(0))
    axis = chosen_axis(node, len(indices) + 1)
    result = [*indices[:axis], "class", *indices[axis:]]
    return relate(node, [indices], [result], positional=["class"], stated=["class"])


def _reverse_sequence(node: Node) -> AxisRule:
    labels, batch, time = every_axis(node.input(0)), node.get("batch_axis"), node.get("time_axis")
    return relate(node, [labels, [batch]], [labels], positional=[time])


_RESHAPING = Trait.RESHAPING | Trait.MOVING

declare("Flatten", "Reshape", traits=_RESHAPING, axes=_reshape)
declare("Squeeze", traits=_RESHAPING, axes=_squeeze)
declare("Unsqueeze", traits=_RESHAPING, axes=_unsqueeze)
declare("Transpose", traits=Trait.MOVING, axes=_transpose)
declare("Expand", traits=Trait.MOVING, axes=_expand)
declare("Tile", traits=Trait.MOVING, axes=_tile)
declare("Concat", traits=Trait.MOVING, axes=_concat)
declare("Split", traits=Trait.MOVING, axes=_split)
declare("Slice", traits=Trait.MOVING, axes=_slice)
declare("Gather", traits=Trait.MOVING, axes=_gather)
declare("GatherElements", traits=Trait.MOVING, axes=_by_elements)
declare("GatherND", traits=Trait.MOVING, axes=_gather_nd)
declare("ReverseSequence", traits=Trait.MOVING, axes=_reverse_sequence)
declare("Compress", traits=Trait.MOVING | Trait.DATA_DEPENDENT, axes=_compress)
declare(
    *("DepthToSpace", "SpaceToDepth"),
    traits=Trait.MOVING,
    axes="nchw->nchw",
    positional="chw",
    resized="chw",
)
declare("Pad", axes=_pad)
declare("Resize", "Upsample", axes=_resize)
declare("Scatter", "ScatterElements", axes=_by_elements)
declare("ScatterND", axes=_scatter_nd)
declare("OneHot", traits=Trait.STEP, axes=_one_hot)
declare("Trilu", axes="...rc->...rc", positional="rc")
declare("NonMaxSuppression", "NonZero", "Unique", traits=Trait.STEP | Trait.DATA_DEPENDENT)
declare("CenterCropPad", "Col2Im", "TensorScatter")
