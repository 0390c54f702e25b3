"""Edits of the sizes that a model takes."""

from onnxpass_passes.edit.dynamic.pad import PadDynamic
from onnxpass_passes.edit.dynamic.set_shape import SetDims, SetShape
from onnxpass_passes.edit.dynamic.unfreeze import Unfreeze

__all__ = ["PadDynamic", "SetDims", "SetShape", "Unfreeze"]
