"""What a model with other sizes must compute: the frozen one, row by row, on padded input."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxpass import Case, Contract, Feeds, Outputs, RunError, Trial
from onnxpass_passes.edit.dynamic.padding import Padding, frozen_feeds

BATCH_SIZES = (1, 3, 7)


@dataclass(frozen=True)
class Rows:
    """Where the rows of a batch lie."""

    frozen: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int | None]
    """None where the rows are stacked on a new first axis. Outputs left out have no rows."""
    sizes: Sequence[int] = BATCH_SIZES


@dataclass(frozen=True)
class ByFrozenModel(Contract):
    """Each row is the original's result for that row alone, padded to the frozen lengths."""

    paddings: list[Padding]
    rows: Rows | None = None
    lengths: Mapping[str, int] = field(default_factory=dict)
    """The one length that the new model takes, by the name of a padding."""

    def cases(self, trial: Trial) -> Iterator[Case]:
        bases = frozen_feeds(trial.before, [self._one_batch(f) for f in trial.given], self.paddings)
        for base in bases[:2]:
            sizes = self.rows.sizes if self.rows else [1]
            rounds = max([len(sizes), *(len(self._lengths(p)) for p in self.paddings)])
            for turn, count in zip(range(rounds), itertools.cycle(sizes)):
                rows = [self._shortened(feeds, turn) for feeds in self._rows(trial, base, count)]
                try:
                    results = [self._expected(trial, feeds) for feeds in rows]
                except RunError:
                    if not turn:
                        raise
                    continue
                if all(np.size(item) for item in results[0].values()) or not turn:
                    yield self._joined(rows, results)

    def _lengths(self, padding: Padding) -> list[int]:
        fixed = self.lengths.get(padding.name)
        return padding.trial_lengths if fixed is None else [fixed]

    def _shortened(self, feeds: Feeds, turn: int) -> Feeds:
        for padding in self.paddings:
            lengths = self._lengths(padding)
            feeds = padding.shortened(feeds, lengths[turn % len(lengths)])
        return feeds

    def _one_batch(self, feeds: Feeds) -> Feeds:
        """The user's feeds, which may be meant for the new model, at the frozen batch."""
        rows = self.rows
        if rows is None or not all(np.ndim(feeds.get(n, 0)) > a for n, a in rows.inputs.items()):
            return feeds
        taken = np.arange(rows.frozen)
        return {
            **feeds,
            **{n: np.take(feeds[n], taken, a, mode="wrap") for n, a in rows.inputs.items()},
        }

    def _rows(self, trial: Trial, base: Feeds, count: int) -> list[Feeds]:
        """Feeds of one row each, and all different, because equal rows hide mistakes."""
        if self.rows is None:
            return [base]
        rows: list[Feeds] = []
        for seed in range(count):
            fresh = trial.before.generator.generate(seed=seed) if seed else base
            row = dict(base)
            for name, axis in self.rows.inputs.items():
                shape = np.shape(base[name])
                array = (
                    fresh[name] if np.shape(fresh[name]) == shape else np.resize(fresh[name], shape)
                )
                row[name] = np.take(array, [0], axis)
            rows.append(row)
        return rows

    def _expected(self, trial: Trial, feeds: Feeds) -> Outputs:
        lengths = [padding.length(feeds) for padding in self.paddings]
        for padding in self.paddings:
            feeds = padding.padded(feeds)
        outputs = trial.before.run(self._one_batch(feeds))
        for padding, length in zip(self.paddings, lengths, strict=True):
            outputs = padding.cropped(outputs, length)
        for name, axis in self.rows.outputs.items() if self.rows else ():
            if axis is not None and self.rows:
                outputs[name] = np.split(outputs[name], self.rows.frozen, axis)[0]
        return outputs

    def _joined(self, rows: list[Feeds], results: list[Outputs]) -> Case:
        feeds, expected = dict(rows[0]), dict(results[0])
        if self.rows is not None:
            for name, axis in self.rows.inputs.items():
                feeds[name] = np.concatenate([row[name] for row in rows], axis)
            for name, place in self.rows.outputs.items():
                parts = [result[name] for result in results]
                expected[name] = np.stack(parts) if place is None else np.concatenate(parts, place)
        return Case(feeds, expected)
