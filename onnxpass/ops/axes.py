"""Axis rules: which axes of a node's operands and results are the same axis.

A rule is written as an einsum is. Each axis of each tensor gets a label, and the axes that share
one form an `Axis`. In `MatMul`, "mk,kn->mn", the rows m of the first operand are those of the
result, and each is computed alone; k is in no result, so its places are mixed.
"""

from __future__ import annotations

import enum
import functools
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from onnxpass import dims
from onnxpass.dims import Dim
from onnxpass.errors import UsageError
from onnxpass.ir.graph import Node, Value
from onnxpass.ir.types import Shape

Labels: TypeAlias = Sequence[Hashable | None]
"""A label for each axis of one tensor. Nothing is said of an axis whose label is None."""


class NoRule(Exception):
    """The rule needs a rank or a setting that is not known."""


class Places(enum.Enum):
    """How a node treats the places along an axis."""

    INDEPENDENT = enum.auto()
    """Place i of each result comes from place i of the operands alone, in one way for every i."""
    MIXED = enum.auto()
    """Several places are combined: reduced, convolved or normalized."""
    POSITIONAL = enum.auto()
    """What happens to a place depends on where it is, as in Trilu, CumSum, Slice and Concat."""


@dataclass(frozen=True)
class Axis:
    """One axis as it passes through a node. Axes are counted from the front."""

    places: Places
    operands: Mapping[int, int]
    """By slot, where each operand has the axis. Those left out are the same for all places."""
    results: Mapping[int, int]
    """By slot, where each result has the axis."""
    broadcasts: frozenset[int] = frozenset()
    """The slots of the operands that may have one place, which then serves for all."""
    resized: bool = False
    """Whether the tensors may differ in size along it, as they do in a Conv, Pad or Concat."""
    stated: bool = False
    """Whether a setting holds the size too, as a Reshape's target may, and must change with it."""


@dataclass(frozen=True)
class AxisRule:
    """The axes of one node. An axis of a tensor that is in none of them cannot be followed."""

    axes: tuple[Axis, ...]

    def __iter__(self) -> Iterator[Axis]:
        return iter(self.axes)

    def of_operand(self, slot: int, axis: int) -> Axis | None:
        """What becomes of this axis of the operand in `slot`."""
        return next((item for item in self.axes if item.operands.get(slot) == axis), None)

    def of_result(self, slot: int, axis: int) -> Axis | None:
        """Where this axis of the result in `slot` comes from."""
        return next((item for item in self.axes if item.results.get(slot) == axis), None)


def relate(
    node: Node,
    operands: Sequence[Labels],
    results: Sequence[Labels],
    *,
    mixed: Container[Hashable] = (),
    positional: Container[Hashable] = (),
    resized: Container[Hashable] = (),
    stated: Container[Hashable] = (),
    broadcasts: Mapping[int, Container[Hashable]] | None = None,
) -> AxisRule:
    """The rule in which axes of one label are one axis. A label that a result lacks is mixed.

    `broadcasts` has, by slot, the labels along which that operand may be broadcast.
    """
    sources, targets = _by_label(node.inputs, operands), _by_label(node.outputs, results)
    axes = []
    for label in {**sources, **targets}:
        if label in positional:
            places = Places.POSITIONAL
        elif label in mixed or len(targets[label]) < len(node.results):
            places = Places.MIXED
        else:
            places = Places.INDEPENDENT
        slots = frozenset(s for s in sources[label] if label in (broadcasts or {}).get(s, ()))
        axes.append(
            Axis(places, sources[label], targets[label], slots, label in resized, label in stated)
        )
    return AxisRule(tuple(axes))


def _by_label(
    values: Sequence[Value | None], terms: Sequence[Labels]
) -> defaultdict[Hashable, dict[int, int]]:
    found: defaultdict[Hashable, dict[int, int]] = defaultdict(dict)
    for slot, (value, labels) in enumerate(zip(values, terms, strict=False)):
        for axis, label in enumerate(labels if value else ()):
            if label is not None and found[label].setdefault(slot, axis) != axis:
                raise NoRule  # A diagonal.
    return found


