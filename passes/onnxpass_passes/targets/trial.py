"""Running one model both in a target's runtime and in onnxruntime."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxpass import Feeds, Model, RunError, Runner, Runtime, Tolerance, Verifier, timing_feeds

_MOST_GIVEN = 4


@dataclass(frozen=True)
class Failure:
    """How a runtime went wrong on some feeds."""

    feeds: Feeds
    cause: str
    ran: bool
    """Whether it gave wrong values, as against an error."""


@dataclass(frozen=True)
class RuntimeTrial:
    """A runtime, and how far it may depart from onnxruntime."""

    runtime: Runtime
    tolerance: Tolerance

    @property
    def reference(self) -> Runtime:
        """onnxruntime, without optimizations of its own."""
        return replace(self.runtime.reference, level="none")

    def failure(self, model: Model, feed_sets: Sequence[Feeds]) -> Failure | None:
        """The first failure of `model` in the runtime, on feeds that onnxruntime runs it on."""
        expected, actual = Runner(model, self.reference), Runner(model, self.runtime)
        for feeds in feed_sets:
            try:
                actual.run(feeds)
            except RunError as error:
                if _runs(expected, feeds):
                    return Failure(feeds, str(error), ran=False)
                continue
            verdict = Verifier.of(expected, [feeds], self.tolerance).judge(actual, keep_open=True)
            if verdict.status == "failed":
                return Failure(feeds, verdict.reason, ran=True)
        return None

    def choose_feeds(self, model: Model, given: Sequence[Feeds]) -> list[Feeds]:
        """A few of `given`, or else generated feeds, with others that look for trouble.

        Raises:
            RunError: onnxruntime runs the model on none.
        """
        runner = Runner(model, self.reference)
        chosen = timing_feeds(runner, given, count=2, most=_MOST_GIVEN)
        runner.run(chosen[0])
        others = list(runner.generator.variations(chosen[0]))
        if has_dynamic_shapes(model) and len(set(map(_shapes, chosen))) == 1:
            # A runtime may take the first sizes that it sees, or a batch of one, for fixed.
            resized = (f for f in runner.generator.candidates() if _shapes(f) != _shapes(chosen[0]))
            with contextlib.suppress(RunError):
                others += itertools.islice(resized, 1)
        # These runtimes take an input with a default for a constant.
        required = {value.name for value in runner.inputs if not value.has_default}
        return chosen + [f for f in others if f.keys() <= required and _runs(runner, f)]


def has_dynamic_shapes(model: Model) -> bool:
    """Whether a caller chooses the size of some input."""
    shapes = (value.shape for value in model.graph.inputs if value.initializer is None)
    return any(shape is None or not all(isinstance(d, int) for d in shape) for shape in shapes)


def _shapes(feeds: Feeds) -> tuple[object, ...]:
    return tuple(
        sorted((name, np.shape(v)) for name, v in feeds.items() if not isinstance(v, list))
    )


def _runs(runner: Runner, feeds: Feeds) -> bool:
    try:
        runner.run(feeds)
    except RunError:
        return False
    return True
