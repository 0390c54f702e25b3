"""Decompositions of normalizations, and of other ops that onnx defines in an unstable way."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxpass import Builder, DType, Node, Value, ops
from onnxpass.ops import Trait
from onnxpass_passes.common.ranges import limits
from onnxpass_passes.common.values import axis_of
from onnxpass_passes.legalize import building
from onnxpass_passes.legalize.building import along, cast
from onnxpass_passes.legalize.decompositions.declaring import decomposition


def widened(b: Builder, x: Value) -> Value:
    """`x` in at least float32, in which statistics are taken."""
    return cast(b, x, DType.FLOAT32) if x.dtype.bits < 32 else x


def _moments(b: Builder, x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, `x` less the mean, and the variance."""
    mean = b.ReduceMean(x, axes=list(axes))
    centred = b.Sub(x, mean)
    return mean, centred, b.ReduceMean(b.Mul(centred, centred), axes=list(axes))


def _standardized(b: Builder, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    _, centred, variance = _moments(b, widened(b, x), axes)
    return cast(b, b.Div(centred, b.Sqrt(b.Add(variance, epsilon))), x.dtype)


def trailing_axes(node: Node) -> range | None:
    """The axes from a node's `axis` on, which is the last by default."""
    axis, rank = node.get("axis", -1), node.operands[0].rank
    if rank is None:
        return range(axis, 0) if axis < 0 else None
    return range(axis % rank, rank)


@decomposition("LayerNormalization", since_opset=7)
def expand_layer_normalization(b: Builder, root: Node) -> list[Value] | None:
    """LayerNormalization -> the mean, and the variance of what is left."""
    x, scale, *bias = root.operands
    if (axes := trailing_axes(root)) is None:
        return None
    mean, centred, variance = _moments(b, widened(b, x), axes)
    deviation = b.Sqrt(b.Add(variance, root.get("epsilon", 1e-5)))
    y = b.Mul(cast(b, b.Div(centred, deviation), scale.dtype), scale)
    stash = DType(root.get("stash_type") or DType.FLOAT32)
    statistics = cast(b, mean, stash), cast(b, b.Reciprocal(deviation), stash)
    return [b.Add(y, *bias) if bias else y, *statistics]


@decomposition("InstanceNormalization")
def expand_instance_normalization(b: Builder, root: Node) -> Value | None:
    """InstanceNormalization -> the mean and variance over the spatial axes."""
    x, scale, bias = root.operands
    if x.rank is None or x.rank < 3:
        return None
    normal = _standardized(b, x, range(2, x.rank), root.get("epsilon"))
    return b.Add(b.Mul(normal, along(b, scale, 1, x.rank)), along(b, bias, 1, x.rank))


@decomposition("GroupNormalization")
def expand_group_normalization(b: Builder, root: Node) -> Value | None:
    """GroupNormalization -> the mean and variance of [batch, group, the rest]."""
    x, scale, bias = root.operands
    if x.rank is None:
        return None
    groups = root.get("num_groups")
    batch, channels, *spatial = building.sizes_of(b, x)
    each = channels // groups if isinstance(channels, int) else b.Div(channels, groups)
    target = building.vector(b, [batch, groups, building.product(b, [each, *spatial])])
    y = _standardized(b, building.reshape(b, x, target), [2], root.get("epsilon"))
    # Until opset 21 there is a scale and a bias for each group, and then for each channel.
    if b.opset < 21:
        y = b.Add(b.Mul(y, along(b, scale, 1, 3)), along(b, bias, 1, 3))
        return building.reshape(b, y, b.Shape(x))
    y = building.reshape(b, y, b.Shape(x))
    return b.Add(b.Mul(y, along(b, scale, 1, x.rank)), along(b, bias, 1, x.rank))


@decomposition("MeanVarianceNormalization", since_opset=7)
def expand_mean_variance_normalization(b: Builder, root: Node) -> Value | None:
    """MeanVarianceNormalization -> the mean, and the variance of what is left."""
    [x] = root.operands
    if x.rank is None or root.signature is None:
        return None
    _, centred, variance = _moments(b, widened(b, x), root.get("axes") or range(x.rank))
    return cast(b, b.Div(centred, b.Add(b.Sqrt(variance), root.get("epsilon", 1e-9))), x.dtype)


@decomposition("BatchNormalization", since_opset=7)
def expand_batch_normalization(b: Builder, root: Node) -> list[Value] | None:
    """BatchNormalization -> a difference, a product and a sum. In training, the statistics too."""
    x, *parameters = root.operands
    rank, is_training = x.rank, root.get("training_mode", 0)
    if rank is None or rank < 2 or (len(root.results) > 1 and not is_training):
        return None
    wide = widened(b, x)
    scale, bias, mean, variance = (cast(b, value, wide.dtype) for value in parameters)

    def aligned(value: Value) -> Value:
        # With spatial=0 a parameter has the shape of one row already.
        return along(b, value, 1, rank) if root.get("spatial", 1) else value

    running = []
    if is_training:
        axes, momentum = [0, *range(2, rank)], root.get("momentum")
        new_mean, _, new_variance = _moments(b, wide, axes)
        olds, news = (mean, variance), [b.Squeeze(v, axes=axes) for v in (new_mean, new_variance)]
        running = [
            cast(b, b.Add(b.Mul(old, momentum), b.Mul(new, 1 - momentum)), parameters[2].dtype)
            for old, new in zip(olds, news, strict=True)
        ]
        mean, variance = news
    factor = b.Div(scale, b.Sqrt(b.Add(variance, root.get("epsilon"))))
    y = b.Add(b.Mul(b.Sub(wide, aligned(mean)), aligned(factor)), aligned(bias))
    return [cast(b, y, x.dtype), *running]


@decomposition("LpNormalization")
def expand_lp_normalization(b: Builder, root: Node) -> Value:
    """LpNormalization -> a division by the norm, or zeros where that is zero."""
    [x] = root.operands
    norm = b.op("ReduceL1" if root.get("p") == 1 else "ReduceL2", x, axes=[root.get("axis")])
    # A norm of 0 becomes 1, and one that is NaN stays so.
    return b.Div(x, b.Where(b.Greater(norm, 0), norm, b.Add(norm, 1)))


@decomposition(*ops.named(Trait.SOFTMAX), since_opset=13)
def move_softmax_axis_last(b: Builder, root: Node) -> Value | None:
    """A Softmax over an inner axis -> one over the last, between Transposes."""
    [x], axis = root.operands, axis_of(root)
    if axis is None or x.rank is None or axis == x.rank - 1:
        return None
    swap = list(range(x.rank))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    return b.Transpose(b.like(root, b.Transpose(x, perm=swap), axis=-1).output, perm=swap)


@decomposition("LogSoftmax", "Softmax")
def expand_old_softmax(b: Builder, root: Node) -> Value | None:
    """A Softmax from before opset 13, which has no body -> Exp and sums over its axes."""
    [x] = root.operands
    if b.opset >= 13 or (axes := trailing_axes(root)) is None:
        return None
    shifted = b.Sub(x, b.ReduceMax(x, axes=list(axes)))
    powers = b.Exp(shifted)
    total = b.ReduceSum(powers, axes=list(axes))
    return b.Div(powers, total) if root.is_op("Softmax") else b.Sub(shifted, b.Log(total))


@decomposition("ReduceLogSumExp")
def expand_log_sum_exp(b: Builder, root: Node) -> Value | None:
    """ReduceLogSumExp -> the same less the greatest element, so that Exp cannot overflow."""
    x, axes = root.operands[0], root.get("axes")
    if not x.dtype.is_float or root.get("noop_with_empty_axes"):
        return None
    # An infinite shift would give NaN.
    finite = np.array(limits(x.dtype), x.dtype.numpy)
    shift = b.Min(b.Max(b.ReduceMax(x, axes=axes), finite[0]), finite[1])
    kept = b.Add(b.Log(b.ReduceSum(b.Exp(b.Sub(x, shift)), axes=axes)), shift)
    return kept if root.get("keepdims") else b.ReduceSum(kept, axes=axes, keepdims=0)


@decomposition("Softplus", since_opset=7)
def expand_softplus(b: Builder, root: Node) -> Value:
    """Softplus -> Relu(x) + Log(1 + Exp(-|x|)), which cannot overflow."""
    [x] = root.operands
    return b.Add(b.Relu(x), b.Log(b.Add(b.Exp(b.Neg(b.Abs(x))), 1)))


RULES = (
    expand_layer_normalization,
    expand_instance_normalization,
    expand_group_normalization,
    expand_mean_variance_normalization,
    expand_batch_normalization,
    expand_lp_normalization,
    move_softmax_axis_last,
    expand_old_softmax,
    expand_log_sum_exp,
    expand_softplus,
)
