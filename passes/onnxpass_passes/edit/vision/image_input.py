"""Resizing and normalizing images inside the model."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from onnxpass import (
    Array,
    Builder,
    Context,
    Contract,
    DType,
    Edit,
    Model,
    Output,
    PassError,
    Runner,
    Shape,
    TensorType,
    UsageError,
    Value,
    dims,
    excerpt,
    ops,
)
from onnxpass.ops import Trait
from onnxpass_passes.common.interface import new_outputs, replace_inputs, require_free, unused_name
from onnxpass_passes.common.lookup import find_input, find_inputs, nodes_between
from onnxpass_passes.common.opsets import require_opset
from onnxpass_passes.common.shapes import known_shape
from onnxpass_passes.edit.vision.pixels import build_pixels
from onnxpass_passes.edit.vision.preparation import Preparation, PreparedInNumpy, Resize

_Numbers = float | tuple[float, ...]

_RESIZE_TO_SIZES = 11
_MOST_CHANNELS = 4


@dataclass(frozen=True)
class ImageInput(Edit):
    """Take uint8 images as [batch, height, width, channels], and prepare them in the model.

    The old input becomes `(image * scale - mean) / std`, in the layout that it had. With `resize`
    the images may have any size, and are resized bilinearly as by OpenCV's INTER_LINEAR.
    """

    input: str
    """The input of [batch, channels, height, width], or channels last. It keeps its name."""
    scale: _Numbers = 1 / 255
    """One number, or one for each channel."""
    mean: _Numbers = 0.0
    """One number, or one for each channel."""
    std: _Numbers = 1.0
    """One number, or one for each channel."""
    resize: Resize | None = None
    """A letterbox fits the whole image in, centred. A crop fills the size and keeps the centre.
    Only a stretch changes the proportions."""
    bgr: bool = False
    """Reverse the channels, as for images from OpenCV. Other options are in the model's order."""
    fill: _Numbers = 114.0
    """The border of a letterbox, as a pixel's value: one number, or one for each channel."""
    geometry: bool = False
    """Add the outputs image_scale and image_offset, each as (x, y). A point of the image lies at
    `point * image_scale + image_offset` in what the network sees."""
    size: tuple[int, ...] = ()
    """The height and width to resize to, if the model leaves them open."""
    channels: Literal["first", "last"] | None = None
    """Where the old input has its channels. By default, that is read from the graph."""

    def apply(self, model: Model, context: Context) -> Contract:
        values = find_inputs(model, [self.input])
        if not self.resize and (self.geometry or self.size):
            raise UsageError("geometry and size need resize")
        if self.geometry and len(values) > 1:
            raise UsageError(f"geometry is for one input, and {self.input!r} means {len(values)}")
        if both := {value.name for value in values} & {o.name for o in model.graph.outputs}:
            raise PassError(f"{min(both)!r} is an output too. Drop that with prune_outputs.")
        plans = {value.name: self._plan(value) for value in values}
        if self.resize:
            require_opset(model, context, _RESIZE_TO_SIZES, "resizing to a given size needs it")
        parts = {
            name: self._put_before(model, context, find_input(model, name), plan)
            for name, plan in plans.items()
        }
        return PreparedInNumpy(plans, parts, self.geometry)

    def _plan(self, value: Value) -> Preparation:
        shape = value.shape
        if shape is None or len(shape) != 4:
            raise PassError(
                f"{value.name!r} is {value.type}, not [batch, channels, height, width] or "
                "[batch, height, width, channels]. add_axis adds a batch axis."
            )
        channels_last = self.channels == "last" if self.channels else _has_channels_last(value)
        _, height, width, count = _channels_last(shape, channels_last)
        if self.bgr and dims.known_different(count, 3):
            raise PassError(f"bgr is for 3 channels, and {value.name!r} is {value.type}")
        numbers = {"scale": self.scale, "mean": self.mean, "std": self.std, "fill": self.fill}
        arrays = {name: _per_channel(name, given, count) for name, given in numbers.items()}
        if not arrays["std"].all():
            raise UsageError("std cannot be 0")
        plan = Preparation(
            value.dtype,
            channels_last,
            self.bgr,
            self.resize,
            self._size(value, height, width),
            **arrays,
        )
        if not value.dtype.is_float and (value.dtype is not DType.UINT8 or plan.normalizes):
            raise PassError(
                f"{value.name!r} is {value.dtype}, which does not hold normalized pixels. "
                "For a uint8 input that takes them as they are, pass scale=1 and no mean or std."
            )
        return plan

    def _size(self, value: Value, height: object, width: object) -> tuple[int, ...]:
        if not self.resize:
            return ()
        if not self.size:
            if isinstance(height, int) and isinstance(width, int) and height * width:
                return height, width
            raise PassError(
                f"{value.name!r} is {value.type}, so say what to resize to, as in size=[640, 640]"
            )
        if len(self.size) != 2 or min(self.size) < 1 or math.prod(self.size) > 2**31:
            raise UsageError("size takes a height and a width, as in [640, 640]")
        for fixed, wanted in zip((height, width), self.size, strict=True):
            if isinstance(fixed, int) and fixed != wanted:
                raise PassError(
                    f"{value.name!r} is {value.type}, not of {list(self.size)}. Leave size out."
                )
        return self.size

    def _put_before(self, model: Model, context: Context, old: Value, plan: Preparation) -> Runner:
        """Put an image and its preparation in the place of `old`. Returns those nodes alone."""
        image = model.graph.add_input(old.name, _image_type(model, old, plan))
        image.doc_string, image.metadata = old.doc_string, old.metadata
        b = Builder(model)
        pixels, geometry = build_pixels(b, image, plan, self.geometry)
        prepared = b.Round(pixels) if plan.resize and not plan.dtype.is_float else pixels
        if plan.dtype is not DType.FLOAT32:
            prepared = b.Cast(prepared, to=plan.dtype)
        old.replace_uses(prepared)
        replace_inputs(model, [old], [image])
        prepared.name = f"{image.name}_derived"
        require_free(model, geometry)
        model.graph.set_outputs([*model.graph.outputs, *new_outputs(model, context, geometry)])
        return Runner(excerpt(nodes_between([image], [pixels]), [pixels], [image]), context.runtime)


