"""The one loop that runs a model on a contract's cases and compares what it returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnxpass.errors import RunError
from onnxpass.runtime.cases import Cases, ResultError, Run, outputs_of
from onnxpass.runtime.compare import Tolerance
from onnxpass.runtime.contracts import Case, Contract, Criterion, Trial, Verdict
from onnxpass.runtime.feeds import Feeds
from onnxpass.runtime.judging import Judge, is_all_nan
from onnxpass.runtime.runner import Runner

_MOST_OBSERVATIONS = 8


class Observation(NamedTuple):
    """One run of the result that was found right."""

    feeds: Feeds
    outputs: frozenset[str]
    """Those in which there were numbers to compare."""


class Verification:
    """A contract's cases, against which one candidate after another can be judged.

    Args:
        contract: Gives the cases. If it names a criterion, that judges them.
        trial: What the contract works from.
        tolerance: How far floats may differ.
        look_for_trouble: Add cases on variations of the feeds, such as masks with holes.
    """

    def __init__(
        self,
        contract: Contract,
        trial: Trial,
        tolerance: Tolerance,
        *,
        look_for_trouble: bool = False,
    ) -> None:
        self.contract, self.trial, self.tolerance = contract, trial, tolerance
        self.observations: list[Observation] = []
        """The first few runs of the last candidate, and those on added feeds."""
        self.failure: tuple[Case, str] | None = None
        """The case, and the output, in which the last candidate differed."""
        self.has_stand_ins = False
        """Whether some case ran something else in the candidate's place."""
        self._cases = Cases(contract, trial, look_for_trouble=look_for_trouble)
        self._judge = Judge(trial.before, tolerance, is_edit=type(contract) is not Contract)

    def judge(self, candidate: Runner, *, keep_open: bool = False) -> Verdict:
        """Run `candidate` on each case. Unless `keep_open`, the models take turns in memory."""
        self.observations, self.failure = [], None
        try:
            if criterion := self.contract.criterion:
                cases = self.contract.cases(self.trial)
                return criterion.judge((case, outputs_of(candidate, case)) for case in cases)
            return self._by_tolerance(candidate, keep_open)
        except ResultError as error:
            return Verdict("failed", reason=str(error))
        except RunError as error:
            return Verdict("unverified", reason=f"there is nothing to compare with: {error}")
        finally:
            self._judge.close()
            if not keep_open:
                self.trial.before.close()
                candidate.close()

    def judge_also(self, candidate: Runner, feeds: Feeds) -> Verdict:
        """Judge `candidate` on more feeds, which become cases if the original takes them."""
        try:
            runs = self._cases.add(feeds, candidate)
            return sum((self._judge_run(run, candidate)[0] for run in runs), Verdict("verified"))
        except ResultError as error:
            return Verdict("failed", reason=str(error))

    def _by_tolerance(self, candidate: Runner, keep_open: bool) -> Verdict:
        verdict = Verdict("verified")
        returned: dict[str, None] = {}
        is_nan: dict[str, bool] = {}
        for batch in self._cases.batches(candidate):
            if not keep_open:
                self.trial.before.close()
            for run in batch:
                found, names = self._judge_run(run, candidate)
                if found.status == "failed":
                    return found
                verdict += found
                returned |= dict.fromkeys(names)
                for name, result in run.case.expected.items():
                    is_nan[name] = is_nan.get(name, True) and is_all_nan(result)
                del self.observations[_MOST_OBSERVATIONS:]
            if not keep_open:
                candidate.close()
        if not is_nan:
            reason = "the result runs, but has nothing to be compared to"
            return Verdict("unverified", reason=reason)
        notes = tuple(f"{name!r} was only run" for name in returned if name not in is_nan)
        for name in is_nan:
            if is_nan[name] and not self.trial.given:
                reason = f"{name!r} is all NaN on generated inputs; pass real ones with --feeds"
                verdict += Verdict("unverified", reason=reason)
        return verdict + Verdict("verified", notes=notes)

    def _judge_run(self, run: Run, candidate: Runner) -> tuple[Verdict, list[str]]:
        """The verdict on one run, and the names of the outputs that it gave."""
        actual = outputs_of(candidate, run.case)
        verdict, seen = Verdict("verified", runs=1), set()
        for name in run.case.expected:
            if name not in actual:
                return Verdict("failed", reason=f"the output {name!r} is gone"), []
            finding = self._judge.judge(run, name, actual[name], candidate)
            if finding.verdict.status == "failed":
                self.failure = run.case, name
                return finding.verdict, []
            verdict += finding.verdict
            if finding.saw_values:
                seen.add(name)
        self.has_stand_ins |= run.case.runner is not None
        if run.case.runner is None:
            self.observations.append(Observation(run.case.feeds, frozenset(seen)))
        return verdict, list(actual)


class Verifier:
    """Judges candidates by what an original returns, for a pass that chooses among several."""

    def __init__(self, verification: Verification) -> None:
        self._verification = verification

    @classmethod
    def of(
        cls, original: Runner, feeds: Sequence[Feeds], criterion: Tolerance | Criterion
    ) -> Verifier:
        """A verifier that holds candidates to what `original` returns.

        Args:
            original: The model that is right.
            feeds: The inputs to compare on. If none fits, some are generated.
            criterion: How close a candidate must be.
        """
        contract, trial = Contract(), Trial(original, original, feeds)
        if isinstance(criterion, Tolerance):
            return cls(Verification(contract, trial, criterion))
        contract.criterion = criterion
        return cls(Verification(contract, trial, Tolerance()))

    def judge(self, candidate: Runner, *, keep_open: bool = False) -> Verdict:
        """Run a candidate on each set of feeds. Random outputs are compared by shape and type.

        Args:
            candidate: The model to judge.
            keep_open: Leave it and the original loaded. Otherwise they take turns in memory.

        Returns:
            "failed" if it differs or does not run, and "unverified" if the original does not run.
        """
        return self._verification.judge(candidate, keep_open=keep_open)
