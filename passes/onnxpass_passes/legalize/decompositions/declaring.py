"""The decorator that declares a decomposition."""

from __future__ import annotations

from collections.abc import Callable

from onnxpass import Replacement, Rule, Value, op, rule


def decomposition(
    *op_types: str, since_opset: int = 9, approximates: bool = False
) -> Callable[[Callable[..., Replacement]], Rule]:
    """A rule for any node of these ops whose operands' element types are known."""
    pattern = op(*op_types)(...).where(_has_typed_operands)
    return rule(pattern, since_opset=since_opset, approximates=approximates)


def _has_typed_operands(result: Value) -> bool:
    node = result.producer
    return node is not None and all(value.dtype for value in node.operands)
