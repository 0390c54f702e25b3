"""Telling the inputs that hold data from those, or the uses of those, that define a mask."""

from __future__ import annotations

from collections.abc import Iterator

from onnxpass import Builder, DType, Node, Use, Value, dims
from onnxpass_passes.common.lookup import dependents
from onnxpass_passes.common.values import REDUCTIONS, RESHAPES, is_elementwise

_MOVES = (*RESHAPES, "Cast", "Expand", "Identity", "Slice", "Transpose")
_TESTS = ("Equal", "Greater", "GreaterOrEqual", "IsNaN", "Less", "LessOrEqual")
_MAX_SEARCH = 200


def is_mask(value: Value) -> bool:
    """Whether an input only says which places count."""
    if value.dtype is DType.BOOL or "mask" in value.name.lower():
        return True
    if table_rows(value):
        return False
    own, pending = {value}, [value]
    gates = False
    while pending and len(own) < _MAX_SEARCH:
        source = pending.pop()
        for node in source.users:
            if node.is_op("Shape"):
                continue
            if not (is_elementwise(node) or node.is_op(*_MOVES, *REDUCTIONS)):
                return False
            others = [v for v in node.operands if v not in own and v.dtype.is_float]
            if is_elementwise(node) and any(_is_gated(other, source, value) for other in others):
                gates = True
            elif node.output not in own:
                own.add(node.output)
                pending.append(node.output)
    return gates


def _is_gated(data: Value, gate: Value, origin: Value) -> bool:
    inputs = [value for value in origin.graph.inputs if value is not origin]
    if data.constant or data.shape is None or gate.shape is None or data not in dependents(inputs):
        return False
    is_smaller = dims.known_le(dims.product(gate.shape) + 1, dims.product(data.shape))
    return (
        is_smaller
        or not origin.dtype.is_float
        or dims.product(data.shape[:2]) != dims.product(data.shape)
    )


def table_rows(value: Value) -> int | None:
    """The size of the smallest table that an input indexes."""
    lookups = (use.node for _, use in _ends(value) if use.node.is_op("Gather") and use.slot == 1)
    sizes = ((node.operands[0].shape or (None,))[node.get("axis")] for node in lookups)
    return min((size for size in sizes if isinstance(size, int)), default=None)


def tested_for(value: Value) -> float | None:
    """The number that an input is compared with, such as the id of padding."""
    for _, (node, slot) in _ends(value):
        tensor = node.operands[1 - slot].constant if node.is_op("Equal") else None
        if tensor and tensor.size == 1 and tensor.dtype is not DType.STRING:
            number: float = tensor.array.item()
            return number
    return None


def split_data_uses(value: Value, twin: Value) -> None:
    """Have `twin` read wherever `value` is read as data, and not tested."""
    has_table = table_rows(value) is not None
    for chain, (node, slot) in list(_ends(value)):
        is_test = node.is_op(*_TESTS, "Shape") or any(n.output.dtype is DType.BOOL for n in chain)
        if (node.is_op("Gather") and slot == 1) if has_table else not is_test:
            copies = Builder(value.graph).copy(chain, {value: twin})
            node.set_input(slot, copies[chain[-1].output] if chain else twin)


def _ends(value: Value) -> Iterator[tuple[list[Node], Use]]:
    """Each use that does more than move the elements, with the nodes that lead to it."""
    pending: list[tuple[list[Node], Value]] = [([], value)]
    while pending:
        chain, source = pending.pop()
        for use in source.uses:
            if use.slot == 0 and use.node.is_op(*_MOVES) and use.node.graph is value.graph:
                pending.append(([*chain, use.node], use.node.output))
            else:
                yield chain, use
