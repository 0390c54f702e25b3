"""Skipping the padded tokens of a batch, where they are proven to reach no output.

`readers` finds the tensors of which only some tokens are read. The model itself then works out
which tokens those are, gathers them into one matrix, and runs the per-token layers on that. Where
an attention needs the whole batch again, a skipped token takes a copy of a computed one:

    needed   1 1 0      rows of the matrix   0 1 .      row that each token takes   0 1 1
             0 1 0                           . 2 .                                  2 2 2
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxpass import Builder, Context, DType, Model, Node, Pass, Use, Value, remove_if_unused
from onnxpass_passes.common.attention import Attention
from onnxpass_passes.common.lookup import dependents
from onnxpass_passes.common.shapes import known_shape
from onnxpass_passes.common.slices import slice_ranges
from onnxpass_passes.fuse import FuseGemm
from onnxpass_passes.speed.transformer.readers import find_partly_read
from onnxpass_passes.speed.transformer.tokens import (
    TokenGrid,
    from_first_product,
    is_per_token,
    run_on_rows,
)

_NEGLIGIBLE = -1e30
"""A key whose mask is this far below its row's greatest gets a weight of exactly 0."""


@dataclass(frozen=True)
class SkipPadding(Pass):
    """Compute only the tokens that reach an output, in a classifier or before masked pooling.

    Which tokens those are is read from the attention mask as the model runs, so any mask is right:
    holes, left padding, or a row of zeros. Masks must add the lowest float or minus infinity;
    behind a mask of -10000 a token might still be seen, and is computed.
    """

    def run(self, model: Model, context: Context) -> None:
        if model.opset < 11:
            return
        attentions = {
            node: attention
            for node in model.graph.nodes
            if (attention := Attention.ending_at(node)) and attention.mask is not None
        }
        for grid in dict.fromkeys(map(_grid_of_keys, attentions.values())):
            if _skip_unread_tokens(model, grid, attentions):
                context.run(FuseGemm())
                return


def _grid_of_keys(attention: Attention) -> TokenGrid:
    batch, _, length, _ = known_shape(attention.values)
    return TokenGrid(batch, length)


def _skip_unread_tokens(
    model: Model, grid: TokenGrid, attentions: Mapping[Node, Attention]
) -> bool:
    """Rewrite the layers on `grid`, and say whether that was possible."""
    order = model.graph.nodes
    partly_read = find_partly_read(order, grid, attentions)
    layers = from_first_product(
        [node for node in order if is_per_token(node, grid) and node.output in partly_read.values]
    )
    downstream = dependents(layers)
    readers = [reader for reader in partly_read.readers if reader.node in downstream]
    # Without a last reader that picks, only the first layer's keys and values would be spared.
    if all(reader.node in attentions for reader in readers):
        return False
    b, start = Builder(model), model.checkpoint()
    needed = _needed_tokens(b, next(iter(layers)).operands[0], readers, attentions)
    if needed in dependents(layers):  # A mask that these layers compute comes too late.
        start.rollback()
        return False
    taken = b.Gather(b.NonZero(b.Flatten(needed, axis=2)), 0)
    places = _row_of_each_token(b, needed)
    run_on_rows(
        layers,
        grid,
        pack=lambda value: b.Gather(b.Flatten(value, axis=2), taken),
        unpack=lambda rows: b.Gather(rows, places),
    )
    remove_if_unused([places, taken])
    return True


def _needed_tokens(
    b: Builder, first_input: Value, readers: Sequence[Use], attentions: Mapping[Node, Attention]
) -> Value:
    """For each token of [batch, length], whether it has to be computed."""
    # A token that is not finite spoils its sequence even behind a mask.
    sums = b.ReduceSum(first_input, axes=[2], keepdims=0)
    parts = [b.IsNaN(b.Sub(sums, sums))]
    masks = dict.fromkeys(attentions[node].mask for node, _ in readers if node in attentions)
    parts += (_visible_keys(b, mask) for mask in masks if mask)
    positions = b.Range(0, b.Gather(b.Shape(first_input), 1), 1)
    parts += (_tokens_read(b, use, positions) for use in readers if use.node not in attentions)
    if not masks:
        # Each sequence needs a token to lend to its skipped ones. An attention always sees one.
        parts.append(b.Equal(positions, 0))
    return functools.reduce(b.Or, parts)


def _tokens_read(b: Builder, reader: Use, positions: Value) -> Value:
    """Whether a Gather, Slice, Where or Mul looks at each token."""
    node, slot = reader
    if node.is_op("Where"):
        condition = node.operands[0]
        return _any(b, condition if slot == 1 else b.Not(condition), axes=[2])
    if node.is_op("Mul"):
        return _any(b, b.Cast(node.operands[1 - slot], to=DType.BOOL), axes=[2])
    if ranges := slice_ranges(node):
        [(start, end, step)] = ranges.values()
        picked = b.Slice(positions, [start], [end], [0], [step])
    else:
        picked = b.Gather(positions, node.operands[1])
    return _any(b, b.Equal(b.Reshape(picked, [-1, 1]), positions), axes=[0])


def _visible_keys(b: Builder, mask: Value) -> Value:
    """Whether any head of any query gives each key a weight."""
    if missing := 4 - len(known_shape(mask)):
        mask = b.Unsqueeze(mask, axes=list(range(missing)))
    below_peak = b.Sub(mask, b.ReduceMax(mask, axes=[3], keepdims=1))
    return _any(b, b.Not(b.Less(below_peak, _NEGLIGIBLE)), axes=[1, 2])


def _row_of_each_token(b: Builder, needed: Value) -> Value:
    """A skipped token takes a row of its own sequence, so that sequences stay independent."""
    counts = b.Cast(needed, to=DType.INT64)
    first_rows = b.CumSum(b.ReduceSum(counts, axes=[1], keepdims=1), 0, exclusive=1)
    latest_rows = b.Add(first_rows, b.Sub(b.CumSum(counts, 1), 1))
    return b.Where(b.Less(latest_rows, first_rows), first_rows, latest_rows)


def _any(b: Builder, flags: Value, axes: list[int]) -> Value:
    total = b.ReduceSum(b.Cast(flags, to=DType.FLOAT32), axes=axes, keepdims=0)
    return b.Greater(total, 0)
