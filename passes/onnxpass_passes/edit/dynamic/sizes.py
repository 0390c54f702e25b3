"""Reading dynamic sizes at run time."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from onnxpass import Builder, Dim, Graph, Value
from onnxpass_passes.edit.dynamic.layouts import Factor, Layout, Layouts


class UnreadableSizeError(Exception):
    """No tensor so far has an axis of this size."""


class RuntimeSizes:
    """Builds the nodes that give a size, each from the first tensor that has it as an axis."""

    def __init__(self, graph: Graph) -> None:
        self._b = Builder(graph)
        self._holders: dict[Dim, tuple[Value, int]] = {}
        self._built: dict[Dim, Value] = {}

    def offer(self, value: Value, layouts: Layouts) -> None:
        """Let the nodes that follow read sizes from `value`."""
        for axis, layout in enumerate(layouts):
            self._holders.setdefault(layout.dim, (value, axis))

    def of(self, layout: Layout) -> Value:
        """The size of an axis, as a vector of one element. Raises `UnreadableSizeError`."""
        b, dim = self._b, layout.dim
        if isinstance(dim, int):
            return b.constant([dim])
        if dim not in self._built:
            if dim in self._holders:
                holder, axis = self._holders[dim]
                self._built[dim] = b.Gather(b.Shape(holder), [axis])
            else:
                self._built[dim] = self._computed(layout.factors)
        return self._built[dim]

    def shape(self, layouts: Iterable[Layout]) -> Value:
        """The sizes of several axes, as one vector."""
        return self._b.Concat(*map(self.of, layouts), axis=0)

    def with_entries(self, vector: Value, count: int, entries: Mapping[int, Value]) -> Value:
        """A vector of `count` sizes, some of which are replaced."""
        b = self._b
        return b.Concat(*(entries.get(i) or b.Gather(vector, [i]) for i in range(count)), axis=0)

    def _computed(self, factors: tuple[Factor, ...]) -> Value:
        if len(factors) > 1:
            return functools.reduce(self._b.Mul, (self.of(Layout.of(f)) for f in factors))
        if factors[0].parts:
            return functools.reduce(self._b.Add, map(self.of, factors[0].parts))
        raise UnreadableSizeError
