"""Judging one version of a model against another, by its values and by the clock."""

from __future__ import annotations

import operator
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from onnxpass import (
    Feeds,
    Model,
    RunError,
    Runner,
    Runtime,
    SpeedUp,
    Tolerance,
    time_sessions,
    timing_feeds,
)

_BATCH_SECONDS = 0.12
_FEWEST_BATCHES = 3
_MOST_BATCHES = 8
_GAIN = 1.01
"""A smaller speed-up, as the mean over the feeds, is not worth a rewrite."""
_LOSS = 0.985
"""A speed-up from here to 1 cannot be told from noise."""


@dataclass(frozen=True)
class Gain:
    """The speed-up on each set of feeds."""

    ratios: tuple[float, ...]

    @property
    def mean(self) -> float:
        """The geometric mean."""
        return statistics.geometric_mean(self.ratios)

    @property
    def is_loss(self) -> bool:
        """Whether any feeds became slower."""
        return min(self.ratios) < _LOSS

    @property
    def is_win(self) -> bool:
        """Whether the feeds became faster on the whole, and none slower."""
        return self.mean >= _GAIN and not self.is_loss

    def __mul__(self, other: Gain) -> Gain:
        return Gain(tuple(map(operator.mul, self.ratios, other.ratios)))

    def __str__(self) -> str:
        return ", ".join(f"{ratio:.2f}x" for ratio in self.ratios)


class Referee:
    """Holds the feeds, and what the original makes of them. Raises `RunError` if it fails."""

    def __init__(
        self, model: Model, given: Sequence[Feeds], runtime: Runtime, tolerance: Tolerance
    ) -> None:
        self._runtime, self._tolerance = runtime, tolerance
        runner = Runner(model, runtime)
        self._feeds = timing_feeds(runner, given, count=2)
        self._expected = [self._steady_outputs(runner, feeds) for feeds in self._feeds]
        runner.close()
        self.no_gain = Gain((1.0,) * len(self._feeds))

    def load(self, model: Model) -> Runner:
        """The model as it is now. Raises `RunError` unless it gives the original's values."""
        runner = Runner(model, self._runtime)
        for feeds, expected in zip(self._feeds, self._expected, strict=True):
            actual = runner.run(feeds)
            for name, value in expected.items():
                if problem := self._tolerance.compare(value, actual[name]).problem:
                    raise RunError(f"in the output {name!r}, {problem}")
        return runner

    def race(self, old: Runner, new: Runner) -> Gain:
        """How much faster `new` is."""
        return Gain(tuple(self._speed_up(old, new, feeds) for feeds in self._feeds))

    def _speed_up(self, old: Runner, new: Runner, feeds: Feeds) -> float:
        sessions, runtime = [old.session, new.session], self._runtime
        alone = runtime.threads == 1 and runtime.provider == Runtime.provider
        before: list[list[float]] = []
        after: list[list[float]] = []
        while True:
            clock: Literal["cpu", "wall"] = "cpu" if alone else "wall"
            # A session's second run still allocates, so the first batch starts with a warm-up.
            times = time_sessions(sessions, [feeds] * 2, _BATCH_SECONDS, clock, warm=bool(before))
            before.append(times[0])
            after.append(times[1])
            if len(before) >= _FEWEST_BATCHES:
                found = SpeedUp.of(before, after)
                if found.low > _LOSS or found.high < 1 or len(before) == _MOST_BATCHES:
                    return found.ratio

    def _steady_outputs(self, runner: Runner, feeds: Feeds) -> dict[str, Any]:
        """The outputs, less those that differ from one run to the next."""
        outputs = runner.run(feeds)
        for _ in range(3 * runner.may_be_random):
            again = runner.run(feeds)
            outputs = {
                name: value
                for name, value in outputs.items()
                if not self._tolerance.compare(value, again[name]).problem
            }
        return outputs
