"""From a ModelProto to the IR."""

from __future__ import annotations

from collections import ChainMap, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import networkx as nx
import onnx
from google.protobuf.message import Message
from onnx import AttributeProto

from onnxpass.errors import FileError, InvalidModelError
from onnxpass.ir import order
from onnxpass.ir.attributes import AttributeRef
from onnxpass.ir.graph import Graph, Output, Value
from onnxpass.ir.module import Function, Module
from onnxpass.ir.recorded import peek
from onnxpass.ir.schemas import plain_value
from onnxpass.ir.tensors import Tensor

MAX_CALL_DEPTH = 100
"""How deep functions may call functions."""

ReadTensor = Callable[[onnx.TensorProto], Tensor]
Scope = ChainMap[str, Value]
M = TypeVar("M", bound=Message)

_BODY_KINDS = (AttributeProto.GRAPH, AttributeProto.GRAPHS)
_HEADER = ("ir_version", "producer_name", "producer_version", "domain", "model_version")


def lift(proto: onnx.ModelProto, module: Module, read_tensor: ReadTensor) -> None:
    """Make `proto` the contents of `module`. Its tensors are shared, not copied."""
    lifter = _Lifter(module, read_tensor, proto.ir_version)
    with module.journal.paused():
        graph = lifter.graph(proto.graph, None, ChainMap())
        functions = [lifter.function(function) for function in proto.functions]
    module.graph = graph
    module.functions = {function.key: function for function in functions}
    if len(module.functions) != len(functions):
        raise InvalidModelError("the model defines one function twice")
    module.opsets = _opsets(proto.opset_import)
    for field in (*_HEADER, "doc_string"):
        setattr(module, field, getattr(proto, field))
    module.metadata = _metadata(proto)
    module.leftovers = _leftovers(proto, "training_info", "configuration")
    _check_calls(module)


class _Lifter:
    def __init__(self, module: Module, read_tensor: ReadTensor, ir_version: int) -> None:
        self._module, self._read_tensor, self._ir_version = module, read_tensor, ir_version

    def graph(self, proto: onnx.GraphProto, parent: Graph | None, outer: Scope) -> Graph:
        graph = Graph(self._module, proto.name, parent)
        graph.doc_string, graph.metadata = proto.doc_string, _metadata(proto)
        graph.leftovers = _leftovers(proto, "quantization_annotation")
        scope = outer.new_child()
        stored: dict[str, Any] = {}
        for name, tensor in [
            *((tensor.name, self._read_tensor(tensor)) for tensor in proto.initializer),
            *((sparse.values.name, self._sparse(sparse)) for sparse in proto.sparse_initializer),
        ]:
            if stored.setdefault(name, tensor) is not tensor:
                raise InvalidModelError(f"two initializers are named {name!r}")
        inputs = []
        for info in proto.input:
            default = stored.get(info.name)
            is_input = default is None or self._ir_version >= 4
            fields = {**_notes(info), "declared": _type(info), "initializer": default}
            inputs.append(_define(scope, graph.add_source(info.name, is_input=is_input, **fields)))
        graph.inputs = tuple(value for value in inputs if value.is_input)
        if self._ir_version < 4:
            graph.listed_inputs = tuple(inputs)
        for name, tensor in stored.items():
            if name not in scope.maps[0]:
                _define(scope, graph.add_source(name, initializer=tensor))
        self._nodes(graph, proto.node, proto.value_info, scope)
        outputs = [
            Output(info.name, _output(scope, info.name), _type(info), **_notes(info))
            for info in proto.output
        ]
        graph.set_outputs(outputs)
        return graph

    def function(self, proto: onnx.FunctionProto) -> Function:
        graph = Graph(self._module, proto.name)
        graph.doc_string, graph.metadata = proto.doc_string, _metadata(proto)
        graph.own_opsets = _opsets(proto.opset_import)
        scope: Scope = ChainMap()
        for name in proto.input:
            _define(scope, graph.add_input(name))
        self._nodes(graph, proto.node, proto.value_info, scope)
        graph.set_outputs([Output(name, _output(scope, name)) for name in proto.output])
        defaults = tuple((a.name, self._attribute(a, graph, scope)) for a in proto.attribute_proto)
        attributes = tuple(proto.attribute)
        return Function(proto.name, proto.domain, graph, proto.overload, attributes, defaults)

    def _nodes(
        self,
        graph: Graph,
        protos: Sequence[onnx.NodeProto],
        infos: Iterable[onnx.ValueInfoProto],
        scope: Scope,
    ) -> None:
        local, pending = scope.maps[0], deque(protos)
        # Nearly every file is in order, so only what follows the first early read is sorted.
        while pending and self._node(graph, pending[0], scope):
            pending.popleft()
        for proto in _sorted(list(pending), scope):
            if not self._node(graph, proto, scope):
                missing = next(name for name in _reads(proto) if name and name not in scope)
                raise InvalidModelError(f"{_label(proto)} reads {missing!r}, which nothing defines")
        for info in infos:
            if (described := local.get(info.name)) and peek(described, "declared") is None:
                vars(described)["declared"] = _type(info)  # No caller holds it, so none watches.
                for field, note in _notes(info).items():
                    setattr(described, field, note)

    def _node(self, graph: Graph, proto: onnx.NodeProto, scope: Scope) -> bool:
        """Lift a node, unless it or one of its bodies reads a name that is not defined yet."""
        local, settings = scope.maps[0], proto.attribute[:]
        try:
            inputs = [(local.get(name) or scope[name]) if name else None for name in proto.input[:]]
        except KeyError:
            return False
        fields, attributes = _notes(proto), {}
        if settings:
            has_bodies = any(setting.type in _BODY_KINDS for setting in settings)
            if has_bodies and not all(name in scope for name in _reads(proto) if name):
                return False
            attributes = {a.name: self._attribute(a, graph, scope) for a in settings}
        if proto.domain:
            fields["domain"] = _domain(proto.domain)
        if proto.overload:
            fields["overload"] = proto.overload
        if leftovers := _node_leftovers(proto, settings, attributes):
            fields["leftovers"] = leftovers
        outputs = [name or None for name in proto.output[:]]
        node = graph.add_node(proto.op_type, inputs, attributes, outputs, proto.name, **fields)
        for value in node.results:
            _define(scope, value)
        return True

    def _attribute(self, proto: AttributeProto, graph: Graph, scope: Scope) -> Any:
        if proto.ref_attr_name:
            return AttributeRef(proto.ref_attr_name, proto.type)
        if not proto.type:
            raise InvalidModelError(f"attribute {proto.name!r} has no type")
        if proto.type == AttributeProto.INT:  # By far the most frequent kinds.
            return proto.i
        if proto.type == AttributeProto.INTS:
            return tuple(proto.ints[:])

        def lifted(item: Any) -> Any:
            if isinstance(item, onnx.GraphProto):
                return self.graph(item, graph, scope)
            if isinstance(item, onnx.SparseTensorProto):
                item = self._sparse(item)
            if isinstance(item, onnx.SparseTensorProto | onnx.TypeProto):
                graph.journal.watch(item)
            return self._read_tensor(item) if isinstance(item, onnx.TensorProto) else item

        value = plain_value(proto)
        if not isinstance(value, tuple):
            return lifted(value)
        return tuple(map(lifted, value)) if value and isinstance(value[0], Message) else value

    def _sparse(self, proto: onnx.SparseTensorProto) -> onnx.SparseTensorProto:
        values, indices = (self._read_tensor(t).to_proto() for t in (proto.values, proto.indices))
        return onnx.SparseTensorProto(values=values, indices=indices, dims=proto.dims)


