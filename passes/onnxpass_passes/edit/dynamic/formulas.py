"""Recognizing a constant by its values as a function of dynamic sizes, and building that.

Along a dynamic factor, a constant can be rebuilt for any size if it stays the same, or rises by
equal whole steps. A detector's anchor points on feature maps of 2 x 2 and 1 x 2 are

    x = [0.5, 1.5, 0.5, 1.5,  0.5, 1.5]        the axis is  h1 * w1 + h2 * w2

Cut at the sum and folded into [h1, w1], the first part is 0.5 + 0 * row + 1 * column. That formula
is built from Ranges of the sizes, and the parts are flattened and concatenated again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from onnxpass import Array, Builder, DType, Value
from onnxpass_passes.edit.dynamic.layouts import Factor, Layout, Layouts
from onnxpass_passes.edit.dynamic.sizes import RuntimeSizes


@dataclass(frozen=True)
class Linear:
    """`start + index * step`, summed over the axes that have a step."""

    layouts: Layouts
    start: Array
    steps: dict[int, Array]


@dataclass(frozen=True)
class Joined:
    """Formulas that are concatenated along an axis."""

    parts: Sequence[Formula]
    axis: int


@dataclass(frozen=True)
class Flattened:
    """A formula with an axis for each factor, whose axes are merged to give `layouts`."""

    inner: Formula
    layouts: Layouts


Formula: TypeAlias = Linear | Joined | Flattened


def recognize(array: Array, layouts: Layouts) -> Formula | None:
    """The formula that gives `array` at the frozen sizes, if there is one."""
    if whole := _linear(array, layouts):
        return whole
    if any(len(layout.factors) > 1 for layout in layouts):
        factors = [factor for layout in layouts for factor in layout.factors]
        shape = [factor.frozen for factor in factors if isinstance(factor.frozen, int)]
        if len(shape) < len(factors):
            return None
        inner = recognize(array.reshape(shape), tuple(map(Layout.of, factors)))
        return inner and Flattened(inner, layouts)
    for axis, layout in enumerate(layouts):
        if layout.factors and layout.factors[0].parts:
            return _joined(array, layouts, axis, layout.factors[0])
    return None


def counts_places(formula: Formula) -> bool:
    """Whether the values rise along some axis, and are not just repeated."""
    if isinstance(formula, Linear):
        return bool(formula.steps)
    return any(
        map(counts_places, formula.parts if isinstance(formula, Joined) else [formula.inner])
    )


def build(b: Builder, sizes: RuntimeSizes, formula: Formula) -> Value:
    """The nodes that compute a formula at the run's sizes."""
    match formula:
        case Joined(parts, axis):
            return b.Concat(*(build(b, sizes, part) for part in parts), axis=axis)
        case Flattened(inner, layouts):
            return b.Reshape(build(b, sizes, inner), sizes.shape(layouts))
    start, layouts = formula.start, formula.layouts
    # Runtimes have arithmetic for few types, and half precision cannot count far.
    is_native = not formula.steps or start.dtype.name in ("float32", "float64", "int32", "int64")
    dtype = (
        start.dtype if is_native else np.dtype("float32" if start.dtype.kind == "f" else "int64")
    )
    result = b.constant(start.astype(dtype))
    for axis, step in formula.steps.items():
        indices = b.Range(0, b.Squeeze(sizes.of(layouts[axis]), axes=[0]), 1)
        others = [other for other in range(start.ndim) if other != axis]
        indices = b.Unsqueeze(indices, axes=others) if others else indices
        result = b.Add(result, b.Mul(b.Cast(indices, to=DType.of(dtype)), step.astype(dtype)))
    result = result if is_native else b.Cast(result, to=DType.of(start.dtype))
    return b.Expand(result, sizes.shape(layouts))


def _joined(array: Array, layouts: Layouts, axis: int, factor: Factor) -> Formula | None:
    formulas, start = [], 0
    for part in factor.parts:
        if not isinstance(part.frozen, int):
            return None
        piece = np.take(array, range(start, start + part.frozen), axis)
        formula = recognize(piece, (*layouts[:axis], part, *layouts[axis + 1 :]))
        if formula is None:
            return None
        formulas.append(formula)
        start += part.frozen
    return Joined(formulas, axis)


def _linear(array: Array, layouts: Layouts) -> Linear | None:
    axes = [axis for axis, layout in enumerate(layouts) if layout.is_dynamic]
    if any(array.shape[axis] < 2 for axis in axes):
        return None  # One place does not show how the values go on.
    corner = [slice(1) if axis in axes else slice(None) for axis in range(array.ndim)]
    formula = Linear(layouts, array[tuple(corner)], {})
    if (array == formula.start).all():
        return formula
    if array.dtype.kind not in "fiu" or not np.isfinite(array).all():
        return None
    start, steps = formula.start.astype(float), {}
    expected = start
    for axis in axes:
        second = array[(*corner[:axis], slice(1, 2), *corner[axis + 1 :])]
        step = np.round(second.astype(float) - start)
        if step.any():
            if layouts[axis].has_batch or not _is_coordinate(start, step, array.shape[axis]):
                return None
            indices = np.arange(array.shape[axis]).reshape(-1, *[1] * (array.ndim - axis - 1))
            expected, steps[axis] = expected + indices * step, step
    # A number that rises along two axes, as row * width + column does, holds a size in its step.
    if not steps or np.max(sum(step != 0 for step in steps.values())) > 1:
        return None
    slack = 2 * np.finfo(array.dtype).eps * np.abs(array).max() if array.dtype.kind == "f" else 0
    is_linear = np.abs(expected - array).max() <= min(slack, 0.01)
    return replace(formula, steps=steps) if is_linear else None


def _is_coordinate(start: Array, step: Array, count: int) -> bool:
    """Whether these values count from the front, and not from the end or from the middle."""
    if (step < 0).any():
        return False
    origins = -start[step != 0] / step[step != 0]
    middles = [(count - 1) / 2, count / 2, (count - 1) // 2, count - 1, count]
    return count <= 2 or not np.isin(origins, [middle for middle in middles if middle >= 1]).all()
