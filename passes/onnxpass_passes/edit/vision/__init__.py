"""What comes before and after a vision model: preparing images, and choosing detections."""

from onnxpass_passes.edit.vision.image_input import ImageInput
from onnxpass_passes.edit.vision.nms import AddNms

__all__ = ["AddNms", "ImageInput"]
