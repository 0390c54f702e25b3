"""The fusion passes: one for each family of rules, and one for all."""

from __future__ import annotations

from dataclasses import dataclass

from onnxpass import RulePass
from onnxpass_passes.fuse import activations, gemm, scalings


@dataclass(frozen=True)
class FuseAffine(RulePass):
    """Fold BatchNormalization and constant Mul, Div, Add and Sub into the weights beside them."""

    rules = scalings.RULES


@dataclass(frozen=True)
class FuseGemm(RulePass):
    """Turn a product of matrices, with its bias and transposes, into one Gemm."""

    rules = gemm.RULES


@dataclass(frozen=True)
class FuseActivations(RulePass):
    """Replace spelled-out activation functions by their ops."""

    rules = activations.RULES


@dataclass(frozen=True)
class Fuse(RulePass):
    """Apply every fusion into standard ops that the model's opset allows."""

    rules = (*FuseActivations.rules, *FuseAffine.rules, *FuseGemm.rules)
