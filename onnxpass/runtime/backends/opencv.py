"""The dnn module of OpenCV 4 or 5."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2

from onnxpass.runtime.backend import Outputs, Runtime
from onnxpass.runtime.backends.interface import Interface

version: str = cv2.__version__

_DEFAULT_THREADS = cv2.getNumThreads()


class OpencvSession:
    """A `cv2.dnn.Net`."""

    def __init__(self, path: Path, settings: Runtime) -> None:
        self._interface = Interface(path)
        self._threads = settings.threads or _DEFAULT_THREADS
        self._net = cv2.dnn.readNetFromONNX(str(path))

    def run(self, feeds: Mapping[str, Any]) -> Outputs:
        """All outputs by name."""
        if cv2.getNumThreads() != self._threads:  # The setting is the whole process's.
            cv2.setNumThreads(self._threads)
        for name, array in feeds.items():
            # A bare array of three axes would be read as an image with channels.
            blob = cv2.Mat(array, wrap_channels=False) if array.ndim == 3 else array
            self._net.setInput(blob, name)
        return self._interface.outputs(self._net.forward(self._interface.names))


load = OpencvSession
