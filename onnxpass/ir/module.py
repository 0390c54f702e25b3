"""A whole model as the IR sees it: the main graph, the functions and the header."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import onnx

from onnxpass.dims import Dim
from onnxpass.errors import UsageError, did_you_mean
from onnxpass.ir import order
from onnxpass.ir.graph import Graph, Node, Value
from onnxpass.ir.journal import Journal
from onnxpass.ir.recorded import DictField, ProtoField, Recorded
from onnxpass.ir.types import Type


class Inference(Protocol):
    """What answers `Value.type` and `Value.elements`."""

    def type_of(self, value: Value) -> Type | None: ...
    def elements_of(self, value: Value) -> tuple[Dim, ...] | None: ...
    def depth_of(self, value: Value) -> int: ...
    def trust(self, value: Value, stated: Type | None) -> None: ...
    def forget(self) -> None: ...


@dataclass(frozen=True)
class Function:
    """A model-local function. A node calls it by having its domain, name and overload."""

    name: str
    domain: str
    graph: Graph
    overload: str = ""
    attributes: tuple[str, ...] = ()
    """The attributes that have no default."""
    defaults: tuple[tuple[str, object], ...] = ()
    """The other attributes, each with its default."""

    @property
    def key(self) -> tuple[str, str, str]:
        """What a call names: domain, name and overload."""
        return self.domain, self.name, self.overload


@dataclass(frozen=True)
class Checkpoint:
    """A state of a model that it can be compared with, or taken back to."""

    _journal: Journal
    _position: int

    @property
    def changed(self) -> bool:
        """Whether the model has changed since."""
        _sync_between_passes(self._journal)
        return self._journal.position != self._position

    @property
    def touched_nodes(self) -> list[Node]:
        """The nodes that were added or changed since, and that are still in the model."""
        subjects = dict.fromkeys(self._journal.subjects_since(self._position))
        return [item for item in subjects if isinstance(item, Node) and item.alive]

    def rollback(self) -> None:
        """Undo every change since. Later checkpoints are void afterwards."""
        _sync_between_passes(self._journal)
        self._journal.rollback(self._position)


class Module(Recorded):
    """The state of a model. Assigning a field is a change that the journal can undo."""

    graph: Graph
    """The main graph."""
    functions: DictField[tuple[str, str, str], Function] = DictField()
    """The local functions, by `Function.key`."""
    opsets: DictField[str, int] = DictField()
    """The version of each domain. The standard domain is ""."""
    ir_version: int = 0
    producer_name: str = ""
    producer_version: str = ""
    domain: str = ""
    model_version: int = 0
    doc_string: str = ""
    metadata: DictField[str, str] = DictField()
    """The model's `metadata_props`, as a dict."""
    leftovers: ProtoField[onnx.ModelProto] = ProtoField()
    """Fields that the IR only carries along, such as training information."""
    origin: int | None = None
    """The journal's position when the model was loaded, if it was."""
    inference: Inference
    ids: Iterator[int]
    """The source of `Node.id` and `Value.id`."""
    _journal: Journal
    _stand_in: Module
    """A second object with the same fields, which the graphs and the journal refer to.

    They refer to each other in cycles. This keeps the object that the user holds out of those, so
    that it learns at once when it is dropped.
    """
    _handle: weakref.ref[Module]
    """The object that the user holds."""

    def __init__(self) -> None:
        stand_in = object.__new__(type(self))
        object.__setattr__(stand_in, "__dict__", vars(self))
        vars(self).update(
            _stand_in=stand_in,
            _handle=weakref.ref(self),
            _journal=Journal(stand_in),
            ids=itertools.count(),
        )
        with self.journal.paused():
            vars(self)["graph"] = Graph(self, "main")

    @property
    def journal(self) -> Journal:
        """The record of changes. Passes use `checkpoint` instead."""
        return self._journal

    @property
    def _subject(self) -> Module:
        return self._stand_in

    @property
    def opset(self) -> int:
        """The version of the standard domain, or 0 if the model does not use it."""
        return self.opsets.get("", 0)

    @property
    def roots(self) -> list[Graph]:
        """The main graph and each function's."""
        return [self.graph, *(function.graph for function in self.functions.values())]

    def checkpoint(self) -> Checkpoint:
        """The model's present state. It is cheap, since no graph is copied."""
        _sync_between_passes(self._journal)
        return Checkpoint(self._journal, self._journal.position)

    def walk(self) -> Iterator[Node]:
        """Every node: the main graph's, the bodies' and the functions'."""
        for graph in self.roots:
            yield from graph.walk()

    def op_counts(self) -> Counter[str]:
        """How often each op occurs, in bodies and functions too. Other domains are prefixed."""
        scopes = (scope for root in self.roots for scope in root.scopes())
        nodes = (node for scope in scopes for node in scope.unordered_nodes)
        return Counter(f"{n.domain}.{n.op_type}" if n.domain else n.op_type for n in nodes)

    def callee(self, node: Node) -> Function | None:
        """The local function that `node` calls."""
        return self.functions.get((node.domain, node.op_type, node.overload))

    def called_functions(self, nodes: Iterable[Node] | None = None) -> list[Function]:
        """The local functions that some nodes call, directly or through bodies and other calls.

        Args:
            nodes: Where to start. The default is the main graph.

        Returns:
            Each function once, after all those that it calls.

        Raises:
            InvalidModelError: A function calls itself, which ONNX forbids.
        """

        def keys_called_by(nodes: Iterable[Node]) -> list[tuple[str, str, str]]:
            callees = filter(None, map(self.callee, with_bodies(nodes)))
            return [function.key for function in callees]

        def keys_needed_by(key: tuple[str, str, str]) -> list[tuple[str, str, str]]:
            return keys_called_by(self.functions[key].graph.nodes)

        if not self.functions:
            return []
        first = keys_called_by(self.graph.nodes if nodes is None else nodes)
        keys = order.postorder(first, keys_needed_by, lambda k: f"function {k[1]!r} calls itself")
        return [self.functions[key] for key in keys]

    def value(self, name: str) -> Value:
        """The tensor of this `name`: an input or output, else the outermost that has it.

        It searches the whole graph, so a loop over many names should make a dict instead.

        Raises:
            UsageError: There is none. The message offers near names.
        """
        public = {output.name: output.value for output in self.graph.outputs}
        public |= {value.name: value for value in self.graph.inputs}
        if name in public:
            return public[name]
        values = [value for scope in self.graph.scopes() for value in scope.values()]
        for value in values:
            if value.name == name:
                return value
        hint = did_you_mean(name, [*public, *(value.name for value in values)])
        raise UsageError(f"the model has no tensor {name!r}.{hint}")

    def node(self, name: str) -> Node:
        """The node of this `name`, in the main graph or a subgraph.

        Raises:
            UsageError: There is none. The message offers near names.
        """
        nodes = [node for scope in self.graph.scopes() for node in scope.nodes if node.name]
        for node in nodes:
            if node.name == name:
                return node
        hint = did_you_mean(name, (node.name for node in nodes))
        raise UsageError(f"the model has no node {name!r}.{hint}")


def with_bodies(nodes: Iterable[Node]) -> Iterator[Node]:
    """These nodes, each after the nodes of its bodies."""
    for node in nodes:
        for body in node.bodies:
            yield from body.walk()
        yield node


def _sync_between_passes(journal: Journal) -> None:
    """A pass may take a checkpoint at each node, so in one the manager's syncs have to do."""
    if not journal.passes:
        journal.sync()
