"""The seam between onnxpass and a runtime. The worker imports this, so it imports little."""

from __future__ import annotations

import functools
import os
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias, cast

from onnxpass.errors import RunError, UsageError, did_you_mean, one_line

Outputs: TypeAlias = dict[str, Any]
Level: TypeAlias = Literal["none", "basic", "extended", "all"]

ENTRY_POINT_GROUP = "onnxpass.backends"
ONNXRUNTIME = "onnxruntime"
CPU = "CPUExecutionProvider"
LOOP_SECONDS = 30.0
"""A run of a model that holds a Loop is stopped after this long."""

_BUILT_IN = {
    name: f"onnxpass.runtime.backends.{name}:"
    for name in (ONNXRUNTIME, "openvino", "opencv", "tract")
}


class LoadError(RunError):
    """The runtime cannot load the model, so no feeds are to blame."""


class UnsupportedError(LoadError):
    """The graph may be valid, but the runtime lacks a kernel, an op or a version that it needs."""


class UnknownOpError(UnsupportedError):
    """The runtime does not know one of the ops at all, as with a custom op."""


class CrashError(RunError):
    """The runtime took its worker process down."""


class EndlessRunError(RunError):
    """The runtime was stopped because it took too long."""


class MissingRuntimeError(UsageError):
    """The package that a backend needs is not installed."""


@dataclass(frozen=True)
class Runtime:
    """Which runtime runs a model, and how it is set up."""

    level: Level = "none"
    """How much onnxruntime optimizes the graph itself. Other runtimes always do."""
    threads: int = 0
    """0 leaves the choice to the runtime."""
    provider: str = CPU
    """An execution provider of onnxruntime. A backend's name given here sets `backend` instead."""
    custom_ops: tuple[str, ...] = ()
    """Paths of libraries with custom ops, for onnxruntime."""
    loop_seconds: float = LOOP_SECONDS
    """A run of a model that holds a Loop is stopped after this long."""
    backend: str = ONNXRUNTIME
    """The name of a `Backend`: onnxruntime, openvino, opencv, tract, or a plugin's."""

    def __post_init__(self) -> None:
        if not self.provider.endswith("ExecutionProvider") and self.provider in backends():
            object.__setattr__(self, "backend", self.provider)
            object.__setattr__(self, "provider", CPU)

    @property
    def reference(self) -> Runtime:
        """The same settings on onnxruntime's CPU, which is what results are compared with."""
        return replace(self, provider=CPU, backend=ONNXRUNTIME)

    @property
    def has_cpu_clock(self) -> bool:
        """Whether CPU time measures a run, which needs one thread and no accelerator."""
        return self.threads == 1 and self.provider == CPU

    def session_options(self) -> Any:
        """These settings as onnxruntime's `SessionOptions`."""
        from onnxpass.runtime.backends.onnxruntime import session_options

        return session_options(self)

    def __str__(self) -> str:
        return self.backend if self.provider == CPU else f"{self.backend} ({self.provider})"


class Session(Protocol):
    """A model that a runtime has loaded."""

    def run(self, feeds: Mapping[str, Any]) -> Outputs:
        """All of the model's outputs by name. Any exception is reported as a `RunError`."""


class Backend(Protocol):
    """A runtime: a module, object or class that is an entry point in "onnxpass.backends".

    It is imported in the worker process alone, so it may crash or hang. An `ImportError` means that
    its runtime is not installed. An attribute `version`, if it has one, is shown to the user.
    """

    def load(self, path: Path, settings: Runtime) -> Session:
        """Load the .onnx file at `path`. Any exception is reported as a `LoadError`."""


@functools.cache
def backends() -> dict[str, str]:
    """Where each backend is to be imported from, by its name."""
    import importlib.metadata  # It is slow to import, and onnxruntime is found without it.

    entries = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return {entry.name: entry.value for entry in entries} | _BUILT_IN


def backend_address(name: str) -> str:
    """The "module:attribute" of a backend. Raises `UsageError` if there is none of this name."""
    if address := _BUILT_IN.get(name) or backends().get(name):
        return address
    raise UsageError(f"there is no backend {name!r}.{did_you_mean(name, sorted(backends()))}")


@functools.cache
def import_backend(name: str, address: str) -> Backend:
    """The backend at `address`. Raises `MissingRuntimeError` if its runtime is not installed."""
    try:
        offer = pkgutil.resolve_name(address)
        return cast(Backend, offer() if isinstance(offer, type) else offer)
    except ImportError as error:
        advice = f" Install it with: pip install 'onnxpass[{name}]'" if name in _BUILT_IN else ""
        message = f"the runtime {name} is not installed ({one_line(error)}).{advice}"
        raise MissingRuntimeError(message) from error


def with_absolute_paths(settings: Runtime) -> Runtime:
    """The same settings for a process that may be in another folder."""
    libraries = (os.fspath(Path(library).absolute()) for library in settings.custom_ops)
    return replace(settings, custom_ops=tuple(libraries))
