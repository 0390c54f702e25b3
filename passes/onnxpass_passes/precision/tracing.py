"""Reading the inner tensors of a running model, those of subgraphs included.

A runtime returns only tensors of the main graph. So a tensor of a subgraph is flattened, and it
and its shape are handed outwards as further outputs: an If gives an empty vector from its other
branch, a Loop appends to a vector that it carries, and a Scan stacks. What arrives is cut up again
by the shapes, which gives one array for each time that the subgraph ran.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxpass import (
    Array,
    Builder,
    DType,
    Feeds,
    Graph,
    Model,
    Node,
    Output,
    Runner,
    Runtime,
    TensorType,
    Value,
)


class Tracer:
    """A snapshot of a model that returns float32 `values` of it. The model stays as it is."""

    def __init__(self, model: Model, values: Sequence[Value], runtime: Runtime) -> None:
        values = list(dict.fromkeys(values))
        self._outer = [value for value in values if value.graph is model.graph]
        self._inner = [v for v in values if v.graph is not model.graph and is_traceable(v.graph)]
        checkpoint = model.checkpoint()
        try:
            # Rebuilding a node replaces its results, which an Identity outlives.
            taps = [Builder(model).Identity(value) for value in self._outer]
            vectors = [part for value in self._inner for part in _flattened(value)]
            self._fetched = taps + _hand_outwards(model.graph, vectors)
            self._runner = Runner(model, runtime)
        finally:
            checkpoint.rollback()

    def run(self, feeds: Feeds) -> dict[Value, list[Array]]:
        """What each value held, once for each time that it was computed."""
        arrays = iter(self._runner.fetch(feeds, self._fetched) if self._fetched else ())
        found = {value: [next(arrays)] for value in self._outer}
        return found | {value: _cut_up(next(arrays), next(arrays)) for value in self._inner}


def is_traceable(graph: Graph) -> bool:
    """Whether only If, Loop and Scan nodes lie between this graph and the main one."""
    while owner := graph.owner:
        if not owner.is_op("If", "Loop", "Scan") or graph.opsets[""] < 9:
            return False
        graph = owner.graph
    return graph is graph.module.graph


def _flattened(value: Value) -> list[tuple[Value, DType]]:
    """The elements, and the rank followed by the dims."""
    b = Builder(value.graph)
    shape = b.Shape(value)
    dims = b.Concat(b.Shape(shape), shape, axis=0)
    return [(b.Reshape(value, [-1]), DType.FLOAT32), (dims, DType.INT64)]


def _cut_up(elements: Array, shapes: Array) -> list[Array]:
    arrays = []
    while shapes.size:
        shape, shapes = np.split(shapes[1:], [shapes[0]])
        part, elements = np.split(elements, [math.prod(shape)])
        arrays.append(part.reshape(shape))
    return arrays


def _hand_outwards(main: Graph, vectors: list[tuple[Value, DType]]) -> list[Value]:
    """For each vector of a subgraph, one of the main graph that holds all that it ever held."""
    values = [value for value, _ in vectors]
    owners = [scope.owner for scope in main.scopes() if scope.owner]
    places: dict[Node | None, list[int]] = defaultdict(list)
    for index, value in enumerate(values):
        places[value.graph.owner].append(index)
    for owner in dict.fromkeys(reversed(owners)):  # Inner nodes come first.
        if indices := places.pop(owner, None):
            results = _with_outputs(owner, [(values[i], vectors[i][1]) for i in indices])
            for index, result in zip(indices, results, strict=True):
                values[index] = result
            places[owner.graph.owner] += indices
    return values


def _with_outputs(owner: Node, vectors: list[tuple[Value, DType]]) -> list[Value]:
    """Replace an If, Loop or Scan by one that also returns these vectors of its bodies."""
    b, inputs, settings = Builder(owner.graph), list(owner.inputs), dict(owner.attributes)
    # A Loop returns what it carries before what it stacks.
    position = owner.input_count - 2 if owner.is_op("Loop") else owner.output_count
    for body in owner.bodies:
        inner, outputs = Builder(body), list(body.outputs)
        added = []
        for value, dtype in vectors:
            empty, vector_type = np.zeros(0, dtype.numpy), TensorType.of(dtype, [None])
            if owner.is_op("Loop"):
                inputs.append(b.constant(empty))
                value = inner.Concat(body.add_input("trace", vector_type), value, axis=0)
            elif value.graph is not body:
                value = inner.Identity(empty)
            added.append(Output(f"trace_{value.id}", value, vector_type.to_proto()))
        start = position + 1 if owner.is_op("Loop") else len(outputs)
        body.set_outputs([*outputs[:start], *added, *outputs[start:]])
    for name, setting in owner.attributes.items():
        if isinstance(setting, Graph):
            settings[name] = _copy_body(b, setting)
        elif name.startswith("scan_output"):
            settings[name] = (*setting, *[0] * len(vectors))
    count = owner.output_count + len(vectors)
    results = b.node(owner.op_type, *inputs, outputs=count, **settings).results
    end = position + len(vectors)
    for old, new in zip(owner.outputs, results[:position] + results[end:], strict=True):
        if old:
            old.replace_uses(new)
    owner.graph.remove_node(owner)
    return [b.Reshape(result, [-1]) for result in results[position:end]]


def _copy_body(b: Builder, source: Graph) -> Graph:
    body = b.body(source.name)
    for value in source.inputs:
        body.graph.add_input(value.name).declared = value.declared
    results = zip(source.outputs, body.inline(source, body.graph.inputs), strict=True)
    body.graph.set_outputs([replace(output, value=value) for output, value in results])
    return body.graph
