"""Raising an opset for an edit that needs a newer op."""

from __future__ import annotations

from onnxpass import Context, Model


def require_opset(
    model: Model, context: Context, version: int, reason: str, domain: str = ""
) -> None:
    """Raise a domain's opset to `version` if it is lower, and say so: "... because `reason`".

    Nodes and values may be replaced, so an edit calls this before it looks any up. Results keep
    their names.
    """
    if (old := model.opsets.get(domain, 0)) < version:
        context.run(f"convert_opset(version={version}, domain={domain!r})")
        opset = f"the opset of {domain}" if domain else "the opset"
        if old or not domain:
            context.note(f"raised {opset} from {old} to {version}, because {reason}")
