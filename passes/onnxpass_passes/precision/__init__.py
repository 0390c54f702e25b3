"""Passes that trade precision for speed or size, within an error budget."""

from onnxpass_passes.precision.floats import ConvertFloats
from onnxpass_passes.precision.quantize import Quantize

__all__ = ["ConvertFloats", "Quantize"]
