"""Raising the opset for an edit that needs a newer op."""

from __future__ import annotations

from onnxpass import (
    Context,
    Model,
)


def require_opset(model: Model, context: Context, version: int, reason: str) -> None:
    """Raise the opset to `version` if it is lower, and say so: "... because `reason`".

    Nodes and values may be replaced, so an edit calls this before it looks any up.
    """
    if (old := model.opset) < version:
        context.run(f"convert_opset(version={version})")
        context.note(f"raised the opset from {old} to {version}, because {reason}")
