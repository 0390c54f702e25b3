"""Exact identities of arithmetic and logic that save a node."""

from __future__ import annotations

import math

from onnxpass import Builder, Node, Value, op, rule, variables

x, y, condition = variables("x y condition")


@rule(op.Where(op.Not(condition), x, y))
def swap_negated_choice(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    """`Where(Not(c), x, y)` is `Where(c, y, x)`."""
    return b.Where(condition, y, x)


@rule(x + op.Neg(y) | op.Sub(x, op.Neg(y)), since_opset=7)
def absorb_negation(b: Builder, root: Node, x: Value, y: Value) -> Value:
    """`x + -y` is `x - y`, and `x - -y` is `x + y`."""
    return b.Sub(x, y) if root.is_op("Add") else b.Add(x, y)


@rule(op("Clip", "Relu")(op("Clip", "Relu")(x, ...).named("inner"), ...), since_opset=6)
def merge_clips(b: Builder, root: Node, inner: Node, x: Value) -> Value | None:
    """Two of Clip and Relu in a row are one Clip, if their ranges overlap."""
    first, second = _range(inner), _range(root)
    if first is None or second is None or not x.dtype.is_float:
        return None
    low, high = max(first[0], second[0]), min(first[1], second[1])
    # A bound that is left out means the largest finite number, so both must be there.
    return b.Clip(x, min=low, max=high) if -math.inf < low <= high < math.inf else None


def _range(node: Node) -> tuple[float, float] | None:
    if node.is_op("Relu"):
        return 0.0, math.inf
    low, high = node.get("min", -math.inf), node.get("max", math.inf)
    return (
        (low, high) if isinstance(low, float) and isinstance(high, float) and low <= high else None
    )


RULES = (swap_negated_choice, absorb_negation, merge_clips)
