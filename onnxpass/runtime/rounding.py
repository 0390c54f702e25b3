"""Telling rounding from a fault, by the original's own response to a rounding step.

A copy of the original moves its floats by a few rounding steps, at random. Where its outputs move
as far as the result's did, the difference is cancellation, a tie, or a model that amplifies
rounding. Whole numbers stay, since no real rounding moves them: so a frame count that a rewrite
takes from 7 to 6 has no such excuse.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxpass import ops
from onnxpass.ir.builder import Builder
from onnxpass.ir.graph import Graph, Node, Value
from onnxpass.ir.tensors import Array
from onnxpass.ir.types import DType
from onnxpass.runtime.compare import (
    Tolerance,
    elementwise_limits,
    gaps,
    is_inexact,
    magnitudes,
    smallest_slice_mean,
    tensors_in,
)
from onnxpass.runtime.feeds import Feeds
from onnxpass.runtime.runner import CopyRunner, Runner

# A kernel rounds many times on the way to one result, so this is more than one step.
_JITTER = {DType.FLOAT16: 2.0**-9, DType.FLOAT32: 2.0**-20, DType.FLOAT64: 2.0**-49}
_MARGIN = 8
"""A difference may be this many times the response."""
_MOST_JITTERED = 400
_TAIL_DEPTH = 4
_FEW_TIES = 0.01


class Cause(enum.IntEnum):
    """Why a result differs from the original, from the most harmless on."""

    ROUNDING = enum.auto()
    TIE = enum.auto()
    AMPLIFIED = enum.auto()
    FAULT = enum.auto()


class JitteredRunner(CopyRunner):
    """Runs a model with a new random rounding error in its floats each time."""

    def __init__(self, original: Runner) -> None:
        model = original.to_model()
        self._original = original
        self._tails = {output.name: _tail(output.value) for output in model.graph.outputs}
        _add_jitter(model.graph, {value for tail in self._tails.values() for value in tail})
        super().__init__(model, original.runtime)
        self.generator = original.generator

    def fetch(self, feeds: Feeds, tensors: Sequence[str | Value]) -> list[Any]:
        names = [t if isinstance(t, str) else self._original.name_of(t) for t in tensors]
        return super().fetch(feeds, names)

    def cancellation(self, feeds: Feeds, output: str) -> float:
        """The error that the last terms of an output leave in it, should they cancel."""
        terms = self._tails.get(output)
        arrays = super().fetch(feeds, terms) if terms else []
        errors = (_JITTER[DType.of(a.dtype)] * magnitudes(a).max(initial=0) for a in arrays)
        return _MARGIN * float(max(errors, default=0))


def cause_of(expected: Any, actual: Any, responses: Sequence[Any], tolerance: Tolerance) -> Cause:
    """Why `actual` is not `expected`, given what the original returns under jitter.

    ROUNDING says that each element is within the response, but not that this is small.
    """
    moved = [response for response in responses if tolerance.compare(expected, response).problem]
    if any(_is_same_jump(expected, response, actual, tolerance) for response in moved):
        return Cause.TIE
    alike = [r for r in responses if tolerance.compare(expected, r).same_type]
    if not tolerance.compare(expected, actual).same_type:
        return Cause.FAULT if len(alike) == len(responses) else Cause.AMPLIFIED
    columns = zip(*map(tensors_in, (expected, actual, *alike)), strict=True)
    causes = (_tensor_cause(old, new, others, tolerance) for old, new, *others in columns)
    return max(causes, default=Cause.ROUNDING)


def is_within(expected: Any, actual: Any, limit: float) -> bool:
    """Whether no element of two results of one type differs by more than `limit`."""
    pairs = zip(tensors_in(expected), tensors_in(actual), strict=True)
    return all(gaps(old, new).max(initial=0) <= limit for old, new in pairs)


def _is_same_jump(expected: Any, response: Any, actual: Any, tolerance: Tolerance) -> bool:
    """Whether the original itself jumps to the result, which drifting near it would not show."""
    near, far = tolerance.compare(response, actual), tolerance.compare(expected, actual)
    is_jump = far.problem is not None and (not far.same_type or near.error <= far.error / 100)
    return is_jump and near.problem is None


def _tensor_cause(
    expected: Array, actual: Array, responses: Sequence[Array], tolerance: Tolerance
) -> Cause:
    gap, noise = gaps(expected, actual), np.zeros(expected.shape)
    if not gap.any():
        return Cause.ROUNDING
    for response in responses:
        noise = np.maximum(noise, gaps(expected, response))
    if not is_inexact(expected):
        flipped, unstable = np.count_nonzero(gap), np.count_nonzero(noise)
        if (gap <= noise).all() and flipped <= max(2, _FEW_TIES * gap.size):
            return Cause.TIE
        return Cause.AMPLIFIED if flipped <= _MARGIN * unstable else Cause.FAULT
    finite = np.where(np.isfinite(noise), noise, 0)
    excess = gap - elementwise_limits(expected)
    # Among many elements, a few responses leave some nearly still by chance.
    margin = _MARGIN * np.count_nonzero(excess > 0) ** (1 / max(len(responses), 2))
    if (excess <= margin * np.maximum(finite, smallest_slice_mean(finite))).all():
        return Cause.ROUNDING
    is_unsteady = any(tolerance.compare(expected, response).problem for response in responses)
    return Cause.AMPLIFIED if is_unsteady and gap.max() <= _MARGIN * noise.max() else Cause.FAULT


def _tail(output: Value) -> list[Value]:
    """The floats from which the last few nodes compute an output."""
    found: dict[Value, None] = {}
    layer = [output]
    for _ in range(_TAIL_DEPTH):
        nodes = filter(None, (value.producer for value in layer))
        layer = [v for node in nodes for v in node.operands if v not in found and _is_computed(v)]
        found.update(dict.fromkeys(layer))
    return list(found)


def _is_computed(value: Value) -> bool:
    return value.dtype in _JITTER and value.constant is None


def _add_jitter(graph: Graph, always: set[Value]) -> None:
    nodes = [node for node in graph.walk() if not ops.has(node, ops.Trait.MOVING)]
    # The operands of a long sum show how its terms cancel, which its result no longer does.
    summed = {node.operands[0] for node in nodes if _sums_learned_terms(node)}
    values = dict.fromkeys([*graph.inputs, *(value for node in nodes for value in node.results)])
    candidates = [value for value in values if _is_computed(value)]
    # Errors add in squares, so a few larger ones stand for many.
    stride = len(candidates) // _MOST_JITTERED + 1
    chosen = dict.fromkeys([*candidates[::stride], *(v for v in candidates if v in always)])
    # Rewiring makes inference start over, so all that needs it comes first.
    rewirings = []
    for seed, value in enumerate(chosen):
        uses, size = value.uses, _JITTER[value.dtype] * math.sqrt(stride)
        spares_whole = value not in summed or len(uses) > 1
        rewirings.append((value, _jittered(value, size, seed, spares_whole), uses))
    for value, moved, uses in rewirings:
        value.replace_uses(moved, uses)


def _jittered(value: Value, size: float, seed: int, spares_whole: bool) -> Value:
    b, number = Builder(value.graph), value.dtype.numpy.type
    draws = b.RandomUniformLike(value, low=-size, high=size, seed=float(seed))
    if spares_whole:
        draws = b.Mul(draws, b.Ceil(b.Sub(b.Ceil(value), value)))
    moved = b.Mul(value, b.Add(draws, number(1)))
    # Infinity would have become NaN.
    return b.Where(b.IsNaN(moved), value, moved) if spares_whole and b.opset >= 9 else moved


def _sums_learned_terms(node: Node) -> bool:
    """Whether `node` mixes its first operand with weights that are not whole numbers."""
    weights = node.operands[1].constant if len(node.operands) > 1 else None
    if weights is None or not weights.dtype.is_float or ops.has(node, ops.Trait.ELEMENTWISE):
        return False
    return weights.size > 1 << 16 or bool(np.any(weights.array % 1))
