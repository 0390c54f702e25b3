"""Inference for products, windows and reductions, where onnx would lose the symbolic dims."""

from __future__ import annotations

import numpy as np

from onnxpass import dims
from onnxpass.analysis.facts import Facts, NotKnown, Site, axis_of, broadcast_shapes, infers
from onnxpass.dims import Dim
from onnxpass.ir.attributes import constant_tensor
from onnxpass.ir.types import DType


@infers("Constant")
def _constant(site: Site) -> Facts:
    tensor = constant_tensor(site.attributes)
    if tensor is None:
        raise NotKnown
    return Facts.of_constant(tensor)


@infers("MatMul", "MatMulInteger")
def _matmul(site: Site) -> Facts:
    a, b = site.inputs[:2]
    dtype = a.dtype if site.node.op_type == "MatMul" else DType.INT32
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    return Facts.of(
        dtype, broadcast_shapes([a.shape[:-2], b.shape[:-2]]) + a.shape[-2:-1] + columns
    )


@infers("Gemm")
def _gemm(site: Site) -> Facts:
    a, b = site.inputs[:2]
    rows, columns = bool(site.attribute("transA")), not site.attribute("transB")
    return Facts.of(a.dtype, (a.shape[rows], b.shape[columns]))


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


@infers("Conv", "ConvInteger")
def _conv(site: Site) -> Facts:
    x, weight = site.inputs[:2]
    same = site.attribute("auto_pad").startswith("SAME")
    sizes = [
        (size + stride - 1) // stride if same else (size + padding - span) // stride + 1
        for size, span, stride, padding in _window(site, list(weight.shape[2:]))
    ]
    dtype = x.dtype if site.node.op_type == "Conv" else DType.INT32
    return Facts.of(dtype, (x.shape[0], weight.shape[0], *sizes))


@infers("ConvTranspose")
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


@infers("MaxPool", "AveragePool", "LpPool")
def _pool(site: Site) -> list[Facts]:
    x = site.inputs[0]
    sizes: list[Dim] = []
    for size, span, stride, padding in _window(site, site.dims("kernel_shape")):
        # Runtimes differ on a last window that starts in the padding, and on one that does not
        # fit at all, where C++ rounds a negative quotient up.
        slack = size + padding - span
        plain = not site.attribute("ceil_mode") and not site.attribute("auto_pad").startswith(
            "SAME"
        )
        if plain and (stride == 1 or dims.known_le(0, slack)):
            sizes.append(slack // stride + 1)
        elif isinstance(slack, int) and slack >= 0 and not padding and dims.known_le(stride, span):
            if site.attribute("auto_pad") != "NOTSET":
                raise NotKnown
            sizes.append((slack + stride - 1) // stride + 1)
        else:
            sizes.append(site.fresh(len(sizes)))
    shape = (*x.shape[:2], *sizes)
    return [Facts.of(x.dtype, shape), Facts.of(DType.INT64, shape)]


@infers("Resize", "Upsample")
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


@infers(
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean"),
    *("ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
)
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


@infers("NonZero")
def _nonzero(site: Site) -> Facts:
    # For a scalar, onnx gives no rows and onnxruntime gives one.
    return Facts.of(DType.INT64, (len(site.inputs[0].shape) or site.fresh(0), site.fresh(1)))
