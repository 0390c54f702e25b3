"""tract, which runs on one thread."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tract

from onnxpass.runtime.backend import Outputs, Runtime
from onnxpass.runtime.backends.interface import Interface

version: str = tract.version()


class TractSession:
    """An optimized, runnable model."""

    def __init__(self, path: Path, settings: Runtime) -> None:
        self._interface = Interface(path)
        model = tract.onnx().load(path)
        self._inputs = [model.input_name(index) for index in range(model.input_count())]
        self._runnable = model.into_model().into_runnable()

    def run(self, feeds: Mapping[str, Any]) -> Outputs:
        """All outputs by name. tract takes its inputs by position."""
        tensors = self._runnable.run([feeds[name] for name in self._inputs])
        return self._interface.outputs(tensor.to_numpy() for tensor in tensors)


load = TractSession
