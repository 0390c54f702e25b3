"""Computing nodes whose inputs are all constant, as onnxruntime would at the model's opset."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from onnxpass import (
    Array,
    DType,
    Model,
    Node,
    RunError,
    Runner,
    Runtime,
    Tensor,
    TensorType,
    Value,
    excerpt,
    ops,
    types_conflict,
)
from onnxpass.ops import Trait
from onnxpass_passes.common.keys import operation_key

MAX_WORK_BYTES = 64 << 20
"""No intermediate result may be this much larger than the constants that it is made from."""
MAX_LOOP_SECONDS = 1.0

_MAX_TRIPS = 100_000  # About what fits into that time.
_MAX_SESSIONS = 256
_EXPANDING = ("ConstantOfShape", "Expand", "Range", "Tile")


def static_bytes(value: Value) -> int | None:
    """The size of a tensor's data, if its type tells it."""
    shape, dtype = value.shape, value.dtype
    if shape is None or not dtype:
        return None
    sizes = [size for size in shape if isinstance(size, int)]
    bits = 8 if dtype is DType.STRING else dtype.bits
    return (math.prod(sizes) * bits + 7) // 8 if len(sizes) == len(shape) else None


class Evaluator:
    """Evaluates groups of nodes. Nodes that differ only in their data share one session."""

    def __init__(self) -> None:
        self._runners: dict[Hashable, Runner] = {}

    def evaluate(self, nodes: Sequence[Node], wanted: Sequence[Value]) -> list[Tensor] | None:
        """The data of `wanted`, or None if it cannot be had safely. `nodes` are in order."""
        given = {value: data for n in nodes for value in n.dependencies if (data := value.constant)}
        if len(nodes) == 1 and (moved := _rearranged(nodes[0])):
            return [moved]
        limit = MAX_WORK_BYTES + sum(tensor.nbytes for tensor in given.values())
        if not all(_is_affordable(node, limit) for node in nodes):
            return None
        if any(map(_may_trap, _with_bodies(nodes))):
            return None
        arrays: list[Any] | None
        try:
            arrays = self._run(nodes, given, wanted)
        except RunError:
            arrays = _run_reference(nodes, given, wanted)
        if arrays is None or not all(isinstance(array, np.ndarray) for array in arrays):
            return None
        tensors = [Tensor(array) for array in arrays]
        for value, tensor in zip(wanted, tensors, strict=True):
            if types_conflict(value.type, tensor.type) or _depends_on_runtime(nodes, tensor):
                return None
        return tensors

    def _run(
        self, nodes: Sequence[Node], given: dict[Value, Tensor], wanted: Sequence[Value]
    ) -> list[Any]:
        node = nodes[0]
        if len(nodes) > 1 or node.bodies or not all(_is_native(t.dtype) for t in given.values()):
            return list(_runner(excerpt(nodes, wanted)).run({}).values())
        order = list(given)
        key = (
            operation_key(node),
            node.graph.opsets[node.domain],
            tuple(value and (order.index(value), given[value].type) for value in node.inputs),
            tuple(map(node.outputs.index, wanted)),
        )
        if key not in self._runners:
            if len(self._runners) == _MAX_SESSIONS:
                self._runners.clear()
            self._runners[key] = _runner(excerpt(nodes, wanted, order))
        feeds = {f"in{i}": tensor.array for i, tensor in enumerate(given.values())}
        results = list(self._runners[key].run(feeds).values())
        if sum(getattr(result, "nbytes", 0) for result in results) > 1 << 16:
            self._runners[key].close()  # A session keeps its largest buffers.
        return results


def _runner(scratch: Model) -> Runner:
    return Runner(scratch, Runtime(threads=1, loop_seconds=MAX_LOOP_SECONDS), in_process=True)


