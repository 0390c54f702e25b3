"""A model made of some nodes of another, to be run or converted by itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnxpass.ir.builder import Builder
from onnxpass.ir.graph import Graph, Node, Value
from onnxpass.ir.module import Function
from onnxpass.model import Model


def excerpt(
    nodes: Sequence[Node],
    outputs: Sequence[Value] | None = None,
    inputs: Sequence[Value] | None = None,
) -> Model:
    """A new model that holds copies of `nodes`, at their opsets, with the functions that they call.

    Args:
        nodes: Each comes after those that it reads.
        outputs: The values that become the outputs "out0", "out1" and so on. By default, the
            results of the last node.
        inputs: The values that become the inputs "in0", "in1" and so on, with their inferred types.
            All else that the nodes read must be constant. By default, just what is not, in the
            order in which it is first read.
    """
    outputs = nodes[-1].results if outputs is None else outputs
    source = (nodes[0] if nodes else outputs[0]).graph
    results = {value for node in nodes for value in node.results}
    read = dict.fromkeys(v for node in nodes for v in node.dependencies if v not in results)
    if inputs is None:
        inputs = [value for value in read if value.constant is None]
    model = Model()
    functions = source.module.called_functions(nodes)
    graphs = [*(body for node in nodes for body in node.bodies), *(f.graph for f in functions)]
    domains = {"", *(n.domain for n in nodes), *(n.domain for g in graphs for n in g.walk())}
    versions = {**source.module.opsets, **source.opsets}
    model.opsets = {**model.opsets, **{d: v for d, v in versions.items() if d in domains}}
    model.functions = {function.key: _copied(function, model) for function in functions}
    b = Builder(model)
    copies = {value: model.graph.add_input(f"in{i}", value.type) for i, value in enumerate(inputs)}
    for value in (*read, *outputs):
        if value not in copies and value not in results:
            copies[value] = b.constant(value.constant)
    copies = b.copy(nodes, copies)
    for index, value in enumerate(outputs):
        b.output(copies[value], f"out{index}")
    return model


def _copied(function: Function, model: Model) -> Function:
    graph = Graph(model, function.graph.name)
    graph.own_opsets = dict(function.graph.opsets)
    inputs = [graph.add_input(value.name) for value in function.graph.inputs]
    results = Builder(graph).inline(function.graph, inputs)
    pairs = zip(function.graph.outputs, results, strict=True)
    graph.set_outputs([replace(output, value=value) for output, value in pairs])
    return replace(function, graph=graph)
