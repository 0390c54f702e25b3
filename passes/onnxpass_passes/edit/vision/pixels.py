"""The nodes that resize and normalize an image."""

from __future__ import annotations

import numpy as np

from onnxpass import Array, Builder, DType, Value
from onnxpass_passes.edit.vision.preparation import GEOMETRY_OUTPUTS, Preparation

_RESIZE_WITH_OPTIONAL_INPUTS = 13


def build_pixels(
    b: Builder, image: Value, plan: Preparation, with_geometry: bool
) -> tuple[Value, dict[str, Value]]:
    """The float32 pixels for the network, and the outputs that say where the image lies in it."""
    x = b.Gather(image, [2, 1, 0], axis=3) if plan.bgr else image
    if not plan.channels_last:
        x = b.Transpose(x, perm=[0, 3, 1, 2])
    x, geometry = b.Cast(x, to=DType.FLOAT32), {}
    if plan.resize:
        own = b.Cast(b.Gather(b.Shape(image), [1, 2]), to=DType.FLOAT32)
        target = b.constant(plan.size, DType.FLOAT32)
        scaled = _scaled_size(b, own, target, plan)
        x = _resized(b, x, scaled, plan)
        border = b.Sub(target, scaled)
        # Of an odd border or overhang, the smaller half comes first.
        before = b.Cast(b.Div(border, 2.0), to=DType.INT64)
        if plan.resize == "letterbox":
            x = _bordered(b, x, before, b.Sub(b.Cast(border, to=DType.INT64), before), plan)
        elif plan.resize == "crop":
            starts = b.Neg(before)
            x = b.Slice(
                x, starts, b.Add(starts, plan.size), [1, 2] if plan.channels_last else [2, 3]
            )
        # This states the size, which no inference would work out. 0 keeps an axis as it is.
        x = b.Reshape(x, _on_axes(plan, 0, plan.size[0], plan.size[1], 0))
        if with_geometry:
            both = b.Div(scaled, own), b.Cast(before, to=DType.FLOAT32)
            pairs = zip(GEOMETRY_OUTPUTS, both, strict=True)
            geometry = {name: b.Gather(value, [1, 0]) for name, value in pairs}
    steps = ("Mul", plan.scale, 1), ("Sub", plan.mean, 0), ("Div", plan.std, 1)
    for op_type, numbers, neutral in steps:
        if np.any(numbers != neutral):
            x = b.op(op_type, x, _along_channels(numbers, plan))
    return x, geometry


def _scaled_size(b: Builder, own: Value, target: Value, plan: Preparation) -> Value:
    """The height and width of the image once it is scaled, before a border or a crop."""
    if plan.resize == "stretch":
        return target
    # What each side would be if the other had its target. Multiplying first keeps halves exact.
    following = b.Round(
        b.Div(b.Mul(own, b.constant(plan.size[::-1], DType.FLOAT32)), b.Gather(own, [1, 0]))
    )
    return (
        b.Max(following, target) if plan.resize == "crop" else b.Max(b.Min(following, target), 1.0)
    )


def _resized(b: Builder, x: Value, size: Value, plan: Preparation) -> Value:
    shape, height_and_width = b.Shape(x), b.Cast(size, to=DType.INT64)
    if plan.channels_last:
        sizes = b.Concat(b.Gather(shape, [0]), height_and_width, b.Gather(shape, [3]), axis=0)
    else:
        sizes = b.Concat(b.Gather(shape, [0, 1]), height_and_width, axis=0)
    unused = None if b.opset >= _RESIZE_WITH_OPTIONAL_INPUTS else b.constant([], DType.FLOAT32)
    return b.Resize(x, unused, unused, sizes, mode="linear")


def _bordered(b: Builder, x: Value, before: Value, after: Value, plan: Preparation) -> Value:
    sides = [[0], before, [0]] if plan.channels_last else [[0, 0], before]
    sides += [[0], after, [0]] if plan.channels_last else [[0, 0], after]
    pads = b.Concat(*sides, axis=0)
    if plan.fill.size == 1:
        return b.Pad(x, pads, plan.fill[0])
    fill = _along_channels(plan.fill, plan)  # Pad fills all channels alike.
    return b.Add(b.Pad(b.Sub(x, fill), pads), fill)


def _on_axes(plan: Preparation, batch: int, height: int, width: int, channels: int) -> list[int]:
    return (
        [batch, height, width, channels] if plan.channels_last else [batch, channels, height, width]
    )


def _along_channels(numbers: Array, plan: Preparation) -> Array:
    return numbers.reshape(_on_axes(plan, 1, 1, 1, -1)[1:])
