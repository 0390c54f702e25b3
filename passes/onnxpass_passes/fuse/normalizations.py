"""LayerNormalization and RMSNormalization, as exporters spell them out."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxpass import Builder, DType, Node, Pattern, Value, constants, op, variables
from onnxpass_passes.common.exactness import rounding_rule
from onnxpass_passes.common.regrouping import scalar
from onnxpass_passes.common.values import axes_of, axis_of

x, gain, bias = variables("x gain bias")
(epsilon,) = constants("epsilon")


def _mean(operand: Pattern, name: str) -> Pattern:
    return op.ReduceMean(operand, ..., keepdims=1).named(name)


def _square(operand: Pattern) -> Pattern:
    return operand**2 | op.Mul(operand, operand)


def _inverse_root(variance: Pattern) -> Pattern:
    root = op.Sqrt(variance + epsilon)
    return op.Reciprocal(root) | 1 / root | (variance + epsilon) ** -0.5


def _normalized(centred: Pattern, variance: Pattern) -> Pattern:
    inverse = _inverse_root(variance)
    # With a gain between the two factors, no node holds the normalized value alone.
    return centred / op.Sqrt(variance + epsilon) | centred * inverse | centred * (inverse * gain)


_centre = _mean(x, "first")
_centred = x - _centre
_by_moments = _mean(_square(x), "second") - _square(_centre)
_variance = _mean(_square(_centred), "second") | op.Max(0, _by_moments) | _by_moments
_factor = (_inverse_root(_variance) * gain).bind("factor")

LAYER_NORM = _normalized(_centred, _variance) | x * _factor + (bias - _centre * _factor)
RMS_NORM = _normalized(x, _mean(_square(x), "second"))


@dataclass(frozen=True)
class Normalization:
    """The operands and settings of a normalization over the last axes."""

    gain: Value | np.ndarray[tuple[int, ...], np.dtype[np.float32]]
    axis: int
    epsilon: float

    @staticmethod
    def of(x: Value, means: list[Node], epsilon: Value, gain: Value | None) -> Normalization | None:
        """What a match comes to, if one op can compute it."""
        number, shape = scalar(epsilon, x), x.shape
        # These ops compute in float32: a narrower type would lose overflows, a wider one digits.
        if number is None or x.dtype is not DType.FLOAT32 or shape is None:
            return None
        reduced = [sorted(axes) for node in means if (axes := axes_of(node))]
        if len(reduced) != len(means):
            return None
        count = len(reduced[0])
        last_axes = list(range(len(shape) - count, len(shape)))
        sizes = [size for size in shape[-count:] if isinstance(size, int) and size]
        if any(axes != last_axes for axes in reduced) or len(sizes) != count:
            return None
        if gain is not None and not _spans(gain, x, count):
            return None
        return Normalization(gain or np.ones(sizes, np.float32), -count, number)


def _spans(parameter: Value, x: Value, count: int) -> bool:
    """Whether `parameter` has one number for each place in the last `count` axes of `x`."""
    shape, whole = parameter.shape, x.shape
    if shape is None or whole is None:
        return False
    fits = len(shape) <= len(whole) and shape[-count:] == whole[-count:]
    return fits and set(shape[:-count]) <= {1}


def _without_leading_axes(b: Builder, parameter: Value, count: int) -> Value:
    rank = parameter.rank
    if rank is None or rank == count:
        return parameter
    return b.Squeeze(parameter, axes=list(range(rank - count)))


@rounding_rule(LAYER_NORM, since_opset=17, keeps_zeros=True)
def fuse_layer_normalization(
    b: Builder,
    x: Value,
    first: Node,
    second: Node,
    epsilon: Value,
    gain: Value | None,
    bias: Value | None,
) -> Value | None:
    """`(x - mean) / Sqrt(variance + epsilon)` over the last axes is a LayerNormalization."""
    found = Normalization.of(x, [first, second], epsilon, gain)
    if found is None or (bias and not _spans(bias, x, -found.axis)):
        return None
    scale, shift = (v and _without_leading_axes(b, v, -found.axis) for v in (gain, bias))
    scale = scale or b.constant(found.gain)
    return b.LayerNormalization(x, scale, shift, axis=found.axis, epsilon=found.epsilon)


@rounding_rule(RMS_NORM, since_opset=23, keeps_zeros=True)
def fuse_rms_normalization(
    b: Builder, x: Value, second: Node, epsilon: Value, gain: Value | None
) -> Value | None:
    """`x / Sqrt(mean(x * x) + epsilon)` over the last axes is an RMSNormalization."""
    found = Normalization.of(x, [second], epsilon, gain)
    if found is None:
        return None
    scale = _without_leading_axes(b, gain, -found.axis) if gain else found.gain
    return b.RMSNormalization(x, scale, axis=found.axis, epsilon=found.epsilon)


_norm = op("LayerNormalization", "RMSNormalization")(x, ...).named("norm")


@rounding_rule(_norm * gain | _norm + bias, keeps_zeros=True)
def fuse_into_normalization(
    b: Builder, norm: Node, x: Value, gain: Value | None, bias: Value | None
) -> Value | None:
    """A normalization without a gain or a bias takes in the one that follows it."""
    given, own = gain or bias, norm.operands[1]
    if given is None or given is norm.output or norm.input(2) or norm.output_count > 1:
        return None
    axis, rank = axis_of(norm), x.rank
    if axis is None or rank is None:
        return None
    count = rank - axis
    if given.dtype is not own.dtype or not _spans(given, x, count):
        return None
    given = _without_leading_axes(b, given, count)
    if bias:
        return b.like(norm, x, own, given).output if norm.is_op("LayerNormalization") else None
    return b.like(norm, x, given).output if own.constant and np.all(own.array == 1) else None


RULES = (fuse_layer_normalization, fuse_rms_normalization, fuse_into_normalization)
