"""Reductions as tf2onnx and JAX spell them: sums that are scaled, and axes that are put back."""

from __future__ import annotations

import math

from onnxpass import Builder, DType, Node, Value, constants, dims, op, ops, rule, variables
from onnxpass.ops import Trait
from onnxpass_passes.common.exactness import rounding_rule
from onnxpass_passes.common.regrouping import scalar
from onnxpass_passes.common.values import axes_of, depth

(x,) = variables("x")
(factor,) = constants("factor")

_MAX_REGION = 16


@rounding_rule(
    op("Mul", "Div")(op.ReduceSum(x, ...).named("total"), factor), since_opset=7, keeps_zeros=True
)
def fuse_mean(b: Builder, root: Node, total: Node, x: Value, factor: Value) -> Value | None:
    """A sum that is divided by the number of its terms is a ReduceMean."""
    reduced, number = axes_of(total), scalar(factor, total.output)
    if not reduced or not number or x.dtype is not DType.FLOAT32 or x.shape is None:
        return None
    count = dims.product(x.shape[axis] for axis in reduced)
    divisor = number if root.is_op("Div") else 1 / number
    if not isinstance(count, int) or not math.isclose(divisor, count, rel_tol=1e-7):
        return None
    return b.ReduceMean(x, axes=list(reduced), keepdims=total.get("keepdims"))


@rule(op(*ops.named(Trait.REDUCING))(x, ..., keepdims=0))
def keep_reduced_axes(b: Builder, root: Node, x: Value) -> dict[Value, Value] | None:
    """Reductions keep their axes, if those are put back after some arithmetic anyway."""
    reduced, shape = axes_of(root), x.shape
    if not reduced or shape is None:
        return None
    kept = tuple(1 if axis in reduced else size for axis, size in enumerate(shape))
    region, exits, pending = set[Node](), set[Node](), [root]
    while pending:
        node = pending.pop()
        if node in region:
            continue
        if node.graph is not root.graph or len(region) == _MAX_REGION:
            return None
        if ops.has(node, Trait.RESHAPING) and node.output.shape == kept:
            exits.add(node)
            continue
        if ops.has(node, Trait.ELEMENTWISE) and node.output.shape == root.output.shape:
            inner = [v for v in node.operands if v.constant is None or v.rank != 0]
            if not all(v.producer and v.shape == root.output.shape for v in inner):
                return None
            pending += (v.producer for v in inner if v.producer)
        elif not _reduces_like(node, root):
            return None
        region.add(node)
        pending += node.output.users
    if not exits or any(node.operands[0].producer not in region for node in exits):
        return None
    copies: dict[Value, Value] = {}
    for node in sorted(region, key=lambda node: (depth(node.output), node.id)):
        if ops.has(node, Trait.ELEMENTWISE):
            copies = b.copy([node], copies)
        elif any(value in copies for value in node.operands):
            return None
        else:
            copies[node.output] = b.like(node, *node.inputs, keepdims=1).output
    return {n.output: copies[n.operands[0]] for n in sorted(exits, key=lambda node: node.id)}


def _reduces_like(node: Node, other: Node) -> bool:
    if not ops.has(node, Trait.REDUCING) or node.get("keepdims"):
        return False
    return axes_of(node) == axes_of(other) and node.operands[0].shape == other.operands[0].shape


_peak = op.ReduceMax(x, ..., keepdims=1).named("peak")
_powers = op.Exp(op.Sub(x, _peak)).named("powers")


@rounding_rule(
    op.Div(_powers, op.ReduceSum(_powers, ..., keepdims=1).named("total")), keeps_zeros=True
)
def fuse_softmax(b: Builder, x: Value, peak: Node, total: Node) -> Value | None:
    """`Exp(x - max(x))`, divided by its sum, is a Softmax."""
    reduced = axes_of(peak)
    if not reduced or len(reduced) > 1 or reduced != axes_of(total) or x.dtype.bits < 32:
        return None
    # Before opset 13 a Softmax runs over all the later axes too.
    is_single = b.opset >= 13 or reduced[0] + 1 == x.rank
    return b.Softmax(x, axis=reduced[0]) if is_single else None


RULES = (fuse_mean, keep_reduced_axes, fuse_softmax)
