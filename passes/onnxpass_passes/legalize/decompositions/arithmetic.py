"""Decompositions of elementwise ops."""

from __future__ import annotations

import functools
import math

import numpy as np

from onnxpass import Builder, DType, Node, Value
from onnxpass_passes.common.promotion import convert_exactly, holds_exactly
from onnxpass_passes.common.ranges import Ranges, limits, whole_numbers
from onnxpass_passes.legalize.building import cast
from onnxpass_passes.legalize.decompositions.declaring import decomposition

_MAX_FACTORS = 8


@decomposition("IsNaN", since_opset=11)
def nan_by_equal(b: Builder, root: Node) -> Value:
    """IsNaN(x) -> Not(Equal(x, x))."""
    [x] = root.operands
    return b.Not(b.Equal(x, x))


@decomposition("IsNaN")
def nan_by_order(b: Builder, root: Node) -> Value:
    """IsNaN(x) -> neither x < 1 nor x > 0."""
    [x] = root.operands
    return b.Not(b.Or(b.Less(x, 1), b.Greater(x, 0)))


@decomposition("IsInf")
def infinity_by_order(b: Builder, root: Node) -> Value:
    """IsInf(x) -> x lies beyond the finite numbers."""
    [x] = root.operands
    lowest, greatest = limits(x.dtype)
    above = b.Greater(x, greatest if root.get("detect_positive") else math.inf)
    return b.Or(above, b.Less(x, lowest if root.get("detect_negative") else -math.inf))


@decomposition("Equal")
def equal_by_order(b: Builder, root: Node) -> Value | None:
    """Equal(x, y) -> neither is less than the other, nor NaN."""
    x, y = root.operands
    if not (x.dtype.is_float or x.dtype.is_integer):
        return None
    differs = b.Or(b.Less(x, y), b.Greater(x, y))
    for value in dict.fromkeys(root.operands) if x.dtype.is_float else ():
        if value.array is None or np.isnan(value.array).any():
            differs = b.Or(differs, b.IsNaN(value))
    return b.Not(differs)


@decomposition("Clip")
def clip_by_extremes(b: Builder, root: Node) -> Value:
    """Clip(x, low, high) -> Min(Max(x, low), high)."""
    y = root.operands[0]
    # Without a bound, Clip still makes an infinity finite.
    low, high = limits(y.dtype) if y.dtype in (DType.FLOAT32, DType.FLOAT64) else (None, None)
    for op_type, name, slot, default in ("Max", "min", 1, low), ("Min", "max", 2, high):
        if (bound := root.attributes.get(name, root.input(slot) or default)) is not None:
            y = b.op(op_type, y, bound)
    return y


@decomposition("Max", "Min")
def extreme_by_where(b: Builder, root: Node) -> Value:
    """Max or Min -> Where, on a comparison that lets NaN through."""

    def choose(x: Value, y: Value) -> Value:
        wins = b.op("Greater" if root.is_op("Max") else "Less", y, x)
        may_be_nan = y.dtype.is_float and (y.array is None or np.isnan(y.array).any())
        return b.Where(b.Or(wins, b.IsNaN(y)) if may_be_nan else wins, y, x)

    return functools.reduce(choose, root.operands)


@decomposition("Relu")
def relu_by_max(b: Builder, root: Node) -> Value:
    """Relu(x) -> Max(x, 0)."""
    return b.Max(root.operands[0], 0)


@decomposition("LeakyRelu", "PRelu")
def slope_by_relu(b: Builder, root: Node) -> Value:
    """LeakyRelu or PRelu -> Relu(x) - slope * Relu(-x)."""
    x = root.operands[0]
    return b.Sub(b.Relu(x), b.Mul(b.Relu(b.Neg(x)), root.input(1) or root.get("alpha")))


