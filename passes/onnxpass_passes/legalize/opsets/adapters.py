"""The ops whose meaning changes between opsets, and how each is stated on the other side.

An adapter runs with the model at the new opset, where the old defaults no longer apply. It raises
`NoEqualError` for a node that a decomposition has to take apart first.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxpass import Builder, DType, Node, Value, ops, types_conflict
from onnxpass.ops import Trait
from onnxpass_passes.legalize import building
from onnxpass_passes.legalize.opsets import classical, resize
from onnxpass_passes.legalize.opsets.restating import Adapter, NoEqualError, OldNode


def adapter_for(node: Node, source: int, target: int) -> Adapter | None:
    """The adapter that takes `node` from one opset to another, if it needs one."""
    changes = _UPWARD if source < target else _DOWNWARD
    for version, op_types, adapter in changes.get(node.domain, ()):
        if node.op_type in op_types and min(source, target) < version <= max(source, target):
            return adapter
    return None


def _rank(value: Value) -> int:
    if value.rank is None:
        raise NoEqualError(f"the rank of {value.name!r} is not known")
    return value.rank


def _refuse(b: Builder, old: OldNode) -> Node:
    raise NoEqualError("the op means something else there")


def _broadcast_up(b: Builder, old: OldNode) -> Node:
    # Before opset 7 the second operand is aligned at `axis`, and not at the last axis.
    if not old.get("broadcast"):
        return old.restated(b, axis=None)
    first, second, *others = old.node.operands
    if (axis := old.get("axis")) is not None:
        trailing = _rank(first) - axis % _rank(first) - _rank(second)
        second = building.unsqueezed(b, second, range(_rank(second), _rank(second) + trailing))
    return old.restated(b, first, second, *others, broadcast=None, axis=None)


def _prelu_up(b: Builder, old: OldNode) -> Node:
    # Before opset 7 a vector holds a slope for each channel.
    x, slope = old.node.operands
    if _rank(slope) == 1 and _rank(x) > 2:
        slope = building.along(b, slope, 1, _rank(x))
    return old.restated(b, x, slope)


def _same_shapes_down(b: Builder, old: OldNode) -> Node:
    shapes = {value.shape for value in old.node.operands}
    is_broadcasting = len(old.node.operands) > 1 and not ops.has(old.node, Trait.UNARY)
    if is_broadcasting and (len(shapes) > 1 or None in shapes):
        raise NoEqualError("the op does not broadcast there")
    return old.restated(b)


def _batch_normalization(b: Builder, old: OldNode) -> Node:
    if len(old.node.results) > 1 or old.get("training_mode"):
        raise NoEqualError("in training mode the op has other results there")
    return old.restated(b, is_test=1 if b.opset < 7 else None)


def _dropout(b: Builder, old: OldNode) -> list[Value | None]:
    node = old.node
    mode = node.input(2)
    if (mode and (mode.array is None or mode.array.any())) or node.attributes.get("is_test") == 0:
        raise NoEqualError("the op has no such training mode there")
    if any(mask.user_count for mask in node.results[1:]):
        raise NoEqualError("its mask has another type or meaning there")
    given = node.input(1)
    ratio = given.array.item() if given and given.array is not None else old.get("ratio")
    return [b.Dropout(old.x, ratio=ratio, is_test=1 if b.opset < 7 else None)]


def _softmax_up(b: Builder, old: OldNode) -> Node | list[Value]:
    # Before opset 13 the op works on all the axes from `axis` on, taken together.
    x, axis = old.x, old.get("axis")
    if _ends_with(x, axis):
        return old.restated(b, axis=axis)
    flat = old.restated(b, b.Flatten(x, axis=axis), axis=-1)
    return [building.reshape(b, flat.output, b.Shape(x))]


def _softmax_down(b: Builder, old: OldNode) -> Node:
    if not _ends_with(old.x, old.get("axis")):
        raise NoEqualError("the op works on all the axes from `axis` on there")
    return old.restated(b, axis=old.get("axis"))


def _ends_with(x: Value, axis: int) -> bool:
    """Whether only axes of size 1 follow `axis`."""
    return axis == -1 or (x.shape is not None and all(size == 1 for size in x.shape[axis:][1:]))


def _indices_down(b: Builder, old: OldNode) -> Node:
    # Negative indices came with opset 11.
    node = old.node
    data, indices, *others = node.operands
    indices = building.from_the_front(b, indices, building.size_of(b, data, old.get("axis")))
    op_type = "Scatter" if node.is_op("ScatterElements") else node.op_type
    return old.restated(b, data, indices, *others, op_type=op_type)


def _one_hot_down(b: Builder, old: OldNode) -> Node:
    indices, depth, values = old.node.operands
    whole = building.cast(b, indices, DType.INT64)
    classes = building.as_size(b, depth)
    if (positive := building.from_the_front(b, whole, classes)) is not whole:
        # onnxruntime would count an index that is still negative from the back once more.
        positive = b.Where(b.Less(positive, 0), building.scalar(b, classes), positive)
        indices = building.cast(b, positive, indices.dtype)
    return old.restated(b, indices, depth, values)


def _slice_down(b: Builder, old: OldNode) -> Node:
    inputs = list(old.node.inputs)
    axes = old.node.input(3)
    if b.opset == 10 and axes and axes.array is not None and (axes.array < 0).any():
        inputs[3] = b.constant(axes.array % _rank(old.x))
    return old.restated(b, *inputs)


def _if_down(b: Builder, old: OldNode) -> Node:
    for first, second in zip(*(body.outputs for body in old.node.bodies), strict=True):
        if types_conflict(first.value.type, second.value.type):
            raise NoEqualError("both branches must give the same shapes there")
    return old.restated(b)


def _gemm_down(b: Builder, old: OldNode) -> Node:
    # Before opset 11 the addend is required.
    first, second, *addend = old.node.operands
    return old.restated(
        b, first, second, addend[0] if addend else [0], broadcast=1 if b.opset < 7 else None
    )


def _scatter_up(b: Builder, old: OldNode) -> Node:
    return old.restated(b, op_type="ScatterElements")


def _dynamic_slice_up(b: Builder, old: OldNode) -> Node:
    return old.restated(b, op_type="Slice")


def _constant_down(b: Builder, old: OldNode) -> Node:
    tensor = old.node.output.constant
    if tensor is None or "value" in old.node.attributes:
        return old.restated(b)
    return b.node("Constant", value=tensor)


def _cast_like_down(b: Builder, old: OldNode) -> Node:
    x, like = old.node.operands
    if not like.dtype:
        raise NoEqualError("the type to cast to is not known")
    return old.restated(b, x, op_type="Cast", to=like.dtype)


def _split_up(b: Builder, old: OldNode) -> Node:
    if old.node.input(1) or "split" in old.node.attributes:
        return old.restated(b)
    return old.restated(b, num_outputs=old.node.output_count)


def _split_down(b: Builder, old: OldNode) -> Node:
    # `num_outputs` allows a smaller last part, which older opsets need spelled out.
    if old.node.input(1):
        return old.restated(b)
    count, total = old.node.output_count, building.size_of(b, old.x, old.get("axis"))
    if isinstance(total, int):
        part = -(-total // count)
        sizes = building.vector(b, [part] * (count - 1) + [total - part * (count - 1)])
    else:
        most = b.Div(b.Add(total, count - 1), count)
        sizes = building.vector(b, [most] * (count - 1) + [b.Sub(total, b.Mul(most, count - 1))])
    return old.restated(b, old.x, sizes, num_outputs=None)


def _roi_align_up(b: Builder, old: OldNode) -> Node:
    return old.restated(b, coordinate_transformation_mode="output_half_pixel")


def _roi_align_down(b: Builder, old: OldNode) -> Node:
    if old.get("coordinate_transformation_mode") != "output_half_pixel":
        raise NoEqualError("the op has no coordinate_transformation_mode='half_pixel' there")
    return old.restated(b, coordinate_transformation_mode=None)


def _grid_sample(b: Builder, old: OldNode) -> Node:
    names = {"bilinear": "linear", "bicubic": "cubic"}
    if b.opset < old.version:
        names = {new: former for former, new in names.items()}
        if old.x.rank not in (None, 4):
            raise NoEqualError("the op takes only images there")
    return old.restated(b, mode=names.get(old.get("mode"), old.get("mode")))


def _dft_up(b: Builder, old: OldNode) -> Node:
    return old.restated(b, axis=old.get("axis"))


def _dft_down(b: Builder, old: OldNode) -> Node:
    return old.restated(b) if old.node.input(2) else old.restated(b, axis=_rank(old.x) - 2)


def _pool_down(b: Builder, old: OldNode) -> Node:
    kernel = old.get("kernel_shape")
    count = len(kernel)
    strides, dilations = (old.get(name, (1,) * count) for name in ("strides", "dilations"))
    pads, is_same = old.get("pads", (0,) * 2 * count), old.get("auto_pad").startswith("SAME")
    for axis, size in enumerate(old.x.shape[2:] if old.x.shape else [None] * count):
        window, stride = (kernel[axis] - 1) * dilations[axis] + 1, strides[axis]
        # SAME crops where the last window ends early, which onnxruntime's older kernel refuses.
        last_reach = (size - 1) % stride + 1 if isinstance(size, int) else stride
        if is_same and last_reach > window and old.node.is_op("AveragePool") and b.opset < 19:
            raise NoEqualError("onnxruntime takes no stride beyond the window with SAME there")
        # Before opset 22 onnx's inference counts a last window that starts in the padding.
        if old.get("ceil_mode") and isinstance(size, int):
            steps = -(-(size + pads[axis] + pads[count + axis] - window) // stride)
            if steps * stride >= size + pads[axis]:
                raise NoEqualError("ceil_mode gives one more window there")
    return old.restated(b)


def _quantizer_down(b: Builder, old: OldNode) -> Node:
    if old.node.operands[1].shape not in ((), (1,)):
        raise NoEqualError("the op has one scale for the whole tensor there")
    x, *parameters = old.node.operands
    return old.restated(b, x, *(_as_scalar(b, value) for value in parameters))


def _as_scalar(b: Builder, value: Value) -> Value:
    if value.shape == ():
        return value
    return b.Squeeze(value, axes=[0]) if value.array is None else b.constant(value.array[0])


def _mod_down(b: Builder, old: OldNode) -> Node:
    if old.x.dtype.is_float and not old.get("fmod"):
        raise NoEqualError("the op takes floats only with fmod=1 there")
    return old.restated(b)


def _gemm_of_matrices(b: Builder, old: OldNode) -> Node:
    if old.x.rank not in (None, 2):
        raise NoEqualError("the op takes only matrices there")
    return _gemm_down(b, old) if b.opset < 11 else old.restated(b)


def _rms_normalization_up(b: Builder, old: OldNode) -> Sequence[Value]:
    if any(value.user_count for value in old.node.results[1:]):
        raise NoEqualError("RMSNormalization has no second result")
    return [b.RMSNormalization(*old.node.operands, **old.node.attributes)]


_SOFTMAXES = ops.named(Trait.SOFTMAX)
_OLD_BROADCAST = (*ops.named(Trait.ELEMENTWISE), "Gemm")
_POOLS = ("AveragePool", "LpPool", "MaxPool")

_Changes = dict[str, list[tuple[int, tuple[str, ...], Adapter]]]

# By domain: the opset that changed some ops, and their adapter. The first that applies is used.
_UPWARD: _Changes = {
    "": [
        (7, _OLD_BROADCAST, _broadcast_up),
        (7, ("PRelu",), _prelu_up),
        (7, ("Dropout",), _dropout),
        (7, ("Upsample",), resize.from_opset_10),
        (9, ("Scan",), _refuse),
        (10, ("Dropout",), _dropout),
        (10, ("DynamicSlice",), _dynamic_slice_up),
        (10, ("Upsample",), resize.from_opset_10),
        (11, ("Resize",), resize.from_opset_10),
        (11, ("Scatter",), _scatter_up),
        (13, ("Resize",), resize.from_opset_11),
        (13, _SOFTMAXES, _softmax_up),
        (14, ("BatchNormalization",), _batch_normalization),
        (16, ("RoiAlign",), _roi_align_up),
        (18, ("Split",), _split_up),
        (20, ("DFT",), _dft_up),
        (20, ("GridSample",), _grid_sample),
        (21, ("GroupNormalization",), _refuse),
        (23, ("SimplifiedLayerNormalization",), _rms_normalization_up),
    ],
    classical.DOMAIN: classical.UPWARD,
}
_DOWNWARD: _Changes = {
    "": [
        (29, ("Gemm",), _gemm_of_matrices),
        (28, ("Mod",), _mod_down),
        (22, _POOLS, _pool_down),
        (21, ("GroupNormalization",), _refuse),
        (20, ("DFT",), _dft_down),
        (20, ("GridSample",), _grid_sample),
        (19, ("AveragePool",), _pool_down),
        (18, ("Resize",), resize.downward),
        (18, ("Split",), _split_down),
        (16, ("RoiAlign",), _roi_align_down),
        (15, ("CastLike",), _cast_like_down),
        (14, ("BatchNormalization",), _batch_normalization),
        (13, ("DequantizeLinear", "QuantizeLinear"), _quantizer_down),
        (13, ("Resize",), resize.downward),
        (13, _SOFTMAXES, _softmax_down),
        (12, ("Constant",), _constant_down),
        (12, ("Dropout",), _dropout),
        (11, ("Gather", "ScatterElements"), _indices_down),
        (11, ("Gemm",), _gemm_down),
        (11, ("If",), _if_down),
        (11, ("OneHot",), _one_hot_down),
        (11, ("Resize",), resize.downward),
        (11, ("Slice",), _slice_down),
        (10, ("Dropout",), _dropout),
        (10, ("Resize",), resize.downward),
        (9, ("Scan",), _refuse),
        (8, ("Max", "Mean", "Min", "Sum"), _same_shapes_down),
        (7, ("BatchNormalization",), _batch_normalization),
        (7, ("Dropout",), _dropout),
        (7, ("Gemm",), _gemm_down),
        (7, (*_OLD_BROADCAST, "PRelu"), _same_shapes_down),
    ],
    classical.DOMAIN: classical.DOWNWARD,
}
