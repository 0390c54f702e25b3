"""Choosing names that are unique where ONNX needs them to be."""

from __future__ import annotations

from collections.abc import Iterable


class Names:
    """The names that one scope has taken, on top of those of the scopes around it."""

    def __init__(self, wished: Iterable[str] = (), outer: Names | None = None) -> None:
        self._wished = set(wished)
        self._taken: set[str] = set()
        self._outer = outer
        self._counters: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._taken or (self._outer is not None and name in self._outer)

    def take(self, wish: str) -> str:
        """`wish`, or if that is taken, a numbered name that nothing else wishes for."""
        name = wish
        while name in self or (name != wish and name in self._wished):
            self._counters[wish] = self._counters.get(wish, 0) + 1
            name = f"{wish}_{self._counters[wish]}"
        self._taken.add(name)
        return name
