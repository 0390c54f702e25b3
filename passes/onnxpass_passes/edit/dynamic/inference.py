"""Asking inference what a window, a Pad or a Slice makes of a dynamic size."""

from __future__ import annotations

from collections.abc import Sequence

from onnxpass import Builder, Dim, Node, Shape, Value, dims
from onnxpass_passes.edit.dynamic.layouts import Layout, NotFollowedError


def inferred_shapes(node: Node, operands: Sequence[Sequence[Layout]]) -> dict[int, Shape]:
    """By slot, the shapes that inference gives a copy of `node` on operands of these layouts."""
    b, checkpoint = Builder(node.graph), node.graph.module.checkpoint()
    excesses: dict[Dim, str] = {}

    def stand_in(value: Value | None, layouts: Sequence[Layout]) -> Value | None:
        if value is None or not any(layout.is_dynamic for layout in layouts):
            return value
        # Inference is surest of sizes that are large enough for the node's windows. So each is
        # given as the frozen size, padded onto a symbol for the excess.
        shape: list[Dim | str] = []
        pads = [0] * (2 * len(layouts))
        for axis, layout in enumerate(layouts):
            dim = layout.frozen_batch.dim
            if not isinstance(dim, int) and isinstance(layout.frozen, int):
                pads[axis] = layout.frozen
            name = f"excess {len(excesses)}"
            shape.append(
                dim if isinstance(dim, int) else excesses.setdefault(dim - pads[axis], name)
            )
        return b.Pad(b.input("stand_in", value.dtype, shape), pads)

    try:
        copy = b.like(node, *map(stand_in, node.inputs, operands))
        sizes = {name: dim for dim, name in excesses.items()}
        shapes = {}
        for slot, (old, new) in enumerate(zip(node.outputs, copy.results, strict=True)):
            if old is not None:
                if new.shape is None:
                    raise NotFollowedError(node)
                shapes[slot] = tuple(dims.evaluate(dim, sizes) for dim in new.shape)
        return shapes
    finally:
        checkpoint.rollback()
