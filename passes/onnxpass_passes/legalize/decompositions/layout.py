"""Decompositions of the ops that reshape, split and repeat."""

from __future__ import annotations

import itertools

import numpy as np

from onnxpass import Builder, DType, Node, Value, ops
from onnxpass.ops import Trait
from onnxpass_passes.common.values import END, axes_of, axis_of
from onnxpass_passes.legalize import building
from onnxpass_passes.legalize.building import Size, size_of
from onnxpass_passes.legalize.decompositions.declaring import decomposition

_MAX_COPIES = 64


@decomposition("Dropout", "Identity", since_opset=7)
def pass_through(b: Builder, root: Node) -> list[Value] | None:
    """Identity, or a Dropout that is not training -> its input, and a mask that keeps all."""
    x = root.operands[0]
    # Without a node of its own, such an output would be written with an Identity again.
    is_needed = root.output.is_output and (x.is_output or not x.producer or x.graph is not b.graph)
    if ops.has(root, Trait.RANDOM) or (is_needed and root.is_op("Identity")):
        return None
    if len(root.results) == 1 or b.opset < 12:
        return [x]
    return [x, b.ConstantOfShape(b.Shape(x), value=np.ones(1, bool))]


@decomposition("Reshape", since_opset=14)
def reshape_without_allowzero(b: Builder, root: Node) -> Value | None:
    """Reshape with allowzero -> one without, which is right for empty tensors too."""
    return building.reshape(b, *root.operands, allowzero=False) if root.get("allowzero") else None


@decomposition("Unsqueeze", since_opset=7)
def unsqueeze_one_at_a_time(b: Builder, root: Node) -> Value | None:
    """Unsqueeze of several axes -> one for each."""
    y, axes, rank = root.operands[0], root.get("axes"), root.output.rank
    if not isinstance(axes, tuple) or len(axes) < 2 or rank is None:
        return None
    for axis in sorted(axis % rank for axis in axes):
        y = b.Unsqueeze(y, axes=[axis])
    return y


@decomposition("Squeeze", since_opset=7)
def squeeze_one_at_a_time(b: Builder, root: Node) -> Value | None:
    """Squeeze of several axes -> one for each."""
    y, axes = root.operands[0], axes_of(root)
    if axes is None or len(axes) < 2:
        return None
    for axis in sorted(axes, reverse=True):
        y = b.Squeeze(y, axes=[axis])
    return y


@decomposition("Flatten", "Squeeze", "Unsqueeze")
def regroup_by_reshape(b: Builder, root: Node) -> Value | None:
    """Flatten, Squeeze or Unsqueeze -> Reshape."""
    x, rank, axes = root.operands[0], root.output.rank, root.get("axes")
    if x.rank is None or rank is None:
        return None
    sizes = building.sizes_of(b, x)
    if root.is_op("Flatten"):
        axis = root.get("axis")
        sizes = [building.product(b, sizes[:axis]), building.product(b, sizes[axis:])]
    elif (shape := building.fixed(root.output.shape)) is not None:
        sizes = list(shape)
    elif not isinstance(axes, tuple):
        return None
    elif root.is_op("Squeeze"):
        sizes = [size for axis, size in enumerate(sizes) if {axis, axis - x.rank}.isdisjoint(axes)]
    else:
        for axis in sorted(axis % rank for axis in axes):
            sizes.insert(axis, 1)
    return building.reshape(b, x, building.vector(b, sizes))


@decomposition("Shape", since_opset=15)
def slice_whole_shape(b: Builder, root: Node) -> Value | None:
    """Shape with start or end -> a Slice of the whole shape."""
    start, end = root.get("start"), root.get("end", END)
    if (start, end) == (0, END):
        return b.Shape(*root.operands) if root.attributes else None
    return b.Slice(b.Shape(*root.operands), starts=[start], ends=[end])


@decomposition("Size")
def size_by_shape(b: Builder, root: Node) -> Value:
    """Size -> the product of the shape."""
    return b.ReduceProd(b.Shape(*root.operands), keepdims=0)


