"""Adapters for Resize, which was Upsample until opset 9 and changed again at 11, 13 and 18."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxpass import Array, Builder, Node, Value
from onnxpass_passes.legalize.opsets.restating import NoEqualError, OldNode

_TRANSFORM = "coordinate_transformation_mode"
_HALF_PIXEL = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
# tf_half_pixel_for_nn lies half a pixel after half_pixel, for which another rounding makes up.
_ROUNDING_WITHOUT_SHIFT = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}


def from_opset_10(b: Builder, old: OldNode) -> Node:
    """An Upsample, or a Resize of opset 10. The defaults of opset 11 place samples differently."""
    mode = old.get("mode").removeprefix("bi")
    listed = old.get("scales") or (1.0, 1.0, old.get("height_scale"), old.get("width_scale"))
    scales = old.node.input(1) or b.constant(listed)
    if b.opset <= 10:
        return b.node("Resize" if b.opset == 10 else "Upsample", old.x, scales=scales, mode=mode)

    def resize(data: Value, factors: Value, rounding: str | None) -> Node:
        roi = np.zeros(0, np.float32) if b.opset < 13 else None
        settings: dict[str, Any] = {
            "mode": mode,
            "nearest_mode": rounding,
            _TRANSFORM: "asymmetric",
        }
        return b.node("Resize", data, roi, factors, **settings)

    if mode != "nearest":
        return resize(old.x, scales, None)
    known = scales.array
    if old.node.is_op("Upsample") or (known is not None and (known >= 1).all()):
        return resize(old.x, scales, "floor")
    # Resize-10 rounds up on an axis that shrinks, and down on one that grows.
    if known is not None and (known <= 1).all():
        return resize(old.x, scales, "ceil")
    if known is not None and not _surely_grows(old.x, known):
        raise NoEqualError("it shrinks one axis, and resamples another whose size may stay")
    shrunk = resize(old.x, b.Min(scales, 1.0), "ceil").output
    return resize(shrunk, b.Max(scales, 1.0), "floor")


def from_opset_11(b: Builder, old: OldNode) -> Node:
    """From opset 13 on, an input that is not used is omitted instead of empty."""
    inputs = [old.x, *map(_unless_empty, old.node.inputs[1:])]
    if old.get(_TRANSFORM) != "tf_half_pixel_for_nn":
        return old.restated(b, *inputs)
    rounding = _ROUNDING_WITHOUT_SHIFT.get(old.get("nearest_mode"))
    if old.get("mode") != "nearest" or rounding is None:
        raise NoEqualError(f"the op has no {_TRANSFORM}='tf_half_pixel_for_nn' there")
    return old.restated(b, *inputs, nearest_mode=rounding, **{_TRANSFORM: "half_pixel"})


def downward(b: Builder, old: OldNode) -> Node:
    """A Resize at any lower opset."""
    node = old.node
    if old.version == 10:
        return _as_upsample(b, old, node.operands[1])
    roi, scales, sizes = (_unless_empty(node.input(slot)) for slot in (1, 2, 3))
    known = None if scales is None else scales.array
    idle: dict[str, Any] = {}
    if old.get("mode") == "nearest" or (known is not None and (known >= 1).all()):
        idle["antialias"] = None
    if sizes is None:
        idle["keep_aspect_ratio_policy"] = None
    if old.get(_TRANSFORM) == "half_pixel_symmetric" and _are_whole(known):
        idle[_TRANSFORM] = "half_pixel"
    if b.opset >= 13:
        return old.restated(b, old.x, roi, scales, sizes, **idle)
    if b.opset >= 11:
        empty = np.zeros(0, np.float32)
        return old.restated(b, old.x, roi or empty, scales or empty, sizes, **idle)
    needs_more = old.get("axes") is not None or (old.get("antialias") and "antialias" not in idle)
    if scales is None or needs_more or not _samples_as_opset_10(old, known):
        raise NoEqualError("the op places its samples differently there")
    if b.opset < 10:
        return _as_upsample(b, old, scales)
    return b.node("Resize", old.x, scales, mode=old.get("mode"))


def _surely_grows(x: Value, scales: Array) -> bool:
    """Whether an axis gets more places. onnxruntime only copies a tensor whose shape stays."""
    sizes = (None,) * len(scales) if x.shape is None else x.shape
    # Along fewer than 2 places, copying is right.
    least = np.array([size if isinstance(size, int) else 2 for size in sizes], np.float32)
    return bool((np.floor(least * scales) > least).any())


def _samples_as_opset_10(old: OldNode, scales: Array | None) -> bool:
    mode, transform, rounding = old.get("mode"), old.get(_TRANSFORM), old.get("nearest_mode")
    if mode != "nearest":
        return bool(mode == "linear" and transform == "asymmetric")
    if scales is None:
        return False
    if transform == "asymmetric":
        grows, shrinks = (scales >= 1).all(), (scales <= 1).all()
        return bool((grows and rounding == "floor") or (shrinks and rounding == "ceil"))
    # By a whole factor, these too just repeat each pixel.
    if transform == "tf_half_pixel_for_nn":
        return _are_whole(scales) and rounding == "floor"
    return _are_whole(scales) and transform in _HALF_PIXEL and rounding.startswith("round")


def _as_upsample(b: Builder, old: OldNode, scales: Value) -> Node:
    if scales.array is None or (scales.array < 1).any():
        raise NoEqualError("Upsample cannot shrink an axis")
    return b.node("Upsample", old.x, scales=scales, mode=old.get("mode"))


def _are_whole(scales: Array | None) -> bool:
    return scales is not None and bool((scales == np.floor(scales)).all())


def _unless_empty(value: Value | None) -> Value | None:
    return None if value is None or value.shape == (0,) else value