def _sorted(protos: list[onnx.NodeProto], scope: Scope) -> list[onnx.NodeProto]:
    producers = {name: i for i, proto in enumerate(protos) for name in proto.output if name}

    def needs(index: int) -> list[int]:
        found = [(name, producers.get(name)) for name in _reads(protos[index])]
        # Until this scope defines a name, it means the outer scope's value.
        return [i for name, i in found if i is not None and (i < index or name not in scope)]

    try:
        return [protos[index] for index in order.postorder(range(len(protos)), needs)]
    except InvalidModelError:
        needed = nx.DiGraph((other, i) for i in range(len(protos)) for other in needs(i))
        cycle = [_label(protos[index]) for index, _ in nx.find_cycle(needed)]
        raise InvalidModelError(f"the graph has a cycle: {' -> '.join(cycle[:8])}") from None


def _reads(proto: onnx.NodeProto) -> list[str]:
    names = list(proto.input)
    for attribute in proto.attribute:
        for body in [attribute.g] if attribute.type == AttributeProto.GRAPH else attribute.graphs:
            own = {item.name for item in (*body.input, *body.initializer)}  # type: ignore[attr-defined]
            own.update(sparse.values.name for sparse in body.sparse_initializer)
            own.update(name for node in body.node for name in node.output)
            read = [name for node in body.node for name in _reads(node)]
            names += (name for name in (*read, *(o.name for o in body.output)) if name not in own)
    return names


def _check_calls(module: Module) -> None:
    depths: dict[tuple[str, str, str], int] = {}
    nodes = (node for function in module.functions.values() for node in function.graph.nodes)
    for function in module.called_functions(nodes):
        callees = filter(None, map(module.callee, function.graph.walk()))
        depths[function.key] = 1 + max((depths[callee.key] for callee in callees), default=0)
        if depths[function.key] > MAX_CALL_DEPTH:
            raise FileError(f"functions call each other more than {MAX_CALL_DEPTH} levels deep")


def _define(scope: Scope, value: Value) -> Value:
    if scope.maps[0].setdefault(value.name, value) is not value:
        raise InvalidModelError(f"two tensors are named {value.name!r}")
    return value


def _output(scope: Scope, name: str) -> Value:
    if name not in scope:
        raise InvalidModelError(f"nothing defines the output {name!r}")
    return scope[name]


def _label(proto: onnx.NodeProto) -> str:
    return f"{proto.op_type} {proto.name or next(iter(proto.output), '')!r}"


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(entries: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in entries}


def _type(info: onnx.ValueInfoProto) -> onnx.TypeProto | None:
    return info.type if info.HasField("type") else None


def _metadata(proto: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.metadata_props}


def _notes(proto: Any) -> dict[str, Any]:
    notes: dict[str, Any] = {"doc_string": proto.doc_string} if proto.doc_string else {}
    return notes | {"metadata": _metadata(proto)} if proto.metadata_props else notes


def _leftovers(proto: M, *fields: str) -> M | None:
    kept = {field: getattr(proto, field) for field in fields if getattr(proto, field)}
    return type(proto)(**kept) if kept else None


def _node_leftovers(
    proto: onnx.NodeProto, settings: list[AttributeProto], values: dict[str, Any]
) -> onnx.NodeProto | None:
    """Devices, and what an attribute's value does not tell: its doc, or an empty list's kind."""
    odd = [a for a in settings if a.doc_string or values[a.name] == ()]
    if not odd and not proto.device_configurations:
        return None
    headers = [AttributeProto(name=a.name, type=a.type, doc_string=a.doc_string) for a in odd]
    return onnx.NodeProto(attribute=headers, device_configurations=proto.device_configurations)
