"""Rewrites that remove work for onnxruntime."""

from onnxpass_passes.speed.idioms import FuseRuntimeIdioms
from onnxpass_passes.speed.tune import Tune

__all__ = ["FuseRuntimeIdioms", "Tune"]
