"""Decompositions that compute a node in another element type, between Casts."""

from __future__ import annotations

from onnxpass import Builder, DType, Node, Replacement, Value, op, rule, variables
from onnxpass_passes.common.promotion import holds_exactly
from onnxpass_passes.common.ranges import Ranges
from onnxpass_passes.common.retyping import Retyper
from onnxpass_passes.legalize.decompositions.declaring import decomposition

(x,) = variables("x")


def _computed_in(b: Builder, node: Node, olds: set[DType], new: DType) -> Replacement:
    # The Cast back wraps a wider integer around just as the op did.
    wraps_back = new.is_integer and all(old.bits < new.bits for old in olds)
    retyper = Retyper(Ranges(unbounded=node.results if wraps_back else ()))
    dtypes: dict[str, DType] = {}
    for old in olds:
        dtypes |= retyper.plan([node], old, new).get(node, {})
    return retyper.rebuild(b, node, dtypes) if dtypes else None


def _integer_types(node: Node, bits: int) -> set[DType]:
    """The integer and bool types of the operands that have at most this many bits."""
    dtypes = {value.dtype for value in node.operands}
    return {d for d in dtypes if (d.is_integer or d is DType.BOOL) and d.bits <= bits}


@rule(op.any, since_opset=9)
def compute_in_int32(b: Builder, root: Node) -> Replacement:
    """A node of int64 -> the same in int32, where its numbers are proven to fit."""
    return _computed_in(b, root, {DType.INT64}, DType.INT32)


@rule(op.any, since_opset=9)
def widen_to_int32(b: Builder, root: Node) -> Replacement:
    """A node of bools or small integers -> the same in int32."""
    return _computed_in(b, root, _integer_types(root, 16), DType.INT32)


@rule(op.any, since_opset=9)
def widen_to_int64(b: Builder, root: Node) -> Replacement:
    """A node of 32-bit integers -> the same in int64."""
    return _computed_in(b, root, _integer_types(root, 32), DType.INT64)


@rule(op.any, since_opset=9)
def widen_to_float32(b: Builder, root: Node) -> Replacement:
    """A node of 16-bit floats, or of integers that float32 holds -> the same in float32."""
    olds = {DType.FLOAT16, DType.BFLOAT16, *_integer_types(root, 64)}
    return _computed_in(b, root, olds, DType.FLOAT32)


@rule(op.any, since_opset=9)
def widen_to_float64(b: Builder, root: Node) -> Replacement:
    """A node of integers that float64 holds -> the same in float64."""
    return _computed_in(b, root, _integer_types(root, 64), DType.FLOAT64)


@decomposition("ReduceMax", "ReduceMin")
def reduce_bools_as_numbers(b: Builder, root: Node) -> Value | None:
    """ReduceMax or ReduceMin of bools -> the same of floats. An empty set gives an infinity."""
    bools, *axes = root.operands
    if bools.dtype is not DType.BOOL:
        return None
    return b.Greater(b.like(root, b.Cast(bools, to=DType.FLOAT32), *axes).output, 0)


@decomposition("CastLike")
def cast_like_by_cast(b: Builder, root: Node) -> Value:
    """CastLike -> Cast."""
    return b.Cast(root.operands[0], to=root.operands[1].dtype, **root.attributes)


@rule(op.Cast(op.Cast(x, ...).bind("between"), ...), shared=True)
def merge_casts(b: Builder, root: Node, x: Value, between: Value) -> Value | None:
    """A Cast of a Cast that loses nothing -> one Cast, or none."""
    if not holds_exactly(between.dtype, x.dtype) or root.output.dtype is DType.STRING:
        return None
    return x if x.dtype is root.output.dtype else b.like(root, x).output


RETYPING = (compute_in_int32, widen_to_int32, widen_to_float32, widen_to_int64, widen_to_float64)
