"""Calibration: statistics of each product's input, gathered one sample at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxpass import Array, Model, Runtime
from onnxpass_passes.precision.layers import Layer, Window
from onnxpass_passes.precision.rounding import Moments
from onnxpass_passes.precision.samples import Samples
from onnxpass_passes.precision.tracing import Tracer

CHANNEL_GROUP = 32
"""Blocks of channels hold whole groups of this size, so that a rotation stays within a block."""
_BLOCK_ROWS = 512
_PATCHES_PER_RUN = 512
_LARGEST_ROWS = 128


class Statistics:
    """What a product's input looked like. Its size does not depend on the number of samples."""

    def __init__(self, channels: int, window: Window, samples: Samples) -> None:
        self.window, self._samples, self._groups = window, len(samples), samples.group_count
        self.example: Array = np.zeros(0, np.float32)
        """One input to try the layer on: if possible, one that the statistics do not know."""
        self.calls_per_sample = 0.0
        self.low, self.high = np.zeros((2, channels), np.float32)
        """Each channel's range, which includes 0."""
        self.result_range = 0.0, 0.0
        self.largest_rows: Array = np.zeros((0, channels), np.float32)
        """The rows of a MatMul's input that are longest."""
        step = max(_BLOCK_ROWS // window.taps // CHANNEL_GROUP, 1) * CHANNEL_GROUP
        self.blocks = [slice(i, min(i + step, channels)) for i in range(0, channels, step)]
        """Channels whose correlations are kept. All of them together would take too long."""
        self.count = 0
        self._sum = np.zeros((channels, window.taps))
        sizes = ((block.stop - block.start) * window.taps for block in self.blocks)
        self._products = [np.zeros((size, size), np.float32) for size in sizes]
        self._random = np.random.default_rng(0)

    def add_extremes(self, x: Array) -> None:
        """Take in how far one input of the layer reaches."""
        x = self.window.channels_last(x)
        others = tuple(range(x.ndim - 1))
        self.low = np.minimum(self.low, x.min(others, initial=0))
        self.high = np.maximum(self.high, x.max(others, initial=0))
        if not self.window.kernel:
            rows = np.concatenate([self.largest_rows, x.reshape(-1, x.shape[-1])])
            self.largest_rows = rows[np.einsum("rc,rc->r", rows, rows).argsort()[-_LARGEST_ROWS:]]

    def add(self, x: Array) -> None:
        """Take in one input of the layer."""
        if not x.size:
            return
        self.calls_per_sample += 1 / self._samples
        if not self.example.size:
            self.example = x
        if not self.is_usable:
            return
        patches = self._some_patches(self.window.channels_last(x))
        self.count += len(patches)
        self._sum += patches.sum(0)
        for block, total in zip(self.blocks, self._products, strict=True):
            rows = patches[:, block].reshape(len(patches), -1)
            total += rows.T @ rows

    def add_result(self, y: Array) -> None:
        """Take in one result of the layer."""
        low, high = self.result_range
        self.result_range = float(y.min(initial=low)), float(y.max(initial=high))

    @property
    def is_usable(self) -> bool:
        """Whether the layer ran, on numbers that can be squared."""
        return self.calls_per_sample > 0 and bool((self.high - self.low).max() < 1e15)

    @property
    def mean(self) -> Array:
        """Each channel's mean."""
        return np.asarray(self._sum.mean(1) / self.count, np.float32)

    def moments(self, *, centred: bool = False) -> Moments:
        """How the elements of a patch go together, with `mean` taken off if `centred`."""
        found = []
        for block, total in zip(self.blocks, self._products, strict=True):
            moments = total / np.float64(self.count)
            if centred:
                means = self._sum[block].ravel() / self.count
                offsets = means - np.repeat(self.mean[block], self.window.taps)
                moments += np.outer(offsets, offsets) - np.outer(means, means)
            found.append(moments)
        return Moments(found, self.count, self._groups)

    def _some_patches(self, x: Array) -> Array:
        """A random part of the windows, as [window, channel, tap]."""
        window, channels = self.window, x.shape[-1]
        if rank := len(window.kernel):
            if any(window.pads):
                x = np.pad(
                    x, [(0, 0), *zip(window.pads[:rank], window.pads[rank:], strict=True), (0, 0)]
                )
            spans = [(k - 1) * d + 1 for k, d in zip(window.kernel, window.dilations, strict=True)]
            x = sliding_window_view(x, spans, tuple(range(1, rank + 1)))
            steps = (1, *window.strides, 1, *window.dilations)
            x = x[tuple(slice(None, None, step) for step in steps)]
        places = x.shape[: x.ndim - rank - 1]
        count = int(np.prod(places))
        chosen = self._random.choice(count, min(count, _PATCHES_PER_RUN), replace=False)
        return x[np.unravel_index(chosen, places)].reshape(-1, channels, window.taps)


def calibrate(
    model: Model,
    layers: Sequence[Layer],
    samples: Samples,
    runtime: Runtime,
    progress: Callable[[str, int, int], None],
) -> dict[Layer, Statistics]:
    """The statistics of those products among `layers` that ran on the samples.

    The first sample gives the examples. It and its near duplicates count only for the ranges:
    weights are fitted to the other samples, on which they would look better than they are.
    """
    fitted = samples.unlike_first()
    found = {
        layer: Statistics(layer.channels, layer.window, fitted) for layer in layers if layer.window
    }
    inputs = [(reader.input, found[layer]) for layer in found for reader in layer.readers]
    convs = (layer for layer, seen in found.items() if seen.window.kernel)
    results = [(reader.results[0], found[layer]) for layer in convs for reader in layer.readers]
    tracer = Tracer(model, [value for value, _ in inputs + results], runtime)
    for done, (member, case) in enumerate(zip(samples.members, samples, strict=True)):
        progress("calibrating", done, len(samples))
        arrays = tracer.run(case.feeds)
        for value, seen in inputs:
            for x in arrays.get(value, ()):
                seen.add_extremes(x)
                if member in fitted.members:
                    seen.add(x)
                elif not seen.example.size:
                    seen.example = x
        for value, seen in results:
            for y in arrays.get(value, ()):
                seen.add_result(y)
    return {layer: seen for layer, seen in found.items() if seen.is_usable}
