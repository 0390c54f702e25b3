"""Lookups in constant tables: a one-hot product is one, and work after one is done beforehand."""

from __future__ import annotations

import numpy as np

from onnxpass import Builder, Dim, DType, Node, Value, constants, op, ops, rule, variables
from onnxpass.ops import Trait
from onnxpass_passes.common.evaluation import Evaluator
from onnxpass_passes.common.values import depth

ids, hot = variables("ids hot")
table, classes = constants("table classes")

_MAX_STEPS = 32
_MAX_TABLE_BYTES = 16 << 20
_INDEX_TYPES = (DType.INT32, DType.INT64)


@rule(op.MatMul(op.Cast(op.Equal(ids, classes), ...), table), since_opset=12)
def comparison_to_gather(b: Builder, ids: Value, classes: Value, table: Value) -> Value | None:
    """`Cast(ids == [0, 1, ...]) @ table` is a Gather, with a row of zeros for any other id."""
    numbers, shape = classes.array, ids.shape
    if numbers is None or not shape or shape[-1] != 1 or numbers.ndim > len(shape):
        return None
    if numbers.shape[-1:] != (numbers.size,) or not (numbers == np.arange(numbers.size)).all():
        return None
    if ids.dtype not in _INDEX_TYPES or _row_count(table) != numbers.size:
        return None
    if (rows := _with_zero_row(b, table)) is None:
        return None
    return b.Gather(rows, _clamped(b, b.Squeeze(ids, axes=[-1]), -1, numbers.size))


@rule(op.MatMul(op.OneHot(ids, ...).named("hot"), table), since_opset=12)
def one_hot_to_gather(b: Builder, ids: Value, hot: Node, table: Value) -> Value | None:
    """`OneHot(ids) @ table` is a Gather, with a row of zeros for an id out of range."""
    count = _row_count(table)
    if hot.get("values") != (0, 1) or hot.get("depth") not in (count, (count,)):
        return None
    if ids.dtype not in _INDEX_TYPES or hot.get("axis") not in (-1, ids.rank):
        return None
    rows = _with_zero_row(b, table)
    if rows is None:
        return None
    # A negative id counts from the end of the table as it was, without the row of zeros.
    bounded = _clamped(b, ids, -count - 1, count)
    return b.Gather(rows, b.Where(b.Less(bounded, 0), b.Add(bounded, count), bounded))


@rule(op.Gather(table, ids), since_opset=8)
def fold_into_table(b: Builder, root: Node, table: Value, ids: Value) -> dict[Value, Value] | None:
    """Elementwise ops with constants, after a lookup, are applied to the table instead."""
    tensor = table.constant
    if tensor is None or table.user_count > 1 or tensor.nbytes > _MAX_TABLE_BYTES:
        return None
    steps = _row_wise_steps(root.output, len(tensor.shape) - 1) if ids.constant is None else []
    if not steps or steps[-1].output.dtype is not tensor.dtype:
        return None
    copies = {root.output: table}
    for value in (value for node in steps for value in node.operands):
        if (array := value.array) is not None and array.ndim >= len(tensor.shape):
            # Axes of size 1 in front would be taken for the table's rows.
            kept = array.shape[array.ndim - len(tensor.shape) + 1 :]
            copies[value] = b.constant(array.reshape(kept))
    copies = b.copy(steps, copies)
    made = [node for step in steps if (node := copies[step.output].producer)]
    folded = Evaluator().evaluate(made, [made[-1].output])
    if folded is None or folded[0].shape != tensor.shape:
        return None
    return {steps[-1].output: b.Gather(b.constant(folded[0], name=table.name), ids)}


def _row_count(table: Value) -> Dim:
    return table.shape[0] if table.shape else 0


def _clamped(b: Builder, ids: Value, low: Dim, high: Dim) -> Value:
    return b.Min(b.Max(ids, low), high)  # OpenCV 4 has no Clip of integers.


def _with_zero_row(b: Builder, table: Value) -> Value | None:
    array = table.array
    # A product would spread an infinite weight, as NaN, to every row.
    if array is None or array.ndim != 2 or table.user_count > 1 or not np.isfinite(array).all():
        return None
    return b.constant(np.pad(array, ((0, 1), (0, 0))), name=table.name)


def _row_wise_steps(start: Value, row_rank: int) -> list[Node]:
    """The most nodes, in order, that lead from `start` to one value with constants alone."""
    known, steps, best = {start}, list[Node](), 0
    while len(steps) < _MAX_STEPS:
        if any(value.user_count > _MAX_STEPS for value in known):
            break
        readers = {user for value in known for user in value.users if user not in steps}
        node = min(readers, key=lambda n: (depth(n.output) if n.results else 0, n.id), default=None)
        if node is None or node.graph is not start.graph or not _is_row_wise(node, known, row_rank):
            break
        if node.output.shape != start.shape:
            break
        steps.append(node)
        known.add(node.output)
        best = len(steps) if len(readers) == 1 else best
    return steps[:best]


def _is_row_wise(node: Node, known: set[Value], row_rank: int) -> bool:
    if (
        not ops.has(node, Trait.ELEMENTWISE)
        or not node.output.dtype.is_float
        or node.output.shape is None
    ):
        return False
    for slot, value in enumerate(node.inputs):
        if value in known and slot in ops.data_slots(node):
            continue
        tensor = value.constant if value else None
        leading = tensor.shape[: max(len(tensor.shape) - row_rank, 0)] if tensor else ()
        if (value and tensor is None) or any(size != 1 for size in leading):
            return False
    return True


RULES = (comparison_to_gather, one_hot_to_gather, fold_into_table)
