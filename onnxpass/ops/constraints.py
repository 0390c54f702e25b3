"""The element types that an op's schema allows, and those that onnxruntime has a kernel for."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnxpass.ir.graph import Node
from onnxpass.ir.types import DType

# onnxruntime runs float16 through the kernels for float32.
_KERNEL_TYPES = {DType.FLOAT16: "float", DType.FLOAT32: "float", DType.FLOAT64: "double"}
_OPEN_END = 2**31 - 1


@dataclass(frozen=True)
class TypeConstraint:
    """Operands and results of a node that must share one element type."""

    variable: str
    """What the schema calls that type, such as "T"."""
    operands: tuple[int, ...]
    """The slots of the operands that have it, without omitted ones."""
    results: tuple[int, ...]
    allowed: frozenset[DType]
    """It is empty for a sequence, a map or an optional."""


def type_constraints(node: Node) -> list[TypeConstraint]:
    """What the schema asks of `node`'s types. Free slots, such as a Loop's state, are in none."""
    known = node.signature
    if known is None:
        return []
    slots: defaultdict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    sides = (node.inputs, known.schema.inputs), (node.outputs, known.schema.outputs)
    for side, (values, parameters) in enumerate(sides):
        for slot, value in enumerate(values if parameters else ()):
            parameter = parameters[min(slot, len(parameters) - 1)]
            is_variadic = parameter.option == parameter.option.Variadic
            is_bound = parameter.is_homogeneous if is_variadic else slot < len(parameters)
            if value is not None and is_bound:
                slots[parameter.type_str][side].append(slot)
    return [
        TypeConstraint(variable, tuple(operands), tuple(results), known.dtypes[variable])
        for variable, (operands, results) in slots.items()
    ]


def has_kernel(node: Node, dtypes: Mapping[str, DType] | None = None) -> bool:
    """Whether onnxruntime has a CPU kernel for `node`, or runs it through the op's definition.

    Args:
        node: A node of an op that onnx has a schema for. Of any other, nothing is known: True.
        dtypes: Types to assume, by the variable of a `TypeConstraint`, for those that it has.
    """
    if node.signature is None:
        return True
    schema = node.signature.schema
    kernels = [
        kernel
        for kernel in _kernels()[node.domain, node.op_type]
        if _serves(kernel.version_range, schema.since_version)
    ]
    if not kernels:
        is_defined = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
        return bool(is_defined) or node.is_op("Constant")
    wanted = {}
    for constraint in type_constraints(node):
        values = [node.inputs[slot] for slot in constraint.operands]
        values += (node.outputs[slot] for slot in constraint.results)
        own = next((value.dtype for value in values if value and value.dtype), None)
        if dtype := (dtypes or {}).get(constraint.variable, own):
            wanted[constraint.variable] = f"tensor({_KERNEL_TYPES.get(dtype, dtype)!s})"
    return any(
        all(name in kernel.type_constraints.get(v, [name]) for v, name in wanted.items())
        for kernel in kernels
    )


def _serves(versions: tuple[int, int], version: int) -> bool:
    """A kernel whose range has no end serves only the version of the op that it was written for."""
    first, last = versions
    return version == first or first < version <= last < _OPEN_END


@functools.cache
def _kernels() -> defaultdict[tuple[str, str], list[Any]]:
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

    kernels = defaultdict(list)
    for kernel in get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            kernels[kernel.domain, kernel.op_name].append(kernel)
    return kernels
