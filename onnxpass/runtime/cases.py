"""The cases of one verification: a contract's own, and more on feeds that look for trouble."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from onnxpass.errors import RunError
from onnxpass.runtime import generate
from onnxpass.runtime.backend import ONNXRUNTIME, Outputs
from onnxpass.runtime.contracts import Case, Contract, Trial
from onnxpass.runtime.feeds import Feeds, misfit
from onnxpass.runtime.measure import nbytes
from onnxpass.runtime.runner import Runner

_BATCH_BYTES = 32 << 20
_CASES_FOR_EXTRA_FEEDS = 2


class ResultError(Exception):
    """The result does not run. A plain `RunError` is the original's."""


@dataclass
class Run:
    """A case, with the means to work out its expected outputs again."""

    case: Case
    expect: Callable[[Runner], Outputs]
    """Takes the runner that is to stand for the original."""
    is_extra: bool
    """Whether its feeds were made to look for trouble."""
    responses: list[Outputs] = field(default_factory=list)
    """What the original has returned under jitter."""

    @property
    def nbytes(self) -> int:
        return nbytes(self.case.feeds) + nbytes(self.case.expected)


def outputs_of(candidate: Runner, case: Case) -> Outputs:
    """What the contract speaks of in the result's outputs. Raises `ResultError`."""
    try:
        outputs = (case.runner or candidate).run(case.feeds)
    except RunError as error:
        raise ResultError(f"the result does not run: {error}") from error
    return case.select(outputs) if case.select else outputs


class Cases:
    """Makes the cases when they are first needed, and keeps them unless they are too many."""

    def __init__(self, contract: Contract, trial: Trial, *, look_for_trouble: bool) -> None:
        self._contract, self._trial, self._looks_for_trouble = contract, trial, look_for_trouble
        self._kept: list[Run] | None = None
        self._added: list[Run] = []

    def batches(self, candidate: Runner) -> Iterator[list[Run]]:
        """As many runs at a time as are worth loading both models for. Raises `RunError`."""
        limit = min(max(_BATCH_BYTES, 2 * candidate.nbytes), generate.MAX_FEED_BYTES)
        batch, size, is_whole = list[Run](), 0, True
        for run in self._kept or self._runs(candidate):
            if size > limit and not run.is_extra:
                yield batch
                batch, size, is_whole = [], 0, False
            batch.append(run)
            size += run.nbytes
        self._kept = batch if is_whole else None
        yield [*batch, *self._added]

    def add(self, feeds: Feeds, candidate: Runner) -> list[Run]:
        """Add cases on more feeds, and return them. There are none if the original rejects them."""
        runs = self._extra_runs(feeds, candidate)
        self._added += runs
        return runs

    def _runs(self, candidate: Runner) -> Iterator[Run]:
        first, room = None, generate.MAX_FEED_BYTES
        for run in self._contract_runs(self._trial, is_extra=False):
            first = first or run
            room -= 0 if self._trial.given else run.nbytes
            yield run
        if first and self._looks_for_trouble and first.case.runner is None:
            for feeds in self._variations(first.case, candidate):
                if (room := room - first.nbytes) < 0:
                    return
                yield from self._extra_runs(feeds, candidate)

    def _contract_runs(self, trial: Trial, *, is_extra: bool) -> Iterator[Run]:
        for index, case in enumerate(self._contract.cases(trial)):
            yield Run(case, functools.partial(_expected, self._contract, trial, index), is_extra)

    def _variations(self, first: Case, candidate: Runner) -> Iterator[Feeds]:
        """Changes of the first feeds, for whichever model the contract started from."""
        trial = self._trial
        source = trial.before if _has_feeds(trial) else trial.after
        base = trial.feeds[0] if _has_feeds(trial) else first.feeds
        # Other runtimes take an input with a default for a constant, and so may an edit.
        kept = {info.name for info in candidate.inputs} & {i.name for i in trial.before.inputs}
        settable = kept if candidate.runtime.backend == ONNXRUNTIME else set()
        if trial.given and any(map(_is_blank, base.values())):
            with contextlib.suppress(RunError):
                yield source.generator.generate()
        for feeds in source.generator.variations(base):
            if feeds.keys() <= base.keys() | settable:
                yield feeds

    def _extra_runs(self, feeds: Feeds, candidate: Runner) -> list[Run]:
        made = self._contract_runs(replace(self._trial, given=[feeds]), is_extra=True)
        runs: list[Run] = []
        with contextlib.suppress(RunError):
            runs += itertools.islice(made, _CASES_FOR_EXTRA_FEEDS)
        return [run for run in runs if not misfit(run.case.feeds, candidate.inputs)]


def _is_blank(data: object) -> bool:
    """Whether an input is empty or all one number, on which many a wrong rule is right."""
    if not isinstance(data, np.ndarray) or data.size == 1:
        return False
    return not data.size or (data.dtype.kind == "f" and bool(data.min() == data.max()))


def _has_feeds(trial: Trial) -> bool:
    """Whether the contract has asked for feeds of the original."""
    return "feeds" in vars(trial)


def _expected(contract: Contract, trial: Trial, index: int, original: Runner) -> Outputs:
    again = replace(trial, before=original)
    if _has_feeds(trial):
        again.feeds = trial.feeds
    if type(contract).cases is Contract.cases:
        return contract.expected(again, again.feeds[index])
    for case in itertools.islice(contract.cases(again), index, None):
        return case.expected
    raise RunError("the contract gives fewer cases the second time")
