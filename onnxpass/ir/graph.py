"""Values, nodes and graphs. Their connections are views of one networkx graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import networkx as nx
import onnx

from onnxpass.dims import Dim
from onnxpass.errors import InvalidModelError
from onnxpass.ir import order
from onnxpass.ir.attributes import AttributeRef, constant_tensor, normalize_attribute
from onnxpass.ir.journal import Journal, Recorded
from onnxpass.ir.schemas import Signature, signature
from onnxpass.ir.tensors import Array, Tensor
from onnxpass.ir.topology import BODY_SLOT, Topology
from onnxpass.ir.types import DType, Shape, TensorType, Type, type_from_proto

if TYPE_CHECKING:
    from onnxpass.ir.module import Module

_RETURN = "<return>"


class Use(NamedTuple):
    """One operand of one node."""

    node: Node
    slot: int


class _Member(Recorded):
    """A vertex that belongs to a graph."""

    graph: Graph
    id: int
    """The order of creation, which undo does not disturb."""
    name: str
    doc_string: str = ""
    metadata: Mapping[str, str] = {}

    @property
    def journal(self) -> Journal:
        return self.graph.module.journal

    @property
    def alive(self) -> bool:
        """Whether this is still in the model."""
        return self in self.graph.topology


class Value(_Member):
    """A graph input, a constant or the result of a node. Lowering makes its name unique."""

    declared: onnx.TypeProto | None = None
    """What the model states. It binds the model's inputs, and elsewhere may be stale."""
    initializer: Tensor | onnx.SparseTensorProto | None = None
    """The stored data. On an input it is only a default, so rules read `constant` instead."""
    is_input: bool = False

    def __init__(self, graph: Graph, name: str, **fields: Any) -> None:
        vars(self).update(graph=graph, id=next(graph.module.ids), name=name, **fields)

    @property
    def producer(self) -> Node | None:
        """The node that computes this value."""
        for node in self.graph.topology.sources(self):
            return node  # type: ignore[no-any-return]
        return None

    @property
    def uses(self) -> list[Use]:
        """Each operand that reads this value, in bodies too. An output is a return node's."""
        targets = self.graph.topology.targets(self)
        return [Use(node, slot) for node in self.users for slot in sorted(targets[node])]

    @property
    def users(self) -> list[Node]:
        """The nodes that read this value, return nodes included."""
        return sorted(self.graph.topology.targets(self), key=order.by_id)

    @property
    def user_count(self) -> int:
        """`len(users)`, in constant time."""
        return len(self.graph.topology.targets(self))

    @property
    def is_output(self) -> bool:
        """Whether the model, a body or a function returns this value."""
        return any(node.is_return for node in self.graph.topology.targets(self))

    @property
    def constant(self) -> Tensor | None:
        """The data, if no caller can change it."""
        if self.initializer is not None:
            fixed = isinstance(self.initializer, Tensor) and not self.is_input
            return self.initializer if fixed else None  # type: ignore[return-value]
        node = self.producer
        return constant_tensor(node.attributes) if node and node.is_op("Constant") else None

    @property
    def array(self) -> Array | None:
        """The data of `constant`."""
        tensor = self.constant
        return None if tensor is None else tensor.array

    @property
    def type(self) -> Type | None:
        """The inferred type, which holds for every valid input."""
        return self.graph.module.inference.type_of(self)

    @property
    def dtype(self) -> DType:
        """The inferred element type, or `DType.UNDEFINED`."""
        found = self.type
        return found.dtype if isinstance(found, TensorType) else DType.UNDEFINED

    @property
    def shape(self) -> Shape | None:
        """The inferred dims, if the rank is known."""
        found = self.type
        return found.shape if isinstance(found, TensorType) else None

    @property
    def rank(self) -> int | None:
        """The inferred number of axes."""
        shape = self.shape
        return None if shape is None else len(shape)

    @property
    def elements(self) -> tuple[Dim, ...] | None:
        """The inferred contents, flattened, of a small integer or bool tensor such as a shape."""
        return self.graph.module.inference.elements_of(self)

    def declare(self, new_type: Type | None) -> None:
        """State this value's type in the model."""
        self.declared = None if new_type is None else new_type.to_proto()

    def replace_uses(self, new: Value, uses: Iterable[Use] | None = None) -> None:
        """Make all of this value's readers, or those in `uses`, read `new`."""
        for node, slot in self.uses if uses is None else list(uses):
            node.set_input(slot, new)

    def __repr__(self) -> str:
        return f"Value({self.name!r})"


