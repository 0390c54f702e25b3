"""Nodes that do not fit their schemas, and stored types that inference contradicts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import onnx

from onnxpass import dims
from onnxpass.errors import OnnxpassError, did_you_mean
from onnxpass.excerpts import excerpt
from onnxpass.inspection.faults.fault import EXPORT_AGAIN, Fault
from onnxpass.ir.graph import Node, Value
from onnxpass.ir.types import TensorType, Type, type_from_proto, types_conflict
from onnxpass.model import Model
from onnxpass.ops import validity
from onnxpass.runtime.runner import Runner

_INSERT_CASTS = "`onnxpass insert-casts IN -o OUT` (the pass insert_casts) adds the Casts."
_INFER_SHAPES = "`onnxpass infer-shapes IN -o OUT` (the pass infer_shapes) states it anew."


def node_faults(model: Model) -> dict[Node, Fault]:
    """The first fault of each node that has one."""
    found = ((node, _unknown_op(node) or _invalid(node)) for node in model.walk())
    return {node: fault for node, fault in found if fault}


def stale_types(model: Model, faulty: dict[Node, Fault]) -> Iterator[Fault]:
    """Stated types that cannot hold, or hold only at one size of a dynamic input."""
    # After a fault, an inferred dtype is a guess.
    doubtful: set[Value] = set()
    for node in model.graph.walk():
        inner = [output.value for body in node.bodies for output in body.outputs]
        if node in faulty or not doubtful.isdisjoint([*node.operands, *inner]):
            doubtful.update(node.results)
    for scope in model.graph.scopes():
        stated = [(v.name, v, v.declared) for v in scope.values() if not v.is_input]
        stated += [(output.name, output.value, output.declared) for output in scope.outputs]
        seen = set()
        for name, value, proto in stated:
            declared, inferred = type_from_proto(proto), value.type
            if isinstance(declared, TensorType) and value in doubtful and value.dtype:
                declared = TensorType(value.dtype, declared.shape)
            if name in seen or value.producer in faulty:
                continue
            where = str(value.producer or f"tensor {name!r}")
            problem = f"{name!r} is stated as {type_from_proto(proto)}, but is {inferred}"
            if types_conflict(declared, inferred):
                seen.add(name)
                is_dtype = isinstance(declared, TensorType) and declared.dtype != value.dtype
                is_public = is_dtype and any(o.declared is proto for o in model.graph.outputs)
                fix = _INSERT_CASTS if is_public else _INFER_SHAPES
                yield Fault("dtype" if is_public else "stale_type", where, problem, fix)
            elif _is_frozen(declared, inferred):
                seen.add(name)
                yield Fault("stale_type", where, problem, _INFER_SHAPES, "warning")


def _is_frozen(declared: Type | None, inferred: Type | None) -> bool:
    if not isinstance(declared, TensorType) or not isinstance(inferred, TensorType):
        return False
    if declared.shape is None or inferred.shape is None:
        return False
    return any(
        isinstance(stated, int) and dims.is_named(dim) and dims.leaves(dim) == {dim}
        for stated, dim in zip(declared.shape, inferred.shape, strict=False)
    )


def _unknown_op(node: Node) -> Fault | None:
    opset = node.graph.opsets.get(node.domain)
    if opset is None:
        problem = f"the model imports no opset of the domain {node.domain or 'ai.onnx'!r}"
        return Fault("opset", str(node), problem, "Add that domain to the model's opset_import.")
    if (missing := validity.missing_op(node)) is None:
        return None
    schemas = [s for s in onnx.defs.get_all_schemas_with_history() if not s.domain]
    versions = [schema.since_version for schema in schemas if schema.name == node.op_type]
    if versions:
        fix = f"It came with opset {min(versions)}: export the model at that opset or a later one."
    else:
        hint = did_you_mean(node.op_type, (schema.name for schema in schemas))
        fix = f"A custom op needs a domain of its own.{hint}"
    return Fault("opset", str(node), missing, fix)


def _invalid(node: Node) -> Fault | None:
    if problem := validity.dtype_fault(node):
        return Fault("dtype", str(node), problem, _INSERT_CASTS)
    if problem := validity.schema_fault(node) or validity.size_fault(node):
        # onnx's inference refuses some nodes that onnxruntime takes, such as an STFT of a matrix.
        severity: Literal["error", "warning"] = "warning" if _runs(node) else "error"
        given = ", ".join(f"{value.name!r}: {value.type}" for value in node.operands[:4])
        fix = f"Its inputs are ({given}). {EXPORT_AGAIN}"
        return Fault("invalid", str(node), problem, fix, severity)
    return None


def _runs(node: Node) -> bool:
    try:
        return bool(Runner(excerpt([node])).usable_feeds(count=1))
    except OnnxpassError:
        return False
