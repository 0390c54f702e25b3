"""Values, nodes and graphs. Their connections are views of one networkx graph.

The views that rules read most (`producer`, `inputs`, `outputs`) are cached, and the primitives at
the end of this file, through which every edge changes, drop them.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import networkx as nx
import onnx
from google.protobuf.message import Message

from onnxpass.dims import Dim
from onnxpass.errors import InvalidModelError
from onnxpass.ir import order
from onnxpass.ir.attributes import AttributeRef, constant_tensor, normalize_attribute
from onnxpass.ir.journal import Journal
from onnxpass.ir.recorded import DictField, ProtoField, Recorded, RecordedDict
from onnxpass.ir.schemas import Signature, signature
from onnxpass.ir.tensors import Array, Tensor
from onnxpass.ir.topology import BODY_SLOT, Topology
from onnxpass.ir.types import DType, Shape, TensorType, Type, type_from_proto

if TYPE_CHECKING:
    from onnxpass.ir.module import Module
    from onnxpass.model import Model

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
    metadata: DictField[str, str] = DictField()

    @property
    def journal(self) -> Journal:
        return self.graph._module._journal

    @property
    def alive(self) -> bool:
        """Whether this is still in the model."""
        return self.graph.topology.holds(self)

    def _start_with(self, fields: Mapping[str, Any]) -> None:
        """Give a new member its optional fields. There is nothing to undo yet."""
        vars(self).update(fields)
        if "metadata" in fields:
            vars(self)["metadata"] = RecordedDict.of(self, fields["metadata"])
        for item in fields.values():
            if isinstance(item, Message):
                self.journal.watch(item)


class Value(_Member):
    """A graph input, a constant or the result of a node. Lowering makes its name unique."""

    declared: ProtoField[onnx.TypeProto] = ProtoField()
    """What the model states. It binds the model's inputs, and elsewhere may be stale.

    Assign it or use `declare`. A change in place is noticed too, but only at the end of the pass.
    """
    initializer: Tensor | onnx.SparseTensorProto | None = None
    """The stored data. On an input it is only a default, so rules read `constant` instead."""
    is_input: bool = False

    def __init__(self, graph: Graph, name: str, **fields: Any) -> None:
        own = vars(self)
        own["graph"], own["id"], own["name"] = graph, next(graph._module.ids), name
        if fields:
            self._start_with(fields)

    @cached_property
    def producer(self) -> Node | None:
        """The node that computes this value."""
        for node in self.graph.topology.sources(self):
            return node  # type: ignore[no-any-return]
        return None

    @property
    def uses(self) -> list[Use]:
        """Each operand that reads this value, in bodies too. An output is a return node's."""
        targets = self.graph.topology.targets(self)
        uses = [Use(node, slot) for node, slots in targets.items() for slot in slots]
        return uses if len(uses) < 2 else sorted(uses, key=lambda use: (use.node.id, use.slot))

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
        if node and node.op_type == "Constant" and not node.domain:
            return constant_tensor(node.attributes)
        return None

    @property
    def array(self) -> Array | None:
        """The data of `constant`."""
        tensor = self.constant
        return None if tensor is None else tensor.array

    @property
    def type(self) -> Type | None:
        """The inferred type, which holds for every valid input."""
        return self.graph._module.inference.type_of(self)

    @property
    def dtype(self) -> DType:
        """The inferred element type, or `DType.UNDEFINED`."""
        found = self.graph._module.inference.type_of(self)
        return found.dtype if isinstance(found, TensorType) else DType.UNDEFINED

    @property
    def shape(self) -> Shape | None:
        """The inferred dims, if the rank is known."""
        found = self.graph._module.inference.type_of(self)
        return found.shape if isinstance(found, TensorType) else None

    @property
    def rank(self) -> int | None:
        """The inferred number of axes."""
        shape = self.shape
        return None if shape is None else len(shape)

    @property
    def elements(self) -> tuple[Dim, ...] | None:
        """The inferred contents, flattened, of a small integer or bool tensor such as a shape."""
        return self.graph._module.inference.elements_of(self)

    def declare(self, new_type: Type | None) -> None:
        """State this value's type in the model. For the result of a custom op, it is believed."""
        self.declared = None if new_type is None else new_type.to_proto()
        self.graph._module.inference.trust(self, new_type)

    def replace_uses(self, new: Value, uses: Iterable[Use] | None = None) -> None:
        """Make this value's readers read another. An output keeps its name.

        Args:
            new: What they read from now on. If it is computed from this value, give `uses`.
            uses: The operands to change. The default is all of them.

        Raises:
            InvalidModelError: A reader cannot see `new`, which lies in another subgraph.
        """
        for node, slot in self.uses if uses is None else list(uses):
            node._set_input(slot, new, likely_old=self)

    def __repr__(self) -> str:
        return f"Value({self.name!r})"


