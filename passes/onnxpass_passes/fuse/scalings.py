"""Constant scalings and shifts go into the weights beside them, or into each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxpass import Builder, DType, Node, Value, op, variables
from onnxpass_passes.common.affine import Affine, affine_op
from onnxpass_passes.common.exactness import rounding_rule
from onnxpass_passes.common.layers import Layer
from onnxpass_passes.common.regrouping import is_mild_scale, is_mild_shift, narrowed, peak
from onnxpass_passes.fuse.idioms import ends_idiom

# How many nodes may lie between a scaling and the layer that takes it in.
_REACH = 6
# Of two shifts that differ more than this, the sum would lose the smaller: `1 - p + 1e-12`.
_SHIFT_RATIO = {DType.FLOAT16: 4, DType.FLOAT32: 2**10, DType.FLOAT64: 2**30}
# For these, `f(x * s) == f(x) * s` for any positive number `s`.
_HOMOGENEOUS = (
    "AveragePool",
    "Gather",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "LeakyRelu",
    "MatMul",
    "MaxPool",
    "Relu",
    "Slice",
)

left, right = variables("left right")


@rounding_rule(affine_op)
def fold_into_layer_before(b: Builder, root: Node) -> Value | None:
    """A scaling or shift of a layer's result becomes part of its weight and bias."""
    is_after_layer = any(v.producer and not v.producer.is_op("Mul", "Div") for v in root.operands)
    affine = Affine.of(root) if is_after_layer else None
    if affine is None:
        return None
    between: list[Node] = []
    value = affine.source
    while affine and len(between) <= _REACH and (node := _private_producer(value, root)):
        if layer := Layer.ending_at(node):
            result = layer.absorb_after(b, affine)
            return result and _repeated(b, between[::-1], result)
        affine = _moved(affine, node, forward=False)
        if affine:
            between.append(node)
            value = node.operands[0]
    return None


@rounding_rule(affine_op)
def fold_into_layers_after(b: Builder, root: Node) -> dict[Value, Value] | None:
    """A scaling or shift that only layers read becomes part of their weights and biases."""
    if not _may_reach_layers(root.output) or (affine := Affine.of(root)) is None:
        return None
    if ends_idiom(affine.source):
        return None
    if replacements := _absorbed(b, root.output, affine):
        return replacements
    # A padded Conv cannot take a shift, but `x * s + t` is `(x + t / s) * s`, and it can take that.
    both = _joined(Affine.of(_private_producer(affine.source, root)), affine)
    if both is None or not (both.scales and both.shifts and both.scale.all()):
        return None
    shift = replace(both, scale=np.ones(1), shift=both.shift / both.scale)
    shifted = shift.build(b) if is_mild_shift(shift.shift, both.source.dtype) else None
    if shifted is None:
        return None
    return _absorbed(b, root.output, replace(both, source=shifted, shift=np.zeros(1)))


@rounding_rule(affine_op)
def merge_scalings(b: Builder, root: Node) -> Value | None:
    """Constant scalings and shifts in a row become one Mul and one Add, if that is fewer nodes."""
    total, nodes = Affine.of(root), [root]
    while total and len(nodes) < 3 and (inner := _private_producer(total.source, root)):
        nodes.append(inner)
        total = _joined(Affine.of(inner), total)
        if total is None:
            return None
        if normalization := next((n for n in nodes if n.op_type == "BatchNormalization"), None):
            return _as_batch_normalization(b, normalization, total)
        if total.scales + total.shifts < len(nodes):
            return None if ends_idiom(total.source) else total.build(b)
    return None


@rounding_rule(op.MatMul(left, right))
def merge_factors_of_product(b: Builder, root: Node, left: Value, right: Value) -> Value | None:
    """Where both operands of a MatMul are scaled by a number, only the first is."""
    first, second = (Affine.of(_private_producer(value, root)) for value in (left, right))
    if not (first and second and _is_plain_factor(first) and _is_plain_factor(second)):
        return None
    both = None if left is right else _joined(first, second)
    scaled = both and both.build(b)
    return b.MatMul(scaled, second.source) if scaled else None


