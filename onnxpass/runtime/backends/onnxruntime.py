"""onnxruntime, which is also the reference for all other backends."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from onnxpass.errors import FileError, RunError, UsageError, did_you_mean, one_line
from onnxpass.runtime.backend import (
    LoadError,
    Outputs,
    Runtime,
    UnknownOpError,
    UnsupportedError,
    backends,
)

version: str = ort.__version__

_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
_FATAL_ONLY = 4
# onnxruntime's error codes do not tell these from an invalid graph, but its messages do.
_UNKNOWN_OP = re.compile("not a registered|No Op registered")
_UNSUPPORTED = re.compile(
    "NOT_IMPLEMENTED|Unsupported model IR version|official support for domain"
)


class OnnxruntimeSession:
    """An `InferenceSession` whose runs another thread can stop."""

    def __init__(self, source: Path | bytes, settings: Runtime, options: Any = None) -> None:
        options = options or session_options(settings)
        try:
            self.native = ort.InferenceSession(
                source, options, providers=[settings.provider], enable_fallback=False
            )
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise _load_error(error) from error
        if settings.provider not in self.native.get_providers():
            raise UsageError(f"onnxruntime could not start {settings.provider}")
        self._names = list(dict.fromkeys(output.name for output in self.native.get_outputs()))
        self.run_options = ort.RunOptions()
        """Setting `terminate` stops a run."""
        self.run_options.log_severity_level = _FATAL_ONLY

    def run(self, feeds: Mapping[str, Any]) -> Outputs:
        """All outputs by name. Raises `RunError`."""
        try:
            values = self.native.run(self._names, feeds, self.run_options)
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise RunError(_cause(error)) from error
        return dict(zip(self._names, values, strict=True))


def load(path: Path, settings: Runtime) -> OnnxruntimeSession:
    """Load the model at `path`."""
    return OnnxruntimeSession(path, settings)


def session_options(settings: Runtime) -> Any:
    """The settings as onnxruntime takes them. Raises `UsageError` for those that it cannot."""
    if settings.provider not in (available := ort.get_available_providers()):
        hint = did_you_mean(settings.provider, [*available, *backends()])
        raise UsageError(
            f"this onnxruntime has no {settings.provider}, only {', '.join(available)}.{hint}"
        )
    options = ort.SessionOptions()
    options.graph_optimization_level = _LEVELS[settings.level]
    options.intra_op_num_threads = settings.threads
    options.log_severity_level = _FATAL_ONLY
    # An idle session would otherwise spin on the cores that the next one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for library in settings.custom_ops:
        try:
            options.register_custom_ops_library(os.fspath(Path(library).absolute()))
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise FileError(f"cannot load the custom ops {library}: {one_line(error)}") from error
    return options


def _load_error(error: Exception) -> LoadError:
    message = f"onnxruntime cannot load the model: {_cause(error)}"
    if _UNKNOWN_OP.search(str(error)):
        hint = " Pass its library with --custom-ops." if "not a registered" in str(error) else ""
        return UnknownOpError(message + hint)
    return UnsupportedError(message) if _UNSUPPORTED.search(str(error)) else LoadError(message)


def _cause(error: Exception) -> str:
    """onnxruntime's message without its C++ source locations."""
    text = re.sub(
        r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from \S+ failed:", "", str(error)
    )
    return one_line(
        RunError(re.sub(r"/\S+\.(?:cc|h):\d+ .*?\)(?: const)?(?: \[with .*?\])? ", "", text))
    )
