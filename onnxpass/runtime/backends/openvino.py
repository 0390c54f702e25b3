"""OpenVINO, on the CPU and in float32."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxpass.runtime.backend import Outputs, Runtime
from onnxpass.runtime.backends.interface import Interface

# openvino imports its converter if it can, and that sends telemetry.
sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]

import openvino  # noqa: E402

version: str = openvino.__version__.partition("-")[0]

_CONFIG = {
    # Left to itself, it computes in bfloat16 or int8 on some CPUs.
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    "ENABLE_CPU_PINNING": False,
}
_core = openvino.Core()


class OpenvinoSession:
    """A compiled model."""

    def __init__(self, path: Path, settings: Runtime) -> None:
        self._interface = Interface(path)
        config = {**_CONFIG, "INFERENCE_NUM_THREADS": settings.threads}
        model = _core.compile_model(path, "CPU", config)
        self._inputs = {name for port in model.inputs for name in port.names}
        self._request = model.create_infer_request()

    def run(self, feeds: Mapping[str, Any]) -> Outputs:
        """All outputs by name. OpenVINO drops the inputs that nothing reads."""
        used = {name: array for name, array in feeds.items() if name in self._inputs}
        return self._interface.outputs(self._request.infer(used).to_tuple())


load = OpenvinoSession
