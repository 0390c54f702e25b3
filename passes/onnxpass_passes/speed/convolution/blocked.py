"""Keeping a chain of convolutions in onnxruntime's blocked layout."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxpass import Array, Builder, DType, Node, RulePass, Value, op, ops, rule, variables
from onnxpass.ops import Trait
from onnxpass_passes.common.affine import Affine, affine_op
from onnxpass_passes.common.exactness import rounding_rule
from onnxpass_passes.common.shapes import known_shape
from onnxpass_passes.common.values import producer

(x,) = variables("x")

_BLOCK = 8
_MAX_SEARCH = 8
_KEEP_BLOCKS = ("AveragePool", "Concat", "GlobalAveragePool", "MaxPool", "Resize")


@rounding_rule(affine_op, since_opset=8)
def scaling_as_convolution(b: Builder, root: Node) -> Value | None:
    """A constant scaling or shift between Convs is a depthwise Conv of one pixel."""
    affine = Affine.of(root)
    if affine is None or affine.axis not in (None, -3) or not _interrupts(root, affine.source):
        return None
    return _depthwise(b, affine.source, affine.scale, affine.shift)


@rule(op.LeakyRelu(x, ...), since_opset=8)
def activation_after_convolution(b: Builder, root: Node, x: Value) -> Value | None:
    """A LeakyRelu between Convs gets a Conv that does nothing, with which the runtime fuses it."""
    if (producer(x, "Conv") and x.user_count == 1) or not _interrupts(root, x):
        return None
    return b.like(root, _depthwise(b, x, np.ones(1), np.zeros(1))).output


def _interrupts(node: Node, source: Value) -> bool:
    """Whether `node` would cost the runtime a reordering before it and one after it."""
    shape = source.shape
    if shape is None or len(shape) != 4 or source.dtype is not DType.FLOAT32:
        return False
    is_blockable = isinstance(shape[1], int) and shape[1] > 0 and shape[1] % _BLOCK == 0
    is_read = any(user.is_op("Conv", "Mul", *_KEEP_BLOCKS) for user in node.output.users)
    return is_blockable and is_read and _follows_convolution(source)


def _follows_convolution(value: Value) -> bool:
    """Then the image is not empty either, which a Conv would refuse."""
    for _ in range(_MAX_SEARCH):
        node = value.producer
        if node is None or node.is_op("Conv"):
            return node is not None
        alike = (v for v in node.operands if v.shape == value.shape)
        if not ops.has(node, Trait.ELEMENTWISE) or (source := next(alike, None)) is None:
            return False
        value = source
    return False


def _depthwise(b: Builder, x: Value, scale: Array, shift: Array) -> Value:
    channels = known_shape(x)[1]
    assert isinstance(channels, int)
    weight, bias = (np.resize(vector, channels).astype(np.float32) for vector in (scale, shift))
    return b.Conv(x, weight.reshape(-1, 1, 1, 1), bias, group=channels)


@dataclass(frozen=True)
class KeepBlockedLayout(RulePass):
    """Turn the ops that would interrupt onnxruntime's blocked Conv layout into depthwise Convs."""

    rules = (scaling_as_convolution, activation_after_convolution)