class Node(_Member):
    """One application of an op. Attributes are numbers, text, tuples, Tensors and Graphs."""

    op_type: str
    domain: str = ""
    overload: str = ""
    attributes: Mapping[str, Any]
    input_count: int = 0
    output_count: int = 0
    bodies: tuple[Graph, ...] = ()
    """The graphs among the attributes."""
    touched_by: str = ""
    """The pass that last made or changed this node."""
    leftovers: onnx.NodeProto | None = None
    """Fields that the IR only carries along."""

    def __init__(self, graph: Graph, op_type: str, name: str, **fields: Any) -> None:
        vars(self).update(
            graph=graph, id=next(graph.module.ids), op_type=op_type, name=name, **fields
        )

    @property
    def inputs(self) -> tuple[Value | None, ...]:
        """The operands by slot, with None for an omitted one."""
        return _by_slot(self.graph.topology.sources(self), self.input_count)

    @property
    def outputs(self) -> tuple[Value | None, ...]:
        """The results by slot, with None for an omitted one."""
        return _by_slot(self.graph.topology.targets(self), self.output_count)

    @property
    def operands(self) -> list[Value]:
        """The inputs that are not omitted."""
        return list(filter(None, _by_slot(self.graph.topology.sources(self), self.input_count)))

    @property
    def dependencies(self) -> list[Value]:
        """The operands, and the values of outer scopes that the node's bodies read."""
        return order.dependencies(self)

    @property
    def results(self) -> list[Value]:
        """The outputs that are not omitted."""
        # Results are linked once, in order. A return node has none, and leads to its graph.
        return list(self.graph.topology.targets(self)) if self.output_count else []

    @property
    def output(self) -> Value:
        """The first result."""
        return self.results[0]

    @property
    def is_return(self) -> bool:
        """Whether this is the node whose operands are its graph's outputs."""
        return self.op_type == _RETURN

    @property
    def signature(self) -> Signature | None:
        """The op's schema at this graph's opset, if onnx has one."""
        return signature(self.op_type, self.domain, self.graph.opsets.get(self.domain))

    @property
    def has_references(self) -> bool:
        """Whether an attribute comes from the caller of the function that holds this node."""
        return AttributeRef in map(type, self.attributes.values())

    def input(self, slot: int) -> Value | None:
        """The operand in `slot`, or None if it is omitted."""
        return self.inputs[slot] if slot < self.input_count else None

    def is_op(self, *op_types: str, domain: str = "") -> bool:
        """Whether this is one of these ops, and not a namesake from another domain."""
        return self.op_type in op_types and self.domain == domain

    def get(self, name: str, default: Any = None) -> Any:
        """A setting, whether this opset holds it in an attribute or in the input of that name.

        A constant input comes as a number or a tuple, and any other as its `Value`. An absent
        setting gives the schema's default, or else `default`.
        """
        if name in self.attributes:
            return self.attributes[name]
        known = self.signature
        if known is None:
            return default
        name = known.spelling(name)
        if name == "perm" and self.is_op("Transpose"):
            rank = self.operands[0].rank
            return default if rank is None else tuple(range(rank))[::-1]
        if name not in known.input_names:
            return self.attributes.get(name, known.defaults.get(name, default))
        value = self.input(known.input_names.index(name))
        if value is None:
            return default
        tensor = value.constant
        if tensor is None or len(tensor.shape) > 1:
            return value
        return tuple(tensor.array.tolist()) if tensor.shape else tensor.array.item()

    def set_input(self, slot: int, value: Value | None) -> None:
        """Change one operand."""
        if value is not None and not self.graph.sees(value):
            raise InvalidModelError(f"{self} cannot read {value.name!r}, which is out of its scope")
        sources = self.graph.topology.sources(self)
        old = next((source for source, slots in sources.items() if slot in slots), None)
        if old is value:
            return
        self.input_count = max(self.input_count, slot + 1)
        if old is not None:
            self.journal.perform(_unlink, _link, self, old, slot)
        if value is not None:
            self.journal.perform(_link, _unlink, self, value, slot)
        self._touch()

    def set_attribute(self, name: str, value: Any) -> None:
        """Set an attribute that is not a graph, or remove it with None."""
        attributes = {**self.attributes, name: normalize_attribute(self.signature, name, value)}
        self.attributes = {key: item for key, item in attributes.items() if item is not None}
        self._touch()

    def _touch(self) -> None:
        if passes := self.journal.passes:
            vars(self)["touched_by"] = passes[-1]

    def __repr__(self) -> str:
        if self.is_return:
            return f"the outputs of {self.graph.name!r}"
        label = self.name or next((value.name for value in self.results), "")
        return f"{self.op_type} {label!r}"


@dataclass(frozen=True)
class Output:
    """A graph's output. It owns its public name, so its value can be replaced freely."""

    name: str
    value: Value
    declared: onnx.TypeProto | None = None
    """What the model states. With None, lowering writes the inferred type."""
    doc_string: str = ""
    metadata: Mapping[str, str] = field(default_factory=dict)

    @property
    def type(self) -> Type | None:
        """The declared type, or else the inferred one."""
        return type_from_proto(self.declared) or self.value.type


