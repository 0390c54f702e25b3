"""What holds in a model at its frozen sizes, recorded before those change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxpass import Array, Builder, Context, Dim, Model, Node, Shape, Tensor, Value, dims, ops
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
        self._assume_nothing_is_empty()

    def array(self, value: Value | None) -> Array | None:
        """The data of a value that depends on no input's data, if it is known."""
        tensor = value and (self._constants.get(value) or value.constant)
        return tensor.array if tensor else None

    def _assume_nothing_is_empty(self) -> None:
        """Name the sizes that inference leaves open only because a 0 in a Reshape copies a size."""
        plain: dict[dims.Sym, Dim] = {}
        for node in self.nodes:
            for value in node.results:
                shape = self.shapes[value]
                if shape is None or all(isinstance(dim, int) for dim in shape):
                    continue
                usual = self._reshaped(node, plain) if node.is_op("Reshape") else None
                for dim, size in zip(shape, usual or (), strict=False):
                    if not isinstance(dim, int) and dims.evaluate(dim, plain) != size:
                        plain[dim] = size
                self.shapes[value] = tuple(dims.evaluate(dim, plain) for dim in shape)

    def _reshaped(self, node: Node, plain: Mapping[dims.Sym, Dim]) -> list[Dim] | None:
        old, target = self.shapes[node.operands[0]], self.elements[node.operands[1]]
        if old is None or target is None:
            return None
        shape = [dims.evaluate(entry, plain) for entry in target]
        if not all(entry == -1 or dims.known_le(0, entry) for entry in shape):
            return None
        for axis, size in enumerate(old[: len(shape)]):
            if shape[axis] == 0 and not node.get("allowzero"):
                shape[axis] = size
        if -1 in shape:
            rest = dims.exact_quotient(dims.product(old), -dims.product(shape))
            return None if rest is None else [rest if entry == -1 else entry for entry in shape]
        return shape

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
    if not nodes:
        return {}
    with context.tentatively():
        for length in lengths:
            length.declare(model)
        conditions = {node: node.operands[0].elements for node in nodes}
    names: dict[object, str] = {(1,): "then_branch", (0,): "else_branch"}
    return {node: names[known] for node, known in conditions.items() if known in names}
