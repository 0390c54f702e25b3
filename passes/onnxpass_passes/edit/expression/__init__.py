"""The expression language: text in Python's syntax that becomes ONNX nodes, and is never run."""

from onnxpass_passes.edit.expression.binding import Expressions
from onnxpass_passes.edit.expression.fragment import Fragment
from onnxpass_passes.edit.expression.syntax import SUBJECT, Expression

__all__ = ["SUBJECT", "Expression", "Expressions", "Fragment"]
