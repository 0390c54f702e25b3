"""Rules for If."""

from __future__ import annotations

from onnxpass import Builder, Node, Replacement, Value, op, rule, variables

(condition,) = variables("condition")


@rule(op.If(condition, ...))
def inline_known_branch(b: Builder, root: Node, condition: Value) -> Replacement:
    """Replace an If whose condition is known by the branch that it takes."""
    if condition.elements not in ((0,), (1,)):
        return None
    return b.inline(root.get("then_branch" if condition.elements == (1,) else "else_branch"), [])
