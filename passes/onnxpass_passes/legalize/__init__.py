"""Passes that make a model legal for an opset, a schema or a runtime."""

from onnxpass_passes.legalize.casts import InsertCasts
from onnxpass_passes.legalize.opset import ConvertOpset

__all__ = ["ConvertOpset", "InsertCasts"]
