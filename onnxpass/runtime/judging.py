"""Judging one output of one run: the same but for rounding, random, a tie, or wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from onnxpass.errors import RunError
from onnxpass.runtime import generate
from onnxpass.runtime.cases import Run, outputs_of
from onnxpass.runtime.compare import (
    Comparison,
    Tolerance,
    elementwise_problem,
    rounding_step,
    tensors_in,
)
from onnxpass.runtime.contracts import Verdict
from onnxpass.runtime.feeds import misfit
from onnxpass.runtime.rounding import Cause, JitteredRunner, cause_of, is_within
from onnxpass.runtime.runner import Runner

RESPONSE = "rounding_response"
"""In the metrics of a failed verdict: rounding alone moves the original's output this far."""

_RANDOMNESS_TRIES = 8
_JITTER_ROUNDS = (2, 8)
"""How many responses to try with first, and at most."""
_LARGE_MODEL_BYTES = 1 << 30
_ROUNDING_STEPS = 8


class Finding(NamedTuple):
    """What one output showed."""

    verdict: Verdict
    saw_values: bool = False
    """Whether there were numbers in it, and they were right."""


class Judge:
    """Decides whether an output is the expected one, and asks the original where that is in doubt.

    Args:
        original: The model that the expected outputs come from.
        tolerance: How far floats may differ.
        is_edit: Whether a contract's own code has had a part in them.
    """

    def __init__(self, original: Runner, tolerance: Tolerance, *, is_edit: bool) -> None:
        self._original, self._tolerance, self._is_edit = original, tolerance, is_edit
        self._jittered: JitteredRunner | None = None

    def judge(self, run: Run, name: str, actual: Any, candidate: Runner) -> Finding:
        """Compare the output `name`, which `candidate` returned as `actual`."""
        expected = run.case.expected[name]
        found = self._tolerance.compare(expected, actual)
        has_numbers = any(a.size and not is_all_nan(a) for a in tensors_in(expected))
        right = Finding(Verdict("verified", found.error), has_numbers)
        problem = found.problem
        if problem is None and found.error and self._tolerance == Tolerance():
            problem = elementwise_problem(expected, actual)
        if problem is None:
            return right
        if self._is_random(run, name, actual, candidate):
            checked = "shape and type" if found.same_type else "rank and type"
            return _set_aside(f"{name!r} is random: {checked} only")
        if candidate.nbytes > _LARGE_MODEL_BYTES:
            candidate.close()
        cause = self._cause(run, name, actual)
        if cause is Cause.TIE:
            return _set_aside(f"rounding flips a tie in {name!r}")
        if self._is_harmless(run, name, actual, found, cause):
            return right
        reason = f"in the output {name!r}, {problem}"
        responses = [self._tolerance.compare(expected, r[name]) for r in run.responses]
        if cause is Cause.FAULT or not any(response.problem for response in responses):
            return Finding(Verdict("failed", found.error, reason))
        if run.is_extra:
            return _set_aside(f"on some of the hard inputs, rounding decides {name!r}")
        size = max(response.error for response in responses)
        reason += "; the model amplifies rounding, which alone moves the original's output"
        reason += f" by {size:.1e} of its magnitude" if size else " too"
        return Finding(Verdict("failed", found.error, reason, metrics={RESPONSE: size}))

    def close(self) -> None:
        """Free the runtime's memory."""
        if self._jittered:
            self._jittered.close()

    def _is_random(self, run: Run, name: str, actual: Any, candidate: Runner) -> bool:
        """Whether the original differs from itself as the result does, and the result varies."""
        expected, compare = run.case.expected[name], self._tolerance.compare
        may_be_random = self._original.may_be_random or candidate.may_be_random
        if not may_be_random or _kind(expected) != _kind(actual):
            return False
        found = compare(expected, actual)
        keeps_shape, tries = found.same_type, _RANDOMNESS_TRIES if found.problem else 0
        repeats = (run.expect(self._original)[name] for _ in range(tries))
        changes = (compare(expected, repeat) for repeat in repeats)
        if not any(change.problem and (keeps_shape or not change.same_type) for change in changes):
            return False
        others = (outputs_of(candidate, run.case)[name] for _ in range(4 * _RANDOMNESS_TRIES))
        return any(compare(actual, other).problem for other in others)

    def _cause(self, run: Run, name: str, actual: Any) -> Cause:
        affordable = max(generate.MAX_FEED_BYTES // 4 // (run.nbytes + 1), 1)
        for rounds in _JITTER_ROUNDS:
            run.responses += self._respond(run, min(rounds, affordable) - len(run.responses))
            responses = [outputs[name] for outputs in run.responses]
            cause = cause_of(run.case.expected[name], actual, responses, self._tolerance)
            if cause <= Cause.TIE:
                break
        return cause

    def _respond(self, run: Run, count: int) -> Iterator[dict[str, Any]]:
        self._jittered = self._jittered or JitteredRunner(self._original)
        with contextlib.suppress(RunError):  # Then no response excuses anything.
            for _ in range(count):
                yield run.expect(self._jittered)

    def _is_harmless(
        self, run: Run, name: str, actual: Any, found: Comparison, cause: Cause
    ) -> bool:
        """Whether the difference is rounding, in terms that cancel."""
        expected = run.case.expected[name]
        if found.problem is None:
            # Jitter does not reach into a contract's own code.
            is_tiny = self._is_edit and found.error <= _ROUNDING_STEPS * rounding_step(expected)
            return cause is Cause.ROUNDING or is_tiny
        if cause is not Cause.ROUNDING or self._tolerance != Tolerance() or not self._jittered:
            return False
        if misfit(run.case.feeds, self._original.inputs):
            return False
        return is_within(expected, actual, self._jittered.cancellation(run.case.feeds, name))


def is_all_nan(result: object) -> bool:
    """Whether this is a tensor that has elements, all of them NaN."""
    return isinstance(result, np.ndarray) and result.size > 0 and bool((result != result).all())


def _set_aside(note: str) -> Finding:
    return Finding(Verdict("verified", notes=(note,)))


def _kind(result: object) -> object:
    return (result.dtype, result.ndim) if isinstance(result, np.ndarray) else type(result)
