"""Functions that onnxruntime has a kernel for, but does not recognize in every spelling."""

from __future__ import annotations

from dataclasses import dataclass

from onnxpass import Builder, DType, Node, RulePass, Value, constants, op, rule, variables
from onnxpass_passes.common.gelu import TANH_GELU
from onnxpass_passes.common.values import has_shape_of
from onnxpass_passes.speed.contrib import DOMAIN

x, gate = variables("x gate")
(epsilon,) = constants("epsilon")

_root_mean_square = op.Sqrt(op.ReduceMean(x**2, ...) + epsilon).bind("divisor")


@rule(TANH_GELU)
def fuse_fast_gelu(b: Builder, x: Value) -> Value | None:
    """The approximation of Gelu by Tanh is the runtime's FastGelu."""
    return b.FastGelu(x, domain=DOMAIN) if x.dtype is DType.FLOAT32 else None


@rule(x * op.Reciprocal(_root_mean_square))
def divide_by_root_mean_square(
    b: Builder, x: Value, divisor: Value, epsilon: Value
) -> Value | None:
    """The runtime fuses an RMS normalization that divides, and not one that multiplies."""
    array = epsilon.array
    return b.Div(x, divisor) if array is not None and (array >= 1e-30).all() else None


@rule(
    x
    + x
    * gate.where(lambda value: value.producer and value.producer.is_op("Sigmoid", "HardSigmoid"))
)
def factor_out_gated_residual(b: Builder, root: Node, x: Value, gate: Value) -> Value | None:
    """`x + x * gate` is `x * (1 + gate)`, which is less work where the gate is the smaller."""
    return None if has_shape_of(gate, root.output) else b.Mul(x, b.Add(gate, 1))


@dataclass(frozen=True)
class FuseRuntimeIdioms(RulePass):
    """Spell Gelu, RMS normalization and gated residuals as onnxruntime runs them fastest."""

    rules = (fuse_fast_gelu, divide_by_root_mean_square, factor_out_gated_residual)
