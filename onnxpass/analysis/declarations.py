"""Bringing the types that a model states into line with those that inference proves."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import onnx

from onnxpass import dims
from onnxpass.ir.graph import Graph, Output, Value
from onnxpass.ir.module import Module
from onnxpass.ir.recorded import peek
from onnxpass.ir.types import TensorType, Type, type_from_proto, types_conflict


def refresh_annotations(module: Module, *, only_stale: bool = False) -> None:
    """Restate the types of inner values and of bodies' inputs and outputs, which may be stale.

    Only values that had a stated type get one. The model's inputs and outputs are left alone.
    """
    updates: list[tuple[Value, onnx.TypeProto | None]] = []
    bodies: list[tuple[Graph, list[Output]]] = []

    def restated(declared: onnx.TypeProto | None, value: Value) -> onnx.TypeProto | None:
        keep = only_stale and not _is_stale(type_from_proto(declared), value.type)
        return declared if keep else _restated(declared, value.type)

    for scope in module.graph.scopes():
        for value in scope.values():
            is_public = value.is_input and scope.parent is None
            if not is_public and (declared := peek(value, "declared")) is not None:
                updates.append((value, restated(declared, value)))
        if scope.parent is not None:
            outputs = scope.outputs
            bodies.append(
                (scope, [replace(o, declared=restated(o.declared, o.value)) for o in outputs])
            )
    # Each assignment drops the facts downstream, so none is made until all are worked out.
    for value, declared in updates:
        value.declared = declared
    for body, new_outputs in bodies:
        body.set_outputs(new_outputs)


def refresh_outputs(module: Module, leave: Collection[str] = ()) -> None:
    """Restate the types of the model's outputs after an edit, but for those named in `leave`."""
    module.graph.set_outputs(
        [
            output
            if output.name in leave
            else replace(output, declared=_restated(output.declared, output.value.type, names=True))
            for output in module.graph.outputs
        ]
    )


def with_sliced_dims_named(value: Value, prefix: str) -> onnx.TypeProto | None:
    """The stated type of `value`, with a name of its own for each dynamic dim that a Slice cuts.

    At opset 10, onnx takes such a dim to keep the input's name unless the model states another.
    onnxruntime then shares a buffer between tensors of different sizes, and fails.
    """
    node = value.producer
    if node is None or not node.is_op("Slice") or value.is_output or not value.dtype:
        return value.declared
    before, after = node.operands[0].shape or (), value.shape or ()
    pairs = enumerate(zip(before, after, strict=False))
    cut = [axis for axis, (old, new) in pairs if old != new and not isinstance(old, int)]
    if not cut:
        return value.declared
    stated = _restated(value.declared, value.type)
    if stated is None or not stated.tensor_type.HasField("shape"):
        stated = TensorType(value.dtype, after).to_proto()
    for axis in cut:
        entry = stated.tensor_type.shape.dim[axis]
        if not entry.WhichOneof("value"):
            entry.dim_param = f"{prefix}.shape[{axis}]"
    return stated


def _is_stale(stated: Type | None, inferred: Type | None) -> bool:
    """Whether `stated` is disproven, or fixes a size that follows one of the model's dims."""
    if types_conflict(stated, inferred):
        return True
    if not isinstance(stated, TensorType) or not isinstance(inferred, TensorType):
        return False
    pairs = zip(stated.shape or (), inferred.shape or (), strict=False)
    return any(isinstance(a, int) and dims.leaves(b) == {b} and dims.is_named(b) for a, b in pairs)


def _restated(
    old: onnx.TypeProto | None, inferred: Type | None, *, names: bool = False
) -> onnx.TypeProto | None:
    """`old` with no size that is not proven. With `names`, unproven dims keep their names."""
    stated = type_from_proto(old)
    if old is None or not isinstance(stated, TensorType):
        return inferred.to_proto() if inferred and types_conflict(stated, inferred) else old
    if not isinstance(inferred, TensorType):
        inferred = TensorType(stated.dtype) if inferred is None else inferred
        if not isinstance(inferred, TensorType):
            return inferred.to_proto()
    new = onnx.TypeProto()
    new.CopyFrom(old)
    tensor = new.tensor_type
    tensor.elem_type = inferred.dtype or stated.dtype
    if stated.shape is None:
        return new
    if inferred.shape is not None and len(inferred.shape) != len(stated.shape):
        return TensorType(inferred.dtype or stated.dtype, inferred.shape).to_proto()
    for axis, entry in enumerate(tensor.shape.dim):
        dim = dims.anonymous("unproven") if inferred.shape is None else inferred.shape[axis]
        if isinstance(dim, int):
            entry.dim_value = dim
        elif dims.is_named(dim) and not (names and entry.dim_param and dims.leaves(dim) != {dim}):
            entry.dim_param = str(dim)
        elif entry.HasField("dim_value") or not names:
            entry.ClearField("value")
    return new
