"""Running the per-token part of a network on one matrix of tokens, instead of [batch, length]."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from onnxpass import Builder, Context, Dim, DType, Model, Node, Pass, Value, ops, remove_if_unused
from onnxpass.ops import Places, Trait
from onnxpass_passes.common.reshapes import reshaped
from onnxpass_passes.common.shapes import known_shape
from onnxpass_passes.fuse import FuseGemm


class TokenGrid(NamedTuple):
    """The first two axes of a [batch, length, width] tensor."""

    batch: Dim
    length: Dim


@dataclass(frozen=True)
class FlattenTokens(Pass):
    """Run the per-token layers on a matrix of tokens, where a product and its bias are one Gemm."""

    def run(self, model: Model, context: Context) -> None:
        if model.opset < 11:
            return
        for grid in dict.fromkeys(grid_of(n.output) for n in model.graph.nodes if is_dense(n)):
            if grid:
                _flatten(model, grid)
        context.run(FuseGemm())


def grid_of(value: Value) -> TokenGrid | None:
    """The batch and length of a [batch, length, width] tensor whose width is fixed."""
    match value.shape:
        case (batch, length, int(width)) if width > 0:
            return TokenGrid(batch, length)
    return None


def is_dense(node: Node) -> bool:
    """Whether `node` multiplies by a matrix of weights."""
    weight = node.operands[1] if node.is_op("MatMul") else None
    return weight is not None and weight.rank == 2 and weight.dtype is DType.FLOAT32


def is_per_token(node: Node, grid: TokenGrid) -> bool:
    """Whether `node` treats each token of `grid` alone, and would do the same to a matrix."""
    if not node.results or grid_of(node.output) != grid or not _takes_any_rank(node):
        return False
    if not ops.source_axes(node, 0) or not ops.source_axes(node, 1):
        return False
    if not ops.has(node, Trait.ELEMENTWISE) and grid_of(node.operands[0]) != grid:
        return False
    return all(grid_of(value) == grid or _is_one_row(value) for value in _data(node).values())


def run_on_rows(
    nodes: Collection[Node],
    grid: TokenGrid,
    pack: Callable[[Value], Value],
    unpack: Callable[[Value], Value],
) -> None:
    """Replace per-token `nodes`, which are in order, by the same on a matrix with a row a token.

    Args:
        nodes: Nodes for which `is_per_token` holds.
        grid: Their tokens.
        pack: Makes the matrix of a tensor that comes from outside.
        unpack: Makes a tensor of the matrix, for the readers outside.
    """
    rows: dict[Value, Value] = {}
    for node in nodes:
        b, inputs = Builder(node.graph), list(node.inputs)
        for slot, value in _data(node).items():
            if grid_of(value) == grid:
                inputs[slot] = rows[value] = rows.get(value) or pack(value)
            elif value.rank == 3:
                inputs[slot] = b.Squeeze(value, axes=[0])
        # The width was axis 2, and becomes axis 1.
        if not _mixes_width(node) or is_dense(node):
            made = b.like(node, *inputs)
        elif ops.has(node, Trait.REDUCING):
            made = b.like(node, inputs[0], axes=[-1])
        else:
            made = b.like(node, *inputs, axis=-1)
        made.name, rows[node.output] = node.name, made.output
    for node in nodes:
        if outside := [use for use in node.output.uses if use.node not in nodes]:
            restored = unpack(rows[node.output])
            restored.name = node.output.name
            node.output.replace_uses(restored, outside)
    remove_if_unused([*rows, *rows.values()])


def from_first_product(nodes: list[Node]) -> dict[Node, None]:
    """Those of `nodes` that are products, or follow one by way of the others."""
    chosen: dict[Node, None] = {}
    for node in nodes:
        if is_dense(node) or any(value.producer in chosen for value in node.operands):
            chosen[node] = None
    return chosen


def row_numbers(b: Builder, batch: Value, length: Value) -> Value:
    """For each token of [batch, length], its row in the matrix of all tokens."""
    starts = b.Mul(b.Unsqueeze(b.Range(0, batch, 1), axes=[1]), length)
    return b.Add(starts, b.Range(0, length, 1))


def _takes_any_rank(node: Node) -> bool:
    is_normalization = node.is_op("LayerNormalization", "RMSNormalization")
    families = Trait.ELEMENTWISE | Trait.REDUCING | Trait.SOFTMAX
    return is_dense(node) or is_normalization or ops.has(node, families)


def _data(node: Node) -> dict[int, Value]:
    """By slot, the operands that are laid out as the tokens are, or broadcast against them."""
    inputs = node.inputs[:1] if is_dense(node) or ops.has(node, Trait.REDUCING) else node.inputs
    return {slot: value for slot, value in enumerate(inputs) if value is not None}


def _mixes_width(node: Node) -> bool:
    rule = ops.axis_rule(node)
    width = rule.of_operand(0, 2) if rule else None
    return width is not None and width.places is not Places.INDEPENDENT


def _is_one_row(value: Value) -> bool:
    return value.shape is not None and len(value.shape) <= 3 and set(value.shape[:-1]) <= {1}


def _flatten(model: Model, grid: TokenGrid) -> None:
    nodes = from_first_product([n for n in model.graph.nodes if is_per_token(n, grid)])
    if not nodes:
        return
    b = Builder(model)
    shape = b.Shape(next(iter(nodes)).operands[0])
    places = row_numbers(b, b.Gather(shape, 0), b.Gather(shape, 1))

    def unpack(rows: Value) -> Value:
        width = known_shape(rows)[-1]
        if fixed := reshaped(b, rows, (*grid, width)):
            return fixed
        if b.opset < 14 or not isinstance(width, int):
            return b.Gather(rows, places)  # A Reshape would take a length of 0 to mean "as it was".
        return b.Reshape(rows, b.Concat(b.Gather(shape, [0, 1]), [width], axis=0), allowzero=1)

    run_on_rows(nodes, grid, lambda value: b.Flatten(value, axis=2), unpack)
    remove_if_unused([places])
