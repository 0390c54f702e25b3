"""Verifying a pipeline in stages: each edit, and each stretch of passes between edits."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from onnxpass.errors import VerificationError
from onnxpass.ir.journal import Mark
from onnxpass.model import Model
from onnxpass.pipeline import blame
from onnxpass.runtime.backend import Runtime
from onnxpass.runtime.budget import ErrorBudget
from onnxpass.runtime.compare import Tolerance
from onnxpass.runtime.contracts import Contract, Verdict
from onnxpass.runtime.feeds import Feeds, load_feeds, misfit
from onnxpass.runtime.judging import RESPONSE
from onnxpass.runtime.runner import Runner
from onnxpass.verification.stage import Stage


class Mismatch(VerificationError):
    """Verification failed, and this is who caused it."""

    def __init__(self, verdict: Verdict, culprit: Mark | None, advice: str = "") -> None:
        cause = f" The cause is {blame.describe(culprit)}." if culprit else ""
        message = f"verification failed: {verdict.reason.rstrip('.')}.{cause} {advice}"
        super().__init__(message.rstrip())
        self.verdict, self.culprit = verdict, culprit


class Stages:
    """The verdict so far, and the snapshot that the next stage is compared with."""

    def __init__(
        self,
        model: Model,
        feeds: Sequence[Feeds],
        runtime: Runtime,
        tolerance: Tolerance,
        max_error: float | None = None,
    ) -> None:
        self.runtime, self.tolerance = runtime, tolerance
        self.notes: tuple[str, ...] = ()
        """What the verdict is to say about the way of verifying."""
        self.feeds = feeds
        """The user's feeds, and what the edits so far have made of them."""
        self.verdict: Verdict | None = None
        self.blames_rounding = True
        """Whether a model that amplifies rounding ends the search for a culprit."""
        self._model, self._max_error = model, max_error
        self._start, self._before = model.journal.position, Runner(model)
        self._exact = self._before
        """The last model that no approximation has touched, or the last edit's result."""

    @property
    def is_open(self) -> bool:
        """Whether the model has changed since the last stage ended."""
        return self._model.journal.position != self._start

    def close(self, contract: Contract | None = None) -> None:
        """End a stage: an edit with its contract, or passes that keep the values.

        Raises:
            Mismatch: The result is wrong.
        """
        journal = self._model.journal
        if contract is not None:
            self._verify(contract, Mark(journal.position, journal.passes))
            return
        # An error budget must loosen nothing for the exact rewrites around those that need it.
        for last, approximates in self._stretches():
            with journal.visiting(last.position):
                self._verify(self._budget() if approximates else None, last)

    def _stretches(self) -> list[tuple[Mark, bool]]:
        """The last mark of each stretch of exact or of approximate rewrites."""
        journal = self._model.journal
        marks = blame.marks_since(journal, self._start)
        groups = itertools.groupby(marks, key=lambda mark: mark.approximates)
        found = [(list(group)[-1], approximates) for approximates, group in groups]
        if not found or found[-1][0].position != journal.position:
            found.append((Mark(journal.position, journal.passes), False))
        return found

    def _budget(self) -> Contract:
        assert self._max_error is not None
        contract = Contract()
        contract.criterion = ErrorBudget(self._max_error)
        samples = "the given feeds" if self._fit(self._exact) else "generated inputs"
        contract.compared_with = f"the exact model on {samples}, within {self._max_error:g}"
        return contract

    def _verify(self, contract: Contract | None, last: Mark) -> None:
        model, is_lossy = self._model, contract is not None and contract.criterion is not None
        # Errors do not combine by their maximum, so approximations are judged all together.
        before = self._exact if is_lossy else self._before
        after = Runner(model, self.runtime)
        stage = Stage(model, self._start, before, after, contract, self.feeds, self.tolerance)
        verdict = stage.judge(after)
        if verdict.status == "failed" and contract is not None:
            raise Mismatch(verdict, last, contract.advice)
        if verdict.status == "failed":
            raise Mismatch(verdict, self._culprit(stage, verdict))
        verdict += Verdict("verified", notes=self.notes)
        self.verdict = self.verdict + verdict if self.verdict else verdict
        if self._fit(before) and not self._fit(after):
            both: list[Any] = [self.feeds, stage.new_feeds()]
            self.feeds = load_feeds(both)
        if not is_lossy and (contract is not None or self._exact is self._before):
            self._exact = after
        self._start, self._before = model.journal.position, after

    def _culprit(self, stage: Stage, verdict: Verdict) -> Mark | None:
        def is_wrong() -> bool:
            return stage.judge(Runner(self._model, self.runtime)).status == "failed"

        if RESPONSE in verdict.metrics and self.blames_rounding:
            return None
        if self.runtime != self.runtime.reference:  # The original may be just as wrong there.
            with self._model.journal.visiting(self._start):
                if is_wrong():
                    return None
        return blame.first_wrong_mark(self._model.journal, self._start, is_wrong)

    def _fit(self, runner: Runner) -> bool:
        return any(misfit(feeds, runner.inputs) is None for feeds in self.feeds)
