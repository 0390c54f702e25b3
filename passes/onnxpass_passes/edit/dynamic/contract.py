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
    Trial,
    VerificationError,
)
from onnxpass_passes.edit.dynamic.layouts import Layouts
from onnxpass_passes.edit.dynamic.padding import NO_LEAK, LeakTest, Padding, cropped, frozen_feeds
from onnxpass_passes.edit.dynamic.selection import NewDim

BATCH_SIZES = (1, 3, 7)

_MAX_SAMPLES = 8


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
    If such a length rests on a guess, nothing confirms that, and the result is unverified.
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
    guessed: frozenset[str] = frozenset()
    """The lengths that rest on a guess."""
    starts_from_result: bool = False
    """Take the samples from feeds for the new model, in which dynamic sizes have changed too."""
    _unconfirmed: dict[str, None] = field(default_factory=dict)
    """The outputs that would have to confirm a guess, and read the padding."""
    _comparable: dict[str, set[str]] = field(default_factory=dict)
    """For each set of lengths, the outputs that the original speaks of."""
    _tried: dict[str, bool] = field(default_factory=dict)
    """For each set of lengths that became a case, whether anything was compared."""

    @property
    def compared_with(self) -> str:  # type: ignore[override]
        words = "the frozen model"
        if self.rows:
            words += f", row by row at {self.rows.batch.name} = {_listed(self.rows.counts)}"
        if compared := [
            sizes for sizes, is_compared in self._tried.items() if sizes and is_compared
        ]:
            words += f", at {'; '.join(compared)}"
        if len(compared) > 1:
            words += " (shorter inputs padded)"
        if only_run := [sizes for sizes, is_compared in self._tried.items() if not is_compared]:
            words += f"; at {'; '.join(only_run)} it is no guide, and the result was only run"
        return words

    @property
    def advice(self) -> str:  # type: ignore[override]
        if self.guessed <= self.leaky:
            return ""
        return (
            "A guess about a length is confirmed only by a model that ignores the padding. If it "
            "takes another filler, give that with fill. If you trust the guesses, turn "
            "verification off (--no-verify), and they are listed."
        )

    def cases(self, trial: Trial) -> Iterator[Case]:
        whole = trial.after.usable_feeds(trial.given) if self.starts_from_result else trial.given
        given = (row for feeds in whole for row in self._split(feeds))
        samples = frozen_feeds(trial.before, itertools.islice(given, _MAX_SAMPLES), self.paddings)
        counts = self.rows.counts if self.rows else [1]
        # Feeds that look for trouble get the first two cases only, so those have several rows.
        several = counts[len(counts) // 2]
        plan = [(sizes, several) for sizes in self.trials]
        plan += [(self.trials[0], count) for count in counts if count != several]
        if len(samples) > 1 and self.rows is None:
            plan *= 2
        for turn, (sizes, count) in enumerate(plan):
            key = ", ".join(f"{name} = {size}" for name, size in sizes.items())
            if key not in self._comparable:
                self._comparable[key] = self._told_outputs(trial, samples[0], sizes)
            first = turn // len(self.trials) % len(samples)
            known = [*samples[first:], *samples[:first]]
            try:
                case = self._case(trial, known, sizes, count, self._comparable[key])
            except RunError:
                if not turn:
                    raise
                continue  # The original takes no such padded input.
            if not turn or not case.expected or any(map(np.size, case.expected.values())):
                self._tried[key] = bool(case.expected)
                yield case
        if self._unconfirmed:
            # This comes last, so that a difference in what can be compared still fails.
            yield Case(case.feeds, {}, select=self._give_up)

    def _give_up(self, outputs: Outputs) -> Outputs:
        names = ", ".join(map(repr, self._unconfirmed))
        raise RunError(f"the original's padding shows in {names}, so a guess stays unconfirmed")

    def _told_outputs(self, trial: Trial, feeds: Feeds, sizes: Mapping[str, int]) -> set[str]:
        """The outputs of which the original tells what they are at these lengths."""
        names = {output.name for output in trial.before.outputs}
        frozen = {padding.length.name: padding.length.frozen for padding in self.paddings}
        if any(size > frozen[name] for name, size in sizes.items()):
            return set()
        for padding in self.paddings:
            name, runtime = padding.length.name, trial.before.runtime
            if names and self.original and name in self.leaky and sizes[name] < frozen[name]:
                test = LeakTest(self.original, padding, self.layouts, runtime, NO_LEAK)
                try:
                    leaks = {*self.measuring, *test.leaks(feeds, [frozen | {name: sizes[name]}])}
                except RunError:
                    leaks = set(names)
                names -= leaks
                if name in self.guessed:
                    self._unconfirmed |= dict.fromkeys(sorted(leaks))
        return names

    def _case(
        self,
        trial: Trial,
        samples: Sequence[Feeds],
        sizes: Mapping[str, int],
        count: int,
        names: set[str],
    ) -> Case:
        rows: list[Feeds] = []
        results: list[Feeds] = []
        for row in self._distinct_rows(trial, samples):
            for padding in self.paddings:
                row = padding.resized(row, sizes[padding.length.name])
            try:
                results.append(self._expected(trial, row, sizes) if names else {})
            except RunError:
                if not rows:
                    raise
                continue
            rows.append(row)
            if len(rows) == count:
                break
        # Where the original takes only the user's feeds, rows have to be repeated.
        rows, results = ([items[i % len(items)] for i in range(count)] for items in (rows, results))
        feeds = dict(rows[0])
        for name, axis in self.rows.batch.axes if self.rows else ():
            feeds[name] = np.concatenate([row[name] for row in rows], axis)
        expected = {name: self._stacked(name, [r[name] for r in results]) for name in sorted(names)}
        return Case(feeds, expected)

    def _split(self, feeds: Feeds) -> Iterator[Feeds]:
        """Feeds for the frozen model from each row of the user's, which may be for either model."""
        axes = self.rows.batch.axes if self.rows else ()
        if not axes or not all(np.ndim(feeds.get(name, 0)) > axis for name, axis in axes):
            yield feeds
            return
        for index in range(min(np.shape(feeds[name])[axis] for name, axis in axes)):
            yield self._repeated({**feeds, **{n: np.take(feeds[n], [index], a) for n, a in axes}})

    def _repeated(self, row: Feeds) -> Feeds:
        """One row as a whole frozen batch."""
        if self.rows is None:
            return row
        batch = self.rows.batch
        return {**row, **{n: np.repeat(row[n], batch.frozen, axis) for n, axis in batch.axes}}

    def _distinct_rows(self, trial: Trial, samples: Sequence[Feeds]) -> Iterator[Feeds]:
        """Feeds of one row each: from the samples, and then generated. Equal rows hide mistakes."""
        base = samples[0]
        if self.rows is None:
            yield base
            return
        axes = self.rows.batch.axes
        alike = [s for s in samples if all(np.shape(s[n]) == np.shape(base[n]) for n, _ in axes)]
        for sample in alike if trial.given else [base]:
            yield {**base, **{name: np.take(sample[name], [0], axis) for name, axis in axes}}
        for seed in range(1, _MAX_SAMPLES + max(self.rows.counts)):
            fresh, row = trial.before.generator.generate(seed=seed), dict(base)
            for name, axis in axes:
                array = np.resize({**base, **fresh}[name], np.shape(base[name]))
                if array.dtype.kind == "f" and seed % 2 == 0 and np.unique(array).size > 2:
                    array = array / seed**3  # A threshold selects fewer things in such a row.
                row[name] = np.take(array, [0], axis)
            yield row

    def _expected(self, trial: Trial, row: Feeds, sizes: Mapping[str, int]) -> Outputs:
        for padding in self.paddings:
            row = padding.padded(row)
        return cropped(trial.before.run(self._repeated(row)), self.layouts, sizes)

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
