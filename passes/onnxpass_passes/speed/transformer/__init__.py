"""Rewrites that remove work from transformers."""

from onnxpass_passes.speed.transformer.attention import (
    FuseMultiHeadAttention,
    FuseRotaryEmbedding,
    ShareKeyValueHeads,
)
from onnxpass_passes.speed.transformer.contracts import LastTokenOnly, ZeroPaddedOutputs
from onnxpass_passes.speed.transformer.dense import DenseAsConvolution
from onnxpass_passes.speed.transformer.padding import SkipPadding
from onnxpass_passes.speed.transformer.projections import MergeProjections
from onnxpass_passes.speed.transformer.push_down import PushDownSlices
from onnxpass_passes.speed.transformer.tokens import FlattenTokens

__all__ = [
    "DenseAsConvolution",
    "FlattenTokens",
    "FuseMultiHeadAttention",
    "FuseRotaryEmbedding",
    "LastTokenOnly",
    "MergeProjections",
    "PushDownSlices",
    "ShareKeyValueHeads",
    "SkipPadding",
    "ZeroPaddedOutputs",
]
