"""Pairing the nodes of two models: by name, and where names differ by structure.

The surest evidence pairs first: an equal history of ops back to the inputs, then equal names, then
equal weights. Each pair also makes pairs of its neighbours of one op type, so that a Relu between
two paired Convs is paired although its name and history have changed.
"""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Any

from onnxpass.inspection.formatting import op_name
from onnxpass.ir.graph import Graph, Node, Value
from onnxpass.ir.tensors import Tensor
from onnxpass.model import Model

_MOST_READERS = 64


class Alignment:
    """Which node and value of `new` stands for which of `old`."""

    def __init__(self, old: Model, new: Model) -> None:
        self.old, self.new = ([n for n in m.walk() if not _is_constant(n)] for m in (old, new))
        weights = self._weights = {node: _weights(node) for node in (*self.old, *self.new)}
        self.nodes: dict[Node, Node] = {}
        self._taken: set[Node] = set()
        self._unexplored: deque[Node] = deque()
        inputs = pair_names([v.name for v in old.graph.inputs], [v.name for v in new.graph.inputs])
        first, second = ({value.name: value for value in m.graph.inputs} for m in (old, new))
        self.values = {first[a]: second[b] for a, b in inputs.items()}
        scopes = (scope for m in (old, new) for root in m.roots for scope in root.scopes())
        inner = (scope for scope in scopes if scope not in (old.graph, new.graph))
        self.slots = {value: slot for scope in inner for slot, value in enumerate(scope.inputs)}
        """The places of the inputs of bodies and functions, which go by position."""
        history = self._histories()
        # Exporters number their names, so a name counts only after an identical history.
        self._pair_by(lambda node: (history[node], node.name, node.output.name))
        self._pair_by(lambda node: history[node])
        self._pair_by(lambda node: node.name and (op_name(node), node.name))
        self._pair_by(lambda node: (op_name(node), node.output.name))
        for a, b in self.values.copy().items():
            self._pair_readers(a, b)
        for ends in zip(old.graph.outputs, new.graph.outputs, strict=False):
            self._try(ends[0].value.producer, ends[1].value.producer)
        self._spread()
        self._pair_by(lambda node: (op_name(node), weights[node]) if weights[node] else None)
        self._spread()
        self._pair_by(lambda node: node.name)

    @property
    def added(self) -> list[Node]:
        """The nodes that only the new model has."""
        return [node for node in self.new if node not in self._taken]

    @property
    def removed(self) -> list[Node]:
        """The nodes that only the old model has."""
        return [node for node in self.old if node not in self.nodes]

    def is_added(self, node: Node) -> bool:
        """Whether a node of the new model has no partner."""
        return node not in self._taken and not _is_constant(node)

    def _histories(self) -> dict[Node, int]:
        """A number for each node, which only nodes that compute the same from the inputs share."""
        numbers: dict[Hashable, int] = {}
        known: dict[Value | None, Hashable] = {b: a for a, b in self.values.items()}
        known.update((value, ("input", slot)) for value, slot in self.slots.items())
        found = {}
        for node in (*self.old, *self.new):
            operands = tuple(known.get(v) or _source_key(v) for v in node.inputs)
            key = op_name(node), frozenset(settings(node).items()), operands
            found[node] = numbers.setdefault(key, len(numbers))
            known.update((v, (found[node], slot)) for slot, v in enumerate(node.results))
        return found

    def _pair_by(self, key: Callable[[Node], Hashable]) -> None:
        waiting: dict[Hashable, deque[Node]] = defaultdict(deque)
        for node in self.added:
            waiting[key(node)].append(node)
        for node in self.removed:
            if (own := key(node)) not in (None, "") and waiting[own]:
                self._pair(node, waiting[own].popleft())

    def _pair(self, a: Node, b: Node) -> None:
        self.nodes[a] = b
        self._taken.add(b)
        self._unexplored.append(a)
        self.values.update(zip(a.results, b.results, strict=False))
        for bodies in zip(a.bodies, b.bodies, strict=False):
            self.values.update(zip(bodies[0].inputs, bodies[1].inputs, strict=False))

    def _try(self, a: Node | None, b: Node | None) -> bool:
        if a is None or b is None or a in self.nodes or b in self._taken:
            return False
        if op_name(a) != op_name(b) or a.is_return or _is_constant(a):
            return False
        self._pair(a, b)
        return True

    def _spread(self) -> None:
        """Pair the neighbours of pairs."""
        while self._unexplored:
            a = self._unexplored.popleft()
            b = self.nodes[a]
            for x, y in zip(a.results, b.results, strict=False):
                self._pair_readers(x, y)
            for x, y in zip(a.operands, b.operands, strict=False):
                self._try(x.producer, y.producer)

    def _pair_readers(self, a: Value, b: Value) -> None:
        if max(a.user_count, b.user_count) > _MOST_READERS:
            return
        old, new = ([user for user in v.users if user in self._weights] for v in (a, b))
        for must_weigh_alike in True, False:
            old = [x for x in old if x not in self.nodes]
            for x, y in itertools.product(old, new):
                if not must_weigh_alike or self._weights[x] == self._weights[y]:
                    self._try(x, y)


def pair_names(old: list[str], new: list[str]) -> dict[str, str]:
    """Inputs or outputs by name, and those left by position if as many are left on each side."""
    kept = set(old) & set(new)
    gone, come = ([name for name in names if name not in kept] for names in (old, new))
    renamed = dict(zip(gone, come, strict=True)) if len(gone) == len(come) else {}
    return {name: renamed.get(name, name) for name in old if name in kept or name in renamed}


def settings(node: Node) -> dict[str, Hashable]:
    """A node's attributes with their defaults, in a form that is equal only if every bit is."""
    attributes = (
        {**node.signature.defaults, **node.attributes} if node.signature else node.attributes
    )
    return {name: _exact(value) for name, value in attributes.items()}


def _exact(value: Any) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(_exact, value))
    if isinstance(value, Tensor):
        return value.digest
    return "body" if isinstance(value, Graph) else repr(value)


def _source_key(value: Value | None) -> Hashable:
    if value is None:
        return None
    return value.constant.digest if value.constant else value


def _weights(node: Node) -> tuple[bytes, ...]:
    tensors = (value.constant for value in node.operands)
    return tuple(tensor.digest for tensor in tensors if tensor and tensor.size > 16)


def _is_constant(node: Node) -> bool:
    return not node.results or (node.is_op("Constant") and node.output.constant is not None)
