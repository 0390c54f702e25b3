"""Running two models on the same inputs, and finding where their values part."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from onnxpass.errors import RunError, UsageError
from onnxpass.inspection.difference.alignment import pair_ports
from onnxpass.ir import order
from onnxpass.ir.graph import Value
from onnxpass.model import Model
from onnxpass.runtime.compare import Comparison, Tolerance
from onnxpass.runtime.feeds import Feeds, misfit
from onnxpass.runtime.runner import Runner, Runtime

_ROUNDING = 2e-5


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
    a, b = Runner(old, runtime), Runner(new, runtime)
    inputs, outputs = (
        pair_ports([port.name for port in x], [port.name for port in y])
        for x, y in ((a.inputs, b.inputs), (a.outputs, b.outputs))
    )
    for problem in filter(None, (misfit(feeds, a.inputs) for feeds in given)):
        raise UsageError(f"the feeds do not fit the first model: {problem}")
    if not outputs:
        return ValueComparison("not compared", "the models have no output in common")
    error = 0.0
    try:
        for feeds, others in _shared_feeds(a, b, inputs, given):
            expected, again = a.run(feeds), a.run(feeds) if a.may_be_random else None
            a.close()
            actual = b.run(others)
            b.close()
            steady = [
                n
                for n in outputs
                if not (again and tolerance.compare(expected[n], again[n]).problem)
            ]
            found = {
                name: tolerance.compare(expected[name], actual[outputs[name]]) for name in steady
            }
            if not found:
                return ValueComparison("not compared", "every output is random")
            error = max([error, *(comparison.error for comparison in found.values())])
            if wrong := {name: item for name, item in found.items() if item.problem}:
                tensors = _tensors(old, a, feeds), _tensors(new, b, others)
                return _explained(old, wrong, *tensors, pairs)
    except RunError as problem:
        return ValueComparison("not compared", str(problem))
    return ValueComparison("same", f"largest error {error:.1e}", error)


def _shared_feeds(
    a: Runner, b: Runner, names: Mapping[str, str], given: Sequence[Feeds]
) -> list[tuple[Feeds, Feeds]]:
    """Feeds for both: one may be fixed where the other is dynamic."""
    problem = None
    for source, target, mapping in (a, b, names), (b, a, {new: old for old, new in names.items()}):
        found = source.usable_feeds(given)
        source.close()
        moved = [
            {mapping[name]: data for name, data in f.items() if name in mapping} for f in found
        ]
        if not (problem := misfit(moved[0], target.inputs)):
            return list(zip(*((found, moved) if source is a else (moved, found)), strict=True))
        if given:
            break
    raise RunError(f"no feeds fit both models: {problem}")


def _tensors(model: Model, runner: Runner, feeds: Feeds) -> dict[Value, Any]:
    computed = (value for node in model.graph.nodes for value in node.results if not value.constant)
    values = [value for value in computed if value.dtype and value.dtype.numpy.isbuiltin == 1]
    try:
        return dict(zip(values, runner.fetch(feeds, values) if values else (), strict=True))
    finally:
        runner.close()


def _explained(
    old: Model,
    wrong: Mapping[str, Comparison],
    before: Mapping[Value, Any],
    after: Mapping[Value, Any],
    pairs: Mapping[Value, Value],
) -> ValueComparison:
    name, worst = max(wrong.items(), key=lambda item: item[1].error)
    # A difference may start smaller than it ends.
    strict = Tolerance(rtol=max(min(worst.error / 100, 1e-3), _ROUNDING))
    differing: set[Value] = set()

    def suspects(value: Value) -> Iterable[Value]:
        """What `value` is made of, unless the other model has the same values somewhere."""
        own, twin = before.get(value), after.get(pairs[value]) if value in pairs else None
        if own is not None:
            candidates = (
                t for t in (twin, *after.values()) if getattr(t, "shape", None) == own.shape
            )
            if any(not strict.compare(own, t).problem for t in candidates):
                return ()
            differing.update([value] * (twin is not None))
        return order.dependencies(value.producer) if value.producer else ()

    ends = [output.value for output in old.graph.outputs if output.name in wrong]
    deque(order.postorder(ends, suspects), maxlen=0)
    first = next((value for value in before if value in differing), None)
    detail = f"in the output {name!r}, {worst.problem}"
    if first is None:
        return ValueComparison("different", detail, worst.error, name)
    detail += f"; they part for good at {first.name!r}, the result of {first.producer}"
    return ValueComparison("different", detail, worst.error, first.name)
