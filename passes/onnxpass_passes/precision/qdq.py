"""Static quantization: products between QuantizeLinear and DequantizeLinear, with fixed ranges.

This is the form that other runtimes read. It is also the fastest for Convs in onnxruntime, since
a run of them stays in 8 bits: where one's result has the range of the next one's input, a runtime
drops the pair of nodes between them, and a Relu with it.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from onnxpass import Array, Builder, Node, Tensor, Value
from onnxpass_passes.precision import rounding
from onnxpass_passes.precision.calibration import Statistics
from onnxpass_passes.precision.layers import Layer, Reader

_HEADROOM = 1.2
"""A range is this much wider than what calibration saw, since it clips what lies outside."""


@dataclass(frozen=True)
class Range:
    """How a tensor is held in uint8."""

    scale: np.float32
    zero_point: np.uint8

    @staticmethod
    def of(low: float, high: float) -> Range:
        """For a tensor that calibration saw between these two, which lie either side of 0."""
        width = max(high - low, 1e-20)
        return Range(np.float32(_HEADROOM * width / 255), np.uint8(round(-255 * low / width)))

    def quantize(self, b: Builder, x: Value) -> Value:
        return b.QuantizeLinear(x, self.scale, self.zero_point)

    def dequantize(self, b: Builder, x: Value) -> Value:
        return b.DequantizeLinear(x, self.scale, self.zero_point)

    def round(self, b: Builder, x: Value) -> Value:
        return self.dequantize(b, self.quantize(b, x))


@dataclass(frozen=True)
class QdqProduct:
    """A MatMul, Gemm or Conv on uint8 inputs of a fixed range, with int8 weights by channel."""

    balance: Tensor | None
    input_range: Range
    result_range: Range | None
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
        return b.DequantizeLinear(self._in_steps(bias.array), self._product_scales, axis=0)

    def _in_steps(self, bias: Array) -> Array:
        return np.asarray(np.rint(bias / self._product_scales.astype(np.float64)), np.int32)

    @property
    def _product_scales(self) -> Array:
        return np.asarray(self.input_range.scale * self.weight_scales.array)


class Int8Conv(QdqProduct):
    """A Conv as the QLinearConv that onnxruntime would make of it, which needs no opset 13."""

    def build(self, b: Builder, reader: Reader) -> list[Value]:
        assert self.result_range
        y = self.kernel(b, reader, self.input_range.quantize(b, reader.input))
        return [self.result_range.dequantize(b, y)]

    def kernel(self, b: Builder, reader: Reader, x: Value) -> Value:
        """What is left of it within a run: from uint8 to uint8."""
        before, after = self.input_range, self.result_range
        bias = reader.bias.array if reader.bias else None
        assert after
        return b.QLinearConv(
            *(x, before.scale, before.zero_point),
            *(self.weights, self.weight_scales, np.int8(0)),
            *(after.scale, after.zero_point),
            None if bias is None else self._in_steps(bias),
            **reader.node.attributes,
        )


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
    input_range, limit = Range.of(float(low.min()), float(high.max())), 63 if portable else 127
    scales = np.maximum(np.abs(matrix).max(0) / limit, _least_scales(layer, input_range))
    weights = layer.unflattened(rounding.round_weights(matrix, scales, moments, -limit, limit))
    result_range = _result_range(layer, seen) if window.kernel else None
    return QdqProduct(
        balance, input_range, result_range, Tensor(weights), Tensor(scales), layer.output_axis
    )


def encode_conv(layer: Layer, seen: Statistics, *, portable: bool) -> Int8Conv | None:
    """A Conv for onnxruntime, unless its bias is computed."""
    if any(reader.bias and not reader.bias.constant for reader in layer.readers):
        return None
    input_range, taps = Range.of(float(seen.low.min()), float(seen.high.max())), seen.window.taps
    least = _least_scales(layer, input_range)
    rounded, scales = rounding.round_for_kernel(
        layer.matrix(), seen.moments(), taps, portable=portable, least_scales=least
    )
    weights, result_range = Tensor(layer.unflattened(rounded)), _result_range(layer, seen)
    return Int8Conv(None, input_range, result_range, weights, Tensor(scales), layer.output_axis)


def join_runs(nodes: Collection[Node]) -> None:
    """Keep in 8 bits the sums between quantized Convs, which are among the new `nodes`.

    In a residual block, `Q(x) -> Conv -> DQ -> Add(x) -> Relu -> Q`, the Add then reads `DQ(Q(x))`,
    and all that reads the Relu does so through its Q. A runtime makes one 8-bit kernel of that.
    """
    convs = [node for node in nodes if node.is_op("QLinearConv", "Conv")]
    quantizers = {node.operands[0]: node for node in map(_quantizer_before, convs) if node}
    rounded = {node.output for node in nodes if node.is_op("DequantizeLinear")}

    def in_8_bits(value: Value) -> Value:
        quantizer = quantizers[value]
        result = Builder(value.graph).DequantizeLinear(quantizer.output, *quantizer.operands[1:])
        rounded.add(result)
        return result

    for graph in dict.fromkeys(conv.graph for conv in convs):
        for add in [node for node in graph.nodes if node.is_op("Add")]:
            users, floats = add.output.users, set(add.operands) - rounded
            result = users[0].output if len(users) == 1 and users[0].is_op("Relu") else add.output
            if len(floats) < 2 and all(value in quantizers for value in (*floats, result)):
                for value in floats:
                    value.replace_uses(in_8_bits(value), [u for u in value.uses if u.node is add])
                if uses := [use for use in result.uses if not use.node.is_op("QuantizeLinear")]:
                    result.replace_uses(in_8_bits(result), uses)


def _quantizer_before(conv: Node) -> Node | None:
    node = conv.operands[0].producer
    if node and node.is_op("DequantizeLinear"):
        node = node.operands[0].producer
    is_found = node and node.is_op("QuantizeLinear") and node.operands[0].graph is conv.graph
    return node if is_found else None


def _least_scales(layer: Layer, input_range: Range) -> Array:
    """A bias is counted in steps of the product of both scales, and has to fit in 32 bits."""
    least = np.full(layer.tensor.shape[layer.output_axis], 1e-12, np.float32)
    for reader in layer.readers:
        if reader.bias and (bias := reader.bias.array) is not None and bias.shape == least.shape:
            least = np.maximum(least, np.abs(bias) / input_range.scale / 2**30)
    return least


def _result_range(layer: Layer, seen: Statistics) -> Range:
    low, high = seen.result_range
    users = (node for reader in layer.readers for node in reader.results[0].users)
    return Range.of(0 if all(node.is_op("Relu") for node in users) else low, high)
