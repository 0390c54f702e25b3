"""Scaled dot-product attention, however an exporter spells it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnxpass import Builder, Node, Value, op
from onnxpass_passes.common.attention import Attention, unrepeated
from onnxpass_passes.common.exactness import rounding_rule
from onnxpass_passes.common.values import producer


@rounding_rule(op.MatMul(...), since_opset=23, keeps_zeros=True)
def fuse_attention(b: Builder, root: Node) -> Value | None:
    """Two products around a Softmax, with a scale, mask and repeated heads, are an Attention."""
    found = Attention.ending_at(root)
    if found is None:
        return None
    keys, values = found.with_untransposed_keys(b), found.values
    (few_keys, repeats), (few_values, value_repeats) = unrepeated(keys), unrepeated(values)
    if repeats == value_repeats:
        keys, values = few_keys, few_values
    if found.mask is not None:
        found = replace(found, mask=_without_special_rows(b, found.mask))
    result = b.Attention(found.query, keys, values, found.full_mask(b), scale=found.scale)
    return found.guarded(b, result)


def _without_special_rows(b: Builder, mask: Value) -> Value:
    """A mask on which Attention does what Softmax does.

    Attention gives zeros for a row that is all minus infinity, and in onnxruntime for one that is
    all the lowest number. Softmax gives NaN for the first, and equal weights for the second.
    """
    above_lowest = b.Mul(mask, 1 - 2.0**-23)
    choice = producer(mask, "Where")
    arrays = [value.array for value in (choice.operands[1:] if choice else [mask])]
    if all(array is not None and np.isfinite(array).all() for array in arrays):
        return above_lowest
    peak = b.ReduceMax(mask, axes=[-1], keepdims=1) if mask.rank else mask
    return b.Add(above_lowest, b.Sub(peak, peak))


RULES = (fuse_attention,)
