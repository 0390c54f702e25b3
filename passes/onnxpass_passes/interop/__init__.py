"""Passes that convert between opsets and types, or hand the model to another library."""

from onnxpass_passes.interop.casts import InsertCasts
from onnxpass_passes.interop.foreign import Onnxoptimizer
from onnxpass_passes.interop.opset import ConvertOpset

__all__ = ["ConvertOpset", "InsertCasts", "Onnxoptimizer"]
