"""1-D convolutions as 2-D ones, for which alone onnxruntime has its blocked kernels."""

from __future__ import annotations

from dataclasses import dataclass

from onnxpass import Builder, DType, Node, RulePass, Value, op, ops, rule, variables
from onnxpass.ops import Trait
from onnxpass_passes.common.exactness import rounding_rule
from onnxpass_passes.common.values import axes_of, producer

x, weight = variables("x weight")


@rounding_rule(op.Conv(x, weight, ...), since_opset=11, keeps_zeros=True)
def lift_convolution(b: Builder, root: Node, x: Value, weight: Value) -> Value | None:
    """A 1-D Conv is a 2-D Conv on an image of height 1."""
    kernel = weight.constant
    if kernel is None or len(kernel.shape) != 3 or kernel.dtype is not DType.FLOAT32:
        return None
    listed = ((name, root.get(name)) for name in ("dilations", "kernel_shape", "strides"))
    settings = {name: (1, *sizes) for name, sizes in listed if sizes}
    if pads := root.get("pads"):
        settings["pads"] = 0, pads[0], 0, pads[1]
    lifted = b.like(root, _lifted(b, x), _lifted(b, weight), *root.inputs[2:], **settings)
    return b.Squeeze(lifted.output, axes=[2])


@rule(op(*ops.named(Trait.ELEMENTWISE))(...), since_opset=11)
def keep_lifted(b: Builder, root: Node) -> Value | None:
    """The elementwise ops between lifted Convs work on the image too."""
    if not ops.has(root, Trait.ELEMENTWISE) or root.output.rank != 3:
        return None
    operands = [root.operands[slot] for slot in ops.data_slots(root)]
    if not any(map(_image_of, operands)) or any(value.rank is None for value in operands):
        return None
    inputs = [*(_lifted(b, value) for value in operands), *root.inputs[len(operands) :]]
    return b.Squeeze(b.like(root, *inputs).output, axes=[2])


def _image_of(value: Value) -> Value | None:
    squeeze = producer(value, "Squeeze")
    is_lifted = squeeze and value.rank == 3 and axes_of(squeeze) == (2,)
    return squeeze.operands[0] if squeeze and is_lifted else None


def _lifted(b: Builder, value: Value) -> Value:
    if value.rank in (0, 1):
        return value
    return _image_of(value) or b.Unsqueeze(value, axes=[-2])


@dataclass(frozen=True)
class LiftConvolutions(RulePass):
    """Run 1-D convolutions, and the elementwise ops between them, in 2-D."""

    rules = (lift_convolution, keep_lifted)
