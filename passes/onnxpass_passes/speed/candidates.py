"""What tuning tries, in order."""

from onnxpass import Pass, Repeat
from onnxpass_passes.cleanup import InlineFunctions, Simplify
from onnxpass_passes.fuse import Fuse
from onnxpass_passes.speed import transformer

DEFAULTS: tuple[Pass, ...] = (InlineFunctions(), Simplify(), Repeat((Fuse(), Simplify())))
"""These stay unless they slow the model down."""

CANDIDATES: tuple[Pass, ...] = (*transformer.CANDIDATES,)
"""These stay only if they win."""