def _has_channels_last(value: Value) -> bool:
    """Go by the axis that a convolution takes for its channels, or else by the sizes."""
    first, last = (_reaches_channels(value, axis) for axis in (1, 3))
    if first != last:
        return last
    first, last = (dims.known_le(known_shape(value)[axis], _MOST_CHANNELS) for axis in (1, 3))
    return last and not first


def _reaches_channels(value: Value, axis: int) -> bool:
    pending, seen = [(value, axis)], set()
    while pending:
        value, axis = pending.pop()
        for node, slot in value.uses:
            if node.is_op("Conv", "ConvInteger", "QLinearConv"):
                if (slot, axis) == (0, 1):
                    return True
            elif ops.has(node, Trait.ELEMENTWISE | Trait.MOVING) or node.is_op(
                "QuantizeLinear", "DequantizeLinear", "Pad", "Resize"
            ):
                rule = ops.axis_rule(node)
                found = rule and rule.of_operand(slot, axis)
                if found and 0 in found.results and (node, found.results[0]) not in seen:
                    seen.add((node, found.results[0]))
                    pending.append((node.output, found.results[0]))
    return False


def _channels_last(shape: Shape, already: bool) -> Shape:
    return shape if already else (shape[0], *shape[2:], shape[1])


def _per_channel(name: str, given: _Numbers, count: object) -> Array:
    with np.errstate(over="ignore"):
        numbers = np.array(given, np.float32).reshape(-1)
    if not numbers.size or (isinstance(count, int) and numbers.size not in (1, count)):
        raise UsageError(f"{name} takes one number, or one for each of {count} channels")
    if not np.isfinite(numbers).all():
        raise UsageError(f"{name} must be finite")
    return numbers


def _image_type(model: Model, old: Value, plan: Preparation) -> TensorType:
    stated = Output("", old, old.declared).type
    assert isinstance(stated, TensorType) and stated.shape is not None
    batch, height, width, channels = _channels_last(stated.shape, plan.channels_last)
    if not isinstance(channels, int) and (count := plan.channel_count) > 1:
        channels = count
    if plan.resize:
        # An old name may stand on outputs too, where it goes on meaning the network's size.
        kinds = [*(v.type for v in model.graph.inputs), *(o.type for o in model.graph.outputs)]
        shapes = (kind.shape for kind in kinds if isinstance(kind, TensorType))
        taken = {str(dim) for shape in shapes if shape is not None for dim in shape}
        height, width = (dims.symbol(unused_name(name, taken)) for name in ("height", "width"))
    return TensorType(DType.UINT8, (batch, height, width, channels))
