"""Edits of a model's inputs, outputs, names and header."""

from onnxpass_passes.edit.interface.outputs import PruneOutputs

__all__ = ["PruneOutputs"]
