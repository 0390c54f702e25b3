"""A graph as ONNX text."""

from __future__ import annotations

import onnx

from onnxpass.io.lower import lower
from onnxpass.model import Model


def model_text(model: Model) -> str:
    """The model in ONNX's text syntax, with its large weights left out."""
    return str(onnx.printer.to_text(lower(model).proto))
