"""From the IR to a ModelProto, without reading large weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from onnxpass.analysis.declarations import with_sliced_dims_named
from onnxpass.errors import InvalidModelError, UsageError
from onnxpass.io.names import Names
from onnxpass.ir.attributes import attribute_to_proto
from onnxpass.ir.graph import Graph, Node, Output, Value
from onnxpass.ir.module import Function, Module
from onnxpass.ir.recorded import peek
from onnxpass.ir.tensors import SMALL_BYTES, Tensor
from onnxpass.ir.types import DType, TensorType, type_from_proto

MAX_PROTO_BYTES = onnx.checker.MAXIMUM_PROTOBUF


@dataclass
class LoweredModel:
    """A model as it was at one moment. Large tensors are stubs, which onnx's checker accepts."""

    proto: onnx.ModelProto
    stubs: list[tuple[onnx.TensorProto, Tensor]] = field(default_factory=list)
    """Each stub within `proto`, with its data. A stub's location is "#" and its index here."""
    names: dict[Value, str] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        """An upper bound on the size of the model as one file."""
        return self.proto.ByteSize() + sum(tensor.nbytes for _, tensor in self.stubs)

    def tensor(self, proto: onnx.TensorProto) -> Tensor:
        """The data that a stub, or an ordinary tensor, stands for."""
        for entry in proto.external_data:
            if entry.key == "location" and entry.value.startswith("#"):
                return self.stubs[int(entry.value[1:])][1]
        return Tensor(proto)

    def fill(
        self, stubs: Iterable[tuple[onnx.TensorProto, Tensor]] | None = None
    ) -> onnx.ModelProto:
        """Put the data into all the stubs, or into these. That uses this object up."""
        if self.nbytes > MAX_PROTO_BYTES:
            raise UsageError(
                "a model over 2 GB does not fit in one proto; save it with external data"
            )
        for stub, tensor in self.stubs if stubs is None else stubs:
            name = stub.name
            stub.CopyFrom(tensor.to_proto())
            _set_name(stub, name)
        return self.proto


def lower(module: Module) -> LoweredModel:
    """Lower `module`, unchecked."""
    module.journal.sync()
    return _Lowerer(module).lowered


