"""Contracts, which say how a result relates to its original, and verdicts on them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from onnxpass.runtime.backend import Outputs
from onnxpass.runtime.feeds import Feeds, load_feeds, misfit
from onnxpass.runtime.runner import Runner

_FEW_FEEDS = 16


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
    def feeds(self) -> Sequence[Feeds]:
        """Feeds for the original: the user's, or else generated ones. Raises `RunError`."""
        if not self.given[_FEW_FEEDS : _FEW_FEEDS + 1]:
            return self.before.usable_feeds(self.given)
        # Many are read one at a time, and not kept.
        fitting = (i for i, feeds in enumerate(self.given) if not misfit(feeds, self.before.inputs))
        pieces: list[Any] = [self.given[i : i + 1] for i in fitting]
        return load_feeds(pieces) or self.before.usable_feeds()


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
    advice: str = ""
    """What the user can do if the result does not keep the contract."""

    def new_feeds(self, trial: Trial, feeds: Feeds) -> Feeds:
        """The new model's inputs, given the original's."""
        names = {info.name for info in trial.after.inputs}
        return {name: value for name, value in feeds.items() if name in names}

    def expected(self, trial: Trial, feeds: Feeds) -> Outputs:
        """What the new model must return, given the original's inputs."""
        names = {info.name for info in trial.after.outputs}
        return {name: value for name, value in trial.before.run(feeds).items() if name in names}

    def cases(self, trial: Trial) -> Iterable[Case]:
        """The runs to make. A second call must give the same feeds."""
        for feeds in trial.feeds:
            yield Case(self.new_feeds(trial, feeds), self.expected(trial, feeds))
