"""Matrix products with their biases and transposes, as one Gemm."""

from __future__ import annotations

from onnxpass import Builder, Node, Value, op, variables
from onnxpass_passes.common.exactness import rounding_rule
from onnxpass_passes.common.regrouping import FLOATS

left, right, bias, x = variables("left right bias x")
swapped = op.Transpose(x, perm=(1, 0))


@rounding_rule(
    op("MatMul", "Gemm")(left, right, ...).named("product") + bias, since_opset=7, keeps_zeros=True
)
def fuse_bias_into_gemm(
    b: Builder, product: Node, left: Value, right: Value, bias: Value
) -> Value | None:
    """A product of two matrices plus a bias is a Gemm."""
    if product.input(2) or not _are_matrices(left, right) or bias is product.output:
        return None
    shape, widths = product.output.shape, bias.shape
    # An Add may also widen the product, which Gemm does not do.
    if shape is None or widths is None or len(widths) > len(shape):
        return None
    if any(width not in (1, size) for width, size in zip(widths[::-1], shape[::-1], strict=False)):
        return None
    return b.Gemm(left, right, bias, **{**product.attributes, "beta": None})


@rounding_rule(
    op("MatMul", "Gemm")(swapped, right, ...) | op("MatMul", "Gemm")(left, swapped, ...),
    keeps_zeros=True,
)
def fuse_transpose_into_gemm(b: Builder, root: Node, x: Value, left: Value | None) -> Value | None:
    """Gemm reads a matrix transposed at no cost."""
    inputs = root.operands
    # Until opset 11 a Gemm needs a bias.
    if not _are_matrices(*inputs[:2]) or (root.op_type == "MatMul" and b.opset < 11):
        return None
    slot, flag = (0, "transA") if left is None else (1, "transB")
    inputs[slot] = x
    return b.Gemm(*inputs, **{**root.attributes, flag: 0 if root.get(flag) else 1})


def _are_matrices(*values: Value) -> bool:
    # onnxruntime has no Gemm for integers, and fuses a quantized MatMul in ways of its own.
    return all(
        value.rank == 2
        and value.dtype in FLOATS
        and not (value.producer and value.producer.op_type == "DequantizeLinear")
        for value in values
    )


RULES = (fuse_bias_into_gemm, fuse_transpose_into_gemm)
