"""Filling an input with values that suit its role."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.random import Generator

from onnxpass import dims
from onnxpass.ir.tensors import Array
from onnxpass.ir.types import DType
from onnxpass.runtime.generation.operands import Call, Interval, Role
from onnxpass.runtime.generation.sizes import Bindings
from onnxpass.runtime.generation.usage import Usage


def fill(
    usage: Usage, dtype: DType, shape: tuple[int, ...], sizes: Bindings, rng: Generator, seed: int
) -> Array:
    """An ordinary value for one input. Odd and even seeds differ in kind, not only by chance."""
    if not math.prod(shape):
        return np.zeros(shape, dtype.numpy)
    return np.asarray(_values(usage, dtype, shape, sizes, rng, seed)).astype(dtype.numpy, order="C")


def _values(
    usage: Usage, dtype: DType, shape: tuple[int, ...], sizes: Bindings, rng: Generator, seed: int
) -> Any:
    if dtype is DType.STRING:
        return rng.choice(["a", "the", "Model", "two words", "größe"], shape)
    if usage.role is Role.MASK:
        return _right_padding(shape, seed)
    valid = valid_values(usage, dtype, shape, sizes)
    if isinstance(valid, np.ndarray):
        return valid
    if usage.role is Role.POSITION:
        positions = np.broadcast_to(np.arange(shape[-1]), shape)
        return positions if valid is None else valid.low + positions % (valid.high - valid.low + 1)
    if usage.role is Role.LENGTH:
        low, high = valid or Interval(1, max(sizes.values(), default=4))
        return np.maximum(high - np.arange(math.prod(shape)).reshape(shape), low)
    if valid is not None:
        return _within(valid, usage.role, dtype, shape, rng, seed)
    if dtype is DType.BOOL:
        return rng.integers(0, 2, shape, np.uint8) if shape else seed % 2 == 0
    if not dtype.is_integer:
        # Positive inputs keep a Log or Sqrt finite, so that there is something to compare.
        values = rng.standard_normal(shape, np.float32)
        return np.abs(values) + 0.05 if seed % 2 else values
    if usage.thresholds and math.prod(shape) == 1:
        choices = [*usage.thresholds, 1]
        return np.full(shape, choices[seed % len(choices)])
    return rng.integers(1, limits(dtype).high + 1 if dtype.bits <= 8 else 5, shape, np.int16)


def valid_values(
    usage: Usage, dtype: DType, shape: tuple[int, ...], sizes: Bindings
) -> Interval | Array | None:
    """The interval that suits all readers of an input, or the very values that one asks for."""
    valid = None
    for demand in usage.demands:
        shapes = tuple(tuple(_size(dim, sizes) for dim in each) for each in demand.shapes)
        try:
            wanted = demand.make(Call(shapes, demand.settings, shape))
        except (LookupError, ValueError, TypeError, ZeroDivisionError):
            continue  # A rank is unknown, or the node is invalid.
        if isinstance(wanted, Interval):
            low, high = (_spread(end, shape) - demand.offset for end in wanted)
            earlier = valid or Interval(0 if demand.role is Role.INDEX else -math.inf, math.inf)
            valid = Interval(np.maximum(low, earlier.low), np.minimum(high, earlier.high))
        elif demand.role is usage.role and np.size(wanted) and not demand.is_partial:
            return np.asarray(np.resize(np.asarray(wanted), shape) - demand.offset)
    if valid is None:
        return None
    high = np.minimum(valid.high, limits(dtype).high)
    return Interval(valid.low, np.maximum(high, valid.low))


def limits(dtype: DType) -> Interval:
    """The least and the greatest finite number of a type."""
    if dtype.is_integer:
        whole = ml_dtypes.iinfo(dtype.numpy)  # type: ignore[no-untyped-call]
        return Interval(int(whole.min), int(whole.max))
    if dtype.is_float:
        real = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
        return Interval(float(real.min), float(real.max))
    return Interval(0, 1)


def _size(dim: dims.Dim, sizes: Bindings) -> int:
    size = dims.evaluate(dim, sizes)
    return size if isinstance(size, int) else 1


def _spread(end: Any, shape: tuple[int, ...]) -> Array:
    """An end of an interval, for each place of the last axis if it has one for each."""
    ends = np.asarray(end, np.float64)
    return ends if ends.shape == shape[-1:] else np.asarray(ends.min())


def _within(
    valid: Interval, role: Role, dtype: DType, shape: tuple[int, ...], rng: Generator, seed: int
) -> Any:
    low, high = valid
    if role is Role.SETTING and dtype.is_float:
        return rng.uniform(low, high, shape)
    low, high = np.ceil(low).astype(np.int64), np.floor(high).astype(np.int64)
    high = np.maximum(low, high)
    if role is not Role.INDEX or len(shape) != 2 or low.any():
        return rng.integers(low, high + 1, shape)
    # Rows of token ids end in the id 0 where the mask ends in zeros.
    return rng.integers(np.where(high > 1, 1, 0), high + 1, shape) * _right_padding(shape, seed)


def _right_padding(shape: tuple[int, ...], seed: int) -> Array:
    """Ones, then zeros: rows of different lengths."""
    rows, width = math.prod(shape[:-1]), shape[-1]
    lengths = np.maximum(width - (np.arange(rows) + seed % 2) * max(width // 4, 1), 1)
    return (np.arange(width) < lengths[:, None]).reshape(shape)
