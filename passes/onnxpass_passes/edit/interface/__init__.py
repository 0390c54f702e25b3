"""Edits of a model's inputs, outputs, names, header and parameters."""

from onnxpass_passes.edit.interface.derive import DeriveInputs
from onnxpass_passes.edit.interface.header import SetMetadata
from onnxpass_passes.edit.interface.inputs import AddInputs, BindInputs, RemoveInputs
from onnxpass_passes.edit.interface.layout import AddAxis, DropAxis, TransposeIo
from onnxpass_passes.edit.interface.outputs import AddOutputs, PruneOutputs, Reorder
from onnxpass_passes.edit.interface.parameters import ExportWeights, ReplaceWeights, SetAttributes
from onnxpass_passes.edit.interface.rename import Rename
from onnxpass_passes.edit.interface.retype import Retype

__all__ = [
    "AddAxis",
    "AddInputs",
    "AddOutputs",
    "BindInputs",
    "DeriveInputs",
    "DropAxis",
    "ExportWeights",
    "PruneOutputs",
    "RemoveInputs",
    "Rename",
    "Reorder",
    "ReplaceWeights",
    "Retype",
    "SetAttributes",
    "SetMetadata",
    "TransposeIo",
]
