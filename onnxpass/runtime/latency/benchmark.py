"""Comparing the latency of models, in a way that stays honest on a busy machine."""

from __future__ import annotations

import copy
import itertools
import math
import os
import random
import statistics
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import get_args

import numpy as np
import onnxruntime as ort

from onnxpass.errors import RunError, UsageError, did_you_mean
from onnxpass.io.read import file_format
from onnxpass.model import Model, Source, load
from onnxpass.runtime.backend import CPU, ONNXRUNTIME, Level, Runtime
from onnxpass.runtime.feeds import Feeds, FeedSource, load_feeds
from onnxpass.runtime.latency.results import Benchmark, Subject, Timing, Workload
from onnxpass.runtime.latency.timing import SpeedUp, time_sessions
from onnxpass.runtime.latency.workloads import Shapes, share_generated, share_given
from onnxpass.runtime.profile import by_op, profile_runs
from onnxpass.runtime.runner import Clock, Runner, as_arrays
from onnxpass.runtime.worker import backend_version

_BATCHES = 8
_FEWEST_BATCHES = 5
_PATIENCE_SECONDS = 30
"""Once loading has made a benchmark this late, it ends after the fewest batches."""
_RESIDENT_BYTES = 2 << 30
"""Models that are larger than this together take turns in the runtime."""
_MOST_THREADS = 1024
_PROFILED_RUNS = 8


def bench(
    *models: Source | Model | Runner,
    names: Sequence[str] = (),
    feeds: FeedSource | Iterable[FeedSource] = (),
    sizes: Mapping[str, int] | None = None,
    shapes: Shapes | None = None,
    seconds: float = 3.0,
    threads: int = 0,
    provider: str = CPU,
    level: Level = "all",
    clock: Clock = "wall",
    profile: bool = False,
    custom_ops: Iterable[str | os.PathLike[str]] = (),
    backend: str | Sequence[str] = (),
) -> Benchmark:
    """Time models on each set of feeds, each against the first.

    Args:
        models: Paths, protos, loaded models or snapshots.
        names: What to call them in the result.
        feeds: Without any, one set is generated.
        sizes: The sizes of named dims in generated feeds.
        shapes: The shapes of whole inputs in generated feeds.
        seconds: How long to time each set of feeds.
        threads: 0 leaves the choice to the runtime.
        provider: An execution provider of onnxruntime, or a backend.
        level: How much onnxruntime optimizes the graph itself.
        clock: The cpu clock, which needs `threads=1`, leaves out time lost to other processes.
        profile: Whether to find the time by op too, which only onnxruntime tells.
        custom_ops: Libraries of custom ops for onnxruntime.
        backend: The runtime to time in. With several, each model is timed in each.

    Raises:
        UsageError: The request is wrong, or a runtime is not installed.
        RunError: A model does not run.
    """
    runtime = Runtime(level, threads, provider, tuple(map(str, custom_ops)))
    runtimes = _runtimes(runtime, [backend] if isinstance(backend, str) else backend)
    _check_settings(runtime, clock, seconds)
    versions = {
        name: ort.__version__ if name == ONNXRUNTIME else backend_version(name) for name in runtimes
    }
    if profile and ONNXRUNTIME not in runtimes:
        raise UsageError("only onnxruntime gives a profile")
    runners = {
        name: _runner(model, runtime.reference)
        for name, model in zip(_names(models, names), models, strict=True)
    }
    given = load_feeds(feeds, next(iter(runners.values())).inputs)
    if given and (sizes or shapes):
        raise UsageError("sizes and shapes are for generated feeds, so leave them or the feeds out")
    workloads = share_given(runners, given) or [share_generated(runners, sizes or {}, shapes or {})]
    entrants = [
        _Entrant(
            f"{name} in {settings.backend}" if len(runtimes) > 1 else name,
            _runner(runner, settings),
            [workload[index] for workload in workloads],
        )
        for index, (name, runner) in enumerate(runners.items())
        for settings in runtimes.values()
    ]
    for entrant in entrants:
        entrant.try_out()
    _measure(entrants, seconds, clock)
    return Benchmark(
        tuple(Subject(e.name, e.runner.nbytes, statistics.median(e.loads)) for e in entrants),
        tuple(_workload(entrants, index, profile) for index in range(len(workloads))),
        entrants[0].runner.runtime,
        clock,
        ort.__version__,
        versions,
    )


def _runtimes(runtime: Runtime, backends: Sequence[str]) -> dict[str, Runtime]:
    """The settings for each backend. A provider is onnxruntime's alone."""
    return {
        name: replace(runtime if name == ONNXRUNTIME else runtime.reference, backend=name)
        for name in backends or [runtime.backend]
    }


