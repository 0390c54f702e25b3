"""Timing two models against each other, for just as long as it takes to tell which is faster.

A sample is the log of the ratio of their times in one short round. Most races are settled by a few
samples, since the noise is known from the races before. A win has to stand three standard errors
clear of a tie, so that noise keeps no rewrite. A race that cannot end in a win is given up early.
"""

from __future__ import annotations

import itertools
import math
import statistics
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxpass import Feeds, Runner, time_sessions

LEAST_GAIN = 1.015
"""A smaller speed-up is not worth a rewrite: two copies of one model can stay 1% apart."""
_LARGE_GAIN = 1.04
"""A race that promises this much is worth twice the patience."""
_LEAST_LOSS = 0.985
_WIN_ERRORS, _LOSS_ERRORS = 3.0, 2.0

_ROUND_SECONDS = 0.03
_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 24
# A race that is still open ends after this long, or after so many rounds on its slowest feeds.
_PATIENCE_SECONDS, _PATIENCE_ROUNDS = 2.5, 8
_ASSUMED_NOISE = 0.03
"""The difference between two samples, until there are two."""


@dataclass(frozen=True)
class Gain:
    """The speed-up on each set of feeds."""

    ratios: tuple[float, ...]
    errors: tuple[float, ...]
    """The standard error of the log of each ratio."""

    @classmethod
    def none(cls, count: int) -> Gain:
        """That of a model over itself, on `count` sets of feeds."""
        return cls((1.0,) * count, (0.0,) * count)

    @property
    def mean(self) -> float:
        """The geometric mean of the ratios."""
        return statistics.geometric_mean(self.ratios)

    @property
    def error(self) -> float:
        """The standard error of the log of `mean`."""
        return math.hypot(*self.errors) / len(self.errors)

    @property
    def is_loss(self) -> bool:
        """Whether any feeds became slower, beyond noise."""
        return any(
            ratio < _LEAST_LOSS and math.log(ratio) + _LOSS_ERRORS * error < 0
            for ratio, error in zip(self.ratios, self.errors, strict=True)
        )

    @property
    def is_win(self) -> bool:
        """Whether the feeds became faster on the whole, beyond noise, and none slower."""
        is_clear = math.log(self.mean) > _WIN_ERRORS * self.error
        return self.mean >= LEAST_GAIN and is_clear and not self.is_loss

    def __mul__(self, other: Gain) -> Gain:
        ratios = (a * b for a, b in zip(self.ratios, other.ratios, strict=True))
        return Gain(tuple(ratios), tuple(map(math.hypot, self.errors, other.errors)))

    def __str__(self) -> str:
        return ", ".join(f"{ratio:.2f}x" for ratio in self.ratios)


@dataclass
class _Samples:
    """What one race has measured on one set of feeds."""

    logs: list[float] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def round_seconds(self) -> float:
        return max(self.seconds / len(self.logs), _ROUND_SECONDS)

    @property
    def differences(self) -> list[float]:
        """These show the noise, whatever the speed-up is."""
        return [abs(a - b) for a, b in itertools.pairwise(self.logs)]


