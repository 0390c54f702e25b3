"""Optimizing for a target: rewrite, legalize, repair by trial, tune, and compare with the original.

The usual optimizations can upset or slow down a runtime. So they come as plans, the fullest first,
and the first plan is kept whose result runs right there and no slower than the original did.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxpass import (
    Context,
    DType,
    Feeds,
    MissingRuntimeError,
    Model,
    Node,
    Pass,
    PassError,
    RunError,
    Runner,
    Target,
    UsageError,
    backend_version,
    output_file,
    save,
)
from onnxpass_passes.cleanup import Simplify
from onnxpass_passes.common.portability import harms_some_runtime, is_too_new
from onnxpass_passes.common.tuning import Tuner, plugin_candidates
from onnxpass_passes.edit import SetShape
from onnxpass_passes.legalize.target import describe_left, legalize, reach_opset
from onnxpass_passes.targets.bisection import Culprit
from onnxpass_passes.targets.repair import Repair, repair
from onnxpass_passes.targets.trial import RuntimeTrial, has_dynamic_shapes

_ONLY_ONNXRUNTIME = "checked in onnxruntime only"
_STATIC_ADVICE = "Add --static, which fixes them to those of the first --feeds."
_TUNING_SECONDS = 120
_SUSPICIOUS_GAIN = 0.97
"""A result that measures this slow is not kept, even if noise might explain it."""
_OPSET_OF_ATTENTION = 23
_HALF_PRECISION_RTOL = 2e-2
_QUANTIZED_RTOL = 5e-2
"""Where activations are quantized, the least change of rounding moves a value by a whole step."""


def fix_shapes(model: Model, context: Context, feeds: Feeds | None = None) -> None:
    """Fix the shapes of the inputs to those of `feeds`, or of the user's first feeds."""
    if not has_dynamic_shapes(model):
        return
    inputs = [value for value in model.graph.inputs if value.initializer is None]
    fitting = (given for given in context.feeds if all(value.name in given for value in inputs))
    if (feeds := feeds or next(fitting, None)) is None:
        raise UsageError("--static takes the shapes of the first feeds, so pass some with --feeds")
    tensors = [value for value in inputs if value.dtype and not isinstance(feeds[value.name], list)]
    if shapes := {value.name: np.shape(feeds[value.name]) for value in tensors}:
        context.run(SetShape(shapes))


