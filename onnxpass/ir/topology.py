"""The networkx graph that holds every connection of a model."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import networkx as nx

BODY_SLOT = -1
"""The key of the edges that lead from a body's return node, through the body, to its owner."""


class _NoData(dict[str, Any]):
    def __setitem__(self, key: str, value: object) -> None:
        raise TypeError("the model's graph carries no data; copy it first")


_NO_DATA = _NoData()


_Edges = Mapping[Any, Mapping[int, object]]


class _Adjacency(dict[Any, _Edges]):
    """A vertex that has been removed has no edges."""

    def __missing__(self, vertex: Hashable) -> _Edges:
        return {}


class Topology(nx.MultiDiGraph):  # type: ignore[type-arg]
    """A bipartite graph of nodes and values, in which an edge's key is its operand slot."""

    _pred: _Adjacency
    _succ: _Adjacency

    @staticmethod
    def node_attr_dict_factory() -> dict[str, Any]:
        """Vertices and edges carry no data, so one empty dict serves them all."""
        return _NO_DATA

    edge_attr_dict_factory = node_attr_dict_factory
    adjlist_outer_dict_factory = _Adjacency

    def __init__(self) -> None:
        super().__init__()
        # These skip networkx's view objects, which cost more than the rest of a pattern match.
        self.sources: Callable[[Hashable], _Edges] = self._pred.__getitem__
        """What leads into a vertex, each with its slots."""
        self.targets: Callable[[Hashable], _Edges] = self._succ.__getitem__
        """What a vertex leads to, each with its slots."""

    def read_only(self) -> nx.MultiDiGraph[Any]:
        """A live view that cannot be changed. Copies of it are ordinary networkx graphs."""
        view: nx.MultiDiGraph[Any] = nx.graphviews.generic_graph_view(self, nx.MultiDiGraph)
        return view
