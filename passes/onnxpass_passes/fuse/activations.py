"""Activation functions that exporters spell out."""

from __future__ import annotations

from math import isclose, sqrt

from onnxpass import Builder, DType, Node, Pattern, Value, op, variables
from onnxpass_passes.common.affine import Affine
from onnxpass_passes.common.exactness import rounding_rule
from onnxpass_passes.common.gelu import TANH_GELU
from onnxpass_passes.common.regrouping import is_mild_scale, is_mild_shift

x, y, alpha, beta = variables("x y alpha beta")


def _has_kernel(value: Value) -> bool:
    """onnxruntime has most activations for float32 only, which it also uses for float16."""
    return value.dtype in (DType.FLOAT32, DType.FLOAT16)


def _clipped(high: float) -> Pattern:
    return op.Clip(x, min=0.0, max=high).where(_has_kernel)


@rounding_rule(_clipped(6.0) / 6 | y * _clipped(6.0) / 6, since_opset=6, keeps_zeros=True)
def fuse_hard_sigmoid(b: Builder, x: Value, y: Value | None) -> Value | None:
    """`Clip(x, 0, 6) / 6` is a HardSigmoid, which onnxruntime can fuse into a Conv."""
    gate = b.HardSigmoid(x, alpha=1 / 6, beta=0.0)
    return gate if y is None else b.Mul(y, gate)


@rounding_rule(op.HardSigmoid(x, alpha=alpha, beta=beta) | _clipped(1.0))
def fold_into_hard_sigmoid(
    b: Builder, root: Node, x: Value, alpha: float | None, beta: float | None
) -> Value | None:
    """A HardSigmoid scales and shifts its input by itself. `Clip(x, 0, 1)` is one, too."""
    affine = Affine.of(x.producer) if x.user_count == 1 and x.graph is root.graph else None
    if affine is None or affine.axis or not _has_kernel(x):
        return None
    if not (is_mild_scale(affine.scale, x.dtype) and is_mild_shift(affine.shift, x.dtype)):
        return None
    slope, offset = 1.0 if alpha is None else alpha, beta or 0.0
    return b.HardSigmoid(
        affine.source, alpha=slope * affine.scale.item(), beta=slope * affine.shift.item() + offset
    )


@rounding_rule(0.5 * x * (1 + op.Erf(x / sqrt(2))), since_opset=20, keeps_zeros=True)
def fuse_gelu(b: Builder, x: Value) -> Value | None:
    """`x * (1 + Erf(x / sqrt(2))) / 2` is Gelu."""
    return b.Gelu(x) if _has_kernel(x) else None


@rounding_rule(TANH_GELU, since_opset=20, keeps_zeros=True)
def fuse_tanh_gelu(b: Builder, x: Value) -> Value | None:
    """The usual approximation of Gelu by Tanh is Gelu with `approximate`."""
    return b.Gelu(x, approximate="tanh") if _has_kernel(x) else None


@rounding_rule(x * op.HardSigmoid(x, alpha=alpha, beta=0.5), since_opset=14, keeps_zeros=True)
def fuse_hard_swish(b: Builder, x: Value, alpha: float) -> Value | None:
    """`x * HardSigmoid(x)`, with a slope of 1/6, is HardSwish."""
    return b.HardSwish(x) if isclose(alpha, 1 / 6, rel_tol=3e-7) and _has_kernel(x) else None


RULES = (fuse_hard_sigmoid, fold_into_hard_sigmoid, fuse_hard_swish, fuse_gelu, fuse_tanh_gelu)