@decomposition("Sum", "Mean")
def sum_by_add(b: Builder, root: Node) -> Value:
    """Sum or Mean of several tensors -> Adds."""
    total = functools.reduce(b.Add, root.operands)
    return total if root.is_op("Sum") else b.Div(total, len(root.operands))


@decomposition("Neg")
def negate_by_product(b: Builder, root: Node) -> Value:
    """Neg(x) -> x * -1."""
    return b.Mul(root.operands[0], -1)


@decomposition("Abs")
def abs_by_max(b: Builder, root: Node) -> Value:
    """Abs(x) -> Max(x, -x)."""
    [x] = root.operands
    return b.Max(x, b.Neg(x)) if limits(x.dtype).low else x


@decomposition("Reciprocal")
def reciprocal_by_division(b: Builder, root: Node) -> Value:
    """Reciprocal(x) -> 1 / x."""
    return b.Div(1, root.operands[0])


@decomposition("Where")
def where_by_logic(b: Builder, root: Node) -> Value | None:
    """Where on bools -> And, Or and Not."""
    condition, x, y = root.operands
    if x.dtype is not DType.BOOL:
        return None
    return b.Or(b.And(condition, x), b.And(b.Not(condition), y))


@decomposition("Where")
def where_by_product(b: Builder, root: Node) -> Value | None:
    """Where on integers, or on finite constants -> c * x + (1 - c) * y."""
    condition, x, y = root.operands
    arrays = (value.array for value in (x, y))
    is_finite = x.dtype.is_float and all(a is not None and np.isfinite(a).all() for a in arrays)
    if not (x.dtype.is_integer or is_finite):
        return None
    chosen = b.Cast(condition, to=x.dtype)
    return b.Add(b.Mul(chosen, x), b.Mul(b.Sub(1, chosen), y))


@decomposition("Pow")
def power_of_one_type(b: Builder, root: Node) -> Value | None:
    """Pow of a float and another type -> Pow of two floats."""
    x, exponent = root.operands
    if not x.dtype.is_float or x.dtype is exponent.dtype:
        return None
    if exponent.constant and (tensor := convert_exactly(exponent.constant, x.dtype)):
        return b.Pow(x, tensor)
    is_held = holds_exactly(x.dtype, exponent.dtype) or (
        exponent.dtype.is_integer and Ranges().of(exponent).within(whole_numbers(x.dtype))
    )
    wide = x.dtype if is_held else DType.FLOAT64
    return cast(b, b.Pow(cast(b, x, wide), cast(b, exponent, wide)), x.dtype)


@decomposition("Pow")
def power_by_products(b: Builder, root: Node) -> Value | None:
    """Pow(x, 3) -> x * x * x."""
    x, exponent = root.operands
    array = exponent.array
    if array is None or array.size != 1 or array.ndim > (x.rank or 0):
        return None
    if array.item() not in range(1, _MAX_FACTORS + 1):
        return None
    return functools.reduce(b.Mul, [x] * int(array.item()))


@decomposition("Pow")
def power_of_integer(b: Builder, root: Node) -> Value | None:
    """Pow of an integer -> Pow of doubles, through which onnxruntime computes it."""
    x, exponent = root.operands
    if not x.dtype.is_integer:
        return None
    return b.Cast(b.Pow(*(cast(b, v, DType.FLOAT64) for v in (x, exponent))), to=x.dtype)


@decomposition("Mod")
def remainder_by_division(b: Builder, root: Node) -> Value | None:
    """Mod -> x - x / y * y for integers, with the sign of the divisor put right."""
    x, y = root.operands
    if x.dtype.is_float and root.get("fmod"):
        return None
    rest = b.Mod(x, y, fmod=1) if x.dtype.is_float else b.Sub(x, b.Mul(b.Div(x, y), y))
    ranges = Ranges()
    if root.get("fmod") or (x.dtype.is_integer and min(ranges.of(x).low, ranges.of(y).low) >= 0):
        return rest
    too_low = b.And(b.Less(rest, 0), b.Greater(y, 0))
    too_high = b.And(b.Greater(rest, 0), b.Less(y, 0))
    return b.Where(b.Or(too_low, too_high), b.Add(rest, y), rest)


