"""One product for all the weights that read one tensor, such as those of Q, K and V."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxpass import Builder, DType, Node, RulePass, Value, op, variables
from onnxpass_passes.common.exactness import rounding_rule
from onnxpass_passes.common.layers import Layer

(x,) = variables("x")

_MAX_SIBLINGS = 16


@rounding_rule(op("MatMul", "Gemm")(x, ...), since_opset=11, keeps_zeros=True)
def merge_sibling_products(b: Builder, root: Node, x: Value) -> dict[Value, Value] | None:
    """Products of one tensor with several weights are one product and a Split."""
    users = x.users if 1 < x.user_count <= _MAX_SIBLINGS else []
    layers = [layer for node in users if node.graph is root.graph and (layer := _plain(node, x))]
    if len(layers) < 2 or layers[0].node is not root:
        return None
    widths = [layer.weight.shape[1] for layer in layers]
    weight = np.concatenate([layer.weight.array for layer in layers], axis=1)
    biases = (np.float32(0) if layer.bias is None else layer.bias.array for layer in layers)
    bias = np.concatenate(
        [np.resize(np.asarray(a), n) for a, n in zip(biases, widths, strict=True)]
    )
    if not bias.any():
        product = b.MatMul(x, weight)
    else:
        product = b.Gemm(x, weight, bias) if x.rank == 2 else b.Add(b.MatMul(x, weight), bias)
    parts = b.node("Split", product, axis=-1, split=widths, outputs=len(widths)).results
    return {layer.output: part for layer, part in zip(layers, parts, strict=True)}


def _plain(node: Node, x: Value) -> Layer | None:
    layer = Layer.starting_at(node) if node.is_op("MatMul", "Gemm") else None
    if layer is None or node.operands[0] is not x or layer.weight.dtype is not DType.FLOAT32:
        return None
    if not layer.output.user_count:  # It would stay, and be merged again and again.
        return None
    defaults = node.signature.defaults if node.signature else {}
    if node.operands[1].user_count > 1 or any(defaults[k] != v for k, v in node.attributes.items()):
        return None
    bias = layer.bias
    is_row = bias is None or (bias.constant and set(bias.constant.shape[:-1]) <= {1})
    return layer if is_row else None


@dataclass(frozen=True)
class MergeProjections(RulePass):
    """Use one product for all the weights that read one tensor, such as those of Q, K and V."""

    rules = (merge_sibling_products,)