def _private_producer(value: Value, reader: Node) -> Node | None:
    """The node that computes `value`, if that has one reader, and in the scope of `reader`."""
    return value.producer if value.user_count == 1 and value.graph is reader.graph else None


def _is_plain_factor(affine: Affine) -> bool:
    """Whether this multiplies by one positive number, in a dtype that has room for it anywhere."""
    is_wide = affine.source.dtype is not DType.FLOAT16
    return is_wide and affine.axis is None and not affine.shifts and affine.scale.item() > 0


def _moved(affine: Affine, node: Node, *, forward: bool) -> Affine | None:
    """`affine` on the other side of `node`, whose first operand it concerns."""
    if node.is_op(*_HOMOGENEOUS) and node.output_count == 1:
        is_product_ahead = forward and node.op_type == "MatMul"
        return affine if _is_plain_factor(affine) and not is_product_ahead else None
    return affine.across(node, forward=forward)


def _repeated(b: Builder, nodes: Sequence[Node], value: Value) -> Value:
    """A chain of nodes once more, beginning at another first operand."""
    for node in nodes:
        value = b.like(node, value, *node.inputs[1:]).output
        if value.producer:
            value.name, value.producer.name = node.output.name, node.name
    return value


def _may_reach_layers(value: Value) -> bool:
    """A quick test that spares most nodes the reading of constants."""
    return not any(user.is_return or user.op_type in ("Add", "Mul") for user in value.users)


def _absorbed(b: Builder, scaled: Value, affine: Affine) -> dict[Value, Value] | None:
    """New results for the layers that read `scaled`, if every reader leads to one."""
    routes = [_route(scaled, user, affine) for user in scaled.users]
    replacements = {}
    for between, layer, moved in filter(None, routes) if all(routes) else ():
        result = layer.absorb_before(b, _repeated(b, between, affine.source), moved)
        if result is None:
            return None
        replacements[layer.output] = result
    return replacements


def _route(value: Value, node: Node, affine: Affine) -> tuple[list[Node], Layer, Affine] | None:
    """The way from `value` through its reader `node` to a layer, and what `affine` is there."""
    between: list[Node] = []
    while len(between) <= _REACH and node.graph is value.graph:
        if node.input(0) is not value or value in node.inputs[1:]:
            return None
        if layer := Layer.starting_at(node):
            return between, layer, affine
        moved = _moved(affine, node, forward=True)
        if moved is None or node.output.user_count != 1:
            return None
        between.append(node)
        affine, value, node = moved, node.output, node.output.users[0]
    return None


def _joined(inner: Affine | None, outer: Affine) -> Affine | None:
    """Two steps as one, if that changes nothing but the rounding."""
    if inner is None or (both := inner.then(outer)) is None:
        return None
    dtype = inner.source.dtype
    if not all(is_mild_scale(step.scale, dtype) for step in (inner, outer, both)):
        return None
    if not is_mild_shift(inner.shift, dtype):
        return None
    if inner.shifts and outer.shifts:
        smaller, larger = sorted((peak(inner.shift * outer.scale), peak(outer.shift)))
        if larger > smaller * _SHIFT_RATIO[dtype]:
            return None
    return both


def _as_batch_normalization(b: Builder, node: Node, affine: Affine) -> Value | None:
    """A node like `node` that computes `affine`."""
    _, gain, bias, mean, variance = node.operands
    assert variance.array is not None
    deviation = np.sqrt(variance.array.astype(np.float64) + node.get("epsilon"))
    new_gain = narrowed(affine.scale * deviation, gain.dtype)
    new_bias = narrowed(np.broadcast_to(affine.shift, deviation.shape), bias.dtype)
    if new_gain is None or new_bias is None:
        return None
    zeros = np.zeros(deviation.shape, mean.dtype.numpy)
    return b.like(node, affine.source, new_gain, new_bias, zeros, variance).output


RULES = (fold_into_layer_before, merge_scalings, fold_into_layers_after, merge_factors_of_product)
