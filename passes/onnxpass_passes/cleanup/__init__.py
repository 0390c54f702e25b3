"""Passes that remove or simplify nodes."""

from onnxpass_passes.cleanup.dead_nodes import EliminateDeadNodes

__all__ = ["EliminateDeadNodes"]
