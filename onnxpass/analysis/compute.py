"""Inference for products, windows and reductions, where onnx would lose the symbolic dims."""

from __future__ import annotations

import numpy as np

from onnxpass import dims, ops
from onnxpass.analysis.facts import (
    Facts,
    NotKnown,
    Site,
    axis_of,
    broadcast_shapes,
    infers_if_valid,
)
from onnxpass.dims import Dim
from onnxpass.ir.attributes import constant_tensor
from onnxpass.ir.types import DType, Shape
from onnxpass.ops import Trait, contrib
from onnxpass.ops.axes import NoRule
from onnxpass.ops.layers import einsum_equation


@infers_if_valid("Constant")
def _constant(site: Site) -> Facts:
    tensor = constant_tensor(site.attributes)
    if tensor is None:
        raise NotKnown
    return Facts.of_constant(tensor)


@infers_if_valid("MatMul", "MatMulInteger")
def _matmul(site: Site) -> Facts:
    a, b = site.inputs[:2]
    return Facts.of(a.dtype if site.node.is_op("MatMul") else DType.INT32, _product_shape(a, b))


def _product_shape(a: Facts, b: Facts) -> Shape:
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    return broadcast_shapes([a.shape[:-2], b.shape[:-2]]) + a.shape[-2:-1] + columns


@infers_if_valid("Gemm")
def _gemm(site: Site) -> Facts:
    a, b = site.inputs[:2]
    rows, columns = bool(site.attribute("transA")), not site.attribute("transB")
    return Facts.of(a.dtype, (a.shape[rows], b.shape[columns]))


@infers_if_valid("Einsum")
def _einsum(site: Site) -> Facts:
    try:
        equation = einsum_equation(site.attribute("equation"))
        [shape] = equation.result_shapes([facts.known_shape for facts in site.inputs], site.node)
    except NoRule:
        return Facts.of(site.inputs[0].dtype, None)
    return Facts.of(site.inputs[0].dtype, site.filled(shape))


@infers_if_valid("MatMulIntegerToFloat", "DynamicQuantizeMatMul", domain=contrib.DOMAIN)
def _quantized_matmul(site: Site) -> Facts:
    return Facts.of(site.inputs[2].dtype, _product_shape(*site.inputs[:2]))


@infers_if_valid("MatMulNBits", domain=contrib.DOMAIN)
def _low_bit_matmul(site: Site) -> Facts:
    return Facts.of(site.inputs[0].dtype, (*site.inputs[0].shape[:-1], site.attributes["N"]))


@infers_if_valid("MultiHeadAttention", domain=contrib.DOMAIN)
def _multi_head_attention(site: Site) -> Facts:
    query, _, values = site.inputs[:3]
    (batch, length, _), sizes = query.shape, values.shape
    width = sizes[2] if len(sizes) == 3 else sizes[1] * sizes[3]
    return Facts.of(query.dtype, (batch, length, width))


def _window(site: Site, kernel: list[Dim]) -> list[tuple[Dim, Dim, int, int]]:
    """For each spatial axis: the input's size, the window's span, the stride and all padding."""
    count = len(kernel)
    pads = site.ints("pads", [0] * 2 * count)
    if any(pads) and site.attribute("auto_pad") != "NOTSET":
        raise NotKnown
    dilations = site.ints("dilations", [1] * count)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    padding = [before + after for before, after in zip(pads[:count], pads[count:], strict=True)]
    strides = site.ints("strides", [1] * count)
    return list(zip(site.inputs[0].shape[2:], spans, strides, padding, strict=True))


@infers_if_valid("Conv", "ConvInteger")
def _conv(site: Site) -> Facts:
    x, weight = site.inputs[:2]
    same = site.attribute("auto_pad").startswith("SAME")
    sizes = [
        (size + stride - 1) // stride if same else (size + padding - span) // stride + 1
        for size, span, stride, padding in _window(site, list(weight.shape[2:]))
    ]
    dtype = x.dtype if site.node.op_type == "Conv" else DType.INT32
    return Facts.of(dtype, (x.shape[0], weight.shape[0], *sizes))


