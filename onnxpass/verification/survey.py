"""Running the probes of a part, to learn which changes a run of it has reached."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping

from onnxpass.errors import RunError, UsageError
from onnxpass.ir.graph import Graph, Node, Use, Value
from onnxpass.ir.types import Type
from onnxpass.runtime.backend import Runtime
from onnxpass.runtime.runner import CopyRunner, Runner
from onnxpass.runtime.verify import Observation
from onnxpass.verification.changes import Change, node_of, return_node
from onnxpass.verification.parts import Part
from onnxpass.verification.reach import Obstacle, Probes, can_probe, reach

_MOST_PROBES = 2000


class Survey:
    """Tells which changes a run of a part has reached. It loads its probes only if it must."""

    def __init__(
        self,
        part: Part,
        types: Mapping[str, Type | None],
        roots: Mapping[str, Value],
        pending: Collection[Change],
        runtime: Runtime,
        is_trusted: Callable[[Use], bool],
        by_channel: bool,
    ) -> None:
        self._part, self._types, self._roots, self._runtime = part, types, roots, runtime
        self._pending, self._is_trusted = pending, is_trusted
        self._nodes, self._by_channel = set(part.nodes), by_channel
        self._met: dict[Obstacle, None] = {}
        self.hopeful = self._reach(roots, self._meet)
        """What some run might reach."""

    def reached(self, observation: Observation) -> set[Change]:
        """What the run reached. Outputs that were empty have reached nothing."""
        if self.hopeful.isdisjoint(self._pending) or not observation.outputs:
            return set()
        probes, runner = self._probes
        try:
            readings = runner.run(observation.feeds) if runner else {}
        except RunError:
            readings = {}

        def is_passable(obstacle: Obstacle) -> bool:
            return self._is_free(obstacle) or probes.passed(obstacle, readings)

        return self._reach(observation.outputs, is_passable)

    def _reach(
        self, names: Collection[str], is_passable: Callable[[Obstacle], bool]
    ) -> set[Change]:
        values = [self._roots[name] for name in names if name in self._roots]
        found = reach(values, is_passable)
        exits = (use for value in values for use in value.uses if use.node.is_return)
        return {change for change in found if self._is_inside(node_of(change))} | {
            use for use in exits if use.node.graph.parent is None
        }

    def _is_inside(self, node: Node) -> bool:
        while node not in self._nodes and (owner := node.graph.owner):
            node = owner
        return node in self._nodes

    def _is_free(self, obstacle: Obstacle) -> bool:
        if isinstance(obstacle, Value):  # In a body, it is enough that the body has run.
            return obstacle.producer not in self._nodes
        if isinstance(obstacle, Graph) or can_probe(obstacle, self._nodes):
            return False
        return self._is_trusted(obstacle)

    def _meet(self, obstacle: Obstacle) -> bool:
        if can_probe(obstacle, self._nodes):
            self._met[obstacle] = None
        return obstacle in self._met or self._is_free(obstacle)

    @functools.cached_property
    def _probes(self) -> tuple[Probes, Runner | None]:
        # Only what lies between a pending change and the outputs needs a probe.
        after = {node_of(change) for change in self._pending}
        for node in (inner for top in self._part.nodes for inner in _with_bodies(top)):
            inner = (n for body in node.bodies for n in (*body.unordered_nodes, *_returns(body)))
            if any(v.producer in after for v in node.dependencies) or not after.isdisjoint(inner):
                after.add(node)
        needed = [obstacle for obstacle in self._met if _node_at(obstacle) in after]
        gates = [obstacle for obstacle in needed if isinstance(obstacle, Use)]
        probes = Probes([*(o for o in needed if not isinstance(o, Use)), *gates[:_MOST_PROBES]])
        if not probes.values:
            return probes, None
        copy = self._part.to_model(probes.values, self._types)
        try:
            layers = self._pending if self._by_channel else ()
            probes.attach(copy, [output.value for output in copy.graph.outputs], layers)
        except UsageError:  # The opset is too old for a probe.
            return probes, None
        return probes, CopyRunner(copy, self._runtime)


def _with_bodies(node: Node) -> Iterator[Node]:
    yield from (inner for body in node.bodies for inner in body.walk())
    yield node


def _returns(body: Graph) -> list[Node]:
    return [return_node(body)] if body.outputs else []


def _node_at(obstacle: Obstacle) -> Node | None:
    if isinstance(obstacle, Use):
        return obstacle.node
    return obstacle.owner if isinstance(obstacle, Graph) else obstacle.producer