class Racer:
    """Races models on some feeds, and learns how noisy the machine is on each."""

    def __init__(self, feeds: Sequence[Feeds]) -> None:
        self._feeds = feeds
        self._noise: list[list[float]] = [[] for _ in feeds]
        self._warm: weakref.WeakSet[Runner] = weakref.WeakSet()

    def race(self, old: Runner, new: Runner, *, for_win: bool = True, patience: int = 1) -> Gain:
        """How much faster `new` is than `old`, each in its own runtime.

        Args:
            old: One model.
            new: The other.
            for_win: Whether a win is to be proven, or only a loss to be ruled out.
            patience: How many times as long as usual a race may stay open.

        Raises:
            RunError: One of them does not run.
        """
        self._warm_up(old)
        self._warm_up(new)
        samples = [_Samples() for _ in self._feeds]
        for index in range(len(samples)):
            self._sample(old, new, index, samples[index])
        while (chosen := self._next(samples, for_win, patience)) is not None:
            self._sample(old, new, chosen, samples[chosen])
        gain = self._gain(samples)
        for noise, own in zip(self._noise, samples, strict=True):
            noise += own.differences
        return gain

    def _warm_up(self, runner: Runner) -> None:
        """Run a model unless it is warm. A session still allocates in its second run of a size."""
        if runner not in self._warm:
            for feeds, _ in itertools.product(self._feeds, range(2)):
                runner.run(feeds)
            self._warm.add(runner)

    def _sample(self, old: Runner, new: Runner, index: int, samples: _Samples) -> None:
        has_cpu_clock = old.runtime.has_cpu_clock and new.runtime.has_cpu_clock
        feeds = [self._feeds[index]] * 2
        before, after = time_sessions(
            [old, new], feeds, _ROUND_SECONDS, "cpu" if has_cpu_clock else "wall", warm=True
        )
        pairs = zip(before, after, strict=True)
        samples.logs.append(statistics.median(math.log(a / b) for a, b in pairs))
        samples.seconds += sum(before) + sum(after)

    def _gain(self, samples: Sequence[_Samples]) -> Gain:
        pairs = zip(self._noise, samples, strict=True)
        differences = [[*earlier, *own.differences] for earlier, own in pairs]
        pooled = list(itertools.chain(*differences)) or [_ASSUMED_NOISE]
        # A few differences may all be small by chance. Student's t widens in about this way.
        doubt = 1 + 4 / len(pooled) ** 1.5 + 2 / len(pooled)
        ratios, errors = [], []
        for seen, own in zip(differences, samples, strict=True):
            # For normal noise, the mean difference is 1.13 standard deviations. Outliers raise it
            # more than they move a median, which makes up for a median's own wider spread.
            typical = statistics.fmean([*seen, *[statistics.fmean(pooled)] * 2])
            ratios.append(math.exp(statistics.median(own.logs)))
            errors.append(doubt * typical / math.sqrt(len(own.logs)))
        return Gain(tuple(ratios), tuple(errors))

    def _next(self, samples: Sequence[_Samples], for_win: bool, patience: int) -> int | None:
        """The feeds to time next, or None if the race is over."""
        gain = self._gain(samples)
        in_doubt = _in_doubt(gain, [len(own.logs) for own in samples], for_win)
        slowest = max(own.round_seconds for own in samples)
        seconds = patience * max(_PATIENCE_SECONDS, _PATIENCE_ROUNDS * slowest)
        if gain.mean >= _LARGE_GAIN:
            seconds *= 2
        if sum(own.round_seconds * len(own.logs) for own in samples) >= seconds:
            return None

        def worth(index: int) -> float:
            """By how much a second of timing on these feeds lowers the variance."""
            own = samples[index]
            return gain.errors[index] ** 2 / (len(own.logs) + 1) / own.round_seconds

        most = patience * _MOST_SAMPLES
        open_feeds = (index for index in in_doubt if len(samples[index].logs) < most)
        return max(open_feeds, key=worth, default=None)


def _in_doubt(gain: Gain, counts: Sequence[int], for_win: bool) -> Sequence[int]:
    """The feeds on which more samples may still change the verdict."""
    everywhere = range(len(counts))
    slower = [index for index in everywhere if gain.ratios[index] < _LEAST_LOSS]
    if sum(counts) <= max(len(counts), _FEWEST_SAMPLES):
        return everywhere  # Nothing is known of this race's noise yet.
    if gain.is_loss:
        # One sample may be an outlier, and more so where it would throw away a large gain.
        wanted = 2 * _FEWEST_SAMPLES if gain.mean >= _LARGE_GAIN else _FEWEST_SAMPLES
        return [index for index in slower if counts[index] < wanted]
    if gain.is_win or not for_win:
        return [index for index in everywhere if counts[index] < _FEWEST_SAMPLES] or slower
    is_hopeless = math.log(gain.mean / LEAST_GAIN) + gain.error / 2 < 0
    return [] if is_hopeless and sum(counts) >= _FEWEST_SAMPLES * len(counts) else everywhere
