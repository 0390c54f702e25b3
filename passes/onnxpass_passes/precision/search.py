"""Finding the plan that saves most within the budget.

The errors of different layers are nearly independent, so their squares add. Every change of one
layer to a bolder option then has a price, in squared error for each second or byte saved, and
making the changes from the cheapest to the dearest gives a *ladder* of ever bolder plans. With
layers A (saves 3, error 1) and B (saves 4, error 2), it is {}, {A}, {A, B}, with errors 0, 1, 2.2.

The sums only order the plans. How far to climb is settled by running them.
"""

from __future__ import annotations

import bisect
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from onnxpass_passes.precision.layers import Layer
from onnxpass_passes.precision.options import Option

_MOST_TRIES = 7
_AIM = 0.97
"""A little under the budget, so that the next try is likely to be the last."""


@dataclass(frozen=True)
class _Step:
    layer: Layer
    option: Option
    saving: float
    squared_error: float


class Ladder:
    """Plans from rung 0, which leaves all in float, to rung `top`, which saves all it can.

    Args:
        errors: For each option of each layer, the error if that is the only change.
    """

    def __init__(self, errors: Mapping[Layer, Mapping[Option, float]]) -> None:
        steps = (step for layer in errors for step in _steps(layer, errors[layer]))
        self._steps = sorted(steps, key=lambda step: step.squared_error / step.saving)
        self.top = len(self._steps)
        self.savings = [0.0, *itertools.accumulate(step.saving for step in self._steps)]
        squares = itertools.accumulate(step.squared_error for step in self._steps)
        self.errors = [0.0, *map(math.sqrt, squares)]

    def plan(self, rung: int) -> dict[Layer, Option]:
        """The option of each layer that does not stay in float."""
        return {step.layer: step.option for step in self._steps[:rung]}

    def climb(self, excess: Callable[[int], float], enough: float) -> int:
        """About the highest rung whose `excess`, its error over the budget, is at most 1.

        The search ends when no more than `enough` is left to save.
        """
        fitting, failing, rung = 0, self.top + 1, self.top
        for _ in range(_MOST_TRIES):
            if self.savings[failing - 1] - self.savings[fitting] <= (enough if fitting else 0):
                break
            found = excess(rung)
            fitting, failing = (rung, failing) if found <= 1 else (fitting, rung)
            guess = self._guess(rung, found)
            rung = guess if fitting < guess < failing else (fitting + failing + 1) // 2
        return fitting

    def descend(self, rung: int, excess: Callable[[int], float]) -> int:
        """The first rung, from `rung` down, whose `excess` is at most 1."""
        for attempt in range(_MOST_TRIES):
            if not rung or (found := excess(rung)) <= 1:
                return rung
            # There is no way back up, so the strides start short and grow.
            guess = self._guess(rung, found ** (0.5 + attempt / 4))
            rung = max(min(guess, rung - 1 - attempt), 0)
        return 0

    def _guess(self, rung: int, excess: float) -> int:
        """The rung that would just fit, if errors were in proportion to the predicted ones."""
        if not 0 < excess < math.inf:
            return rung // 2 if excess else self.top
        return bisect.bisect_right(self.errors, _AIM * self.errors[rung] / excess) - 1


class Margin:
    """By what factor the upper bound of an error lies above it, pooled over the plans tried.

    Some models magnify any noise on a few inputs. One plan on a dozen samples seldom shows that,
    and one that does not then seems both accurate and steady. All the plans together do show it.

    Args:
        count: The number of independent samples that the factor is for.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._variances: list[float] = []

    def add(self, factor: float, count: int) -> None:
        """Take in one plan's factor on `count` independent samples."""
        self._variances.append(math.log(factor) ** 2 * count / self._count)

    @property
    def factor(self) -> float:
        """That of a typical plan."""
        return math.exp(math.sqrt(statistics.fmean(self._variances)))


def _steps(layer: Layer, errors: Mapping[Option, float]) -> Iterator[_Step]:
    """The way along the lower convex hull of the options, on which prices only rise."""
    # A metric that counts changed rows is often 0. Then what saves more is taken to harm more.
    ranked = sorted(errors, key=lambda option: option.saving)
    squares = {option: errors[option] ** 2 + 1e-18 * 4**i for i, option in enumerate(ranked)}
    saving = square = 0.0
    while bolder := [option for option in ranked if option.saving > saving]:
        prices = [(squares[option] - square) / (option.saving - saving) for option in bolder]
        best = bolder[prices.index(min(prices))]
        yield _Step(layer, best, best.saving - saving, max(squares[best] - square, 0))
        saving, square = best.saving, squares[best]
