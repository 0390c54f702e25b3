"""What a pattern needs at the least, which rules out most nodes before any matching.

`x * (1 + Erf(y))` can match only at a Mul or a Div, only where an operand comes from an Add or
another product, and only in a model that has an Erf.
"""

from __future__ import annotations

from collections.abc import Iterable

from onnxpass.rewrite.patterns import AnyOf, Guarded, Op, Pattern

OpTypes = frozenset[str]


def root_ops(pattern: Pattern) -> OpTypes | None:
    """The op types at which a match can start, or None for any."""
    if isinstance(pattern, Guarded):
        return root_ops(pattern.inner)
    if isinstance(pattern, AnyOf):
        return _union(map(root_ops, pattern.alternatives))
    if not isinstance(pattern, Op) or not pattern.op_types:
        return None
    is_product = pattern.chain is not None and pattern.chain[0] == "Mul"
    return frozenset({"Mul", "Div"} if is_product else pattern.op_types)


def operand_ops(pattern: Pattern) -> OpTypes | None:
    """The op types of which one must compute an operand of the root, or None if none need."""
    if isinstance(pattern, Guarded):
        return operand_ops(pattern.inner)
    if isinstance(pattern, AnyOf):
        return _union(map(operand_ops, pattern.alternatives))
    if not isinstance(pattern, Op):
        return None
    operands = _operands(pattern)
    if pattern.chain and len(operands) > 2:
        return root_ops(pattern)  # One node joins only two terms.
    return min(filter(None, map(root_ops, operands)), key=len, default=None)


def can_occur(pattern: Pattern, present: set[str]) -> bool:
    """Whether a model that has only the `present` op types may hold a match."""
    if isinstance(pattern, Guarded):
        return can_occur(pattern.inner, present)
    if isinstance(pattern, AnyOf):
        return any(can_occur(option, present) for option in pattern.alternatives)
    if not isinstance(pattern, Op):
        return True
    own = root_ops(pattern)
    is_present = own is None or not own.isdisjoint(present)
    return is_present and all(can_occur(operand, present) for operand in _operands(pattern))


def _operands(pattern: Op) -> tuple[Pattern, ...]:
    return pattern.chain[1] if pattern.chain else pattern.inputs


def _union(options: Iterable[OpTypes | None]) -> OpTypes | None:
    found: set[str] = set()
    for option in options:
        if option is None:
            return None
        found |= option
    return frozenset(found)
