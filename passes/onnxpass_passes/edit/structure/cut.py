"""Keeping a part of the graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from onnxpass import (
    Context,
    Contract,
    Edit,
    Model,
    Node,
    PassError,
    UsageError,
    Value,
    remove_if_unused,
)
from onnxpass_passes.cleanup import EliminateDeadNodes
from onnxpass_passes.common.contracts import SameTensors
from onnxpass_passes.common.interface import boundary_types, new_outputs, public_names, unused_name
from onnxpass_passes.common.lookup import Lookup, dependents, is_inner, outermost
from onnxpass_passes.edit.faults import readers_checked
from onnxpass_passes.edit.nodes import chosen_nodes
from onnxpass_passes.edit.splices import Splice, Spliced
from onnxpass_passes.edit.structure.sizes import read_sizes_from


@dataclass(frozen=True)
class Cut(Edit):
    """Keep the part of the graph between some tensors, which become its inputs and outputs.

    Original inputs that the part still needs, such as a mask, stay after the new ones.
    """

    inputs: tuple[str, ...] = ()
    """Tensors, or nodes for what they read. By default, the original inputs."""
    outputs: tuple[str, ...] = ()
    """Tensors, or nodes for their results. By default, the original outputs."""

    def apply(self, model: Model, context: Context) -> Contract:
        if not (self.inputs or self.outputs):
            raise UsageError("cut needs inputs or outputs")
        graph, lookup = model.graph, Lookup(model)
        starts = _starts(model, lookup, self.inputs)
        types = boundary_types(model, context, starts.values())
        if ends := _ends(model, lookup, self.outputs):
            graph.set_outputs(new_outputs(model, context, ends))
        expected = {output.name: output.value for output in graph.outputs}
        inputs = {}
        for name, value in starts.items():
            inputs[value] = value if value.is_input else graph.add_input(name, types[value])
            value.replace_uses(inputs[value])
        added = {old: new for old, new in inputs.items() if new is not old}
        if added:
            read_sizes_from(model, added.items())
        context.run(EliminateDeadNodes())
        for value in inputs.values():
            if not value.user_count:
                raise PassError(f"the outputs do not need {value.name!r}, so it cannot be an input")
        named = set(inputs.values())
        others = [value for value in graph.inputs if value.user_count and value not in named]
        graph.set_inputs([*inputs.values(), *others])
        if starts and others:
            context.note(f"still needed: {', '.join(repr(value.name) for value in others)}")
        return SameTensors(expected, {new.name: old for old, new in added.items()})


@dataclass(frozen=True)
class DropLast(Edit):
    """Drop the last nodes, in the order of the file. The tensors at the edge become outputs."""

    count: int
    """How many nodes to drop. Constant nodes do not count."""

    def apply(self, model: Model, context: Context) -> Contract:
        nodes = [node for node in model.graph.nodes if not node.is_op("Constant")]
        if not 0 < self.count < len(nodes):
            raise UsageError(
                f"count must be from 1 to {len(nodes) - 1}: the model has {len(nodes)} nodes"
            )
        return _drop(model, context, nodes[-self.count :])


@dataclass(frozen=True)
class RemoveNodes(Edit):
    """Remove nodes by name or op type."""

    names: tuple[str, ...] = ()
    """Names of nodes, or of their results."""
    op_types: tuple[str, ...] = ()
    """Op types, all of whose nodes go."""
    mode: Literal["bypass", "drop"] = "bypass"
    """With bypass, readers get the node's input. With drop, they go too, and the edge is output."""

    def apply(self, model: Model, context: Context) -> Contract:
        if not (self.names or self.op_types):
            raise UsageError("remove_nodes needs names or op_types")
        nodes = chosen_nodes(model, context, self.names, self.op_types)
        if self.mode == "drop":
            gone = dependents(map(outermost, nodes))
            return _drop(model, context, [node for node in model.graph.nodes if node in gone])
        return _bypass(model, context, nodes)


def _starts(model: Model, lookup: Lookup, patterns: Iterable[str]) -> dict[str, Value]:
    """The tensors that become inputs, by their names as such."""
    found = [item for pattern in patterns for item in lookup.tensors_or_nodes(pattern, _can_start)]
    varying = dependents(model.graph.inputs)
    values: list[Value] = []
    for item in found:
        values += [item] if isinstance(item, Value) else filter(varying.__contains__, item.operands)
    starts: dict[str, Value] = {}
    for value in dict.fromkeys(values):
        starts[unused_name(value.name, starts)] = value
    return starts


def _can_start(value: Value) -> bool:
    return is_inner(value) or (value.is_input and value.graph.parent is None)


def _ends(model: Model, lookup: Lookup, patterns: Collection[str]) -> dict[str, Value]:
    """The tensors that become outputs, by their names as such."""
    outputs = {output.name: output.value for output in model.graph.outputs}
    found = {p: lookup.results(p, is_inner) for p in patterns if p not in outputs}
    named = public_names(model, (value for values in found.values() for value in values))
    names = {value: name for name, value in named.items()}
    ends: dict[str, Value] = {}
    for pattern in patterns:
        if pattern in outputs:
            ends[pattern] = outputs[pattern]
        else:
            ends |= {names[value]: value for value in found[pattern]}
    return ends


def _drop(model: Model, context: Context, nodes: Collection[Node]) -> Contract:
    graph, gone, varying = model.graph, set(nodes), dependents(model.graph.inputs)
    edge = [v for node in nodes for v in node.dependencies if v.producer and v.producer not in gone]
    edge = [value for value in edge if value in varying] or [v for v in edge if not v.constant]
    kept = [output for output in graph.outputs if output.value.producer not in gone]
    returned = {output.value for output in kept}
    fresh = public_names(model, (value for value in edge if value not in returned))
    outputs = [*kept, *new_outputs(model, context, fresh)]
    if not outputs:
        raise PassError("nothing would be left of the model")
    graph.set_outputs(outputs)
    context.run(EliminateDeadNodes())
    return SameTensors({output.name: output.value for output in outputs})


def _bypass(model: Model, context: Context, nodes: list[Node]) -> Contract:
    effective = [
        n for n in nodes if not (n.is_op("Dropout", "Identity") and model.is_deterministic(n))
    ]
    splices = [Splice([node.output], [_passed_on(node)], list) for node in effective]
    contract = Spliced(model, context, splices, "what is removed") if splices else Contract()
    with readers_checked(model, (node.output for node in nodes), 'Use replace, or mode="drop".'):
        for node in nodes:
            if needed := [value for value in node.results[1:] if value.user_count]:
                raise PassError(
                    f"{node} cannot be bypassed: {needed[0].users[0]} reads its other result"
                )
            if node.alive:
                node.output.replace_uses(_passed_on(node))
                remove_if_unused(node.results)
    return contract


def _passed_on(node: Node) -> Value:
    data = [value for value in node.operands if value.constant is None] or node.operands
    if not data:
        raise PassError(f"{node} has no input to pass on. Use replace.")
    return data[0]
