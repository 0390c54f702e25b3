"""A long series of changes of feeds, made to reach the parts of a model that have not run.

Unlike variations, these need not be valid: whoever runs them drops those that the model rejects.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from onnxpass import dims, ops
from onnxpass.dims import Dim, Sym
from onnxpass.ir.graph import Node, Value
from onnxpass.ir.tensors import Array
from onnxpass.ir.types import DType
from onnxpass.runtime.feeds import Feeds
from onnxpass.runtime.generation.operands import Role
from onnxpass.runtime.generation.sizes import Bindings
from onnxpass.runtime.generation.usage import Usage
from onnxpass.runtime.generation.values import limits
from onnxpass.runtime.generation.variations import Change, changed, is_plain_float

_SMALL_COUNTS = (1, 3, 0, 2, 8)
_MAX_COUNT = 10_000
"""The most that is tried for an input which may be a size or a number of trips."""
_MAX_LENGTH = 1 << 24
# Each gives `factor * x + shift`, or with `abs(x)` where the last entry says so.
_RESCALINGS = [
    (30, 0, False),
    (-1, 0, True),
    (1000, 0, True),
    (0.01, 0, False),
    (-1000, 0, True),
    (1, 3, True),
    (1e5, 0, False),
    (1e-5, 0, True),
]


def size_conditions(nodes: Sequence[Node]) -> list[Dim]:
    """For each comparison of sizes, their difference: the outcome changes where that is 0."""
    differences: dict[Dim, None] = {}
    for node in nodes:
        if ops.has(node, ops.Trait.COMPARING):
            left, right = map(_numbers, node.operands)
            pairs = (
                itertools.product(left, right)
                if len(left) != len(right)
                else zip(left, right, strict=True)
            )
            differences.update((a - b, None) for a, b in pairs)
    return [dim for dim in differences if isinstance(dim, Sym)]


def _numbers(value: Value) -> tuple[Dim, ...]:
    while (node := value.producer) and node.is_op("Cast"):
        value = node.operands[0]
    tensor = value.constant
    if tensor is not None and tensor.dtype.is_float and tensor.size == 1:
        number = float(tensor.array.item())
        return (round(number),) if math.isfinite(number) else ()
    return () if value.elements is None else value.elements


def critical_sizes(conditions: Sequence[Dim], sizes: Bindings) -> Iterator[tuple[Sym, int]]:
    """Sizes at, just above and just below those where a comparison changes its outcome."""
    seen = set(sizes.items())
    for condition in conditions:
        for symbol in sorted(dims.leaves(condition) & sizes.keys(), key=list(sizes).index):
            for size in _crossing(condition, symbol, sizes):
                if size > 0 and (symbol, size) not in seen:
                    seen.add((symbol, size))
                    yield symbol, size


def _crossing(condition: Dim, symbol: Sym, sizes: Bindings) -> list[int]:
    """Bisects for where `condition`, which is taken to be monotonic, reaches and passes 0."""
    others = {other: size for other, size in sizes.items() if other != symbol}
    condition = dims.evaluate(condition, others)
    if dims.leaves(condition) != {symbol}:
        return []

    def at(size: int) -> int:
        value = dims.evaluate(condition, {symbol: size})
        return value if isinstance(value, int) else 0

    sign = 1 if at(_MAX_LENGTH) > at(0) else -1
    reaches = bisect.bisect_left(range(_MAX_LENGTH), 0, key=lambda size: sign * at(size))
    passes = bisect.bisect_right(range(_MAX_LENGTH), 0, key=lambda size: sign * at(size))
    return [passes, reaches, reaches - 1] if passes < _MAX_LENGTH else []


def other_conditions(inputs: Sequence[Usage], feeds: Feeds) -> Iterator[Feeds]:
    """Flipped bools, and values around the constants that inputs are compared with."""
    flags = [usage for usage in inputs if _dtype(usage) is DType.BOOL]
    for usage in flags:
        yield from _one_changed(usage, feeds, lambda _, array: ~array)
    if len(flags) > 1:
        yield from changed(flags, _with_defaults(flags, feeds), lambda _, array: ~array)
    for usage in inputs:
        for threshold in usage.thresholds:
            if usage.is_free or abs(threshold) <= _MAX_COUNT or _dtype(usage).is_integer:
                for side in (1, 0, -1):
                    yield from _one_changed(usage, feeds, _beside(threshold, side))


def other_values(inputs: Sequence[Usage], feeds: Feeds) -> Iterator[Feeds]:
    """Other counts and trip counts, other scales and signs, and constant inputs."""
    for factor, shift, unsigned in _RESCALINGS[:3]:
        yield from changed(inputs, feeds, _rescaling(factor, shift, unsigned))
    for count in _SMALL_COUNTS:
        for usage in inputs:
            if (
                _dtype(usage).is_integer
                and usage.shape is not None
                and dims.product(usage.shape) == 1
            ):
                yield from _one_changed(usage, feeds, _constant(count))
    for factor, shift, unsigned in _RESCALINGS[3:]:
        yield from changed(inputs, feeds, _rescaling(factor, shift, unsigned))
    floats = [usage for usage in inputs if _dtype(usage).is_float and usage.name in feeds]
    if len(floats) > 1:  # One input against the others, for `a > b`.
        for usage, factor in itertools.product(floats[:4], (30, -30)):
            yield from changed([usage], feeds, _rescaling(factor, 0, unsigned=True))
    switches = [u for u in inputs if u.role is Role.MASK or _dtype(u) is DType.BOOL]
    yield from changed(switches, feeds, _constant(1))
    for number in (1, 0):
        yield from changed([u for u in floats if u.role is Role.DATA], feeds, _constant(number))


def _dtype(usage: Usage) -> DType:
    return getattr(usage.type, "dtype", DType.UNDEFINED)


def _with_defaults(inputs: Sequence[Usage], feeds: Feeds) -> Feeds:
    return {**{usage.name: usage.default.array for usage in inputs if usage.default}, **feeds}


def _one_changed(usage: Usage, feeds: Feeds, change: Change) -> Iterator[Feeds]:
    return changed([usage], _with_defaults([usage], feeds), change)


def _constant(number: float) -> Change:
    return lambda _, array: np.full(array.shape, number)


def _beside(threshold: float, side: int) -> Change:
    """All elements just above (1), at (0) or just below (-1) a threshold."""

    def change(usage: Usage, array: Array) -> Array:
        if not _dtype(usage).is_float:
            return np.full(array.shape, np.clip(round(threshold) + side, *limits(_dtype(usage))))
        # They stay distinct, so that what is selected still shows a fault.
        distance = np.linspace(0.02, 0.1, array.size) * max(
            abs(threshold), 1e-3 if threshold else 1
        )
        return (threshold + side * distance).reshape(array.shape)

    return change


def _rescaling(factor: float, shift: float, unsigned: bool) -> Change:
    def change(usage: Usage, array: Array) -> Array | None:
        grows = abs(factor) > 1 or shift
        if not is_plain_float(usage, array) or (grows and not usage.is_free):
            return None
        values = array.astype(np.promote_types(array.dtype, np.float32))
        return np.asarray(factor * (np.abs(values) if unsigned else values) + shift)

    return change
