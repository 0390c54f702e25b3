"""What a model with other sizes must compute: the frozen one, row by row, on padded input."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxpass import (
    Case,
    Contract,
    Feeds,
    Model,
    Outputs,
    RunError,
    Tolerance,
    Trial,
    VerificationError,
)
from onnxpass_passes.edit.dynamic.layouts import Layouts
from onnxpass_passes.edit.dynamic.padding import LeakTest, Padding, cropped, frozen_feeds
from onnxpass_passes.edit.dynamic.selection import NewDim

BATCH_SIZES = (1, 3, 7)

_MAX_FEEDS = 2
_NO_LEAK = Tolerance(rtol=1e-6, atol=0)


@dataclass(frozen=True)
class Rows:
    """Where the rows of a batch lie, and how many to try."""

    batch: NewDim
    outputs: Mapping[str, int | None]
    """None where the rows are stacked on a new first axis. Outputs left out have no rows."""
    counts: Sequence[int] = BATCH_SIZES


@dataclass
class ByFrozenModel(Contract):
    """Each row is the original's result for that row alone, padded to the frozen lengths.

    Padding is not always neutral: a backward RNN or an unmasked mean reads it. Then the original
    says nothing of a shorter input, as it never does of a longer one, and the result is only run.
    """

    paddings: Sequence[Padding]
    layouts: Mapping[str, Layouts]
    trials: Sequence[Mapping[str, int]]
    """The sizes of all lengths, for each run. Every number of rows is tried on the first."""
    rows: Rows | None = None
    original: Model | None = None
    """What is tested for leaks along the `leaky` lengths."""
    leaky: frozenset[str] = frozenset()
    """The lengths along which the padding may show. Along the others that is a failure."""
    measuring: frozenset[str] = frozenset()
    """The outputs that read a length as a number, which padding changes."""
    _tried: dict[str, bool] = field(default_factory=dict)
    """Whether each set of lengths was compared, or only run."""

    @property
    def compared_with(self) -> str:  # type: ignore[override]
        words = "the frozen model"
        if self.rows:
            words += f", row by row at {self.rows.batch.name} = {_listed(self.rows.counts)}"
        if self.paddings and (compared := [key for key, known in self._tried.items() if known]):
            words += f", on inputs of {'; '.join(compared)}, padded where they are shorter"
        if only_run := [key for key, known in self._tried.items() if not known]:
            words += f". It tells nothing of {'; '.join(only_run)}, where the result was only run"
        return words

    @property
    def advice(self) -> str:
        if self.original is None or all(
            padding.length.name in self.leaky for padding in self.paddings
        ):
            return ""
        return (
            "A guess about a length is confirmed only by a model that ignores the padding. If it "
            "takes another filler, give that with fill. If you trust the guesses, turn "
            "verification off (--no-verify), and they are listed."
        )

    def cases(self, trial: Trial) -> Iterator[Case]:
        given = (self._at_frozen_batch(feeds) for feeds in trial.given)
        bases = frozen_feeds(trial.before, itertools.islice(given, 8), self.paddings)[:_MAX_FEEDS]
        counts = self.rows.counts if self.rows else [1]
        runs = [(self.trials[0], count) for count in counts]
        runs += [(sizes, counts[:2][-1]) for sizes in self.trials[1:]]
        comparable = [self._comparable(trial, bases[0], sizes) for sizes, _ in runs]
        for number, base in enumerate(bases):
            for turn, ((sizes, count), names) in enumerate(zip(runs, comparable, strict=True)):
                if number and not names:
                    continue
                try:
                    case = self._case(trial, base, sizes, count, names)
                except RunError:
                    if not turn:
                        raise
                    continue
                if case.expected and turn and not any(map(np.size, case.expected.values())):
                    continue
                self._tried[", ".join(f"{name} = {n}" for name, n in sizes.items())] = bool(names)
                yield case

    def _comparable(self, trial: Trial, feeds: Feeds, sizes: Mapping[str, int]) -> set[str]:
        """The outputs of which the original tells what they are at these lengths."""
        names = {port.name for port in trial.before.outputs}
        if any(sizes[p.length.name] > p.length.frozen for p in self.paddings):
            return set()
        for padding in self.paddings:
            name, frozen = padding.length.name, padding.length.frozen
            if names and self.original and name in self.leaky and sizes[name] < frozen:
                others = {p.length.name: p.length.frozen for p in self.paddings}
                test = LeakTest(
                    self.original, padding, self.layouts, trial.before.runtime, _NO_LEAK
                )
                try:
                    names -= {*self.measuring, *test.leaks(feeds, [others | {name: sizes[name]}])}
                except RunError:
                    return set()
        return names

    def _case(
        self, trial: Trial, base: Feeds, sizes: Mapping[str, int], count: int, names: set[str]
    ) -> Case:
        rows = self._distinct_rows(trial, base, count)
        for padding in self.paddings:
            rows = [padding.resized(row, sizes[padding.length.name]) for row in rows]
        feeds = dict(rows[0])
        for name, axis in self.rows.batch.axes if self.rows else ():
            feeds[name] = np.concatenate([row[name] for row in rows], axis)
        results = [self._expected(trial, row, sizes) for row in rows] if names else []
        expected = {name: self._stacked(name, [r[name] for r in results]) for name in sorted(names)}
        return Case(feeds, expected)

    def _at_frozen_batch(self, feeds: Feeds) -> Feeds:
        """One row, or the user's feeds for the new model, cut or repeated to the frozen batch."""
        result = dict(feeds)
        for name, axis in self.rows.batch.axes if self.rows else ():
            if self.rows and np.ndim(feeds.get(name, 0)) > axis:
                taken = np.arange(self.rows.batch.frozen)
                result[name] = np.take(result[name], taken, axis, mode="wrap")
        return result

    def _distinct_rows(self, trial: Trial, base: Feeds, count: int) -> list[Feeds]:
        """Feeds of one row each. Equal rows would hide mistakes, and so would equally full ones."""
        if self.rows is None:
            return [base]
        rows: list[Feeds] = []
        for seed in range(count):
            fresh = trial.before.generator.generate(seed=seed) if seed else base
            row = dict(base)
            for name, axis in self.rows.batch.axes:
                array = np.resize(fresh.get(name, base[name]), np.shape(base[name]))
                row[name] = np.take(array, [0], axis)
                if array.dtype.kind == "f" and np.abs(array).max(initial=0) > 1:
                    # A threshold then selects more in one row, and fewer in another.
                    row[name] = row[name] * array.dtype.type((1, 1, 0.125, 4)[seed % 4])
            rows.append(row)
        return rows

    def _expected(self, trial: Trial, row: Feeds, sizes: Mapping[str, int]) -> Outputs:
        for padding in self.paddings:
            row = padding.padded(row)
        return cropped(trial.before.run(self._at_frozen_batch(row)), self.layouts, sizes)

    def _stacked(self, name: str, results: list[Any]) -> object:
        """One output for all rows, from the frozen model's result for each."""
        if self.rows is None or name not in self.rows.outputs:
            return results[0]
        axis, frozen = self.rows.outputs[name], self.rows.batch.frozen
        if isinstance(results[0], list):
            return [item for result in results for item in result[: len(result) // frozen]]
        if len({result.shape for result in results}) > 1:
            raise VerificationError(
                f"verification failed: the rows of {name!r} differ in size, so they cannot be "
                "stacked. Drop that output with prune_outputs, or cut the model before it."
            )
        if axis is None:
            return np.stack(results)
        return np.concatenate([np.split(result, frozen, axis)[0] for result in results], axis)


def _listed(numbers: Sequence[int]) -> str:
    *first, last = map(str, numbers)
    return f"{', '.join(first)} and {last}" if first else last
