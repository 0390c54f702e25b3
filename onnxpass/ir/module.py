"""A whole model as the IR sees it: the main graph, the functions and the header."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import onnx

from onnxpass.dims import Dim
from onnxpass.errors import UsageError, did_you_mean
from onnxpass.ir.graph import Graph, Node, Value
from onnxpass.ir.journal import Journal, Recorded
from onnxpass.ir.types import Type

_RANDOM_OPS = frozenset(
    {
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }
)


class Inference(Protocol):
    """What answers `Value.type` and `Value.elements`."""

    def type_of(self, value: Value) -> Type | None: ...
    def elements_of(self, value: Value) -> tuple[Dim, ...] | None: ...
    def depth_of(self, value: Value) -> int: ...
    def forget(self) -> None: ...


@dataclass(frozen=True)
class Function:
    """A model-local function."""

    name: str
    domain: str
    graph: Graph
    overload: str = ""
    attributes: tuple[str, ...] = ()
    """The attributes that have no default."""
    defaults: tuple[tuple[str, object], ...] = ()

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
        return self._journal.position != self._position

    @property
    def touched_nodes(self) -> list[Node]:
        """The nodes that were added or changed since, and that are still in the model."""
        subjects = dict.fromkeys(self._journal.subjects_since(self._position))
        return [item for item in subjects if isinstance(item, Node) and item.alive]

    def rollback(self) -> None:
        """Undo every change since. Later checkpoints are void afterwards."""
        self._journal.rollback(self._position)


class Module(Recorded):
    """The state of a model. Assigning a field is a change that the journal can undo."""

    graph: Graph
    functions: Mapping[tuple[str, str, str], Function] = {}
    opsets: Mapping[str, int] = {}
    """The version of each domain. The standard domain is ""."""
    ir_version: int = 0
    producer_name: str = ""
    producer_version: str = ""
    domain: str = ""
    model_version: int = 0
    doc_string: str = ""
    metadata: Mapping[str, str] = {}
    leftovers: onnx.ModelProto | None = None
    """Fields that the IR only carries along, such as training information."""
    origin: int | None = None
    """The journal's position when the model was loaded, if it was."""
    inference: Inference
    ids: Iterator[int]
    _journal: Journal

    def __init__(self) -> None:
        vars(self).update(_journal=Journal(), ids=itertools.count())
        with self.journal.paused():
            vars(self)["graph"] = Graph(self, "main")

    @property
    def journal(self) -> Journal:
        return self._journal

    @property
    def opset(self) -> int:
        """The version of the standard domain, or 0 if the model does not use it."""
        return self.opsets.get("", 0)

    @property
    def roots(self) -> list[Graph]:
        """The main graph and each function's."""
        return [self.graph, *(function.graph for function in self.functions.values())]

    def checkpoint(self) -> Checkpoint:
        """The model's present state. It costs nothing, since no graph is copied."""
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

    def is_deterministic(self, node: Node) -> bool:
        """Whether equal inputs are known to give equal results. An unknown op may be random."""
        pending, seen = [node], set()
        while pending:
            node = pending.pop()
            if function := self.callee(node):
                if function.key not in seen:
                    seen.add(function.key)
                    pending += function.graph.nodes
            elif node.signature is None or _is_random(node):
                return False
            pending += (inner for body in node.bodies for inner in body.nodes)
        return True

    def value(self, name: str) -> Value:
        """The tensor of this name: an input or output, else the outermost that has it."""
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
        """The node of this name, in the main graph or a body."""
        nodes = [node for scope in self.graph.scopes() for node in scope.nodes if node.name]
        for node in nodes:
            if node.name == name:
                return node
        hint = did_you_mean(name, (node.name for node in nodes))
        raise UsageError(f"the model has no node {name!r}.{hint}")


def _is_random(node: Node) -> bool:
    if node.is_op("Dropout"):
        return node.get("training_mode", False) not in (False, (False,)) or not node.get(
            "is_test", 1
        )
    return node.op_type in _RANDOM_OPS
