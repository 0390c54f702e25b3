"""Arithmetic, comparisons and logic, with the meaning that they have in Python."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxpass import DType, UsageError, Value
from onnxpass_passes.edit.expression.emitter import Emitter, Operand, as_array

_Build = Callable[[Emitter, Value, Value], Value]


def binary(b: Emitter, symbol: ast.AST, left: Operand, right: Operand) -> Operand:
    """`left` and `right` joined by an operator or a comparison."""
    kind = type(symbol)
    if kind not in _BINARY:
        raise UsageError(f"Python's {kind.__name__} is not part of the language")
    if (number := on_numbers(symbol, left, right)) is not None:
        return number
    dtype = common_dtype([left, right])
    if kind is ast.Div and dtype and not dtype.is_float:
        dtype = DType.FLOAT32
    elif dtype is DType.BOOL and kind not in _ON_BOOLS:
        dtype = DType.INT64
    x, y = (b.cast(side, dtype) if dtype else b.tensor(side) for side in (left, right))
    return _BINARY[kind](b, x, y)


def unary(b: Emitter, symbol: ast.unaryop, operand: Operand) -> Operand:
    """`operand` with a sign, or inverted."""
    if isinstance(symbol, ast.Not):
        raise UsageError("use ~ on tensors, in place of `not`")
    if _is_number(operand) and not isinstance(symbol, ast.Invert):
        return -operand if isinstance(symbol, ast.USub) else operand
    x = b.tensor(operand)
    if isinstance(symbol, ast.Invert):
        return b.Not(x) if x.dtype is DType.BOOL else b.BitwiseNot(x)
    return b.Neg(x) if isinstance(symbol, ast.USub) else x


def common_dtype(operands: Sequence[Operand]) -> DType | None:
    """The dtype in which operands meet, or None if a tensor's is unknown.

    Floats beat integers, which beat bools. Within a kind, the widest tensor beats plain numbers.
    """
    of_tensors = {item.dtype for item in operands if isinstance(item, Value)}
    if any(isinstance(item, tuple) for item in operands) or DType.UNDEFINED in of_tensors:
        return None
    of_data = {DType.of(as_array(item).dtype) for item in operands if not isinstance(item, Value)}
    every = of_tensors | of_data
    if len(every) > 1 and not all(map(_kind, every)):
        raise UsageError(f"{' and '.join(sorted(map(str, every)))} do not mix. Use Cast.")
    top = max(map(_kind, every))
    rivals = [d for d in of_tensors if _kind(d) == top] or [d for d in every if _kind(d) == top]
    if len(rivals) == 1:
        return rivals[0]
    if rivals[0].is_float:
        return DType.FLOAT64 if DType.FLOAT64 in rivals else DType.FLOAT32
    return DType.of(np.result_type(*(dtype.numpy for dtype in rivals)))


def _kind(dtype: DType) -> int:
    return 3 if dtype.is_float else 2 if dtype.is_integer else int(dtype is DType.BOOL)


def _is_number(operand: Operand) -> bool:
    return isinstance(operand, int | float)


def on_numbers(symbol: ast.AST, left: Operand, right: Operand) -> Any:
    """The result of arithmetic on two plain numbers, or None if this is something else."""
    if type(symbol) not in _ON_NUMBERS or not (_is_number(left) and _is_number(right)):
        return None
    try:
        result = _ON_NUMBERS[type(symbol)](left, right)
    except (ArithmeticError, ValueError):
        raise UsageError("the result is not a number") from None
    if isinstance(result, int) and abs(result) > 2**63:
        raise UsageError("the result does not fit in 64 bits")
    return result


def _power(base: float, exponent: float) -> float:
    # Python would compute a huge integer power, however long that takes.
    exact = isinstance(base, int) and isinstance(exponent, int) and 0 <= exponent <= 64
    return base**exponent if exact else math.pow(base, exponent)


def _floor_divide(b: Emitter, x: Value, y: Value) -> Value:
    # On integers, Div rounds toward zero.
    return b.Floor(b.Div(x, y)) if x.dtype.is_float else b.Div(b.Sub(x, b.Mod(x, y)), y)


def _remainder(b: Emitter, x: Value, y: Value) -> Value:
    # On floats, Mod takes the sign of the dividend.
    return b.Sub(x, b.Mul(_floor_divide(b, x, y), y)) if x.dtype.is_float else b.Mod(x, y)


def _at_most(b: Emitter, x: Value, y: Value) -> Value:
    if b.supports("LessOrEqual"):
        return b.LessOrEqual(x, y)
    # With NaN, "not greater" is not "at most".
    return b.Or(b.Less(x, y), b.Equal(x, y)) if x.dtype.is_float else b.Not(b.Greater(x, y))


def _op(op_type: str) -> _Build:
    return lambda b, x, y: b.op(op_type, x, y)


def _logic(op_type: str) -> _Build:
    return lambda b, x, y: b.op(op_type if x.dtype is DType.BOOL else f"Bitwise{op_type}", x, y)


_BINARY: dict[type, _Build] = {
    ast.Add: _op("Add"),
    ast.Sub: _op("Sub"),
    ast.Mult: _op("Mul"),
    ast.Div: _op("Div"),
    ast.Pow: _op("Pow"),
    ast.MatMult: _op("MatMul"),
    ast.FloorDiv: _floor_divide,
    ast.Mod: _remainder,
    ast.BitAnd: _logic("And"),
    ast.BitOr: _logic("Or"),
    ast.BitXor: _logic("Xor"),
    ast.Eq: _op("Equal"),
    ast.NotEq: lambda b, x, y: b.Not(b.Equal(x, y)),
    ast.Lt: _op("Less"),
    ast.Gt: _op("Greater"),
    ast.LtE: _at_most,
    ast.GtE: lambda b, x, y: _at_most(b, y, x),
}
_ON_BOOLS = (ast.BitAnd, ast.BitOr, ast.BitXor, ast.Eq, ast.NotEq)
_ON_NUMBERS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
