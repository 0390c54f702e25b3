"""A few changes of feeds that work, which stay valid and show the usual faults of rewrites."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from onnxpass.ir.tensors import Array
from onnxpass.ir.types import DType, TensorType
from onnxpass.runtime.feeds import Feeds
from onnxpass.runtime.generation.operands import Interval, Role
from onnxpass.runtime.generation.sizes import Bindings, bind, shapes_of
from onnxpass.runtime.generation.usage import Usage
from onnxpass.runtime.generation.values import fill, limits, valid_values

_ROW_SCALES = (1.0, 0.02, 4.0, 0.3)
_LARGE_ID = 2**24 + 1
"""The first whole number that float32 cannot hold."""
_LARGE_COUNT = 4000

Change: TypeAlias = Callable[[Usage, Array], Array | None]
"""A new value for one input, or None to leave it."""


def variations(inputs: Sequence[Usage], feeds: Feeds, room: int) -> Iterator[Feeds]:
    """Up to four sets of feeds. `room` is how many bytes of defaults may be overridden."""
    rng, sizes = np.random.default_rng(0), bind(inputs, shapes_of(feeds))
    yield from changed(inputs, feeds, lambda usage, array: _uneven(usage, array, sizes, rng))
    # A model may well reject another axis, which must not cost the check of the other defaults.
    numbers: dict[str, Array] = {}
    settings: dict[str, Array] = {}
    for usage in inputs:
        default = usage.default
        if default is None or usage.name in feeds or default.nbytes > room:
            continue
        other = _other_default(usage, default.array, sizes, rng)
        if other is not None and not np.array_equal(other, default.array):
            is_setting = usage.role is Role.SETTING and not default.dtype.is_float
            (settings if is_setting else numbers)[usage.name] = np.asarray(
                other, default.dtype.numpy
            )
            room -= default.nbytes
    if numbers:
        yield {**feeds, **numbers}
    yield from changed(inputs, feeds, lambda usage, array: _whole(usage, array, rng))
    if settings:
        yield {**feeds, **settings}


def changed(inputs: Sequence[Usage], feeds: Feeds, change: Change) -> Iterator[Feeds]:
    """`feeds` with `change` made to each tensor of numbers or bools, if any then differs."""
    new = {}
    for usage in inputs:
        if usage.name not in feeds or not isinstance(usage.type, TensorType):
            continue
        old, dtype = np.asarray(feeds[usage.name]), usage.type.dtype
        if not old.size or not (dtype.is_float or dtype.is_integer or dtype is DType.BOOL):
            continue
        with np.errstate(all="ignore"):
            array = change(usage, old)
            if array is not None and dtype.is_float:
                array = np.where(np.isfinite(old), np.clip(array, *limits(dtype)), old)
            if array is not None and not np.array_equal(array, old):
                new[usage.name] = np.asarray(array).astype(old.dtype, order="C")
    if new:
        yield {**feeds, **new}


def is_plain_float(usage: Usage, array: Array) -> bool:
    """Whether any finite numbers are valid here. Zeros and ones alone may be a mask in disguise."""
    if usage.role is not Role.DATA or not DType.of(array.dtype).is_float:
        return False
    return array.ndim < 2 or not ((array == 0) | (array == 1)).all() or not array.any()


def _uneven(usage: Usage, array: Array, sizes: Bindings, rng: Generator) -> Array | None:
    """Masks with left padding and holes, large ids, short rows, and rows of other scales."""
    dtype = DType.of(array.dtype)
    if usage.role is Role.MASK or (usage.role is Role.DATA and dtype is DType.BOOL and array.ndim):
        return _left_padding_and_holes(array.shape)
    valid = valid_values(usage, dtype, array.shape, sizes)
    if usage.role is Role.INDEX and isinstance(valid, Interval):
        below_top = np.maximum(valid.high - rng.integers(0, 3, array.shape), valid.low)
        large = np.where(rng.random(array.shape) < 0.3, below_top, array)
        large.flat[-1] = np.ravel(valid.high)[-1]
        return np.maximum(large, array)
    if usage.role is Role.LENGTH:
        return np.where(np.arange(array.size).reshape(array.shape) % 2, array, (array + 1) // 2)
    if usage.role is Role.DATA and dtype.is_integer and dtype.bits >= 32 and usage.is_free:
        if usage.thresholds and array.size == 1:
            return None  # It chooses a mode, as a sample rate does.
        low = 1 if usage.is_counted else _LARGE_ID
        return rng.integers(low, low + _LARGE_COUNT, array.shape)
    if is_plain_float(usage, array) and array.ndim > 1 and len(array) > 1:
        scales = np.resize(np.array(_ROW_SCALES, np.float32), len(array))
        scales = scales if usage.is_free else np.minimum(scales, 1)
        return np.asarray(array * scales.reshape(-1, *[1] * (array.ndim - 1)))
    return None


def _left_padding_and_holes(shape: tuple[int, ...]) -> Array:
    """Even rows start with zeros, each has a hole, and odd rows end in a zero. None is empty."""
    width = shape[-1]
    mask = np.ones((math.prod(shape[:-1]), width), bool)
    mask[::2, : (width + 2) // 4] = False
    if width > 2:
        mask[1::2, width // 2] = False
    if width > 3:
        mask[::2, width - 2] = False
    if width > 4:
        mask[1::2, -1] = False
    return mask.reshape(shape)


def _whole(usage: Usage, array: Array, rng: Generator) -> Array | None:
    """Whole numbers and exact zeros, which a step or a singularity shows to have been blurred."""
    if not is_plain_float(usage, array) or array.size == 1:
        return None
    if not usage.is_free and array.ndim < 2:
        return None  # A few settings, such as the speed of a voice.
    values = array.astype(np.promote_types(array.dtype, np.float32))
    largest = np.abs(values).max()
    if 0 < largest < 1 and usage.is_free:
        values = values / largest
    return np.where(rng.random(array.shape, np.float32) < 0.25, 0, np.round(values) + 0.0)


def _other_default(usage: Usage, default: Array, sizes: Bindings, rng: Generator) -> Array | None:
    dtype = DType.of(default.dtype)
    if usage.role is Role.SIZE or not default.size:
        return None
    if usage.role is not Role.DATA:
        tries = (fill(usage, dtype, default.shape, sizes, rng, seed) for seed in range(1, 9))
        return next((other for other in tries if not np.array_equal(other, default)), None)
    if dtype is DType.BOOL:
        return ~default
    if dtype.is_integer:
        # Never onto 0, since it may be a divisor.
        step = np.where((default == -1) | (default == limits(dtype).high), -1, 1)
        return np.asarray(default + step.astype(default.dtype)) if usage.is_free else None
    if not dtype.is_float:
        return None
    # Signs stay, and nothing grows. Only zeros, on which a factor has no effect, are replaced.
    factors = rng.uniform(0.6, 0.85, default.shape)
    return np.asarray(default * factors if default.any() else 1 - factors)
