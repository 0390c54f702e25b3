"""The fusion passes: one for each family of rules, and one for all."""

from __future__ import annotations

from dataclasses import dataclass

from onnxpass import Context, Model, Pass, RulePass
from onnxpass_passes.fuse import (
    activations,
    attention,
    gemm,
    normalizations,
    padding,
    reductions,
    rotary,
    scalings,
    tables,
)


@dataclass(frozen=True)
class FuseAffine(RulePass):
    """Fold BatchNormalization and constant Mul, Div, Add and Sub into the weights beside them."""

    rules = scalings.RULES


@dataclass(frozen=True)
class FuseGemm(RulePass):
    """Turn a product of matrices, with its bias and transposes, into one Gemm."""

    rules = gemm.RULES


@dataclass(frozen=True)
class FusePadding(RulePass):
    """Fold a Pad of zeros into the Conv or AveragePool after it."""

    rules = padding.RULES


@dataclass(frozen=True)
class FuseTables(RulePass):
    """Turn one-hot products into lookups, and fold the work after a lookup into its table."""

    rules = tables.RULES


@dataclass(frozen=True)
class FuseActivations(RulePass):
    """Replace spelled-out activation functions by their ops."""

    rules = activations.RULES


@dataclass(frozen=True)
class FuseNormalizations(RulePass):
    """Replace spelled-out means, Softmax, LayerNormalization and RMSNormalization by their ops."""

    rules = (*reductions.RULES, *normalizations.RULES)


@dataclass(frozen=True)
class FuseAttention(RulePass):
    """Replace spelled-out Attention and RotaryEmbedding by their ops, from opset 23 on.

    onnxruntime's Attention refuses an empty batch or sequence, which ONNX allows.
    """

    rules = (*rotary.RULES, *attention.RULES)

    def run(self, model: Model, context: Context) -> None:
        before = model.op_counts()["Attention"]
        if context.apply(self.rules) and model.op_counts()["Attention"] > before:
            context.warn("attention was fused, and onnxruntime refuses an empty input to that op")


@dataclass(frozen=True)
class Fuse(Pass):
    """Apply every fusion into standard ops that the model's opset allows."""

    attention: bool = True
    """Whether to include fuse_attention."""

    def run(self, model: Model, context: Context) -> None:
        # Whole idioms come first, because folding their constants away would hide them.
        context.apply([*FuseActivations.rules, *FuseNormalizations.rules, *FuseTables.rules])
        context.apply([*FusePadding.rules, *FuseAffine.rules, *FuseGemm.rules])
        if self.attention and model.opset >= 23:
            context.run(FuseAttention())
