"""Rules for nodes that return their input."""

from __future__ import annotations

import numpy as np

from onnxpass import Builder, DType, Node, Value, constants, op, rule, variables
from onnxpass_passes.common.values import has_shape_of, uniform_value

x, other, condition = variables("x other condition")
(c,) = constants("c")

_IDEMPOTENT = ("Abs", "Ceil", "Floor", "Relu", "Round", "Sign")
# These give the same for 0 and -0, or for a sum of many terms as good as the same.
_BLIND_TO_SIGN_OF_ZERO = (
    *("Abs", "ArgMax", "ArgMin", "Conv", "ConvTranspose", "Cos", "DynamicQuantizeLinear", "Equal"),
    *("Exp", "Gemm", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Log", "LogSoftmax"),
    *("MatMul", "QuantizeLinear", "Shape", "Sigmoid", "Size", "Softmax"),
)
_MAX_SEARCH = 64


@rule(op.Identity(x))
def remove_identity(b: Builder, root: Node, x: Value) -> Value | None:
    """Remove an Identity, unless an output needs it to get a name of its own."""
    if not _is_returned(root.output):
        return x
    graph = root.graph
    can_be_named = x.producer or (x.constant and graph is graph.module.graph)
    return x if can_be_named and x.graph is graph and not _is_returned(x) else None


def _is_returned(value: Value) -> bool:
    return any(user.is_return and user.graph is value.graph for user in value.users)


@rule(op("Expand", "Flatten", "Reshape", "Tile")(x, ...))
def remove_same_shape(b: Builder, root: Node, x: Value) -> Value | None:
    """Remove a reshaping or repeating op whose result has the shape of its input."""
    return x if has_shape_of(root.output, x) else None


@rule(op.Slice(x, ...))
def remove_whole_slice(b: Builder, root: Node, x: Value) -> Value | None:
    """Remove a Slice that takes every element in order."""
    steps = root.get("steps", ())
    is_forward = isinstance(steps, tuple) and all(step > 0 for step in steps)
    return x if is_forward and has_shape_of(root.output, x) else None


@rule(op.Gather(x, c, ...))
def remove_whole_gather(b: Builder, root: Node, x: Value, c: Value) -> Value | None:
    """Remove a Gather that takes every element in order."""
    if c.rank != 1 or not has_shape_of(root.output, x) or (indices := c.array) is None:
        return None
    return x if np.array_equal(indices, np.arange(len(indices))) else None


@rule(op.Pad(x, ...))
def remove_empty_pad(b: Builder, root: Node, x: Value) -> Value | None:
    """Remove a Pad that adds nothing."""
    pads = root.get("pads")
    return x if isinstance(pads, tuple) and not any(pads) else None


@rule(op("Concat", "Max", "Mean", "Min", "Split", "Sum")(x, ...))
def remove_single_part(b: Builder, root: Node, x: Value) -> Value | None:
    """Remove an op that joins one input, or splits into one output."""
    count = root.output_count if root.is_op("Split") else root.input_count
    return x if count == 1 else None


@rule(op.Dropout(x, ...))
def remove_dropout(b: Builder, root: Node, x: Value) -> Value | None:
    """Remove a Dropout that is not in training mode."""
    return x if root.graph.module.is_deterministic(root) else None


@rule(op("AveragePool", "MaxPool")(x, ...))
def remove_unit_pool(b: Builder, root: Node, x: Value) -> Value | None:
    """Remove a pooling op whose windows are the single elements."""
    is_unit = {*root.get("kernel_shape"), *root.get("strides", ())} == {1}
    # onnxruntime's MaxPool turns NaN and -inf into the lowest finite number.
    keeps_values = root.is_op("AveragePool") or x.dtype.is_integer
    return x if is_unit and keeps_values and not any(root.get("pads", ())) else None


@rule(op("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")(x, ...))
def remove_unit_reduction(b: Builder, root: Node, x: Value) -> Value | None:
    """Remove a reduction over axes of size 1 that keeps them."""
    return x if has_shape_of(root.output, x) else None


@rule(op("And", "BitwiseAnd", "BitwiseOr", "Max", "Min", "Or")(x, x) | op.Where(condition, x, x))
def remove_choice_of_equals(b: Builder, root: Node, x: Value) -> Value | None:
    """Remove a choice between a value and itself."""
    return x if root.input_count == 2 or has_shape_of(root.output, x) else None


@rule(op(*_IDEMPOTENT)(op(*_IDEMPOTENT)(other).named("inner")), shared=True)
def remove_repetition(b: Builder, root: Node, inner: Node) -> Value | None:
    """Remove the second of two ops that change nothing when repeated."""
    return inner.output if inner.op_type == root.op_type else None


@rule(op.Neg(op.Neg(x)) | op.Not(op.Not(x)) | op.BitwiseNot(op.BitwiseNot(x)), shared=True)
def remove_double_negation(b: Builder, x: Value) -> Value:
    """Remove two negations."""
    return x


@rule(op("Add", "And", "Div", "Mul", "Or", "Pow", "Sub", "Xor")(x, other))
def remove_neutral_operand(b: Builder, root: Node, x: Value, other: Value) -> Value | None:
    """Remove arithmetic with 0 or 1, and logic with true or false, that changes nothing."""
    fill = uniform_value(other)
    neutral = 1 if root.is_op("And", "Div", "Mul", "Pow") else 0
    if fill is None or fill != neutral:
        return None
    if other.rank != 0 and not has_shape_of(root.output, x):
        return None
    # -0 + 0 is 0, which a later division turns into the other infinity.
    if root.is_op("Add", "Sub") and not x.dtype.is_integer:
        keeps_sign = bool(np.signbit(fill)) == root.is_op("Add")
        if not keeps_sign and _sign_of_zero_may_matter(root.output):
            return None
    return x


@rule(op("Max", "Min")(x, other))
def remove_infinite_bound(b: Builder, root: Node, x: Value, other: Value) -> Value | None:
    """Remove a Max with minus infinity, or a Min with infinity."""
    bound = -np.inf if root.is_op("Max") else np.inf
    return x if other.rank == 0 and other.dtype.is_float and uniform_value(other) == bound else None


def _sign_of_zero_may_matter(start: Value) -> bool:
    pending = [start]
    seen: set[Node] = set()
    while pending:
        for node, slot in pending.pop().uses:
            is_divisor = node.is_op("Reciprocal") or (node.is_op("Div") and slot == 1)
            if is_divisor or node.is_op("BitCast") or len(seen) > _MAX_SEARCH:
                return True
            if node.is_return and node.graph is node.graph.module.graph:
                continue
            if node.signature is None or node.bodies or node.output.dtype is DType.STRING:
                return True
            if node.is_op("Pow") and slot == 0:
                exponent = uniform_value(node.operands[1])
                if exponent is None or float(exponent.item()) < 0:
                    return True
            if node not in seen and not _hides_sign_of_zero(node):
                seen.add(node)
                pending += node.results
    return False


def _hides_sign_of_zero(node: Node) -> bool:
    if node.is_op("Add", "Sub"):
        return any(map(uniform_value, node.operands))
    return node.is_op(*_BLIND_TO_SIGN_OF_ZERO)


RULES = (
    remove_identity,
    remove_same_shape,
    remove_whole_slice,
    remove_whole_gather,
    remove_empty_pad,
    remove_single_part,
    remove_dropout,
    remove_unit_pool,
    remove_unit_reduction,
    remove_choice_of_equals,
    remove_repetition,
    remove_double_negation,
    remove_neutral_operand,
    remove_infinite_bound,
)
