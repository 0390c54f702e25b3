"""Comparing two results: exactly, but for the rounding of floats."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxpass.errors import UsageError
from onnxpass.ir.tensors import Array

# By bytes per real number: (relative to the largest magnitude in the tensor, absolute).
# A Sigmoid near 0 is computed to within a rounding step of 1, whatever its own size.
_DEFAULTS = {1: (0.13, 1e-3), 2: (2e-2, 1e-4), 4: (5e-4, 3e-7), 8: (1e-9, 1e-14)}
_FILL_VALUE = 1e30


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
    """Floats may differ by `atol + rtol * max(abs(expected))`. None means the dtype's default."""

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
        error, wrong = 0.0, np.asarray(expected != actual)
        if wrong.any() and ("float" in expected.dtype.name or expected.dtype.kind == "c"):
            is_complex = expected.dtype.kind == "c"
            rtol, atol = _DEFAULTS[expected.dtype.itemsize >> is_complex]
            rtol, atol = (
                (rtol if self.rtol is None else self.rtol),
                (atol if self.atol is None else self.atol),
            )
            a, b = (side.astype(complex if is_complex else float) for side in (expected, actual))
            finite = np.isfinite(a) & np.isfinite(b)
            # A mask's huge fill value would hide every difference in the rest.
            sizes = np.where(finite, np.abs(a), 0)
            scale = float(sizes[sizes < _FILL_VALUE].max(initial=0))
            with np.errstate(all="ignore"):
                gap = np.where(finite, np.abs(a - b), 0)
            sizes = np.maximum(sizes, scale)
            error = float((gap / np.where(sizes > 0, sizes, 1)).max())
            wrong = np.where(
                finite, gap > atol + rtol * sizes, wrong & ~(np.isnan(a) & np.isnan(b))
            )
        if not wrong.any():
            return Comparison(error)
        index = np.unravel_index(wrong.argmax(), wrong.shape)
        place = f" at {list(map(int, index))}" if index else ""
        count = f"{wrong.sum()} of {wrong.size} elements differ"
        return Comparison(error, f"{expected[index]!s} became {actual[index]!s}{place} ({count})")


def _describe(result: Any) -> str:
    if result is None or isinstance(result, list | dict):
        return type(result).__name__
    array = np.asarray(result)
    return f"{'string' if array.dtype.kind in 'OUS' else array.dtype}{list(array.shape)}"
