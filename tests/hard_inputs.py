"""Inputs on which a wrong rewrite shows, where random normal numbers would hide it."""

import numpy as np

FLOAT_KINDS = ("quarters", "whole", "lengths", "tenths", "zeros and ones", "tied")
MASK_ROWS = ("full", "right padded", "left padded", "holes", "empty")


def hard_array(generator, dtype, shape, kind=None):
    """An array of a numpy `dtype`, with one of `FLOAT_KINDS` of numbers, by default any."""
    dtype, kind = np.dtype(dtype), kind or generator.choice(FLOAT_KINDS)
    small = generator.integers(-8, 9, shape)
    if dtype.kind == "b":
        return np.asarray(small > (generator.choice([-9, 9]) if kind == "tied" else 0))
    numbers = {
        "quarters": small / 4,
        "whole": small,
        "lengths": generator.integers(0, 12 if dtype.itemsize <= 2 else 400, shape),
        "tenths": small / 10,
        "zeros and ones": small > 0,
        "tied": np.full(shape, generator.choice([0, 1, 1, 3])),
    }[kind]
    if dtype.kind != "f" and kind in ("quarters", "tenths"):
        numbers = small
    return np.asarray(np.abs(numbers) if dtype.kind == "u" else numbers).astype(dtype)


def hard_ids(generator, shape, limit, dtype=np.int64):
    """Ids below `limit`, among them the first, the last and repeated ones."""
    corners = generator.choice([0, limit - 1, limit // 2], shape)
    anywhere = generator.integers(0, limit, shape)
    return np.where(generator.random(shape) < 0.4, corners, anywhere).astype(dtype)


def large_integers(generator, shape, dtype=np.int64):
    """Integers around the limits of int16, of float32's mantissa and of int32, as `dtype` allows."""
    limits = [2**bits for bits in (15, 24, 31, 32) if 2**bits < np.iinfo(dtype).max]
    numbers = generator.choice(limits, shape) + generator.integers(-2, 3, shape)
    return np.asarray(numbers, dtype)


def hard_mask(generator, batch, length, dtype=np.int64, rows=MASK_ROWS):
    """A [batch, length] mask of ones and zeros, each row of which is one of `rows`."""
    mask = np.ones((batch, length), dtype)
    for row in mask:
        kind, kept = generator.choice(rows), generator.integers(1, max(length, 1) + 1)
        if kind == "right padded":
            row[kept:] = 0
        elif kind == "left padded":
            row[: max(length - kept, 0)] = 0
        elif kind == "holes":
            row[generator.permutation(length)[kept:]] = 0
        elif kind == "empty":
            row[:] = 0
    return mask
