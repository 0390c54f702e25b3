"""Running the per-token part of a network on one matrix of tokens, instead of [batch, length]."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from onnxpass import Builder, Context, Dim, DType, Model, Node, Pass, Value, remove_if_unused
from onnxpass_passes.common.axes import source_axes
from onnxpass_passes.common.reshapes import reshaped
from onnxpass_passes.common.values import REDUCTIONS, SOFTMAXES, axes_of, axis_of, is_elementwise
from onnxpass_passes.fuse import FuseGemm

Grid = tuple[Dim, Dim]
"""The batch and the length."""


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


def grid_of(value: Value) -> Grid | None:
    """The batch and length of a [batch, length, width] tensor whose width is fixed."""
    shape = value.shape or ()
    is_grid = len(shape) == 3 and isinstance(shape[2], int) and shape[2] > 0
    return (shape[0], shape[1]) if is_grid else None


def is_dense(node: Node) -> bool:
    """Whether `node` multiplies by a matrix of weights."""
    weight = node.operands[1] if node.is_op("MatMul") else None
    return weight is not None and weight.rank == 2 and weight.dtype is DType.FLOAT32


def is_per_token(node: Node, grid: Grid) -> bool:
    """Whether each token of the result comes from that token of operands on the same grid."""
    normalizations = "LayerNormalization", "RMSNormalization"
    if not (
        is_elementwise(node)
        or is_dense(node)
        or node.is_op(*REDUCTIONS, *SOFTMAXES, *normalizations)
    ):
        return False
    if grid_of(node.output) != grid or not source_axes(node, 0) or not source_axes(node, 1):
        return False
    data = node.operands[:1] if is_dense(node) else node.operands
    return all(grid_of(value) == grid or _is_one_row(value) for value in data)


def regrouped(
    nodes: Collection[Node],
    grid: Grid,
    pack: Callable[[Value], Value],
    unpack: Callable[[Value], Value],
) -> None:
    """Replace per-token `nodes`, which are in order, by the same on packed operands."""
    rows: dict[Value, Value] = {}
    for node in nodes:
        b, inputs = Builder(node.graph), list(node.inputs)
        for slot, value in enumerate(inputs[:1] if is_dense(node) else inputs):
            if value is not None and grid_of(value) == grid:
                inputs[slot] = rows[value] = rows.get(value) or pack(value)
            elif value is not None and value.rank == 3:
                inputs[slot] = b.Squeeze(value, axes=[0])
        settings: dict[str, object] = {}
        if node.is_op(*REDUCTIONS) and axes_of(node):
            inputs, settings = inputs[:1], {"axes": [-1]}
        elif "axis" in (node.signature.attribute_kinds if node.signature else ()) and axis_of(node):
            settings = {"axis": -1}
        made = b.like(node, *inputs, **settings)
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


def _is_one_row(value: Value) -> bool:
    return value.shape is not None and len(value.shape) <= 3 and set(value.shape[:-1]) <= {1}


def _flatten(model: Model, grid: Grid) -> None:
    nodes = from_first_product([n for n in model.graph.nodes if is_per_token(n, grid)])
    if not nodes:
        return
    b = Builder(model)
    shape = b.Shape(next(v for v in next(iter(nodes)).operands if grid_of(v) == grid))
    batch, length = b.Gather(shape, 0), b.Gather(shape, 1)
    starts = b.Mul(b.Unsqueeze(b.Range(0, batch, 1), axes=[1]), length)
    places = b.Add(starts, b.Range(0, length, 1))

    def unpack(rows: Value) -> Value:
        whole = (*grid, (rows.shape or ())[-1])
        if fixed := reshaped(b, rows, whole):
            return fixed
        if b.opset < 14:  # A Reshape would take a length of 0 to mean "as it was".
            return b.Gather(rows, places)
        return b.Reshape(rows, b.Concat(b.Gather(shape, [0, 1]), [whole[2]], axis=0), allowzero=1)

    regrouped(nodes, grid, lambda value: b.Flatten(value, axis=2), unpack)
    remove_if_unused([places])
