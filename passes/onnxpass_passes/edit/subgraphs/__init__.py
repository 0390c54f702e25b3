"""Finding subgraphs by a pattern in text, to rewrite them or to make one op of them."""

from onnxpass_passes.edit.subgraphs.outline import Outline
from onnxpass_passes.edit.subgraphs.rewrite import Rewrite

__all__ = ["Outline", "Rewrite"]
