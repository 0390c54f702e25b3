"""Passes that remove or simplify nodes."""

from onnxpass_passes.cleanup.annotations import InferShapes
from onnxpass_passes.cleanup.dead_nodes import EliminateDeadNodes
from onnxpass_passes.cleanup.duplicates import (
    EliminateCommonSubexpressions,
    MergeEqualInitializers,
)
from onnxpass_passes.cleanup.folding import FoldConstants
from onnxpass_passes.cleanup.functions import InlineFunctions
from onnxpass_passes.cleanup.onnxoptimizer import Onnxoptimizer
from onnxpass_passes.cleanup.simplify import EliminateNoOps, Simplify

__all__ = [
    "EliminateCommonSubexpressions",
    "EliminateDeadNodes",
    "EliminateNoOps",
    "FoldConstants",
    "InferShapes",
    "InlineFunctions",
    "MergeEqualInitializers",
    "Onnxoptimizer",
    "Simplify",
]
