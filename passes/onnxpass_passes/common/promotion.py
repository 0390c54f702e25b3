"""Which element types hold which."""

from __future__ import annotations

import copy
from collections.abc import Collection

import numpy as np
import onnx

from onnxpass import DType, Tensor

NUMERIC = (
    *(DType.BOOL, DType.INT8, DType.UINT8, DType.INT16, DType.UINT16, DType.INT32, DType.UINT32),
    *(DType.INT64, DType.UINT64, DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64),
)
"""The types that promotion may arrive at, from the narrowest to the widest."""

MANTISSA_BITS = {DType.FLOAT16: 11, DType.BFLOAT16: 8, DType.FLOAT32: 24, DType.FLOAT64: 53}
"""The bits of an integer that each float type holds exactly."""


def kind(dtype: DType) -> int:
    """0 for bool, 1 for integers and 2 for floats."""
    return 2 if dtype.is_float else int(dtype.is_integer)


def is_number(dtype: DType) -> bool:
    """Whether a Cast can take this to and from the other real types. Bool counts."""
    return dtype is DType.BOOL or dtype.is_integer or dtype.is_float


def promotes(source: DType, target: DType) -> bool:
    """Whether `target` has the range of `source`, and its fractions if it has any.

    As in PyTorch and C, every integer promotes to float32, which rounds those past 2**24.
    """
    if source is target or source is DType.BOOL:
        return True
    if source.is_float:
        return target.is_float and target.bits > source.bits
    if target.is_float:
        return target.bits >= min(32, 2 * source.bits)
    loses_sign = source.name.startswith("INT") and target.name.startswith("UINT")
    return target.is_integer and target.bits > source.bits and not loses_sign


def common_type(dtypes: Collection[DType]) -> DType:
    """The narrowest type that all of these promote to."""
    choices = (*dtypes, *NUMERIC)
    return next(target for target in choices if all(promotes(d, target) for d in dtypes))


def convert_exactly(tensor: Tensor, dtype: DType) -> Tensor | None:
    """The same numbers in another type, if it holds every one of them."""
    array = tensor.array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.numpy)
        back = converted.astype(array.dtype)
        # A negative integer survives the way to an unsigned type and back.
        is_same = ((back == array) | (back != back) & (array != array)) & (
            (converted < 0) == (array < 0)
        )
    return Tensor(converted) if is_same.all() else None


def with_dtype(declared: onnx.TypeProto | None, dtype: DType) -> onnx.TypeProto | None:
    """A stated tensor type with another element type."""
    changed = copy.deepcopy(declared)
    if changed is not None:
        changed.tensor_type.elem_type = dtype
    return changed


def holds_exactly(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if not (wide in MANTISSA_BITS or wide.is_integer) or wide.bits < 8:
        return False
    if narrow is DType.BOOL:
        return True
    if narrow.is_integer and narrow.bits >= 8:
        loses_sign = narrow.name.startswith("INT") and wide.name.startswith("UINT")
        return narrow.bits <= MANTISSA_BITS.get(wide, wide.bits - 1) and not loses_sign
    return narrow in MANTISSA_BITS and wide in MANTISSA_BITS and wide.bits > narrow.bits
