"""A frozen model run on shorter inputs, by padding them, and whether the padding shows."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxpass import Array, Feeds, Model, Outputs, Runner, Runtime, Tolerance
from onnxpass_passes.edit.dynamic import masks
from onnxpass_passes.edit.dynamic.layouts import Layouts
from onnxpass_passes.edit.dynamic.selection import NewDim

NO_LEAK = Tolerance(rtol=1e-6, atol=0)
"""Both runs of a leak test round alike, and a saturated layer shows little of a large leak."""


@dataclass(frozen=True)
class Padding:
    """How inputs are brought to one frozen length."""

    length: NewDim
    fill: Mapping[str, Any] = field(default_factory=dict)
    """What an input is padded with, where that is not 0."""
    masks: frozenset[str] = frozenset()

    @staticmethod
    def plan(
        model: Model, length: NewDim, fill: Mapping[str, Any], named_masks: Collection[str] = ()
    ) -> Padding:
        """With the masks and fillers that the graph suggests, unless the user names them."""
        inputs = [value for value, _ in length.values(model)]
        found = [v for v in inputs if (v.name in named_masks if named_masks else masks.is_mask(v))]
        found = [value for value in found if masks.table_rows(value) is None]
        if not named_masks and set(found) == set(inputs):
            found = []  # Some input has to be what the masks are for.
        tested = {value.name: masks.tested_for(value) for value in inputs if value not in found}
        fillers = {name: number for name, number in tested.items() if number is not None}
        return Padding(length, fillers | dict(fill), frozenset(value.name for value in found))

    @property
    def shorter_sizes(self) -> list[int]:
        """Lengths to try, the longest first."""
        frozen = self.length.frozen
        return list(dict.fromkeys(n for n in (frozen * 3 // 4, frozen // 3, 2) if 0 < n < frozen))

    def resized(self, feeds: Feeds, size: int) -> Feeds:
        """`feeds` cut or repeated to `size`. A mask keeps its first place, so that one is left."""
        result = dict(feeds)
        for name, axis in self.length.axes:
            result[name] = np.take(result[name], np.arange(size), axis, mode="wrap")
            if name in self.masks and size < self.length.frozen:
                filler, first = self.fill.get(name, 0), _first(result[name], axis, 1)
                first[first == filler] = not filler
        return result

    def padded(self, feeds: Feeds) -> Feeds:
        """`feeds` at the frozen length."""
        result, frozen = dict(feeds), self.length.frozen
        for name, axis in self.length.axes:
            array = _first(np.asarray(result[name]), axis, frozen)
            widths = [(0, 0)] * array.ndim
            widths[axis] = (0, frozen - array.shape[axis])
            blank = "" if array.dtype.kind in "OU" else 0
            result[name] = np.pad(array, widths, constant_values=self.fill.get(name, blank))
        return result


def cropped(outputs: Outputs, layouts: Mapping[str, Layouts], sizes: Mapping[str, int]) -> Outputs:
    """The part of the frozen model's outputs that belongs to inputs with these lengths."""
    result = dict(outputs)
    for name, array in outputs.items():
        for axis, layout in enumerate(layouts.get(name, ())):
            if layout.lengths and (places := layout.places(sizes, array.shape[axis])) is not None:
                result[name] = np.take(result[name], places, axis)
    return result


def frozen_feeds(
    runner: Runner, given: Iterable[Feeds], paddings: Sequence[Padding]
) -> list[Feeds]:
    """Feeds for the frozen model: the user's, padded if they are short, or generated ones."""
    found = []
    axes = [place for padding in paddings for place in padding.length.axes]
    for feeds in given:
        if all(np.ndim(feeds.get(name, 0)) > axis for name, axis in axes):
            for padding in paddings:
                feeds = padding.padded(feeds)
            found.append(feeds)
    return runner.usable_feeds(found)


