"""Decompositions of dense, pooling and recurrent layers."""

from __future__ import annotations

import numpy as np

from onnxpass import Builder, Node, Replacement, Value, op, rule
from onnxpass_passes.legalize import building
from onnxpass_passes.legalize.building import transposed
from onnxpass_passes.legalize.decompositions.declaring import decomposition
from onnxpass_passes.legalize.decompositions.separable import (
    MAX_PROBED,
    neighbours,
    probed,
    weighted_sum,
)

_MAX_WINDOW = 64


@decomposition("Gemm")
def gemm_by_matmul(b: Builder, root: Node) -> Value | None:
    """Gemm -> MatMul and Add."""
    left, right, *addend = root.operands
    alpha, beta = root.get("alpha"), root.get("beta")
    if left.rank is None or not (left.dtype.is_float or {alpha, beta} <= {0, 1}):
        return None
    if root.get("transA") and left.rank > 1:
        left = transposed(b, left, [*range(left.rank - 2), left.rank - 1, left.rank - 2])
    y = b.MatMul(left, transposed(b, right, [1, 0]) if root.get("transB") else right)
    y = y if alpha == 1 else b.Mul(y, alpha)
    if not addend or beta == 0:
        return y
    return b.Add(y, addend[0] if beta == 1 else b.Mul(addend[0], beta))


@decomposition("GlobalAveragePool", "GlobalMaxPool")
def global_pool_by_reduction(b: Builder, root: Node) -> Value | None:
    """A global pool -> a reduction over the spatial axes."""
    [x] = root.operands
    if x.rank is None or x.rank < 3:
        return None
    reduction = "ReduceMax" if root.is_op("GlobalMaxPool") else "ReduceMean"
    return b.op(reduction, x, axes=list(range(2, x.rank)))


@decomposition("AveragePool", "LpPool", "MaxPool", since_opset=10)
def pool_without_ceil_mode(b: Builder, root: Node) -> Node | None:
    """A pool with ceil_mode, over axes of fixed size -> one with more padding at their ends."""
    [x], kernel = root.operands, root.get("kernel_shape")
    sizes, count = building.fixed(x.shape and x.shape[2:]), len(kernel)
    if not root.get("ceil_mode") or not sizes or root.get("auto_pad") != "NOTSET":
        return None
    strides, dilations = (root.get(name) or (1,) * count for name in ("strides", "dilations"))
    old = root.get("pads") or (0,) * 2 * count
    pads = list(old)
    for axis, size in enumerate(sizes):
        window, stride = (kernel[axis] - 1) * dilations[axis] + 1, strides[axis]
        last_start = -(-(size + old[axis] + old[count + axis] - window) // stride) * stride
        if last_start >= size + old[axis]:
            last_start -= stride
        pads[count + axis] = max(last_start + window - size - old[axis], old[count + axis])
        if pads[count + axis] >= kernel[axis]:
            return None
    # The new padding must not count in an average.
    counts_padding = root.get("count_include_pad") and pads != list(old)
    if counts_padding and any(old):
        return None
    changes = {"count_include_pad": 0} if counts_padding else {}
    return b.like(root, x, ceil_mode=None, pads=pads, **changes)


@decomposition("AveragePool", "LpPool", "MaxPool")
def pool_by_gather(b: Builder, root: Node) -> list[Value] | None:
    """A pool with any options, over axes of fixed size -> Gathers of its windows, axis by axis."""
    [y], power = root.operands, root.get("p", 1)
    sizes = building.fixed(y.shape and y.shape[2:])
    if not sizes or max(sizes) > MAX_PROBED or max(root.get("kernel_shape")) > _MAX_WINDOW:
        return None
    y = b.Pow(b.Abs(y), power) if root.is_op("LpPool") else y
    for axis, size in enumerate(sizes):
        settings = {
            name: value[axis :: len(sizes)] if isinstance(value, tuple) else value
            for name, value in root.attributes.items()
        }
        table = probed(root, np.eye(size)[:, None], **settings)
        if table is None or not table.any(axis=0).all() or table.min(initial=0) < 0:
            return None  # A window lies wholly in the padding.
        if root.is_op("MaxPool"):
            y = b.Max(*(part for part, _ in neighbours(b, y, table[:, 0], axis + 2)))
        else:
            y = weighted_sum(b, y, table[:, 0], axis + 2)
    return [b.Pow(y, 1 / power) if root.is_op("LpPool") else y]


@rule(op.any, since_opset=14)
def recur_with_time_first(b: Builder, root: Node) -> Replacement:
    """An RNN, GRU or LSTM with layout=1 -> one with time as the first axis, between Transposes."""
    if not (root.is_op("GRU", "LSTM", "RNN") and root.get("layout")):
        return None
    swapped = {"X", "initial_h", "initial_c"}
    names = root.signature.input_names if root.signature else ()
    inputs = [
        transposed(b, value, [1, 0, 2]) if value and name in swapped else value
        for name, value in zip(names, root.inputs, strict=False)
    ]
    steps, *states = b.like(root, *inputs, layout=None).results
    return [b.Transpose(steps, perm=[2, 0, 1, 3]), *(transposed(b, s, [1, 0, 2]) for s in states)]


RULES = (
    gemm_by_matmul,
    global_pool_by_reduction,
    pool_without_ceil_mode,
    pool_by_gather,
    recur_with_time_first,
)
