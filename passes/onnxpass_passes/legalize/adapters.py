"""The changes between opsets that onnx's version converter gets wrong, or does not know.

Each adapter runs with the model at the new opset, where the old defaults no longer apply.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from onnxpass import Builder, DType, Node, Value
from onnxpass_passes.legalize.converter import ConversionError, Recipe

_Built: TypeAlias = tuple[Node, Sequence[Value]]


def own_recipe(node: Node, version: int) -> Recipe | None:
    """How to build `node` anew at this opset, if that is not left to onnx."""
    source = node.graph.opsets.get("", 0)
    step, upward, downward = _ADAPTERS.get(node.op_type, (0, None, None))
    return upward if source < step <= version else downward if version < step <= source else None


def _alone(node: Node) -> _Built:
    return node, node.results


def _softmax_up(b: Builder, node: Node) -> _Built:
    # Before opset 13 the op works on all the axes from `axis` on, taken together.
    x, axis = node.operands[0], node.attributes.get("axis", 1)
    if axis == -1 or (x.shape and all(size == 1 for size in x.shape[axis:][1:])):
        return _alone(b.node(node.op_type, x, axis=axis))
    flat = b.node(node.op_type, b.Flatten(x, axis=axis), axis=-1)
    return flat, [b.Reshape(flat.output, b.Shape(x), allowzero=1 if b.opset >= 14 else None)]


def _softmax_down(b: Builder, node: Node) -> _Built:
    x, axis = node.operands[0], node.attributes.get("axis", -1)
    if x.rank is None:
        if axis != -1 or b.opset < 11:
            raise ConversionError("the rank of its input is not known")
        return _alone(b.node(node.op_type, x, axis=-1))
    axis, last = axis % x.rank, x.rank - 1
    if axis == last:
        return _alone(b.node(node.op_type, x, axis=last))
    swap = [{axis: last, last: axis}.get(index, index) for index in range(x.rank)]
    moved = b.node(node.op_type, b.Transpose(x, perm=swap), axis=last)
    return moved, [b.Transpose(moved.output, perm=swap)]


def _settings_to_inputs(b: Builder, node: Node) -> _Built:
    # onnx would make the bounds of a Clip and the filler of a Pad float32, whatever the data is.
    return _alone(b.like(node, *node.inputs))


def _resize_up(b: Builder, node: Node) -> _Built:
    # The defaults of opset 11 place the samples differently.
    x, mode = node.operands[0], node.attributes.get("mode", "nearest")
    scales = node.input(1) or b.constant(node.attributes["scales"])

    def resize(data: Value, factors: Value, rounding: str | None) -> Node:
        roi = np.zeros(0, np.float32) if b.opset < 13 else None
        return b.node(
            "Resize",
            data,
            roi,
            factors,
            mode=mode,
            nearest_mode=rounding,
            coordinate_transformation_mode="asymmetric",
        )

    if mode != "nearest":
        return _alone(resize(x, scales, None))
    known = scales.array
    if node.is_op("Upsample") or (known is not None and (known >= 1).all()):
        return _alone(resize(x, scales, "floor"))
    # Resize-10 rounds up on an axis that shrinks, and down on one that grows.
    if known is not None and (known <= 1).all():
        return _alone(resize(x, scales, "ceil"))
    shrunk = resize(x, b.Min(scales, 1.0), "ceil").output
    return _alone(resize(shrunk, b.Max(scales, 1.0), "floor"))


def _constant_down(b: Builder, node: Node) -> _Built:
    if node.output.constant is None:
        return _alone(b.like(node))
    return _alone(b.node("Constant", value=node.output.constant))


def _cast_like_down(b: Builder, node: Node) -> _Built:
    x, like = node.operands
    if not like.dtype:
        raise ConversionError("the type to cast to is not known")
    return _alone(b.node("Cast", x, to=like.dtype))


def _layer_norm_down(b: Builder, node: Node) -> _Built:
    # onnx defines the variance as E[x^2] - E[x]^2, which cancels badly when the mean is large.
    x, scale, *bias = node.operands
    axis, stash = node.attributes.get("axis", -1), node.attributes.get("stash_type", DType.FLOAT32)
    if x.rank is None or not x.dtype:
        raise ConversionError("the type of its input is not known")
    axes = list(range(axis % x.rank, x.rank))
    wide = x if x.dtype in (stash, DType.FLOAT64) else b.Cast(x, to=stash)
    mean = b.ReduceMean(wide, axes=axes)
    centred = b.Sub(wide, mean)
    variance = b.ReduceMean(b.Mul(centred, centred), axes=axes)
    deviation = b.Sqrt(b.Add(variance, node.attributes.get("epsilon", 1e-5)))
    normal = b.Div(centred, deviation)
    last = b.node("Mul", normal if wide is x else b.Cast(normal, to=x.dtype), scale)
    last = b.node("Add", last.output, *bias) if bias else last
    results = [last.output]
    for slot, wanted in enumerate(node.outputs[1:]):
        if wanted:
            results.append(b.Cast(b.Reciprocal(deviation) if slot else mean, to=stash))
    return last, results


def _shape_down(b: Builder, node: Node) -> _Built:
    whole = b.node("Shape", node.operands[0])
    start, end = node.attributes.get("start", 0), node.attributes.get("end")
    if start == 0 and end is None:
        return _alone(whole)
    end = np.iinfo(np.int64).max if end is None else end
    return whole, [b.Slice(whole.output, starts=[start], ends=[end])]


def _split_down(b: Builder, node: Node) -> _Built:
    x, axis, count = node.operands[0], node.attributes.get("axis", 0), node.output_count
    sizes: Value | list[int] | None = node.input(1)
    if sizes is None:
        # `num_outputs` allows a smaller last part, which older opsets need spelled out.
        total = x.shape[axis] if x.shape else None
        if not isinstance(total, int):
            raise ConversionError("the size of its axis is not fixed. Fix it with set_shape.")
        part = -(-total // count)
        sizes = [part] * (count - 1) + [total - part * (count - 1)]
    return _alone(b.node("Split", x, outputs=count, axis=axis, split=sizes))


# For each op: the opset that changed it, with the adapters up to that opset and down from it.
_ADAPTERS: dict[str, tuple[int, Recipe | None, Recipe | None]] = {
    "Softmax": (13, _softmax_up, _softmax_down),
    "LogSoftmax": (13, _softmax_up, _softmax_down),
    "Hardmax": (13, _softmax_up, _softmax_down),
    "Clip": (11, _settings_to_inputs, None),
    "Pad": (11, _settings_to_inputs, None),
    "Resize": (11, _resize_up, None),
    "Upsample": (11, _resize_up, None),
    "Constant": (12, None, _constant_down),
    "CastLike": (15, None, _cast_like_down),
    "LayerNormalization": (17, None, _layer_norm_down),
    "Shape": (15, None, _shape_down),
    "Split": (18, None, _split_down),
}