@decomposition("Split")
def split_by_slices(b: Builder, root: Node) -> list[Value] | None:
    """Split -> a Slice for each part."""
    x, axis, count = root.operands[0], root.get("axis"), root.output_count
    sizes, total = root.get("split"), size_of(b, x, axis)
    if isinstance(sizes, tuple):
        bounds: list[Size] = [0, *itertools.accumulate(sizes)]
    elif sizes is None and isinstance(total, int):
        bounds = [-(-total // count) * index for index in range(count + 1)]
    elif b.opset < 10:
        return None
    else:
        part = b.Div(b.Add(total, count - 1), count) if sizes is None else None
        bounds = [0]
        for index in range(count):
            size = part or b.Gather(sizes, [index])
            bounds.append(b.Add(size, bounds[-1]) if index else size)
    return [
        b.Slice(x, building.vector(b, [start]), building.vector(b, [end]), [axis])
        for start, end in itertools.pairwise(bounds)
    ]


@decomposition("Tile")
def tile_by_concat(b: Builder, root: Node) -> Value | None:
    """Tile with a few constant repeats -> Concats."""
    y, repeats = root.operands[0], root.get("repeats")
    if not isinstance(repeats, tuple) or not all(0 < n <= _MAX_COPIES for n in repeats):
        return None
    for axis, count in enumerate(repeats):
        y = b.Concat(*[y] * count, axis=axis) if count > 1 else y
    return y


@decomposition("Expand")
def expand_by_tile(b: Builder, root: Node) -> Value | None:
    """Expand between fixed shapes -> Tile."""
    x = root.operands[0]
    old, new = building.fixed(x.shape), building.fixed(root.output.shape)
    if old is None or new is None or 0 in new:
        return None
    added = len(new) - len(old)
    repeats = [size // had for size, had in zip(new, (1,) * added + old, strict=True)]
    y = building.unsqueezed(b, x, range(added))
    return b.Tile(y, repeats) if max(repeats, default=1) > 1 else y


@decomposition("Expand")
def expand_by_product(b: Builder, root: Node) -> Value | None:
    """Expand -> a product with ones."""
    x, shape = root.operands
    if x.dtype is DType.STRING:
        return None
    ones = b.ConstantOfShape(shape, value=np.ones(1, x.dtype.numpy))
    return b.op("And" if x.dtype is DType.BOOL else "Mul", x, ones)


@decomposition("ConstantOfShape")
def fill_by_expand(b: Builder, root: Node) -> Value:
    """ConstantOfShape -> Expand of a scalar."""
    fill = root.get("value")
    return b.Expand(np.float32(0) if fill is None else fill.array.reshape(()), *root.operands)


@decomposition("DepthToSpace", "SpaceToDepth")
def move_blocks_by_transpose(b: Builder, root: Node) -> Value:
    """DepthToSpace or SpaceToDepth -> a Transpose between Reshapes."""
    [x], block, is_depth_first = root.operands, root.get("blocksize"), root.get("mode") != "CRD"
    batch, channels, height, width = (size_of(b, x, axis) for axis in range(4))

    def over(size: Size, divisor: int) -> Size:
        return size // divisor if isinstance(size, int) else b.Div(size, divisor)

    if root.is_op("DepthToSpace"):
        depth = over(channels, block * block)
        parts = [block, block, depth] if is_depth_first else [depth, block, block]
        split = [batch, *parts, height, width]
        perm = [0, 3, 4, 1, 5, 2] if is_depth_first else [0, 1, 4, 2, 5, 3]
        joined = [batch, depth, *(building.product(b, [size, block]) for size in (height, width))]
    else:
        rows, columns = over(height, block), over(width, block)
        split = [batch, channels, rows, block, columns, block]
        perm = [0, 3, 5, 1, 2, 4] if is_depth_first else [0, 1, 3, 5, 2, 4]
        joined = [batch, building.product(b, [channels, block * block]), rows, columns]
    moved = b.Transpose(building.reshape(b, x, building.vector(b, split)), perm=perm)
    return building.reshape(b, moved, building.vector(b, joined))


@decomposition(*ops.named(Trait.REDUCING), since_opset=13)
def reduce_over_no_axes(b: Builder, root: Node) -> Value | None:
    """A reduction with noop_with_empty_axes and no axes -> one over a new axis of size 1."""
    x, axes = root.operands[0], root.input(1)
    if not root.get("noop_with_empty_axes") or (axes and axes.shape != (0,)):
        return None
    return b.op(root.op_type, b.Unsqueeze(x, axes=[0]), axes=[0], keepdims=0)


@decomposition("ArgMax", "ArgMin", since_opset=12)
def last_index_by_reversal(b: Builder, root: Node) -> Value | None:
    """ArgMax or ArgMin with select_last_index -> the first index along the reversed axis."""
    [x], axis = root.operands, axis_of(root)
    if not root.get("select_last_index") or axis is None:
        return None
    reverse = b.Slice(x, starts=[-1], ends=[-END], axes=[axis], steps=[-1])
    first = b.like(root, reverse, select_last_index=None).output
    return b.Sub(b.Sub(building.scalar(b, size_of(b, x, axis)), 1), first)


RULES = (
    pass_through,
    reshape_without_allowzero,
    unsqueeze_one_at_a_time,
    squeeze_one_at_a_time,
    regroup_by_reshape,
    slice_whole_shape,
    size_by_shape,
    split_by_slices,
    tile_by_concat,
    expand_by_tile,
    expand_by_product,
    fill_by_expand,
    move_blocks_by_transpose,
    reduce_over_no_axes,
    last_index_by_reversal,
)
