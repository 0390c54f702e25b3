"""Bringing the types that a model states into line with those that inference proves."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import onnx

from onnxpass import dims
from onnxpass.ir.graph import Graph, Output, Value
from onnxpass.ir.module import Module
from onnxpass.ir.types import TensorType, Type, type_from_proto, types_conflict


def refresh_annotations(module: Module) -> None:
    """Restate the types of inner values and of bodies' inputs and outputs, which may be stale.

    Only values that had a stated type get one. The model's inputs and outputs are left alone.
    """
    updates: list[tuple[Value, onnx.TypeProto | None]] = []
    bodies: list[tuple[Graph, list[Output]]] = []
    for scope in module.graph.scopes():
        for value in scope.values():
            is_public = value.is_input and scope.parent is None
            if value.declared is not None and not is_public:
                updates.append((value, _restated(value.declared, value.type)))
        if scope.parent is not None:
            outputs = scope.outputs
            restated = [replace(o, declared=_restated(o.declared, o.value.type)) for o in outputs]
            bodies.append((scope, restated))
    # Each assignment drops the facts downstream, so none is made until all are worked out.
    for value, declared in updates:
        value.declared = declared
    for body, restated in bodies:
        body.set_outputs(restated)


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
