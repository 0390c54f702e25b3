"""Functions that onnxruntime has a kernel for, but does not recognize in every form."""

from __future__ import annotations

from dataclasses import dataclass

from onnxpass import Builder, DType, Node, RulePass, Value, constants, op, variables
from onnxpass_passes.common.exactness import rounding_rule
from onnxpass_passes.common.gelu import TANH_GELU
from onnxpass_passes.common.values import has_shape_of, producer

x, gate = variables("x gate")
(epsilon,) = constants("epsilon")

_root_mean_square = op.Sqrt(op.ReduceMean(x**2, ...) + epsilon).bind("divisor")
_gate = gate.where(lambda value: producer(value, "Sigmoid", "HardSigmoid"))


@rounding_rule(TANH_GELU, keeps_zeros=True)
def fuse_fast_gelu(b: Builder, x: Value) -> Value | None:
    """The approximation of Gelu by Tanh is the runtime's FastGelu."""
    return b.FastGelu(x, domain="com.microsoft") if x.dtype is DType.FLOAT32 else None


@rounding_rule(x * op.Reciprocal(_root_mean_square), keeps_zeros=True)
def divide_by_root_mean_square(
    b: Builder, x: Value, divisor: Value, epsilon: Value
) -> Value | None:
    """The runtime fuses an RMS normalization that divides, and not one that multiplies."""
    array = epsilon.array
    return b.Div(x, divisor) if array is not None and (array >= 1e-30).all() else None


@rounding_rule(x + x * _gate, keeps_zeros=True)
def factor_out_gated_residual(b: Builder, root: Node, x: Value, gate: Value) -> Value | None:
    """`x + x * gate` is `x * (1 + gate)`, which is less work where the gate is the smaller."""
    return None if has_shape_of(gate, root.output) else b.Mul(x, b.Add(gate, 1))


@dataclass(frozen=True)
class FuseRuntimeIdioms(RulePass):
    """Write Gelu, RMS normalization and gated residuals as onnxruntime runs them fastest."""

    rules = (fuse_fast_gelu, divide_by_root_mean_square, factor_out_gated_residual)
