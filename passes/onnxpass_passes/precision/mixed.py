"""Mixed precision: some nodes in a 16-bit type and the rest in float32, with the fewest Casts.

A tensor needs one Cast if its producer and its readers are not all of one type. Some nodes must be
float32, and those that do the real work should be narrow. Dividing the cheap ones between them so
that the fewest tensors are split is a minimum cut. In `Pow -> Reshape -> Sqrt` with both ends in
float32, the Reshape stays so too, which saves two Casts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

import networkx as nx

from onnxpass import Builder, DType, Model, Node, Use, Value, ops, remove_if_unused
from onnxpass.ops import Trait
from onnxpass_passes.common.promotion import with_dtype

_CHEAP = Trait.ELEMENTWISE | Trait.MOVING | Trait.RESHAPING | Trait.REDUCING
_SMALL_BYTES = 1024


def narrow_slots(node: Node, dtype: DType) -> tuple[list[int], list[int]] | None:
    """The slots of the operands and results that would become `dtype`, if the op can take it."""
    if node.bodies or _takes_any_type(node):
        return None
    operands: list[int] = []
    results: list[int] = []
    for constraint in ops.type_constraints(node):
        if not constraint.allowed:  # A sequence's type is not converted.
            return None
        values = [node.inputs[slot] for slot in constraint.operands]
        if values and all(value and value.dtype is DType.FLOAT32 for value in values):
            if dtype in constraint.allowed:
                operands += constraint.operands
                results += constraint.results
            elif constraint.results:
                return None
    # Such a result has the type of an attribute, or of an operand under another variable.
    others = (value for slot, value in enumerate(node.outputs) if value and slot not in results)
    if not operands or any(value.dtype.is_float for value in others):
        return None
    return operands, results


def with_fewest_casts(nodes: Collection[Node], dtype: DType, *, keep_io: bool) -> list[Node]:
    """Those of `nodes`, which may all be narrow, that should be."""
    working = [node for node in nodes if not ops.has(node, _CHEAP) or _has_weight(node)]
    if not working:
        return list(nodes)
    narrow, wide, free = "narrow", "wide", set(nodes).difference(working)
    ends: dict[Value, set[object]] = defaultdict(set)
    slots = {node: narrow_slots(node, dtype) or ([], []) for node in nodes}

    def side(node: Node | None, slot: int, end: int) -> object:
        if node is None or node not in slots or slot not in slots[node][end]:
            return wide
        return node if node in free else narrow

    for value in {v for node in free for v in (*node.operands, *node.results)}:
        if value.dtype is not DType.FLOAT32 or value.constant:
            continue
        is_outer, source = value.graph.parent is None and not keep_io, value.producer
        made = side(source, source.outputs.index(value), 1) if source else wide
        ends[value].add(narrow if is_outer and value.is_input else made)
        for node, slot in value.uses:
            if node.is_return and node.graph.parent is None and not keep_io:
                ends[value].add(narrow)
            elif not _takes_any_type(node):
                ends[value].add(side(node, slot, 0))
    network: nx.DiGraph[object] = nx.DiGraph()
    network.add_nodes_from([narrow, wide, *free])
    for value, members in ends.items():
        network.add_edge((value, "in"), (value, "out"), capacity=1)
        network.add_edges_from((member, (value, "in")) for member in members)
        network.add_edges_from(((value, "out"), member) for member in members)
    _, (_, stay_wide) = nx.minimum_cut(network, narrow, wide)
    return [node for node in nodes if node not in stay_wide]


def narrow_nodes(
    model: Model, nodes: Iterable[Node], dtype: DType, interface: Collection[str]
) -> None:
    """Compute `nodes` in `dtype`, and give that type to the inputs and outputs in `interface`."""
    slots = {node: narrow_slots(node, dtype) or ([], []) for node in nodes}
    results = (node.outputs[slot] for node in slots for slot in slots[node][1])
    is_narrow = set(filter(None, results))
    inputs = [value for value in model.graph.inputs if value.name in interface]
    is_narrow.update(inputs)
    outputs = model.graph.outputs
    narrow_outputs = [slot for slot, output in enumerate(outputs) if output.name in interface]
    values = [
        v for scope in model.graph.scopes() for v in scope.values() if v.dtype is DType.FLOAT32
    ]
    replaced = []
    for value in values:
        others = []
        for node, slot in value.uses:
            is_main_return = node.is_return and node.graph is model.graph
            wanted = narrow_outputs if is_main_return else slots.get(node, ([], []))[0]
            if (slot in wanted) != (value in is_narrow) and not _takes_any_type(node):
                others.append((node, slot))
        if others:
            replaced.append(value)
            new = _converted(value, DType.FLOAT32 if value in is_narrow else dtype, len(others))
            for node, slot in others:
                node.set_input(slot, new)
    for value in inputs:
        value.declared = with_dtype(value.declared, dtype)
    model.graph.set_outputs(
        [
            replace(output, declared=with_dtype(output.declared, dtype))
            if output.name in interface
            else output
            for output in model.graph.outputs
        ]
    )
    for value in is_narrow.difference(inputs):
        if value.declared:
            value.declared = with_dtype(value.declared, dtype)
    remove_if_unused(replaced)
    model.inference.forget()


def emulate(model: Model, nodes: Iterable[Node], dtype: DType, interface: Collection[str]) -> None:
    """Round wherever `narrow_nodes` would give a tensor `dtype`, but leave all types as they are.

    That is how a GPU's kernels compute. onnxruntime's CPU kernels skip the rounding between nodes,
    which hides an overflow, and for bfloat16 they hardly exist.
    """
    uses: list[Use] = []
    for node in nodes:
        operands, results = narrow_slots(node, dtype) or ([], [])
        uses += (Use(node, slot) for slot in operands)
        uses += (use for slot in results if (result := node.outputs[slot]) for use in result.uses)
    uses += (use for value in model.graph.inputs if value.name in interface for use in value.uses)
    for slot, output in enumerate(model.graph.outputs):
        if output.name in interface:
            uses += (use for use in output.value.uses if use.node.is_return and use.slot == slot)
    rounded: dict[Value, Value] = {}
    for node, slot in dict.fromkeys(uses):
        value = node.inputs[slot]
        assert value
        if value not in rounded:
            b = Builder(value.graph)
            if (array := value.array) is not None:
                rounded[value] = b.constant(array.astype(dtype.numpy), DType.FLOAT32)
            else:
                rounded[value] = b.Cast(b.Cast(value, to=dtype), to=DType.FLOAT32)
        node.set_input(slot, rounded[value])
    remove_if_unused(rounded)


def store_narrow(weights: Iterable[Value], dtype: DType) -> None:
    """Store weights in `dtype`, although their readers take them as float32."""
    for weight in weights:
        b = Builder(weight.graph)
        narrow = b.constant(weight.constant, dtype, weight.name)
        weight.replace_uses(b.Cast(narrow, to=DType.FLOAT32))
        remove_if_unused([weight])


def _converted(value: Value, dtype: DType, readers: int) -> Value:
    b, tensor, source = Builder(value.graph), value.constant, value.producer
    # A weight that some node still reads in float32 is not stored twice.
    if tensor and (tensor.nbytes <= _SMALL_BYTES or readers == len(value.uses)):
        return b.constant(tensor, dtype, value.name)
    if source and source.is_op("Cast") and not source.operands[0].dtype.is_float:
        return b.Cast(source.operands[0], to=dtype)
    return b.Cast(value, to=dtype)


def _takes_any_type(node: Node) -> bool:
    return node.is_op("Shape", "Size", "Cast")


def _has_weight(node: Node) -> bool:
    tensors = (value.constant for value in node.operands)
    return any(t.dtype is DType.FLOAT32 and t.size > 1 for t in tensors if t)
