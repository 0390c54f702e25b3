"""A snapshot of a model, and the session that runs it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from onnxpass.errors import RunError
from onnxpass.ir.graph import Value
from onnxpass.ir.module import Module
from onnxpass.ir.types import type_from_proto
from onnxpass.model import Model
from onnxpass.runtime import generate, worker
from onnxpass.runtime.backend import (
    ONNXRUNTIME,
    EndlessRunError,
    LoadError,
    Outputs,
    Runtime,
)
from onnxpass.runtime.feeds import Feeds, ValueInfo, misfit
from onnxpass.runtime.local import LocalSession
from onnxpass.runtime.measure import nbytes
from onnxpass.runtime.profile import profile_runs
from onnxpass.runtime.snapshot import ScratchFile, Snapshot
from onnxpass.runtime.worker import WorkerSession

Clock: TypeAlias = Literal["wall", "cpu"]


class Runner:
    """Runs a model as it was when this was made. Nothing is loaded before the first run.

    Other runtimes than onnxruntime run in a worker process, and from the command line so does it.

    Args:
        model: It may change afterwards.
        runtime: The runtime and its settings. The attribute of this name may be set later.
        in_process: Keep onnxruntime in this process, which is cheaper for many tiny models.
    """

    def __init__(
        self, model: Model, runtime: Runtime | None = None, *, in_process: bool = False
    ) -> None:
        self.runtime = runtime or Runtime()
        self.inputs = declared_inputs(model)
        self._study(model)
        self.may_be_random = not all(map(model.is_deterministic, model.graph.unordered_nodes))
        self._may_not_end = "Loop" in model.op_counts()
        self._in_process = in_process
        self._snapshot = Snapshot(model)
        self.nbytes = self._snapshot.nbytes
        self._key: object = None
        self._session: LocalSession | WorkerSession | None = None
        self._file: ScratchFile | None = None

    @property
    def session(self) -> Any:
        """An `InferenceSession` in this process: the one that `run` uses, if it runs here."""
        session = self._loaded(local=True)
        assert isinstance(session, LocalSession)
        return session.native

    def load(self) -> float:
        """Load the model unless it is loaded, and return the seconds that the runtime took.

        Raises:
            LoadError: The runtime refuses the model.
            RunError: It crashed or hung.
        """
        return self._loaded().load_seconds

    def run(self, feeds: Feeds, *, max_bytes: int | None = None) -> Outputs:
        """The model's outputs by name.

        Raises:
            RunError: The run fails, or its outputs take more than `max_bytes`.
        """
        names = [output.name for output in self.outputs]
        return self._loaded().run(as_arrays(feeds), names, self._seconds, max_bytes)

    def fetch(self, feeds: Feeds, tensors: Sequence[str | Value]) -> list[Any]:
        """Any tensors of the main graph, given by name or as the values that they then were."""
        names = [self.name_of(t) if isinstance(t, Value) else t for t in tensors]
        inner = tuple(sorted(set(names) - {output.name for output in self.outputs}))
        found = self._loaded(inner).run(as_arrays(feeds), names, self._seconds, None)
        return [found[name] for name in names]

    def time(self, feeds: Feeds, clock: Clock = "wall", *, warm: bool = False) -> float:
        """The seconds of one run, measured in the process that holds the session.

        The run follows an untimed one, which refills the caches. That is left out for a long run
        if `warm` says that the model has run on these feeds before. The cpu clock leaves out time
        lost to other processes, and needs `Runtime.has_cpu_clock`. Raises `RunError`.
        """
        return self._loaded().time(as_arrays(feeds), self._seconds, clock, warm=warm)

    def profile(self, feed_sets: Sequence[Feeds]) -> list[dict[str, float]]:
        """For each of the feeds, the seconds that each node takes in one run, by the node's name.

        The names are those that onnxruntime has after its own optimizations. The time of an If,
        Loop or Scan includes its bodies'. Raises `RunError`, as it does for any other runtime.
        """
        runs = profile_runs(self.open_session, self.runtime, list(map(as_arrays, feed_sets)))
        return [{name: seconds for (_, name), seconds in run.items()} for run in runs]

    def usable_feeds(
        self, given: Sequence[Feeds] = (), sizes: Mapping[str, int] | None = None, count: int = 2
    ) -> list[Feeds]:
        """Those of `given` that fit the inputs, or else `count` generated ones that run.

        Generated feeds and their outputs stay within one memory limit together. Raises `RunError`
        if none runs.
        """
        if fitting := [feeds for feeds in given if misfit(feeds, self.inputs) is None]:
            return fitting
        self.load()  # A model that does not load is not the fault of any feeds.
        found: list[Feeds] = []
        errors: list[RunError] = []
        room = generate.MAX_FEED_BYTES
        try:
            for feeds in self.generator.candidates(sizes):
                try:
                    outputs = self.run(feeds, max_bytes=room - nbytes(feeds))
                except (EndlessRunError, LoadError):
                    raise
                except RunError as error:
                    errors.append(error)
                    continue
                found.append(feeds)
                room -= nbytes(feeds) + nbytes(outputs)
                if len(found) == count:
                    break
        except RunError as error:
            errors.insert(0, error)
        if not found:
            raise RunError(f"no generated input works; pass some with --feeds ({errors[0]})")
        return found

    def open_session(self, options: Any = None, expose: Sequence[str] = ()) -> Any:
        """A new `InferenceSession` in this process, which is valid while this runner lives.

        Args:
            options: onnxruntime's `SessionOptions`, in place of those that `runtime` gives.
            expose: The names of inner tensors, which become outputs too.
        """
        return self._open_local(expose, options).native

    def name_of(self, value: Value) -> str:
        """The unique name that a value of the model had when this was made."""
        return self._snapshot.names[value]

    def to_model(self) -> Model:
        """A new model as the old one was, with the names of `name_of`. They share weights."""
        return self._snapshot.to_model()

    def close(self) -> None:
        """Free the runtime's memory. The next run loads the model again."""
        self._session = self._file = None

    def _study(self, model: Model) -> None:
        self.outputs = [ValueInfo(output.name, output.type) for output in model.graph.outputs]
        self.generator = generate.FeedGenerator(model.graph)

    @property
    def _seconds(self) -> float:
        return self.runtime.loop_seconds if self._may_not_end else math.inf

    def _loaded(
        self, expose: tuple[str, ...] = (), *, local: bool = False
    ) -> LocalSession | WorkerSession:
        stays_here = self._in_process and self.runtime.backend == ONNXRUNTIME
        local = local or stays_here or not worker.is_isolated(self.runtime)
        key = self.runtime, expose, local
        if self._session is None or self._key != key or not self._session.is_alive:
            self.close()
            if local:
                self._session = self._open_local(expose)
            else:
                worker.start()  # It starts up while the weights are written.
                self._session = WorkerSession(self._path(expose), self.runtime)
            self._key = key
        return self._session

    def _open_local(self, expose: Sequence[str], options: Any = None) -> LocalSession:
        source = self._path(expose) if self._needs_file else self._snapshot.serialize(expose)
        return LocalSession(source, self.runtime, options)

    @property
    def _needs_file(self) -> bool:
        return self._snapshot.has_weight_files

    def _path(self, expose: Sequence[str]) -> Path:
        self._file = self._snapshot.write(expose, inline=self.runtime.backend != ONNXRUNTIME)
        return self._file.path


class CopyRunner(Runner):
    """Runs a copy that is made for one check, and spares it the inference of all its types.

    Its outputs have no types, and it generates feeds only if it is given another's `generator`.
    """

    def _study(self, model: Model) -> None:
        self.outputs = [ValueInfo(output.name, None) for output in model.graph.outputs]


def declared_inputs(model: Module) -> list[ValueInfo]:
    """The model's inputs, as it declares them."""
    return [
        ValueInfo(value.name, type_from_proto(value.declared), value.initializer is not None)
        for value in model.graph.inputs
    ]


def as_arrays(feeds: Feeds) -> dict[str, Any]:
    """The feeds as a session takes them, which is without numpy scalars."""
    if isinstance(feeds, dict) and not any(isinstance(v, np.generic) for v in feeds.values()):
        return feeds
    return {k: np.asarray(v) if isinstance(v, np.generic) else v for k, v in feeds.items()}
