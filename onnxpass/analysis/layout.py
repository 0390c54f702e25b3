"""Inference for ops that read a shape or move elements about."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from onnxpass import dims
from onnxpass.analysis.facts import (
    MAX_ELEMENTS,
    TRACKED_DTYPES,
    Facts,
    NotKnown,
    Site,
    agreed,
    axis_of,
    broadcast_shapes,
    infers_if_valid,
    plain_ints,
)
from onnxpass.analysis.reshaping import reshape_result
from onnxpass.dims import Dim
from onnxpass.ir.types import DType

_MAX_TENSOR_SIZE = 2**40
"""No tensor is taken to have more elements."""


def _reshaped(source: Facts, shape: Sequence[Dim]) -> Facts:
    if source.contents is not None and all(isinstance(dim, int) for dim in shape):
        return Facts.holding(source.dtype, source.contents.reshape(plain_ints(shape)))
    return Facts.of(source.dtype, shape)


def _sizes(requested: Sequence[Dim]) -> list[Dim]:
    """Numbers that the op rejects unless they are sizes."""
    if any(isinstance(dim, int) and dim < 0 for dim in requested):
        raise NotKnown
    return [dims.as_size(dim) for dim in requested]


def _is_small(shape: Sequence[Dim]) -> bool:
    return all(isinstance(dim, int) for dim in shape) and dims.known_le(
        dims.product(shape), MAX_ELEMENTS
    )


@infers_if_valid("Shape")
def _shape(site: Site) -> Facts:
    shape = site.inputs[0].shape[site.attribute("start", 0) : site.attribute("end")]
    return Facts.holding(DType.INT64, [dims.as_size(dim) for dim in shape])


@infers_if_valid("Size")
def _size(site: Site) -> Facts:
    return Facts.holding(DType.INT64, dims.product(site.inputs[0].shape))


@infers_if_valid("Reshape")
def _reshape(site: Site) -> Facts:
    source, target = site.inputs[0], tuple(site.dims("shape"))
    old, allowzero = source.known_shape, bool(site.attribute("allowzero"))
    if old is not None and (usual := reshape_result(old, target, allowzero)) is not None:
        return _reshaped(source, site.filled(usual))
    return _reshaped(
        source,
        [
            entry if dims.known_le(0 if allowzero else 1, entry) else site.fresh(axis)
            for axis, entry in enumerate(target)
        ],
    )


@infers_if_valid("Flatten")
def _flatten(site: Site) -> Facts:
    source, axis = site.inputs[0], site.attribute("axis")
    return _reshaped(source, [dims.product(source.shape[:axis]), dims.product(source.shape[axis:])])


@infers_if_valid("Squeeze")
def _squeeze(site: Site) -> Facts:
    source = site.inputs[0]
    axes = {axis_of(axis, len(source.shape)) for axis in site.ints("axes")}
    if not axes:
        # An empty list means no axis to onnx, and every unit axis to onnxruntime.
        unclear = "axes" in site.attributes or site.operand("axes")
        if unclear or not all(dim == 1 or dims.known_different(dim, 1) for dim in source.shape):
            return Facts.of(source.dtype, None)
        axes = {axis for axis, dim in enumerate(source.shape) if dim == 1}
    return _reshaped(source, [dim for axis, dim in enumerate(source.shape) if axis not in axes])


@infers_if_valid("Unsqueeze")
def _unsqueeze(site: Site) -> Facts:
    shape, axes = list(site.inputs[0].shape), site.ints("axes")
    for axis in sorted(axis_of(axis, len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return _reshaped(site.inputs[0], shape)


@infers_if_valid("Transpose")
def _transpose(site: Site) -> Facts:
    source = site.inputs[0]
    perm = site.ints("perm") or range(len(source.shape))[::-1]
    if source.contents is not None:
        return Facts.holding(source.dtype, source.contents.transpose(perm))
    if source.known_shape is None:
        return Facts.of(source.dtype, map(site.fresh, range(len(perm))))
    return Facts.of(source.dtype, [source.shape[axis] for axis in perm])


@infers_if_valid("Concat")
def _concat(site: Site) -> Facts:
    parts, dtype = site.inputs, site.inputs[0].dtype
    if any(part.dtype not in (dtype, DType.UNDEFINED) for part in parts):
        return Facts()
    ranked = [part.shape for part in parts if part.known_shape is not None]
    if not ranked:
        return Facts.of(dtype, None)
    axis = axis_of(site.attribute("axis", 1), len(ranked[0]))
    contents = [part.contents for part in parts if part.contents is not None]
    if len(contents) == len(parts):
        return Facts.holding(dtype, np.concatenate(contents, axis))
    shape = [agreed(column) for column in zip(*ranked, strict=True)]
    shape[axis] = sum(part[axis] for part in ranked) if len(ranked) == len(parts) else site.fresh(0)
    return Facts.of(dtype, shape)


@infers_if_valid("Split")
def _split(site: Site) -> list[Facts]:
    source, count = site.inputs[0], site.node.output_count
    axis = axis_of(site.attribute("axis", 0), len(source.shape))
    whole = source.shape[axis]
    part = (whole + count - 1) // count
    sizes = site.dims("split") or [*[part] * (count - 1), whole - part * (count - 1)]
    if source.contents is not None:
        pieces = np.split(source.contents, np.cumsum(plain_ints(sizes))[:-1], axis)
        return [Facts.holding(source.dtype, piece) for piece in pieces]
    before, after = source.shape[:axis], source.shape[axis + 1 :]
    return [Facts.of(source.dtype, (*before, size, *after)) for size in _sizes(sizes)]


@infers_if_valid("Gather")
def _gather(site: Site) -> Facts:
    source, indices = site.inputs
    axis = axis_of(site.attribute("axis"), len(source.shape))
    if source.contents is not None and indices.contents is not None:
        with contextlib.suppress(NotKnown, IndexError):
            picks = np.array(plain_ints(indices.contents.flat), int).reshape(indices.contents.shape)
            return Facts.holding(source.dtype, np.take(source.contents, picks, axis))
    return Facts.of(source.dtype, source.shape[:axis] + indices.shape + source.shape[axis + 1 :])


@infers_if_valid("Slice")
def _slice(site: Site) -> Facts:
    source = site.inputs[0]
    shape, contents = list(source.shape), source.contents
    try:
        starts, ends = site.dims("starts"), site.dims("ends")
        axes = site.ints("axes", range(len(starts)))
        steps = site.ints("steps", [1] * len(starts))
    except NotKnown:
        sliced = range(len(shape))
        with contextlib.suppress(NotKnown):
            sliced = [axis_of(axis, len(shape)) for axis in site.ints("axes", sliced)]  # type: ignore[assignment]
        return Facts.of(
            source.dtype, [site.fresh(a) if a in sliced else d for a, d in enumerate(shape)]
        )
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = axis_of(axis, len(shape))
        others = dims.as_size(dims.product(source.shape[:axis] + source.shape[axis + 1 :]))
        # Exporters write "to the end" as any large number, such as 10**9.
        if step > 0 and isinstance(end, int) and end * dims.bounds(others)[0] >= _MAX_TENSOR_SIZE:
            end = dims.MAX_SIZE
        try:
            first, shape[axis] = slice_extent(shape[axis], start, end, step)
        except NotKnown:
            first = shape[axis] = site.fresh(axis)
        count = shape[axis]
        if contents is not None and isinstance(first, int) and isinstance(count, int):
            contents = np.take(contents, range(first, first + count * step, step), axis)
        else:
            contents = None
    return (
        Facts.of(source.dtype, shape) if contents is None else Facts.holding(source.dtype, contents)
    )


def slice_extent(size: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim]:
    """The first index and the number of elements that a Slice takes from an axis."""

    def position(index: Dim, low: Dim, high: Dim) -> Dim:
        if dims.known_le(index, -1):
            index = low if dims.known_le(index, -dims.MAX_SIZE) else index + size
        elif not dims.known_le(0, index):
            raise NotKnown
        return dims.minimum(dims.maximum(index, low), high)

    if step > 0:
        first, last = position(start, 0, size), position(end, 0, size)
        return first, dims.maximum((last - first + step - 1) // step, 0)
    # Going backwards, onnxruntime reads the largest end as "to the front", and onnx does not.
    if step == 0 or not dims.known_le(end, dims.MAX_SIZE - 1):
        raise NotKnown
    if start == -1 and dims.known_le(end, -dims.MAX_SIZE):
        return size - 1, (size - step - 1) // -step
    first, last = position(start, 0, size - 1), position(end, -1, size - 1)
    return first, dims.maximum((first - last - step - 1) // -step, 0)


@infers_if_valid("Expand")
def _expand(site: Site) -> Facts:
    source = site.inputs[0]
    shape = broadcast_shapes([source.shape, tuple(_sizes(site.dims("shape")))])
    if source.contents is not None and _is_small(shape):
        return Facts.holding(source.dtype, np.broadcast_to(source.contents, plain_ints(shape)))
    return Facts.of(source.dtype, shape)


@infers_if_valid("Tile")
def _tile(site: Site) -> Facts:
    source, repeats = site.inputs[0], _sizes(site.dims("repeats"))
    return Facts.of(source.dtype, [a * b for a, b in zip(source.shape, repeats, strict=True)])


@infers_if_valid("ConstantOfShape")
def _constant_of_shape(site: Site) -> Facts:
    shape, fill = _sizes(site.dims("input")), site.attributes.get("value")
    if fill is not None and fill.dtype in TRACKED_DTYPES and _is_small(shape):
        return Facts.holding(fill.dtype, np.full(plain_ints(shape), int(fill.array.item()), object))
    return Facts.of(DType.FLOAT32 if fill is None else fill.dtype, shape)


@infers_if_valid("Range")
def _range(site: Site) -> Facts:
    [start], [limit], [delta] = site.dims("start"), site.dims("limit"), site.ints("delta")
    span = limit - start if delta > 0 else start - limit
    count = dims.maximum((span + abs(delta) - 1) // abs(delta), 0)
    if isinstance(count, int) and count <= MAX_ELEMENTS:
        return Facts.holding(site.inputs[0].dtype, [start + i * delta for i in range(count)])
    return Facts.of(site.inputs[0].dtype, [count])


@infers_if_valid("Pad")
def _pad(site: Site) -> Facts:
    shape, pads = list(site.inputs[0].shape), site.dims("pads")
    axes = site.ints("axes", range(len(shape)))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        shape[axis] += before + after
    return Facts.of(site.inputs[0].dtype, _sizes(shape))
