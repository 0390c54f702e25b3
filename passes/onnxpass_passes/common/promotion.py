"""Which element types hold which, and which of them onnxruntime can compute with."""

from __future__ import annotations

import copy
import functools
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from onnxpass import DType, Node, Tensor

NUMERIC = (
    *(DType.BOOL, DType.INT8, DType.UINT8, DType.INT16, DType.UINT16, DType.INT32, DType.UINT32),
    *(DType.INT64, DType.UINT64, DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64),
)
"""The types that promotion may arrive at, from the narrowest to the widest."""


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


def has_kernel(node: Node, variable: str, dtype: DType) -> bool:
    """Whether onnxruntime runs `node` with this type for one of its schema's type variables."""
    version = node.signature.schema.since_version if node.signature else 0
    kernels = [
        kernel
        for kernel in _kernels()[node.domain, node.op_type]
        if kernel.version_range[0] <= version <= kernel.version_range[1]
    ]
    # It runs float16 through float32, and an op without any kernel through its definition.
    spelling = {DType.FLOAT16: "float", DType.FLOAT32: "float", DType.FLOAT64: "double"}
    name = f"tensor({spelling.get(dtype, dtype)!s})"
    return not kernels or any(name in k.type_constraints.get(variable, [name]) for k in kernels)


@functools.cache
def _kernels() -> defaultdict[tuple[str, str], list[Any]]:
    kernels = defaultdict(list)
    for kernel in get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            kernels[kernel.domain, kernel.op_name].append(kernel)
    return kernels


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


# The bits of an integer that each float type holds exactly.
MANTISSA_BITS = {DType.FLOAT16: 11, DType.BFLOAT16: 8, DType.FLOAT32: 24, DType.FLOAT64: 53}
