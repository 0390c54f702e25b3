"""Making every float tensor of a model float32."""

from __future__ import annotations

import copy
from dataclasses import replace

import numpy as np
import onnx

from onnxpass import Builder, DType, Model, Node, PassError, Tensor, remove_if_unused

OTHER_FLOATS = frozenset({DType.FLOAT16, DType.BFLOAT16, DType.FLOAT64})
_TYPE_ATTRIBUTES = "to", "dtype", "output_dtype", "output_datatype", "stash_type", "precision"


def make_float32(model: Model, *, keep_io: bool) -> set[DType]:
    """Replace float16, bfloat16 and float64 throughout, and return those that were found.

    Raises:
        PassError: A constant is too large for float32, or an op takes none.
    """
    graph, b = model.graph, Builder(model)
    values = [value for scope in graph.scopes() for value in scope.values()]
    found = {value.dtype for value in values} & OTHER_FLOATS
    if not found:
        return found
    nodes, old_outputs = list(graph.walk()), [(o, o.value.dtype) for o in graph.outputs]
    kept_inputs = [value for value in graph.inputs if keep_io and value.dtype in OTHER_FLOATS]
    for value in set(values).difference(kept_inputs):
        if isinstance(value.initializer, Tensor):
            value.initializer = _as_float32(value.initializer, value.name)
        value.declared = _declared_float32(value.declared)
    for node in nodes:
        _convert_attributes(node)
    for scope in graph.scopes():
        scope.set_outputs(
            [replace(o, declared=_declared_float32(o.declared)) for o in scope.outputs]
        )
    for value in kept_inputs:
        uses = value.uses
        value.replace_uses(b.Cast(value, to=DType.FLOAT32), uses)
    for slot, (output, dtype) in enumerate(old_outputs):
        if keep_io and dtype in OTHER_FLOATS:
            graph.set_output(
                slot, replace(output, value=b.Cast(graph.outputs[slot].value, to=dtype))
            )
    model.inference.forget()
    for node in nodes:
        if node.alive and (fault := model.fault(node)):
            raise PassError(f"cannot make {node} float32: {fault}")
        if (
            node.alive
            and node.is_op("Cast")
            and node.operands[0].dtype is node.output.dtype is DType.FLOAT32
        ):
            node.output.replace_uses(node.operands[0])
            remove_if_unused(node.results)
    return found


def _convert_attributes(node: Node) -> None:
    for name, setting in dict(node.attributes).items():
        if isinstance(setting, Tensor) and setting.dtype in OTHER_FLOATS:
            node.set_attribute(name, _as_float32(setting, str(node)))
        elif node.signature and name in _TYPE_ATTRIBUTES and setting in OTHER_FLOATS:
            node.set_attribute(name, DType.FLOAT32)


def _as_float32(tensor: Tensor, name: str) -> Tensor:
    if tensor.dtype not in OTHER_FLOATS:
        return tensor
    array = tensor.array
    if tensor.dtype is DType.FLOAT64:
        sizes, largest = np.abs(array), np.finfo(np.float32).max
        # The largest float64 stands for "no limit", or fills a mask.
        is_extreme = sizes == np.finfo(np.float64).max
        if ((sizes > largest) & np.isfinite(array) & ~is_extreme).any():
            raise PassError(
                f"cannot make the model float32: {name} holds a number beyond its range"
            )
        array = np.where(is_extreme, np.copysign(largest, array), array)
    return Tensor(array.astype(np.float32))


def _declared_float32(declared: onnx.TypeProto | None) -> onnx.TypeProto | None:
    if declared is None:
        return None
    inner = changed = copy.deepcopy(declared)
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if inner.tensor_type.elem_type not in OTHER_FLOATS:
        return declared
    inner.tensor_type.elem_type = DType.FLOAT32
    return changed
