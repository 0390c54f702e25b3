"""Letting nodes work on transposed tensors, so that the Transposes around them cancel.

In `Transpose(Relu(Transpose(x) + bias))` the Add and the Relu do not mind the layout. A `Region` of
such nodes grows from one Transpose, node by node, and counts the Transposes that its border would
have if it worked in the other layout. As soon as they are fewer, it is rebuilt that way.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxpass import Builder, Node, Value, ops
from onnxpass.ops import Trait
from onnxpass_passes.common.values import axes_of, axis_of, depth, producer

Perm = tuple[int, ...]

_MAX_NODES = 24
_MAX_READERS = 16
_MAX_COPIED_BYTES = 1024


def inverse(perm: Sequence[int]) -> Perm:
    """The permutation that undoes `perm`."""
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def transposed(b: Builder, value: Value, first: Sequence[int], second: Sequence[int]) -> Value:
    """`value` after two permutations, with one Transpose or none."""
    both = [first[axis] for axis in second]
    return value if both == sorted(both) else b.Transpose(value, perm=both)


def keeps_order(value: Value, perm: Sequence[int]) -> bool:
    """Whether transposing `value` moves only axes of size 1, and so no element."""
    if value.shape is None:
        return False
    moved = [axis for axis in perm if value.shape[axis] != 1]
    return moved == sorted(moved)


@dataclass(frozen=True)
class Relayout:
    """How one node works on tensors that are transposed by some permutation."""

    slots: list[int]
    """The operands that are transposed."""
    settings: dict[str, Any]
    results: list[Value]
    """The results that come out transposed. A reduction may drop all the axes that moved."""
    cost: int
    """How many Transposes the node then makes inside."""

    @staticmethod
    def of(node: Node, perm: Perm) -> Relayout | None:
        """None if the node cannot work in that layout, or is not known to."""
        if ops.has(node, Trait.ELEMENTWISE):
            return Relayout(list(ops.data_slots(node)), {}, node.results, 0)
        settings = _settings(node, perm)
        rule = None if settings is None else ops.axis_rule(node)
        if rule is None or settings is None:
            return None
        if ops.has(node, Trait.REDUCING) and not node.get("keepdims"):
            kept = [axis for place, axis in enumerate(perm) if place not in settings["axes"]]
            return Relayout([0], settings, [], 0) if kept == sorted(kept) else None
        if any(value.rank != len(perm) for value in node.results):
            return None
        # The operands that are lined up with the result, as broadcasting lines them up.
        slots = {slot for axis in rule for slot in axis.operands}
        laid_out = [0] if _is_quantizer(node) else sorted(slots)
        # Along another axis than the last, a Softmax transposes inside.
        last = len(perm) - 1
        is_slower = ops.has(node, Trait.SOFTMAX) and axis_of(node) == last and perm[last] != last
        return Relayout(laid_out, settings, node.results, 1 if is_slower else 0)


class Region:
    """Connected nodes of one scope that could work on tensors transposed by `perm`."""

    def __init__(self, start: Value, perm: Perm, *, upwards: bool) -> None:
        self._perm, self._upwards = perm, upwards
        self._graph = start.graph
        self._nodes: dict[Node, Relayout] = {}
        self._start = start
        # Branches fan out upwards, each to a Transpose of its own. Downwards they are few.
        self._max_debt = _MAX_NODES if upwards else 1
        self._costs: dict[Value, float] = {}
        """The values that would be transposed, and the Transposes that are added at each."""

    def grow_until_it_pays(self) -> bool:
        """Take in nodes until the other layout saves a Transpose, and say whether it does."""
        pending, inside = deque(self._neighbours(self._start)), 0
        seen = set(pending)
        while pending and len(self._nodes) < _MAX_NODES:
            node = pending.popleft()
            relayout = Relayout.of(node, self._perm)
            if relayout is None:
                continue
            self._nodes[node], inside = relayout, inside + relayout.cost
            for value in (*_operands(node, relayout), *relayout.results):
                self._costs[value] = self._cost(value)
                unseen = [other for other in self._neighbours(value) if other not in seen]
                seen.update(unseen)
                pending += unseen
            total = inside + sum(self._costs.values())
            if total < 0 or total > self._max_debt:
                return total < 0
        return False

    def rebuild(self, b: Builder) -> dict[Value, Value]:
        """The nodes in the other layout, as replacements for the values that others read."""
        moved = {v: self._transposed(b, v) for v in self._costs if v.producer not in self._nodes}
        replacements: dict[Value, Value] = {}
        for node in sorted(self._nodes, key=lambda node: (depth(node.output), node.id)):
            relayout = self._nodes[node]
            inputs = [
                moved[value] if value and slot in relayout.slots else value
                for slot, value in enumerate(node.inputs)
            ]
            made = b.like(node, *inputs, **relayout.settings)
            for old, new in zip(node.outputs, made.outputs, strict=True):
                if old and new and relayout.results:
                    moved[old] = new
                    replacements |= self._handed_on(b, old, new)
                elif old and new:
                    replacements[old] = new
        return replacements

    def _neighbours(self, value: Value) -> list[Node]:
        """The nodes to which the region may spread from `value`."""
        if value.user_count > _MAX_READERS or value.constant:
            return []
        nodes = [value.producer] if self._upwards else value.users
        return [node for node in nodes if node and node.graph is self._graph and node.results]

    def _outside_readers(self, value: Value) -> list[Node]:
        """The nodes that go on needing `value` as it is laid out now."""
        return [
            node
            for node, slot in value.uses
            if node not in self._nodes or slot not in self._nodes[node].slots
        ]

    def _cost(self, value: Value) -> float:
        """By how many Transposes the model grows at `value`."""
        if value.producer not in self._nodes and _is_scalar(value, self._perm):
            return 0
        is_crowded = value.user_count > _MAX_READERS
        readers = [] if is_crowded else self._outside_readers(value)
        is_needed = is_crowded or bool(readers)
        if tensor := value.constant:
            return math.inf if is_needed and tensor.nbytes > _MAX_COPIED_BYTES else 0
        if value.rank != len(self._perm) or (is_crowded and value.producer in self._nodes):
            return math.inf
        price = _price(value, self._perm)
        if value.producer in self._nodes:
            if any(node in self._nodes for node in readers):
                return math.inf
            wanted = [self._perm_of(node) for node in readers]
            # A Transpose that reads it vanishes, or becomes another one, which is no cheaper.
            changes = (1 - _price(value, perm) for perm in wanted if perm and perm != self._perm)
            added = 1 if None in wanted else 0
            return price * (added - wanted.count(self._perm)) + sum(changes)
        before = producer(value, "Transpose")
        if before is None:
            return price
        earlier, source = before.get("perm"), before.operands[0]
        both = tuple(earlier[axis] for axis in self._perm)
        return _price(source, both) - (0 if is_needed else _price(source, earlier))

    def _transposed(self, b: Builder, value: Value) -> Value:
        if _is_scalar(value, self._perm):
            return value
        if (array := value.array) is not None:
            widened = array.reshape((1,) * (len(self._perm) - array.ndim) + array.shape)
            return b.constant(widened.transpose(self._perm))
        if before := producer(value, "Transpose"):
            return transposed(b, before.operands[0], before.get("perm"), self._perm)
        return b.Transpose(value, perm=self._perm)

    def _handed_on(self, b: Builder, old: Value, new: Value) -> dict[Value, Value]:
        """Replacements through which the readers of `old` get `new`, which is transposed."""
        replacements, back = {}, inverse(self._perm)
        for reader in self._outside_readers(old):
            if perm := self._perm_of(reader):
                replacements[reader.output] = transposed(b, new, back, perm)
            elif old not in replacements:
                replacements[old] = b.Transpose(new, perm=back)
        return replacements

    def _perm_of(self, node: Node) -> Perm | None:
        is_own = node.is_op("Transpose") and node.graph is self._graph and not node.has_references
        return node.get("perm") if is_own else None


def _operands(node: Node, relayout: Relayout) -> list[Value]:
    return [value for slot in relayout.slots if (value := node.input(slot))]


def _price(value: Value, perm: Perm) -> float:
    """What a Transpose counts for. One that moves no element often merges with a Reshape."""
    if list(perm) == sorted(perm):
        return 0
    return 0.5 if keeps_order(value, perm) else 1


def _is_scalar(value: Value, perm: Perm) -> bool:
    return value.shape is not None and set(value.shape) <= {1} and len(value.shape) <= len(perm)


def _is_quantizer(node: Node) -> bool:
    return node.is_op("DequantizeLinear", "QuantizeLinear")


def _settings(node: Node, perm: Perm) -> dict[str, Any] | None:
    """The settings that name axes, as they read in the other layout. None if there is no way."""
    rank = len(perm)
    if node.is_op("PRelu"):
        return {}
    if not node.operands or node.has_references or node.operands[0].rank != rank:
        return None
    if node.is_op("Concat", "Split") or (
        ops.has(node, Trait.SOFTMAX) and node.graph.opsets[""] > 12
    ):
        axis = axis_of(node)
        return None if axis is None else {"axis": perm.index(axis)}
    if _is_quantizer(node) and not node.get("block_size") and (rule := ops.axis_rule(node)):
        per_channel = [axis.results[0] for axis in rule if 1 in axis.operands]
        return {"axis": perm.index(per_channel[0])} if per_channel else {}
    if ops.has(node, Trait.REDUCING) and (axes := axes_of(node)):
        # Over the last axis alone it may be part of a normalization that runtimes fuse.
        return None if axes == (rank - 1,) else {"axes": [perm.index(axis) for axis in axes]}
    if node.is_op("Slice") and (axes := axes_of(node)):
        is_int32 = any(value.dtype.bits < 64 for value in node.operands[1:])
        return None if is_int32 else {"axes": [perm.index(axis) for axis in axes]}
    if node.is_op("Pad") and node.get("axes") is None:
        return _for_each_axis(node, "pads", perm)
    if node.is_op("Tile"):
        return _for_each_axis(node, "repeats", perm)
    if node.is_op("Resize") and rank == 4 and not (node.get("axes") or node.get("roi")):
        # onnxruntime interpolates along the last two axes, and few others.
        is_planar = all(ops.source_axes(node, axis) for axis in perm[:2])
        name = "sizes" if node.get("sizes") else "scales"
        return _for_each_axis(node, name, perm) if is_planar else None
    return None


def _for_each_axis(node: Node, name: str, perm: Perm) -> dict[str, Any] | None:
    """A constant setting with one or two entries for each axis, in the order of `perm`."""
    entries, rank = node.get(name), len(perm)
    if not isinstance(entries, tuple) or not entries or len(entries) % rank:
        return None
    return {name: [entries[row + axis] for row in range(0, len(entries), rank) for axis in perm]}
