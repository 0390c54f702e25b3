"""Which float32 tensors a 16-bit type cannot hold, going by the samples and by the graph."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxpass import Builder, DType, Model, Node, Runtime, Value, ops
from onnxpass.ops import Trait
from onnxpass_passes.precision.samples import Samples
from onnxpass_passes.precision.tracing import Tracer

_HEADROOM = 4
"""Other inputs may give numbers this many times as large as the samples did."""
_LIMITS = {DType.FLOAT16: (2.0**-14, 65504.0), DType.BFLOAT16: (2.0**-126, 3.38e38)}
"""The smallest magnitude that has all its digits, and the largest."""
_LARGEST_SETTING = 256
"""A constant of more elements is a weight."""

OVERFLOWS, VANISHES, COUNTS, UNSEEN = (
    "a tensor would overflow",
    "a tensor would vanish",
    "sizes or positions would be rounded",
    "no sample reaches them",
)


def unsafe_values(
    model: Model,
    dtype: DType,
    samples: Samples,
    runtime: Runtime,
    progress: Callable[[str, int, int], None],
) -> dict[Value, str]:
    """The tensors that have to stay float32, each with the reason."""
    smallest, largest = _LIMITS[dtype]
    nodes = list(model.graph.walk())
    everything = (value for node in nodes for value in (*node.operands, *node.results))
    floats = [v for v in dict.fromkeys(everything) if v.dtype is DType.FLOAT32]
    singular = {value for node in nodes if (value := _singular_operand(node))}
    measured = _measure(model, [v for v in floats if not v.constant], samples, runtime, progress)
    unsafe = {}
    for value in floats:
        if (array := value.array) is not None:
            sizes = np.abs(array[np.isfinite(array)])
            low, high = sizes[sizes > 0].min(initial=np.inf), sizes.max(initial=0) / _HEADROOM
            peak = sizes.max(initial=0)
        elif value in measured:
            low, high = measured[value]
            peak = high
        else:
            unsafe[value] = UNSEEN
            continue
        if any(map(_sums_squares, value.users)):
            high = float(high) * float(high)
        if not high <= largest / _HEADROOM:
            unsafe[value] = OVERFLOWS
        elif 0 < peak < smallest or (value in singular and low < smallest):
            unsafe[value] = VANISHES
    return _guarded_by_epsilon(nodes, unsafe) | _counters(nodes) | unsafe


def _measure(
    model: Model,
    values: list[Value],
    samples: Samples,
    runtime: Runtime,
    progress: Callable[[str, int, int], None],
) -> dict[Value, tuple[float, float]]:
    """The least and the largest magnitude of each value that the samples reach."""
    checkpoint = model.checkpoint()
    try:
        extremes = {value: _extremes(Builder(value.graph), value) for value in values}
        tracer = Tracer(model, list(extremes.values()), runtime)
    finally:
        checkpoint.rollback()
    found: dict[Value, tuple[float, float]] = {}
    for done, case in enumerate(samples):
        progress("measuring ranges", done, len(samples))
        arrays = tracer.run(case.feeds)
        for value, traced in extremes.items():
            for low, high in arrays.get(traced, ()):
                old_low, old_high = found.get(value, (np.inf, 0))
                found[value] = np.minimum(low, old_low), np.maximum(high, old_high)
    return found


def _extremes(b: Builder, value: Value) -> Value:
    """Reduced in the graph, so that a run need not return all its tensors."""
    sizes = b.Abs(b.Reshape(value, [-1]))
    return b.Concat(b.ReduceMin(sizes), b.ReduceMax(sizes), axis=0)


def _singular_operand(node: Node) -> Value | None:
    """The operand in which a tiny number and 0 give very different results."""
    if node.is_op("Div"):
        return node.operands[1]
    return node.operands[0] if ops.has(node, Trait.SINGULAR) and not node.is_op("Pow") else None


def _sums_squares(node: Node) -> bool:
    """Whether a kernel may hold the squares of its input in that input's type."""
    return node.is_op("ReduceL2", "LpNormalization", "LRN", "MeanVarianceNormalization")


def _guarded_by_epsilon(nodes: list[Node], unsafe: dict[Value, str]) -> dict[Value, str]:
    """`sqrt(x + 1e-12)` must not reach 0 on the input for which that epsilon is there."""
    guarded: dict[Value, str] = {}
    for node in nodes:
        has_epsilon = any(v.constant and unsafe.get(v) == VANISHES for v in node.operands)
        passes_on = ops.has(node, Trait.UNARY | Trait.MOVING | Trait.RESHAPING)
        if (has_epsilon and node.is_op("Add", "Max", "Clip")) or (
            passes_on and node.input(0) in guarded
        ):
            guarded[node.output] = VANISHES
    return guarded


def _counters(nodes: list[Node]) -> dict[Value, str]:
    """Floats that are computed from whole numbers alone. float16 cannot count past 2048."""
    counters: dict[Value, str] = {}
    for node in nodes:
        floats = [value for value in node.operands if value.dtype.is_float]
        data = [v for v in floats if not (v.constant and v.constant.size <= _LARGEST_SETTING)]
        starts = node.is_op("Range") or (
            node.is_op("Cast")
            and node.operands[0].dtype.is_integer
            and node.operands[0].dtype.bits > 8
        )
        goes_on = data and all(value in counters for value in data) and not node.is_op("Sin", "Cos")
        if starts or goes_on:
            counters |= {value: COUNTS for value in node.results if value.dtype is DType.FLOAT32}
    return counters
