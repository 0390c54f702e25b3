"""What holds in a model at its frozen sizes, recorded before those change."""

from __future__ import annotations

from collections.abc import Sequence

from onnxpass import Array, Builder, Context, Dim, Model, Node, Shape, Tensor, Value, ops
from onnxpass_passes.cleanup import EliminateDeadNodes, FoldConstants, InlineFunctions
from onnxpass_passes.edit.dynamic.selection import NewDim

_MAX_GROWTH = 64 << 20
"""The folding here is undone at once, so it may make tensors as large as a grid of anchors."""


class FrozenFacts:
    """The shapes, constants and axis rules of the main graph.

    They are read from the graph with its constants folded, so they do not depend on how much the
    exporter folded. The model itself keeps its arithmetic on shapes, which is what says best how a
    size follows a length.
    """

    def __init__(self, model: Model, context: Context) -> None:
        graph = model.graph
        self.nodes = graph.nodes
        self.rules = {node: ops.axis_rule(node) for node in self.nodes}
        self.shapes: dict[Value, Shape | None] = {}
        self.elements: dict[Value, tuple[Dim, ...] | None] = {}
        self._constants: dict[Value, Tensor | None] = {}
        for value in graph.values():
            self._record(value, value)
        readers = {value: value.uses for value in graph.values()}
        with context.tentatively():
            context.run(FoldConstants(max_growth=_MAX_GROWTH))
            self.rules |= {node: ops.axis_rule(node) for node in self.nodes if node.alive}
            for value, uses in readers.items():
                folded = (node.inputs[slot] for node, slot in uses if node.alive)
                if twin := value if value.alive else next(folded, None):
                    self._record(value, twin)

    def array(self, value: Value | None) -> Array | None:
        """The data of a value that depends on no input's data, if it is known."""
        tensor = value and (self._constants.get(value) or value.constant)
        return tensor.array if tensor else None

    def _record(self, value: Value, twin: Value) -> None:
        self.shapes[value], self.elements[value] = twin.shape, twin.elements
        self._constants[value] = twin.constant


def flatten_graph(model: Model, context: Context, lengths: Sequence[NewDim]) -> None:
    """Inline the functions, and each If that takes one branch whatever the `lengths` are."""
    context.run(InlineFunctions(), EliminateDeadNodes())
    while branches := _decided_branches(model, context, lengths):
        for node, name in branches.items():
            results = Builder(model).inline(node.attributes[name], [])
            for old, new in zip(node.outputs, results, strict=True):
                if old is not None:
                    old.replace_uses(new)
        context.run(EliminateDeadNodes())


def _decided_branches(model: Model, context: Context, lengths: Sequence[NewDim]) -> dict[Node, str]:
    nodes = [node for node in model.graph.nodes if node.is_op("If")]
    with context.tentatively():
        for length in lengths if nodes else ():
            length.declare(model)
        conditions = {node: node.operands[0].elements for node in nodes}
    names: dict[object, str] = {(1,): "then_branch", (0,): "else_branch"}
    return {node: names[known] for node, known in conditions.items() if known in names}
