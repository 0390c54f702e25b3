"""Passes that make a model legal for an opset, a schema or a runtime."""

from onnxpass_passes.legalize.casts import InsertCasts
from onnxpass_passes.legalize.ir_version import SetIrVersion
from onnxpass_passes.legalize.opsets.convert import ConvertOpset
from onnxpass_passes.legalize.target import Legalize

__all__ = ["ConvertOpset", "InsertCasts", "Legalize", "SetIrVersion"]
