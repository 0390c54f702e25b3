"""What an axis is made of, in terms of the sizes that become dynamic.

An axis is a product of factors, the outermost first, and a factor may be a sum of parts. With a
batch frozen at 1 and an image at 64 x 64:

    heads folded into the batch     12 = batch * 12
    a flattened feature map         64 = h//8 * w//8
    two of those, concatenated      80 = (h//8 * w//8 + h//16 * w//16)

That tells how a Reshape's target changes with the sizes, and which places of a constant belong to
which row of which feature map.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from onnxpass import Array, Dim, Node, PassError, Value, dims


class NotFollowedError(PassError):
    """A size cannot be followed through a node, or a tensor cannot be adapted to it."""

    def __init__(
        self, subject: Node | Value | str, reason: str = "is not understood", advice: str = ""
    ) -> None:
        self.advice = advice
        name = f"the tensor {subject.name!r}" if isinstance(subject, Value) else subject
        super().__init__(f"{name} {reason}")


@dataclass(frozen=True)
class Factor:
    """One factor of an axis: a fixed size, the batch, or a size that follows from lengths."""

    frozen: Dim
    """Its size in the original model."""
    dim: Dim
    """Its size in terms of the new dims."""
    is_batch: bool = False
    lengths: frozenset[str] = frozenset()
    """The names of the new dims, other than the batch, that it depends on."""
    parts: tuple[Layout, ...] = ()
    """What was concatenated to make it, if anything."""

    @property
    def is_dynamic(self) -> bool:
        return self.is_batch or bool(self.lengths)


@dataclass(frozen=True)
class Layout:
    """The factors of one axis, the outermost first."""

    factors: tuple[Factor, ...]

    @staticmethod
    def of(*factors: Factor) -> Layout:
        """The product of `factors`, with fixed neighbours joined."""
        joined: list[Factor] = []
        for factor in factors:
            if joined and not factor.is_dynamic and not joined[-1].is_dynamic:
                factor = _fixed(joined.pop().frozen * factor.frozen)
            if factor.is_dynamic or factor.frozen != 1:
                joined.append(factor)
        return Layout(tuple(joined))

    @staticmethod
    def fixed(size: Dim) -> Layout:
        """An axis that stays as it is."""
        return Layout.of(_fixed(size))

    @staticmethod
    def concatenated(parts: Sequence[Layout]) -> Layout:
        """The axis in which `parts`, none of which holds the batch, lie one after another."""
        frozen, dim = sum(part.frozen for part in parts), sum(part.dim for part in parts)
        return Layout.of(Factor(frozen, dim, lengths=lengths_of(parts), parts=tuple(parts)))

    @property
    def frozen(self) -> Dim:
        return dims.product(factor.frozen for factor in self.factors)

    @property
    def dim(self) -> Dim:
        return dims.product(factor.dim for factor in self.factors)

    @property
    def lengths(self) -> frozenset[str]:
        return frozenset(name for factor in self.factors for name in factor.lengths)

    @property
    def has_batch(self) -> bool:
        return any(factor.is_batch for factor in self.factors)

    @property
    def is_dynamic(self) -> bool:
        return any(factor.is_dynamic for factor in self.factors)

    @property
    def outside_batch(self) -> Dim:
        """The product of the factors before the batch. Where it is 1, each row is one block."""
        kinds = [factor.is_batch for factor in self.factors]
        return Layout(self.factors[: kinds.index(True)]).frozen if True in kinds else 1

    @property
    def batch(self) -> Layout:
        """The batch of this axis, without its other factors."""
        return Layout.of(*(factor for factor in self.factors if factor.is_batch))

    @property
    def one_row(self) -> Layout:
        """This axis without its batch."""
        return Layout.of(*(factor for factor in self.factors if not factor.is_batch))

    @property
    def frozen_batch(self) -> Layout:
        """This axis with the batch at its frozen size."""
        return Layout.of(*(_fixed(f.frozen) if f.is_batch else f for f in self.factors))

    @property
    def shrinks_from_the_end(self) -> bool:
        """Whether a shorter input has the first places of this axis, and no others."""
        if not self.is_dynamic:
            return True
        first, *inner = self.factors
        if any(factor.is_dynamic for factor in inner):
            return False
        if not first.parts:
            return True
        *earlier, last = first.parts
        return last.shrinks_from_the_end and not any(part.is_dynamic for part in earlier)

    def places(self, lengths: Mapping[str, int], total: int) -> Array | None:
        """Which of the `total` frozen places a shorter input has, or None if that is not known.

        For 2 x 2 of a feature map that is frozen at 3 x 3, they are 0, 1, 3 and 4.
        """
        sizes = [factor.frozen for factor in self.factors]
        known = [size for size in sizes if isinstance(size, int)]
        if len(sizes) - len(known) > 1:
            return None
        found = np.zeros(1, np.int64)
        for factor, size in zip(self.factors, sizes, strict=True):
            count = size if isinstance(size, int) else total // max(int(np.prod(known)), 1)
            own = _factor_places(factor, lengths, count)
            if own is None:
                return None
            found = np.add.outer(found * count, own).ravel()
        return found


Layouts: TypeAlias = tuple[Layout, ...]
"""The layout of each axis of a tensor."""


def lengths_of(layouts: Iterable[Layout]) -> frozenset[str]:
    """The names of the lengths that any of these axes depends on."""
    return frozenset(name for layout in layouts for name in layout.lengths)


def with_batch_alone(layouts: Layouts) -> Layouts:
    """With a batch of 1 that shares an axis moved to the nearest unit axis, if there is one."""
    units = [axis for axis, layout in enumerate(layouts) if not layout.factors]
    for holder, layout in enumerate(layouts):
        if units and layout.has_batch and layout.one_row.factors and layout.batch.frozen == 1:
            nearest = min(units, key=lambda axis: abs(axis - holder))
            return tuple(
                layout.batch if a == nearest else own.one_row for a, own in enumerate(layouts)
            )
    return layouts


def around_batch(layouts: Layouts) -> tuple[Layout, Layout, Layout] | None:
    """A tensor as three axes: all before its batch, the batch, and all after it."""
    factors = [factor for layout in layouts for factor in layout.factors]
    for index, factor in enumerate(factors):
        if factor.is_batch:
            return Layout.of(*factors[:index]), Layout.of(factor), Layout.of(*factors[index + 1 :])
    return None


def _factor_places(factor: Factor, lengths: Mapping[str, int], total: int) -> Array | None:
    if not factor.parts:
        count = dims.evaluate(factor.dim, lengths) if factor.lengths else total
        return np.arange(min(count, total)) if isinstance(count, int) else None
    found, start = [], 0
    for part in factor.parts:
        size = part.frozen
        if not isinstance(size, int) or (own := part.places(lengths, size)) is None:
            return None
        found.append(start + own)
        start += size
    return np.concatenate(found)


def _fixed(size: Dim) -> Factor:
    return Factor(size, size)
