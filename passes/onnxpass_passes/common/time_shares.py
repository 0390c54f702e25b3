"""How much of a model's time a rewrite can save at most, going by a profile."""

from __future__ import annotations

import functools
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from onnxpass import Feeds, Model, Node, RunError, Runner, Runtime


class TimeShares:
    """The share of the time that each node takes. The profile is made when it is first needed."""

    def __init__(self, model: Model, runtime: Runtime, feeds: Sequence[Feeds]) -> None:
        nodes, start = list(model.walk()), model.checkpoint()
        counts = Counter(node.name for node in nodes)
        for node in nodes:
            if not node.name or counts[node.name] > 1:
                node.name = f"profiled node {node.id}"
        # The runtime's own fusions would leave times that belong to no node of ours.
        self._runner = Runner(model, replace(runtime, level="none"))
        self._feeds = feeds
        self._origins = {node: frozenset([node.name]) for node in nodes}
        self._outermost = [node.name for node in model.graph.unordered_nodes]
        start.rollback()

    def of(self, nodes: Collection[Node]) -> float:
        """The mean over the feeds of the share of these nodes, or 1 if it is not known."""
        if not self._shares or any(node not in self._origins for node in nodes):
            return 1.0
        names = self._names(nodes)
        return statistics.fmean(sum(s.get(name, 0) for name in names) for s in self._shares)

    def hand_on(self, old: Collection[Node], model: Model) -> None:
        """The nodes that are new in `model` stand for all of `old`, which they have replaced."""
        if all(node in self._origins for node in old):
            names = self._names(old)
            self._origins.update((n, names) for n in model.walk() if n not in self._origins)

    def _names(self, nodes: Iterable[Node]) -> frozenset[str]:
        return frozenset().union(*{self._origins[node] for node in nodes})

    @functools.cached_property
    def _shares(self) -> list[dict[str, float]]:
        try:
            # The first run of all also reads the weights in.
            _, *profiles = self._runner.profile([self._feeds[0], *self._feeds])
        except RunError:  # Not every backend has a profiler.
            return []
        totals = [sum(seconds.get(name, 0) for name in self._outermost) for seconds in profiles]
        if not all(totals):
            return []
        return [
            {name: part / total for name, part in seconds.items()}
            for seconds, total in zip(profiles, totals, strict=True)
        ]
