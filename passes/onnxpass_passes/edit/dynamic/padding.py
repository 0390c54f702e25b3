"""A frozen model run on shorter inputs, by padding them: what two edits are held to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxpass import Array, Context, Feeds, Model, Outputs, Runner, Value, dims
from onnxpass_passes.edit.dynamic import masks
from onnxpass_passes.edit.dynamic.flow import Marks


@dataclass(frozen=True)
class Padding:
    """How one frozen length is padded, and where it is in the outputs."""

    name: str
    frozen: int
    axes: Mapping[str, int]
    """By input."""
    outputs: Mapping[str, Marks]
    fill: Mapping[str, Any] = field(default_factory=dict)
    masks: frozenset[str] = frozenset()

    @property
    def trial_lengths(self) -> list[int]:
        """Lengths to try, the longest first."""
        lengths = (self.frozen, self.frozen * 3 // 4, self.frozen // 3, 2)
        return list(dict.fromkeys(n for n in lengths if 0 < n <= self.frozen))

    def length(self, feeds: Feeds) -> int:
        """The length that these feeds have."""
        name, axis = next(iter(self.axes.items()))
        return int(np.shape(feeds[name])[axis])

    def shortened(self, feeds: Feeds, length: int) -> Feeds:
        """`feeds` cut to `length`. A mask keeps its first place, so that something is left."""
        cut = {name: _first(feeds[name], axis, length).copy() for name, axis in self.axes.items()}
        for name in self.masks:
            filler, first = self.fill.get(name, 0), _first(cut[name], self.axes[name], 1)
            first[first == filler] = not filler
        return {**feeds, **cut}

    def padded(self, feeds: Feeds) -> Feeds:
        """`feeds` at the frozen length."""
        result = dict(feeds)
        for name, axis in self.axes.items():
            array = _first(np.asarray(feeds[name]), axis, self.frozen)
            widths = [
                (0, (self.frozen - array.shape[axis]) * (a == axis)) for a in range(array.ndim)
            ]
            blank = "" if array.dtype.kind in "OU" else 0
            result[name] = np.pad(array, widths, constant_values=self.fill.get(name, blank))
        return result

    def cropped(self, outputs: Outputs, length: int) -> Outputs:
        """The part of the frozen model's outputs that belongs to inputs of this length."""
        result = dict(outputs)
        for name, marks in self.outputs.items():
            for mark in marks:
                size = dims.evaluate(mark.size.dim, {self.name: length})
                if isinstance(size, int):
                    count = max(size, 0) * result[name].shape[mark.axis] // mark.size.frozen
                    result[name] = _first(result[name], mark.axis, count)
        return result


def plan_padding(
    name: str,
    axes: Mapping[Value, int],
    outputs: Mapping[str, Marks],
    fill: Mapping[str, Any],
    named_masks: tuple[str, ...],
) -> Padding:
    """The padding of these inputs, with the masks and fillers that the graph suggests."""
    first, axis = next(iter(axes.items()))
    frozen = (first.shape or ())[axis]
    assert isinstance(frozen, int)
    found = [v for v in axes if (v.name in named_masks if named_masks else masks.is_mask(v))]
    found = [value for value in found if masks.table_rows(value) is None]
    tested = {v.name: masks.tested_for(v) for v in axes if v not in found}
    fillers = {key: number for key, number in tested.items() if number is not None} | dict(fill)
    by_name = {value.name: own for value, own in axes.items()}
    return Padding(name, frozen, by_name, outputs, fillers, frozenset(v.name for v in found))


class LeakTest:
    """Finds the outputs that depend on what the padding holds. Raises `RunError`."""

    def __init__(self, model: Model, context: Context, padding: Padding) -> None:
        self._tolerance, self._padding = context.tolerance, padding
        self._feeds = frozen_feeds(Runner(model, context.runtime), context.feeds, [padding])[0]
        self._rows: dict[str, int | None] = {}
        probe = model.copy()
        for value in probe.graph.inputs:
            if value.name in padding.axes.keys() - padding.masks:
                self._rows[value.name] = masks.table_rows(value)
                masks.split_data_uses(value, probe.graph.add_input(_twin(value.name), value.type))
        self._runner = Runner(probe, context.runtime)

    def best(self, given: Mapping[str, Any]) -> tuple[Padding, list[str]]:
        """The padding whose masks' fillers leak least, and the outputs that leak with it."""
        best = self._padding, self._leaks(self._padding)
        for padding in self._alternatives(given) if best[1] else ():
            if not self._leaks(padding):
                return padding, []
        return best

    def _alternatives(self, given: Mapping[str, Any]) -> Iterator[Padding]:
        """A mask may be true at the padding, or be added to the scores."""
        for name in sorted(self._padding.masks - given.keys()):
            dtype = np.asarray(self._feeds[name]).dtype
            for filler in (1, *([float(np.finfo(dtype).min)] if dtype.kind == "f" else [])):
                yield replace(self._padding, fill={**self._padding.fill, name: filler})

    def _leaks(self, padding: Padding) -> list[str]:
        leaks: dict[str, None] = {}
        for length in padding.trial_lengths[1:3] or [1]:
            feeds = padding.padded(padding.shortened(self._feeds, length))
            plain = {_twin(name): feeds[name] for name in self._rows}
            noisy = {_twin(name): self._noisy(name, feeds[name], length) for name in self._rows}
            a, b = (
                padding.cropped(self._runner.run({**feeds, **x}), length) for x in (plain, noisy)
            )
            leaks.update((n, None) for n in a if self._tolerance.compare(a[n], b[n]).problem)
        return list(leaks)

    def _noisy(self, name: str, array: Array, length: int) -> Array:
        result, rng = array.copy(), np.random.default_rng(0)
        tail = np.moveaxis(result, self._padding.axes[name], 0)[length:]
        if array.dtype.kind in "OU":
            tail[...] = "x"
        elif rows := self._rows[name]:
            tail[...] = (tail + rng.integers(1, max(rows, 2), tail.shape)) % rows
        else:
            # Both signs and a wide range, so that a maximum or a minimum sees it too.
            scale = 4 * max(float(np.abs(array[np.isfinite(array)]).max(initial=0)), 1)
            noise = rng.uniform(-scale, scale, tail.shape)
            tail[...] = noise if array.dtype.kind == "f" else np.abs(noise) % 100 + 1
        return result


def frozen_feeds(runner: Runner, given: list[Feeds], paddings: list[Padding]) -> list[Feeds]:
    """Feeds for the frozen model: the user's, padded if they are short, or generated ones."""
    for padding in paddings:
        fitting = (
            feeds
            for feeds in given
            if all(np.ndim(feeds.get(name, 0)) > axis for name, axis in padding.axes.items())
        )
        given = [padding.padded(feeds) for feeds in fitting]
    return runner.usable_feeds(given)


def _twin(name: str) -> str:
    return f"{name} as data"


def _first(array: Array, axis: int, count: int) -> Array:
    return array[(slice(None),) * axis + (slice(count),)]
