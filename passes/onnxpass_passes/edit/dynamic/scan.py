"""A dynamic batch for any model: running it once for each row."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from onnxpass import Builder, Model, PassError, Value, remove_if_unused
from onnxpass_passes.edit.dynamic.flow import Flow
from onnxpass_passes.edit.dynamic.thaw import declare_dim


def scan_rows(model: Model, axes: Mapping[Value, int], name: str) -> dict[str, int | None]:
    """Wrap a model of batch 1 in a Scan, and say where each output has its rows."""
    graph, b = model.graph, Builder(model)
    marks, nodes = Flow(graph, axes, name, is_batch=True).marks, graph.nodes
    places: dict[str, int | None] = {}
    for output in graph.outputs:
        shape = output.value.shape or getattr(output.type, "shape", None)
        if shape is None:
            raise PassError(f"output {output.name!r} is no tensor of known rank, so it has no rows")
        guesses = [mark.axis for mark in marks.get(output.value, ())] + [*axes.values(), 0]
        places[output.name] = next((a for a in guesses if shape[a : a + 1] == (1,)), None)
    body, rows = b.body("row"), {}
    for value, axis in axes.items():
        row_shape = [size for a, size in enumerate(value.shape or ()) if a != axis]
        rows[value] = body.Unsqueeze(
            body.input(f"{value.name}_row", value.dtype, row_shape), axes=[axis]
        )
    copies = body.copy(nodes, rows)
    for output in graph.outputs:
        result, place = copies.get(output.value, output.value), places[output.name]
        body.output(
            body.Identity(result) if place is None else body.Squeeze(result, axes=[place]),
            f"{output.name}_row",
        )
    for value, axis in axes.items():
        declare_dim(value, axis, name)
    scan = b.node(
        "Scan",
        *axes,
        body=body.graph,
        num_scan_inputs=len(axes),
        scan_input_axes=list(axes.values()),
        scan_output_axes=[place or 0 for place in places.values()],
        outputs=len(places),
    )
    old = graph.outputs
    pairs = zip(old, scan.results, strict=True)
    graph.set_outputs([replace(output, value=value) for output, value in pairs])
    remove_if_unused(output.value for output in old)
    return places
