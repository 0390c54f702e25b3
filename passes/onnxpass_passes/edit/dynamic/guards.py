"""Checks inside the graph, which stop a run with a readable message.

ONNX has no assert. A Gather out of range fails with its node's name, so the name is the message,
and optimizers keep it because the data passes through its result.
"""

from __future__ import annotations

import numpy as np

from onnxpass import Builder, DType, Model, Value
from onnxpass_passes.edit.dynamic.selection import NewDim


def guard_length(model: Model, length: NewDim, longest: int, *, equal: bool = False) -> None:
    """Stop a run whose inputs are longer than `longest`, or if asked not all equally long."""
    b, (first, *others) = Builder(model), length.values(model)
    uses = {value: value.uses for value, _ in (first, *others)}
    is_too_long = b.Greater(b.Gather(b.Shape(first[0]), first[1]), longest)
    passed = _check(b, is_too_long, f"{length.name} is too long: the most is {longest}")
    if equal and others:
        sizes = {place: _hidden_length(b, *place, passed) for place in (first, *others)}
        for other in others:
            names = f"{first[0].name} and {other[0].name}"
            differs = b.Not(b.Equal(sizes[first], sizes[other]))
            message = f"{names} must have the same length in {length.name}"
            passed = b.And(passed, _check(b, differs, message))
    for value, own in uses.items():
        value.replace_uses(_once(b, value, passed), own)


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
