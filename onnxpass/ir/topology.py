"""The networkx graph that holds every connection of a model."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NoReturn

import networkx as nx

BODY_SLOT = -1
"""The key of the edges that lead from a body's return node, through the body, to its owner."""


class _NoData(dict[str, Any]):
    """Vertices and edges carry no data, so one empty dict serves them all."""

    def _refuse(self, *arguments: object, **items: object) -> NoReturn:
        raise TypeError("the model's graph carries no data; copy it first")

    __setitem__ = __ior__ = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


_NO_DATA = _NoData()

_Edges = Mapping[Any, Mapping[int, object]]


class _Adjacency(dict[Any, Any]):
    """A vertex that has been removed has no edges."""

    def __missing__(self, vertex: Hashable) -> _Edges:
        return {}


class Topology(nx.MultiDiGraph):  # type: ignore[type-arg]
    """A bipartite graph of nodes and values, in which an edge's key is its operand slot.

    networkx's own ways to change a graph are frozen, since they would go round the journal.
    """

    # This class alone uses these dicts, whose layout all of networkx 3 shares. Going through
    # networkx's view objects costs more than the rest of a pattern match.
    _node: dict[Any, _NoData]
    _pred: _Adjacency
    _succ: _Adjacency

    adjlist_outer_dict_factory = _Adjacency

    def __init__(self) -> None:
        super().__init__()
        nx.freeze(self)
        # Only networkx's own methods would clear this cache.
        self.__networkx_cache__ = None  # type: ignore[assignment]
        self.sources: Callable[[Hashable], _Edges] = self._pred.__getitem__
        """What leads into a vertex, each with its slots."""
        self.targets: Callable[[Hashable], _Edges] = self._succ.__getitem__
        """What a vertex leads to, each with its slots."""
        self.holds: Callable[[Hashable], bool] = self._node.__contains__
        """Whether a vertex is in the graph."""
        self.edits = 0
        """A count that grows with every change."""

    def insert(self, vertex: Hashable) -> None:
        """Add a vertex that has no edges yet."""
        self._node[vertex], self._pred[vertex], self._succ[vertex] = _NO_DATA, {}, {}
        self.edits += 1

    def delete(self, vertex: Hashable) -> None:
        """Remove a vertex with its edges."""
        del self._node[vertex]
        for source in self._pred.pop(vertex):
            del self._succ[source][vertex]
        for target in self._succ.pop(vertex):
            del self._pred[target][vertex]
        self.edits += 1

    def link(self, source: Hashable, target: Hashable, slot: int) -> None:
        """Add an edge between two vertices of the graph."""
        targets = self._succ[source]
        if target in targets:
            targets[target][slot] = _NO_DATA
        else:
            targets[target] = self._pred[target][source] = {slot: _NO_DATA}
        self.edits += 1

    def unlink(self, source: Hashable, target: Hashable, slot: int) -> None:
        """Remove an edge."""
        slots = self._succ[source][target]
        del slots[slot]
        if not slots:
            del self._succ[source][target], self._pred[target][source]
        self.edits += 1

    def read_only(self) -> nx.MultiDiGraph[Any]:
        """A live view that cannot be changed. Copies of it are ordinary networkx graphs."""
        view: nx.MultiDiGraph[Any] = nx.graphviews.generic_graph_view(self, nx.MultiDiGraph)
        view.__networkx_cache__ = None  # type: ignore[assignment]
        return view