class _Attributes(RecordedDict[str, Any]):
    """A node's attributes. What is put in takes the form that it would have in a file."""

    __slots__ = ()
    owner: Node

    def _accept(self, key: str, value: Any) -> Any:
        node, known = self.owner, self.owner.signature
        # The name may be meant for an op that the node is about to become.
        fitting = known if known and key in known.attribute_kinds else None
        value = normalize_attribute(fitting, key, value)
        # A body that this replaces stays in `bodies`, unwritten, so that two can be swapped.
        for body in _bodies_among([value]):
            if body not in node.bodies:
                node._adopt(body)
        if isinstance(value, Message):
            node.journal.watch(value)
        node._touch()
        return value


class Node(_Member):
    """One application of an op. Attributes are numbers, text, tuples, Tensors and Graphs."""

    op_type: str
    domain: str = ""
    overload: str = ""
    attributes: DictField[str, Any] = DictField(_Attributes)
    """A dict, which may be changed. Lists become tuples, and floats are rounded to float32."""
    input_count: int = 0
    output_count: int = 0
    bodies: tuple[Graph, ...] = ()
    """The graphs among the attributes."""
    touched_by: str = ""
    """The pass that last made or changed this node."""
    leftovers: ProtoField[onnx.NodeProto] = ProtoField()
    """Fields that the IR only carries along."""

    def __init__(self, graph: Graph, op_type: str, name: str, **fields: Any) -> None:
        own = vars(self)
        own["graph"], own["id"], own["name"] = graph, next(graph._module.ids), name
        own["op_type"] = op_type
        own["attributes"] = _Attributes.of(self, fields.pop("attributes", {}))
        if fields:
            self._start_with(fields)

    @cached_property
    def inputs(self) -> tuple[Value | None, ...]:
        """The operands by slot, with None for an omitted one."""
        return _by_slot(self.graph.topology.sources(self), self.input_count)

    @cached_property
    def outputs(self) -> tuple[Value | None, ...]:
        """The results by slot, with None for an omitted one."""
        return _by_slot(self.graph.topology.targets(self), self.output_count)

    @property
    def operands(self) -> list[Value]:
        """The inputs that are not omitted."""
        return [*filter(None, self.inputs)]

    @property
    def dependencies(self) -> list[Value]:
        """The operands, and the values of outer scopes that the node's bodies read."""
        return order.dependencies(self)

    @property
    def results(self) -> list[Value]:
        """The outputs that are not omitted."""
        return [*filter(None, self.outputs)]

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
        name = known.setting_name(name)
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
        """Make operand number `slot` read `value`, or omit it with None.

        Raises:
            InvalidModelError: `value` was removed, or belongs to a graph that this one cannot see.
        """
        self._set_input(slot, value)

    def set_attribute(self, name: str, value: Any) -> None:
        """Set the attribute `name`, or remove it with None.

        Raises:
            UsageError: The op has no such attribute, or it takes another kind of value.
        """
        value = normalize_attribute(self.signature, name, value)
        attributes = {**self.attributes, name: value}
        self.attributes = {key: item for key, item in attributes.items() if item is not None}
        self._touch()

    def __setattr__(self, name: str, new: Any) -> None:
        if name == "input_count":
            if new != self.input_count:
                self.journal.perform(_resize, _unresize, self, self.input_count, new)
        else:
            super().__setattr__(name, new)

    def _set_input(self, slot: int, value: Value | None, likely_old: Value | None = None) -> None:
        """`likely_old`, if it is right, saves going through all the operands of a wide node."""
        if value is not None and not self.graph.sees(value):
            raise InvalidModelError(f"{self} cannot read {value.name!r}, which is out of its scope")
        if not self.alive:
            raise InvalidModelError(f"{self} cannot be changed, because it has been removed")
        is_right = slot in self.graph.topology.sources(self).get(likely_old, ())
        old = likely_old if is_right else self.input(slot)
        if old is value:
            return
        if slot >= self.input_count:
            self.input_count = slot + 1
        self.journal.perform(_relink, _unrelink, self, slot, old, value)
        self._touch()

    def _adopt(self, body: Graph) -> None:
        if body.parent is not self.graph or body.owner is not None:
            raise InvalidModelError(f"{self} needs a new body, from Builder.body, and not {body}")
        self.bodies = (*self.bodies, body)
        self.journal.perform(_attach, _detach, self, body)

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
    """A scope: the main graph, a function's, or a body (the subgraph of an If, Loop or Scan)."""

    parent: Graph | None
    """The graph around a body."""
    root: Graph
    """The main or function graph that this one is nested in, or itself."""
    topology: Topology
    """The store of all connections. Read it through `networkx`."""
    name: str
    inputs: tuple[Value, ...] = ()
    doc_string: str = ""
    metadata: DictField[str, str] = DictField()
    own_opsets: Mapping[str, int] | None = None
    """A function's opsets. It is None in other graphs, which have the model's."""
    leftovers: ProtoField[onnx.GraphProto] = ProtoField()
    """Fields that the IR only carries along."""
    listed_inputs: tuple[Value, ...] = ()
    """Before IR version 4, the file's inputs, among which it had to list its weights."""
    _module: Module
    _return: Node
    _outputs: list[Output]
    """The outputs as they were set. Their present values are the operands of `_return`."""
    _order: tuple[int, list[Node]]
    """The sorted nodes, and the topology's count of edits when they were sorted."""
    _nodes: dict[Node, None]
    _sources: dict[Value, None]

    def __init__(self, module: Module, name: str, parent: Graph | None = None) -> None:
        vars(self).update(
            _module=module._stand_in,
            name=name,
            parent=parent,
            root=parent.root if parent else self,
            topology=parent.topology if parent else Topology(),
            _outputs=[],
            _order=(-1, []),
            _nodes={},
            _sources={},
        )
        vars(self)["_return"] = Node(self, _RETURN, "")
        self.journal.perform(_open, _close, self._return)

    @property
    def module(self) -> Model:
        """The model that this graph is part of."""
        return cast("Model", self._module._handle() or self._module)

    @property
    def journal(self) -> Journal:
        return self._module._journal

    @property
    def opsets(self) -> Mapping[str, int]:
        """The version of each domain in force here. The standard domain is ""."""
        return self.root.own_opsets or self._module.opsets

    @property
    def owner(self) -> Node | None:
        """The node whose body this is."""
        return next(iter(self.topology.targets(self)), None)

    @property
    def nodes(self) -> list[Node]:
        """This scope's nodes, each after all that it or its bodies read."""
        if self._order[0] != self.topology.edits:
            vars(self)["_order"] = self.topology.edits, order.sort(self._nodes)
        return list(self._order[1])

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
        outputs = tuple(
            output if output.value is value else replace(output, value=value)
            for output, value in zip(self._outputs, self._return.operands, strict=True)
        )
        for output in outputs:
            if output.declared is not None:
                self.journal.watch(output.declared)
        return outputs

    @property
    def output_count(self) -> int:
        """`len(outputs)`, in constant time."""
        return len(self._outputs)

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
        if value.graph is self:
            return self.topology.holds(value)
        scope: Graph | None = self
        while scope is not None and scope is not value.graph:
            scope = scope.parent
        return scope is not None and value.alive

    def add_input(self, name: str, declared: Type | None = None) -> Value:
        """Append an input, and return its value.

        Args:
            name: What callers feed it as.
            declared: Its type. An input of the main graph needs one.
        """
        value = self.add_source(name, is_input=True, declared=declared and declared.to_proto())
        self.journal.perform(_append_input, _pop_input, self, value)
        return value

    def add_source(self, name: str, **fields: Any) -> Value:
        """Add a value that no node computes, with these fields of `Value`."""
        value = Value(self, name, **fields)
        self.journal.perform(_add_source, _remove_source, value)
        return value

    def set_inputs(self, inputs: Sequence[Value]) -> None:
        """Make `inputs` the list of inputs, in that order.

        A constant among them becomes an input with a default, and an input with a default that is
        left out becomes a constant.

        Raises:
            InvalidModelError: An input that is left out is read, and has no default.
        """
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
        """Replace the list of outputs. This takes time in their number, unlike `set_output`."""
        present = self.outputs
        if tuple(outputs) == present:
            return
        new_values = [output.value for output in outputs]
        pairs = itertools.zip_longest([output.value for output in present], new_values)
        for slot, (old, new) in enumerate(pairs):
            self._return._set_input(slot, new, likely_old=old)
        self._return.input_count = len(outputs)
        # One output that is listed twice must not have one dict.
        own = {id(output.metadata) for output in present}
        self._outputs = [self._owned(output, own) for output in outputs]

    def set_output(self, slot: int, output: Output) -> None:
        """Replace output number `slot`, or add one if `slot` is the number of outputs."""
        if not 0 <= slot <= len(self._outputs):
            raise IndexError(f"{self} has {len(self._outputs)} outputs, so none goes at {slot}")
        old = self._outputs[slot : slot + 1]
        self._return._set_input(slot, output.value, likely_old=old[0].value if old else None)
        if [output] != old:
            new = [self._owned(output, {id(other.metadata) for other in old})]
            self.journal.perform(_splice, _unsplice, self._return, self._outputs, slot, old, new)

    def _owned(self, output: Output, reusable: set[int]) -> Output:
        """`output` with journalled metadata: its own, if that is among the `reusable` ids."""
        if output.declared is not None:
            self.journal.watch(output.declared)
        if id(output.metadata) in reusable:
            reusable.remove(id(output.metadata))
            return output
        return replace(output, metadata=RecordedDict.of(self._return, output.metadata))

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, Any],
        outputs: Sequence[str | None],
        name: str = "",
        **fields: Any,
    ) -> Node:
        """Add a node exactly as given, and return it. `Builder` is the easy way.

        Args:
            op_type: The op's name.
            inputs: The operands, with None for an omitted one.
            attributes: In the form that `Node.attributes` has. They are copied, and not checked.
            outputs: The names of the results, with None for an omitted one.
            name: The node's name.
            **fields: Other fields of `Node`, such as `domain`.

        Raises:
            InvalidModelError: This graph cannot see one of `inputs`.
        """
        node = Node(self, op_type, name, attributes=attributes, **fields)
        own = vars(node)
        own["input_count"], own["output_count"] = len(inputs), len(outputs)
        if attributes and (bodies := _bodies_among(attributes.values())):
            own["bodies"] = bodies
        for value in inputs:
            if value is not None and not self.sees(value):
                raise InvalidModelError(f"a new {op_type} cannot read {value.name!r} from here")
        results = [None if label is None else Value(self, label) for label in outputs]
        self.journal.perform(_add_node, _remove_node, node, tuple(inputs), tuple(results))
        node._touch()
        return node

    def remove_node(self, node: Node) -> None:
        """Remove `node`, with its subgraphs.

        Raises:
            InvalidModelError: One of its results is still read.
        """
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
        """Remove the initializer `value`.

        Raises:
            InvalidModelError: It is still read.
        """
        if value.user_count:
            raise InvalidModelError(f"cannot remove {value.name!r}: {value.users[0]} reads it")
        self.journal.perform(_remove_source, _add_source, value)

    def __repr__(self) -> str:
        return f"Graph({self.name!r})"


