"""Decompositions of Resize."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxpass import Array, Builder, Node, Value, dims
from onnxpass_passes.common.values import axes_of
from onnxpass_passes.legalize.decompositions.declaring import decomposition
from onnxpass_passes.legalize.decompositions.separable import MAX_PROBED, probed, weighted_sum


def _given(node: Node, name: str) -> Any:
    """A setting, or None if it is omitted or empty."""
    setting = node.get(name)
    is_empty = setting == () or (isinstance(setting, Value) and setting.shape == (0,))
    return None if is_empty else setting


def _is_plain(node: Node) -> bool:
    """Whether each axis is resized by itself, and as a whole."""
    crops = node.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    keeps_aspect = node.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    return not crops and not (keeps_aspect and _given(node, "sizes"))


@decomposition("Resize", since_opset=18)
def resize_every_axis(b: Builder, root: Node) -> Node | None:
    """Resize with axes -> one with a scale or a size for every axis."""
    x, axes = root.operands[0], axes_of(root)
    if axes is None or x.rank is None or root.get("keep_aspect_ratio_policy") != "stretch":
        return None
    rank = x.rank

    def spread(given: Value, others: Any, places: list[int], length: int) -> Any:
        order = np.arange(length)
        order[places] = length + np.arange(len(places))
        if given.array is not None and isinstance(others, np.ndarray):
            return np.concatenate([others, given.array])[order]
        return b.Gather(b.Concat(others, given, axis=0), order)

    roi, scales, sizes = (root.input(slot) for slot in (1, 2, 3))
    if roi and _given(root, "roi"):
        whole = np.repeat(np.array([0, 1], roi.dtype.numpy), rank)
        roi = spread(roi, whole, [*axes, *(rank + axis for axis in axes)], 2 * rank)
    if scales and _given(root, "scales"):
        scales = spread(scales, np.ones(rank, np.float32), list(axes), rank)
    if sizes and _given(root, "sizes"):
        sizes = spread(sizes, b.Shape(x), list(axes), rank)
    return b.like(root, x, roi, scales, sizes, axes=None)


@decomposition("Resize", since_opset=11)
def resize_by_scales(b: Builder, root: Node) -> Node | None:
    """Resize to sizes that are whole multiples of the old ones -> Resize by those scales."""
    x, sizes = root.operands[0], root.input(3)
    if sizes is None or sizes.elements is None or x.shape is None or not _is_plain(root):
        return None
    if root.get("axes") is not None or len(sizes.elements) != len(x.shape):
        return None
    scales = [dims.exact_quotient(*pair) for pair in zip(sizes.elements, x.shape, strict=True)]
    if not all(isinstance(scale, int) and scale > 0 for scale in scales):
        return None
    return b.like(root, x, root.input(1), np.array(scales, np.float32))


@decomposition("Resize", since_opset=11)
def resize_by_gather(b: Builder, root: Node) -> Value | None:
    """Resize of axes of fixed size -> Gathers of the neighbours, weighted and summed."""
    y, shape = root.operands[0], root.operands[0].shape
    name = "sizes" if _given(root, "sizes") else "scales"
    setting = _given(root, name)
    entries = setting.elements if isinstance(setting, Value) else setting
    is_nearest = root.get("mode") == "nearest"
    if shape is None or entries is None or not _is_plain(root):
        return None
    if not (is_nearest or y.dtype.is_float):
        return None
    for axis, entry in zip(axes_of(root) or range(len(shape)), entries, strict=True):
        size = shape[axis]
        if entry == (size if name == "sizes" else 1):
            continue
        if not isinstance(size, int) or not isinstance(entry, int | float):
            return None
        if size > MAX_PROBED and not is_nearest:
            return None
        probe = np.arange(size)[None] if is_nearest else np.eye(size)
        resized = _resized(root, probe, name, entry)
        # onnxruntime only copies a probe whose size stays, as 5 does by a scale of 1.1.
        if resized is None or resized.shape == probe.shape:
            return None
        if is_nearest:
            y = b.Gather(y, resized[0].astype(np.int64), axis=axis)
        else:
            y = weighted_sum(b, y, resized, axis)
    return y


def _resized(node: Node, probe: Array, name: str, entry: float) -> Array | None:
    """The rows of `probe` as `node` would resize them, by an entry of its scales or sizes."""
    settings = {key: value for key, value in node.attributes.items() if key != "axes"}
    empty = np.zeros(0, np.float32) if node.graph.opsets[""] < 13 else None
    inputs = (empty, [len(probe), entry]) if name == "sizes" else (np.array([1, entry], "f"),)
    return probed(node, probe, empty, *inputs, **settings)


RULES = (resize_every_axis, resize_by_scales, resize_by_gather)