@decomposition("Round")
def round_by_floor(b: Builder, root: Node) -> Value:
    """Round -> Floor, and one more above the half or at the half of an odd number."""
    return rounded_by_floor(b, root.operands[0])


def rounded_by_floor(b: Builder, x: Value) -> Value:
    """`x` rounded to the nearest whole number, and from halfway to the even one."""
    below = b.Floor(x)
    fraction, half = b.Sub(x, below), b.Mul(below, 0.5)
    is_odd = b.Greater(half, b.Floor(half))
    goes_up = b.Or(b.Greater(fraction, 0.5), b.And(is_odd, b.Not(b.Less(fraction, 0.5))))
    return b.Add(below, b.Cast(goes_up, to=x.dtype))


@decomposition("BitwiseNot")
def complement_by_difference(b: Builder, root: Node) -> Value:
    """BitwiseNot(x) -> all ones less x."""
    [x] = root.operands
    return b.Sub(~np.zeros((), x.dtype.numpy), x)


@decomposition("BitShift")
def shift_by_power_of_two(b: Builder, root: Node) -> Value | None:
    """BitShift by a constant -> a product with, or a division by, a power of two."""
    x, count = root.operands
    array, is_signed = count.array, limits(x.dtype).low < 0
    if (
        array is None
        or array.min(initial=0) < 0
        or array.max(initial=0) >= x.dtype.bits - is_signed
    ):
        return None
    power = np.left_shift(np.ones_like(array), array)
    if root.get("direction") == "LEFT":
        return b.Mul(x, power)
    # A shift rounds down, and Div towards zero.
    return b.Div(b.Sub(x, b.Mod(x, power)) if is_signed else x, power)


@decomposition("Log1p")
def expand_log1p(b: Builder, root: Node) -> Value:
    """Log1p(x) -> Log(u) * x / (u - 1) with u = 1 + x, which makes up for rounding u."""
    [x] = root.operands
    u = b.Add(x, 1)
    corrected = b.Mul(b.Log(u), b.Div(x, b.Sub(u, 1)))
    return b.Where(b.Or(b.Equal(u, 1), b.Equal(u, math.inf)), x, corrected)


@decomposition("Expm1")
def expand_expm1(b: Builder, root: Node) -> Value:
    """Expm1(x) -> Tanh(x / 2) * (Exp(x) + 1), in which nothing cancels."""
    [x] = root.operands
    return b.Mul(b.Tanh(b.Mul(x, 0.5)), b.Add(b.Exp(x), 1))


@decomposition("Erf", approximates=True)
def erf_by_tanh(b: Builder, root: Node) -> Value | None:
    """Erf(x) -> Tanh(2 / sqrt(pi) * (x + 0.08943 x^3)), which is off by up to 3.6e-4."""
    [x] = root.operands
    if not x.dtype.is_float:
        return None
    slope = 2 / math.sqrt(math.pi)
    return b.Tanh(b.Mul(x, b.Add(b.Mul(b.Mul(x, x), 2 * 0.044715 * slope), slope)))


RULES = (
    nan_by_equal,
    nan_by_order,
    infinity_by_order,
    equal_by_order,
    clip_by_extremes,
    extreme_by_where,
    relu_by_max,
    slope_by_relu,
    sum_by_add,
    negate_by_product,
    abs_by_max,
    reciprocal_by_division,
    where_by_logic,
    where_by_product,
    power_of_one_type,
    power_by_products,
    power_of_integer,
    remainder_by_division,
    round_by_floor,
    complement_by_difference,
    shift_by_power_of_two,
    expand_log1p,
    expand_expm1,
)
APPROXIMATIONS = (erf_by_tanh,)