class Graph(Recorded):
    """A scope: the main graph, a function's, or the body of an If, Loop or Scan."""

    module: Module
    parent: Graph | None
    root: Graph
    """The main or function graph that this one is nested in, or itself."""
    topology: Topology
    name: str
    inputs: tuple[Value, ...] = ()
    doc_string: str = ""
    metadata: Mapping[str, str] = {}
    own_opsets: Mapping[str, int] | None = None
    """A function's opsets. Other graphs have the model's."""
    leftovers: onnx.GraphProto | None = None
    """Fields that the IR only carries along."""
    listed_inputs: tuple[Value, ...] = ()
    """Before IR version 4, the file's inputs, among which it had to list its weights."""
    _return: Node
    _ports: tuple[Output, ...] = ()
    _nodes: dict[Node, None]
    _sources: dict[Value, None]

    def __init__(self, module: Module, name: str, parent: Graph | None = None) -> None:
        vars(self).update(
            module=module,
            name=name,
            parent=parent,
            root=parent.root if parent else self,
            topology=parent.topology if parent else Topology(),
            _nodes={},
            _sources={},
        )
        vars(self)["_return"] = Node(self, _RETURN, "", attributes={})
        self.journal.perform(_open, _close, self._return)

    @property
    def journal(self) -> Journal:
        return self.module.journal

    @property
    def opsets(self) -> Mapping[str, int]:
        """The version of each domain in force here. The standard domain is ""."""
        return self.root.own_opsets or self.module.opsets

    @property
    def owner(self) -> Node | None:
        """The node whose body this is."""
        return next(iter(self.topology.targets(self)), None)

    @property
    def nodes(self) -> list[Node]:
        """This scope's nodes, each after all that it or its bodies read."""
        return order.sort(self._nodes)

    @property
    def unordered_nodes(self) -> Collection[Node]:
        """A live view of this scope's nodes, for when `nodes` would sort them in vain."""
        return self._nodes.keys()

    @property
    def initializers(self) -> list[Value]:
        """This scope's stored tensors, the defaults of inputs included."""
        return sorted((v for v in self._sources if v.initializer is not None), key=order.by_id)

    @property
    def outputs(self) -> tuple[Output, ...]:
        """The outputs in order. Use `set_outputs` to change them."""
        return tuple(
            Output(port.name, value, port.declared, port.doc_string, port.metadata)
            for port, value in zip(self._ports, self._return.operands, strict=True)
        )

    @property
    def networkx(self) -> nx.MultiDiGraph[Any]:
        """A read-only view of the nodes and values of `root` and all its bodies."""
        return self.topology.read_only()

    def walk(self) -> Iterator[Node]:
        """The nodes of this scope and its bodies, in order, a body's before its owner."""
        for node in self.nodes:
            for body in node.bodies:
                yield from body.walk()
            yield node

    def scopes(self) -> Iterator[Graph]:
        """This graph and all the bodies nested in it, outer ones first."""
        yield self
        for node in sorted((node for node in self._nodes if node.bodies), key=order.by_id):
            for body in node.bodies:
                yield from body.scopes()

    def values(self) -> list[Value]:
        """This scope's inputs, stored tensors and results."""
        nodes = sorted(self._nodes, key=order.by_id)
        return [*sorted(self._sources, key=order.by_id), *(v for n in nodes for v in n.results)]

    def captures(self) -> list[Value]:
        """The values of outer scopes that this graph or its bodies read."""
        scopes = dict.fromkeys(self.scopes())
        readers = (node for scope in scopes for node in (*scope._nodes, scope._return))
        found = {v for node in readers for v in node.operands if v.graph not in scopes}
        return sorted(found, key=order.by_id)

    def sees(self, value: Value) -> bool:
        """Whether nodes of this scope may read `value`."""
        scope: Graph | None = self
        while scope is not None and scope is not value.graph:
            scope = scope.parent
        return scope is not None and value.alive

    def add_input(self, name: str, declared: Type | None = None) -> Value:
        """Append an input."""
        value = self.add_source(name, is_input=True, declared=declared and declared.to_proto())
        self.inputs = (*self.inputs, value)
        return value

    def add_source(self, name: str, **fields: Any) -> Value:
        """Add a value that no node computes, with these fields of `Value`."""
        value = Value(self, name, **fields)
        self.journal.perform(_add_source, _remove_source, value)
        return value

    def set_inputs(self, inputs: Sequence[Value]) -> None:
        """Reorder the inputs, or make constants inputs. One left out must be unused or stored."""
        kept = set(inputs)
        for value in self.inputs:
            if value in kept:
                continue
            if value.user_count and value.initializer is None:
                raise InvalidModelError(f"input {value.name!r} is read by {value.users[0]}")
            value.is_input = False
            if not value.user_count:
                self.remove_constant(value)
        for value in inputs:
            value.is_input = True
        self.inputs = tuple(inputs)

    def set_outputs(self, outputs: Sequence[Output]) -> None:
        """Replace the list of outputs."""
        for slot in range(max(len(outputs), self._return.input_count)):
            self._return.set_input(slot, outputs[slot].value if slot < len(outputs) else None)
        self._return.input_count = len(outputs)
        self._ports = tuple(outputs)

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, Any],
        outputs: Sequence[str | None],
        name: str = "",
        **fields: Any,
    ) -> Node:
        """Add a node exactly as given, with results of these names. `Builder` is the easy way."""
        items = (i for v in attributes.values() for i in (v if isinstance(v, tuple) else (v,)))
        if bodies := tuple(item for item in items if isinstance(item, Graph)):
            fields["bodies"] = bodies
        counts = {"input_count": len(inputs), "output_count": len(outputs)}
        node = Node(self, op_type, name, attributes=attributes, **counts, **fields)
        for value in inputs:
            if value is not None and not self.sees(value):
                raise InvalidModelError(f"a new {op_type} cannot read {value.name!r} from here")
        results = [None if label is None else Value(self, label) for label in outputs]
        self.journal.perform(_add_node, _remove_node, node, tuple(inputs), results)
        node._touch()
        return node

    def remove_node(self, node: Node) -> None:
        """Remove a node whose results nothing reads, with its bodies."""
        for value in node.results:
            if value.user_count:
                raise InvalidModelError(f"cannot remove {node}: {value.users[0]} reads it")
        for body in node.bodies:
            body.set_outputs([])
            for inner in reversed(body.nodes):
                body.remove_node(inner)
            for value in list(body._sources):
                body.remove_constant(value)
        self.journal.perform(_remove_node, _add_node, node, node.inputs, node.outputs)
        for body in node.bodies:
            self.journal.perform(_close, _open, body._return)

    def remove_constant(self, value: Value) -> None:
        """Remove a stored tensor that nothing reads."""
        if value.user_count:
            raise InvalidModelError(f"cannot remove {value.name!r}: {value.users[0]} reads it")
        self.journal.perform(_remove_source, _add_source, value)

    def __repr__(self) -> str:
        return f"Graph({self.name!r})"


