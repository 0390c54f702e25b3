"""Working out a fact about a value from those about its neighbours, on demand."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from onnxpass import Value

T = TypeVar("T")


def solve(
    start: Value,
    known: dict[Value, T],
    needs: Callable[[Value], list[Value]],
    decide: Callable[[Value, list[Value]], T],
) -> T:
    """Decide `start`, and first all that it needs. Chains are too long for recursion."""
    stack: list[tuple[Value, list[Value] | None]] = [(start, None)]
    while stack:
        value, needed = stack.pop()
        if needed is not None:
            known[value] = decide(value, needed)
        elif value not in known:
            needed = needs(value)
            stack += [(value, needed), *((other, None) for other in needed)]
    return known[start]
