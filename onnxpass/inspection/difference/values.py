"""Running two models on the same inputs, and finding where their values part."""

from __future__ import annotations

import bisect
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Literal

import numpy as np

from onnxpass.errors import RunError, UsageError
from onnxpass.inspection.difference.alignment import pair_names
from onnxpass.ir import order
from onnxpass.ir.graph import Value
from onnxpass.model import Model
from onnxpass.runtime.backend import Outputs, Runtime
from onnxpass.runtime.compare import Tolerance, magnitudes
from onnxpass.runtime.contracts import Contract, Trial, Verdict
from onnxpass.runtime.feeds import Feeds, misfit
from onnxpass.runtime.runner import Runner
from onnxpass.runtime.verify import Verification

_ROUNDING = 2e-5
_NEIGHBOURS = 4


@dataclass(frozen=True)
class ValueComparison:
    """How the outputs of two models relate."""

    status: Literal["same", "different", "not compared"]
    detail: str
    error: float = 0.0
    first_tensor: str | None = None
    """The first tensor of the old model that differs and leads to an output that does."""


def compare_values(
    old: Model,
    new: Model,
    pairs: Mapping[Value, Value],
    given: Sequence[Feeds],
    runtime: Runtime,
    tolerance: Tolerance,
) -> ValueComparison:
    """Run both, one at a time. Inner tensors are looked at only if an output differs."""
    a, b = Runner(old, runtime.reference), Runner(new, runtime)
    inputs, outputs = (
        pair_names([info.name for info in x], [info.name for info in y])
        for x, y in ((a.inputs, b.inputs), (a.outputs, b.outputs))
    )
    for problem in filter(None, (misfit(feeds, a.inputs) for feeds in given)):
        raise UsageError(f"the feeds do not fit the first model: {problem}")
    if not outputs:
        return ValueComparison("not compared", "the models have no output in common")
    contract = _UnderOtherNames(inputs, outputs)
    try:
        trial = Trial(a, b, given or _shared_feeds(a, b, inputs))
    except RunError as error:
        return ValueComparison("not compared", str(error))
    verification = Verification(contract, trial, tolerance)
    verdict = verification.judge(b)
    if verification.failure is not None:
        case, name = verification.failure
        old_name = _inverted(outputs)[name]
        before = _tensors(old, a, _renamed(case.feeds, _inverted(inputs)))
        after = _tensors(new, b, case.feeds)
        return _explained(old, old_name, verdict, before, after, pairs)
    if verdict.status == "failed" and runtime != runtime.reference:
        return ValueComparison("different", verdict.reason)
    if verdict.status != "verified":
        return ValueComparison("not compared", verdict.reason)
    if not any(observation.outputs for observation in verification.observations):
        cause = "random" if a.may_be_random else "empty or NaN"
        return ValueComparison("not compared", f"every output is {cause}")
    return ValueComparison("same", f"largest error {verdict.error:.1e}", verdict.error)


@dataclass(frozen=True)
class _UnderOtherNames(Contract):
    """The same values, at inputs and outputs that may have other names."""

    inputs: Mapping[str, str]
    outputs: Mapping[str, str]

    def new_feeds(self, trial: Trial, feeds: Feeds) -> Feeds:
        return _renamed(feeds, self.inputs)

    def expected(self, trial: Trial, feeds: Feeds) -> Outputs:
        return _renamed(trial.before.run(feeds), self.outputs)


def _renamed(arrays: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names[name]: array for name, array in arrays.items() if name in names}


def _inverted(names: Mapping[str, str]) -> dict[str, str]:
    return {new: old for old, new in names.items()}


def _shared_feeds(a: Runner, b: Runner, names: Mapping[str, str]) -> list[Feeds]:
    """Generated feeds for `a` that suit `b` too: one may be fixed where the other is dynamic."""
    found = a.usable_feeds()
    if not misfit(_renamed(found[0], names), b.inputs):
        return found
    a.close()
    found = [_renamed(feeds, _inverted(names)) for feeds in b.usable_feeds()]
    if problem := misfit(found[0], a.inputs):
        raise RunError(f"no feeds fit both models: {problem}")
    return found


def _tensors(model: Model, runner: Runner, feeds: Feeds) -> dict[Value, Any]:
    computed = (value for node in model.graph.nodes for value in node.results if not value.constant)
    values = [value for value in computed if value.dtype and value.dtype.numpy.isbuiltin == 1]
    try:
        return dict(zip(values, runner.fetch(feeds, values) if values else (), strict=True))
    finally:
        runner.close()


def _explained(
    old: Model,
    name: str,
    verdict: Verdict,
    before: Mapping[Value, Any],
    after: Mapping[Value, Any],
    pairs: Mapping[Value, Value],
) -> ValueComparison:
    # A difference may start smaller than it ends.
    strict = Tolerance(rtol=max(min(verdict.error / 100, 1e-3), _ROUNDING))
    differing: set[Value] = set()
    by_shape: dict[tuple[int, ...], list[tuple[float, Any]]] = defaultdict(list)
    for entry in sorted(((_weight(t), t) for t in after.values()), key=itemgetter(0)):
        by_shape[np.shape(entry[1])].append(entry)

    def suspects(value: Value) -> Iterable[Value]:
        """What `value` is made of, unless the other model has the same values somewhere."""
        own, twin = before.get(value), after.get(pairs[value]) if value in pairs else None
        if own is not None:
            candidates = [twin, *_most_alike(by_shape[np.shape(own)], own)]
            candidates = [t for t in candidates if t is not None]
            if any(not strict.compare(own, t).problem for t in candidates):
                return ()
            if twin is not None:
                differing.add(value)
        return order.dependencies(value.producer) if value.producer else ()

    ends = [output.value for output in old.graph.outputs if output.name == name]
    deque(order.postorder(ends, suspects), maxlen=0)
    first = next((value for value in before if value in differing), None)
    detail = verdict.reason
    if first is None:
        return ValueComparison("different", detail, verdict.error, name)
    detail += f"; they part for good at {first.name!r}, the result of {first.producer}"
    return ValueComparison("different", detail, verdict.error, first.name)


def _weight(tensor: Any) -> float:
    return float(magnitudes(tensor).sum()) if tensor.dtype.kind in "biuf" else 0.0


def _most_alike(by_weight: Sequence[tuple[float, Any]], tensor: Any) -> list[Any]:
    """The few tensors that may equal this one. Trying them all would take quadratic time."""
    at = bisect.bisect(by_weight, _weight(tensor), key=itemgetter(0))
    return [other for _, other in by_weight[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]]
