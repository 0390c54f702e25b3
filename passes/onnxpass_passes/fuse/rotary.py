"""Rotary position embeddings: `x * cos + rotate_half(x) * sin`."""

from __future__ import annotations

from onnxpass import Builder, Node, Value
from onnxpass_passes.common.exactness import rounding_rule
from onnxpass_passes.common.rotary import ROTATION, half_angles


@rounding_rule(ROTATION, since_opset=23, keeps_zeros=True)
def fuse_rotary_embedding(
    b: Builder, x: Value, cos: Value, sin: Value, front: Value, back: Value, joined: Node
) -> Value | None:
    """Rotating the halves of each head against each other is a RotaryEmbedding."""
    angles = half_angles(b, x, cos, sin, front, back, joined)
    return angles and b.RotaryEmbedding(x, *angles)


RULES = (fuse_rotary_embedding,)
