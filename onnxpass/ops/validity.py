"""The one check of a node: its op, its element types, its shapes and its settings."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from onnxpass import dims
from onnxpass.dims import Dim
from onnxpass.errors import one_line
from onnxpass.ir.attributes import attribute_to_proto
from onnxpass.ir.graph import Node, Value
from onnxpass.ir.tensors import SMALL_BYTES, Tensor
from onnxpass.ir.types import OtherType, TensorType, Type
from onnxpass.ops.constraints import type_constraints
from onnxpass.ops.table import Trait, axis_rule, entry_of, has

SCHEMA_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError)


def fault(node: Node) -> str | None:
    """Why `node` is not valid, given the inferred types of its operands, if that is proven.

    A custom op, or a type that a runtime has no kernel for, is no fault: see `has_kernel`.
    """
    return missing_op(node) or dtype_fault(node) or schema_fault(node) or size_fault(node)


def missing_op(node: Node) -> str | None:
    """That the standard domain has no such op at the node's opset, if so."""
    if node.signature or node.domain or node.graph.module.callee(node):
        return None
    if entry_of(node) and not onnx.defs.has(node.op_type):
        return None
    return f"opset {node.graph.opsets.get('')} has no op {node.op_type}"


def dtype_fault(node: Node) -> str | None:
    """Which operand has an element type that the op does not take there, if any."""
    for constraint in type_constraints(node):
        typed = [value for s in constraint.operands if (value := node.inputs[s]) and value.dtype]
        for value in typed:
            if constraint.allowed and value.dtype not in constraint.allowed:
                listed = ", ".join(map(str, sorted(constraint.allowed)))
                return f"{value.name!r} is {value.dtype}, but the op takes {listed}"
            if value.dtype != typed[0].dtype:
                return (
                    f"{typed[0].name!r} is {typed[0].dtype} and {value.name!r} is {value.dtype}, "
                    "but they must have the same dtype"
                )
    return None


def schema_fault(node: Node) -> str | None:
    """What onnx's inference objects to, if anything."""
    if node.has_references:
        return None
    types = [value.type if value else None for value in node.inputs]
    data = [_data(value) if value else None for value in node.inputs]
    try:
        infer_with_onnx(node, node.attributes, types, data)
    except SCHEMA_ERRORS as error:
        return one_line(error)
    return None


def size_fault(node: Node) -> str | None:
    """Which sizes are proven to differ although the op needs them equal, if any."""
    shapes = {s: v.shape for s, v in enumerate(node.inputs) if v and v.shape is not None}
    if has(node, Trait.RESHAPING) and 0 in shapes and node.output.shape is not None:
        have, want = dims.product(shapes[0]), dims.product(node.output.shape)
        if dims.known_different(have, want):
            return f"{have} elements cannot become {want}"
    if node.is_op("Conv") and min(len(shapes.get(slot, ())) for slot in (0, 1)) > 1:
        have, want = shapes[0][1], shapes[1][1] * node.get("group")
        if not node.has_references and dims.known_different(have, want):
            return f"its weights take {want} channels, not {have}"
    for axis in axis_rule(node) or ():
        sizes = {
            (slot, place): size
            for slot, place in axis.operands.items()
            for size in shapes.get(slot, ())[place : place + 1]
            if slot not in axis.broadcasts or dims.known_different(size, 1)
        }
        if not axis.resized and (pair := _first_difference(sizes)):
            return " but ".join(f"axis {a} of input {s} is {sizes[s, a]}" for s, a in pair)
    return None


def infer_with_onnx(
    node: Node,
    attributes: Mapping[str, Any],
    types: Sequence[Type | None],
    data: Sequence[Tensor | None],
    spell: Callable[[Dim], str] | None = None,
) -> list[onnx.TypeProto | None]:
    """The types that onnx infers for the results, or none if it lacks the op or an operand's type.

    `spell` names the symbolic dims. Raises one of `SCHEMA_ERRORS` if onnx finds the node invalid.
    """
    known, names = node.signature, [f"i{s}" if v else "" for s, v in enumerate(node.inputs)]
    protos = {}
    for name, kind in zip(names, types, strict=True):
        if isinstance(kind, OtherType):
            protos[name] = kind.proto
        elif isinstance(kind, TensorType) and kind.dtype:
            protos[name] = kind.to_proto(spell)
        elif name:
            return []
    if known is None or node.bodies:
        return []
    results = [f"o{slot}" if value else "" for slot, value in enumerate(node.outputs)]
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=names, output=results)
    for name, value in attributes.items():
        attribute_to_proto(proto.attribute.add(), name, value, known.attribute_kinds.get(name))
    small = {
        name: tensor.to_proto()
        for name, tensor in zip(names, data, strict=True)
        if tensor is not None and tensor.nbytes < SMALL_BYTES
    }
    opsets = [onnx.helper.make_opsetid(*entry) for entry in node.graph.opsets.items()]
    found = onnx.shape_inference.infer_node_outputs(known.schema, proto, protos, small, {}, opsets)
    return [found.get(name) for name in results]


def _data(value: Value) -> Tensor | None:
    elements, shape = value.elements, value.shape
    if value.constant or elements is None or not all(isinstance(e, int) for e in elements):
        return value.constant
    return Tensor(np.array(elements, value.dtype.numpy).reshape(np.array(shape, int)))


def _first_difference(sizes: Mapping[tuple[int, int], Dim]) -> list[tuple[int, int]]:
    first = min(sizes, key=lambda place: not isinstance(sizes[place], int), default=(0, 0))
    others = (place for place, size in sizes.items() if dims.known_different(sizes[first], size))
    return next(([first, other] for other in others), [])
