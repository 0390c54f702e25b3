"""Measuring latency."""

from onnxpass.runtime.latency.benchmark import bench
from onnxpass.runtime.latency.results import Benchmark, Subject, Timing, Workload
from onnxpass.runtime.latency.timing import SpeedUp, time_sessions
from onnxpass.runtime.latency.workloads import timing_feeds

__all__ = [
    "Benchmark",
    "SpeedUp",
    "Subject",
    "Timing",
    "Workload",
    "bench",
    "time_sessions",
    "timing_feeds",
]