class _FileRunner(Runner):
    """Hands the runtime the file itself, so that nothing is copied and load times are real."""

    def __init__(self, path: Path, runtime: Runtime) -> None:
        model = load(path)
        super().__init__(model, runtime)
        self._given = path
        files = [path, *(data.path for data in model.data_files)]
        self.nbytes = sum(file.stat().st_size for file in files)

    @property
    def _needs_file(self) -> bool:
        return True

    def _path(self, expose: Sequence[str]) -> Path:
        return self._given if file_format(self._given) == "protobuf" else super()._path(expose)


@dataclass
class _Entrant:
    name: str
    runner: Runner
    feeds: list[Feeds]
    loads: list[float] = field(default_factory=list)
    batches: dict[int, list[list[float]]] = field(default_factory=dict)
    """By the index of the feeds."""

    def try_out(self) -> None:
        """Fail now, with a clear message, where a timed run would fail or never end."""
        try:
            for feeds in self.feeds:
                self.runner.run(feeds)
        except RunError as error:
            raise RunError(f"{self.name} does not run: {error}") from error
        finally:
            self.runner.close()

    def profile(self, index: int) -> dict[str, float] | None:
        """The time by op on these feeds, if the runtime tells it."""
        runner, feed_sets = self.runner, [as_arrays(self.feeds[index])] * _PROFILED_RUNS
        if runner.runtime.backend != ONNXRUNTIME:
            return None
        return by_op(profile_runs(runner.open_session, runner.runtime, feed_sets))


def _measure(entrants: list[_Entrant], seconds: float, clock: Clock) -> None:
    together = sum(entrant.runner.nbytes for entrant in entrants) <= _RESIDENT_BYTES
    late = time.monotonic() + seconds * len(entrants[0].feeds) + _PATIENCE_SECONDS
    for done in range(1, _BATCHES + 1):
        shuffled = random.Random().sample(entrants, len(entrants))
        groups = [shuffled] if together else [[entrant] for entrant in shuffled]
        for group in groups:
            _run_batch(group, seconds / _BATCHES / len(groups), clock)
        if done >= _FEWEST_BATCHES and time.monotonic() > late:
            return


def _run_batch(group: list[_Entrant], seconds: float, clock: Clock) -> None:
    # Each batch has new sessions, because one session can be lucky for all its life.
    runners = [entrant.runner for entrant in group]
    for entrant in group:
        entrant.loads.append(entrant.runner.load())
    for index, feeds in enumerate(zip(*(entrant.feeds for entrant in group), strict=True)):
        time_sessions(runners, feeds, 0)  # The first runs plan and allocate memory.
        samples = time_sessions(runners, feeds, seconds, clock)
        for entrant, batch in zip(group, samples, strict=True):
            entrant.batches.setdefault(index, []).append(batch)
    for runner in runners:
        runner.close()


def _workload(entrants: list[_Entrant], index: int, profile: bool) -> Workload:
    first = entrants[0]
    timings = (
        Timing(
            entrant.name,
            tuple(itertools.chain.from_iterable(entrant.batches[index])),
            None if entrant is first else SpeedUp.of(first.batches[index], entrant.batches[index]),
            entrant.profile(index) if profile else None,
        )
        for entrant in entrants
    )
    shapes = {k: np.shape(v) for k, v in first.feeds[index].items() if not isinstance(v, list)}
    return Workload(shapes, tuple(timings))


def _check_settings(runtime: Runtime, clock: Clock, seconds: float) -> None:
    for kind, name, choices in ("level", runtime.level, Level), ("clock", clock, Clock):
        if name not in (known := get_args(choices)):
            raise UsageError(f"there is no {kind} {name!r}.{did_you_mean(name, known)}")
    if not 0 <= runtime.threads <= _MOST_THREADS:
        raise UsageError(f"threads must be 1 to {_MOST_THREADS}, or 0 for the runtime's choice")
    if not 0 <= seconds < math.inf:
        raise UsageError("seconds must be a finite number that is not negative")
    if clock == "cpu" and not runtime.has_cpu_clock:
        raise UsageError("the cpu clock sees one thread only, so it needs one thread on the CPU")
    runtime.session_options()


def _names(models: Sequence[object], names: Sequence[str]) -> list[str]:
    if not models:
        raise UsageError("bench needs at least one model")
    if names and len(names) != len(models):
        raise UsageError(f"there are {len(models)} models, but {len(names)} names")
    names = names or [
        str(model) if isinstance(model, str | os.PathLike) else f"model {number}"
        for number, model in enumerate(models, 1)
    ]
    return [f"{name} #{i + 1}" if name in names[:i] else name for i, name in enumerate(names)]


def _runner(model: Source | Model | Runner, runtime: Runtime) -> Runner:
    if isinstance(model, Runner):
        runner = copy.copy(model)
        runner.runtime = runtime
        runner.close()
        return runner
    if isinstance(model, str | os.PathLike):
        return _FileRunner(Path(model), runtime)
    return Runner(model if isinstance(model, Model) else load(model), runtime)