@dataclass
class Adaptation:
    """One run of `optimize` for a target."""

    model: Model
    context: Context
    target: Target
    plans: Sequence[Sequence[Pass]]
    """The optimizations to try, the fullest first."""
    reproducer: str | None = None
    """Where to save the smallest model that fails, if one does."""

    def run(self) -> None:
        """Change the model. Raises `PassError` if it cannot be made to suit the target."""
        target, context = self.target, self.context
        if target.fixed_shapes and has_dynamic_shapes(self.model):
            raise PassError(f"{target.name} needs fixed shapes. {_STATIC_ADVICE}")
        if not target.external_data and self.model.data_files:
            context.warn(f"{target.name} reads no external data, so save the result with --inline")
        context.run(*target.preparations)
        if target.backend is None:
            if left := self._rewrite_untried(f"{_ONLY_ONNXRUNTIME}, as {target.name} is not run"):
                raise PassError(left)
            return
        try:
            backend_version(target.backend)
            feeds = self._trial.choose_feeds(self.model, context.feeds)
        except MissingRuntimeError as error:
            context.warn(str(error))
            if left := self._rewrite_untried(f"{_ONLY_ONNXRUNTIME}, not in {target.name}"):
                context.warn(left)
        except RunError as error:
            context.warn(f"onnxruntime gives nothing to compare {target.name} with: {error}")
            self._require_loading(self._rewrite_untried(f"it was only loaded in {target.name}"))
        else:
            self._rewrite_by_trial(feeds)
            context.verify_in(self._trial.runtime, self._trial.tolerance.rtol)

    @functools.cached_property
    def _trial(self) -> RuntimeTrial:
        given, tolerance = self.context.runtime, self.context.tolerance
        backend = self.target.backend or given.backend
        runtime = replace(given.reference, backend=backend, level="all", threads=given.threads or 1)
        if tolerance.rtol is None:
            tolerance = replace(tolerance, rtol=max(self.target.rtol, _rtol_for(self.model)))
        return RuntimeTrial(runtime, tolerance)

    def _rewrite_untried(self, note: str) -> str:
        """Go by the objections alone, and say what is left of them."""
        self._apply(self.plans[0])
        left = legalize(self.model, self.context, self.target)
        self.context.verify_in(self.context.runtime, note=note)
        return describe_left(self.model, self.target, left) if left else ""

    def _require_loading(self, left: str) -> None:
        try:
            Runner(self.model, self._trial.runtime).load()
        except RunError as error:
            raise PassError(f"{error}\n{left}".strip()) from error

    def _rewrite_by_trial(self, feeds: Sequence[Feeds]) -> None:
        model, trial = self.model, self._trial
        original = None if trial.failure(model, feeds) else Runner(model, trial.runtime)
        start, first_new, failed = model.checkpoint(), next(model.ids), []
        for plan in self.plans:
            self._apply(plan)
            outcome = repair(model, self.context, self.target, trial, feeds)
            # The last plan only legalizes, which is needed whatever it costs.
            may_lose = plan is self.plans[-1]
            rival = original if start.changed and not may_lose else None
            if outcome.failure is None and self._finish(outcome, rival, feeds):
                return
            failed.append(outcome)
            start.rollback()
            if original is None and outcome.culprit and outcome.culprit.node.id < first_new:
                break  # The node was in the original, so a smaller plan would meet it too.
        if original is None:
            raise PassError(self._refusal(failed[-1], feeds))
        name = self.target.name
        self.context.note(f"only the original runs right in {name}, so no rewrite was kept")

    def _finish(self, outcome: Repair, original: Runner | None, feeds: Sequence[Feeds]) -> bool:
        """Tune a model that runs right, and say whether it is as fast as `original`, if any."""
        name, trial = self.target.name, self._trial
        tuner = Tuner(self.model, self.context, trial.runtime, criterion=trial.tolerance)
        notes = [f"{name} failed at {culprit.where}, now rewritten" for culprit in outcome.repaired]
        notes += self._tune(tuner, outcome.target, feeds)
        if original:
            gain = tuner.race(original, Runner(self.model, trial.runtime))
            if gain.is_loss or gain.mean < _SUSPICIOUS_GAIN:
                return False
            notes.append(f"speed-up in {name}: {gain}")
        for note in notes:
            self.context.note(note)
        return True

    def _apply(self, plan: Sequence[Pass]) -> None:
        # Before, for the fusions to go by that opset; after, once folding has made it possible.
        with contextlib.suppress(PassError):
            reach_opset(self.model, self.context, self.target)
        with self.context.refusing(self._objection):
            self.context.run(*plan)
        reach_opset(self.model, self.context, self.target)
        self.model.refresh_annotations(only_stale=True)

    def _objection(self, node: Node) -> str | None:
        """What may harm a runtime is left to tuning, unless the target needs so new an opset."""
        wants_new_ops = self.target.opsets.start >= _OPSET_OF_ATTENTION
        doubt = harms_some_runtime(node) or (None if wants_new_ops else is_too_new(node))
        return doubt or self.target.objections(node)

    def _tune(self, tuner: Tuner, target: Target, feeds: Sequence[Feeds]) -> list[str]:
        """Keep the candidates that win, and return a line on each that applied."""
        candidates = [*target.candidates, *plugin_candidates(self._trial.runtime.backend)]
        start, warned = self.model.checkpoint(), len(self.context.warnings)
        with self.context.refusing(target.objections):
            cleanup = Simplify(), _legalizing(target)
            choice = tuner.search(candidates, cleanup=cleanup, seconds=_TUNING_SECONDS)
            del self.context.warnings[warned:]  # The winners give theirs again.
            self.context.run(*choice.passes)
        # The tuner has checked the values only on the feeds that it timed.
        if start.changed and (failure := self._trial.failure(self.model, feeds)):
            start.rollback()
            return [f"the tuned model was dropped: {failure.cause}"]
        return choice.log

    def _refusal(self, outcome: Repair, feeds: Sequence[Feeds]) -> str:
        name, culprit = self.target.name, outcome.culprit
        failure = culprit.failure if culprit else outcome.failure
        assert failure is not None
        fault = f"{name} departs from onnxruntime" if failure.ran else f"{name} fails"
        where = (
            f"at {culprit.where}"
            if culprit
            else "at no one node, so maybe at an unused input or a constant output"
        )
        sentences = [f"{fault} {where}: {failure.cause.rstrip('. >')}."]
        if has_dynamic_shapes(self.model) and self._works_with_fixed_shapes(feeds[0]):
            sentences.append(f"It runs right with fixed shapes. {_STATIC_ADVICE}")
        elif failure.ran:
            sentences.append(f"The tolerance is {self._trial.tolerance.rtol:g}; --rtol sets it.")
        if culprit and self.reproducer:
            sentences.append(_saved(culprit, Path(self.reproducer)))
        elif culprit:
            sentences.append("--reproducer FILE.onnx saves the smallest model that shows it.")
        return " ".join(sentences)

    def _works_with_fixed_shapes(self, feeds: Feeds) -> bool:
        with self.context.tentatively(), contextlib.suppress(PassError, RunError):
            fix_shapes(self.model, self.context, feeds)
            self._apply(self.plans[0])
            outcome = repair(self.model, self.context, self.target, self._trial, [feeds])
            return outcome.failure is None
        return False


def _legalizing(target: Target) -> Pass:
    """Legalizing as a pass, for a target that has no name to be found by."""

    @dataclass(frozen=True)
    class Legalize(Pass):
        def run(self, model: Model, context: Context) -> None:
            reach_opset(model, context, target)
            legalize(model, context, target)

    return Legalize()


def _rtol_for(model: Model) -> float:
    """What the model's own precision lets two runtimes differ by."""
    nodes = list(model.walk())
    quantizers = (node for node in nodes if node.is_op("QuantizeLinear", "DynamicQuantizeLinear"))
    if any(node.operands[0].constant is None for node in quantizers):
        return _QUANTIZED_RTOL
    dtypes = {value.dtype for node in nodes for value in node.results}
    return 0.0 if dtypes.isdisjoint({DType.FLOAT16, DType.BFLOAT16}) else _HALF_PRECISION_RTOL


def _saved(culprit: Culprit, path: Path) -> str:
    save(culprit.reproducer, path)
    with output_file(feeds_path := path.with_suffix(".npz")) as file:
        np.savez(file, **culprit.failure.feeds)
    return f"The smallest model that shows it is {path}, and its inputs are in {feeds_path}."
