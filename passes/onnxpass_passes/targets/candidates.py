"""The optional rewrites that the built-in targets time. All use standard ops only."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from onnxpass import Context, Model, Pass, PassError, parse_pipeline
from onnxpass_passes.fuse import Fuse
from onnxpass_passes.legalize import ConvertOpset


@dataclass(frozen=True)
class FuseAtOpset(Pass):
    """Raise the opset, if that lets a fusion into one of these ops apply."""

    version: int
    ops: tuple[str, ...]

    def run(self, model: Model, context: Context) -> None:
        if model.opset >= self.version:
            return
        start, before = model.checkpoint(), model.op_counts().copy()
        with contextlib.suppress(PassError):
            context.run(ConvertOpset(version=self.version), Fuse())
            if not (model.op_counts() - before).keys().isdisjoint(self.ops):
                return
        start.rollback()


CANDIDATES: tuple[Pass, ...] = (
    *parse_pipeline("push_down_slices"),
    FuseAtOpset(17, ("HardSwish", "LayerNormalization")),
    FuseAtOpset(20, ("Gelu",)),
    FuseAtOpset(23, ("Attention", "RMSNormalization", "RotaryEmbedding")),
    Fuse(),  # What the usual optimizations leave out, because it harms some runtime
    *parse_pipeline("lift_convolutions, upsample_last, flatten_tokens, merge_projections"),
)
