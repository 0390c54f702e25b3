"""Telling constants that someone chose, such as 0.5, 1/255 or 1e-5, from learned ones."""

from __future__ import annotations

import numpy as np

from onnxpass import Array

_SAMPLE_SIZE = 48
_LEAST_LEARNED = 4
"""Fewer numbers than this may all be chosen, however odd they look: pi, or the logarithm of 2."""
_DENOMINATORS = np.arange(1, 1025)
_DECIMAL_DIGITS = 4
_LARGEST_EPSILON = 1e-4


def is_learned(array: Array) -> bool:
    """Whether a float constant holds several different numbers that are not round."""
    if array.size < _LEAST_LEARNED:
        return False
    numbers = _sample(array)
    odd = np.count_nonzero(~_are_round(numbers, array.itemsize))
    return bool(odd >= max(_LEAST_LEARNED, len(numbers) / 3))


def has_round_number(array: Array) -> bool:
    """Whether a few floats may hold a chosen one: a zero, an epsilon, a fraction or a decimal."""
    if array.itemsize < 4 or (np.abs(array) < _LARGEST_EPSILON).any():
        return True
    return bool(_are_round(_sample(array), array.itemsize).any())


def _sample(array: Array) -> Array:
    """Some different magnitudes from all over the array, without zero and infinity."""
    flat = array.reshape(-1)
    if flat.size > _SAMPLE_SIZE:
        flat = flat[np.linspace(0, flat.size - 1, _SAMPLE_SIZE).astype(int)]
    numbers = np.unique(np.abs(flat.astype(np.float64)))
    return np.asarray(numbers[(numbers > 0) & np.isfinite(numbers)])


def _are_round(numbers: Array, itemsize: int) -> Array:
    """Which positive numbers are what a simple fraction or a short decimal is rounded to."""
    if itemsize < 4:
        # With so few bits, every number is close to some fraction. Only the simplest ones count.
        return _is_whole(numbers[:, None] * _DENOMINATORS[:4], 2.0**-11)
    digits = numbers * 10.0 ** (_DECIMAL_DIGITS - 1 - np.floor(np.log10(numbers)))
    multiples = np.column_stack([numbers[:, None] * _DENOMINATORS, 1 / numbers, digits])
    return _is_whole(multiples, 2.0**-24)


def _is_whole(multiples: Array, precision: float) -> Array:
    """Whether each row has a whole number, but for rounding."""
    return np.asarray((np.abs(multiples - np.rint(multiples)) <= precision * multiples).any(axis=1))
