"""Decompositions of the ops that onnxruntime has in the standard domain, though onnx does not."""

from __future__ import annotations

from onnxpass import Builder, DType, Node, Value
from onnxpass_passes.common.values import END
from onnxpass_passes.legalize.building import along, cast
from onnxpass_passes.legalize.decompositions.declaring import decomposition
from onnxpass_passes.legalize.decompositions.normalizations import trailing_axes, widened


@decomposition("SimplifiedLayerNormalization", since_opset=7)
def expand_simplified_layer_normalization(b: Builder, root: Node) -> list[Value] | None:
    """SimplifiedLayerNormalization -> a division by the root of the mean square."""
    x, scale = root.operands
    if (axes := trailing_axes(root)) is None:
        return None
    wide = widened(b, x)
    mean_square = b.ReduceMean(b.Mul(wide, wide), axes=list(axes))
    norm = b.Sqrt(b.Add(mean_square, root.get("epsilon", 1e-5)))
    y = b.Mul(cast(b, b.Div(wide, norm), scale.dtype), scale)
    return [y, cast(b, b.Reciprocal(norm), DType(root.get("stash_type") or DType.FLOAT32))]


@decomposition("Affine", "ParametricSoftplus", "Scale", "ScaledTanh", since_opset=7)
def expand_scaled_activation(b: Builder, root: Node) -> Value:
    """Affine, Scale, ScaledTanh or ParametricSoftplus -> products and the plain op."""
    [x], alpha = root.operands, root.get("alpha", root.get("scale", 1.0))
    if root.is_op("Affine", "Scale"):
        scaled = b.Mul(x, alpha)
        return b.Add(scaled, root.get("beta")) if root.get("beta") else scaled
    activation = "Tanh" if root.is_op("ScaledTanh") else "Softplus"
    return b.Mul(b.op(activation, b.Mul(x, root.get("beta", 1.0))), alpha)


@decomposition("ImageScaler", since_opset=7)
def expand_image_scaler(b: Builder, root: Node) -> Value:
    """ImageScaler -> a product, and a sum with a bias for each channel."""
    [x], bias = root.operands, root.get("bias")
    scaled = b.Mul(x, root.get("scale", 1.0))
    return b.Add(scaled, along(b, b.constant(bias, x.dtype), 1, 4)) if bias else scaled


@decomposition("Crop", since_opset=7)
def crop_by_slice(b: Builder, root: Node) -> Value:
    """Crop -> Slice."""
    left, top, right, bottom = root.get("border")
    ends = [-bottom or END, -right or END]
    if size := root.get("scale"):
        ends = [top + size[0], left + size[1]]
    return b.Slice(*root.operands, starts=[top, left], ends=ends, axes=[2, 3])


RULES = (
    expand_simplified_layer_normalization,
    expand_scaled_activation,
    expand_image_scaler,
    crop_by_slice,
)
