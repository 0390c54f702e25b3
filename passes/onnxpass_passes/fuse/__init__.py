"""Fusions into standard ops."""

from onnxpass_passes.fuse.passes import (
    Fuse,
    FuseActivations,
    FuseAffine,
    FuseAttention,
    FuseGemm,
    FuseNormalizations,
    FusePadding,
    FuseTables,
)

__all__ = [
    "Fuse",
    "FuseActivations",
    "FuseAffine",
    "FuseAttention",
    "FuseGemm",
    "FuseNormalizations",
    "FusePadding",
    "FuseTables",
]
