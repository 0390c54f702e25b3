"""A dynamic batch for a model whose rows cannot be proven apart: running it once for each row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxpass import (
    Builder,
    Dim,
    Model,
    Node,
    Output,
    Shape,
    TensorType,
    Value,
    dims,
    ops,
    remove_if_unused,
)
from onnxpass.ops import Trait
from onnxpass_passes.common.shapes import known_shape
from onnxpass_passes.edit.dynamic.frozen import FrozenFacts
from onnxpass_passes.edit.dynamic.layouts import NotFollowedError
from onnxpass_passes.edit.dynamic.propagation import Propagation
from onnxpass_passes.edit.dynamic.selection import NewDim, declared_dims


def plan_rows(model: Model, frozen: FrozenFacts, batch: NewDim) -> dict[str, int | None]:
    """For each output, the unit axis to stack its rows on, or None for a new first axis.

    Raises:
        NotFollowedError: If the rows of some output cannot be stacked.
    """
    if len({name for name, _ in batch.axes}) < len(batch.axes):
        raise NotFollowedError(batch.values(model)[0][0], "pairs each row with the others")
    propagation = Propagation(model, frozen, batch, ())
    propagation.follow_all()
    sized_by_data = _sized_by_data(model, frozen, batch)
    places = {}
    for output in model.graph.outputs:
        shape = _row_shape(output, frozen.shapes[output.value])
        if output.value in sized_by_data and not _states_its_size(model, output, sized_by_data):
            raise NotFollowedError(
                sized_by_data[output.value],
                f"gives each row of output {output.name!r} a size of its own, so that the rows "
                "cannot be stacked",
                "Cut the model before that node, and select in each row afterwards; add_nms does "
                "that for a detector.",
            )
        layouts = propagation.layouts(output.value)
        followed = [axis for axis, layout in enumerate(layouts) if layout.has_batch]
        candidates = [*followed, *(axis for _, axis in batch.axes), 0]
        places[output.name] = next(
            (a for a in candidates if a < len(shape) and shape[a] == 1), None
        )
    return places


def scan_rows(model: Model, batch: NewDim, places: Mapping[str, int | None]) -> None:
    """Wrap a model of batch 1 in a Scan, which stacks the rows of each output at its place."""
    graph, b, axes = model.graph, Builder(model), dict(batch.values(model))
    body, rows, nodes, old = b.body("row"), {}, graph.nodes, graph.outputs
    for value, axis in axes.items():
        shape = list(known_shape(value))
        del shape[axis]
        row = body.input(f"{value.name}_row", value.dtype, shape)
        rows[value] = body.Unsqueeze(row, axes=[axis])
    copies = body.copy(nodes, rows)
    for output in old:
        result, place = copies.get(output.value, output.value), places[output.name]
        row = body.Identity(result) if place is None else body.Squeeze(result, axes=[place])
        body.output(row, f"{output.name}_row")
    batch.declare(model)
    # The Scan's own axes stay 0, because onnxruntime crashes when it transposes an empty tensor.
    inputs = [_moved(b, value, axis, 0, len(known_shape(value))) for value, axis in axes.items()]
    scan = b.node("Scan", *inputs, body=body.graph, num_scan_inputs=len(axes), outputs=len(places))
    for slot, (output, value) in enumerate(zip(old, scan.results, strict=True)):
        place, rank = places[output.name], len(_row_shape(output, output.value.shape))
        if place is None:
            kind = TensorType.of(output.value.dtype or value.dtype, [None] * (rank + 1))
            output = replace(output, declared=kind.to_proto())
        graph.set_output(slot, replace(output, value=_moved(b, value, 0, place or 0, rank)))
    remove_if_unused(output.value for output in old)


def _moved(b: Builder, value: Value, source: int, target: int, rank: int) -> Value:
    if source == target:
        return value
    perm = [axis for axis in range(rank) if axis != source]
    perm.insert(target, source)
    return b.Transpose(value, perm=perm)


def _row_shape(output: Output, inferred: Shape | None) -> Sequence[Dim | str | None]:
    """What is inferred of an output's shape, completed by what the model states."""
    stated = declared_dims(output.declared)
    if inferred is None:
        if not isinstance(output.type, TensorType) or output.type.shape is None:
            raise NotFollowedError(output.value, "is no tensor of known rank, so it has no rows")
        return stated
    if len(stated) != len(inferred):
        return inferred
    return [dim if isinstance(dim, int) else own for dim, own in zip(inferred, stated, strict=True)]


def _sized_by_data(model: Model, frozen: FrozenFacts, batch: NewDim) -> dict[Value, Node]:
    """The tensors whose shape may differ from row to row, each with the node that causes that."""
    varying = {value for value, _ in batch.values(model)}
    found: dict[Value, Node] = {}
    for node in frozen.nodes:
        cause = next((found[value] for value in node.dependencies if value in found), None)
        is_varying = ops.has(node, Trait.RANDOM) or not varying.isdisjoint(node.dependencies)
        if not is_varying or (node.is_op("Shape", "Size") and not cause):
            continue
        varying.update(node.results)
        rule = frozen.rules[node]
        # An operand that no axis passes through is a setting, such as the limit of a Range.
        data = {slot for axis in rule for slot in axis.operands} if rule else set()
        is_set_by_data = any(v in varying for s, v in enumerate(node.inputs) if s not in data)
        if cause is None and (
            rule is None or is_set_by_data or ops.has(node, Trait.DATA_DEPENDENT)
        ):
            cause = node
        for value in node.results:
            if cause and not _follows_from_shapes(frozen, node, value, found):
                found[value] = cause
    return found


def _follows_from_shapes(
    frozen: FrozenFacts, node: Node, value: Value, unsure: Mapping[Value, Node]
) -> bool:
    """Whether each size of `value` is made of named dims, or of sizes that all rows share."""
    shapes = (frozen.shapes.get(v) for v in node.dependencies if v not in unsure)
    shared = {leaf for shape in shapes if shape for dim in shape for leaf in dims.leaves(dim)}
    shape = frozen.shapes[value]
    leaves = (leaf for dim in shape or () for leaf in dims.leaves(dim))
    return shape is not None and all(dims.is_named(leaf) or leaf in shared for leaf in leaves)


def _states_its_size(model: Model, output: Output, causes: Mapping[Value, Node]) -> bool:
    """Where only an op that is not understood leaves the size open, the model's word is taken."""
    cause = causes[output.value]
    inner = (inner for body in cause.bodies for inner in body.walk())
    if any(ops.has(node, Trait.DATA_DEPENDENT) for node in (cause, *inner)):
        return False
    names = {dim for value in model.graph.inputs for dim in declared_dims(value.declared) if dim}
    stated = declared_dims(output.declared)
    return bool(stated) and all(isinstance(dim, int) or dim in names for dim in stated)
