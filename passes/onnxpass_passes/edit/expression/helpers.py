"""The functions that expressions have beside the ONNX ops."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxpass import DType, UsageError, Value
from onnxpass_passes.edit.expression.emitter import Emitter, Operand, as_array


def constant(b: Emitter, data: Operand, dtype: Operand) -> Value:
    """A number or list as a tensor of this dtype."""
    return b.cast(data, _dtype(dtype))


def zeros_like(b: Emitter, x: Operand, dtype: Operand = None) -> Value:
    """Zeros in the shape of `x`."""
    return _filled(b, x, dtype, 0)


def ones_like(b: Emitter, x: Operand, dtype: Operand = None) -> Value:
    """Ones in the shape of `x`."""
    return _filled(b, x, dtype, 1)


def positions(b: Emitter, x: Operand, start: Operand = 0) -> Value:
    """start, start + 1, ... along the last axis, as int64 in the shape of `x`."""
    x, first = b.tensor(x), b.cast(start, DType.INT64)
    if x.rank == 0 or first.rank != 0:
        raise UsageError("positions takes a tensor that has an axis, and a scalar start")
    shape = b.Shape(x)
    length = b.Gather(shape, -1)
    return b.Expand(b.Range(first, length if start == 0 else b.Add(first, length), 1), shape)


def mean_pool(b: Emitter, x: Operand, mask: Operand) -> Value:
    """The mean of `x`, [batch, length, width], over the positions where `mask` is 1."""
    x, mask = b.tensor(x), b.tensor(mask)
    if x.rank not in (3, None) or mask.rank not in (2, None):
        raise UsageError(
            f"mean_pool takes [batch, length, width] and [batch, length], not {x.type} and "
            f"{mask.type}"
        )
    wide = _widened(b, x)
    weights = b.Unsqueeze(b.cast(mask, wide.dtype), axes=[2])
    total = b.ReduceSum(b.Mul(wide, weights), axes=[1], keepdims=0)
    count = b.ReduceSum(weights, axes=[1], keepdims=0)
    return b.cast(b.Div(total, b.Clip(count, min=1e-9)), x.dtype)


def l2_normalize(b: Emitter, x: Operand, axis: Operand = -1) -> Value:
    """`x` divided by its length along an axis. Zeros stay zeros."""
    x = b.tensor(x)
    wide = _widened(b, x)
    length = b.Sqrt(b.ReduceSum(b.Mul(wide, wide), axes=[axis], keepdims=1))
    return b.cast(b.Div(wide, b.Clip(length, min=1e-12)), x.dtype)


def normalize_image(
    b: Emitter, image: Operand, scale: Operand = 1 / 255, mean: Operand = 0, std: Operand = 1
) -> Value:
    """`(image * scale - mean) / std`, from NHWC of any dtype to float32 NCHW."""
    x = b.tensor(image)
    if x.rank not in (4, None):
        raise UsageError(f"normalize_image takes [batch, height, width, channels], not {x.type}")
    channels = x.shape[3] if x.shape else None
    x = b.cast(b.Transpose(x, perm=[0, 3, 1, 2]), DType.FLOAT32)
    steps = ("Mul", "scale", scale, 1), ("Sub", "mean", mean, 0), ("Div", "std", std, 1)
    for op_type, name, given, neutral in steps:
        numbers = as_array(given, DType.FLOAT32)
        if numbers.ndim > 1 or (isinstance(channels, int) and numbers.size not in (1, channels)):
            raise UsageError(f"{name} takes one number, or one for each of {channels} channels")
        if op_type == "Div" and not numbers.all():
            raise UsageError("std cannot be 0")
        if np.any(numbers != neutral):
            x = b.op(op_type, x, numbers.reshape(-1, 1, 1))
    return x


def _dtype(name: Operand) -> DType:
    if not isinstance(name, str):
        raise UsageError('a dtype is written in quotes, as in "int32"')
    return DType.of(name)


def _widened(b: Emitter, x: Value) -> Value:
    """`x` in a float type in which its sums do not overflow."""
    if not x.dtype.is_float:
        raise UsageError(f"it takes floats, not {x.dtype}. Use Cast.")
    return x if x.dtype.bits >= 32 else b.cast(x, DType.FLOAT32)


def _filled(b: Emitter, x: Operand, dtype: Operand, fill: int) -> Value:
    x = b.tensor(x)
    wanted = x.dtype if dtype is None else _dtype(dtype)
    if not wanted:
        raise UsageError("the dtype is not known. Give one with dtype=.")
    return b.ConstantOfShape(b.Shape(x), value=b.tensor([fill], wanted))


HELPERS: dict[str, Callable[..., Value]] = {
    helper.__name__: helper
    for helper in (
        constant,
        l2_normalize,
        mean_pool,
        normalize_image,
        ones_like,
        positions,
        zeros_like,
    )
}
