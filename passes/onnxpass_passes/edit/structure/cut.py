"""Keeping a part of the graph."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from onnxpass import (
    Builder,
    Context,
    Contract,
    Edit,
    Model,
    Node,
    PassError,
    UsageError,
    Value,
    did_you_mean,
    remove_if_unused,
)
from onnxpass_passes.cleanup import EliminateDeadNodes
from onnxpass_passes.common.contracts import SameTensors, Spliced
from onnxpass_passes.common.interface import boundary_type, new_output
from onnxpass_passes.common.lookup import Lookup, dependents, outermost
from onnxpass_passes.edit.faults import readers_checked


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
        starts = list(
            dict.fromkeys(v for name in self.inputs for v in _starts(lookup, name, model))
        )
        types = {value: boundary_type(model, context, value) for value in starts}
        public = {output.name: output for output in graph.outputs}
        ends = [
            public.get(name) or new_output(model, context, value)
            for name in self.outputs
            for value in lookup.results(name)
        ]
        if ends:
            graph.set_outputs(list({output.name: output for output in ends}.values()))
        expected = {output.name: output.value for output in graph.outputs}
        inputs = {}
        for value in starts:
            inputs[value] = value if value.is_input else graph.add_input(value.name, types[value])
            value.replace_uses(inputs[value])
        _measure_new_inputs(model, [new for old, new in inputs.items() if new is not old])
        context.run(EliminateDeadNodes())
        for value in inputs.values():
            if not value.user_count:
                raise PassError(f"the outputs do not need {value.name!r}, so it cannot be an input")
        others = [v for v in graph.inputs if v.user_count and v not in inputs.values()]
        graph.set_inputs([*inputs.values(), *others])
        if starts and others:
            context.note(f"still needed: {', '.join(repr(value.name) for value in others)}")
        return SameTensors(
            expected, {new.name: old for old, new in inputs.items() if new is not old}
        )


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
        lookup, every = Lookup(model), list(model.graph.walk())
        for op_type in set(self.op_types) - (present := {node.op_type for node in every}):
            raise UsageError(f"the model has no {op_type} node.{did_you_mean(op_type, present)}")
        named = {lookup.node(name) for name in self.names}
        nodes = [node for node in every if node in named or node.op_type in self.op_types]
        if self.mode == "drop":
            gone = dependents(map(outermost, nodes))
            return _drop(model, context, [node for node in model.graph.nodes if node in gone])
        return _bypass(model, context, nodes)


def _starts(lookup: Lookup, name: str, model: Model) -> list[Value]:
    found = lookup.tensor_or_node(name)
    if isinstance(found, Value):
        return [found]
    varying = dependents(model.graph.inputs)
    return [value for value in found.operands if value in varying]


def _measure_new_inputs(model: Model, inputs: list[Value]) -> None:
    """Read sizes from the new inputs, where a part that is cut off would stay for them alone."""
    b, kept = Builder(model), dependents(inputs)
    places = {dim: (v, axis) for v in inputs for axis, dim in enumerate(v.shape or ())}
    for node in model.graph.nodes if inputs else ():
        sizes = node.output.elements if node.is_op("Shape") and node not in kept else None
        if sizes and all(isinstance(size, int) or size in places for size in sizes):
            parts = [
                b.constant([size])
                if isinstance(size, int)
                else b.Gather(b.Shape(places[size][0]), [places[size][1]])
                for size in sizes
            ]
            node.output.replace_uses(b.Concat(*parts, axis=0))


def _drop(model: Model, context: Context, nodes: Collection[Node]) -> Contract:
    graph, gone, varying = model.graph, set(nodes), dependents(model.graph.inputs)
    edge = [v for node in nodes for v in node.dependencies if v.producer and v.producer not in gone]
    edge = [value for value in edge if value in varying] or [v for v in edge if not v.constant]
    kept = [output for output in graph.outputs if output.value.producer not in gone]
    fresh = (v for v in dict.fromkeys(edge) if all(v is not output.value for output in kept))
    outputs = [*kept, *(new_output(model, context, value) for value in fresh)]
    if not outputs:
        raise PassError("nothing would be left of the model")
    graph.set_outputs(outputs)
    context.run(EliminateDeadNodes())
    return SameTensors({output.name: output.value for output in outputs})


def _bypass(model: Model, context: Context, nodes: list[Node]) -> Contract:
    effective = [
        n for n in nodes if not (n.is_op("Dropout", "Identity") and model.is_deterministic(n))
    ]
    contract = Contract()
    if len(effective) == 1:
        [node] = effective
        contract = Spliced(model, context, [node.output.uses], [_passed_on(node)], list)
    elif effective:
        changed = dependents(effective)
        contract = SameTensors(
            {o.name: o.value for o in model.graph.outputs if o.value not in changed}
        )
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
