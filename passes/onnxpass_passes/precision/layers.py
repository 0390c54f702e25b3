"""What can be quantized: each large float weight, with the nodes that read it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from onnxpass import Array, Builder, DType, Model, Node, Tensor, Value, remove_if_unused
from onnxpass_passes.common import layers as float_layers

_FEWEST_WEIGHTS = 256
_NAME_SEARCH_DEPTH = 4
_END = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Window:
    """Which pixels each result of a Conv reads. A MatMul's window has no axes."""

    kernel: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()

    @staticmethod
    def of(conv: Node, kernel: tuple[int, ...]) -> Window | None:
        """The window of a Conv, unless its padding depends on a size that is not known."""
        rank = len(kernel)
        strides, dilations = (conv.get(name, (1,) * rank) for name in ("strides", "dilations"))
        auto_pad, shape = conv.get("auto_pad"), conv.operands[0].shape
        if not auto_pad.startswith("SAME"):
            pads = conv.get("pads", (0, 0) * rank) if auto_pad == "NOTSET" else (0, 0) * rank
            return Window(kernel, strides, dilations, pads)
        totals = []
        for axis, (taps, stride, dilation) in enumerate(
            zip(kernel, strides, dilations, strict=True)
        ):
            size = 1 if stride == 1 else shape and shape[2 + axis]
            if not isinstance(size, int):
                return None
            totals.append(max((taps - 1) * dilation - (size - 1) % stride, 0))
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = (*less, *more) if auto_pad == "SAME_UPPER" else (*more, *less)
        return Window(kernel, strides, dilations, pads)

    @property
    def taps(self) -> int:
        """The number of pixels that one result reads."""
        return math.prod(self.kernel)

    def patches(self, b: Builder, x: Value, padding: Value | np.generic, first_axis: int) -> Value:
        """For each result, the pixels that it reads, side by side on the last axis (im2col).

        `x` has its channels last, and its spatial axes from `first_axis` on.
        """
        rank, outer = len(self.kernel), [0] * first_axis
        if any(self.pads):
            x = b.Pad(x, [*outer, *self.pads[:rank], 0, *outer, *self.pads[rank:], 0], padding)
        for axis in reversed(range(rank)):
            stride, dilation = self.strides[axis], self.dilations[axis]
            span = (self.kernel[axis] - 1) * dilation
            if span or stride > 1:
                taps = [
                    b.Slice(x, [start], [start - span or _END], [first_axis + axis], [stride])
                    for start in range(0, span + 1, dilation)
                ]
                x = b.Concat(*taps, axis=-1) if span else taps[0]
        return x

    def channels_last(self, x: Array) -> Array:
        """A layer's input with its channels on the last axis."""
        return np.moveaxis(x, 1, -1) if self.kernel else np.atleast_2d(x)


@dataclass(frozen=True)
class Reader:
    """A node that reads a layer's weight. A MatMul includes the Add of its bias."""

    node: Node
    bias: Value | None
    results: Sequence[Value]

    @staticmethod
    def of(node: Node) -> Reader:
        """The reader that starts at `node`."""
        found = float_layers.Layer.starting_at(node)
        if found is None or not node.is_op("MatMul", "Gemm", "Conv"):
            return Reader(node, None, node.results)
        return Reader(node, found.bias, [found.output])

    @property
    def input(self) -> Value:
        """What a product multiplies by the weight."""
        return self.node.operands[0]

    def copy(self, b: Builder, *inputs: Value | None) -> list[Value]:
        """Add the same computation on other operands, and return its results."""
        results = b.like(self.node, *inputs).results
        return (
            [b.Add(results[0], self.bias)] if self.bias and self.node.is_op("MatMul") else results
        )


