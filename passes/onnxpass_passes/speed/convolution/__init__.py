"""Rewrites that remove work from convolutional networks."""

from onnxpass_passes.speed.convolution.blocked import KeepBlockedLayout
from onnxpass_passes.speed.convolution.lifting import LiftConvolutions
from onnxpass_passes.speed.convolution.upsampling import UpsampleLast
from onnxpass_passes.speed.convolution.winograd import UseWinograd

__all__ = ["KeepBlockedLayout", "LiftConvolutions", "UpsampleLast", "UseWinograd"]
