"""Replacing calls of a model's local functions by their bodies."""

from __future__ import annotations

from dataclasses import dataclass

import onnx

from onnxpass import Builder, Context, Function, Graph, Model, Node, Pass
from onnxpass_passes.cleanup.dead_nodes import EliminateDeadNodes

_MAX_NODES = 1_000_000


@dataclass(frozen=True)
class InlineFunctions(Pass):
    """Replace each call of a local function by the function's body, and drop the function.

    A call stays if the function uses another version of some op than the model does. Nothing is
    inlined if that would make over a million nodes.
    """

    def run(self, model: Model, context: Context) -> None:
        if not model.functions:
            return
        if (count := _expanded_size(model)) > _MAX_NODES:
            context.warn(f"functions were not inlined, because that would make {count:,} nodes")
            return
        domains = {function.domain for function in model.functions.values()} - {""}
        pending = [node for node in model.graph.walk() if model.callee(node)]
        obstacles: dict[tuple[str, str, str], str | None] = {}
        while pending:
            call = pending.pop()
            function = model.callee(call)
            if function is None or not call.alive:
                continue
            if function.key not in obstacles:
                obstacles[function.key] = _obstacle(function, model)
                if obstacle := obstacles[function.key]:
                    context.note(f"the function {function.name} was not inlined: {obstacle}")
            if not obstacles[function.key]:
                pending += _inline(call, function, model)
        context.run(EliminateDeadNodes())
        unused = domains - {node.domain for node in model.walk()}
        if unused & model.opsets.keys():
            model.opsets = {name: v for name, v in model.opsets.items() if name not in unused}


def _inline(call: Node, function: Function, model: Model) -> list[Node]:
    """Put the function's body in place of `call`, and return the new nodes."""
    inputs = [*call.inputs, *[None] * len(function.graph.inputs)]
    omitted = (v for v, given in zip(function.graph.inputs, inputs, strict=False) if given is None)
    if call.input_count > len(function.graph.inputs) or any(v.is_output for v in omitted):
        return []
    if call.output_count > len(function.graph.outputs):
        return []
    if function.graph.opsets.keys() - model.opsets.keys():
        model.opsets = {**function.graph.opsets, **model.opsets}
    before = model.checkpoint()
    attributes = {**dict(function.defaults), **call.attributes}
    results = Builder(call.graph).inline(function.graph, call.inputs, attributes)
    made = before.touched_nodes
    for old, new in zip(call.outputs, results, strict=False):
        if old is not None:
            if new.id > call.id and new not in call.operands:
                new.name = old.name
            old.replace_uses(new)
    call.graph.remove_node(call)
    return [node for node in made if not node.is_return]


def _obstacle(function: Function, model: Model) -> str | None:
    """Why the function's nodes would mean something else in the main graph."""
    if onnx.defs.has(function.name, function.domain):
        return "a standard op has the same name"
    for node in function.graph.walk():
        own = function.graph.opsets.get(node.domain)
        outer = model.opsets.get(node.domain, own)
        if own == outer or outer is None or model.callee(node):
            continue
        known = node.signature
        exists = known is not None and onnx.defs.has(node.op_type, outer, node.domain)
        there = onnx.defs.get_schema(node.op_type, outer, node.domain) if exists else None
        if known is None or there is None or there.since_version != known.schema.since_version:
            return f"its {node.op_type} is of opset {own}, and the model has opset {outer}"
    return None


def _expanded_size(model: Model) -> int:
    """The number of nodes in the main graph once every call is inlined."""
    sizes: dict[Graph, int] = {}
    for graph in (*(function.graph for function in model.called_functions()), model.graph):
        callees = map(model.callee, graph.walk())
        sizes[graph] = sum(max(sizes[callee.graph], 1) if callee else 1 for callee in callees)
    return sizes[model.graph]
