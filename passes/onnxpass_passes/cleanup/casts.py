"""Rules for Cast."""

from __future__ import annotations

from onnxpass import Builder, DType, Node, Value, op, rule, variables
from onnxpass_passes.common.promotion import MANTISSA_BITS, holds_exactly

x, other = variables("x other")


@rule(op("Cast", "CastLike")(x, ...))
def remove_same_type_cast(b: Builder, root: Node, x: Value) -> Value | None:
    """Remove a Cast to the type that the value has."""
    return x if x.dtype and x.dtype is root.output.dtype else None


@rule(op.CastLike(x, other, ...))
def cast_to_known_type(b: Builder, root: Node, x: Value, other: Value) -> Value | None:
    """A CastLike whose type is known is a Cast."""
    return b.Cast(x, to=other.dtype, **root.attributes) if other.dtype else None


@rule(op.Cast(op.Cast(x, ...).bind("other"), ...), shared=True)
def merge_casts(b: Builder, root: Node, x: Value, other: Value) -> Value | None:
    """Skip a Cast that loses nothing, where another follows."""
    source, middle, target = x.dtype, other.dtype, root.output.dtype
    if not holds_exactly(middle, source):
        return None
    if source is target:
        return x
    # Out of range, an integer wraps and a float does not, and text shows which it was.
    is_alike = source.is_float == middle.is_float or source is DType.BOOL
    is_plain = target in MANTISSA_BITS or (is_alike and (target.is_integer or target is DType.BOOL))
    is_private = other.user_count == 1
    return b.Cast(x, to=target) if is_plain and is_private and target.bits >= 8 else None


RULES = (remove_same_type_cast, cast_to_known_type, merge_casts)
