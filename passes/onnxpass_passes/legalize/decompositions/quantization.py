"""Decompositions of quantizers and of the layers that compute in integers."""

from __future__ import annotations

import numpy as np

from onnxpass import Builder, DType, Node, Value
from onnxpass_passes.common.ranges import limits, whole_numbers
from onnxpass_passes.legalize import building
from onnxpass_passes.legalize.building import along, cast
from onnxpass_passes.legalize.decompositions.arithmetic import rounded_by_floor
from onnxpass_passes.legalize.decompositions.declaring import decomposition


def _aligned(b: Builder, node: Node, parameter: Value) -> Value | None:
    """A scale or zero point of a quantizer, made to broadcast against its input."""
    x, axis, block = node.operands[0], node.get("axis", 1), node.get("block_size", 0)
    if parameter.shape == ():
        return parameter
    if parameter.shape == (1,) and not block:
        return b.Reshape(parameter, np.zeros(0, np.int64))
    if x.rank is None or parameter.rank is None:
        return None
    if not block:
        return along(b, parameter, axis, x.rank)
    blocks = b.Div(building.positions(b, building.size_of(b, x, axis)), block)
    return b.Gather(parameter, blocks, axis=axis)


def _parameters(b: Builder, node: Node) -> tuple[Value, Value | None] | None:
    """The scale and the zero point of a quantizer, in float32 and aligned with its input."""
    found = [_aligned(b, node, cast(b, value, DType.FLOAT32)) for value in node.operands[1:]]
    if found[0] is None or None in found:
        return None
    return found[0], found[1] if len(found) > 1 else None


def _rounded(b: Builder, x: Value) -> Value:
    return b.Round(x) if b.supports("Round") else rounded_by_floor(b, x)


def _saturated(b: Builder, x: Value, dtype: DType) -> Value:
    return b.Cast(b.Clip(x, *map(float, limits(dtype))), to=dtype)


@decomposition("DequantizeLinear")
def dequantize_by_product(b: Builder, root: Node) -> Value | None:
    """DequantizeLinear -> (x - zero point) * scale. The weights stay quantized in the file."""
    if not root.output.dtype or (parameters := _parameters(b, root)) is None:
        return None
    scale, zero = parameters
    y = b.Cast(root.operands[0], to=DType.FLOAT32)
    return cast(b, b.Mul(b.Sub(y, zero) if zero else y, scale), root.output.dtype)


@decomposition("QuantizeLinear")
def quantize_by_division(b: Builder, root: Node) -> Value | None:
    """QuantizeLinear to integers -> Round(x / scale) + zero point, clipped."""
    x, dtype = root.operands[0], root.output.dtype
    computed_in = {x.dtype, root.operands[1].dtype, root.get("precision") or x.dtype}
    if not dtype.is_integer or computed_in != {DType.FLOAT32}:
        return None
    if (parameters := _parameters(b, root)) is None:
        return None
    scale, zero = parameters
    steps = _rounded(b, b.Div(x, scale))
    return _saturated(b, b.Add(steps, zero) if zero else steps, dtype)


@decomposition("DynamicQuantizeLinear")
def expand_dynamic_quantization(b: Builder, root: Node) -> list[Value]:
    """DynamicQuantizeLinear -> the range of its input, and a QuantizeLinear."""
    [x] = root.operands
    low, high = b.Min(b.ReduceMin(x, keepdims=0), 0), b.Max(b.ReduceMax(x, keepdims=0), 0)
    scale = b.Where(b.Greater(high, low), b.Div(b.Sub(high, low), 255), 1)
    zero = _saturated(b, b.Round(b.Neg(b.Div(low, scale))), DType.UINT8)
    return [b.QuantizeLinear(x, scale, zero), scale, zero]


def _centred(b: Builder, node: Node, dtype: DType) -> list[Value] | None:
    """The two factors of a MatMulInteger or ConvInteger, each less its zero point."""
    factors = []
    for slot in 0, 1:
        factor, zero = node.operands[slot], node.input(slot + 2)
        wide = b.Cast(factor, to=dtype)
        if zero is None or (zero.array is not None and not zero.array.any()):
            factors.append(wide)
            continue
        if zero.rank is None or factor.rank is None:
            return None
        zero = cast(b, zero, dtype)
        # A vector holds one for each row of the first matrix, or for each filter.
        if zero.rank == 1 and slot == int(node.is_op("ConvInteger")) and factor.rank > 1:
            zero = along(b, zero, 0, factor.rank if slot else 2)
        factors.append(b.Sub(wide, zero))
    return factors


@decomposition("MatMulInteger")
def integer_product_in_int32(b: Builder, root: Node) -> Value | None:
    """MatMulInteger -> a MatMul of int32."""
    factors = _centred(b, root, DType.INT32)
    return b.MatMul(*factors) if factors else None


def _in_float32(b: Builder, node: Node) -> Value | None:
    factors = _centred(b, node, DType.FLOAT32)
    op_type = node.op_type.removesuffix("Integer")
    return b.Cast(b.op(op_type, *factors, **node.attributes), to=DType.INT32) if factors else None


@decomposition("ConvInteger", "MatMulInteger")
def integer_product_in_float32(b: Builder, root: Node) -> Value | None:
    """MatMulInteger or ConvInteger -> the op in float32, if the weights keep all sums exact."""
    weights, zero = root.operands[1].array, root.input(3)
    offset = zero.array if zero else 0
    if weights is None or weights.ndim < 2 or offset is None:
        return None
    filters = weights.reshape(len(weights), -1).T if root.is_op("ConvInteger") else weights
    greatest_sum = np.abs(filters.astype(np.int32) - offset).sum(-2).max(initial=0)
    if int(greatest_sum) * 255 > whole_numbers(DType.FLOAT32).high:
        return None
    return _in_float32(b, root)


@decomposition("ConvInteger", "MatMulInteger", approximates=True)
def integer_product_rounded(b: Builder, root: Node) -> Value | None:
    """MatMulInteger or ConvInteger -> the op in float32, which rounds sums beyond 2^24."""
    return _in_float32(b, root)


RULES = (
    dequantize_by_product,
    quantize_by_division,
    expand_dynamic_quantization,
    integer_product_in_float32,
    integer_product_in_int32,
)
APPROXIMATIONS = (integer_product_rounded,)
