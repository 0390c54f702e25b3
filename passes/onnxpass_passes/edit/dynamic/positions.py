"""Nodes that name positions along a length: Slice, Split, Gather and their kin.

`x[:, 0]` and `x[:, -1]` mean the same at every length. But an exporter may have turned `x[:, -1]`
into `x[:, 99]`, and `x[:, : n // 2]` into `x[:, :50]`. So a position is trusted only if it lies in
the half of the axis from whose end it is counted.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxpass import Array, Builder, Node, Value, dims
from onnxpass.ops import Places
from onnxpass_passes.common.values import END
from onnxpass_passes.edit.dynamic.idioms import LENGTHS_SLOT, RECURRENT
from onnxpass_passes.edit.dynamic.layouts import Layout, NotFollowedError, lengths_of
from onnxpass_passes.edit.dynamic.limits import Guess
from onnxpass_passes.edit.dynamic.propagation import Propagation

_INDEXING = ("Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND")
_FAR = 10**8
"""Exporters write "to the end" as any number this large."""


def check_positions(b: Builder, propagation: Propagation, node: Node) -> None:
    """Make sure that the positions which `node` names hold at other lengths.

    Raises:
        NotFollowedError: If one may have been computed from the frozen length.
    """
    rule = propagation.frozen.rules[node]
    limit_to_table(propagation, node, propagation.layouts(node.input(1)))
    for place, layout in enumerate(propagation.layouts(node.input(0))):
        axis = rule.of_operand(0, place) if rule else None
        if not layout.lengths or axis is None or axis.places is Places.INDEPENDENT:
            continue
        if node.is_op("Slice"):
            _check_slice(b, propagation, node, place, layout)
        elif node.is_op("Split") and node.get("split"):
            if node.input(1) not in propagation.measured:
                raise NotFollowedError(node, "cuts the axis into parts of fixed sizes")
        elif node.is_op(*_INDEXING, "ReverseSequence"):
            _check_indices(propagation, node, layout)
        elif node.is_op(*RECURRENT) and _baked(propagation, node.input(LENGTHS_SLOT)) is not None:
            raise NotFollowedError(node, "has fixed sequence lengths")


def limit_to_table(propagation: Propagation, node: Node, indices: Sequence[Layout]) -> None:
    """If `node` looks up the positions along a length in a table, the table's end is the limit."""
    counted = [layout.one_row for layout in indices if layout.lengths]
    if not node.is_op("Gather") or len(counted) != 1:
        return
    positions = propagation.frozen.array(node.operands[1])
    table = propagation.layouts(node.operands[0])
    if positions is not None and table and np.ptp(positions) + 1 == counted[0].frozen:
        rows = table[node.get("axis")].dim
        propagation.limits.require_at_least(node, rows - counted[0].dim, int(positions.min()))


def _check_indices(propagation: Propagation, node: Node, layout: Layout) -> None:
    indices = _baked(propagation, node.operands[1])
    if indices is None or not indices.size:
        return
    if not node.is_op("Gather"):
        raise NotFollowedError(node, "has fixed indices")
    for index in int(indices.min()), int(indices.max()):
        _check(propagation, node, layout, index, int(index >= 0))


def _check_slice(
    b: Builder, propagation: Propagation, node: Node, axis: int, layout: Layout
) -> None:
    starts, ends, axes, steps = (value and value.elements for value in map(node.input, range(1, 5)))
    if not starts or not ends or not isinstance(layout.frozen, int):
        return
    rank = len(propagation.layouts(node.operands[0]))
    listed = [a % rank if isinstance(a, int) else a for a in axes or range(len(starts))]
    if axis not in listed:
        return
    index = listed.index(axis)
    is_forward = not steps or dims.known_le(1, steps[index])
    for slot, position in (1, starts[index]), (2, ends[index]):
        if not isinstance(position, int) or abs(position) >= _FAR:
            continue
        # Up to the frozen length, a position at its far end or beyond means just "all".
        if position >= layout.frozen - (slot == 1 and not is_forward) and (slot == 2) == is_forward:
            edge = END
        elif position <= -layout.frozen - (slot == 2) and (slot == 1) == is_forward:
            edge = -END
        else:
            _check(propagation, node, layout, position, int(slot == 1 and position >= 0))
            continue
        if len(lengths_of(propagation.layouts(node.operands[0]))) == 1:  # In an image it is plain.
            text = f"{position} in {node} stands for the end of the axis"
            propagation.limits.guesses.append(Guess(layout.lengths, text))
        is_own = np.arange(len(starts)) == index
        limit = np.iinfo(node.operands[slot].dtype.numpy).max
        bounds = b.Where(is_own, max(min(edge, limit), -limit), node.operands[slot])
        if node.operands[slot] in propagation.measured:
            propagation.measured.add(bounds)
        node.set_input(slot, bounds)


def _check(propagation: Propagation, node: Node, layout: Layout, position: int, count: int) -> None:
    """`count` is 1 if the place at a position from the front has to exist."""
    if position not in (0, -1) and not dims.known_le(2 * abs(position) + 1, layout.frozen):
        raise NotFollowedError(
            node, f"names position {position} of {layout.frozen}, which may depend on that size"
        )
    propagation.limits.require_at_least(node, layout.dim, abs(position) + count)


def _baked(propagation: Propagation, value: Value | None) -> Array | None:
    """The data of a value that follows neither the inputs' data nor their lengths."""
    is_live = value in propagation.measured or value in propagation.dynamic
    return None if is_live else propagation.frozen.array(value)
