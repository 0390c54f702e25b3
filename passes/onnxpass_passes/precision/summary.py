"""What `quantize` tells the user: notes in words, and a record for JSON and the report."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

_MOST_NAMES = 4


@dataclass(frozen=True)
class LayerOutcome:
    """What became of one layer."""

    name: str
    op: str
    shape: tuple[int, ...]
    method: str | None
    reason: str | None
    """Why it stays in float, if it has no method."""
    sensitivity: float | None = None
    """The nrmse if this layer alone is quantized, by the most careful method that was tried."""


@dataclass(frozen=True)
class Attempt:
    """A plan that was run on the samples."""

    layers: int
    estimated_gain: float
    """How many times as fast, or as small, as in float, by the sum over its layers."""
    error: float
    upper_bound: float
    held_out: bool


@dataclass
class Summary:
    """The outcome of `quantize`."""

    goal: str
    metric: str
    max_error: float
    held_out_samples: int
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Those of the verdict on the held-out samples. Empty if the result is lossless."""
    speed_up: float | None = None
    lossless_speed_up: float | None = None
    size: float = 1.0
    """As a share of the original's."""
    why_lossless: str | None = None
    layers: list[LayerOutcome] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)

    def notes(self) -> Iterator[str]:
        """The same in a few lines."""
        if self.why_lossless:
            yield f"nothing was quantized, so this is the best lossless model: {self.why_lossless}"
        else:
            counts = Counter(layer.method for layer in self.layers if layer.method)
            by_method = ", ".join(f"{method} {count}" for method, count in counts.most_common())
            yield f"quantized {counts.total()} of {len(self.layers)} layers: {by_method}"
            yield from self._float_layers()
            errors = describe_errors(self.metrics, self.metric)
            yield f"on {self.held_out_samples} held-out samples: {errors}"
        gains = [f"size {self.size:.2f} of the original"]
        if self.speed_up:
            gains.insert(0, f"speed-up {self.speed_up:.2f}x")
        if self.lossless_speed_up and not self.why_lossless:
            gains[0] += f" ({self.lossless_speed_up:.2f}x without quantization)"
        yield ", ".join(gains)

    def _float_layers(self) -> Iterator[str]:
        names = defaultdict(list)
        for layer in sorted(self.layers, key=lambda layer: -(layer.sensitivity or 0)):
            if layer.reason:
                names[layer.reason].append(layer.name)
        for reason, group in names.items():
            yield f"left in float, {reason}: {some_names(group)}"


def describe_errors(metrics: Mapping[str, float], metric: str) -> str:
    """The figures of an `ErrorBudget`'s verdict, in words."""
    text = f"{metric} {metrics['error']:.3g}"
    if "upper_bound" in metrics:
        text += f", upper bound {metrics['upper_bound']:.3g}"
    text += f", worst {metrics['worst_error']:.3g} on sample {metrics['worst_sample']:.0f}"
    if "top1_agreement" in metrics:
        text += f", top-1 agreement {metrics['top1_agreement']:.1%}"
    return text


def some_names(names: list[str]) -> str:
    """The first few, and how many more there are."""
    text, more = ", ".join(map(repr, names[:_MOST_NAMES])), len(names) - _MOST_NAMES
    return f"{text} and {more} more" if more > 0 else text
