"""Weights that are stored in 16, 8 or 4 bits, while all arithmetic stays as precise as it was."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxpass import Array, Builder, DType, Tensor, Value
from onnxpass_passes.precision import rounding
from onnxpass_passes.precision.calibration import Statistics
from onnxpass_passes.precision.int8 import CONTRIB
from onnxpass_passes.precision.layers import Layer, Reader

_BLOCK = 32
_NEWER_QDQ_OPSET = 21
"""From here on, DequantizeLinear takes blocks, int4 and int16."""


@dataclass(frozen=True)
class StoredWeight:
    """Integers in place of the tensor `original`."""

    original: Tensor
    integers: Tensor
    scales: Tensor

    @property
    def nbytes(self) -> int:
        """What it takes in the file."""
        return self.integers.nbytes + self.scales.nbytes

    def build(self, b: Builder, reader: Reader) -> list[Value]:
        weight = self._as_floats(b)
        inputs = (weight if v and v.constant is self.original else v for v in reader.node.inputs)
        return reader.copy(b, *inputs)

    def _as_floats(self, b: Builder) -> Value:
        # onnxruntime folds this as it loads the model, but would run a DequantizeLinear each time.
        return b.Mul(b.Cast(self.integers, to=DType.FLOAT32), self.scales)


@dataclass(frozen=True)
class _Dequantized(StoredWeight):
    axis: int
    block_size: int | None = None

    def _as_floats(self, b: Builder) -> Value:
        settings = {"axis": self.axis, "block_size": self.block_size}
        # onnxruntime fails to load this in a subgraph if the constants lie outside it.
        tensors = self.integers, self.scales
        inputs = (b.graph.add_source("quantized", initializer=tensor) for tensor in tensors)
        return b.DequantizeLinear(*inputs, **settings)


class _Table(StoredWeight):
    def build(self, b: Builder, reader: Reader) -> list[Value]:
        indices = reader.node.operands[1]
        rows = b.Cast(b.Gather(self.integers, indices), to=DType.FLOAT32)
        return [b.Mul(rows, b.Gather(self.scales, indices))]


class _Int4Table(StoredWeight):
    def build(self, b: Builder, reader: Reader) -> list[Value]:
        inputs = self.integers, reader.node.operands[1], self.scales
        settings = {"bits": 4, "block_size": _BLOCK, "gather_axis": 0, "quantize_axis": 1}
        return [b.op("GatherBlockQuantized", *inputs, domain=CONTRIB, **settings)]


class _Int4Product(StoredWeight):
    def build(self, b: Builder, reader: Reader) -> list[Value]:
        outputs = self.integers.shape[0]
        sizes = {"K": self.original.size // outputs, "N": outputs, "block_size": _BLOCK}
        inputs = reader.input, self.integers, self.scales
        y = b.op("MatMulNBits", *inputs, domain=CONTRIB, bits=4, accuracy_level=4, **sizes)
        return [b.Add(y, reader.bias) if reader.bias else y]


def encode_int8(layer: Layer, seen: Statistics | None, *, standard: bool) -> StoredWeight:
    """Any weight in int8, with a scale for each output channel."""
    matrix = layer.matrix()
    scales = rounding.positive(np.abs(matrix).max(0) / 127)
    rounded = rounding.round_weights(matrix, scales, seen.moments() if seen else None, -127, 127)
    return _by_channel(layer, rounded, scales, standard=standard)


def encode_int16(layer: Layer, seen: Statistics | None, *, standard: bool) -> StoredWeight | None:
    """For a weight that int8 harms too much. It is as small as float16, and finer."""
    if standard and layer.weight.graph.opsets[""] < _NEWER_QDQ_OPSET:
        return None
    matrix = layer.matrix()
    scales = rounding.positive(np.abs(matrix).max(0) / np.iinfo(np.int16).max)
    return _by_channel(layer, np.rint(matrix / scales).astype(np.int16), scales, standard=standard)


def _by_channel(layer: Layer, rounded: Array, scales: Array, *, standard: bool) -> StoredWeight:
    integers = Tensor(layer.unflattened(rounded))
    if standard and not layer.is_table:
        return _Dequantized(layer.tensor, integers, Tensor(scales), layer.output_axis)
    trailing = [1] * (len(integers.shape) - 1 - layer.output_axis)
    kind = _Table if layer.is_table else StoredWeight
    return kind(layer.tensor, integers, Tensor(scales.reshape(-1, *trailing)))


def encode_int4(layer: Layer, seen: Statistics | None, *, standard: bool) -> StoredWeight | None:
    """A table or the matrix of a MatMul or Gemm in 4 bits, with a scale for each block of 32."""
    is_matrix = layer.is_table or (layer.window and not layer.window.kernel)
    outputs = layer.tensor.shape[layer.output_axis]
    if not is_matrix or layer.tensor.size // outputs % _BLOCK:
        return None
    if standard and layer.weight.graph.opsets[""] < _NEWER_QDQ_OPSET:
        return None
    matrix = layer.matrix()
    blocks = matrix.reshape(-1, _BLOCK, outputs)
    # The largest magnitude becomes -8, whatever its sign, so that all 16 steps are of use.
    highs, lows = blocks.max(1), blocks.min(1)
    scales = rounding.positive(np.maximum(highs, -lows) / 8) * np.where(
        highs > -lows, -1, 1
    ).astype(np.float32)
    row_scales = np.repeat(scales, _BLOCK, axis=0)
    rounded = rounding.round_weights(matrix, row_scales, seen.moments() if seen else None, -8, 7)

    if standard:
        integers = Tensor(layer.unflattened(rounded).astype(DType.INT4.numpy))
        scales = np.moveaxis(scales, -1, layer.output_axis)
        return _Dequantized(layer.tensor, integers, Tensor(scales), 1 - layer.output_axis, _BLOCK)
    nibbles = (rounded.T + 8).astype(np.uint8)
    packed = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    if layer.is_table:
        return _Int4Table(layer.tensor, Tensor(packed), Tensor(scales.T))
    packed = packed.reshape(outputs, -1, _BLOCK // 2)
    return _Int4Product(layer.tensor, Tensor(packed), Tensor(scales.T))