class LeakTest:
    """Finds the outputs that change with what the padding holds. Its methods raise `RunError`.

    Only the data gets other padding. Where an input defines the mask, as ids do that are compared
    with 0, the model is run with a twin of it: the tests read the one, and all else the other.
    """

    def __init__(
        self,
        model: Model,
        padding: Padding,
        layouts: Mapping[str, Layouts],
        runtime: Runtime,
        tolerance: Tolerance,
    ) -> None:
        self._padding, self._layouts, self._tolerance = padding, layouts, tolerance
        self._table_rows: dict[str, int | None] = {}
        probe = model.copy()
        for value in dict(padding.length.values(probe)):
            if value.name not in padding.masks:
                self._table_rows[value.name] = masks.table_rows(value)
                masks.split_data_uses(value, probe.graph.add_input(_twin(value.name), value.type))
        self._runner = Runner(probe, runtime)

    def best(
        self, feeds: Feeds, given: Collection[str], frozen: Mapping[str, int]
    ) -> tuple[Padding, list[str]]:
        """The padding whose masks' fillers leak least, and the outputs that leak with it.

        The masks in `given` keep their fillers. `frozen` has the sizes of all lengths.
        """
        name = self._padding.length.name
        # Behind a stride, the padding may show at odd lengths only, or at even ones.
        lengths = self._padding.shorter_sizes[:2]
        lengths += [size - 1 for size in lengths[:1] if size > 1]
        sizes = [{**frozen, name: size} for size in lengths]
        leaks = self.leaks(feeds, sizes)
        for padding in self._alternatives(feeds, given) if leaks else ():
            if not self.leaks(feeds, sizes, padding):
                return padding, []
        return self._padding, leaks

    def leaks(
        self, feeds: Feeds, trials: Iterable[Mapping[str, int]], padding: Padding | None = None
    ) -> list[str]:
        """The outputs that leak when the frozen `feeds` are cut to the sizes of some trial."""
        padding = padding or self._padding
        leaks: dict[str, None] = {}
        for sizes in trials:
            size = sizes[padding.length.name]
            padded = padding.padded(padding.resized(feeds, size))
            plain = {_twin(name): padded[name] for name in self._table_rows}
            noisy = {
                _twin(name): self._noisy(name, padded[name], size) for name in self._table_rows
            }
            a, b = (
                cropped(self._runner.run({**padded, **data}), self._layouts, sizes)
                for data in (plain, noisy)
            )
            leaks.update((n, None) for n in a if self._tolerance.compare(a[n], b[n]).problem)
        return list(leaks)

    def _alternatives(self, feeds: Feeds, given: Collection[str]) -> Iterator[Padding]:
        """A mask may be true at the padding, or be added to the scores."""
        for name in sorted(self._padding.masks - set(given)):
            dtype = np.asarray(feeds[name]).dtype
            for filler in (1, *([float(np.finfo(dtype).min)] if dtype.kind == "f" else [])):
                yield replace(self._padding, fill={**self._padding.fill, name: filler})

    def _noisy(self, name: str, array: Array, size: int) -> Array:
        result, rng = array.copy(), np.random.default_rng(0)
        for axis in (axis for own, axis in self._padding.length.axes if own == name):
            tail = np.moveaxis(result, axis, 0)[size:]
            if array.dtype.kind in "OU":
                tail[...] = "x"
            elif array.dtype.kind == "b":
                tail[...] = ~tail
            elif rows := self._table_rows[name]:
                tail[...] = (tail + rng.integers(1, max(rows, 2), tail.shape)) % rows
            else:
                # Both signs and a wide range, so that a maximum or a minimum sees it too.
                # A wider one gets past saturation, but would also outweigh a mask of -10000.
                spread = 4 if self._padding.masks else 64
                scale = spread * max(float(np.abs(array[np.isfinite(array)]).max(initial=0)), 1)
                if array.dtype.kind == "f":
                    scale = min(scale, float(np.finfo(array.dtype).max))
                noise = rng.uniform(-scale, scale, tail.shape)
                tail[...] = noise if array.dtype.kind == "f" else np.abs(noise) % 100 + 1
        return result


def _twin(name: str) -> str:
    return f"{name} as data"


def _first(array: Array, axis: int, count: int) -> Array:
    return array[(slice(None),) * axis + (slice(count),)]
