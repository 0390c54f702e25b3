"""Winograd's minimal filtering: a convolution from fewer products than its definition has.

A tile of results is a product of polynomials. The data and the kernel are each evaluated at a few
points, multiplied point by point, and interpolated back. For 4 results of a 3-tap kernel, that
takes 6 products for each pair of channels in place of 12.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from onnxpass import Array, Builder, DType, Node, RulePass, Value, op, rule, variables
from onnxpass_passes.common.exactness import Exactness
from onnxpass_passes.common.shapes import known_shape

x, weight = variables("x weight")

# With more points than these, rounding errors grow too large for float32.
_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
_TILE = 4
_FALLBACK = "direct_convolution"
_FEWEST_CHANNELS = 128


@rule(op.Conv(x, weight, ...), since_opset=11)
def use_winograd(b: Builder, root: Node, x: Value, weight: Value) -> Value | None:
    """A wide 1-D Conv of 3 to 5 taps takes half the products, or fewer, in tiles of 4."""
    axis = _long_axis(root) if root.graph.name != _FALLBACK else None
    # The terms of a tile cancel, so not even a zero stays exact.
    if axis is None or Exactness().needed(root.output):
        return None
    fast, direct = b.body("winograd"), b.body(_FALLBACK)
    fast.output(_tiled(fast, root, axis, _transformed(b, weight)))
    direct.output(direct.like(root, *root.inputs).output)
    # A tile would spread a NaN or an overflow to outputs that it does not belong to.
    energy = b.ReduceSumSquare(x, keepdims=0)
    is_tame = b.And(b.Greater(energy, 0), b.Less(energy, 1e30))
    return b.If(is_tame, then_branch=fast.graph, else_branch=direct.graph)


def _long_axis(conv: Node) -> int | None:
    """The one axis along which the Conv slides, if it is worth tiling."""
    tensor, shape = conv.operands[1].constant, conv.operands[0].shape
    if tensor is None or tensor.dtype is not DType.FLOAT32 or shape is None:
        return None
    long = [axis for axis in range(2, len(shape)) if tensor.shape[axis] != 1 or shape[axis] != 1]
    if len(long) != 1 or min(tensor.shape[:2]) < _FEWEST_CHANNELS or conv.get("group") != 1:
        return None
    [axis], pads, rank = long, conv.get("pads", ()), len(shape) - 2
    steps = {*conv.get("strides", ()), *conv.get("dilations", ())}
    if steps - {1} or conv.get("auto_pad") != "NOTSET":
        return None
    if any(pad for index, pad in enumerate(pads) if index % rank != axis - 2):
        return None
    fits = 3 <= tensor.shape[axis] <= len(_POINTS) + 2 - _TILE
    return axis if fits and np.abs(tensor.array).max() < 1e10 else None


def _transformed(b: Builder, weight: Value) -> Value:
    """The weights as [point, out, in]. The runtime works that out once, so the file stays small."""
    outputs, inputs, *kernel = known_shape(weight)
    taps = max(size for size in kernel if isinstance(size, int))
    by_tap = b.Transpose(b.Reshape(weight, [-1, taps]), perm=[1, 0])
    return b.Reshape(b.MatMul(_matrices(taps)[1], by_tap), [-1, outputs, inputs])


def _tiled(b: Builder, conv: Node, axis: int, weights: Value) -> Value:
    x, bias = conv.operands[0], conv.input(2)
    outputs, inputs, *kernel = known_shape(conv.operands[1])
    taps, pads = kernel[axis - 2], conv.get("pads") or [0] * 2 * len(kernel)
    before, after = pads[axis - 2], pads[axis - 2 + len(kernel)]
    assert isinstance(taps, int)
    to_points, _, from_points = _matrices(taps)
    points = len(to_points)
    tiles = b.Conv(
        b.Reshape(x, [0, 1, inputs, -1]),
        to_points.reshape(points, 1, 1, points),
        strides=[1, _TILE],
        pads=[0, before, 0, after + _TILE - 1],
    )
    products = b.Reshape(b.MatMul(weights, tiles), [0, points, -1])
    rows = b.MatMul(b.Transpose(products, perm=[0, 2, 1]), from_points)
    length = b.Add(b.Gather(b.Shape(x), [axis]), before + after - taps + 1)
    result = b.Slice(b.Reshape(rows, [0, outputs, -1]), [0], length, [2])
    if bias is not None:
        result = b.Add(result, b.Unsqueeze(bias, axes=[1]))
    units = [other for other in range(2, len(kernel) + 2) if other != axis]
    return b.Unsqueeze(result, axes=units) if units else result


@functools.cache
def _matrices(taps: int) -> tuple[Array, Array, Array]:
    """Toom and Cook's transforms: of a tile of data, of a kernel, and back to a tile of results."""
    count = _TILE + taps - 1

    def powers(width: int) -> Array:
        """Evaluation at each point, and at infinity."""
        finite = np.vander(_POINTS[: count - 1], width, increasing=True)
        return np.vstack([finite, np.eye(width)[-1]])

    found = np.linalg.inv(powers(count)).T, powers(taps), powers(_TILE)
    data, kernel, results = (matrix.astype(np.float32) for matrix in found)
    return data, kernel, results


@dataclass(frozen=True)
class UseWinograd(RulePass):
    """Compute wide 1-D convolutions by Winograd's method, where their input is finite."""

    rules = (use_winograd,)
