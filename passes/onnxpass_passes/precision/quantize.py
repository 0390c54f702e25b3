"""The pass `quantize`: the lossless passes, a search over the layers, and a last race."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from onnxpass import (
    Array,
    Context,
    Contract,
    Edit,
    ErrorBudget,
    FileError,
    Model,
    Pass,
    PassError,
    Repeat,
    Runner,
    Runtime,
    UsageError,
    did_you_mean,
    registry,
)
from onnxpass_passes.cleanup import InlineFunctions, Simplify
from onnxpass_passes.common.lookup import find_input, find_outputs, select
from onnxpass_passes.common.opsets import require_opset
from onnxpass_passes.common.tuning import Tuner
from onnxpass_passes.fuse import Fuse
from onnxpass_passes.precision import options
from onnxpass_passes.precision.calibration import Statistics, calibrate
from onnxpass_passes.precision.layers import Encoding, Layer, find_layers
from onnxpass_passes.precision.plan import Plan
from onnxpass_passes.precision.planner import Planner
from onnxpass_passes.precision.samples import BudgetContract, Samples
from onnxpass_passes.precision.summary import LayerOutcome, Summary
from onnxpass_passes.precision.tying import untie
from onnxpass_passes.speed import Tune

_FEWEST_SAMPLES = 8
_TIMED_SAMPLES = 2
_CLEAN_UP = InlineFunctions(), Simplify(), Repeat((Fuse(attention=False), Simplify()))
_FLOAT_KERNELS = "dense_as_convolution", "use_winograd"
"""These recast a layer for a faster float kernel, in a form that quantizes badly."""


@dataclass(frozen=True)
class Quantize(Edit):
    """Make the model as fast or as small as an error budget allows, with int8 and 4-bit weights.

    It needs at least 8 real samples as feeds. One half calibrates, and chooses a method for each
    layer by measured error and time. The other half is held out, and the result must keep the
    budget there with a margin. If nothing lossy fits or helps, the best lossless model is returned.
    """

    keeps_types = True

    max_error: float | None = None
    """The budget, such as 0.02. By default, the one given for the whole run."""
    goal: Literal["speed", "size"] = "speed"
    """With size, only weights are quantized, embedding tables included, to 4, 8 or 16 bits."""
    metric: str | Callable[[Array, Array], float] = "nrmse"
    """nrmse (the RMS difference over the original's standard deviation), top1, kl, or your own."""
    outputs: tuple[str, ...] = ()
    """The outputs that the budget is for. By default, all."""
    mask: str | None = None
    """An input that is 0 at the padded positions, which then do not count."""
    target: Literal["onnxruntime", "onnx"] = "onnxruntime"
    """With onnx, the result is standard QDQ that other runtimes read."""
    portable: bool = True
    """Keep the budget on x86 CPUs without VNNI too. Without this, weights are a little finer."""
    exclude: tuple[str, ...] = ()
    """Layers that stay in float, as the result names them. `*` stands for any text."""
    save_plan: str | None = None
    """A file to write the chosen plan to."""
    plan: str | None = None
    """A saved plan to apply without a search. It brings its goal and target."""

    def apply(self, model: Model, context: Context) -> Contract:
        budget, saved = self._budget(model, context), self.plan and Plan.load(self.plan)
        if self.save_plan and not (folder := Path(self.save_plan).parent).is_dir():
            raise FileError(f"cannot write {self.save_plan}: there is no folder {folder}")
        # Timing one thread by its CPU clock copes with a busy machine.
        runtime = replace(
            context.runtime.reference, level="all", threads=context.runtime.threads or 1
        )
        original = Runner(model, runtime)
        working, held_out = Samples.collect(context, original, _FEWEST_SAMPLES, "quantize").halves()
        job = _Job(model, context, runtime, budget, original, working, held_out)
        summary = Summary(
            saved.goal if saved else self.goal,
            getattr(self.metric, "__name__", str(self.metric)),
            budget.max_error,
            len(held_out),
        )
        plan = job.replay(saved, summary) if saved else job.search(self, summary)
        summary.size = Runner(model).nbytes / original.nbytes
        if self.save_plan:
            plan.save(self.save_plan)
        for line in summary.notes():
            context.note(line)
        context.records["quantize"] = asdict(summary)
        context.verify_optimized()
        if not plan.methods:
            return Contract()
        return BudgetContract(
            held_out, budget, f"the float model on {len(held_out)} held-out samples"
        )

    def _budget(self, model: Model, context: Context) -> ErrorBudget:
        max_error = context.max_error if self.max_error is None else self.max_error
        if max_error is None:
            raise UsageError("quantize needs an error budget, such as --max-error 0.02")
        outputs = tuple(output.name for output in find_outputs(model, self.outputs))
        mask = self.mask and find_input(model, self.mask).name
        return ErrorBudget(max_error, self.metric, outputs, mask)


@dataclass
class _Job:
    """One run of the pass."""

    model: Model
    context: Context
    runtime: Runtime
    budget: ErrorBudget
    original: Runner
    working: Samples
    held_out: Samples
    tie_again: Callable[[], None] | None = None

    def search(self, settings: Quantize, summary: Summary) -> Plan:
        """Leave the best model that was found, and return its plan."""
        model, context = self.model, self.context
        cases = self.working.some(_TIMED_SAMPLES)
        timed = list({tuple(map(np.shape, c.feeds.values())): c.feeds for c in cases}.values())
        tuner = Tuner(model, context, self.runtime, timed)
        prepared = lossless = [registry().create("optimize")]
        if (settings.goal, settings.target) == ("speed", "onnxruntime"):
            choice = Tune().choose(model, context, timed)
            # What saved too little of the float model's time saves more of what int8 leaves.
            lossless, prepared = choice.passes, _for_int8(choice.promising)
        plan = Plan(tuple(prepared), {}, settings.goal, settings.target, settings.portable)
        with context.tentatively():
            context.run(*lossless)
            rival = Runner(model, self.runtime)
        start = model.checkpoint()
        layers = self._prepare(plan)
        excluded = set(select(settings.exclude, [layer.name for layer in layers], "layer"))
        free = [layer for layer in layers if layer.name not in excluded]
        planner = Planner(
            model, context, self.runtime, self.budget, plan.goal, self.working, self.held_out
        )
        chosen = planner.choose(free, self._calibrate(free), _methods(plan))
        plan = replace(
            plan, methods={layer.name: option.method for layer, option in chosen.items()}
        )
        summary.layers = [planner.outcome(layer, plan.methods.get(layer.name)) for layer in layers]
        summary.attempts = planner.attempts
        if not chosen:
            summary.why_lossless = planner.why_nothing_fits()
        else:
            result = self._finish(
                {layer: option.encoding for layer, option in chosen.items()}, summary
            )
            gain = tuner.race(rival, result, decisive=plan.goal == "speed")
            result.close()
            if plan.goal == "speed" and not gain.is_win:
                summary.why_lossless = f"the plan that fits the budget is no faster ({gain})"
        # The tuner's own figure is a product of wins, and those are lucky more often than not.
        lossless_gain = tuner.race(self.original, rival).mean if lossless else 1.0
        summary.speed_up = summary.lossless_speed_up = lossless_gain
        if not summary.why_lossless:
            summary.speed_up *= gain.mean
            return plan
        start.rollback()
        context.run(*lossless)
        summary.metrics = {}
        summary.layers = [
            replace(layer, method=None, reason=layer.reason or "no faster in the whole model")
            for layer in summary.layers
        ]
        return replace(plan, passes=tuple(lossless), methods={})

    def replay(self, plan: Plan, summary: Summary) -> Plan:
        """Apply a saved plan. Raises `PassError` if it does not suit the model or the budget."""
        if not plan.methods:
            self.context.run(*plan.passes)
            summary.why_lossless = "the plan quantizes no layer"
            return plan
        layers, methods = {layer.name: layer for layer in self._prepare(plan)}, _methods(plan)
        for name in sorted(plan.methods.keys() - layers.keys()):
            hint = did_you_mean(name, layers)
            raise PassError(f"the plan is for another model: this has no layer {name!r}.{hint}")
        seen = self._calibrate([layers[name] for name in plan.methods])
        encodings = {}
        for name, method in plan.methods.items():
            layer = layers[name]
            encoding = methods[method](layer, seen.get(layer)) if method in methods else None
            if encoding is None:
                raise PassError(f"the plan's method {method!r} does not suit the layer {name!r}")
            encodings[layer] = encoding
        for name, layer in layers.items():
            method_or_reason = (
                (plan.methods[name], None) if layer in encodings else (None, "as planned")
            )
            summary.layers.append(
                LayerOutcome(name, layer.op, layer.tensor.shape, *method_or_reason)
            )
        self._finish(encodings, summary)
        if (error := summary.metrics.get("error", math.inf)) > self.budget.max_error:
            raise PassError(
                f"the plan's error is {error:.3g}, over the budget of {self.budget.max_error:g}. "
                "Raise the budget, or search again."
            )
        return plan

    def _prepare(self, plan: Plan) -> list[Layer]:
        if plan.target == "onnx":
            require_opset(self.model, self.context, 13, "a scale for each channel needs it")
        self.context.run(*plan.passes)
        if plan.goal == "speed":
            require_opset(self.model, self.context, 11, "DynamicQuantizeLinear needs it")
            self.tie_again = untie(self.model)
        return find_layers(self.model)

    def _calibrate(self, layers: Sequence[Layer]) -> dict[Layer, Statistics]:
        return calibrate(self.model, layers, self.working, self.runtime, self.context.progress)

    def _finish(self, encodings: Mapping[Layer, Encoding], summary: Summary) -> Runner:
        options.apply(self.model, encodings)
        if self.tie_again:
            self.tie_again()
        self.context.run(Simplify())
        result = Runner(self.model, self.runtime)
        summary.metrics = dict(self.held_out.judge(result, self.budget).metrics)
        return result


def _methods(plan: Plan) -> dict[str, options.Method]:
    return options.methods(plan.goal, standard=plan.target == "onnx", portable=plan.portable)


def _for_int8(lossless: Sequence[Pass]) -> list[Pass]:
    """What to run before quantizing. Merged projections also quantize their input only once."""
    merge = registry().create("merge_projections")
    dropped = {*_FLOAT_KERNELS, merge.pass_name, *(item.pass_name for item in _CLEAN_UP)}
    kept = (item for item in lossless if item.pass_name not in dropped)
    return [
        *_CLEAN_UP,
        *(step for item in (*kept, merge) for step in (item, Simplify())),
    ]