@dataclass(frozen=True, eq=False)
class Layer:
    """A weight and its readers. They are quantized together, so a shared weight stays shared."""

    name: str
    place: int
    """Its number in the order of the graph."""
    weight: Value
    tensor: Tensor
    output_axis: int
    """The weight's axis along which each place gets a scale of its own."""
    window: Window | None
    """Set if all the readers are the same MatMul, Gemm or ungrouped Conv: a *product*."""

    @property
    def readers(self) -> list[Reader]:
        """The readers as they are now, which replacing another layer may have changed."""
        return [Reader.of(node) for node in self.weight.users]

    @property
    def op(self) -> str:
        """That of the first reader."""
        return self.weight.users[0].op_type

    @property
    def is_table(self) -> bool:
        """Whether the weight is a matrix of which rows are only looked up."""
        return len(self.tensor.shape) == 2 and all(
            node.is_op("Gather") and node.get("axis") in (0, -2) for node in self.weight.users
        )

    @property
    def channels(self) -> int:
        """The number of input channels of a product."""
        assert self.window
        return self.tensor.size // self.tensor.shape[self.output_axis] // self.window.taps

    def matrix(self) -> Array:
        """The weight with a column for each output, and a row for each tap of each channel."""
        array = np.moveaxis(self.tensor.array, self.output_axis, -1)
        return np.ascontiguousarray(array.reshape(-1, array.shape[-1]))

    def unflattened(self, matrix: Array) -> Array:
        """The inverse of `matrix`."""
        shape = list(self.tensor.shape)
        shape.append(shape.pop(self.output_axis))
        return np.moveaxis(matrix.reshape(shape), -1, self.output_axis)


class Encoding(Protocol):
    """A layer's weight in low precision, and how to compute with it."""

    def build(self, b: Builder, reader: Reader) -> list[Value]:
        """Add the nodes that stand for one reader, and return its new results."""


def find_layers(model: Model) -> list[Layer]:
    """The layers of the main graph and its subgraphs, in the order of their first readers."""
    weights = dict.fromkeys(
        value for node in model.graph.walk() for value in node.operands if _is_weight(value)
    )
    layers, seen = list[Layer](), Counter[str]()
    for weight in weights:
        nodes, tensor = weight.users, weight.constant
        assert tensor
        label = _label(nodes[0], weight)
        seen[label] += 1
        name = label if seen[label] == 1 else f"{label}#{seen[label]}"
        forms = {(_output_axis(node, weight), _window(node, weight)) for node in nodes}
        axis, window = forms.pop() if len(forms) == 1 else (min(a for a, _ in forms), None)
        layers.append(Layer(name, len(layers), weight, tensor, axis, window))
    return layers


def replace_layers(encodings: Mapping[Layer, Encoding]) -> None:
    """Rewrite these layers in their model. Each reader gets its own copy of the constants."""
    for layer in last_first(encodings):
        for reader in layer.readers:
            results = encodings[layer].build(Builder(reader.node.graph), reader)
            for old, new in zip(reader.results, results, strict=True):
                new.name = old.name
                old.replace_uses(new)
            remove_if_unused(reader.results)


def last_first(layers: Iterable[Layer]) -> list[Layer]:
    """The order to rewrite in: a rewrite makes inference forget only what comes after it."""
    return sorted(layers, key=lambda layer: -layer.place)


def _label(reader: Node, weight: Value) -> str:
    """The reader's name. One that a pass has made has none, so a named node after it serves."""
    node = reader
    for _ in range(_NAME_SEARCH_DEPTH):
        if node.name:
            return node.name if node is reader else f"{reader.op_type} before {node.name}"
        if not node.results or not node.output.users:
            break
        node = node.output.users[0]
    return weight.name


def _is_weight(value: Value) -> bool:
    tensor = value.constant
    if tensor is None or tensor.dtype is not DType.FLOAT32 or tensor.size < _FEWEST_WEIGHTS:
        return False
    if max(tensor.shape) == tensor.size:  # A bias or a scale, which a scale for each would double.
        return False
    if any(node.is_return or node.bodies or node.is_op("QuantizeLinear") for node in value.users):
        return False
    # An attention mask holds huge numbers, beside which all the others would round to 0.
    return bool(np.abs(tensor.array).max() < 1e30)


def _output_axis(node: Node, weight: Value) -> int:
    assert weight.rank
    if node.is_op("Gather"):
        return int(node.get("axis")) % weight.rank
    if node.input(1) is weight and node.is_op("Conv", "ConvTranspose", "MatMul", "Gemm"):
        if node.is_op("Conv") or node.get("transB"):
            return 0
        return weight.rank - 1 if node.is_op("MatMul") else 1
    return weight.rank - 2


def _window(node: Node, weight: Value) -> Window | None:
    found = float_layers.Layer.of(node)
    if found is None or node.inputs.count(weight) > 1 or node.input(1) is not weight:
        return None
    if node.is_op("Conv") and node.get("group") == 1:
        return Window.of(node, found.weight.shape[2:])
    is_plain = not node.get("transA") and node.get("alpha", 1) == node.get("beta", 1) == 1
    return Window() if node.is_op("MatMul", "Gemm") and is_plain else None
