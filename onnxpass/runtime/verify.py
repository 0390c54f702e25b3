"""Contracts, which say how a result relates to its original, and running the two against one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from onnxpass.errors import RunError
from onnxpass.runtime.compare import Comparison, Tolerance
from onnxpass.runtime.feeds import Feeds
from onnxpass.runtime.runner import Outputs, Runner

_RANDOMNESS_TRIES = 8


@dataclass(frozen=True)
class Verdict:
    """The outcome of verification."""

    status: Literal["verified", "failed", "unverified"]
    error: float = 0.0
    """The largest difference in any output, relative to that output's magnitude."""
    reason: str = ""
    """Why it failed or could not be verified."""
    notes: tuple[str, ...] = ()
    runs: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Further figures that a criterion gives, such as an upper bound of the error."""

    def __add__(self, other: Verdict) -> Verdict:
        """The verdict on two stages together: the worse one."""
        worse = max(self, other, key=lambda v: ("verified", "unverified", "failed").index(v.status))
        notes = tuple(dict.fromkeys(self.notes + other.notes))
        error = max(self.error, other.error)
        return Verdict(
            worse.status,
            error,
            worse.reason,
            notes,
            self.runs + other.runs,
            {**self.metrics, **other.metrics},
        )

    def __str__(self) -> str:
        runs = f"{self.runs} run{'s' * (self.runs != 1)}"
        detail = self.reason or f"largest error {self.error:.1e} in {runs}"
        return "; ".join([f"{self.status}: {detail}", *self.notes])


@dataclass
class Trial:
    """What a contract has at hand."""

    before: Runner
    after: Runner
    given: Sequence[Feeds] = ()
    """The user's feeds, and those that earlier edits made of them. Not all need fit."""

    @functools.cached_property
    def feeds(self) -> list[Feeds]:
        """Feeds for the original: the user's, or else generated ones."""
        return self.before.usable_feeds(self.given)


@dataclass(frozen=True)
class Case:
    """One run of the new model, with the outputs that it has to give."""

    feeds: Feeds
    expected: Outputs
    select: Callable[[Outputs], Outputs] | None = None
    """Picks from the new model's outputs the part that the contract speaks of."""
    runner: Runner | None = None
    """What runs in the new model's place, if that is only a part of it or cannot run itself."""


class Criterion(Protocol):
    """What decides whether a result is close enough to what was expected."""

    def judge(self, runs: Iterable[tuple[Case, Outputs]]) -> Verdict:
        """The verdict on all the runs together. Each is a case, and what the result returned."""


class Contract:
    """How the model after an edit relates to the one before. By default, the same values.

    Override `new_feeds` and `expected` to start from feeds of the original, or else `cases`.
    A `RunError` from these makes the verdict *unverified*.
    """

    criterion: Criterion | None = None
    """For an edit that approximates: what judges it, on the contract's own cases alone."""
    compared_with: str = ""
    """What the expected outputs come from, in words that follow "compared with"."""

    def new_feeds(self, trial: Trial, feeds: Feeds) -> Feeds:
        """The new model's inputs, given the original's."""
        names = {port.name for port in trial.after.inputs}
        return {name: value for name, value in feeds.items() if name in names}

    def expected(self, trial: Trial, feeds: Feeds) -> Outputs:
        """What the new model must return, given the original's inputs."""
        names = {port.name for port in trial.after.outputs}
        return {name: value for name, value in trial.before.run(feeds).items() if name in names}

    def cases(self, trial: Trial) -> Iterable[Case]:
        """The runs to make. A second call must give the same feeds."""
        for feeds in trial.feeds:
            yield Case(self.new_feeds(trial, feeds), self.expected(trial, feeds))


