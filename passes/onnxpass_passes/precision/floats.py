"""The pass `convert_floats`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import numpy as np

from onnxpass import (
    Case,
    Context,
    Contract,
    DType,
    Edit,
    ErrorBudget,
    Model,
    Node,
    Outputs,
    PassError,
    Runner,
    Runtime,
    Trial,
    Value,
    Verdict,
)
from onnxpass_passes.cleanup import InlineFunctions
from onnxpass_passes.common.opsets import require_opset
from onnxpass_passes.precision import mixed
from onnxpass_passes.precision.ranges import unsafe_values
from onnxpass_passes.precision.samples import BudgetContract, Samples
from onnxpass_passes.precision.summary import describe_errors, some_names
from onnxpass_passes.precision.uniform import make_float32

T = TypeVar("T")

_DEFAULT_BUDGETS = {DType.FLOAT16: 0.01, DType.BFLOAT16: 0.05}
_STRETCHES = 24
_PROBES = 4
_FEWEST_FOR_BOUND = 8
_WIDEST_MARGIN = 3
_LEAST_SHARE, _LEAST_BYTES = 0.002, 2048
"""A smaller weight is not worth a Cast of its own."""


@dataclass(frozen=True)
class ConvertFloats(Edit):
    """Convert the model to float16 or bfloat16 for a GPU or a phone, or back to float32.

    A 16-bit type needs real samples as feeds. Nodes whose tensors would overflow or vanish on them
    stay in float32, and so do as many more as the error budget needs, with the fewest Casts.
    float32 widens a 16-bit model or narrows a float64 one, and needs no samples.
    """

    to: Literal["float16", "bfloat16", "float32"] = "float16"
    """The new type."""
    keep_io: bool = True
    """Leave the types of the inputs and outputs as they are."""
    max_error: float | None = None
    """The budget, as nrmse. By default that of the run, or else 0.01 (0.05 for bfloat16)."""

    def apply(self, model: Model, context: Context) -> Contract:
        dtype = DType.of(self.to)
        max_error = context.max_error if self.max_error is None else self.max_error
        if dtype is DType.FLOAT32:
            context.run(InlineFunctions())
            if not (found := make_float32(model, keep_io=self.keep_io)):
                context.note("all floats are float32 already")
            return _SameValues(found, None if max_error is None else ErrorBudget(max_error))
        budget = ErrorBudget(_DEFAULT_BUDGETS[dtype] if max_error is None else max_error)
        runtime = replace(context.runtime.reference, level="none")
        samples = Samples.collect(context, Runner(model, runtime), 1, f"converting to {dtype}")
        context.run(InlineFunctions())
        if dtype is DType.BFLOAT16:
            require_opset(
                model, context, 22, "Conv and many other ops take bfloat16 only from there on"
            )
        unsafe = unsafe_values(model, dtype, samples, runtime, context.progress)
        return _Narrowing(
            model, context, runtime, dtype, self.keep_io, unsafe, samples, budget
        ).run()


@dataclass
class _Narrowing:
    """One conversion to a 16-bit type."""

    model: Model
    context: Context
    runtime: Runtime
    dtype: DType
    keep_io: bool
    unsafe: Mapping[Value, str]
    samples: Samples
    budget: ErrorBudget

    def run(self) -> Contract:
        able = [node for node in self.model.graph.walk() if mixed.narrow_slots(node, self.dtype)]
        reasons = {node: reason for node in able if (reason := self._objection(node))}
        safe = [node for node in able if node not in reasons]
        nodes, verdict, sensitive = self._fit(safe)
        verdict = self._shrink_wide_weights(nodes, verdict)
        reasons |= dict.fromkeys(sensitive, "the budget needs it")
        self._describe(len(nodes), len(able), reasons, verdict)
        interface = self._interface()
        # The result itself runs here only in float16, which numpy and the CPU kernels know.
        stand_in = self._emulation(nodes) if self.dtype is DType.BFLOAT16 else None
        mixed.narrow_nodes(self.model, nodes, self.dtype, interface)
        return _WithinBudget(self.samples, self.budget, stand_in)

    def _objection(self, node: Node) -> str | None:
        operands, results = mixed.narrow_slots(node, self.dtype) or ([], [])
        values = (
            *(node.inputs[slot] for slot in operands),
            *(node.outputs[slot] for slot in results),
        )
        return next(
            (self.unsafe[value] for value in values if value and value in self.unsafe), None
        )

    def _fit(self, safe: list[Node]) -> tuple[list[Node], Verdict, list[Node]]:
        """The nodes to narrow, the verdict on that, and those that the budget keeps wide."""
        sensitive: list[Node] = []
        stretches: list[tuple[float, list[Node]]] | None = None
        while True:
            allowed = dict.fromkeys(safe).keys() - sensitive
            nodes = mixed.with_fewest_casts(
                [n for n in safe if n in allowed], self.dtype, keep_io=self.keep_io
            )
            verdict = self.samples.judge(self._emulation(nodes), self.budget)
            if (error := self._with_margin(verdict)) <= self.budget.max_error:
                return nodes, verdict, sensitive
            if stretches is None:
                stretches = self._ranked_stretches(nodes)
            if not nodes:
                raise PassError(
                    f"{self.dtype} cannot keep the budget of {self.budget.max_error:g}, even with "
                    "every node in float32. Raise max_error, or keep the inputs and outputs."
                )
            if not stretches:
                sensitive += nodes
            # Squared errors add, so this much of them has to go.
            share, total = 1 - (self.budget.max_error / error) ** 2, sum(s for s, _ in stretches)
            removed = 0.0
            while stretches and (not removed or removed < share * total < math.inf):
                squared_error, stretch = stretches.pop()
                removed += squared_error or math.inf
                sensitive += stretch

    def _with_margin(self, verdict: Verdict) -> float:
        if len(self.samples) < _FEWEST_FOR_BOUND:
            return verdict.error
        return min(verdict.metrics.get("upper_bound", math.inf), _WIDEST_MARGIN * verdict.error)

    def _shrink_wide_weights(self, nodes: list[Node], verdict: Verdict) -> Verdict:
        """Store the largest weights of float32 nodes narrow too, as far as the budget allows."""
        narrow, everyone = set(nodes), list(self.model.graph.walk())
        sizes = {
            value: tensor.nbytes
            for value in (value for node in everyone for value in node.operands)
            if (tensor := value.constant) and tensor.dtype is DType.FLOAT32
            if value not in self.unsafe and narrow.isdisjoint(value.users)
        }
        total = _weight_bytes(everyone)
        large = (v for v in sizes if sizes[v] > max(_LEAST_SHARE * total, _LEAST_BYTES))
        weights = [
            weight
            for group in _stretches(sorted(large, key=sizes.__getitem__, reverse=True))
            # The weight may be just what made its node sensitive, and then saves too little.
            if self._share_of_budget(group) <= sum(map(sizes.__getitem__, group)) / total
            for weight in group
        ]
        while weights:
            checkpoint = self.model.checkpoint()
            mixed.store_narrow(weights, self.dtype)
            found = self.samples.judge(self._emulation(nodes), self.budget)
            if self._with_margin(found) <= self.budget.max_error:
                return found
            checkpoint.rollback()
            weights = weights[: len(weights) // 2]
        return verdict

    def _share_of_budget(self, weights: list[Value]) -> float:
        """What storing only these weights narrow takes. Squared errors add."""
        with self.context.tentatively():
            mixed.store_narrow(weights, self.dtype)
            runner = Runner(self.model, self.runtime)
        return (self.samples.judge(runner, self.budget).error / self.budget.max_error) ** 2

    def _ranked_stretches(self, nodes: list[Node]) -> list[tuple[float, list[Node]]]:
        """Runs of neighbouring nodes with their squared errors. The last is best kept wide."""
        stretches, probes, found = _stretches(nodes), self.samples.some(_PROBES), []
        for done, stretch in enumerate(stretches):
            self.context.progress("measuring nodes", done, len(stretches))
            error = probes.judge(self._emulation(stretch, whole=False), self.budget).error
            found.append((error**2, stretch))
        floor = _weight_bytes(nodes) / _STRETCHES / 4 + 1
        return sorted(found, key=lambda item: item[0] / (_weight_bytes(item[1]) + floor))

    def _emulation(self, nodes: Sequence[Node], *, whole: bool = True) -> Runner:
        """A model with float32 inputs and outputs, which rounds wherever the result would."""
        model, checkpoint = self.model, self.model.checkpoint()
        try:
            mixed.emulate(model, nodes, self.dtype, self._interface() if whole else ())
            return Runner(model, self.runtime)
        finally:
            checkpoint.rollback()

    def _interface(self) -> list[str]:
        """The inputs and outputs that become narrow."""
        graph = self.model.graph
        ends = [(value.name, value) for value in graph.inputs if value.initializer is None]
        ends += [(output.name, output.value) for output in graph.outputs]
        if self.keep_io:
            return []
        return [name for name, v in ends if v.dtype is DType.FLOAT32 and v not in self.unsafe]

    def _describe(
        self, count: int, total: int, reasons: Mapping[Node, str], verdict: Verdict
    ) -> None:
        note, graph = self.context.note, self.model.graph
        note(f"converted {count} of {total} float32 nodes to {self.dtype}")
        names = defaultdict(list)
        for node, reason in reasons.items():
            names[reason].append(node.name or node.output.name)
        for reason, group in names.items():
            note(f"left in float32, because {reason}: {some_names(group)}")
        ends = {value.name: value for value in graph.inputs} | {
            o.name: o.value for o in graph.outputs
        }
        if not self.keep_io and (wide := [name for name in ends if ends[name] in self.unsafe]):
            self.context.warn(f"{some_names(wide)} cannot be {self.dtype}, and stay float32")
        if verdict.metrics:
            errors = describe_errors(verdict.metrics, "nrmse")
            note(f"with every result rounded to {self.dtype}: {errors}")


class _WithinBudget(BudgetContract):
    """The samples, with the types that the result takes and returns."""

    def __init__(self, samples: Samples, budget: ErrorBudget, stand_in: Runner | None) -> None:
        super().__init__(samples, budget, "the float32 model")
        self._stand_in = stand_in
        if stand_in:
            self.compared_with += ", by emulating bfloat16"

    def cases(self, trial: Trial) -> Iterable[Case]:
        for case in super().cases(trial):
            if self._stand_in:
                yield replace(case, runner=self._stand_in)
            else:
                yield _retyped(case, trial.after)


class _SameValues(Contract):
    """The same values, but for the rounding of the coarser of the two types."""

    def __init__(self, old_types: Collection[DType], budget: ErrorBudget | None) -> None:
        self.criterion = budget
        is_half = any(dtype.bits == 16 for dtype in old_types)
        self._coarse = np.float16 if is_half else np.float32

    def cases(self, trial: Trial) -> Iterable[Case]:
        for feeds in trial.feeds:
            case = _retyped(Case(feeds, trial.before.run(feeds)), trial.after)
            yield replace(case, expected=self._rounded(case.expected), select=self._rounded)

    def _rounded(self, outputs: Outputs) -> Outputs:
        with np.errstate(over="ignore"):
            return {name: _cast(output, self._coarse) for name, output in outputs.items()}


def _retyped(case: Case, result: Runner) -> Case:
    """The case with feeds of the result's types. Its outputs are compared in the original's."""
    feeds: dict[str, Any] = dict(case.feeds)
    for info in result.inputs:
        inner = getattr(info.type, "dtype", DType.FLOAT32)
        if info.name in feeds and inner.is_float:
            feeds[info.name] = _cast(feeds[info.name], inner.numpy)

    def as_original(outputs: Outputs) -> Outputs:
        types = {name: a.dtype for name, a in case.expected.items() if isinstance(a, np.ndarray)}
        return {name: _cast(a, types[name]) if name in types else a for name, a in outputs.items()}

    return Case(feeds, case.expected, as_original)


def _cast(data: Any, dtype: Any) -> Any:
    """A float tensor, or a sequence of them, in this type. Anything else as it is."""
    if isinstance(data, list):
        return [_cast(item, dtype) for item in data]
    is_float = isinstance(data, np.ndarray | np.generic) and "float" in data.dtype.name
    return data.astype(dtype) if is_float else data


def _stretches(items: list[T]) -> list[list[T]]:
    """Runs of neighbours, few enough to measure each."""
    length = -(-len(items) // _STRETCHES) or 1
    return [items[start : start + length] for start in range(0, len(items), length)]


def _weight_bytes(nodes: Iterable[Node]) -> int:
    return sum(value.constant.nbytes for node in nodes for value in node.operands if value.constant)
