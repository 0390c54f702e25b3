"""Products in onnxruntime's int8 kernel, with float32 before and after.

    x -> [centre] -> [balance] -> [rotate] -> uint8 -> [patches] -> int8 product -> float32

Rounding to 8 bits is coarse when a few numbers are much larger than the rest, so the input may
first be evened out, by steps whose inverse goes into the weights. *Balancing* divides a large
channel and multiplies its weights. *Rotating* multiplies groups of channels by a Hadamard matrix,
which spreads (8, 0, 0, 0) to (4, 4, 4, 4).

The input's scale is worked out at run time, for each row of a MatMul and each image of a Conv, so
that nothing is clipped. Or else a MatMul has a fixed one, which saves five nodes. Either way no row
depends on its batch.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from onnxpass import Array, Builder, DType, Graph, Tensor, Value
from onnxpass_passes.precision import rounding
from onnxpass_passes.precision.calibration import CHANNEL_GROUP, Statistics
from onnxpass_passes.precision.layers import Layer, Reader, Window
from onnxpass_passes.precision.qdq import Range

CONTRIB = "com.microsoft"
_SMALLEST_ROTATION = 8
_SYMMETRIC = 128


@dataclass(frozen=True)
class Int8Product:
    """A MatMul, Gemm or Conv in int8."""

    window: Window
    mean: Tensor | None
    balance: Tensor | None
    rotation: Tensor | None
    zero_point: int
    """Of the rows of a MatMul. An image gets its own."""
    weights: Tensor
    weight_scales: Tensor
    offset: Array | None
    """What the float layer makes of `mean`."""
    fixed: Range | None = None
    """The range of all the rows of a MatMul, if they do not each get their own."""

    def build(self, b: Builder, reader: Reader) -> list[Value]:
        x, bias, offset = reader.input, reader.bias, self.offset
        if bias and (array := bias.array) is not None and array.ndim <= 1:
            array = np.broadcast_to(array, self.weight_scales.shape)
            bias, offset = None, array if offset is None else array + offset
        if not (rank := len(self.window.kernel)):
            x = self._evened(b, x, x.rank)
            y = (
                self._at_once(b, x, self.fixed, offset)
                if self.fixed
                else self._by_row(b, x, offset)
            )
            return [b.Add(y, bias) if bias else y]
        images = b.Transpose(x, perm=[0, *range(2, rank + 2), 1])
        y = self._by_image(b, images, x.shape[0] if x.shape else None, offset)
        y = b.Add(y, bias) if bias else y
        return [b.Transpose(y, perm=[0, rank + 1, *range(1, rank + 1)])]

    def _evened(self, b: Builder, x: Value, rank: int | None) -> Value:
        if self.mean:
            x = b.Sub(x, self.mean)
        if self.balance:
            x = b.Mul(x, self.balance)
        if self.rotation:
            assert rank and self.balance
            kept, channels, size = [0] * (rank - 1), self.balance.size, self.rotation.shape[0]
            groups = b.Reshape(x, [*kept, channels // size, size])
            x = b.Reshape(b.MatMul(groups, self.rotation), [*kept, channels])
        return x

    def _at_once(self, b: Builder, x: Value, fixed: Range, offset: Array | None) -> Value:
        scales = fixed.scale, self.weight_scales
        inputs = fixed.quantize(b, x), self.weights, *scales, fixed.zero_point, None, offset
        return b.op("MatMulIntegerToFloat", *inputs, domain=CONTRIB)

    def _by_row(self, b: Builder, x: Value, offset: Array | None) -> Value:
        """Each row is divided by its peak, which then becomes the largest uint8."""
        zero, step = np.uint8(self.zero_point), np.float32(1 / (255 - self.zero_point))
        if zero == _SYMMETRIC:
            reaches = [b.ReduceMax(b.Abs(x), axes=[-1])]
        else:
            reaches = [b.ReduceMax(x, axes=[-1])]
            if zero:
                reaches.append(b.Mul(b.ReduceMin(x, axes=[-1]), np.float32(-1 / (step * zero))))
        peaks = b.Max(*reaches, np.float32(1e-30))
        rows = b.QuantizeLinear(b.Div(x, peaks), step, zero)
        inputs = rows, self.weights, peaks, self.weight_scales.array * step, zero
        y = b.op("MatMulIntegerToFloat", *inputs, domain=CONTRIB)
        # As the kernel's own bias, this would be multiplied by the peaks too.
        return y if offset is None else b.Add(y, offset)

    def _by_image(self, b: Builder, x: Value, batch: object, offset: Array | None) -> Value:
        """The fast kernels take one scale for all their input, so they get one image at a time."""
        window, rank = self.window, len(self.window.kernel) + 2
        if window.taps == 1:  # A stride drops pixels, which then need no work.
            x, window = window.patches(b, x, np.float32(0), 1), Window()
        x = self._evened(b, x, rank)

        def convolve(b: Builder, image: Value, first_axis: int) -> Value:
            pixels, scale, zero = b.node("DynamicQuantizeLinear", image, outputs=3).results
            patches = window.patches(b, pixels, zero, first_axis)
            inputs = patches, self.weights, scale, self.weight_scales, zero, None, offset
            return b.op("MatMulIntegerToFloat", *inputs, domain=CONTRIB)

        def scan(b: Builder) -> Value:
            body = b.body("image")
            image = body.input("image", DType.FLOAT32, [None] * (rank - 1))
            return b.Scan(x, body=_returning(body, convolve(body, image, 0)), num_scan_inputs=1)

        if isinstance(batch, int) and batch:
            return convolve(b, x, 1) if batch == 1 else scan(b)
        some, none = b.body("images"), b.body("no_image")  # A Scan refuses an empty batch.
        no_pixels = window.patches(none, none.Slice(x, [0], [1], [-1]), np.float32(0), 1)
        empty = none.Mul(none.Slice(no_pixels, [0], [1], [-1]), self.weight_scales)
        has_images = b.Cast(b.Gather(b.Shape(x), 0), to=DType.BOOL)
        branches = _returning(some, scan(some)), _returning(none, empty)
        return b.If(has_images, then_branch=branches[0], else_branch=branches[1])


def encode(
    layer: Layer, seen: Statistics, *, portable: bool, balanced: bool = False, rotated: bool = False
) -> Int8Product | None:
    """A product in int8, unless it cannot be rotated as asked. Rotating needs balancing."""
    window, inputs = seen.window, [reader.input for reader in layer.readers]
    size = math.gcd(layer.channels, CHANNEL_GROUP)
    if rotated and (size < _SMALLEST_ROTATION or not all(x.rank for x in inputs)):
        return None
    matrix, mean, offset, balance, rotation = layer.matrix(), None, None, None, None
    if rotated and not any(window.pads):  # Padding is 0 before centring, and would not be after.
        mean, offset = Tensor(seen.mean), np.repeat(seen.mean, window.taps) @ matrix
    moments = seen.moments(centred=mean is not None)
    if balanced:
        balance = Tensor(rounding.balancing_factors(matrix, moments, window.taps))
        factors = np.repeat(balance.array, window.taps)
        matrix, moments = matrix / factors[:, None], moments.scaled(factors)
    if rotated:
        rotation = Tensor(_hadamard(size))

        def rotate(rows: Array) -> Array:
            groups = rows.reshape(-1, size, window.taps * rows.shape[1])
            return np.asarray((rotation.array.T @ groups).reshape(rows.shape))

        matrix = rotate(matrix)
        moments = replace(moments, blocks=[rotate(rotate(block).T) for block in moments.blocks])
    if rotated or window.kernel:
        zero_point = _SYMMETRIC
    elif all(x.producer and x.producer.is_op("Relu") for x in inputs):
        zero_point = 0
    else:
        zero_point = _best_zero_point(seen.example * balance.array if balance else seen.example)
    rounded, scales = rounding.round_for_kernel(matrix, moments, window.taps, portable=portable)
    weights = Tensor(rounding.by_tap(rounded, window.taps))
    return Int8Product(window, mean, balance, rotation, zero_point, weights, Tensor(scales), offset)


def with_fixed_range(product: Int8Product, seen: Statistics) -> Int8Product:
    """A MatMul whose rows all have one scale, from the largest that calibration saw."""
    x = seen.largest_rows if product.rotation else np.stack([seen.low, seen.high])
    x = x - product.mean.array if product.mean else x
    x = x * product.balance.array if product.balance else x
    if product.rotation:
        x = x.reshape(-1, product.rotation.shape[0]) @ product.rotation.array
    return replace(product, fixed=Range.of(float(x.min(initial=0)), float(x.max(initial=0))))


def _returning(b: Builder, value: Value) -> Graph:
    b.output(value)
    return b.graph


def _best_zero_point(x: Array) -> int:
    """The zero point with which the rows' scales are smallest. Both signs always have room."""
    zeros = np.arange(4, 253, 4)
    tops, bottoms = x.max(-1).reshape(-1, 1), x.min(-1).reshape(-1, 1)
    scales = np.maximum(tops / (255 - zeros), -bottoms / zeros)
    noises = np.square(scales).sum(0)
    noises[zeros == _SYMMETRIC] *= 0.8  # It takes a node less, and suits other inputs better.
    return int(zeros[noises.argmin()])


def _hadamard(size: int) -> Array:
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    # Without the signs, all that the channels have in common would gather in the first one.
    signs = np.random.RandomState(0).choice([-1, 1], (size, 1))
    return np.asarray(signs * matrix / math.sqrt(size), np.float32)
