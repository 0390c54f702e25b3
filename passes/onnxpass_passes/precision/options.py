"""Each layer's options: the methods that suit it, and what each would save."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from onnxpass import Builder, DType, Model, Runner, Runtime, remove_if_unused, time_sessions
from onnxpass_passes.precision import int8, qdq, storage
from onnxpass_passes.precision.calibration import Statistics
from onnxpass_passes.precision.layers import Encoding, Layer, Reader

Method = Callable[[Layer, Statistics | None], Encoding | None]

_TIMING_SECONDS = 0.02
_TIMING_BATCHES = 3
_LEAST_SAVING = 0.05
"""Of a layer's own time. Less than this is noise."""
_NODE_BYTES = 1024
"""What restoring a weight is taken to cost in the file. Less would be folded away again."""


@dataclass(frozen=True, eq=False)
class Option:
    """One way to compute a layer."""

    method: str
    encoding: Encoding
    saving: float
    """The seconds of a run, or the bytes of the file."""


def methods(goal: str, *, standard: bool, portable: bool) -> dict[str, Method]:
    """By name, the methods for a goal. `standard` ones need no op of onnxruntime's own."""
    if goal == "size":
        return {
            "int8_weights": functools.partial(storage.encode_int8, standard=standard),
            "int4_weights": functools.partial(storage.encode_int4, standard=standard),
        }

    def for_products(encode: Callable[..., Encoding | None], **settings: bool) -> Method:
        return lambda layer, seen: (
            encode(layer, seen, portable=portable, **settings) if seen else None
        )

    if standard:
        return {
            "qdq": for_products(qdq.encode),
            "qdq_balanced": for_products(qdq.encode, balanced=True),
        }
    return {
        "int8": for_products(int8.encode),
        "int8_balanced": for_products(int8.encode, balanced=True),
        "int8_rotated": for_products(int8.encode, balanced=True, rotated=True),
    }


def size_options(
    layer: Layer, seen: Statistics | None, offered: Mapping[str, Method]
) -> list[Option]:
    """The options that make the file smaller."""
    options = []
    for name, method in offered.items():
        stored = method(layer, seen)
        if isinstance(stored, storage.StoredWeight):
            saving = layer.tensor.nbytes - stored.nbytes - _NODE_BYTES
            options.append(Option(name, stored, saving))
    return [option for option in options if option.saving > 0]


def clock_of(runtime: Runtime) -> Literal["cpu", "wall"]:
    """The best clock to time it with."""
    return "cpu" if runtime.has_cpu_clock else "wall"


@dataclass
class LayerTimer:
    """Runs a layer's options by themselves, on one of its real inputs."""

    offered: Mapping[str, Method]
    runtime: Runtime
    weight_bytes: int
    """Of the whole model."""
    _savings: dict[object, dict[str, float]] = field(default_factory=dict)

    def options(self, layer: Layer, seen: Statistics) -> list[Option]:
        """The options that make the layer faster. Layers of one shape are timed only once."""
        shape = layer.tensor.shape, layer.output_axis, layer.window, seen.example.shape
        savings = self._savings.get(shape)
        names = self.offered if savings is None else savings
        encodings = {name: e for name in names if (e := self.offered[name](layer, seen))}
        if savings is None:
            savings = self._savings[shape] = self._time(layer, seen, encodings)
        return [
            Option(name, encoding, savings[name] * seen.calls_per_sample)
            for name, encoding in encodings.items()
            if name in savings
        ]

    def _alone(self, layer: Layer, seen: Statistics, encoding: Encoding | None) -> Runner:
        reader, model = layer.readers[0], Model(layer.weight.graph.opsets[""])
        b, shape = Builder(model), reader.input.shape or (None,)
        batch = shape[0] if isinstance(shape[0], int) else None
        x = b.input("x", DType.FLOAT32, [batch, *seen.example.shape[1:]])
        zeros = np.zeros(layer.tensor.shape[layer.output_axis], np.float32)
        node = b.like(reader.node, x, layer.tensor)
        copy = Reader(node, reader.bias and b.constant(zeros), node.results)
        b.output(encoding.build(b, copy)[0] if encoding else node.output, "y")
        remove_if_unused([node.output])
        return Runner(model, self.runtime, in_process=True)

    def _time(
        self, layer: Layer, seen: Statistics, encodings: Mapping[str, Encoding]
    ) -> dict[str, float]:
        """The seconds that each method saves in the whole model, if it does."""
        everyone = [self._alone(layer, seen, item) for item in (None, *encodings.values())]
        feeds, clock = [{"x": seen.example}] * len(everyone), clock_of(self.runtime)
        results = everyone[0].run(feeds[0])["y"].size
        batches = [
            time_sessions(everyone, feeds, _TIMING_SECONDS, clock) for _ in range(_TIMING_BATCHES)
        ]
        before, *after = (
            statistics.median(itertools.chain(*times)) for times in zip(*batches, strict=True)
        )
        # By itself a layer finds its weights in the cache. In the model it has to fetch them.
        moved = 0.75 * layer.tensor.nbytes
        if seen.window.kernel:  # A float Conv takes in its activation, and shares its layout.
            moved -= 4 * (seen.example.size + results)
        hidden = moved * self._seconds_per_byte
        savings = {
            name: before - seconds + hidden for name, seconds in zip(encodings, after, strict=True)
        }
        return {name: saving for name, saving in savings.items() if saving > _LEAST_SAVING * before}

    @functools.cached_property
    def _seconds_per_byte(self) -> float:
        """Of reading as much memory as the model's weights take."""
        data, best = np.ones(min(self.weight_bytes, 1 << 27) // 4, np.float32), np.inf
        for _ in range(5):
            start = time.perf_counter()
            data.max()
            best = min(best, time.perf_counter() - start)
        return best / data.nbytes
