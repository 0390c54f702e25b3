"""Products between QuantizeLinear and DequantizeLinear, the form that other runtimes read."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxpass import Builder, Tensor, Value
from onnxpass_passes.precision import rounding
from onnxpass_passes.precision.calibration import Statistics
from onnxpass_passes.precision.layers import Layer, Reader

_HEADROOM = 1.5
"""A range is this much wider than what calibration saw, since it clips what lies outside."""


@dataclass(frozen=True)
class _Range:
    scale: np.float32
    zero_point: np.uint8

    @staticmethod
    def of(low: float, high: float) -> _Range:
        width = max(high - low, 1e-20)
        return _Range(np.float32(_HEADROOM * width / 255), np.uint8(round(-255 * low / width)))

    def round(self, b: Builder, x: Value) -> Value:
        quantized = b.QuantizeLinear(x, self.scale, self.zero_point)
        return b.DequantizeLinear(quantized, self.scale, self.zero_point)


@dataclass(frozen=True)
class QdqProduct:
    """A MatMul, Gemm or Conv on uint8 inputs of a fixed range, with int8 weights by channel."""

    balance: Tensor | None
    input_range: _Range
    result_range: _Range | None
    """Runtimes' int8 Convs return 8 bits too."""
    weights: Tensor
    weight_scales: Tensor
    axis: int

    def build(self, b: Builder, reader: Reader) -> list[Value]:
        x = b.Mul(reader.input, self.balance) if self.balance else reader.input
        x = self.input_range.round(b, x)
        zeros = np.zeros(self.weight_scales.shape, np.int8)
        weight = b.DequantizeLinear(self.weights, self.weight_scales, zeros, axis=self.axis)
        biases = (self._bias(b, bias) for bias in reader.node.inputs[2:])
        [y] = reader.copy(b, x, weight, *biases)
        return [self.result_range.round(b, y) if self.result_range else y]

    def _bias(self, b: Builder, bias: Value | None) -> Value | None:
        if bias is None or bias.array is None or bias.shape != self.weight_scales.shape:
            return bias
        scales = self.input_range.scale * self.weight_scales.array
        steps = np.rint(bias.array / scales.astype(np.float64))
        return b.DequantizeLinear(steps.astype(np.int32), scales, axis=0)


def encode(layer: Layer, seen: Statistics, *, portable: bool, balanced: bool = False) -> QdqProduct:
    """A product in QDQ form. With `portable`, weights have 7 bits, and no sum can overflow."""
    window, matrix, moments = seen.window, layer.matrix(), seen.moments()
    low, high, balance = seen.low, seen.high, None
    if balanced:
        factors = rounding.balancing_factors(matrix, moments, window.taps)
        low, high = low * factors, high * factors
        balance = Tensor(factors.reshape(-1, *[1] * len(window.kernel)))
        factors = np.repeat(factors, window.taps)
        matrix, moments = matrix / factors[:, None], moments.scaled(factors)
    input_range, limit = _Range.of(float(low.min()), float(high.max())), 63 if portable else 127
    scales = np.abs(matrix).max(0) / limit
    # A bias is counted in steps of the product of both scales, and has to fit in 32 bits.
    for reader in layer.readers:
        if reader.bias and (bias := reader.bias.array) is not None and bias.shape == scales.shape:
            scales = np.maximum(scales, np.abs(bias) / input_range.scale / 2**30)
    scales = rounding.positive(np.maximum(scales, 1e-12))
    weights = layer.unflattened(rounding.round_weights(matrix, scales, moments, -limit, limit))
    result_range = _result_range(layer, seen) if window.kernel else None
    return QdqProduct(
        balance, input_range, result_range, Tensor(weights), Tensor(scales), layer.output_axis
    )


def _result_range(layer: Layer, seen: Statistics) -> _Range:
    low, high = seen.result_range
    users = (node for reader in layer.readers for node in reader.results[0].users)
    return _Range.of(0 if all(node.is_op("Relu") for node in users) else low, high)
