"""Dense layers as 1x1 convolutions, whose blocked kernel streams weights faster than Gemm's."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxpass import (
    Array,
    Builder,
    Context,
    Dim,
    DType,
    Graph,
    Model,
    Pass,
    Value,
    ops,
    remove_if_unused,
)
from onnxpass.ops import Trait
from onnxpass_passes.common.exactness import Exactness
from onnxpass_passes.common.layers import Layer
from onnxpass_passes.common.shapes import known_shape
from onnxpass_passes.speed.transformer.tokens import FlattenTokens

_FEWEST_CHANNELS = 64
_ALIGNMENT = 4
"""The runtime blocks only a Conv whose input channels are a multiple of this."""
_MAX_STEPS = 8


@dataclass(frozen=True)
class DenseAsConvolution(Pass):
    """Run products with a weight as 1x1 Convs, on an image whose pixels are the tokens."""

    def run(self, model: Model, context: Context) -> None:
        if model.opset < 11:
            return
        context.run(FlattenTokens())
        for scope in list(model.graph.scopes()):
            _Converter(scope).run()


class _Converter:
    def __init__(self, graph: Graph) -> None:
        self._b = Builder(graph)
        self._widths: dict[Dim, Value] = {}
        self._packed: dict[Value, Value] = {}
        self._results: dict[Value, tuple[Value, Dim]] = {}
        """For each converted layer's rows: the image that they come from, and their number."""

    def run(self) -> None:
        exactness = Exactness()
        layers = [
            layer
            for layer in filter(None, map(Layer.starting_at, self._b.graph.nodes))
            if _fits(layer) and not exactness.blurs(layer.output, None, keeps_zeros=True)
        ]
        # The counts are read first, because inference cannot follow them through an image.
        counted = [(layer, known_shape(layer.output)[0]) for layer in layers]
        for layer, count in counted:
            self._convert(layer, count)
        remove_if_unused([*(layer.output for layer, _ in counted), *self._results])

    def _convert(self, layer: Layer, count: Dim) -> None:
        b, (x, weight) = self._b, layer.node.operands[:2]
        inputs, outputs = _channels(layer)
        filters = weight if layer.node.get("transB") else b.Transpose(weight, perm=[1, 0])
        bias = _bias_row(layer, outputs)
        is_chained = self._follows_layer(x, count)
        image = self._lifted(x) if is_chained else self._image_of(x, count, inputs)
        result = b.Conv(image, b.Unsqueeze(filters, axes=[2, 3]), bias)
        rows = b.Reshape(b.Transpose(result, perm=[0, 2, 3, 1]), [-1, outputs])
        self._results[rows] = result, count
        if layer.bias and bias is None:  # A residual may have been replaced since it was seen.
            rows = b.Add(rows, layer.node.input(2) or layer.bias)
        rows.name = layer.output.name
        layer.output.replace_uses(rows)

    def _image_of(self, rows: Value, count: Dim, channels: int) -> Value:
        """One line of pixels. A Conv refuses an empty line, so no rows make an empty batch."""
        b = self._b
        if count not in self._widths:
            size = b.Gather(b.Shape(rows), [0])
            self._widths[count] = b.Where(b.Equal(size, 0), 1, size)
        if rows not in self._packed:
            target = b.Concat([-1, 1], self._widths[count], [channels], axis=0)
            self._packed[rows] = b.Transpose(b.Reshape(rows, target), perm=[0, 3, 1, 2])
        return self._packed[rows]

    def _follows_layer(self, rows: Value, count: Dim, steps: int = _MAX_STEPS) -> bool:
        """Whether only activations and gates lie between converted layers and `rows`."""
        if rows in self._results:
            return self._results[rows][1] == count
        node = rows.producer
        if not (steps and node and ops.has(node, Trait.ELEMENTWISE) and rows.user_count == 1):
            return False
        data = [value for value in node.operands if not _is_number(value)]
        return bool(data) and all(self._follows_layer(v, count, steps - 1) for v in data)

    def _lifted(self, rows: Value | None) -> Value | None:
        if rows in self._results:
            return self._results[rows][0]
        if rows is None or rows.producer is None or _is_number(rows):
            return rows
        return self._b.like(rows.producer, *map(self._lifted, rows.producer.inputs)).output


def _fits(layer: Layer) -> bool:
    node = layer.node
    if not node.is_op("Gemm", "MatMul") or layer.weight.dtype is not DType.FLOAT32:
        return False
    if node.get("transA") or node.get("alpha", 1) != 1 or node.get("beta", 1) != 1:
        return False
    if node.operands[0].rank != 2 or layer.output.rank != 2:
        return False
    inputs, outputs = _channels(layer)
    return min(inputs, outputs) >= _FEWEST_CHANNELS and inputs % _ALIGNMENT == 0


def _channels(layer: Layer) -> tuple[int, int]:
    """The layer's inputs and outputs."""
    first, second = layer.weight.shape
    return (second, first) if layer.node.get("transB") else (first, second)


def _bias_row(layer: Layer, outputs: int) -> Array | None:
    """The bias, if it is the same constant for every row. A Gemm may add a residual instead."""
    array = layer.bias.array if layer.bias else None
    return None if array is None or set(array.shape[:-1]) - {1} else np.resize(array, outputs)


def _is_number(value: Value) -> bool:
    return value.shape in ((), (1,))
