"""Making a model run, and run right, in another runtime than onnxruntime."""

from onnxpass_passes.targets.adaptation import Adaptation, fix_shapes

__all__ = ["Adaptation", "fix_shapes"]