def remove_if_unused(values: Iterable[Value]) -> list[Value]:
    """Remove those of `values` that nothing reads, and all that only they needed.

    Returns:
        The values that lost a reader and remain.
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


def _bodies_among(attributes: Iterable[Any]) -> tuple[Graph, ...]:
    bodies: tuple[Graph, ...] = ()
    for value in attributes:
        items = value if isinstance(value, tuple) else (value,)
        if items and isinstance(items[0], Graph):
            bodies += items
    return bodies


def _by_slot(edges: Mapping[Any, Mapping[int, object]], count: int) -> tuple[Value | None, ...]:
    found: list[Value | None] = [None] * count
    for value, slots in edges.items():
        for slot in slots:
            if slot != BODY_SLOT:
                found[slot] = value
    return tuple(found)


# The primitives that the journal records, in pairs that undo each other.


def _relink(node: Node, slot: int, old: Value | None, new: Value | None) -> None:
    if old is not None:
        node.graph.topology.unlink(old, node, slot)
    if new is not None:
        node.graph.topology.link(new, node, slot)
    vars(node).pop("inputs", None)


def _unrelink(node: Node, slot: int, old: Value | None, new: Value | None) -> None:
    _relink(node, slot, new, old)


def _resize(node: Node, old: int, new: int) -> None:
    vars(node)["input_count"] = new
    vars(node).pop("inputs", None)


def _unresize(node: Node, old: int, new: int) -> None:
    _resize(node, new, old)


def _attach(node: Node, body: Graph) -> None:
    node.graph.topology.link(body, node, BODY_SLOT)


def _detach(node: Node, body: Graph) -> None:
    node.graph.topology.unlink(body, node, BODY_SLOT)


def _append_input(graph: Graph, value: Value) -> None:
    vars(graph)["inputs"] = (*graph.inputs, value)


def _pop_input(graph: Graph, value: Value) -> None:
    vars(graph)["inputs"] = graph.inputs[:-1]


def _splice(_: Node, outputs: list[Output], at: int, old: list[Output], new: list[Output]) -> None:
    outputs[at : at + len(old)] = new


def _unsplice(
    _: Node, outputs: list[Output], at: int, old: list[Output], new: list[Output]
) -> None:
    outputs[at : at + len(new)] = old


def _add_source(value: Value) -> None:
    value.graph.topology.insert(value)
    value.graph._sources[value] = None


def _remove_source(value: Value) -> None:
    value.graph.topology.delete(value)
    del value.graph._sources[value]


def _add_node(node: Node, inputs: Sequence[Value | None], outputs: Sequence[Value | None]) -> None:
    topology = node.graph.topology
    topology.insert(node)
    node.graph._nodes[node] = None
    for slot, value in enumerate(inputs):
        if value is not None:
            topology.link(value, node, slot)
    for slot, value in enumerate(outputs):
        if value is not None:
            topology.insert(value)
            topology.link(node, value, slot)
            vars(value)["producer"] = node
    for body in node.bodies:
        _attach(node, body)
    own = vars(node)
    own["inputs"], own["outputs"] = inputs, outputs


def _remove_node(node: Node, _: object, outputs: Sequence[Value | None]) -> None:
    topology = node.graph.topology
    for value in outputs:
        if value is not None:
            topology.delete(value)
            vars(value).pop("producer", None)
    topology.delete(node)
    del node.graph._nodes[node]
    vars(node).pop("inputs", None)
    vars(node).pop("outputs", None)


def _open(return_node: Node) -> None:
    graph = return_node.graph
    graph.topology.insert(return_node)
    graph.topology.insert(graph)
    graph.topology.link(return_node, graph, BODY_SLOT)


def _close(return_node: Node) -> None:
    return_node.graph.topology.delete(return_node)
    return_node.graph.topology.delete(return_node.graph)
