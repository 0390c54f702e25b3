"""Checks inside the graph, which stop a run with a readable message.

ONNX has no assert. A Gather out of range fails with its node's name, so the name is the message,
and optimizers keep it because the data passes through its result.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnxpass import Builder, DType, Value


def guard_lengths(
    axes: Mapping[Value, int], name: str, longest: int, *, equal: bool = False
) -> None:
    """Stop a run whose inputs are longer than `longest`, or if asked not all equally long."""
    first = next(iter(axes))
    b, uses = Builder(first.graph), {value: value.uses for value in axes}
    length = b.Gather(b.Shape(first), axes[first])
    passed = _check(b, b.Greater(length, longest), f"{name} is too long: the most is {longest}")
    if equal and len(axes) > 1:
        lengths = {value: _hidden_length(b, value, axis, passed) for value, axis in axes.items()}
        for other in list(axes)[1:]:
            message = f"{first.name} and {other.name} must have the same length in {name}"
            differs = b.Not(b.Equal(lengths[first], lengths[other]))
            passed = b.And(passed, _check(b, differs, message))
    for value in axes:
        value.replace_uses(_once(b, value, passed), uses[value])


def _check(b: Builder, is_wrong: Value, message: str) -> Value:
    return b.Gather(np.array([True]), b.Cast(is_wrong, to=DType.INT64), name=message)


def _hidden_length(b: Builder, value: Value, axis: int, true: Value) -> Value:
    """The length, by a way that inference cannot see. It takes dims of one name for equal."""
    zeros = b.Sub(b.Cast(true, to=DType.INT64), [1] * (value.rank or 0))
    return b.Gather(b.Shape(b.Reshape(value, zeros)), axis)


def _once(b: Builder, value: Value, passed: Value) -> Value:
    """`value`, once `passed` has been computed."""
    if value.dtype is DType.BOOL:
        return b.And(value, passed)
    if value.dtype is DType.STRING:
        return b.Where(passed, value, "")
    wide = (
        value
        if value.dtype.is_float or value.dtype in (DType.INT32, DType.INT64)
        else b.Cast(value, to=DType.INT64)
    )
    product = b.Mul(wide, b.Cast(passed, to=wide.dtype))
    return product if wide is value else b.Cast(product, to=value.dtype)
