"""Edits that cut, extend and join graphs."""

from onnxpass_passes.edit.structure.cut import Cut, DropLast, RemoveNodes
from onnxpass_passes.edit.structure.extend import Append, Insert, Replace
from onnxpass_passes.edit.structure.halves import KeepHalf
from onnxpass_passes.edit.structure.merge import Merge

__all__ = ["Append", "Cut", "DropLast", "Insert", "KeepHalf", "Merge", "RemoveNodes", "Replace"]
