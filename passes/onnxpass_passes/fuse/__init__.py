"""Fusions into standard ops."""

from onnxpass_passes.fuse.passes import Fuse, FuseActivations, FuseAffine, FuseGemm

__all__ = ["Fuse", "FuseActivations", "FuseAffine", "FuseGemm"]
