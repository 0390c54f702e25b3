"""Skipping the padded tokens of a batch, where they are proven to reach no output."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from onnxpass import Builder, Context, DType, Model, Node, Pass, Value, remove_if_unused
from onnxpass_passes.common.attention import Attention
from onnxpass_passes.common.axes import source_axes
from onnxpass_passes.common.lookup import dependents
from onnxpass_passes.common.slices import slice_ranges
from onnxpass_passes.common.values import axis_of, sole_user
from onnxpass_passes.fuse import FuseGemm
from onnxpass_passes.speed.transformer.tokens import (
    Grid,
    from_first_product,
    grid_of,
    is_per_token,
    regrouped,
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
        nodes = model.graph.nodes if model.opset >= 11 else []
        blocks = {n: a for n in nodes if (a := Attention.ending_at(n)) and a.mask is not None}
        grids = (((a.values.shape or ())[0], (a.values.shape or ())[2]) for a in blocks.values())
        for grid in dict.fromkeys(grids):
            if _skip(model, _Demand(grid, blocks)):
                context.run(FuseGemm())
                return


@dataclass
class _Demand:
    """Which tensors may be wrong at the tokens that no `reader` looks at."""

    grid: Grid
    blocks: dict[Node, Attention]
    sparse: set[Value] = field(default_factory=set)
    readers: dict[tuple[Node, int], None] = field(default_factory=dict)
    """The nodes that read some tokens only, each with the slot at which it does."""

    def study(self, nodes: list[Node]) -> None:
        for value in (v for node in reversed(nodes) for v in node.results):
            if grid_of(value) == self.grid and value.dtype is DType.FLOAT32:
                found = [self._readers(value, node, slot) for node, slot in value.uses]
                if all(readers is not None for readers in found):
                    self.sparse.add(value)
                    self.readers.update((r, None) for readers in found for r in readers or ())

    def _readers(self, value: Value, node: Node, slot: int) -> list[tuple[Node, int]] | None:
        """Who picks tokens from `value` by way of this use, or None if all may be read."""
        if node.graph is not value.graph or node.is_return:
            return None
        if node.is_op("Shape") or (node.output in self.sparse and is_per_token(node, self.grid)):
            return []
        if slot == 0 and node.is_op("Gather") and axis_of(node) == 1:
            return [(node, 0)] if node.operands[1].constant else None
        if slot == 0 and (slice_ranges(node) or {}).keys() == {1}:
            return [(node, 0)]
        if node.is_op("Mul", "Where") and node.output.shape == value.shape:
            gate = node.operands[0 if node.is_op("Where") else 1 - slot]
            return [(node, slot)] if gate.rank == 3 and gate.constant is None else None
        return self._through_attention(value, node, slot)

    def _through_attention(
        self, value: Value, node: Node, slot: int
    ) -> list[tuple[Node, int]] | None:
        """Follow the token axis: to keys or values, or as queries to the attention's result."""
        axis, user = 1, node
        while True:
            for last, block in self.blocks.items():
                is_read = (value, axis) in ((block.keys, 3), (block.values, 2))
                if is_read and (block.keys.shape or ())[0] == self.grid[0]:
                    return [(last, 1)]
            shape = user.output.shape or ()
            if not shape or shape[0] != self.grid[0] or (source_axes(user, 0) or {}).get(slot) != 0:
                return None
            axes = (
                a for a in range(1, len(shape)) if (source_axes(user, a) or {}).get(slot) == axis
            )
            axis, value = next(axes, 0), user.output
            if value in self.sparse and axis == 1:
                return []
            following = sole_user(value)
            if following is None and value.user_count == 2:
                following = next((n for n in value.users if n.is_op("Where")), None)
                is_guard = any(
                    n.is_op("IsNaN") and n.output.users == [following] for n in value.users
                )
                following = following if is_guard else None
            if not axis or following is None or following.inputs.count(value) > 1:
                return None
            user, slot = following, following.inputs.index(value)


def _skip(model: Model, demand: _Demand) -> bool:
    order, grid = model.graph.nodes, demand.grid
    demand.study(order)
    nodes = from_first_product(
        [n for n in order if n.results and n.output in demand.sparse and is_per_token(n, grid)]
    )
    after = dependents(nodes)
    readers = [(node, slot) for node, slot in demand.readers if node in after]
    # Without a last reader that picks, only the first layer's keys and values would be spared.
    if all(node in demand.blocks for node, _ in readers):
        return False
    b, position = Builder(model), model.journal.position
    entry = next(v for v in next(iter(nodes)).operands if grid_of(v) == grid)
    needed = _needed_tokens(b, entry, readers, demand.blocks)
    if needed in dependents(nodes):
        model.journal.rollback(position)
        return False
    taken = b.Gather(b.NonZero(b.Flatten(needed, axis=2)), 0)
    # A skipped token borrows a computed one of its own row, so that rows stay independent.
    counts = b.Cast(needed, to=DType.INT64)
    row_starts = b.CumSum(b.ReduceSum(counts, axes=[1], keepdims=1), 0, exclusive=1)
    places = b.Add(row_starts, b.Sub(b.CumSum(counts, 1), 1))
    places = b.Where(b.Less(places, row_starts), row_starts, places)
    regrouped(
        nodes,
        grid,
        lambda value: b.Gather(b.Flatten(value, axis=2), taken),
        lambda rows: b.Gather(rows, places),
    )
    remove_if_unused([places, taken])
    return True


def _needed_tokens(
    b: Builder, entry: Value, readers: list[tuple[Node, int]], blocks: dict[Node, Attention]
) -> Value:
    """For each [batch, length], whether any reader can see the token."""
    # A token that is not finite spoils its row even behind a mask, so it is computed.
    sums = b.ReduceSum(entry, axes=[2], keepdims=0)
    parts = [b.IsNaN(b.Sub(sums, sums))]
    places = b.Range(0, b.Gather(b.Shape(entry), 1), 1)
    masks = (blocks[node].mask for node, _ in readers if node in blocks)
    parts += (_visible_keys(b, mask) for mask in dict.fromkeys(masks) if mask)
    for node, slot in readers:
        if node.is_op("Gather", "Slice"):
            picked = b.like(node, b.Unsqueeze(places, axes=[0]), *node.inputs[1:]).output
            parts.append(_any(b, b.Equal(b.Reshape(picked, [-1, 1]), places), [0]))
        elif node.is_op("Where"):
            condition = node.operands[0]
            parts.append(_any(b, condition if slot == 1 else b.Not(condition), [2]))
        elif node.is_op("Mul"):
            parts.append(_any(b, b.Cast(node.operands[1 - slot], to=DType.BOOL), [2]))
    return functools.reduce(b.Or, parts)


def _visible_keys(b: Builder, mask: Value) -> Value:
    if missing := 4 - (mask.rank or 0):
        mask = b.Unsqueeze(mask, axes=list(range(missing)))
    below_peak = b.Sub(mask, b.ReduceMax(mask, axes=[3], keepdims=1))
    return _any(b, b.Not(b.Less(below_peak, _NEGLIGIBLE)), [1, 2])


def _any(b: Builder, flags: Value, axes: list[int]) -> Value:
    total = b.ReduceSum(b.Cast(flags, to=DType.FLOAT32), axes=axes, keepdims=0)
    return b.Greater(total, 0)
