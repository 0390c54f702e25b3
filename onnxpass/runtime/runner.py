"""A snapshot of a model that runs in onnxruntime."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import onnx
import onnxruntime as ort

from onnxpass.errors import FileError, RunError, UsageError, one_line
from onnxpass.io.lower import lower
from onnxpass.io.write import write_data
from onnxpass.ir.graph import Value
from onnxpass.ir.module import Module
from onnxpass.ir.types import type_from_proto
from onnxpass.runtime.feeds import Feeds, Port, misfit
from onnxpass.runtime.generate import FeedGenerator

Outputs: TypeAlias = dict[str, Any]
Level: TypeAlias = Literal["none", "basic", "extended", "all"]

LOOP_SECONDS = 30.0
"""A run of a model that holds a Loop is stopped after this long."""

_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
_FATAL_ONLY = 4


class EndlessRunError(RunError):
    """The run was stopped because it took too long."""


@dataclass(frozen=True)
class Runtime:
    """How onnxruntime is set up."""

    level: Level = "none"
    """How much it optimizes the graph itself."""
    threads: int = 0
    """0 leaves the choice to onnxruntime."""
    provider: str = "CPUExecutionProvider"
    custom_ops: tuple[str, ...] = ()
    """Paths of libraries with custom ops."""
    loop_seconds: float = LOOP_SECONDS

    def session_options(self) -> Any:
        """These settings as onnxruntime takes them."""
        if self.provider not in (available := ort.get_available_providers()):
            raise UsageError(
                f"this onnxruntime has no {self.provider}, only {', '.join(available)}"
            )
        options = ort.SessionOptions()
        options.graph_optimization_level = _LEVELS[self.level]
        options.intra_op_num_threads = self.threads
        options.log_severity_level = _FATAL_ONLY
        # An idle session would otherwise spin on the cores that the next one needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        for library in self.custom_ops:
            try:
                options.register_custom_ops_library(os.fspath(Path(library).absolute()))
            except Exception as error:  # onnxruntime's errors share no narrower base.
                raise FileError(
                    f"cannot load the custom ops {library}: {one_line(error)}"
                ) from error
        return options


class Runner:
    """Runs a model as it was when this was made. Nothing is loaded before the first run."""

    def __init__(self, model: Module, runtime: Runtime | None = None) -> None:
        self.runtime = runtime or Runtime()
        self.inputs = input_ports(model)
        self.outputs = [Port(output.name, output.type) for output in model.graph.outputs]
        self.generator = FeedGenerator(model.graph)
        self.may_be_random = not all(map(model.is_deterministic, model.graph.unordered_nodes))
        self._may_not_end = "Loop" in model.op_counts()
        self._skeleton = lower(model)
        self.nbytes = self._skeleton.nbytes
        self._folder: Path | None = None
        self._session: tuple[object, Any] | None = None

    @property
    def session(self) -> Any:
        """The `InferenceSession` that `run` uses."""
        return self._loaded()

    def run(self, feeds: Feeds) -> Outputs:
        """The model's outputs by name. Raises `RunError`."""
        names = list(dict.fromkeys(port.name for port in self.outputs))
        return dict(zip(names, self.fetch(feeds, names), strict=True))

    def fetch(self, feeds: Feeds, tensors: Sequence[str | Value]) -> list[Any]:
        """Any tensors of the main graph, given by name or as the values that they then were."""
        names = [self._skeleton.names[t] if isinstance(t, Value) else t for t in tensors]
        inner = tuple(sorted(set(names) - {port.name for port in self.outputs}))
        session = self._loaded(inner)
        options = ort.RunOptions()
        options.log_severity_level = _FATAL_ONLY
        timer = threading.Timer(self.runtime.loop_seconds, setattr, (options, "terminate", True))
        if self._may_not_end:
            timer.start()
        try:
            arrays = {
                k: np.asarray(v) if isinstance(v, np.generic) else v for k, v in feeds.items()
            }
            return list(session.run(names, arrays, options))
        except Exception as error:  # onnxruntime's errors share no narrower base.
            if options.terminate:
                seconds = self.runtime.loop_seconds
                raise EndlessRunError(f"a run did not end within {seconds:g} s") from error
            raise RunError(_cause(error)) from error
        finally:
            timer.cancel()

    def usable_feeds(
        self, given: Sequence[Feeds] = (), sizes: Mapping[str, int] | None = None, count: int = 2
    ) -> list[Feeds]:
        """Those of `given` that fit the inputs, or else `count` generated ones that run."""
        if fitting := [feeds for feeds in given if misfit(feeds, self.inputs) is None]:
            return fitting
        self._loaded()  # A model that does not load is not the fault of any feeds.
        found: list[Feeds] = []
        errors: list[RunError] = []
        try:
            for feeds in self.generator.candidates(sizes):
                try:
                    self.run(feeds)
                    found.append(feeds)
                except EndlessRunError:
                    raise
                except RunError as error:
                    errors.append(error)
                if len(found) == count:
                    break
        except RunError as error:
            errors.insert(0, error)
        if not found:
            raise RunError(f"no generated input works; pass some with --feeds ({errors[0]})")
        return found

    def open_session(self, options: Any = None, expose: Sequence[str] = ()) -> Any:
        """A new `InferenceSession`, which is valid while this runner lives."""
        options = options or self.runtime.session_options()
        source = self._source(expose)
        try:
            session = ort.InferenceSession(
                source, options, providers=[self.runtime.provider], enable_fallback=False
            )
        except Exception as error:  # onnxruntime's errors share no narrower base.
            cause = _cause(error)
            hint = " Pass its library with --custom-ops." if "not a registered" in cause else ""
            raise RunError(f"onnxruntime cannot load the model: {cause}{hint}") from error
        if self.runtime.provider not in session.get_providers():
            raise UsageError(f"onnxruntime could not start {self.runtime.provider}")
        return session

    def close(self) -> None:
        """Free the runtime's memory. The next run loads the model again."""
        self._session = None

    def _loaded(self, inner: tuple[str, ...] = ()) -> Any:
        key = self.runtime, inner
        if self._session is None or self._session[0] != key:
            self.close()
            self._session = key, self.open_session(expose=inner)
        return self._session[1]

    def _source(self, expose: Sequence[str]) -> bytes | Path:
        try:
            if self._skeleton.stubs and self._folder is None:
                folder = Path(tempfile.mkdtemp(prefix="onnxpass-"))
                weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
                with (folder / "weights").open("wb") as file:
                    write_data(self._skeleton, file, "weights")
                self._folder = folder
            graph = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in expose])
            proto = onnx.ModelProto(graph=graph)
            # Parsing two messages in a row merges them, which appends the outputs.
            data = self._skeleton.proto.SerializeToString() + proto.SerializeToString()
            if self._folder is None:
                return data
            path = self._folder / "model.onnx"
            path.write_bytes(data)
            return path
        except OSError as error:
            raise FileError(f"cannot write to {tempfile.gettempdir()}: {error.strerror}") from error


def input_ports(model: Module) -> list[Port]:
    """The model's inputs, as it declares them."""
    return [
        Port(value.name, type_from_proto(value.declared), value.initializer is not None)
        for value in model.graph.inputs
    ]


def _cause(error: Exception) -> str:
    """onnxruntime's message without its C++ source locations."""
    text = re.sub(
        r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from \S+ failed:", "", str(error)
    )
    return one_line(
        RunError(re.sub(r"/\S+\.(?:cc|h):\d+ .*?\)(?: const)?(?: \[with .*?\])? ", "", text))
    )