@dataclass
class Verifier:
    """Holds a contract's cases, so that several candidates can be judged against them."""

    contract: Contract
    trial: Trial
    tolerance: Tolerance
    cases: list[Case] = field(default_factory=list)

    @classmethod
    def of(
        cls, original: Runner, feeds: Sequence[Feeds], criterion: Tolerance | Criterion
    ) -> Verifier:
        """A verifier that holds candidates to what `original` returns on just these feeds."""
        contract, trial = Contract(), Trial(original, original, feeds)
        if isinstance(criterion, Tolerance):
            return cls(contract, trial, criterion)
        contract.criterion = criterion
        return cls(contract, trial, Tolerance())

    def judge(self, candidate: Runner) -> Verdict:
        """Run `candidate` on each case."""
        if criterion := self.contract.criterion:
            cases = self.contract.cases(self.trial)
            return criterion.judge((case, _selected(case, candidate)) for case in cases)
        try:
            self.cases = self.cases or self._make_cases()
        except RunError as error:
            return Verdict("unverified", reason=f"there is nothing to compare with: {error}")
        try:
            verdicts = [self._judge_case(index, candidate) for index in range(len(self.cases))]
        except RunError as error:
            return Verdict("failed", reason=f"the result does not run: {error}")
        finally:
            candidate.close()
        if not any(case.expected for case in self.cases):
            return Verdict(
                "unverified", reason="the result runs, but has nothing to be compared to"
            )
        verdict = sum(verdicts, Verdict("verified"))
        for name in self.cases[0].expected if not self.trial.given else ():
            if all(_is_all_nan(case.expected.get(name)) for case in self.cases):
                reason = f"{name!r} is all NaN on generated inputs; pass real ones with --feeds"
                verdict += Verdict("unverified", reason=reason)
        return verdict

    def _make_cases(self) -> list[Case]:
        try:
            return list(self.contract.cases(self.trial))
        finally:
            self.trial.before.close()  # One model at a time in the runtime.

    def _judge_case(self, index: int, candidate: Runner) -> Verdict:
        case = self.cases[index]
        actual = _selected(case, candidate)
        unchecked = (name for name in actual if name not in case.expected)
        verdict = Verdict("verified", notes=tuple(f"{n!r} was only run" for n in unchecked), runs=1)
        for name, expected in case.expected.items():
            if name not in actual:
                return Verdict("failed", reason=f"the output {name!r} is gone")
            found = self.tolerance.compare(expected, actual[name])
            if found.problem is None:
                verdict += Verdict("verified", found.error)
            elif (
                _kind(expected) == _kind(actual[name])
                and self._is_random(index, name, found)
                and self._varies(case, name, candidate)
            ):
                checked = "shape and type" if found.same_type else "rank and type"
                verdict += Verdict("verified", notes=(f"{name!r} is random: {checked} only",))
            else:
                return Verdict("failed", found.error, f"in the output {name!r}, {found.problem}")
        return verdict

    def _is_random(self, index: int, name: str, found: Comparison) -> bool:
        """Whether the original differs from itself in the way that the result does."""
        trial = self.trial
        if not trial.before.may_be_random and not trial.after.may_be_random:
            return False
        first = self.cases[index].expected[name]
        for _ in range(_RANDOMNESS_TRIES):
            again = self.tolerance.compare(
                first, list(self.contract.cases(trial))[index].expected[name]
            )
            if again.problem and (found.same_type or not again.same_type):
                return True
        return False

    def _varies(self, case: Case, name: str, candidate: Runner) -> bool:
        first = _selected(case, candidate)[name]
        others = (_selected(case, candidate)[name] for _ in range(4 * _RANDOMNESS_TRIES))
        return any(self.tolerance.compare(first, other).problem for other in others)


def interface_change(before: Runner, after: Runner) -> str | None:
    """How the inputs or outputs differ, which only an edit may make them do."""
    for kind, old, new in (
        ("inputs", before.inputs, after.inputs),
        ("outputs", before.outputs, after.outputs),
    ):
        names = [port.name for port in old], [port.name for port in new]
        if names[0] != names[1]:
            return f"the {kind} {names[0]} became {names[1]}"
    for a, b in zip(before.inputs, after.inputs, strict=True):
        if str(a.type) != str(b.type):
            return f"the input {a.name!r} of type {a.type} became {b.type}"
    return None


def _kind(result: object) -> object:
    return (result.dtype, result.ndim) if isinstance(result, np.ndarray) else type(result)


def _is_all_nan(result: object) -> bool:
    return isinstance(result, np.ndarray) and result.size > 0 and bool((result != result).all())


def _selected(case: Case, candidate: Runner) -> Outputs:
    outputs = (case.runner or candidate).run(case.feeds)
    return case.select(outputs) if case.select else outputs
