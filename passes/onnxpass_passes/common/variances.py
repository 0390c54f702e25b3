"""Recognizing the epsilon of a normalization that is written out node by node."""

from __future__ import annotations

from onnxpass import Node, Value
from onnxpass_passes.common.values import producer, uniform_value

_LARGEST_EPSILON = 0.5


def guards_variance(node: Node | None) -> bool:
    """Whether this is the `variance + epsilon` by whose root a normalization divides."""
    if node is None or not node.is_op("Add") or not all(map(_divides_by_root, node.output.users)):
        return False
    variance, epsilon = sorted(node.operands, key=_is_constant)
    tensor = epsilon.constant
    if tensor is None or tensor.size != 1 or not 0 < tensor.array.item() < _LARGEST_EPSILON:
        return False
    # The variance may be written as `Max(0, sum(x * x) / count - mean(x) ** 2)`.
    if floor := producer(variance, "Max"):
        variance = min(floor.operands, key=_is_constant)
    if difference := producer(variance, "Sub"):
        variance = difference.operands[0]
    if scaling := producer(variance, "Div", "Mul"):
        variance = min(scaling.operands, key=_is_constant)
    total = producer(variance, "ReduceMean", "ReduceSum")
    square = total and producer(total.operands[0], "Mul", "Pow")
    if square is None:
        return False
    base, other = square.operands
    return other is base if square.is_op("Mul") else bool(uniform_value(other) == 2)


def _is_constant(value: Value) -> bool:
    return value.constant is not None


def _divides_by_root(node: Node) -> bool:
    """Whether `node` takes a square root only to divide by it."""
    if node.is_op("Pow"):
        return bool(uniform_value(node.operands[1]) == -0.5)
    return node.is_op("Sqrt") and all(
        reader.is_op("Reciprocal") or (reader.is_op("Div") and slot == 1)
        for reader, slot in node.output.uses
    )
