"""Comparing two results: exactly, but for the rounding of floats."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from onnxpass.errors import UsageError
from onnxpass.ir.tensors import Array

# By bytes per real number: (relative, absolute).
# A Sigmoid near 0 is computed to within a rounding step of 1, whatever its own size.
_DEFAULTS = {1: (0.13, 1e-3), 2: (2e-2, 1e-4), 4: (5e-4, 3e-7), 8: (1e-9, 1e-14)}
_FILL_VALUE = 1e30
# An element borrows no larger a scale than this many times the 5th percentile of the magnitudes.
# For normally distributed values, that is two standard deviations.
_ORDINARY_SPREAD = 30
_LONG_ROW, _FEW_ROWS = 1024, 4
_UNEVENNESS = 4
_QUANTILE_SAMPLES = 1 << 14


class Comparison(NamedTuple):
    """How two results relate."""

    error: float = 0.0
    """The largest difference, as a share of the largest magnitude in the expected tensor."""
    problem: str | None = None
    """What differs by more than is allowed."""
    same_type: bool = True
    """Whether dtypes and shapes agree."""


@dataclass(frozen=True)
class Tolerance:
    """Floats may differ by `atol + rtol * max(abs(expected))`. None means the dtype's default.

    If both are None, verification goes further, and holds each element to a scale of its own.
    """

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        if not all(limit is None or limit >= 0 for limit in (self.rtol, self.atol)):
            raise UsageError("rtol and atol must be numbers that are not negative")

    def compare(self, expected: Any, actual: Any) -> Comparison:
        """Compare two tensors, sequences, maps or absent optionals."""
        if isinstance(expected, dict) and isinstance(actual, dict):
            if expected.keys() != actual.keys():
                return Comparison(problem="the keys differ", same_type=False)
            values = [expected[key] for key in expected], [actual[key] for key in expected]
            return self.compare(*(np.array(side, np.float32) for side in values))
        if isinstance(expected, list) and isinstance(actual, list):
            if len(expected) != len(actual):
                return Comparison(
                    0, f"length {len(expected)} became {len(actual)}", same_type=False
                )
            parts = [Comparison(), *map(self.compare, expected, actual)]
            return max(parts, key=lambda part: (not part.same_type, bool(part.problem), part.error))
        if _describe(expected) != _describe(actual):
            return Comparison(
                0, f"{_describe(expected)} became {_describe(actual)}", same_type=False
            )
        if expected is None:
            return Comparison()
        return self._arrays(np.asarray(expected), np.asarray(actual))

    def _arrays(self, expected: Array, actual: Array) -> Comparison:
        if not is_inexact(expected) or not (expected != actual).any():
            return Comparison(0.0, first_difference(expected, actual, expected != actual))
        rtol, atol = _default_limits(expected)
        rtol, atol = (
            rtol if self.rtol is None else self.rtol,
            atol if self.atol is None else self.atol,
        )
        sizes, gap = magnitudes(expected), gaps(expected, actual)
        # A mask's huge fill value would hide every difference in the rest.
        sizes = np.maximum(sizes, sizes.max(initial=0, where=sizes < _FILL_VALUE))
        # Below this magnitude it is `atol` that counts, and a share would say nothing.
        least = atol / rtol if atol and rtol else 0
        shares = gap / np.where(sizes > 0, np.maximum(sizes, least), 1)
        error = float(shares.max(initial=0, where=np.isfinite(shares)))
        is_wrong = (gap > atol + rtol * sizes) | np.isinf(gap)
        return Comparison(error, first_difference(expected, actual, is_wrong))


def is_inexact(array: Array) -> bool:
    """Whether the elements are real or complex floats."""
    return "float" in array.dtype.name or array.dtype.kind == "c"


def magnitudes(array: Array) -> Array:
    """The absolute values, with 0 for those that are not finite."""
    sizes = np.abs(_widened(array))
    return np.where(np.isfinite(sizes), sizes, 0)


def gaps(expected: Array, actual: Array) -> Array:
    """How far apart the elements are: 0 for two NaNs, and infinite where only one is a number."""
    if not is_inexact(expected):
        return np.where(expected == actual, 0.0, np.inf)
    a, b = _widened(expected), _widened(actual)
    with np.errstate(all="ignore"):
        gap = np.asarray(np.abs(a - b))
    if np.isfinite(gap).all():
        return gap
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(is_same, 0, np.where(np.isnan(gap), np.inf, gap))


def elementwise_problem(expected: Any, actual: Any) -> str | None:
    """The first float that is past its `elementwise_limits`, in two results of one type."""
    for old, new in zip(tensors_in(expected), tensors_in(actual), strict=True):
        if not is_inexact(old):
            continue
        gap = gaps(old, new)
        is_wrong = np.asarray(gap > elementwise_limits(old))
        longest = max(old.shape, default=0)
        if longest >= _LONG_ROW and old.size <= _FEW_ROWS * longest:
            # In a long signal or a row of logits, some elements are near 0 by chance, and have no
            # column to show it. They may be about as far off as the others are.
            is_wrong &= gap > _UNEVENNESS * gap.max(initial=0, where=~is_wrong)
        if problem := first_difference(old, new, is_wrong):
            return problem
    return None


def rounding_step(result: Any) -> float:
    """The distance from 1 to the next number, in the coarsest float type of a result."""
    dtypes = (array.dtype for array in tensors_in(result) if is_inexact(array))
    return max((float(ml_dtypes.finfo(dtype).eps) for dtype in dtypes), default=0)  # type: ignore[no-untyped-call]


def elementwise_limits(expected: Array) -> Array:
    """How far each float may move by default, going by a scale that large neighbours do not set.

    The scale is the element's own magnitude or, if that is larger, what is ordinary in the smallest
    of the row, column and channel that it lies in.
    """
    sizes, (rtol, atol) = magnitudes(expected), _default_limits(expected)
    nonzero = sizes[sizes > 0]
    if not nonzero.size:
        return sizes + atol
    sample = nonzero[:: nonzero.size // _QUANTILE_SAMPLES | 1]
    ordinary = min(_ORDINARY_SPREAD * float(np.quantile(sample, 0.05, method="lower")), _FILL_VALUE)
    return atol + rtol * np.maximum(sizes, smallest_slice_mean(np.minimum(sizes, ordinary)))


def smallest_slice_mean(sizes: Array) -> Array:
    """For each element, the least of the means over all that share one of its indices."""
    axes = [axis for axis, length in enumerate(sizes.shape) if length > 1]
    means = (sizes.mean(tuple(set(axes) - {axis}), keepdims=True) for axis in axes)
    return np.asarray(functools.reduce(np.minimum, means, sizes.mean()))


def first_difference(expected: Array, actual: Array, is_wrong: Array) -> str | None:
    """The first of the elements that are marked as wrong, in words."""
    is_wrong = np.asarray(is_wrong)
    if not is_wrong.any():
        return None
    index = np.unravel_index(is_wrong.argmax(), is_wrong.shape)
    place = f" at {list(map(int, index))}" if index else ""
    count = f"{is_wrong.sum()} of {is_wrong.size} elements differ"
    return f"{expected[index]!s} became {actual[index]!s}{place} ({count})"


def tensors_in(result: Any) -> list[Array]:
    """The arrays in a tensor, sequence, map or optional. The values of a map are one array."""
    if isinstance(result, list):
        return [array for item in result for array in tensors_in(item)]
    if isinstance(result, dict):
        return [np.array([result[key] for key in sorted(result)], np.float32)]
    return [] if result is None else [np.asarray(result)]


def _default_limits(array: Array) -> tuple[float, float]:
    return _DEFAULTS[array.dtype.itemsize // (2 if array.dtype.kind == "c" else 1)]


def _widened(array: Array) -> Array:
    return array.astype(complex if array.dtype.kind == "c" else float)


def _describe(result: Any) -> str:
    if result is None or isinstance(result, list | dict):
        return type(result).__name__
    array = np.asarray(result)
    return f"{'string' if array.dtype.kind in 'OUS' else array.dtype}{list(array.shape)}"
