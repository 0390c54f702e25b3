"""Exporters' idioms that hold a size for no reason, replaced by equals that do not."""

from __future__ import annotations

import numpy as np

from onnxpass import Builder, Node
from onnxpass_passes.common.values import END
from onnxpass_passes.edit.dynamic.frozen import FrozenFacts

RECURRENT = ("GRU", "LSTM", "RNN")
LENGTHS_SLOT = 4


def replace_idioms(b: Builder, frozen: FrozenFacts) -> None:
    """Replace each idiom in the main graph. The results stay the same at the frozen sizes."""
    for node in frozen.nodes:
        if node.is_op("ScatterND") and node.get("reduction", "none") == "none":
            _concatenate_assigned_slice(b, frozen, node)
        elif node.is_op(*RECURRENT):
            _drop_full_lengths(frozen, node)
        elif node.is_op("CastLike") and node.output.dtype:
            node.output.replace_uses(
                b.Cast(node.operands[0], to=node.output.dtype, **node.attributes)
            )
        elif node.is_op("Slice") and _cuts_only_unit_axes(frozen, node):
            node.output.replace_uses(node.operands[0])


def _concatenate_assigned_slice(b: Builder, frozen: FrozenFacts, node: Node) -> None:
    """`x[..., 2:4] = y` is exported with indices that count along every axis. It is a Concat."""
    data, indices, updates = node.operands
    shape, array = frozen.shapes[node.output], frozen.array(indices)
    if shape is None or array is None or not array.size or array.shape[-1] != array.ndim - 1:
        return
    offsets = array - np.moveaxis(np.indices(array.shape[:-1]), 0, -1)
    corner = offsets.reshape(-1, array.shape[-1])[0]
    axes = [axis for axis, size in enumerate(array.shape[:-1]) if size != shape[axis]]
    if len(axes) != 1 or (offsets != corner).any() or (corner < 0).any():
        return
    start = int(corner[axes[0]])
    stop = start + array.shape[axes[0]]
    before = [b.Slice(data, [0], [start], axes)] if start else []
    after = [b.Slice(data, [stop], [END], axes)] if stop != shape[axes[0]] else []
    node.output.replace_uses(b.Concat(*before, updates, *after, axis=axes[0]))


def _cuts_only_unit_axes(frozen: FrozenFacts, node: Node) -> bool:
    """`x[:1]` of a batch of 1 is all of it."""
    shape, rule = frozen.shapes[node.output], frozen.rules[node]
    if shape is None or rule is None or shape != frozen.shapes.get(node.operands[0]):
        return False
    return all(shape[axis.results[0]] == 1 for axis in rule if axis.resized)


def _drop_full_lengths(frozen: FrozenFacts, node: Node) -> None:
    """Sequence lengths that all equal the number of steps say nothing."""
    lengths, shape = frozen.array(node.input(LENGTHS_SLOT)), frozen.shapes.get(node.operands[0])
    if lengths is not None and shape and set(lengths.tolist()) == {shape[node.get("layout", 0)]}:
        node.set_input(LENGTHS_SLOT, None)
