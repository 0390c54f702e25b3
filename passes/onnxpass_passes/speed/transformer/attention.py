"""Attention and rotary embeddings in the forms that onnxruntime runs fastest."""

from __future__ import annotations

from dataclasses import dataclass

from onnxpass import Builder, Node, RulePass, Value, op
from onnxpass_passes.common.attention import Attention, unrepeated
from onnxpass_passes.common.exactness import rounding_rule
from onnxpass_passes.common.reshapes import reshaped
from onnxpass_passes.common.rotary import ROTATION, half_angles
from onnxpass_passes.common.shapes import known_shape
from onnxpass_passes.speed.transformer.tokens import row_numbers

_CONTRIB = "com.microsoft"
_HEADS_FIRST = (0, 2, 1, 3)


@rounding_rule(op.MatMul(...), since_opset=11, keeps_zeros=True)
def fuse_multi_head_attention(b: Builder, root: Node) -> Value | None:
    """Attention is one MultiHeadAttention, which without a mask never stores all the scores."""
    found = Attention.ending_at(root)
    if found is None:
        return None
    batch, heads, length, width = known_shape(root.output)
    operands = found.query, found.with_untransposed_keys(b), found.values
    joined = [_joined_heads(b, value) for value in operands]
    if None in joined:
        return None
    inputs = [*joined, None, None, found.full_mask(b)]
    fused = b.MultiHeadAttention(*inputs, domain=_CONTRIB, num_heads=heads, scale=found.scale)
    parted = reshaped(b, fused, (batch, length, heads, width))
    return parted and found.guarded(b, b.Transpose(parted, perm=_HEADS_FIRST))


def _joined_heads(b: Builder, heads: Value) -> Value | None:
    batch, count, length, width = known_shape(heads)
    return reshaped(b, b.Transpose(heads, perm=_HEADS_FIRST), (batch, length, count * width))


@rounding_rule(op.MatMul(...), since_opset=14, keeps_zeros=True)
def share_key_value_heads(b: Builder, root: Node) -> Value | None:
    """The queries of a group are rows of one product with the group's keys, which stay single."""
    found = Attention.ending_at(root)
    if found is None:
        return None
    keys, repeats = unrepeated(found.with_untransposed_keys(b))
    values, value_repeats = unrepeated(found.values)
    if repeats == 1 or repeats != value_repeats:
        return None
    _, heads, _, width = known_shape(found.query)
    sizes = b.Shape(found.query)
    batch, length, total = b.Gather(sizes, [0]), b.Gather(sizes, [2]), b.Gather(b.Shape(keys), [2])

    def laid_out(value: Value, *shape: object) -> Value:
        return b.Reshape(value, b.Concat(batch, *shape, axis=0), allowzero=1)

    grouped = [heads // repeats], b.Mul(length, repeats)
    query = laid_out(b.Mul(found.query, found.scale), *grouped, [width])
    scores = b.MatMul(query, b.Transpose(keys, perm=[0, 1, 3, 2]))
    if found.mask is not None:
        scores = laid_out(
            b.Add(laid_out(scores, [heads], length, total), found.mask), *grouped, total
        )
    weights = b.Softmax(scores, axis=-1)
    if found.zeroes_nan:
        weights = b.Where(b.IsNaN(weights), 0.0, weights)
    return laid_out(b.MatMul(weights, values), [heads], length, [known_shape(values)[3]])


@rounding_rule(ROTATION, since_opset=11, keeps_zeros=True)
def fuse_runtime_rotary_embedding(
    b: Builder, x: Value, cos: Value, sin: Value, front: Value, back: Value, joined: Node
) -> Value | None:
    """The angles of each token are a table, in which the runtime's op looks the token up."""
    angles = half_angles(b, x, cos, sin, front, back, joined)
    if angles is None:
        return None
    sizes = b.Shape(angles[0])
    batch, length = b.Gather(sizes, 0), b.Gather(sizes, 1)
    places = row_numbers(b, batch, length)
    # The op refuses a table that is shorter than the sequence, as an empty batch would make it.
    spare = b.Concat([0, 0], b.Unsqueeze(length, axes=[0]), [0], axis=0)
    tables = (b.Pad(b.Flatten(table, axis=2), spare) for table in angles)
    return b.RotaryEmbedding(x, places, *tables, domain=_CONTRIB)


@dataclass(frozen=True)
class FuseMultiHeadAttention(RulePass):
    """Replace spelled-out attention by onnxruntime's MultiHeadAttention."""

    rules = (fuse_multi_head_attention,)


@dataclass(frozen=True)
class ShareKeyValueHeads(RulePass):
    """Compute grouped-query attention without repeating the key and value heads."""

    rules = (share_key_value_heads,)


@dataclass(frozen=True)
class FuseRotaryEmbedding(RulePass):
    """Replace spelled-out rotary embeddings by onnxruntime's RotaryEmbedding."""

    rules = (fuse_runtime_rotary_embedding,)
