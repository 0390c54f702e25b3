"""Timing sessions side by side, and what can be concluded from the samples."""

from __future__ import annotations

import functools
import math
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from onnxpass.errors import UsageError
from onnxpass.runtime.feeds import Feeds
from onnxpass.runtime.local import local_clock
from onnxpass.runtime.measure import time_run
from onnxpass.runtime.runner import Clock, Runner, as_arrays

CONFIDENCE = 0.99

# Student's t for a two-sided interval of that confidence, by the number of batches.
_T = {2: 63.657, 3: 9.925, 4: 5.841, 5: 4.604, 6: 4.032, 7: 3.707, 8: 3.499}
# Two copies of one model stay this far apart for a whole process, through where their pages lie.
_BIAS = 0.01


@dataclass(frozen=True)
class SpeedUp:
    """How many times as fast one model is as another, with a 99% confidence interval."""

    ratio: float
    low: float
    high: float

    @classmethod
    def of(cls, before: Sequence[Sequence[float]], after: Sequence[Sequence[float]]) -> SpeedUp:
        """From two or more batches of times, in which runs at the same place are a pair.

        Runs close in time share their luck, so only the batches count as independent samples.
        """
        if len(before) < 2:
            raise UsageError("a confidence interval needs at least two batches of runs")
        logs = [
            statistics.median(math.log(a / b) for a, b in zip(old, new, strict=False))
            for old, new in zip(before, after, strict=True)
        ]
        centre, error = statistics.fmean(logs), statistics.stdev(logs) / math.sqrt(len(logs))
        reach = _T[min(len(logs), max(_T))] * error + _BIAS
        return cls(math.exp(centre), math.exp(centre - reach), math.exp(centre + reach))

    @property
    def verdict(self) -> Literal["faster", "slower", "no measurable difference"]:
        """What the interval shows."""
        if self.low > 1:
            return "faster"
        return "slower" if self.high < 1 else "no measurable difference"

    def __str__(self) -> str:
        return f"{self.ratio:.2f}x ({self.low:.2f}x to {self.high:.2f}x): {self.verdict}"


def time_sessions(
    sessions: Sequence[Any],
    feeds: Sequence[Feeds],
    seconds: float,
    clock: Clock = "wall",
    *,
    warm: bool = False,
) -> list[list[float]]:
    """One batch: the seconds that each session takes on its feeds, round by round.

    Args:
        sessions: `Runner`s, in any backend, or onnxruntime's `InferenceSession`s.
        feeds: One set for each session.
        seconds: How long to go on. A round runs all in random order, and at least one is made.
        clock: The cpu clock suits only sessions of one thread. A coarse one gives way to wall.
        warm: Whether the sessions have run on these feeds before, so that first runs count too.
    """
    if clock == "cpu" and _cpu_clock_is_coarse():
        clock = "wall"
    samples: list[list[float]] = [[] for _ in sessions]
    entries = list(zip(sessions, map(as_arrays, feeds), samples, strict=True))
    order, deadline = random.Random(), time.monotonic() + seconds
    while not samples[0] or time.monotonic() < deadline:
        order.shuffle(entries)
        for session, arrays, times in entries:
            times.append(_time(session, arrays, clock, warm=warm or bool(times)))
    return samples


def _cpu_clock_is_coarse() -> bool:
    """Windows counts CPU time in ticks of 15.6 ms, whatever `time.get_clock_info` says."""
    read = local_clock("cpu")
    start = read()
    while (now := read()) == start:
        pass
    return now - start > 1e-3


def _time(session: Any, feeds: Feeds, clock: Clock, *, warm: bool) -> float:
    if isinstance(session, Runner):
        return session.time(feeds, clock, warm=warm)
    return time_run(functools.partial(session.run, None, feeds), local_clock(clock), warm=warm)
