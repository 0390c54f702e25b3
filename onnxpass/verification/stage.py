"""The verdict on one stage: its interface, its validity, its values and its coverage."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnxpass.errors import RunError
from onnxpass.io.check import node_faults
from onnxpass.model import Model
from onnxpass.runtime.backend import ONNXRUNTIME, LoadError, UnknownOpError, UnsupportedError
from onnxpass.runtime.compare import Tolerance, gaps, is_inexact, tensors_in
from onnxpass.runtime.contracts import Contract, Trial, Verdict
from onnxpass.runtime.feeds import Feeds, misfit
from onnxpass.runtime.runner import Runner
from onnxpass.runtime.verify import Verification
from onnxpass.verification.coverage import Coverage

_MOST_MOVEMENTS = 8


class Stage:
    """The changes since a position of the journal, and the contract that they have to keep.

    Args:
        model: It may be shown at any later position when `judge` is called.
        start: That position.
        before: The model to compare with. It is set to run in the reference runtime.
        after: The model at the end of the stage, in the runtime where it is to be right.
        contract: An edit's contract, or None where the interface and values must stay.
        feeds: The user's feeds, and what earlier edits made of them.
        tolerance: How far floats may differ.
    """

    def __init__(
        self,
        model: Model,
        start: int,
        before: Runner,
        after: Runner,
        contract: Contract | None,
        feeds: Sequence[Feeds],
        tolerance: Tolerance,
    ) -> None:
        self._model, self._start, self._before, self._contract = model, start, before, contract
        before.runtime = after.runtime.reference
        if after.runtime.backend != ONNXRUNTIME:
            before.runtime = replace(before.runtime, level="none")
        trial = Trial(before, after, feeds)
        self._whole = Verification(contract or Contract(), trial, tolerance, look_for_trouble=True)

    def judge(self, candidate: Runner) -> Verdict:
        """The verdict on `candidate`, which is the model as it is now."""
        contract = self._contract
        if contract is None and (change := _interface_change(self._before, candidate)):
            return Verdict("failed", reason=change)
        verdict = self._whole.judge(candidate)
        if verdict.status != "verified" and (refusal := self._unloadable(candidate)):
            verdict = refusal
        if verdict.status == "unverified" and (fault := self._new_fault()):
            return Verdict("failed", reason=fault)
        if verdict.status != "failed" and not (contract and contract.criterion):
            verdict = self._covered(verdict, candidate)
        if verdict.status == "verified":
            verdict += Verdict("verified", notes=tuple(self._description(candidate)))
        return verdict

    def new_feeds(self) -> list[Feeds]:
        """What the contract makes of the feeds, for the stages after it."""
        contract, trial = self._whole.contract, self._whole.trial
        try:
            if type(contract).cases is Contract.cases:
                return [contract.new_feeds(trial, feeds) for feeds in trial.feeds]
            return [case.feeds for case in contract.cases(trial) if case.runner is None]
        except RunError:
            return []
        finally:
            self._before.close()

    def _unloadable(self, candidate: Runner) -> Verdict | None:
        """The verdict on a result that the runtime refuses although it takes the original."""
        error = _load_error(candidate)
        if error is None or _load_error(self._before):
            return None
        # An edit may be meant for a runtime with other kernels, and any pass may add a custom op.
        lacking = UnknownOpError if self._contract is None else UnsupportedError
        if isinstance(error, lacking) and candidate.runtime == candidate.runtime.reference:
            return Verdict("unverified", reason=f"the result cannot be run here: {error}")
        return Verdict("failed", reason=self._new_fault() or f"the result does not run: {error}")

    def _new_fault(self) -> str | None:
        faults = node_faults(self._model)
        with self._model.journal.visiting(self._start):
            # A node that was rebuilt from a faulty one is not to blame either.
            inherited = {node.op_type for node in node_faults(self._model)} if faults else set()
        new = (
            f"{n} is invalid: {text}" for n, text in faults.items() if n.op_type not in inherited
        )
        return next(new, None)

    def _covered(self, verdict: Verdict, candidate: Runner) -> Verdict:
        """`verdict`, given what becomes of the changes that its runs did not reach."""
        is_edit = self._contract is not None
        cannot_run = not self._whole.observations
        if is_edit and (verdict.status == "unverified" or self._whole.has_stand_ins):
            return verdict
        coverage = Coverage(self._model, self._start, self._whole, candidate, is_edit=is_edit)
        if not coverage.pending:
            return verdict
        found = coverage.complete()
        if cannot_run and found.status == "verified":
            return replace(found, notes=(*found.notes, f"for the whole model, {verdict.reason}"))
        return verdict + found

    def _description(self, candidate: Runner) -> Iterator[str]:
        contract = self._contract
        if candidate.runtime != candidate.runtime.reference:
            yield f"the result ran in {candidate.runtime}, and the original in onnxruntime"
        if contract is None:
            return
        if contract.compared_with:
            yield f"compared with {contract.compared_with}"
        elif type(contract) is not Contract:
            yield "compared with what the edit is meant to give"
        if type(contract) is not Contract and contract.criterion is None:
            with contextlib.suppress(RunError):
                movements = list(self._movements(candidate))
                yield from movements[:_MOST_MOVEMENTS]
                if more := len(movements[_MOST_MOVEMENTS:]):
                    yield f"{more} more of the outputs changed"

    def _movements(self, candidate: Runner) -> Iterator[str]:
        """How far an edit has moved the outputs that the model had before, on the first feeds."""
        before, observations = self._before, self._whole.observations
        kept = {output.name for output in before.outputs} & {o.name for o in candidate.outputs}
        if not kept or not observations or before.may_be_random:
            return
        feeds = observations[0].feeds
        if misfit(feeds, before.inputs):
            return
        old = before.run(feeds)
        before.close()
        new = candidate.run(feeds)
        candidate.close()
        for name in (name for name in old if name in kept):
            found = self._whole.tolerance.compare(old[name], new[name])
            if not found.same_type:
                yield f"in {name!r}, {found.problem}"
            elif found.problem:
                yield f"{name!r} {_movement(old[name], new[name])}"


def _movement(old: object, new: object) -> str:
    pairs = list(zip(tensors_in(old), tensors_in(new), strict=True))
    if all(is_inexact(a) for a, _ in pairs):
        return f"moved by up to {max(gaps(a, b).max(initial=0) for a, b in pairs):.3g}"
    changed, total = sum(int((a != b).sum()) for a, b in pairs), sum(a.size for a, _ in pairs)
    return f"changed in {changed} of {total} elements"


def _load_error(runner: Runner) -> LoadError | None:
    try:
        runner.load()
    except LoadError as error:
        return error
    except RunError:
        pass
    finally:
        runner.close()
    return None


def _interface_change(before: Runner, after: Runner) -> str | None:
    """How the inputs or outputs differ, which only an edit may make them do."""
    sides = ("inputs", before.inputs, after.inputs), ("outputs", before.outputs, after.outputs)
    for kind, old, new in sides:
        names = [info.name for info in old], [info.name for info in new]
        if names[0] != names[1]:
            return f"the {kind} {names[0]} became {names[1]}"
    for a, b in zip(before.inputs, after.inputs, strict=True):
        if str(a.type) != str(b.type):
            return f"the input {a.name!r} of type {a.type} became {b.type}"
    return None
