"""Recognizing scaled dot-product attention, however an exporter writes it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxpass import Builder, DType, Node, Value
from onnxpass_passes.common.affine import Affine
from onnxpass_passes.common.regrouping import is_mild_scale
from onnxpass_passes.common.shapes import known_shape
from onnxpass_passes.common.values import broadcast, is_last_axis_softmax, producer, uniform_value

_SWAP_LAST = (0, 1, 3, 2)


@dataclass(frozen=True)
class Attention:
    """`Softmax(scale * query @ keys + mask) @ values`, on [batch, heads, length, width]."""

    query: Value
    keys: Value
    """Transposed, as the product reads them."""
    values: Value
    scale: float = 1.0
    mask: Value | None = None
    zeroes_nan: bool = False
    """Whether weights that are NaN become 0, as PyTorch has it for rows that are all masked."""

    @staticmethod
    def ending_at(node: Node) -> Attention | None:
        """The attention whose last product is `node`, if nothing else reads its inner values."""
        if not node.is_op("MatMul") or node.output.dtype is not DType.FLOAT32:
            return None
        weights, values = node.operands
        guarded = _before_nan_guard(weights) if weights.user_count == 1 else None
        softmax = producer(guarded or weights, "Softmax")
        if weights.user_count > 1 or softmax is None or not is_last_axis_softmax(softmax):
            return None
        scores, mask = softmax.operands[0], None
        if scores.user_count == 1 and (add := producer(scores, "Add")):
            scores, mask = sorted(add.operands, key=lambda value: not _product_behind(value))
        product = _product_behind(scores)
        if product is None or not (softmax.graph is product.graph is node.graph):
            return None
        (query, first), (keys, second) = map(_unscaled, product.operands)
        scale = first * second * _unscaled(scores)[1]
        found = Attention(query, keys, values, scale, mask, guarded is not None)
        is_plain = scale > 0 and is_mild_scale(np.array(scale), DType.FLOAT32)
        return found if is_plain and found._has_plain_shapes(product.output) else None

    def with_untransposed_keys(self, b: Builder) -> Value:
        """The keys as [batch, heads, length, width]."""
        before = producer(self.keys, "Transpose")
        if before and before.get("perm") == _SWAP_LAST:
            return before.operands[0]
        return b.Transpose(self.keys, perm=_SWAP_LAST)

    def full_mask(self, b: Builder) -> Value | None:
        """The mask with four axes, of which only the batch and the heads may be broadcast."""
        mask, query, keys = self.mask, known_shape(self.query), known_shape(self.keys)
        if mask is None or (mask.rank == 4 and known_shape(mask)[2:] == (query[2], keys[3])):
            return mask
        lengths = b.Gather(b.Shape(self.query), [2]), b.Gather(b.Shape(self.keys), [3])
        return b.Expand(mask, b.Concat([1, 1], *lengths, axis=0))

    def guarded(self, b: Builder, result: Value) -> Value:
        """`result`, computed without the guard against NaN, as it would be with it."""
        if not self.zeroes_nan:
            return result
        # Weights of 0 give 0, or NaN in a column whose values are not all finite.
        source, repeats = unrepeated(self.values)
        sums = b.ReduceSum(b.Mul(source, 0.0), axes=[2], keepdims=1)
        heads = known_shape(self.query)[1]
        if repeats > 1 and isinstance(heads, int):
            sums = b.Gather(sums, np.arange(heads) // repeats, axis=1)
        return b.Where(b.IsNaN(result), sums, result)

    def _has_plain_shapes(self, scores: Value) -> bool:
        operands = self.query, self.keys, self.values
        if any(value.rank != 4 for value in (*operands, scores)):
            return False
        shapes = list(map(known_shape, operands))
        if len({shape[:2] for shape in shapes}) > 1:
            return False
        if not all(isinstance(size, int) for size in (*shapes[0][1::2], shapes[2][3])):
            return False
        if any(0 in shape for shape in shapes):
            return False
        mask = self.mask.shape if self.mask else ()
        return mask is not None and broadcast(known_shape(scores), mask) == scores.shape


def unrepeated(heads: Value) -> tuple[Value, int]:
    """The key or value heads that `heads` repeats in groups, and how many times."""
    reshape = producer(heads, "Reshape")
    expand = reshape and producer(reshape.operands[0], "Expand")
    unsqueeze = expand and producer(expand.operands[0], "Unsqueeze", "Reshape")
    if expand is None or unsqueeze is None:
        return heads, 1
    source, spread = unsqueeze.operands[0], expand.output.shape
    if source.shape is None or len(source.shape) != 4 or spread is None or len(spread) != 5:
        return heads, 1
    (batch, groups, length, width), repeats = source.shape, spread[2]
    steps = unsqueeze.output.shape, spread, heads.shape
    wanted = (
        (batch, groups, 1, length, width),
        (batch, groups, repeats, length, width),
        (batch, groups * repeats, length, width),
    )
    return (source, repeats) if isinstance(repeats, int) and steps == wanted else (heads, 1)


def _before_nan_guard(weights: Value) -> Value | None:
    choice = producer(weights, "Where")
    test = choice and producer(choice.operands[0], "IsNaN")
    if choice is None or test is None or test.output.user_count > 1:
        return None
    _, fill, raw = choice.operands
    is_guard = test.operands[0] is raw and fill.rank == 0 and uniform_value(fill) == 0
    return raw if is_guard and raw.user_count == 2 else None


def _unscaled(value: Value) -> tuple[Value, float]:
    affine = Affine.of(value.producer) if value.user_count == 1 else None
    if affine is None or affine.axis or affine.shifts:
        return value, 1.0
    return affine.source, float(affine.scale.item())


def _product_behind(scores: Value) -> Node | None:
    source = _unscaled(scores)[0]
    return producer(source, "MatMul") if scores.user_count == source.user_count == 1 else None