@infers_if_valid("ConvTranspose")
def _conv_transpose(site: Site) -> Facts:
    x, weight = site.inputs[:2]
    window = _window(site, list(weight.shape[2:]))
    extras = site.ints("output_padding", [0] * len(window))
    sizes = [
        stride * (size - 1) + extra + span - padding
        for (size, span, stride, padding), extra in zip(window, extras, strict=True)
    ]
    if "output_shape" in site.attributes:
        sizes = site.dims("output_shape")[-len(window) :]
    elif site.attribute("auto_pad").startswith("SAME"):  # Runtimes differ on small kernels.
        sizes = [site.fresh(axis) for axis in range(len(window))]
    return Facts.of(x.dtype, (x.shape[0], weight.shape[1] * site.attribute("group"), *sizes))


@infers_if_valid("MaxPool", "AveragePool", "LpPool")
def _pool(site: Site) -> list[Facts]:
    x, is_same = site.inputs[0], site.attribute("auto_pad").startswith("SAME")
    sizes: list[Dim] = []
    for size, span, stride, padding in _window(site, site.dims("kernel_shape")):
        # Runtimes differ on a last window that starts in the padding, and on one that does not
        # fit at all, where C++ rounds a negative quotient up.
        slack = size + padding - span
        plain = not site.attribute("ceil_mode") and not is_same
        if plain and (stride == 1 or dims.known_le(0, slack)):
            sizes.append(slack // stride + 1)
        elif isinstance(slack, int) and slack >= 0 and not padding and dims.known_le(stride, span):
            is_dilated = set(site.ints("dilations")) - {1}
            if is_same and is_dilated:  # onnxruntime pads as if the window were not dilated.
                sizes.append(site.fresh(len(sizes)))
            else:
                sizes.append(((size if is_same else slack + stride) + stride - 1) // stride)
        else:
            sizes.append(site.fresh(len(sizes)))
    shape = (*x.shape[:2], *sizes)
    return [Facts.of(x.dtype, shape), Facts.of(DType.INT64, shape)]


@infers_if_valid("Resize", "Upsample")
def _resize(site: Site) -> Facts:
    x, scales = site.inputs[0], site.operand("scales")
    shape = list(x.shape)
    axes = site.ints("axes", range(len(shape)))
    if site.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NotKnown
    if sizes := site.dims("sizes"):
        for axis, size in zip(axes, sizes, strict=True):
            shape[axis] = size
        return Facts.of(x.dtype, shape)
    if scales is None or scales.tensor is None:
        raise NotKnown
    cropped = site.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    for axis, scale in zip(axes, scales.tensor.array, strict=True):
        size = shape[axis]
        if cropped:
            shape[axis] = site.fresh(axis)
        elif scale == int(scale):
            shape[axis] = size * int(scale)
        elif isinstance(size, int) and int(np.float32(size) * scale) == int(size * float(scale)):
            shape[axis] = int(size * float(scale))
        else:
            shape[axis] = site.fresh(axis)
    return Facts.of(x.dtype, shape)


@infers_if_valid(*ops.named(Trait.REDUCING))
def _reduce(site: Site) -> Facts:
    x, keep = site.inputs[0], site.attribute("keepdims")
    axes = tuple(axis_of(axis, len(x.shape)) for axis in site.ints("axes"))
    if not axes and not site.attribute("noop_with_empty_axes"):
        axes = tuple(range(len(x.shape)))
    if site.node.op_type == "ReduceProd" and x.contents is not None and x.contents.size:
        products = np.asarray(np.prod(x.contents, axes, keepdims=bool(keep)), object)
        if all(isinstance(dim, dims.Sym) or abs(dim) <= dims.MAX_SIZE for dim in products.flat):
            return Facts.holding(x.dtype, products)
    kept = (axis for axis in range(len(x.shape)) if keep or axis not in axes)
    return Facts.of(x.dtype, [1 if axis in axes else x.shape[axis] for axis in kept])


@infers_if_valid("TopK")
def _top_k(site: Site) -> list[Facts]:
    shape = list(site.inputs[0].shape)
    [k] = [site.attributes["k"]] if "k" in site.attributes else site.dims("K")
    shape[axis_of(site.attribute("axis"), len(shape))] = k
    return [Facts.of(site.inputs[0].dtype, shape), Facts.of(DType.INT64, shape)]


@infers_if_valid("NonZero")
def _nonzero(site: Site) -> Facts:
    # For a scalar, onnx gives no rows and onnxruntime gives one.
    return Facts.of(DType.INT64, (len(site.inputs[0].shape) or site.fresh(0), site.fresh(1)))