@dataclass(frozen=True)
class Equation:
    """An axis rule as text, such as "...k,kn->...n", with a term for each slot.

    `_` is an axis of which nothing is said, and an empty term an operand. The axes that `...`
    stands for broadcast, as do all those of the operands in the slots `broadcasts`.
    """

    text: str
    mixed: str = ""
    positional: str = ""
    resized: str = ""
    broadcasts: Container[int] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        letters = self.text.replace("...", "").replace("->", "", 1)
        if "->" not in self.text or not all(c.isalpha() or c in "_, " for c in letters):
            raise UsageError(f'{self.text!r} is not an equation such as "...k,kn->...n"')
        if unknown := set(self.mixed + self.positional + self.resized) - set(letters):
            raise UsageError(f"the equation {self.text!r} has no axis {min(unknown)!r}")

    def __call__(self, node: Node) -> AxisRule:
        operands, results = self.labels([v.shape if v else None for v in node.inputs], node)
        stretched = {
            slot: [label for label in labels if isinstance(label, int) or slot in self.broadcasts]
            for slot, labels in enumerate(operands)
        }
        return relate(
            node,
            operands,
            results,
            mixed=set(self.mixed),
            positional=set(self.positional),
            resized=set(self.resized),
            broadcasts=stretched,
        )

    def result_shapes(self, shapes: Sequence[Shape | None], node: Node) -> list[list[Dim | None]]:
        """The dims of each result, with None where the operands' `shapes` do not tell them."""
        operands, results = self.labels(shapes, node)
        sizes: dict[Hashable, Dim] = {}
        for labels, shape in zip(operands, shapes, strict=False):
            if shape is None:  # Then the operand is absent, or nothing is said of it.
                continue
            for label, size in zip(labels, shape, strict=False):
                if label is not None and label not in set(self.resized):
                    sizes[label] = dims.broadcast(sizes.get(label, 1), size)
        return [[sizes.get(label) for label in labels] for labels in results]

    def labels(
        self, shapes: Sequence[Shape | None], node: Node
    ) -> tuple[list[Labels], list[Labels]]:
        """The labels of the operands and of the results. Raises `NoRule` if a rank does not fit."""
        operand_terms, result_terms = self._terms
        operands: list[Labels] = []
        for slot, (term, shape) in enumerate(zip(operand_terms, shapes, strict=False)):
            if not term or node.input(slot) is None:
                operands.append(())
                continue
            if shape is None:
                raise NoRule
            labels = _spread(term, max(len(shape) - len(term) + 1, 0))
            if slot in self.broadcasts:
                labels = labels[max(len(labels) - len(shape), 0) :]
            if len(labels) != len(shape):
                raise NoRule
            operands.append(labels)
        counts = (sum(isinstance(label, int) for label in labels) for labels in operands)
        count = max(counts, default=0)
        return operands, [_spread(term, count) for term in result_terms]

    @functools.cached_property
    def _terms(self) -> tuple[list[str], list[str]]:
        operands, results = self.text.replace(" ", "").replace("...", ".").split("->")
        return operands.split(","), results.split(",")


def _spread(term: str, count: int) -> list[Hashable | None]:
    """The labels of a term whose ellipsis stands for `count` axes, numbered from their end."""
    labels: list[Hashable | None] = []
    for letter in term:
        labels += range(-count, 0) if letter == "." else [None if letter == "_" else letter]
    return labels


def shape_of(value: Value | None) -> Shape:
    """The dims of `value`. Raises `NoRule`."""
    if value is None or value.shape is None:
        raise NoRule
    return value.shape


def every_axis(value: Value | None) -> range:
    """Labels for `value` that are the numbers of its axes. Raises `NoRule`."""
    return range(len(shape_of(value)))


def aligned(value: Value | None, labels: Labels) -> Labels:
    """The last of `labels`, for an operand that is broadcast to a tensor which has them all."""
    rank = len(shape_of(value)) if value else 0
    if rank > len(labels):
        raise NoRule
    return labels[len(labels) - rank :]


def entries(node: Node, name: str) -> tuple[Dim, ...] | None:
    """The integers in a setting, or None if it is absent. Raises `NoRule` if they are unknown."""
    setting = node.get(name)
    if isinstance(setting, Value):
        if setting.elements is None:
            raise NoRule
        return setting.elements
    return setting if setting is None or isinstance(setting, tuple) else (setting,)


def chosen_axes(node: Node, name: str, rank: int) -> list[int] | None:
    """The axes that a setting names, counted from the front. Raises `NoRule`."""
    given = entries(node, name)
    if given is None:
        return None
    axes = [axis % rank for axis in given if isinstance(axis, int) and -rank <= axis < rank]
    if len(axes) != len(given):
        raise NoRule
    return axes


def chosen_axis(node: Node, rank: int, default: int | None = None) -> int:
    """The axis that the setting `axis` names, counted from the front. Raises `NoRule`."""
    match chosen_axes(node, "axis", rank):
        case [axis]:
            return axis
        case None if default is not None and -rank <= default < rank:
            return default % rank
    raise NoRule