class _Lowerer:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._is_unchanged = module.journal.position == module.origin
        proto = onnx.ModelProto(ir_version=module.ir_version)
        self.lowered = LoweredModel(proto)
        self._names = self.lowered.names
        for name in ("producer_name", "producer_version", "domain", "model_version"):
            if value := getattr(module, name):
                setattr(proto, name, value)
        _write_notes(proto, module)
        _write_opsets(proto, module.opsets)
        if module.leftovers is not None:
            proto.MergeFrom(module.leftovers)
        self._graph(proto.graph, module.graph, None)
        for function in module.functions.values():
            self._function(proto.functions.add(), function)

    def _graph(self, proto: onnx.GraphProto, graph: Graph, outer: Names | None) -> None:
        proto.name = graph.name or "graph"
        _write_notes(proto, graph)
        outputs = graph.outputs
        old_ir = self._module.ir_version < 4
        listed = self._listed_inputs(graph) if old_ir and not graph.parent else graph.inputs
        names = self._scope(proto, graph, outputs, outer, as_nodes=old_ir and bool(graph.parent))
        for value in listed:
            stated = value.declared if value.is_input else _stored_type(value)
            _write_info(proto.input.add(), self._names[value], stated, value)
        for name, output in zip(names, outputs, strict=True):
            _write_info(proto.output.add(), name, self._output_type(output, graph), output)
        self._annotations(proto, graph, set(listed))
        if graph.leftovers is not None:
            proto.MergeFrom(graph.leftovers)

    def _function(self, proto: onnx.FunctionProto, function: Function) -> None:
        graph = function.graph
        proto.name, proto.domain = function.name, function.domain
        if function.overload:
            proto.overload = function.overload
        _write_notes(proto, graph)
        _write_opsets(proto, graph.opsets)
        proto.output.extend(self._scope(proto, graph, graph.outputs, None, as_nodes=True))
        proto.input.extend(self._names[value] for value in graph.inputs)
        proto.attribute.extend(function.attributes)
        for name, value in function.defaults:
            self._attribute(proto.attribute_proto.add(), name, value, None, Names())
        self._annotations(proto, graph, set())

    def _scope(
        self,
        proto: Any,
        graph: Graph,
        outputs: Sequence[Output],
        outer: Names | None,
        *,
        as_nodes: bool,
    ) -> list[str]:
        """Write the constants and nodes of a graph, and return the names of its outputs."""
        values, nodes = graph.values(), graph.nodes
        # A file may reuse an outer name in a body. That stays safe only while nothing moves.
        names = Names((value.name for value in values), None if self._is_unchanged else outer)
        output_names, copies = self._name_interface(graph, outputs, names)
        for value in values:
            if value not in self._names:
                self._names[value] = names.take(value.name or "value")
        for value in graph.initializers:
            self._initializer(proto, value, as_node=as_nodes and not value.is_input)
        node_names = Names(node.name for node in nodes)
        for node in nodes:
            self._node(proto.node.add(), node, node_names, names)
        for value, name in copies:
            proto.node.add(op_type="Identity", input=[self._names[value]], output=[name])
        return output_names

    def _name_interface(
        self, graph: Graph, outputs: Sequence[Output], names: Names
    ) -> tuple[list[str], list[tuple[Value, str]]]:
        """Name inputs and outputs first. An output whose value has another name needs a copy."""
        is_main = graph is self._module.graph

        def take(wish: str) -> str:
            if is_main and wish in names:
                raise InvalidModelError(f"two inputs or outputs are named {wish!r}")
            return names.take(wish or "value")

        self._names.update((value, take(value.name)) for value in graph.inputs)
        output_names, copies = [], []
        public = {value.name: value for value in graph.inputs}
        for output in outputs:
            value = output.value
            if public.get(output.name) is value and (is_main or self._is_unchanged):
                output_names.append(output.name)
                continue
            name = take(output.name)
            output_names.append(name)
            public[name] = value
            is_own = value.graph is graph and (is_main or self._is_unchanged or value.producer)
            if is_own and value not in self._names:
                self._names[value] = name
            else:
                copies.append((value, name))
        return output_names, copies

    def _initializer(self, proto: Any, value: Value, *, as_node: bool) -> None:
        stored, name = value.initializer, self._names[value]
        if as_node:
            node = proto.node.add(op_type="Constant", output=[name])
            key = "value" if isinstance(stored, Tensor) else "sparse_value"
            self._attribute(node.attribute.add(), key, stored, None, Names())
        elif isinstance(stored, Tensor):
            _set_name(self._tensor(proto.initializer.add(), stored), name)
        else:
            proto.sparse_initializer.append(stored)
            proto.sparse_initializer[-1].values.name = name

    def _node(self, proto: onnx.NodeProto, node: Node, node_names: Names, names: Names) -> None:
        proto.op_type = node.op_type
        proto.input.extend([self._names[value] if value else "" for value in node.inputs])
        proto.output.extend([self._names[value] if value else "" for value in node.outputs])
        if node.name:
            proto.name = node_names.take(node.name)
        if node.domain:
            proto.domain = node.domain
        if node.overload:
            proto.overload = node.overload
        _write_notes(proto, node)
        headers = {}
        if node.leftovers is not None:
            proto.device_configurations.extend(node.leftovers.device_configurations)
            headers = {header.name: header for header in node.leftovers.attribute}
        for name, value in node.attributes.items():
            attribute = proto.attribute.add()
            known = node.signature if value == () else None
            kind = known.attribute_kinds.get(name) if known else None
            if header := headers.get(name):
                kind = header.type
                if header.doc_string:
                    attribute.doc_string = header.doc_string
            self._attribute(attribute, name, value, kind, names)

    def _attribute(
        self, proto: onnx.AttributeProto, name: str, value: Any, kind: int | None, names: Names
    ) -> None:
        def write(target: Any, item: Tensor | Graph) -> None:
            if isinstance(item, Tensor):
                self._tensor(target, item)
            else:
                self._graph(target, item, names)

        attribute_to_proto(proto, name, value, kind, write)

    def _tensor(self, proto: onnx.TensorProto, tensor: Tensor) -> onnx.TensorProto:
        if tensor.dtype is DType.STRING or tensor.nbytes < SMALL_BYTES:
            proto.CopyFrom(tensor.to_proto())
        else:
            proto.CopyFrom(tensor.header())
            proto.data_location = onnx.TensorProto.EXTERNAL
            proto.external_data.add(key="location", value=f"#{len(self.lowered.stubs)}")
            self.lowered.stubs.append((proto, tensor))
        return proto

    def _annotations(self, proto: Any, graph: Graph, listed: set[Value]) -> None:
        has_misread_slices = graph.opsets.get("") == 10 and not self._is_unchanged
        for value in graph.values():
            stated, name = peek(value, "declared"), self._names[value]
            if has_misread_slices:
                stated = with_sliced_dims_named(value, name)
            if (
                stated is not None or value.doc_string or peek(value, "metadata")
            ) and value not in listed:
                stated = stated if value.constant is None else _stored_type(value)
                _write_info(proto.value_info.add(), name, stated, value)

    def _output_type(self, output: Output, graph: Graph) -> onnx.TypeProto | None:
        if output.declared is not None or self._is_unchanged:
            return output.declared
        inferred = output.value.type
        if isinstance(inferred, TensorType):
            if not inferred.dtype:
                return output.value.declared
            if inferred.shape is None and graph.parent is None:
                # The checker wants a rank here, and a stated one is the best guess left.
                return output.value.declared or inferred.to_proto()
        return inferred.to_proto() if inferred else None

    @staticmethod
    def _listed_inputs(graph: Graph) -> list[Value]:
        wanted = dict.fromkeys([*graph.inputs, *graph.initializers])
        kept = [value for value in graph.listed_inputs if value in wanted]
        if tuple(value for value in kept if value.is_input) != graph.inputs:
            kept = []
        return list(dict.fromkeys([*kept, *wanted]))


def _stored_type(value: Value) -> onnx.TypeProto | None:
    """The type of a constant, as the model stated it unless its data has been replaced."""
    tensor = value.constant
    stated: onnx.TypeProto | None = peek(value, "declared")
    if tensor is None or type_from_proto(stated) == tensor.type:
        return stated
    return tensor.type.to_proto()


def _set_name(proto: onnx.TensorProto, name: str) -> None:
    if name:
        proto.name = name


def _write_info(
    proto: onnx.ValueInfoProto, name: str, stated: onnx.TypeProto | None, source: Value | Output
) -> None:
    proto.name = name
    if stated is not None and stated.ByteSize():
        proto.type.CopyFrom(stated)
    _write_notes(proto, source)


def _write_notes(proto: Any, source: Module | Graph | Node | Value | Output) -> None:
    if source.doc_string:
        proto.doc_string = source.doc_string
    if metadata := peek(source, "metadata"):
        for key, value in metadata.items():
            proto.metadata_props.add(key=key, value=value)


def _write_opsets(proto: Any, opsets: Mapping[str, int]) -> None:
    for domain, version in opsets.items():
        proto.opset_import.add(domain=domain, version=version)
