"""What tuning tries, in order."""

from onnxpass import Pass, Repeat
from onnxpass_passes.cleanup import InlineFunctions, Simplify
from onnxpass_passes.fuse import Fuse
from onnxpass_passes.speed import convolution, transformer
from onnxpass_passes.speed.idioms import FuseRuntimeIdioms

DEFAULTS: tuple[tuple[Pass, ...], ...] = (
    (InlineFunctions(), Simplify()),
    (Repeat((Fuse(attention=False), Simplify())),),
)
"""These stay unless they slow the model down."""

CANDIDATES: tuple[Pass, ...] = (
    FuseRuntimeIdioms(),
    convolution.LiftConvolutions(),
    convolution.UseWinograd(),
    convolution.UpsampleLast(),
    convolution.KeepBlockedLayout(),
    # These two read attention as it is spelled out, so they come before it is fused.
    transformer.PushDownSlices(),
    transformer.SkipPadding(),
    transformer.FuseRotaryEmbedding(),
    transformer.ShareKeyValueHeads(),
    transformer.FuseMultiHeadAttention(),
    transformer.FlattenTokens(),
    transformer.MergeProjections(),
    transformer.DenseAsConvolution(),
)
"""These stay only if they win."""
