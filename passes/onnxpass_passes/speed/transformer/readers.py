"""Finding the tensors of which only some tokens are ever read.

The graph is walked backwards. A [batch, length, width] tensor is *partly read* if each of its uses
is one of these:

- a reader that looks at some tokens only: a Gather or Slice along the length, a product with a
  mask, or an attention's keys or values, of which the attention's mask hides some;
- work on each token alone, whose result is partly read in its turn.

In `Gather(Tanh(x @ w), 0, axis=1)`, the Gather is the reader and `x` is partly read. Such a tensor
may be wrong at every token that no reader looks at.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnxpass import DType, Node, Use, Value, ops
from onnxpass_passes.common.attention import Attention
from onnxpass_passes.common.slices import slice_ranges
from onnxpass_passes.common.values import axis_of, sole_user
from onnxpass_passes.speed.transformer.tokens import TokenGrid, grid_of, is_per_token

_BATCH, _LENGTH = 0, 1


class PartlyRead(NamedTuple):
    """The result of the analysis."""

    values: set[Value]
    readers: list[Use]
    """An attention is given by its last product."""


def find_partly_read(
    nodes: Sequence[Node], grid: TokenGrid, attentions: Mapping[Node, Attention]
) -> PartlyRead:
    """Analyse the tensors on `grid`, given a graph's nodes in order and its masked attentions."""
    analysis = _Analysis(grid, attentions)
    readers: list[Use] = []
    for value in (result for node in reversed(nodes) for result in node.results):
        if grid_of(value) != grid or value.dtype is not DType.FLOAT32:
            continue
        own: list[Use] = []
        for use in value.uses:
            found = analysis.readers_through(value, use)
            if found is None:
                break
            own += found
        else:
            analysis.partly_read.add(value)
            readers += own
    return PartlyRead(analysis.partly_read, list(dict.fromkeys(readers)))


class _Analysis:
    def __init__(self, grid: TokenGrid, attentions: Mapping[Node, Attention]) -> None:
        self.partly_read: set[Value] = set()
        self._grid = grid
        self._attended: dict[tuple[Value, int], Node] = {}
        """The attention that reads each tensor as keys or values, with its tokens on that axis."""
        for last, attention in attentions.items():
            self._attended[attention.keys, 3] = self._attended[attention.values, 2] = last

    def readers_through(self, value: Value, use: Use) -> list[Use] | None:
        """The readers that this use adds, or None if it may read every token."""
        node, slot = use
        if node.graph is not value.graph or node.is_return or node.has_references:
            return None
        if node.is_op("Shape"):
            return []
        if node.output in self.partly_read and is_per_token(node, self._grid):
            return []
        if _picks_tokens(node, slot) or _is_gated(value, node, slot):
            return [use]
        return self._readers_downstream(use)

    def _readers_downstream(self, use: Use) -> list[Use] | None:
        """Follow the tokens into the heads: to keys or values, or as queries out again."""
        axis = _LENGTH
        while True:
            value = use.node.output
            moved = _moved_axis(use, axis)
            if moved is None or _moved_axis(use, _BATCH) != _BATCH:
                return None
            if value in self.partly_read and moved == _LENGTH:
                return []
            following = _only_use(value)
            if following is None:
                return None
            if attention := self._attended.get((value, moved)):
                return [Use(attention, 1)]
            use, axis = following, moved


def _picks_tokens(node: Node, slot: int) -> bool:
    if slot != 0:
        return False
    if node.is_op("Gather"):
        return axis_of(node) == _LENGTH and node.operands[1].constant is not None
    ranges = slice_ranges(node)
    return ranges is not None and list(ranges) == [_LENGTH]


def _is_gated(value: Value, node: Node, slot: int) -> bool:
    """Whether `node` multiplies `value` by what may be a mask, or chooses it by a condition."""
    if not node.is_op("Mul", "Where") or node.output.shape != value.shape:
        return False
    gate = node.operands[0 if node.is_op("Where") else 1 - slot]
    return gate.rank == 3 and gate.constant is None


def _moved_axis(use: Use, axis: int) -> int | None:
    """Where an axis of the operand lies in the result, if each of its places is treated alone."""
    rule = ops.axis_rule(use.node)
    found = rule and rule.of_operand(use.slot, axis)
    if not found or 0 not in found.results:
        return None
    sources = ops.source_axes(use.node, found.results[0])
    return found.results[0] if sources and sources.get(use.slot) == axis else None


def _only_use(value: Value) -> Use | None:
    """The one use of `value`, where the guard `Where(IsNaN(value), 0, value)` counts as one."""
    uses = value.uses
    for test in (use for use in value.uses if use.node.is_op("IsNaN")):
        choice = sole_user(test.node.output, "Where")
        if choice is not None and value in choice.operands:
            uses.remove(test)
    if len(uses) != 1 or uses[0].node.is_return or uses[0].node.graph is not value.graph:
        return None
    return uses[0]
