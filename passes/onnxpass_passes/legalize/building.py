"""Steps that several decompositions and adapters build alike, at whatever opset is in force."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from onnxpass import Array, Builder, DType, Shape, Value, dims
from onnxpass_passes.common.ranges import Ranges
from onnxpass_passes.common.reshapes import constant_target, steps_agree

Size: TypeAlias = int | Value
"""The size of an axis: a number, or an int64 tensor of shape [1] that holds it."""


def cast(b: Builder, x: Value, dtype: DType) -> Value:
    """`x` in this type. A constant is converted at once."""
    if x.dtype is dtype:
        return x
    return b.constant(x.array, dtype) if x.constant else b.Cast(x, to=dtype)


def transposed(b: Builder, x: Value, perm: Iterable[int]) -> Value:
    """`x` with its axes in this order."""
    order = list(perm)
    if order == sorted(order):
        return x
    if (array := x.array) is not None:
        return b.constant(array.transpose(order))
    return b.Transpose(x, perm=order)


def unsqueezed(b: Builder, x: Value, axes: Iterable[int]) -> Value:
    """`x` with axes of size 1 at these places, if any."""
    places = tuple(axes)
    if places and (array := x.array) is not None:
        return b.constant(np.expand_dims(array, places))
    return b.Unsqueeze(x, axes=list(places)) if places else x


def along(b: Builder, vector: Value, axis: int, rank: int) -> Value:
    """A vector made to broadcast along one axis of a tensor of this rank."""
    return unsqueezed(b, vector, range(1, rank - axis % rank))


def size_of(b: Builder, x: Value, axis: int) -> Size:
    """The size of an axis."""
    shape = x.shape
    if shape and isinstance(size := shape[axis], int):
        return size
    return b.Gather(b.Shape(x), [axis % len(shape) if shape else axis])


def sizes_of(b: Builder, x: Value) -> list[Size]:
    """The size of each axis of a tensor whose rank is known."""
    assert x.rank is not None
    return [size_of(b, x, axis) for axis in range(x.rank)]


def as_size(b: Builder, count: Value) -> Size:
    """A tensor of one element, of any numeric type, as a size."""
    if (array := count.array) is not None:
        return int(array.item())
    return b.Reshape(cast(b, count, DType.INT64), [1])


def product(b: Builder, sizes: Iterable[Size]) -> Size:
    """The product of some sizes."""

    def multiply(left: Size, right: Size) -> Size:
        if isinstance(left, int) and isinstance(right, int):
            return left * right
        return right if left == 1 else left if right == 1 else b.Mul(left, right)

    first: Size = 1
    return functools.reduce(multiply, sizes, first)


def vector(b: Builder, sizes: Sequence[Size]) -> Value:
    """Sizes as one int64 tensor."""
    if all(isinstance(size, int) for size in sizes):
        return b.constant(list(sizes), "int64")
    parts = [b.constant([size]) if isinstance(size, int) else size for size in sizes]
    return b.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]


def scalar(b: Builder, size: Size, dtype: DType = DType.INT64) -> Value:
    """A size as a tensor of no axes."""
    if isinstance(size, int):
        return b.constant(size, dtype)
    return cast(b, b.Squeeze(size, axes=[0]), dtype)


def positions(b: Builder, size: Size) -> Value:
    """0, 1, ... up to `size`, which is left out, in int64."""
    if isinstance(size, int):
        return b.constant(np.arange(size, dtype=np.int64))
    if b.supports("Range"):
        return b.Range(0, scalar(b, size), 1)
    return positions_without_range(b, size)


def positions_without_range(b: Builder, size: Value) -> Value:
    """As `positions`, in ops of opset 9."""
    return b.Squeeze(b.NonZero(b.ConstantOfShape(size, value=np.ones(1, "f"))), axes=[0])


def flat_places(b: Builder, coordinates: list[Value], sizes: list[Size]) -> Value:
    """The place in row-major order of some coordinates, which broadcast, along these axes."""
    place = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:], strict=False):
        place = b.Add(b.Mul(place, scalar(b, size)), coordinate)
    return place


def from_the_front(b: Builder, indices: Value, size: Size) -> Value:
    """Indices into an axis of this size, with the negative ones counted from its start."""
    if Ranges().of(indices).low >= 0:
        return indices
    if (array := indices.array) is not None and isinstance(size, int):
        return b.constant(np.where(array < 0, array + size, array), indices.dtype)
    is_negative = b.Cast(b.Less(indices, 0), to=indices.dtype)
    return b.Add(indices, b.Mul(is_negative, scalar(b, size, indices.dtype)))


def reshape(b: Builder, x: Value, target: Value, *, allowzero: bool = True) -> Value:
    """`x` in the shape `target`, in which 0 means an empty axis and not a copy of the old size.

    Args:
        allowzero: Whether the attribute of that name may be used, where the opset has it.
    """
    old, entries = x.shape, target.elements
    if entries is not None and all(dims.known_different(entry, 0) for entry in entries):
        return b.Reshape(x, target)
    if old is not None and entries is not None:
        if (constant := constant_target(old, ((entries, True),))) is not None:
            return b.Reshape(x, list(constant))
        if steps_agree(old, ((entries, True),), ((entries, False),)):
            return b.Reshape(x, target)
    if allowzero and b.opset >= 14:
        return b.Reshape(x, target, allowzero=1)
    # An empty tensor is first given a 0 wherever the target has one, for the Reshape to copy.
    ones_and_zeros = cast(b, cast(b, target, DType.BOOL), DType.INT64)
    return b.Reshape(b.Expand(b.Reshape(x, [-1]), ones_and_zeros), target)


def fixed(shape: Shape | None) -> tuple[int, ...] | None:
    """The sizes as numbers, if all of them are."""
    if shape is None or not all(isinstance(size, int) for size in shape):
        return None
    return tuple(size for size in shape if isinstance(size, int))


def fits_float_attribute(array: Array) -> bool:
    """Whether float32, in which attributes are stored, holds these numbers exactly."""
    with np.errstate(over="ignore"):
        return np.array_equal(array.astype(np.float32), array, equal_nan=True)
