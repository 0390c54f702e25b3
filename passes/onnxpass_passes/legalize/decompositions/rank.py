"""Decompositions that compute a node at a lower rank, between Reshapes.

Neighbouring axes that the op treats alike are merged, and axes of size 1 are dropped:

    Transpose [1, 2, 2, 3, 8, 8] by (0, 3, 4, 1, 5, 2)  ->  Transpose [2, 2, 24, 8] by (2, 0, 3, 1)

Each rule reads through the Reshapes before it, so a chain of them leaves no tensor of high rank.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence

from onnxpass import Builder, Node, Replacement, Shape, Value, dims, op, ops, rule
from onnxpass.ops import Trait
from onnxpass_passes.common.reshapes import reshaped
from onnxpass_passes.common.values import axes_of, is_last_axis_softmax, producer
from onnxpass_passes.legalize.building import fixed
from onnxpass_passes.legalize.decompositions.declaring import decomposition

_RESHAPES = ops.named(Trait.RESHAPING)


def _in_shape(b: Builder, x: Value, shape: Shape) -> Value | None:
    """`x` in another shape, made from whatever it was reshaped from."""
    while source := producer(x, *_RESHAPES):
        x = source.operands[0]
    if (array := x.array) is not None and (sizes := fixed(shape)) is not None:
        return b.constant(array.reshape(sizes))
    return reshaped(b, x, shape)


def _runs(axes: Sequence[int], kind: Callable[[int], Hashable]) -> list[list[int]]:
    """The axes in runs of neighbours that are of one kind."""
    return [list(run) for _, run in itertools.groupby(axes, kind)]


def _merged(shape: Shape, runs: Sequence[Sequence[int]]) -> Shape:
    return tuple(dims.product(shape[axis] for axis in run) for run in runs)


def _restored(b: Builder, node: Node, results: Sequence[Value]) -> list[Value | None]:
    pairs = zip(node.results, results, strict=True)
    return [None if old.shape is None else _in_shape(b, new, old.shape) for old, new in pairs]


@decomposition(*_RESHAPES, since_opset=7)
def merge_reshapes(b: Builder, root: Node) -> Value | None:
    """A reshaping op after another -> one Reshape."""
    x, shape = root.operands[0], root.output.shape
    return _in_shape(b, x, shape) if producer(x, *_RESHAPES) and shape is not None else None


@decomposition("Transpose", since_opset=7)
def transpose_merged_axes(b: Builder, root: Node) -> Replacement:
    """Transpose -> one in which the axes that stay together are one."""
    [x], perm = root.operands, root.get("perm")
    shape = x.shape
    if shape is None:
        return None
    real = [axis for axis in range(len(shape)) if shape[axis] != 1]
    order = [axis for axis in perm if axis in real]
    runs = _runs(order, lambda axis: order.index(axis) - real.index(axis))
    sources = sorted(runs)
    if len(runs) == len(shape) or not (y := _in_shape(b, x, _merged(shape, sources))):
        return None
    y = b.Transpose(y, perm=[sources.index(run) for run in runs]) if len(runs) > 1 else y
    return _restored(b, root, [y])


@decomposition("Transpose", since_opset=7)
def transpose_one_axis_at_a_time(b: Builder, root: Node) -> Replacement:
    """Transpose of five axes or more -> Transposes of four, each of which puts one in its place."""
    [y], perm = root.operands, root.get("perm")
    shape = y.shape
    if shape is None or len(shape) < 5:
        return None
    order = list(range(len(shape)))
    for place, axis in enumerate(perm):
        if (now := order.index(axis)) > place:
            runs = order[:place], order[place:now], [axis], order[now + 1 :]
            if not (parts := _in_shape(b, y, _merged(shape, runs))):
                return None
            y = b.Transpose(parts, perm=[0, 2, 1, 3])
            order.insert(place, order.pop(now))
    return _restored(b, root, [y])


@rule(op.any, since_opset=8)
def broadcast_merged_axes(b: Builder, root: Node) -> Replacement:
    """An elementwise op, Expand or MatMul -> one in which axes that broadcast alike are one."""
    if not (ops.has(root, Trait.ELEMENTWISE) or root.is_op("Expand", "MatMul")):
        return None
    whole, kept = root.output.shape, 2 if root.is_op("MatMul") else 0
    slots = range(2) if kept else ops.data_slots(root)
    shapes = [root.operands[slot].shape for slot in slots]
    if whole is None or any(shape is None or len(shape) < kept for shape in shapes):
        return None
    rank = len(whole)
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes if shape is not None]
    batch = [axis for axis in range(rank - kept) if whole[axis] != 1]
    if any(shape[axis] not in (1, whole[axis]) for shape in padded for axis in batch):
        return None
    runs = _runs(batch, lambda axis: tuple(shape[axis] == 1 for shape in padded))
    runs += ([axis] for axis in range(rank - kept, rank))
    if len(runs) == rank:
        return None
    inputs: list[object] = list(root.inputs)
    for slot, shape in zip(slots, padded, strict=True):
        operand = root.operands[slot]
        inputs[slot] = operand if operand.rank == 0 else _in_shape(b, operand, _merged(shape, runs))
        if inputs[slot] is None:
            return None
    if root.is_op("Expand"):
        grown = zip(_merged(padded[0], runs), _merged(whole, runs), strict=True)
        inputs[1] = fixed(tuple(1 if old == new else new for old, new in grown))
        if inputs[1] is None:
            return None
    return _restored(b, root, b.like(root, *inputs).results)


def _axes_worked_on(node: Node) -> tuple[int, ...] | None:
    """The axes of an op that treats all other axes alike."""
    if ops.has(node, Trait.REDUCING) or node.is_op("Slice"):
        return axes_of(node)
    # Before opset 13 a Softmax works on the axes after `axis` as well.
    is_softmax = ops.has(node, Trait.SOFTMAX) and (
        node.graph.opsets[""] >= 13 or is_last_axis_softmax(node)
    )
    if is_softmax or node.is_op("ArgMax", "ArgMin", "Concat", "CumSum", "Gather", "Split", "TopK"):
        return axes_of(node, "axis")
    return None


@rule(op.any, since_opset=8)
def merge_idle_axes(b: Builder, root: Node) -> Replacement:
    """An op along some axes, such as Concat or Softmax -> one in which the others are merged."""
    axes = _axes_worked_on(root)
    shape = root.operands[0].shape if axes else None
    if not axes or shape is None or len(root.results) < root.output_count:
        return None
    real = [axis for axis in range(len(shape)) if shape[axis] != 1 or axis in axes]
    runs = _runs(real, lambda axis: axis if axis in axes else None)
    if len(runs) == len(shape):
        return None
    inputs: list[object] = list(root.inputs)
    for slot in ops.data_slots(root):
        operand = root.operands[slot]
        inputs[slot] = operand.shape and _in_shape(b, operand, _merged(operand.shape, runs))
        if not inputs[slot]:
            return None
    moved = [runs.index([axis]) for axis in axes]
    setting = {"axes": moved} if root.get("axes") is not None else {"axis": moved[0]}
    return _restored(b, root, b.like(root, *inputs, **setting).results)


LOWERING = (
    transpose_merged_axes,
    transpose_one_axis_at_a_time,
    broadcast_merged_axes,
    merge_idle_axes,
)