def _run_reference(
    nodes: Sequence[Node], given: dict[Value, Tensor], wanted: Sequence[Value]
) -> list[Any] | None:
    dtypes = {value.dtype for value in (*given, *wanted)}
    if len(nodes) > 1 or not _is_unambiguous(nodes[0]):
        return None
    if not all(dtype is DType.BFLOAT16 or _is_native(dtype) for dtype in dtypes):
        return None
    if nodes[0].is_op("Cast") and not all(dtype.is_float for dtype in dtypes):
        return None
    from onnx.reference import ReferenceEvaluator  # Slow to import, and seldom needed.

    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(excerpt(nodes, wanted).to_proto()).run(None, {})
    except Exception:  # An invalid node stays, to fail when it runs. It may raise anything here.
        return None
    return [np.asarray(result) for result in results]


def _is_unambiguous(node: Node) -> bool:
    """Whether onnx's reference may stand in for a kernel, because the op has no corner cases."""
    if ops.has(node, Trait.MOVING):
        return not node.is_op("Slice")  # It differs from onnxruntime on a negative step.
    is_plain = node.is_op("Abs", "Cast", "Neg", "Relu", "Sub", "Where")
    is_plain = is_plain and ops.has(node, Trait.ELEMENTWISE)
    return is_plain or ops.has(node, Trait.COMMUTATIVE | Trait.COMPARING)


def _rearranged(node: Node) -> Tensor | None:
    """The result of an op that only moves elements, which needs no kernel for their type."""
    keeps_elements = node.is_op("Identity", "Transpose") or ops.has(node, Trait.RESHAPING)
    if not keeps_elements or static_bytes(node.output) is None:
        return None
    source: Array | None = node.operands[0].array
    shape: Any = node.output.shape
    if source is None or source.size != math.prod(shape) or min(shape, default=0) < 0:
        return None
    if not node.is_op("Transpose"):
        return Tensor(source.reshape(shape))
    perm = node.get("perm")
    return Tensor(source.transpose(perm)) if sorted(perm) == [*range(source.ndim)] else None


def _is_native(dtype: DType) -> bool:
    """Whether onnxruntime takes and returns this type as a numpy array of numbers."""
    return bool(dtype) and dtype.numpy.isbuiltin == 1 and dtype.numpy.kind in "biuf"


def _with_bodies(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from body.walk()


def _is_affordable(node: Node, limit: int, *, in_body: bool = False) -> bool:
    """Whether the node's results, and those in its bodies over all trips, fit in `limit` bytes."""
    for value in node.results:
        size = static_bytes(value)
        is_unbounded = node.is_op(*_EXPANDING) or (in_body and isinstance(value.type, TensorType))
        if is_unbounded if size is None else size > limit:
            return False
    if node.is_op("Loop"):
        trips = node.get("M")
        limit //= min(trips, _MAX_TRIPS) if isinstance(trips, int) and trips > 0 else _MAX_TRIPS
    inner = (inner for body in node.bodies for inner in body.unordered_nodes)
    return all(_is_affordable(item, limit, in_body=True) for item in inner)


def _may_trap(node: Node) -> bool:
    """Whether this integer division may kill the process: by 0, or of the least value by -1."""
    if not node.is_op("Div", "Mod") or node.operands[1].dtype.is_float:
        return False
    dividend, divisor = (value.array for value in node.operands)
    if divisor is None or not divisor.all():
        return True
    if not (divisor == -1).any():
        return False
    return dividend is None or bool((dividend == np.iinfo(dividend.dtype).min).any())


def _depends_on_runtime(nodes: Sequence[Node], result: Tensor) -> bool:
    if result.dtype is DType.FLOAT16 and not nodes[-1].is_op("Cast", "ConstantOfShape"):
        # onnxruntime keeps float32 between float16 nodes, so this overflow may never happen.
        inputs = (value.array for node in nodes for value in node.operands if value.dtype.is_float)
        overflows = np.isinf(result.array).any() and not nodes[-1].output.is_output
        return bool(overflows) and not any(a is not None and np.isinf(a).any() for a in inputs)
    if result.dtype in (DType.INT64, DType.UINT64) and _goes_through_doubles(nodes[-1]):
        return bool((np.abs(result.array.astype(np.float64)) >= 2**53).any())
    return False


def _goes_through_doubles(node: Node) -> bool:
    """onnxruntime computes these in doubles, so other runtimes differ on large integers."""
    return node.is_op("Pow") or ops.has(node, Trait.REDUCING)
