"""Padding that the next op can do by itself."""

from __future__ import annotations

from typing import Any

from onnxpass import Builder, Node, Value, dims, op, rule, variables
from onnxpass_passes.common.values import axes_of

(x,) = variables("x")


@rule(op("AveragePool", "Conv")(op.Pad(x, ...).named("pad"), ...), since_opset=7)
def fuse_pad(b: Builder, root: Node, pad: Node, x: Value) -> Value | None:
    """Zeros that are added to the spatial axes become the `pads` of a Conv or AveragePool."""
    added = _added_zeros(pad)
    if added is None or root.get("auto_pad") not in ("NOTSET", "VALID"):
        return None
    own = root.get("pads", [0] * len(added))
    settings: dict[str, Any] = {
        "pads": [a + b for a, b in zip(own, added, strict=True)],
        "auto_pad": None,
    }
    if root.is_op("AveragePool"):
        # The Pad's zeros count toward the mean, so the pool's own would have to as well.
        if root.get("ceil_mode") or (any(own) and not root.get("count_include_pad")):
            return None
        if any(p >= k for p, k in zip(settings["pads"], root.get("kernel_shape") * 2, strict=True)):
            return None
        if not _window_fits(root, x, settings["pads"]):
            return None
        settings["count_include_pad"] = 1
    return b.like(root, x, *root.inputs[1:], **settings).output


def _window_fits(pool: Node, x: Value, pads: list[int]) -> bool:
    """onnxruntime pools no empty image, and divides otherwise where a window overhangs the pads."""
    if x.shape is None:
        return False
    kernel, sizes = pool.get("kernel_shape"), x.shape[2:]
    steps = pool.get("dilations", [1] * len(kernel))
    needed = [
        max(1, (taps - 1) * step + 1 - sum(pads[axis :: len(kernel)]))
        for axis, (taps, step) in enumerate(zip(kernel, steps, strict=True))
    ]
    return len(sizes) == len(needed) and all(map(dims.known_le, needed, sizes))


def _added_zeros(pad: Node) -> list[int] | None:
    """The zeros before, then after, each spatial axis, if the Pad adds nothing else."""
    pads, rank, fill = pad.get("pads"), pad.output.rank, pad.get("constant_value", 0.0)
    if not isinstance(pads, tuple) or not rank or pad.get("mode") != "constant":
        return None
    axes = range(rank) if pad.get("axes") is None else axes_of(pad)
    if not axes or fill not in (0, (0,)) or len(pads) != 2 * len(axes) or min(pads) < 0:
        return None
    before, after = (dict(zip(axes, pads[i:], strict=False)) for i in (0, len(axes)))
    if any(side.get(axis) for side in (before, after) for axis in (0, 1)):
        return None
    return [side.get(axis, 0) for side in (before, after) for axis in range(2, rank)]


RULES = (fuse_pad,)
