"""What a benchmark found."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from onnxpass._version import FORMAT_VERSION
from onnxpass.runtime.backend import Runtime
from onnxpass.runtime.latency.timing import CONFIDENCE, SpeedUp
from onnxpass.runtime.runner import Clock


@dataclass(frozen=True)
class Subject:
    """A model that was measured."""

    name: str
    size_bytes: int
    """The file with its external data."""
    load_seconds: float
    """The median time to open a session."""


@dataclass(frozen=True)
class Timing:
    """One model on one set of feeds."""

    name: str
    samples: tuple[float, ...]
    """The seconds of each timed run."""
    speed_up: SpeedUp | None = None
    """Against the first model, which itself has none."""
    profile: Mapping[str, float] | None = None
    """Seconds per run by op, as the runtime names them after its own optimizations."""

    @property
    def median(self) -> float:
        """The median of the samples."""
        return statistics.median(self.samples)

    @property
    def p95(self) -> float:
        """The time that 95% of the samples do not exceed."""
        return float(np.percentile(self.samples, 95))


@dataclass(frozen=True)
class Workload:
    """All the models on one set of feeds."""

    shapes: Mapping[str, tuple[int, ...]]
    """The shape of each tensor that the first model was fed."""
    timings: tuple[Timing, ...]


@dataclass(frozen=True)
class Benchmark:
    """The result of `bench`."""

    models: tuple[Subject, ...]
    workloads: tuple[Workload, ...]
    runtime: Runtime
    clock: Clock
    onnxruntime_version: str
    backends: Mapping[str, str] = field(default_factory=dict)
    """The version of each runtime that was timed, by the name of its backend."""

    def to_json(self) -> dict[str, Any]:
        """Plain data, as `--json` prints it. Times are in seconds."""
        return {
            "format_version": FORMAT_VERSION,
            "onnxruntime_version": self.onnxruntime_version,
            "backends": dict(self.backends),
            "provider": self.runtime.provider,
            "threads": self.runtime.threads,
            "level": self.runtime.level,
            "clock": self.clock,
            "confidence": CONFIDENCE,
            "models": [asdict(model) for model in self.models],
            "workloads": [
                {
                    "shapes": {name: list(shape) for name, shape in workload.shapes.items()},
                    "timings": [_timing_json(timing) for timing in workload.timings],
                }
                for workload in self.workloads
            ],
        }


def _timing_json(timing: Timing) -> dict[str, Any]:
    speed_up = timing.speed_up
    return {
        "name": timing.name,
        "median": timing.median,
        "p95": timing.p95,
        "speed_up": speed_up and {**asdict(speed_up), "verdict": speed_up.verdict},
        "profile": timing.profile,
        "samples": list(timing.samples),
    }
