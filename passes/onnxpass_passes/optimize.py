"""The default pipeline."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from onnxpass import Context, Model, Node, Pass
from onnxpass_passes.cleanup import InlineFunctions, Simplify
from onnxpass_passes.common.portability import harms_some_runtime, is_too_new
from onnxpass_passes.fuse import Fuse
from onnxpass_passes.legalize import ConvertOpset
from onnxpass_passes.speed import Tune

_MAX_ROUNDS = 50


@dataclass(frozen=True)
class Optimize(Pass):
    """Make the model smaller or faster, with the same interface and values."""

    recovers = True

    target: Literal["onnx", "onnxruntime"] = "onnx"
    """With onnx, only standard ops are used. With onnxruntime, whatever runs faster there."""
    opset: int | None = None
    """Convert to this opset first, which unlocks fusions into newer ops."""
    skip: tuple[str, ...] = ()
    """Passes and rules to leave out, by the names that the report of a run shows."""
    keep_functions: bool = False
    """Optimize inside the model's functions, instead of inlining them."""

    def run(self, model: Model, context: Context) -> None:
        kept = [InlineFunctions.pass_name] if self.keep_functions else []
        with context.skipping([*self.skip, *kept]):
            self._optimize(model, context)

    def _optimize(self, model: Model, context: Context) -> None:
        if self.opset is not None:
            context.run(ConvertOpset(version=self.opset))
        if self.target == "onnxruntime":
            context.run(Tune())
            return
        with context.refusing(self._objection):
            context.run(InlineFunctions(), Simplify())
            # Each reaches its own fixed point, so one that changes nothing ends the work.
            for _ in range(_MAX_ROUNDS):
                if not (context.run(Fuse()) and context.run(Simplify())):
                    break
        model.refresh_annotations(only_stale=True)

    def _objection(self, node: Node) -> str | None:
        """Without a target, the result has to suit every runtime that the original suited."""
        return harms_some_runtime(node) or (is_too_new(node) if self.opset is None else None)
