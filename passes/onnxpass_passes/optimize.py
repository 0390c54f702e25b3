"""The default pipeline."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from onnxpass import Context, Model, Pass
from onnxpass_passes.cleanup import EliminateDeadNodes


@dataclass(frozen=True)
class Optimize(Pass):
    """Make the model smaller or faster, with the same interface and values."""

    recovers = True

    target: Literal["onnx", "onnxruntime"] = "onnx"
    """With onnx, only standard ops are used. With onnxruntime, whatever runs faster there."""
    opset: int | None = None
    """Convert to this opset first, which unlocks fusions into newer ops."""

    def run(self, model: Model, context: Context) -> None:
        context.run(EliminateDeadNodes())
