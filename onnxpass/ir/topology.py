"""The networkx graph that holds every connection of a model."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import networkx as nx

BODY_SLOT = -1
"""The key of the edges that lead from a body's return node, through the body, to its owner."""


class _NoData(dict[str, Any]):
    def __setitem__(self, key: str, value: object) -> None:
        raise TypeError("the model's graph carries no data; copy it first")


_NO_DATA = _NoData()


class Topology(nx.MultiDiGraph):  # type: ignore[type-arg]
    """A bipartite graph of nodes and values, in which an edge's key is its operand slot."""

    _pred: dict[Any, dict[Any, Mapping[int, object]]]
    _succ: dict[Any, dict[Any, Mapping[int, object]]]

    @staticmethod
    def node_attr_dict_factory() -> dict[str, Any]:
        """Vertices and edges carry no data, so one empty dict serves them all."""
        return _NO_DATA

    edge_attr_dict_factory = node_attr_dict_factory

    # These two skip networkx's view objects, which cost more than the rest of a pattern match.
    def sources(self, vertex: Hashable) -> Mapping[Any, Mapping[int, object]]:
        """What leads into `vertex`, each with its slots."""
        return self._pred.get(vertex) or {}

    def targets(self, vertex: Hashable) -> Mapping[Any, Mapping[int, object]]:
        """What `vertex` leads to, each with its slots."""
        return self._succ.get(vertex) or {}

    def read_only(self) -> nx.MultiDiGraph[Any]:
        """A live view that cannot be changed. Copies of it are ordinary networkx graphs."""
        view: nx.MultiDiGraph[Any] = nx.graphviews.generic_graph_view(self, nx.MultiDiGraph)
        return view
