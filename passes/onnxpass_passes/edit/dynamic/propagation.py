"""Following the new dims from the inputs through the graph, by the axis rules of `onnxpass.ops`.

Each axis of each tensor gets a `Layout`. Where a node's rule says that some axes are one, they
share a layout. So in `Add(x, table)`, with x as [batch, seq, 8] and the table as [1, 100, 8], the
result is [batch, seq, 8], and the table needs seq places on its second axis.

A batch may pass only along axes whose places are independent, which is the proof that rows stay
apart. A length may pass along any, and where a node changes the size, inference tells the new one.
Nothing here changes the model.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

from onnxpass import Dim, Model, Node, Value, dims, ops
from onnxpass.ops import Places, Trait
from onnxpass_passes.edit.dynamic.frozen import FrozenFacts
from onnxpass_passes.edit.dynamic.inference import inferred_shapes
from onnxpass_passes.edit.dynamic.layouts import (
    Factor,
    Layout,
    Layouts,
    NotFollowedError,
    lengths_of,
    with_batch_alone,
)
from onnxpass_passes.edit.dynamic.limits import Guess, Limits
from onnxpass_passes.edit.dynamic.regrouping import reshaped
from onnxpass_passes.edit.dynamic.selection import NewDim

Needs: TypeAlias = dict[int, dict[int, Layout]]
"""By slot and axis, the layout that an operand must be given because it holds a frozen size."""


class Propagation:
    """Where a batch and some lengths lie in the tensors of the main graph."""

    def __init__(
        self,
        model: Model,
        frozen: FrozenFacts,
        batch: NewDim | None,
        lengths: Sequence[NewDim],
        *,
        moves_batch: bool = False,
    ) -> None:
        """With `moves_batch`, a Reshape takes a batch of 1 to a unit axis, even out of order.

        That is for graphs in which an optimizer wrote a Reshape for a Transpose of the batch.
        """
        self._moves_batch = moves_batch
        self.frozen, self.limits = frozen, Limits()
        self.dynamic: dict[Value, Layouts] = {}
        """The tensors that have a dynamic axis."""
        self.measured: set[Value] = set()
        """The tensors of fixed shape that the model computes from a length, such as `seq - 1`."""
        self.mixers: dict[Node, None] = {}
        """The nodes that combine the places along a length, or treat them by position."""
        self.frozen_lengths = {length.name: length.frozen for length in lengths}
        self._lengths = frozenset(self.frozen_lengths)
        self._batch: Layout | None = None
        self._known: dict[Dim, Layout] = {}
        for new in filter(None, (batch, *lengths)):
            names = frozenset() if new is batch else frozenset([new.name])
            layout = Layout.of(Factor(new.frozen, dims.symbol(new.name), new is batch, names))
            self._known[layout.dim] = layout
            self._batch = layout if new is batch else self._batch
            for value, axis in new.values(model):
                old = self.layouts(value)
                self.dynamic[value] = (*old[:axis], layout, *old[axis + 1 :])

    def layouts(self, value: Value | None) -> Layouts:
        """The layout of each axis of `value`. There are none if its rank is not known."""
        if value in self.dynamic:
            return self.dynamic[value]
        shape = value and self.frozen.shapes.get(value, value.shape)
        return tuple(map(Layout.fixed, shape)) if shape else ()

    def follow_all(self) -> list[NotFollowedError]:
        """Follow every node that can be followed, and return why the others cannot."""
        obstacles = []
        for node in self.frozen.nodes:
            try:
                self.follow(node)
            except NotFollowedError as error:
                obstacles.append(error)
        return obstacles

    def follow(self, node: Node) -> Needs:
        """Find the layouts of a node's results from those of its operands.

        Raises:
            NotFollowedError: If the node has no rule, mixes rows, or leaves a size in doubt.
        """
        reads = node.dependencies
        has_batch = any(axis.has_batch for value in reads for axis in self.dynamic.get(value, ()))
        is_dynamic = any(value in self.dynamic for value in reads)
        if node.is_op("Shape", "Size"):
            self._note_measured(node, bool(lengths_of(self.layouts(node.operands[0]))))
            return {}
        if self._batch and self._batch.frozen == 1 and not has_batch and _is_random(node):
            return self._draw_for_each_row(node, self._batch)
        if not is_dynamic:
            if not self.measured.isdisjoint(reads):
                self._follow_measured(node)
            return {}
        if ops.has(node, Trait.DATA_DEPENDENT):
            if has_batch:
                raise NotFollowedError(node, "gives each row a result of its own size")
            if self.frozen.rules[node] is None:
                self.mixers[node] = None
                return {}
        if node.is_op("ZipMap", domain="ai.onnx.ml") and has_batch:
            return self._list_rows(node)
        if any(self.frozen.shapes.get(value) is None for value in node.results):
            raise NotFollowedError(node)
        if ops.has(node, Trait.RESHAPING):
            self._record(node, [self._reshaped(node)])
            return {}
        return self._follow_rule(node)

    def _follow_rule(self, node: Node, seeded: Needs | None = None) -> Needs:
        rule = self.frozen.rules[node]
        if rule is None:
            raise NotFollowedError(node)
        operands = [list(self.layouts(value)) for value in node.inputs]
        needs: Needs = defaultdict(dict, seeded or {})
        _apply(needs, operands)
        for slot, layouts in enumerate(operands):
            for place, own in enumerate(layouts):
                if own.is_dynamic and rule.of_operand(slot, place) is None:
                    raise NotFollowedError(node)
        shared = [(axis, self._meet(node, axis, operands, needs)) for axis in rule]
        _apply(needs, operands)
        # A setting that is computed from a length may change a size that it kept when frozen.
        is_steered = not self.measured.isdisjoint(node.operands[1:])
        is_steered = is_steered and not ops.has(node, Trait.ELEMENTWISE)
        is_resized = any(axis.resized and layout and layout.lengths for axis, layout in shared)
        shapes = inferred_shapes(node, operands) if is_steered or is_resized else {}
        results = [list(self.layouts(value)) for value in node.outputs]
        for axis, layout in shared:
            for slot, place in axis.results.items():
                old = results[slot][place]
                if layout and (layout.has_batch or not (axis.resized or is_steered)):
                    results[slot][place] = layout
                elif layout and (parts := _concatenated(axis, operands, old)):
                    results[slot][place] = self._joined(node, parts)
                elif layout:
                    results[slot][place] = self._resized(
                        node, axis, layout, old, shapes[slot][place]
                    )
                elif is_steered:
                    results[slot][place] = self._measured_axis(old, shapes[slot][place])
        self._record(node, [tuple(layouts) for layouts in results])
        return dict(needs)

    def _meet(
        self, node: Node, axis: ops.Axis, operands: Sequence[Sequence[Layout]], needs: Needs
    ) -> Layout | None:
        """The layout of one axis of the rule, if it is dynamic. Who lacks it goes into `needs`."""
        members = {slot: operands[slot][place] for slot, place in axis.operands.items()}
        layout = max(members.values(), key=_detail, default=None)
        if layout is None or not layout.is_dynamic:
            return None
        if axis.places is not Places.INDEPENDENT or (axis.resized and layout.has_batch):
            if layout.has_batch:
                is_mixed = axis.places is Places.MIXED
                raise NotFollowedError(node, "mixes rows" if is_mixed else "counts or picks rows")
            self.mixers[node] = None
        results = [self.layouts(node.outputs[slot])[place] for slot, place in axis.results.items()]
        if results and _concatenated(axis, operands, results[0]):
            return layout
        sizes = {item.frozen for item in (*members.values(), *results)}
        for slot, own in members.items():
            if own.frozen == 1 and slot in axis.broadcasts:
                if not own.is_dynamic:
                    continue
                if sizes != {1}:
                    raise NotFollowedError(node, "repeats a size of 1")
            if not own.is_dynamic:
                if dims.known_different(own.frozen, layout.frozen):
                    raise NotFollowedError(node)
                needs[slot][axis.operands[slot]] = layout
                continue
            is_elsewhere = own.outside_batch != layout.outside_batch
            if is_elsewhere or bool(own.lengths) != bool(layout.lengths):
                raise NotFollowedError(node, "meets the size in two different places")
            if layout.has_batch and not own.has_batch:
                needs[slot][axis.operands[slot]] = layout
            if own.lengths and own.frozen == layout.frozen:
                self.limits.require_equal(node, own.one_row.dim, layout.one_row.dim)
        return layout

    def _joined(self, node: Node, parts: Sequence[Layout]) -> Layout:
        sizes = {part.frozen for part in parts if part.is_dynamic}
        for part in parts:
            if not part.is_dynamic and part.frozen != 1 and part.frozen in sizes:
                text = f"{node} joins it to {part.frozen} other places, which stay as many"
                self.limits.guesses.append(Guess(lengths_of(parts), text))
        layout = Layout.concatenated(parts)
        # A sequence that was shifted by a Slice and a Concat is that sequence again.
        return self._known.get(layout.dim, layout)

    def _resized(self, node: Node, axis: ops.Axis, source: Layout, old: Layout, dim: Dim) -> Layout:
        """What a window, a Pad or the like makes of the axis `source`. Inference found `dim`."""
        pieces = (source, *(part for factor in source.factors for part in factor.parts))
        if same := next((p for p in pieces if p.dim == dim and p.frozen == old.frozen), None):
            return same
        if ops.has(node, Trait.DATA_DEPENDENT):
            return old
        if not isinstance(dim, int):
            return self._derived(node, old.frozen, dim, source.lengths)
        if axis.stated:
            return self._scaled(node, source, dim)
        if dims.known_le(source.frozen, dim):
            raise NotFollowedError(node, "has the size among its settings")
        self.limits.require_at_least(node, source.dim, dim)
        return old

    def _scaled(self, node: Node, source: Layout, size: int) -> Layout:
        """A stated size is taken for a multiple of the old one, or for that of an earlier axis."""
        alike = (k for k in self._known.values() if k.lengths == source.lengths)
        earlier = next((layout for layout in alike if layout.frozen == size), None)
        if factor := dims.exact_quotient(size, source.frozen):
            if earlier is None:
                text = f"{node} scales it by {factor}"
                self.limits.guesses.append(Guess(source.lengths, text))
                return self._derived(node, size, source.dim * factor, source.lengths)
            self.limits.require_equal(node, source.dim * factor, earlier.dim)
        if earlier is None or size == 1:
            raise NotFollowedError(node, "resizes to a fixed size")
        return earlier

    def _derived(self, node: Node, frozen: Dim, dim: Dim, lengths: frozenset[str]) -> Layout:
        self.limits.require_at_least(node, dim, 1)
        lengths |= dims.symbols(dim) & self._lengths
        return self._known.setdefault(dim, Layout.of(Factor(frozen, dim, lengths=lengths)))

    def _measured_axis(self, old: Layout, dim: Dim) -> Layout:
        """An axis whose size the model computes, as that of a Range."""
        names = dims.symbols(dim) & self._lengths
        if not names and (isinstance(dim, int) or not isinstance(old.frozen, int)):
            return old
        factor = Factor(old.frozen, dim, lengths=frozenset(names or self._lengths))
        return self._known.setdefault(dim, Layout.of(factor))

    def _follow_measured(self, node: Node) -> None:
        for value in node.results:
            old, shape = self.layouts(value), value.shape
            if shape is None or len(shape) != len(old):
                raise NotFollowedError(node)
            layouts = tuple(map(self._measured_axis, old, shape))
            if lengths_of(layouts):
                self.dynamic[value] = layouts
        self._note_measured(node, True)

    def _note_measured(self, node: Node, reads_length: bool) -> None:
        for value in node.results:
            is_settled = value.elements and value.elements == self.frozen.elements[value]
            if reads_length and value not in self.dynamic and not is_settled:
                self.measured.add(value)

    def _draw_for_each_row(self, node: Node, batch: Layout) -> Needs:
        """Give a random node the batch, since the frozen model drew anew for each row."""
        layouts, rule = self.layouts(node.output), self.frozen.rules[node]
        place = next((i for i, layout in enumerate(layouts) if not layout.factors), None)
        if place is not None and not node.dependencies and not node.bodies:
            self._record(node, [(*layouts[:place], batch, *layouts[place + 1 :])])
            return {}
        axis = rule.of_result(0, place) if rule and place is not None else None
        if axis is None or not axis.operands:
            raise NotFollowedError(node, "draws numbers that the rows would share")
        return self._follow_rule(node, {slot: {own: batch} for slot, own in axis.operands.items()})

    def _list_rows(self, node: Node) -> Needs:
        """The result is no tensor, which axis rules could speak of, but a list of the rows."""
        rows, *features = self.layouts(node.operands[0])
        if len(features) != 1 or features[0].is_dynamic:
            raise NotFollowedError(node)
        self._record(node, [(rows,)])
        return {}

    def _reshaped(self, node: Node) -> Layouts:
        old, rule = self.dynamic.get(node.operands[0]), self.frozen.rules[node]
        if old is None or rule is None or any(v in self.dynamic for v in node.operands[1:]):
            raise NotFollowedError(node)
        shape = tuple(layout.frozen for layout in self.layouts(node.output))
        layouts = reshaped(node, rule, old, shape, self._asked_sizes(node, len(shape)), self.limits)
        return with_batch_alone(layouts) if self._moves_batch else layouts

    def _asked_sizes(self, node: Node, rank: int) -> dict[int, Dim]:
        """The entries of a Reshape's target that can follow a length: -1, and computed ones."""
        target = node.input(1)
        entries = target.elements if target else None
        if entries is None or len(entries) != rank or target is None:
            return {}
        frozen = self.frozen.elements.get(target) or entries
        return {
            axis: dim
            for axis, (dim, old) in enumerate(zip(entries, frozen, strict=True))
            if dim == -1 or (target in self.measured and dim != old)
        }

    def _record(self, node: Node, results: Sequence[Layouts]) -> None:
        for value, layouts in zip(node.outputs, results, strict=False):
            if sum(factor.is_batch for layout in layouts for factor in layout.factors) > 1:
                raise NotFollowedError(node, "pairs each row with the others")
            if value is not None and any(layout.is_dynamic for layout in layouts):
                self.dynamic[value] = layouts
            elif value is not None and not self.measured.isdisjoint(node.operands):
                self.measured.add(value)


def _detail(layout: Layout) -> tuple[int, ...]:
    """Of two layouts of one axis, the one that says more is kept."""
    dynamic = [factor for factor in layout.factors if factor.is_dynamic]
    return layout.has_batch, len(dynamic), sum(len(factor.parts) for factor in dynamic)


def _apply(needs: Needs, operands: list[list[Layout]]) -> None:
    for slot, axes in needs.items():
        for axis, layout in axes.items():
            operands[slot][axis] = layout


def _concatenated(
    axis: ops.Axis, operands: Sequence[Sequence[Layout]], result: Layout
) -> list[Layout] | None:
    """The operands' layouts, if the node lays them end to end along this axis."""
    parts = [operands[slot][place] for slot, place in sorted(axis.operands.items())]
    is_joined = axis.resized and axis.places is Places.POSITIONAL and len(parts) > 1
    return parts if is_joined and sum(part.frozen for part in parts) == result.frozen else None


def _is_random(node: Node) -> bool:
    inner = (inner for body in node.bodies for inner in body.walk())
    return any(ops.has(item, Trait.RANDOM) for item in (node, *inner))