def remove_if_unused(values: Iterable[Value]) -> list[Value]:
    """Remove those of `values` that nothing reads, and all that only they needed.

    Returns the values that lost a reader and remain.
    """
    pending = list(values)
    remaining: dict[Value, None] = {}
    while pending:
        value = pending.pop()
        if not value.alive or value.is_input:
            continue
        node = value.producer
        if value.user_count or (node and any(result.user_count for result in node.results)):
            remaining[value] = None
        elif node is None:
            value.graph.remove_constant(value)
        else:
            pending += order.dependencies(node)
            node.graph.remove_node(node)
    return [value for value in remaining if value.alive]


def _by_slot(edges: Mapping[Any, Mapping[int, object]], count: int) -> tuple[Value | None, ...]:
    found: list[Value | None] = [None] * count
    for value, slots in edges.items():
        for slot in slots:
            if slot != BODY_SLOT:
                found[slot] = value
    return tuple(found)


# The primitives that the journal records, in pairs that undo each other.


def _link(node: Node, value: Value, slot: int) -> None:
    node.graph.topology.add_edge(value, node, slot)


def _unlink(node: Node, value: Value, slot: int) -> None:
    node.graph.topology.remove_edge(value, node, slot)


def _add_source(value: Value) -> None:
    value.graph.topology.add_node(value)
    value.graph._sources[value] = None


def _remove_source(value: Value) -> None:
    value.graph.topology.remove_node(value)
    del value.graph._sources[value]


def _add_node(node: Node, inputs: Sequence[Value | None], outputs: Sequence[Value | None]) -> None:
    topology = node.graph.topology
    topology.add_node(node)
    node.graph._nodes[node] = None
    for slot, value in enumerate(inputs):
        if value is not None:
            topology.add_edge(value, node, slot)
    for slot, value in enumerate(outputs):
        if value is not None:
            topology.add_edge(node, value, slot)
    for body in node.bodies:
        topology.add_edge(body, node, BODY_SLOT)


def _remove_node(node: Node, _: object, outputs: Sequence[Value | None]) -> None:
    for vertex in (*outputs, node):
        if vertex is not None:
            node.graph.topology.remove_node(vertex)
    del node.graph._nodes[node]


def _open(return_node: Node) -> None:
    return_node.graph.topology.add_edge(return_node, return_node.graph, BODY_SLOT)


def _close(return_node: Node) -> None:
    return_node.graph.topology.remove_nodes_from([return_node, return_node.graph])
