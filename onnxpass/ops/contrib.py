"""onnxruntime's own ops: those that our passes add, and those that its tools leave in models."""

from __future__ import annotations

import functools

from onnxpass.ir.graph import Node
from onnxpass.ir.types import DType
from onnxpass.ops import table
from onnxpass.ops.axes import AxisRule, Equation, NoRule, shape_of
from onnxpass.ops.layers import layer_normalization, product
from onnxpass.ops.table import NO_TRAITS, Trait

DOMAIN = "com.microsoft"

declare = functools.partial(table.declare, domain=DOMAIN)


def _with_bias(node: Node) -> Trait:
    return Trait.UNARY | Trait.ELEMENTWISE if node.input(1) else NO_TRAITS


def _multi_head_attention(node: Node) -> AxisRule:
    if len(node.results) > 1 or node.input(4) or any(node.inputs[6:]):
        raise NoRule
    kv = "bk_" if len(shape_of(node.input(1))) == 3 else "b_k_"
    causal = "q" if node.get("unidirectional") else ""
    return Equation(f"bq_,{kv},{kv},,,b_qk->bq_", positional=causal, broadcasts=[5])(node)


def _rotary_embedding(node: Node) -> AxisRule:
    x = "bhs_" if len(shape_of(node.input(0))) == 4 else "bs_"
    return Equation(f"{x},bs->{x}")(node)


def _dynamic_product(node: Node) -> AxisRule:
    """One scale is worked out for all of the first operand, which ties its rows together."""
    rows = _rows(node)
    return Equation(f"{rows}k,kn,n,n,n->{rows}n", mixed=rows, broadcasts=[2, 3])(node)


def _integer_product(node: Node) -> AxisRule:
    if shape_of(node.input(2)) in ((), (1,)):
        return product(node, 1, {3: "n", 5: "n", 6: "n"})
    # A scale for each row has the first operand's shape, with a 1 for the summed axis.
    rows = _rows(node)
    return Equation(f"{rows}k,kn,{rows}_,n,,n,n->{rows}n", broadcasts=[3, 5])(node)


def _rows(node: Node) -> str:
    """A letter for each axis of the first operand but the last."""
    return "abcdefgh"[: max(len(shape_of(node.input(0))) - 1, 0)]


def _quantized_table(node: Node) -> AxisRule:
    if node.get("gather_axis", 0) or len(shape_of(node.input(0))) != 2:
        raise NoRule
    return Equation("v_,...,v_->..._", positional="v")(node)


declare("Gelu", "QuickGelu", traits=Trait.UNARY | Trait.MASKING)
declare("FastGelu", traits=Trait.UNARY | Trait.MASKING, axes="...c,c->...c", lacks=_with_bias)
declare("BiasGelu", traits=Trait.MASKING, axes="...c,c->...c")
declare("SkipLayerNormalization", axes="bsc,bsc,c,c,c->bsc,bs_,bs_,bsc", mixed="c")
declare("MultiHeadAttention", axes=_multi_head_attention)
declare("RotaryEmbedding", axes=_rotary_embedding)
declare("GatherBlockQuantized", axes=_quantized_table, dtype=DType.FLOAT32)
declare("MatMulNBits", axes="...k->..._")
declare("DynamicQuantizeMatMul", traits=Trait.STEP, axes=_dynamic_product)
declare("MatMulIntegerToFloat", axes=_integer_product, dtype=DType.FLOAT32)

# This one is in the standard domain, although onnx has no schema for it.
table.declare("SimplifiedLayerNormalization", axes=layer_normalization)
