"""Following a frozen size from the inputs through the graph. The model is not changed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from onnxpass import Builder, Dim, Graph, Node, Shape, Value, dims
from onnxpass_passes.common.slices import slice_ranges
from onnxpass_passes.common.values import (
    REDUCTIONS,
    RESHAPES,
    SOFTMAXES,
    axes_of,
    axis_of,
    data_slots,
    is_elementwise,
)
from onnxpass_passes.edit.dynamic.marks import Mark, NotFollowedError, Size

Marks = tuple[Mark, ...]
_Places = Mapping[int, Mapping[int, int]]
"""By slot, the axis of the result that each axis of the operand becomes."""

_LIKE_FIRST = (
    *("CastLike", "DequantizeLinear", "Dropout", "PRelu", "QuantizeLinear", "RandomNormalLike"),
    *("RandomUniformLike", "Trilu"),
)
_ON_IMAGES = (
    *("AveragePool", "BatchNormalization", "Conv", "ConvInteger", "ConvTranspose", "DepthToSpace"),
    *("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "GroupNormalization", "LRN"),
    *("InstanceNormalization", "LpPool", "MaxPool", "QLinearConv", "SpaceToDepth"),
)
_ALONG_AXIS = (*SOFTMAXES, "CumSum", "LayerNormalization", "LpNormalization", "RMSNormalization")


class Flow:
    """Where a size of some inputs goes. For a batch, a node that mixes rows cannot be followed."""

    def __init__(
        self, graph: Graph, axes: Mapping[Value, int], name: str, *, is_batch: bool
    ) -> None:
        first, axis = next(iter(axes.items()))
        frozen = (first.shape or ())[axis]
        assert isinstance(frozen, int)
        self.size, self.is_batch = Size(dims.symbol(name), frozen, first, axis), is_batch
        self.marks: dict[Value, Marks] = {v: (Mark(self.size, a),) for v, a in axes.items()}
        self.misfits: dict[Node, list[tuple[int, Mark]]] = defaultdict(list)
        """By slot, where an operand holds the frozen size although it does not follow the input."""
        self.mixers: dict[Node, None] = {}
        """The nodes that combine places along a length, or pick some."""
        self.obstacles: list[NotFollowedError] = []
        for node in graph.nodes:
            if any(value in self.marks for value in node.dependencies):
                try:
                    self._visit(node)
                except NotFollowedError as error:
                    self.obstacles.append(error)

    def _visit(self, node: Node) -> None:
        if node.is_op("Shape"):
            return
        if (
            node.domain
            or node.bodies
            or any(v.shape is None for v in (*node.operands, *node.results))
        ):
            raise NotFollowedError(node)
        found = self._results(node)
        for value, marks in zip(node.outputs, found, strict=False):
            if self.is_batch and len(marks) > 1:
                raise NotFollowedError(node, "pairs each row with the others")
            if value is not None and marks:
                self.marks[value] = marks

    def _results(self, node: Node) -> list[Marks]:
        every = range(node.operands[0].rank or 0)
        if node.is_op("GRU", "LSTM", "RNN"):
            return self._recurrent(node)
        if node.is_op("Split", "TopK"):
            marks = self._joined(
                node, {0: _same(a for a in every if a != axis_of(node))}, mixes=False
            )
            return [marks] * node.output_count
        if node.is_op("MaxPool") and len(node.results) > 1:
            raise NotFollowedError(node, "returns indices that count across rows")
        handlers: list[tuple[Collection[str], Callable[[Node], Marks]]] = [
            (RESHAPES, self._reshape),
            (("Gemm", "MatMul", "MatMulInteger"), self._product),
            ((*REDUCTIONS, "ArgMax", "ArgMin"), self._reduction),
            (("Concat", "Pad", "Resize", "Slice", "Tile", "Upsample", *_ON_IMAGES), self._resizing),
            (_ALONG_AXIS, self._along_axis),
            (("Gather",), self._gather),
            (("Einsum",), self._einsum),
        ]
        for op_types, handler in handlers:
            if node.is_op(*op_types):
                return [handler(node)]
        if node.is_op("Transpose"):
            return [self._joined(node, {0: {a: i for i, a in enumerate(node.get("perm"))}})]
        if is_elementwise(node) or node.is_op("Expand", *_LIKE_FIRST):
            slots = data_slots(node) if is_elementwise(node) else [0]
            marks = self._joined(node, {s: _aligned(node, s) for s in slots}, broadcasts=True)
            return [marks] * node.output_count
        if node.is_op("Attention", "RotaryEmbedding") and self.is_batch:
            slots = [s for s, v in enumerate(node.inputs) if v and v.rank == node.output.rank]
            slots = list(range(node.input_count)) if node.is_op("RotaryEmbedding") else slots
            return [self._joined(node, {slot: {0: 0} for slot in slots})] * node.output_count
        raise NotFollowedError(node)

    def _joined(
        self, node: Node, places: _Places, *, broadcasts: bool = False, mixes: bool = True
    ) -> Marks:
        """The marks of the result. Operands that lack one are noted, and so is one that is lost."""
        found: dict[int, Mark] = {}
        for slot, value in enumerate(node.inputs):
            for mark in self.marks.get(value, ()) if value else ():
                axis = places.get(slot, {}).get(mark.axis)
                if axis is None:
                    if not mixes or slot not in places:
                        raise NotFollowedError(node)
                    self._mix(node)
                elif found.setdefault(axis, mark.on(axis)).inner != mark.inner:
                    raise NotFollowedError(node, "meets the size in two different places")
        shape = node.output.shape or ()
        for slot, axes in places.items():
            value = node.inputs[slot]
            own = {mark.axis for mark in self.marks.get(value, ())} if value else set()
            for source, axis in axes.items() if value else ():
                size = (value.shape or ())[source] if value else 1
                if axis in found and source not in own and not (broadcasts and size == 1):
                    self.misfits[node].append((slot, found[axis].on(source)))
                elif broadcasts and source in own and axis < len(shape) and size != shape[axis]:
                    raise NotFollowedError(node, "repeats a size of 1")
        return tuple(found.values())

    def _mix(self, node: Node) -> None:
        if self.is_batch:
            raise NotFollowedError(node, "mixes rows")
        self.mixers[node] = None

    def _reshape(self, node: Node) -> Marks:
        source = node.operands[0]
        old, new = source.shape or (), node.output.shape or ()
        if node.is_op("Unsqueeze") and isinstance(axes := node.get("axes"), tuple):
            kept = [a for a in range(len(new)) if a not in {axis % len(new) for axis in axes}]
            return self._joined(node, {0: dict(enumerate(kept))})
        marks = [mark.regrouped(old, new) for mark in self.marks.get(source, ())]
        if not marks or None in marks:
            raise NotFollowedError(node, "cuts the size into parts")
        return tuple(filter(None, marks))

    def _product(self, node: Node) -> Marks:
        rank, (left, right) = node.output.rank or 0, (v.rank or 0 for v in node.operands[:2])
        if min(left, right) < 2:
            raise NotFollowedError(node)
        a, b = node.get("transA", 0), node.get("transB", 0)
        places = {0: _aligned(node, 0), 1: _aligned(node, 1)}
        places[0] |= {left - 2 + a: rank - 2, left - 1 - a: rank}
        places[1] |= {right - 1 - b: rank - 1, right - 2 + b: rank}
        if node.is_op("Gemm") and node.input(2):
            places[2] = _aligned(node, 2)
        return self._contracted(node, places)

    def _einsum(self, node: Node) -> Marks:
        terms, arrow, result = node.get("equation").replace(" ", "").partition("->")
        if not arrow or "." in terms:
            raise NotFollowedError(node)
        letters = list(dict.fromkeys(result + terms.replace(",", "")))
        places = {s: dict(enumerate(map(letters.index, t))) for s, t in enumerate(terms.split(","))}
        return self._contracted(node, places)

    def _contracted(self, node: Node, places: _Places) -> Marks:
        """As `_joined`, where the axes past the result's last are summed over."""
        marks, rank = self._joined(node, places, broadcasts=True), node.output.rank or 0
        if any(mark.axis >= rank for mark in marks):
            self._mix(node)
        return tuple(mark for mark in marks if mark.axis < rank)

    def _reduction(self, node: Node) -> Marks:
        every = range(node.operands[0].rank or 0)
        reduced = axes_of(node, "axis" if node.op_type.startswith("Arg") else "axes") or every
        kept = [axis for axis in every if axis not in reduced]
        return self._joined(node, {0: _same(kept) if node.get("keepdims") else _packed(kept)})

    def _along_axis(self, node: Node) -> Marks:
        own, rank = axis_of(node), node.output.rank or 0
        if own is None:
            raise NotFollowedError(node)
        is_old_softmax = node.is_op(*SOFTMAXES) and node.graph.opsets[""] < 13
        is_trailing = is_old_softmax or node.is_op("LayerNormalization", "RMSNormalization")
        slots = range(node.input_count) if is_trailing else [0]
        places = {slot: _aligned(node, slot) for slot in slots if node.inputs[slot]}
        marks = self._joined(node, places, broadcasts=True)
        if any(own <= mark.axis < (rank if is_trailing else own + 1) for mark in marks):
            self._mix(node)
        return marks

    def _gather(self, node: Node) -> Marks:
        (data, indices), own = node.operands, axis_of(node) or 0
        count = indices.rank or 0
        kept = {a: a if a < own else a + count - 1 for a in range(data.rank or 0) if a != own}
        return self._joined(node, {0: kept, 1: {axis: axis + own for axis in range(count)}})

    def _resizing(self, node: Node) -> Marks:
        """A node that leaves each axis in its place, and changes the size of some."""
        shape, old = node.output.shape or (), node.operands[0].shape or ()
        if node.is_op("Concat"):
            changed: Collection[int | None] = [axis_of(node)]
        elif node.is_op("Slice"):
            changed = slice_ranges(node) or axes_of(node) or range(len(old))
        elif node.is_op(*_ON_IMAGES):
            changed = range(1, len(old))
        else:
            changed = [axis for axis, size in enumerate(old) if size != shape[axis]]
        if node.is_op("Pad") and any(p < 0 for p in node.get("pads") if isinstance(p, int)):
            changed = range(len(old))
        slots = range(node.input_count if node.is_op("Concat") else 1)
        places = dict.fromkeys(slots, _same(a for a in range(len(old)) if a not in changed))
        return self._joined(node, places) + self._derived(node, changed)

    def _derived(self, node: Node, changed: Collection[int | None]) -> Marks:
        """The new sizes of marked axes, as inference gives them for a copy of the node."""
        moved = [(v, m) for v in node.operands for m in self.marks.get(v, ()) if m.axis in changed]
        if not moved:
            return ()
        if self.is_batch:
            raise NotFollowedError(node, "mixes rows")
        if any(
            not m.is_whole(v.shape or ()) or (m.axis == 1 and node.is_op(*_ON_IMAGES))
            for v, m in moved
        ):
            raise NotFollowedError(node)
        if node.is_op("Resize") and node.get("sizes"):
            return tuple(self._upsampled(node, mark) for _, mark in moved)
        shape, frozen = _shape_when_thawed(node, moved), node.output.shape or ()
        marks = []
        for axis in dict.fromkeys(mark.axis for _, mark in moved):
            dim, size = shape[axis], frozen[axis]
            if not isinstance(dim, int) and isinstance(size, int) and size:
                own = self.size if dim == self.size.dim else Size(dim, size, node.output, axis)
                marks.append(Mark(own, axis))
        return tuple(marks)

    def _upsampled(self, node: Node, mark: Mark) -> Mark:
        """A Resize to a multiple of the size is taken to mean that factor."""
        size, old = (node.output.shape or ())[mark.axis], mark.size
        if not isinstance(size, int) or size % old.frozen or node.get("axes"):
            raise NotFollowedError(node, "resizes to a fixed size")
        self._mix(node)
        return Mark(Size(old.dim * (size // old.frozen), size, node.output, mark.axis), mark.axis)

    def _recurrent(self, node: Node) -> list[Marks]:
        if node.get("layout"):
            raise NotFollowedError(node)
        states = {slot: {1: 2} for slot in (5, 6) if node.input(slot)}
        lengths = {4: {0: 2}} if node.input(4) else {}
        marks = self._joined(node, {0: {0: 0, 1: 2}, **states, **lengths}, mixes=False)
        if any(mark.axis == 0 for mark in marks):
            self._mix(node)
        last = tuple(mark.on(1) for mark in marks if mark.axis == 2)
        return [marks, last, last]


def _shape_when_thawed(node: Node, moved: list[tuple[Value, Mark]]) -> Shape:
    """The shape of the node's result, were these axes of its operands dynamic."""
    b, position = Builder(node.graph), node.journal.position
    stand_ins: dict[Value | None, Value] = {}
    sizes: dict[str, Dim] = {}
    try:
        for value in dict.fromkeys(value for value, _ in moved):
            shape: list[Dim | str] = list(value.shape or ())
            pads = [0] * 2 * len(shape)
            # Inference is surest of sizes that are large enough for the node's windows.
            for mark in (mark for owner, mark in moved if owner is value):
                name = shape[mark.axis] = f"excess of {mark.size.dim}"
                pads[mark.axis], sizes[name] = mark.size.frozen, mark.size.dim - mark.size.frozen
            stand_ins[value] = b.Pad(b.input("stand_in", value.dtype, shape), pads)
        result = b.like(node, *(stand_ins.get(value, value) for value in node.inputs)).output
        return tuple(dims.evaluate(dim, sizes) for dim in result.shape or node.output.shape or ())
    finally:
        node.journal.rollback(position)


def _same(axes: Iterable[int]) -> dict[int, int]:
    return {axis: axis for axis in axes}


def _packed(axes: Iterable[int]) -> dict[int, int]:
    return {axis: place for place, axis in enumerate(axes)}


def _aligned(node: Node, slot: int) -> dict[int, int]:
    value = node.inputs[slot]
    rank = (value.rank or 0) if value else 0
    return {axis: axis + (node.output.rank or 0) - rank for axis in range(rank)}
