"""When constants may be regrouped: the result may round otherwise, but not overflow or cancel."""

from __future__ import annotations

import numpy as np

from onnxpass import Array, DType, Value

FLOATS = frozenset({DType.FLOAT16, DType.FLOAT32, DType.FLOAT64})

# Past these, where a scaling or a shift happens decides whether ordinary values survive it.
_LARGEST_SCALE = {DType.FLOAT16: 2.0**6, DType.FLOAT32: 2.0**32, DType.FLOAT64: 2.0**64}
_LARGEST_SHIFT = {DType.FLOAT16: 4.0, DType.FLOAT32: 256.0, DType.FLOAT64: 2.0**24}


def peak(array: Array | float) -> float:
    """The greatest magnitude in `array`."""
    return float(np.max(np.abs(array), initial=0))


def is_mild_scale(scale: Array, dtype: DType) -> bool:
    """Whether multiplying by `scale` sooner or later makes no difference but for rounding."""
    limit = _LARGEST_SCALE[dtype]
    # Pruned channels have scales near 0. Only float16 is too narrow to carry them in a weight.
    least = np.abs(scale).min() if dtype is DType.FLOAT16 else peak(scale)
    return bool(1 / limit <= least and peak(scale) <= limit)


def is_mild_shift(shift: Array, dtype: DType) -> bool:
    """Whether `shift` may be added later. A large one cancels against its operand: `x - 1e6`."""
    return peak(shift) <= _LARGEST_SHIFT[dtype]


def narrowed(array: Array, dtype: DType) -> Array | None:
    """`array` in `dtype`, unless it is not finite there or has sunk below the normal numbers."""
    with np.errstate(over="ignore"):
        result = np.asarray(array).astype(dtype.numpy, copy=False)
    has_sunk = 0 < peak(array) < np.finfo(dtype.numpy).smallest_normal
    return None if has_sunk or not np.isfinite(result).all() else result


def scalar(value: Value, beside: Value) -> float | None:
    """The number in a one-element constant that does not raise the rank of `beside`."""
    tensor = value.constant
    if tensor is None or tensor.size != 1:
        return None
    if tensor.shape and (beside.rank is None or len(tensor.shape) > beside.rank):
        return None
    return float(tensor.array.item())
