"""Reading sizes from the inputs that a part of a model has anyway.

An exporter takes the batch from `Shape(input_ids)[0]` and uses it to the last layer, so the later
layers seem to need `input_ids`. Inference shows that this size is also `Shape(hidden)[0]`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from onnxpass import (
    Builder,
    Context,
    Dim,
    DType,
    Model,
    RunError,
    Runner,
    TensorType,
    Type,
    Value,
    dims,
    ops,
)
from onnxpass_passes.common.lookup import ancestors
from onnxpass_passes.common.values import producer

_Place = tuple[Value, int]
"""A tensor and one of its axes."""


def is_size(value: Value) -> bool:
    """Whether `value` measures a tensor, and so does not depend on its data."""
    return producer(value, "Shape", "Size") is not None


def needed_for_data(model: Model) -> set[Value]:
    """The values whose data can reach an output, and not just their shapes."""
    return ancestors((output.value for output in model.graph.outputs), is_size)


def read_sizes_from(model: Model, sources: Iterable[tuple[Value, Value]]) -> None:
    """Take sizes from `sources` instead of from tensors that are needed for nothing else.

    Each source is a tensor, and the input that stands for it.
    """
    places, needed = _places(sources), needed_for_data(model)
    unwanted: set[Value] = set()
    found: dict[Value, tuple[Dim, ...]] = {}
    for node in model.graph.nodes:
        for value in node.results:
            if is_size(value):
                is_unwanted = node.operands[0] not in needed
            else:
                is_unwanted = not unwanted.isdisjoint(node.operands)
            if not is_unwanted:
                continue
            sizes = value.elements if value.dtype is DType.INT64 and value.rank in (0, 1) else None
            if sizes is not None and all(isinstance(size, int) or size in places for size in sizes):
                found[value] = sizes
            else:
                unwanted.add(value)  # A part of it may still be known.
    scalars = {value for value in found if value.rank == 0}
    b = Builder(model)
    for value, sizes in found.items():
        value.replace_uses(_measured(b, sizes, places, is_scalar=value in scalars))


def with_input_dims(
    model: Model, context: Context, types: Mapping[Value, Type]
) -> dict[Value, Type]:
    """`types`, with the name of an input's dim on each further axis that has that size.

    Inference loses the length of a residual stream, as it cannot prove that each term has it. But
    what `seq` is broadcast to is `seq`, unless `seq` is 1. That one case is settled by a run.
    """
    named = {dim for value in model.graph.inputs for dim in _plain_dims(value)}
    candidates: dict[Dim, list[_Place]] = {}
    shapes = {v: list(k.shape) for v, k in types.items() if isinstance(k, TensorType) and k.shape}
    for value, shape in shapes.items():
        for axis, dim in enumerate(shape):
            if not isinstance(dim, int) and dim not in named:
                found = named.intersection(_broadcast_from(value, axis))
                if len(found) == 1:
                    candidates.setdefault(found.pop(), []).append((value, axis))
    if not candidates:
        return dict(types)
    runner = Runner(model, context.runtime.reference)
    for dim, places in candidates.items():
        with contextlib.suppress(RunError):
            [feeds] = runner.usable_feeds((), {str(dim): 1}, count=1)
            arrays = runner.fetch(feeds, [value for value, _ in places])
            for (value, axis), array in zip(places, arrays, strict=True):
                if array.shape[axis] == 1:
                    shapes[value][axis] = dim
    return {
        value: replace(kind, shape=tuple(shapes[value]))
        if isinstance(kind, TensorType) and value in shapes
        else kind
        for value, kind in types.items()
    }


def _plain_dims(value: Value) -> list[Dim]:
    if value.shape is None:
        return []
    return [dim for dim in value.shape if dims.is_named(dim) and dims.leaves(dim) == {dim}]


def _broadcast_from(value: Value, axis: int) -> Iterator[Dim]:
    """The sizes of the earlier axes that become this one unchanged, or by broadcasting."""
    pending = [(value, axis)]
    seen = set(pending)
    while pending:
        value, axis = pending.pop()
        if value.shape is not None:
            yield value.shape[axis]
        node = value.producer
        rule = ops.axis_rule(node) if node else None
        found = rule.of_result(node.outputs.index(value), axis) if node and rule else None
        if node and found and not (found.resized or found.stated):
            sources = ((node.inputs[slot], source) for slot, source in found.operands.items())
            unseen = [(v, source) for v, source in sources if v and (v, source) not in seen]
            seen.update(unseen)
            pending += unseen


def _places(sources: Iterable[tuple[Value, Value]]) -> dict[Dim, _Place]:
    places: dict[Dim, _Place] = {}
    for original, source in sources:
        for shape in filter(None, (original.shape, source.shape)):
            for axis, dim in enumerate(shape):
                places.setdefault(dim, (source, axis))
    return places


def _measured(
    b: Builder, sizes: tuple[Dim, ...], places: Mapping[Dim, _Place], *, is_scalar: bool
) -> Value:
    if all(isinstance(size, int) for size in sizes):
        return b.constant(np.array(sizes[0] if is_scalar else sizes, np.int64))
    parts = []
    for size in sizes:
        if isinstance(size, int):
            parts.append(b.constant([size]))
        else:
            source, axis = places[size]
            parts.append(b.Gather(b.Shape(source), axis if is_scalar else [axis]))
    return parts[0] if len(parts) == 1 else b.Concat(*parts, axis=0)
