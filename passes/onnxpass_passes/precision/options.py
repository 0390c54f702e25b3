"""Each layer's options: the methods that suit it, and what each would save."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from onnxpass import Builder, DType, Feeds, Model, Runner, Runtime, remove_if_unused, time_sessions
from onnxpass_passes.precision import int8, qdq, storage
from onnxpass_passes.precision.calibration import Statistics
from onnxpass_passes.precision.layers import Encoding, Layer, Reader, replace_layers

Method = Callable[[Layer, Statistics | None], Encoding | None]
_EncodingT = TypeVar("_EncodingT")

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
    encode: Callable[[], Encoding | None]
    """Rounding takes long, and many an option is never tried."""
    saving: float
    """The seconds of a run, or the bytes of the file."""

    @functools.cached_property
    def encoding(self) -> Encoding:
        """The layer in this form."""
        encoding = self.encode()
        assert encoding
        return encoding


def methods(goal: str, *, standard: bool, portable: bool) -> dict[str, Method]:
    """By name, the methods for a goal. `standard` ones need no op of onnxruntime's own."""
    if goal == "size":
        stored = {
            "int8_weights": storage.encode_int8,
            "int4_weights": storage.encode_int4,
            "int16_weights": storage.encode_int16,
        }
        return {
            name: functools.cache(functools.partial(encode, standard=standard))
            for name, encode in stored.items()
        }

    def for_products(
        encode: Callable[..., _EncodingT], **settings: bool
    ) -> Callable[..., _EncodingT | None]:
        return functools.cache(
            lambda layer, seen: encode(layer, seen, portable=portable, **settings) if seen else None
        )

    if standard:
        return {
            "qdq": for_products(qdq.encode),
            "qdq_balanced": for_products(qdq.encode, balanced=True),
        }
    balanced = for_products(int8.encode, balanced=True)
    rotated = for_products(int8.encode, balanced=True, rotated=True)

    def static(layer: Layer, seen: Statistics | None, *, rotate: bool) -> Encoding | None:
        if seen and seen.window.kernel:
            return None if rotate else qdq.encode_conv(layer, seen, portable=portable)
        product = (rotated if rotate else balanced)(layer, seen)
        return int8.with_fixed_range(product, seen) if seen and product else None

    return {
        "int8_static": functools.partial(static, rotate=False),
        "int8": for_products(int8.encode),
        "int8_rotated_static": functools.partial(static, rotate=True),
        "int8_balanced": balanced,
        "int8_rotated": rotated,
    }


def apply(model: Model, encodings: Mapping[Layer, Encoding]) -> None:
    """Rewrite these layers in their model."""
    old = set(model.walk())
    replace_layers(encodings)
    qdq.join_runs([node for node in model.walk() if node not in old])


def size_options(
    layer: Layer, seen: Statistics | None, offered: Mapping[str, Method]
) -> list[Option]:
    """The options that make the file smaller."""
    options = []
    for name, method in offered.items():
        stored = method(layer, seen)
        if isinstance(stored, storage.StoredWeight):
            saving = layer.tensor.nbytes - stored.nbytes - _NODE_BYTES
            options.append(Option(name, functools.partial(method, layer, seen), saving))
    return [option for option in options if option.saving > 0]


def clock_of(runtime: Runtime) -> Literal["cpu", "wall"]:
    """The best clock to time it with."""
    return "cpu" if runtime.has_cpu_clock else "wall"


class _Timing(NamedTuple):
    """Of one call of a layer within the whole model."""

    float_seconds: float
    savings: Mapping[str, float]
    """The seconds that each method saves, if it does."""


@dataclass
class LayerTimer:
    """Runs a layer's options by themselves, on one of its real inputs."""

    offered: Mapping[str, Method]
    runtime: Runtime
    weight_bytes: int
    """Of the whole model."""
    float_seconds: float = 0
    """What the layers that were offered take together in float."""
    _timings: dict[object, _Timing] = field(default_factory=dict)

    def options(self, layer: Layer, seen: Statistics) -> list[Option]:
        """The options that make the layer faster. Layers of one form are timed only once."""
        readers = ((r.input.rank, not r.bias or bool(r.bias.constant)) for r in layer.readers)
        form = layer.tensor.shape, layer.output_axis, layer.window, seen.example.shape, *readers
        if form not in self._timings:
            encodings = {name: method(layer, seen) for name, method in self.offered.items()}
            suitable = {name: encoding for name, encoding in encodings.items() if encoding}
            self._timings[form] = self._time(layer, seen, suitable)
        timing, calls = self._timings[form], seen.calls_per_sample
        self.float_seconds += timing.float_seconds * calls
        return [
            Option(name, functools.partial(self.offered[name], layer, seen), saving * calls)
            for name, saving in timing.savings.items()
        ]

    def _alone(
        self, layer: Layer, seen: Statistics, encoding: Encoding | None
    ) -> tuple[Runner, Feeds]:
        reader, model = layer.readers[0], Model(layer.weight.graph.opsets[""])
        b, shape, example = Builder(model), reader.input.shape or (None,), seen.example
        batch = shape[0] if isinstance(shape[0], int) else None
        x = b.input("x", DType.FLOAT32, [batch, *example.shape[1:]])
        zeros = np.zeros(layer.tensor.shape[layer.output_axis], np.float32)
        node = b.like(reader.node, x, layer.tensor)
        copy = Reader(node, reader.bias and b.constant(zeros), node.results)
        feeds = {"x": example}
        if isinstance(encoding, qdq.Int8Conv):
            # As within a run of them. The runtime's own Transposes cancel these two.
            pixels = np.zeros(seen.window.channels_last(example).shape, np.uint8)
            feeds["pixels"], last = pixels, example.ndim - 1
            x = b.Transpose(
                b.input("pixels", DType.UINT8, pixels.shape), perm=[0, last, *range(1, last)]
            )
            y = b.Transpose(encoding.kernel(b, copy, x), perm=[0, *range(2, last + 1), 1])
        else:
            y = encoding.build(b, copy)[0] if encoding else node.output
        b.output(y, "y")
        remove_if_unused([node.output])
        return Runner(model, self.runtime, in_process=True), feeds

    def _time(self, layer: Layer, seen: Statistics, encodings: Mapping[str, Encoding]) -> _Timing:
        alone = (self._alone(layer, seen, item) for item in (None, *encodings.values()))
        everyone, feeds = zip(*alone, strict=True)
        results, clock = everyone[0].run(feeds[0])["y"].size, clock_of(self.runtime)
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
        return _Timing(
            before + layer.tensor.nbytes * self._seconds_per_byte,
            {name: saving for name, saving in savings.items() if saving > _LEAST_SAVING * before},
        )

    @functools.cached_property
    def _seconds_per_byte(self) -> float:
        """Of reading as much memory as the model's weights take."""
        data, best = np.ones(min(self.weight_bytes, 1 << 27) // 4, np.float32), np.inf
        for _ in range(5):
            start = time.perf_counter()
            data.max()
            best = min(best, time.perf_counter() - start)
        return best / data.nbytes
