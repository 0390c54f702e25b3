"""Nodes with constant weights, which can take in a scaling of their input or their result."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxpass import Array, Builder, DType, Node, Tensor, Value
from onnxpass_passes.common.affine import Affine
from onnxpass_passes.common.regrouping import FLOATS, is_mild_scale, is_mild_shift, narrowed

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_PRODUCTS = ("Gemm", "MatMul")
_LAST_AXIS_NORMS = ("LayerNormalization", "RMSNormalization")


@dataclass(frozen=True)
class Layer:
    """A convolution, matrix product or normalization, with the Add that gives a MatMul its bias."""

    node: Node
    weight: Tensor
    bias: Value | None
    output: Value

    @staticmethod
    def of(node: Node | None) -> Layer | None:
        """`node` as a layer, without an Add that may follow it."""
        kinds = (*_CONVOLUTIONS, *_PRODUCTS, *_LAST_AXIS_NORMS, "InstanceNormalization")
        if node is None or not node.is_op(*kinds) or node.has_references:
            return None
        weight = node.operands[1].constant
        if weight is None or weight.dtype not in FLOATS or not weight.size:
            return None
        if node.output.dtype != weight.dtype or len(node.results) > 1:
            return None
        if node.op_type in _PRODUCTS:
            fits = len(weight.shape) == 2 and node.graph.opsets[""] >= 7
        elif node.op_type in _LAST_AXIS_NORMS:
            fits = node.output.shape is not None and weight.shape == node.output.shape[-1:]
        else:
            fits = node.output.rank is not None
        return Layer(node, weight, node.input(2), node.output) if fits else None

    @staticmethod
    def starting_at(node: Node) -> Layer | None:
        """The layer that `node` begins."""
        layer = Layer.of(node)
        if layer and node.op_type == "MatMul" and layer.output.user_count == 1:
            return layer._with_bias(layer.output.users[0]) or layer
        return layer

    @staticmethod
    def ending_at(node: Node) -> Layer | None:
        """The layer that `node` ends."""
        if not node.is_op("Add"):
            return Layer.of(node)
        products = (v.producer for v in node.operands if v.user_count == 1)
        layer = Layer.of(next((p for p in products if p and p.is_op("MatMul")), None))
        return layer._with_bias(node) if layer else None

    def absorb_after(self, b: Builder, affine: Affine) -> Value | None:
        """A layer that also applies `affine` to its result."""
        if affine.axis not in (None, self._channel_axis) or (affine.shifts and not self._can_shift):
            return None
        bias = self._bias_array()
        if bias is None:
            return None
        factor = self._spread(affine.scale, self._outputs_first) if affine.scales else None
        return self._rebuilt(b, self.node.operands[0], factor, bias * affine.scale + affine.shift)

    def absorb_before(self, b: Builder, data: Value, affine: Affine) -> Value | None:
        """A layer that applies `affine` to `data` and goes on as this one."""
        axis = -2 if self.node.get("transA") else self._channel_axis
        if not self.node.is_op(*_CONVOLUTIONS, *_PRODUCTS) or affine.axis not in (None, axis):
            return None
        bias = self._bias_array()
        if bias is None:
            return None
        if affine.shifts:
            if not (self._sees_no_border and self._can_shift):
                return None
            if not is_mild_shift(affine.shift, self.weight.dtype):
                return None
            bias = bias + self._response(affine.shift)
        factor = self._spread(affine.scale, not self._outputs_first) if affine.scales else None
        return self._rebuilt(b, data, factor, bias)

    def _with_bias(self, add: Node) -> Layer | None:
        affine = Affine.of(add) if add.is_op("Add") and add.graph is self.node.graph else None
        if affine is None or affine.source is not self.output or affine.axis not in (None, -1):
            return None
        bias = next(value for value in add.operands if value is not self.output)
        return Layer(self.node, self.weight, bias, add.output)

    @property
    def _channel_axis(self) -> int:
        is_last = self.node.op_type in (*_PRODUCTS, *_LAST_AXIS_NORMS)
        rank = self.output.rank
        return -1 if is_last or rank is None else 1 - rank

    @property
    def _outputs_first(self) -> bool:
        """Whether the weight's first axis counts output channels, and its second input channels."""
        return bool(self.node.get("transB", self.node.op_type not in ("ConvTranspose", "MatMul")))

    @property
    def _channels(self) -> int:
        shape = self.weight.shape
        return shape[0] if self._outputs_first else shape[1] * int(self.node.get("group", 1))

    @property
    def _can_shift(self) -> bool:
        """Whether there is a bias, or room for one without another node."""
        if self.node.op_type == "MatMul":
            return self.bias is not None or self.output.rank == 2
        return self.node.op_type != "RMSNormalization"

    @property
    def _sees_no_border(self) -> bool:
        """Whether each result reads a full window of the input, and so gets the whole shift."""
        node = self.node
        if node.op_type != "Conv":
            return node.op_type in _PRODUCTS
        if node.get("auto_pad").startswith("SAME"):
            return set(self.weight.shape[2:]) == {1}
        return not any(node.get("pads", ()))

    def _bias_array(self) -> Array | None:
        """What the layer adds, if that is a constant that differs by channel only."""
        if self.bias is None:
            return np.zeros(1)
        tensor = self.bias.constant
        if tensor is None or any(size != 1 for size in tensor.shape[:-1]):
            return None
        return np.asarray(tensor.array.astype(np.float64).ravel() * self.node.get("beta", 1.0))

    def _spread(self, vector: Array, along_first: bool) -> Array:
        """A vector over the channels of the weight's first or second axis, shaped to multiply."""
        shape = self.weight.shape
        if along_first or vector.size == 1:
            return vector.reshape(-1, *[1] * (len(shape) - 1))
        groups = self.node.get("group", 1)
        rows = np.repeat(vector.reshape(groups, -1), shape[0] // groups if groups > 1 else 1, 0)
        return rows.reshape(*rows.shape, *[1] * (len(shape) - 2))

    def _response(self, shift: Array) -> Array:
        """What each output channel makes of a constant input."""
        terms = self.weight.array * self._spread(shift, not self._outputs_first)
        by_channel = terms if self._outputs_first else terms.T
        sums = by_channel.reshape(self._channels, -1).sum(axis=1)
        return np.asarray(sums * self.node.get("alpha", 1.0))

    def _rebuilt(self, b: Builder, data: Value, factor: Array | None, bias: Array) -> Value | None:
        node, dtype = self.node, self.weight.dtype
        offsets = narrowed(np.broadcast_to(bias, self._channels), dtype)
        if offsets is None or (factor is not None and not is_mild_scale(factor, dtype)):
            return None
        weight: Value | Array | None = node.operands[1]
        settings: dict[str, float | None] = {"beta": None} if node.op_type == "Gemm" else {}
        if factor is not None:
            # A copy of a shared weight would grow the file, unless it is no more than a bias.
            is_shared = node.operands[1].user_count > 1 and self.weight.size > self._channels
            if not is_shared:
                weight = narrowed(self.weight.array * factor, dtype)
            elif node.op_type == "Gemm" and factor.size == 1 and dtype is DType.FLOAT32:
                settings["alpha"] = node.get("alpha") * factor.item()
            else:
                return None
        if weight is None:
            return None
        if self.bias is None and not offsets.any():
            return b.like(node, data, weight, **settings).output
        if node.op_type != "MatMul":
            return b.like(node, data, weight, offsets, **settings).output
        if data.rank == 2:
            return b.Gemm(data, weight, offsets)
        return b.Add(b.like(node, data, weight).output, offsets)
