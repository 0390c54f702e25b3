"""The search of `quantize`: calibrate, measure each layer, and try plans until one fits."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from onnxpass import Context, ErrorBudget, Model, RunError, Runner, Runtime, Verdict
from onnxpass_passes.precision.calibration import Statistics
from onnxpass_passes.precision.layers import Layer
from onnxpass_passes.precision.options import (
    LayerTimer,
    Method,
    Option,
    apply,
    clock_of,
    size_options,
)
from onnxpass_passes.precision.samples import Samples
from onnxpass_passes.precision.search import Ladder, Margin
from onnxpass_passes.precision.sensitivity import errors_alone
from onnxpass_passes.precision.summary import Attempt, LayerOutcome

T = TypeVar("T")

# What measuring all the options, and trying one plan, should take, and on how many samples.
_SENSITIVITY_SECONDS, _SENSITIVITY_SAMPLES = 20, (1, 16)
_PLAN_SECONDS, _PLAN_SAMPLES = 1.5, (3, 64)
_SLIGHT = 0.5
"""Of the budget: what the errors of all the layers would come to, if each were slight."""

_LEAST_PROMISE = 0.03
"""Of the time. Layers that together save less than this by themselves win no race in the model."""
_CLOSE_ENOUGH = 0.01
"""Of the time or size that remains."""


@dataclass
class Planner:
    """Chooses an option for each layer. The model is as it was after every step."""

    model: Model
    context: Context
    runtime: Runtime
    budget: ErrorBudget
    goal: str
    working: Samples
    held_out: Samples
    seen: Mapping[Layer, Statistics] = field(default_factory=dict)
    options: dict[Layer, list[Option]] = field(default_factory=dict)
    errors: dict[Layer, dict[Option, float]] = field(default_factory=dict)
    """The error at the outputs if one layer alone takes an option."""
    attempts: list[Attempt] = field(default_factory=list)

    def choose(
        self,
        layers: Sequence[Layer],
        seen: Mapping[Layer, Statistics],
        methods: Mapping[str, Method],
    ) -> dict[Layer, Option]:
        """The boldest plan that was found to keep the budget. It may be empty."""
        whole = Runner(self.model, self.runtime)
        typical = next(iter(self.working)).feeds
        clock = clock_of(self.runtime)
        seconds = statistics.median(whole.time(typical, clock, warm=bool(n)) for n in range(3))
        whole.close()
        self.seen = seen
        timer = LayerTimer(methods, self.runtime, whole.nbytes)
        self._find_options(layers, timer)
        # Layers that were timed by themselves may add up to more than the whole model takes.
        total = whole.nbytes if self.goal == "size" else max(seconds, timer.float_seconds)
        most = sum(max((o.saving for o in own), default=0) for own in self.options.values())
        if self.goal == "speed" and most < _LEAST_PROMISE * seconds:
            self.options = {layer: [] for layer in self.options}
        some = self.working.some(_affordable(_PLAN_SECONDS, seconds, _PLAN_SAMPLES))
        self._measure_errors(methods, seconds, some)
        ladder = Ladder(self.errors)

        margin = Margin(self.held_out.group_count)

        def excess(samples: Samples, rung: int) -> float:
            plan = ladder.plan(rung)
            verdict = self._judge(plan, samples)
            bound = verdict.metrics.get("upper_bound", math.inf)
            if math.isfinite(bound):
                gain, is_held_out = total / (total - ladder.savings[rung]), samples is self.held_out
                self.attempts.append(Attempt(len(plan), gain, verdict.error, bound, is_held_out))
                if verdict.error:
                    margin.add(bound / verdict.error, samples.group_count)
                    usual = margin.factor * verdict.error
                    bound = max(bound, usual) if is_held_out else usual
            self.context.progress("trying plans", len(self.attempts), len(self.attempts) + 1)
            return bound / self.budget.max_error

        enough = _CLOSE_ENOUGH * (total - ladder.savings[-1])
        rung = ladder.climb(lambda rung: excess(some, rung), enough)
        # The held-out samples can only veto a plan, in favour of a more careful one.
        return ladder.plan(ladder.descend(rung, lambda rung: excess(self.held_out, rung)))

    def why_nothing_fits(self) -> str:
        """Why `choose` returned an empty plan."""
        if not self.options:
            return "there is no float32 weight to quantize"
        if not any(self.options.values()):
            return "no layer would be " + ("smaller" if self.goal == "size" else "faster in int8")
        if self.attempts and self.attempts[-1].error < self.budget.max_error:
            return "the samples are too few, or too unlike, to show that a plan keeps the budget"
        return "every plan that was tried exceeds the budget"

    def outcome(self, layer: Layer, method: str | None) -> LayerOutcome:
        """What is known of a layer, for the user."""
        reason = None if method else self._reason_for_float(layer)
        sensitivity = min(self.errors.get(layer, {}).values(), default=None)
        return LayerOutcome(layer.name, layer.op, layer.tensor.shape, method, reason, sensitivity)

    def _reason_for_float(self, layer: Layer) -> str:
        if layer not in self.options:
            return "excluded"
        if self.options[layer]:
            return "too sensitive for the budget"
        if self.goal == "size":
            return "too small"
        if layer.window is None:
            return "no fast int8 kernel"
        return "no faster in int8" if layer in self.seen else "no usable input in the samples"

    def _find_options(self, layers: Sequence[Layer], timer: LayerTimer) -> None:
        for layer in self._with_progress("quantizing layers", layers):
            if self.goal == "size":
                self.options[layer] = size_options(layer, self.seen.get(layer), timer.offered)
            else:
                self.options[layer] = (
                    timer.options(layer, self.seen[layer]) if layer in self.seen else []
                )

    def _measure_errors(self, methods: Iterable[str], seconds: float, for_plans: Samples) -> None:
        """The error at a layer says little of that at the outputs, so each option is run."""
        total = sum(map(len, self.options.values()))
        count = _affordable(_SENSITIVITY_SECONDS, seconds * total, _SENSITIVITY_SAMPLES)
        samples, done, slight = self.working.some(count), 0, 0.0
        for method in methods:
            offered = {
                layer: option
                for layer, options in self.options.items()
                for option in options
                if option.method == method
            }
            if offered and self.errors and not slight:
                slight = self._slight_error(for_plans)
            probes = {
                layer: option
                for layer, option in offered.items()
                if not self._is_outdone(layer, option, slight)
            }
            done += len(offered) - len(probes)
            encodings = {layer: option.encoding for layer, option in probes.items()}
            errors = errors_alone(
                self.model, encodings, samples, self._smooth_budget(), self.runtime
            )
            for (layer, option), error in zip(probes.items(), errors, strict=False):
                done += 1
                self.context.progress("measuring layers", done, total)
                if math.isfinite(error):
                    self.errors.setdefault(layer, {})[option] = error

    def _is_outdone(self, layer: Layer, option: Option, slight: float) -> bool:
        """Whether another option saves as much, at an error that hardly counts."""
        measured = self.errors.get(layer, {}).items()
        return any(other.saving >= option.saving and error < slight for other, error in measured)

    def _slight_error(self, samples: Samples) -> float:
        """An error of one layer so small that its slower options need no measuring.

        Errors may add up faster than in squares, so a run of the boldest plan sets the scale.
        """
        ladder = Ladder(self.errors)
        bound = self._judge(ladder.plan(ladder.top), samples).metrics.get("upper_bound", math.inf)
        typical = ladder.errors[-1] / math.sqrt(len(self.errors))
        return _SLIGHT * typical * self.budget.max_error / bound if bound else math.inf

    def _smooth_budget(self) -> ErrorBudget:
        """One layer seldom changes a class, so layers are ranked by the floats that they change."""
        outputs = self.model.graph.outputs
        wanted = self.budget.outputs or [output.name for output in outputs]
        floats = tuple(o.name for o in outputs if o.name in wanted and o.value.dtype.is_float)
        return replace(self.budget, metric="nrmse", outputs=floats or self.budget.outputs)

    def _judge(self, plan: Mapping[Layer, Option], samples: Samples) -> Verdict:
        checkpoint = self.model.checkpoint()
        try:
            apply(self.model, {layer: option.encoding for layer, option in plan.items()})
            return samples.judge(Runner(self.model, self.runtime), self.budget)
        except RunError as error:
            self.context.warn(f"a plan was dropped, because it does not run: {error}")
            return Verdict("failed", math.inf)
        finally:
            checkpoint.rollback()

    def _with_progress(self, label: str, items: Sequence[T]) -> Iterator[T]:
        for done, item in enumerate(items):
            self.context.progress(label, done, len(items))
            yield item


def _affordable(seconds: float, seconds_each: float, limits: tuple[int, int]) -> int:
    """How many samples fit in the time, within limits."""
    return min(max(int(seconds / max(seconds_each, 1e-6)), limits[0]), limits[1])
