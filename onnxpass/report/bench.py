"""A benchmark, for the terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import Group, RenderableType

from onnxpass.errors import printable
from onnxpass.report.terminal import line, table
from onnxpass.runtime.latency import Benchmark, Workload
from onnxpass.runtime.latency.timing import CONFIDENCE

_MOST_SHAPES = 4
_MOST_OPS = 15
_STYLES = {"faster": "green", "slower": "red", "no measurable difference": "yellow"}


def render_benchmark(benchmark: Benchmark) -> RenderableType:
    """The settings and the models, then the times and verdicts for each set of feeds."""
    runtime = benchmark.runtime
    versions = ", ".join(f"{name} {version}" for name, version in benchmark.backends.items())
    settings = (
        f"{versions}, {runtime.provider}, "
        f"threads: {runtime.threads or 'default'}, level: {runtime.level}, clock: {benchmark.clock}"
    )
    models = table("model", "size", "load", numeric=(1, 2))
    for model in benchmark.models:
        size = f"{model.size_bytes / 1e6:.2f} MB"
        models.add_row(printable(model.name), size, _milliseconds(model.load_seconds))
    parts = (part for workload in benchmark.workloads for part in _workload(workload))
    return Group(line(settings), models, *parts)


def _workload(workload: Workload) -> Iterator[RenderableType]:
    shapes = [f"{name}{list(shape)}" for name, shape in workload.shapes.items()]
    if len(shapes) > _MOST_SHAPES:
        shapes[_MOST_SHAPES:] = [f"{len(shapes) - _MOST_SHAPES} more"]
    yield line("")
    yield line(f"feeds: {', '.join(shapes) or 'none'}")
    times = table("model", "median", "p95", "runs", numeric=(1, 2, 3))
    for timing in workload.timings:
        median, p95 = _milliseconds(timing.median), _milliseconds(timing.p95)
        times.add_row(printable(timing.name), median, p95, str(len(timing.samples)))
    yield times
    for timing in workload.timings:
        if found := timing.speed_up:
            interval = f"{CONFIDENCE:.0%} interval {found.low:.2f}x to {found.high:.2f}x"
            text = f"{timing.name}: {found.verdict}, {found.ratio:.2f}x ({interval})"
            yield line(text, _STYLES[found.verdict])
    if any(timing.profile for timing in workload.timings):
        yield line("")
        yield _profiles(workload)


def _profiles(workload: Workload) -> RenderableType:
    profiles = [timing.profile or {} for timing in workload.timings]
    names = [printable(timing.name) for timing in workload.timings]
    listing = table("op", *names, numeric=tuple(range(1, len(names) + 1)))
    ops = list(dict.fromkeys(op for profile in profiles for op in profile))
    ops.sort(key=lambda op: -max(profile.get(op, 0) for profile in profiles))
    rows = {printable(op): [op] for op in ops[:_MOST_OPS]}
    if rest := ops[_MOST_OPS:]:
        rows[f"{len(rest)} more"] = rest
    for label, members in rows.items():
        cells = []
        for profile in profiles:
            seconds = sum(profile.get(op, 0) for op in members)
            share = seconds / (sum(profile.values()) or 1)
            cells.append(f"{_milliseconds(seconds)} {share:4.0%}" if seconds else "")
        listing.add_row(label, *cells)
    return listing


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{3 if seconds < 1e-2 else 1}f} ms"
