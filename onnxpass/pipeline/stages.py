"""Verifying a pipeline in stages: each edit, and each stretch of passes between edits."""

from __future__ import annotations

from collections.abc import Sequence

from onnxpass.errors import VerificationError
from onnxpass.ir.journal import Mark
from onnxpass.model import Model
from onnxpass.pipeline import blame
from onnxpass.runtime.compare import Tolerance
from onnxpass.runtime.feeds import Feeds, misfit
from onnxpass.runtime.runner import Runner, Runtime
from onnxpass.runtime.verify import Contract, Trial, Verdict, Verifier, interface_change


class Mismatch(VerificationError):
    """Verification failed, and this is who caused it."""

    def __init__(self, verdict: Verdict, culprit: Mark | None) -> None:
        cause = f" The cause is {blame.describe(culprit)}." if culprit else ""
        super().__init__(f"verification failed: {verdict.reason.rstrip('.')}.{cause}")
        self.verdict, self.culprits = verdict, [culprit] if culprit else []
        self.consequence = f"{self} It was left out."


class Stages:
    """The verdict so far, and the snapshot that the next stage is compared with."""

    def __init__(
        self, model: Model, feeds: Sequence[Feeds], runtime: Runtime, tolerance: Tolerance
    ) -> None:
        self.runtime = runtime
        self.notes: tuple[str, ...] = ()
        self.feeds = list(feeds)
        """The user's feeds, and what the edits so far have made of them."""
        self.verdict: Verdict | None = None
        self._model, self.tolerance = model, tolerance
        self._start, self._before = model.journal.position, Runner(model)

    @property
    def is_open(self) -> bool:
        """Whether the model has changed since the last stage ended."""
        return self._model.journal.position != self._start

    def close(self, contract: Contract | None = None) -> None:
        """End a stage: an edit with its contract, or passes that keep the values."""
        journal, before = self._model.journal, self._before
        before.runtime = self.runtime
        after = Runner(self._model, self.runtime)
        verifier = Verifier(
            contract or Contract(), Trial(before, after, self.feeds), self.tolerance
        )

        def judge(candidate: Runner) -> Verdict:
            change = None if contract else interface_change(before, candidate)
            return Verdict("failed", reason=change) if change else verifier.judge(candidate)

        def is_wrong() -> bool:
            return judge(Runner(self._model, self.runtime)).status == "failed"

        verdict = judge(after)
        if verdict.status == "failed":
            if contract:
                raise Mismatch(verdict, Mark(journal.position, journal.passes))
            raise Mismatch(verdict, blame.first_wrong_mark(journal, self._start, is_wrong))
        self.verdict = self.verdict + verdict if self.verdict else verdict
        if self._fit(before) and not self._fit(after):
            self.feeds += (case.feeds for case in verifier.cases)
        self._start, self._before = journal.position, after

    def _fit(self, runner: Runner) -> bool:
        return any(misfit(feeds, runner.inputs) is None for feeds in self.feeds)
