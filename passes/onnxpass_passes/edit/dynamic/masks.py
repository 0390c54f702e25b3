"""Telling the inputs that hold data from those, or the uses of those, that define a mask."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from onnxpass import Builder, DType, Node, Use, Value, ops
from onnxpass.ops import Trait
from onnxpass_passes.common.lookup import outermost


def is_mask(value: Value) -> bool:
    """Whether an input only says which places count, as its use shows. Its name says nothing.

    Before it is mixed with anything, a mask meets floats that come from other inputs. One that
    holds floats could be data itself, so it must also have fewer elements than those.
    """
    if table_rows(value):
        return False
    data = _computed_from(other for other in value.graph.inputs if other is not value)
    own = _computed_from([value]) - data
    readers = {node for source in own for node in source.users if not _measures(node)}
    meetings = [(n, v) for n in readers for v in n.operands if v in data and v.dtype.is_float]
    if not value.dtype.is_float:
        return bool(meetings)
    plain = Trait.ELEMENTWISE | Trait.MOVING | Trait.REDUCING
    if not all(ops.has(node, plain) for node in readers if data.isdisjoint(node.operands)):
        return False
    return any(_is_smaller(value, v) for node, v in meetings if not ops.has(node, Trait.MOVING))


def _computed_from(inputs: Iterable[Value]) -> set[Value]:
    """The inputs, and what depends on their elements."""
    found = {value for value in inputs if value.initializer is None}
    pending = list(found)
    while pending:
        readers = (outermost(node) for node in pending.pop().users if not _measures(node))
        results = {value for node in readers for value in node.results} - found
        found |= results
        pending += results
    return found


def _measures(node: Node) -> bool:
    return node.is_op("Shape", "Size")


def _is_smaller(mask: Value, data: Value) -> bool:
    """Going by the fixed sizes. Dynamic ones, such as a batch, are taken to be in both."""
    shapes = [value.shape for value in (mask, data) if value.shape is not None]
    counts = [math.prod(size for size in shape if isinstance(size, int)) for shape in shapes]
    return len(counts) == 2 and counts[0] < counts[1]


def table_rows(value: Value) -> int | None:
    """The size of the smallest table that an input indexes."""
    lookups = (use.node for _, use in _ends(value) if use.node.is_op("Gather") and use.slot == 1)
    sizes = (shape[node.get("axis")] for node in lookups if (shape := node.operands[0].shape))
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
        is_cast_to_bool = value.dtype is not DType.BOOL and any(
            step.output.dtype is DType.BOOL for step in chain
        )
        is_test = ops.has(node, Trait.COMPARING) or node.is_op("IsNaN") or is_cast_to_bool
        if (node.is_op("Gather") and slot == 1) if has_table else not is_test:
            copies = Builder(value.graph).copy(chain, {value: twin})
            node.set_input(slot, copies[chain[-1].output] if chain else twin)


def _ends(value: Value) -> Iterator[tuple[list[Node], Use]]:
    """Each use that does more than move the elements, with the nodes that lead to it."""
    pending: list[tuple[list[Node], Value]] = [([], value)]
    while pending:
        chain, source = pending.pop()
        for use in source.uses:
            if use.slot == 0 and _only_moves(use.node) and use.node.graph is value.graph:
                pending.append(([*chain, use.node], use.node.output))
            else:
                yield chain, use


def _only_moves(node: Node) -> bool:
    is_single = node.output_count == 1 and len(ops.data_slots(node)) == 1
    return is_single and (ops.has(node, Trait.MOVING) or node.is_op("Cast"))
