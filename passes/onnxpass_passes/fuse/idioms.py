"""Spelled-out functions that runtimes fuse when they load a model, and that must stay whole."""

from __future__ import annotations

from onnxpass import Node, Value
from onnxpass_passes.common.values import producer


def ends_idiom(value: Value) -> bool:
    """Whether a constant scaling of `value` is the last step of a normalization or a Gelu.

    Folding it into the next layer would save one node, and cost the runtime its fused kernel.
    """
    node = value.producer
    if node is None or not node.is_op("Mul", "Div", "Cast"):
        return False
    if _is_normalized(node) or any(_is_gate(v.producer) for v in node.operands):
        return True
    # The bias comes after the gain, and float16 models cast back before the gain.
    return any(v.producer and _is_normalized(v.producer) for v in node.operands)


def _is_normalized(node: Node) -> bool:
    """Whether `node` divides by a square root."""
    if node.is_op("Cast"):
        node = node.operands[0].producer or node
    if node.is_op("Div"):
        return producer(node.operands[1], "Sqrt") is not None
    inverses = (producer(value, "Reciprocal", "Div") for value in node.operands)
    return node.is_op("Mul") and any(n and producer(n.operands[-1], "Sqrt") for n in inverses)


def _is_gate(node: Node | None) -> bool:
    """Whether `node` is the `1 + Erf(...)` or `1 + Tanh(...)` of a Gelu."""
    operands = node.operands if node and node.is_op("Add") else ()
    return any(producer(value, "Erf", "Tanh") for value in operands)
