"""Which lengths a rewritten model can take, and what had to be guessed on the way."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnxpass import Dim, Node, dims
from onnxpass_passes.edit.dynamic.layouts import NotFollowedError
from onnxpass_passes.edit.dynamic.selection import NewDim

_MAX_STEP = 512
_PROBES = 8


@dataclass(frozen=True)
class Guess:
    """A constant that holds a length, and how it was read."""

    lengths: frozenset[str]
    text: str
    table: str | None = None
    """The name of the constant, if it has nothing to offer a longer input."""


@dataclass(frozen=True)
class ValidSizes:
    """Every `step`-th size from `least` to `most`."""

    least: int
    step: int
    most: int | None

    def at_most(self, size: int) -> int:
        """The nearest valid size that is not above `size`, or else the least."""
        size = min(size, self.most or size)
        return max(size - (size - self.least) % self.step, self.least)

    def __str__(self) -> str:
        remainder, terms = self.least % self.step, []
        if remainder:
            terms.append(f"{remainder} more than a multiple of {self.step}")
        elif self.step > 1:
            terms.append(f"a multiple of {self.step}")
        if self.least > self.step:
            terms.append(f"at least {self.least}")
        if self.most is not None:
            terms.append(f"at most {self.most}")
        return " and ".join(terms)


@dataclass
class Limits:
    """Collects the conditions on the lengths while they are followed through a graph."""

    guesses: list[Guess] = field(default_factory=list)
    _equal: dict[tuple[Dim, Dim], Node] = field(default_factory=dict)
    _least: dict[tuple[Dim, int], Node] = field(default_factory=dict)

    def require_equal(self, node: Node, a: Dim, b: Dim) -> None:
        """Note that `node` needs two sizes to agree, as where a feature map is upsampled."""
        if a != b:
            self._equal.setdefault((a, b), node)

    def require_at_least(self, node: Node, dim: Dim, least: int) -> None:
        """Note that `node` needs so many places."""
        self._least.setdefault((dim, least), node)

    def guesses_for(self, length: str) -> list[Guess]:
        """The guesses that one length rests on."""
        return [guess for guess in self.guesses if length in guess.lengths]

    def objector(self, sizes: Mapping[str, int]) -> Node | None:
        """A node that is proven not to take these sizes of the lengths."""
        for (a, b), node in self._equal.items():
            difference = dims.evaluate(a - b, sizes)
            if isinstance(difference, int) and difference:
                return node
        for (dim, least), node in self._least.items():
            size = dims.evaluate(dim, sizes)
            if isinstance(size, int) and size < least:
                return node
        return None

    def valid_sizes(self, length: NewDim, every: Sequence[NewDim]) -> ValidSizes:
        """The sizes that `length` may have while the other lengths have their frozen ones.

        Strides make the conditions periodic, so this looks for the least period that holds.

        Raises:
            NotFollowedError: If the frozen size is the only one.
        """
        frozen = {other.name: other.frozen for other in every}

        def objector(steps: int, step: int) -> Node | None:
            return self.objector(frozen | {length.name: length.frozen + steps * step})

        def is_period(step: int) -> bool:
            # One side is enough, since a table may end at the frozen size. It is looked at far
            # out too, because a stride also lets a few neighbours of each multiple pass.
            counts = [2**power - extra for power in range(1, _PROBES) for extra in (0, 1)]
            below = [-count for count in counts if count * step < length.frozen]
            return any(ns and not any(objector(n, step) for n in ns) for ns in (counts, below))

        step = next(filter(is_period, range(1, _MAX_STEP + 1)), None)
        if step is None:
            reason = f"takes no size of {length.name!r} but {length.frozen} while the others stay"
            raise NotFollowedError(objector(1, 1) or "the model", reason)
        shorter = range(0, -((length.frozen - 1) // step) - 1, -1)
        longer = range((dims.MAX_SIZE // 2 - length.frozen) // step)
        down, up = (
            bisect.bisect(side, False, key=lambda n: objector(n, step) is not None)
            for side in (shorter, longer)
        )
        most = length.frozen + (up - 1) * step if up < len(longer) else None
        return ValidSizes(length.frozen - (down - 1) * step, step, most)
