"""What each input of a graph is for, as far as the nodes that read it tell.

An input is followed through the nodes that only move its elements or add a constant to them, to
the nodes that really use it. In `Gather(table[100, 8], Reshape(ids) + 2)`, `ids` is an index from
0 to 97. The result holds no part of the graph, which may change afterwards.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnxpass import dims, ops
from onnxpass.ir.graph import Graph, Node, Value
from onnxpass.ir.tensors import Tensor
from onnxpass.ir.types import DType, Shape, Type, type_from_proto
from onnxpass.ops import Trait
from onnxpass.runtime.generation.operands import Interval, Maker, Requirement, Role, requirement

_LEAST_FILL = 1e3
"""A constant of this magnitude beside a mask is there to switch scores off."""
_MAX_SETTING_SIZE = 16


@dataclass(frozen=True)
class Demand:
    """What one node asks of an input."""

    role: Role
    make: Maker
    shapes: tuple[Shape, ...]
    """Of the node's operands. One that is omitted or of unknown rank has no axes."""
    settings: Mapping[str, Any]
    offset: float
    """What is added to the input on its way to the node."""
    is_partial: bool
    """Whether the operand has another number of elements, as when a shape is made of parts."""


@dataclass(frozen=True)
class Usage:
    """An input and what the graph does with it."""

    name: str
    type: Type | None
    shape: Shape | None
    """The input's shape in the terms of inference, which the demands are written in."""
    default: Tensor | None
    role: Role
    demands: tuple[Demand, ...]
    thresholds: tuple[float, ...]
    """The constants that the input is compared with."""
    is_counted: bool
    """Whether it is an integer that is turned into a float, as a count of samples is."""
    is_free: bool
    """Whether nothing computed from its values becomes a size, an index or a trip count."""


class _Read(NamedTuple):
    """A node that uses the elements of an input, plus `offset`."""

    node: Node
    slot: int
    offset: float
    callers: tuple[Node, ...]
    """The calls of functions on the way."""

    @property
    def value(self) -> Value:
        return self.node.inputs[self.slot]  # type: ignore[return-value]

    @property
    def other(self) -> Value:
        """The other operand of a binary op."""
        return self.outside(self.node.operands[1 - self.slot])

    def outside(self, value: Value) -> Value:
        """`value` or, for a parameter of a function, the argument: only that has a shape."""
        for call in reversed(self.callers):
            if not value.is_input or value.graph.parent:
                break
            value = call.input(value.graph.inputs.index(value)) or value
        return value


def study_inputs(graph: Graph, nodes: Sequence[Node]) -> list[Usage]:
    """The usage of each input of `graph`. `nodes` are all those of its model."""
    constrained = _constrained_values(nodes)
    reads = {value: list(_reads(value)) for value in graph.inputs}
    demands = {value: _demands(value, reads[value]) for value in graph.inputs}
    id_shapes = [
        value.shape
        for value in graph.inputs
        if value.rank == 2 and any(demand.role is Role.INDEX for demand in demands[value])
    ]
    return [
        Usage(
            name=value.name,
            type=type_from_proto(value.declared),
            shape=value.shape,
            default=value.initializer if isinstance(value.initializer, Tensor) else None,
            role=_role(value, reads[value], demands[value], value.shape in id_shapes),
            demands=demands[value],
            thresholds=tuple(dict.fromkeys(_thresholds(reads[value]))),
            is_counted=value.dtype.is_integer and any(r.value.dtype.is_float for r in reads[value]),
            is_free=value not in constrained,
        )
        for value in graph.inputs
    ]


def _reads(source: Value, offset: float = 0, callers: tuple[Node, ...] = ()) -> Iterator[_Read]:
    """The uses of the elements of `source`, in subgraphs and functions too."""
    pending, seen = [(source, offset, callers)], {source}
    while pending:
        value, offset, callers = pending.pop()
        for node, slot in value.uses:
            read = _Read(node, slot, offset, callers)
            onward = _passed_on(read)
            if onward is None:
                yield read
                continue
            for step in onward:
                if step[0] not in seen:
                    seen.add(step[0])
                    pending.append(step)


def _passed_on(read: _Read) -> list[tuple[Value, float, tuple[Node, ...]]] | None:
    """Where the elements go next, unless the node uses them."""
    node, slot, offset, callers = read
    if function := node.graph.module.callee(node):
        return [(value, offset, (*callers, node)) for value in function.graph.inputs[slot:][:1]]
    if node.is_op("Shape", "Size"):
        return []
    if node.has_references:
        return None
    if (node.is_op("Loop") and slot >= 2) or node.is_op("Scan"):
        return [(value, offset, callers) for value in node.bodies[0].inputs[slot:][:1]]
    if node.is_op("Cast") and node.get("to") == DType.BOOL and read.value.dtype is not DType.BOOL:
        return None
    if (_moves(node) and slot in ops.data_slots(node)) or (node.is_op("Where") and slot > 0):
        return [(result, offset, callers) for result in node.results]
    shifts = node.is_op("Add") or (node.is_op("Sub") and slot == 0)
    if shifts and read.value.dtype.is_integer and (shift := _scalar(read.other)) is not None:
        return [(node.output, offset + (shift if node.is_op("Add") else -shift), callers)]
    return None


def _moves(node: Node) -> bool:
    return ops.has(node, Trait.MOVING) or node.is_op("Cast", "CastLike")


def _demands(source: Value, reads: Sequence[_Read]) -> tuple[Demand, ...]:
    demands = []
    for read in reads:
        if wanted := requirement(read.node, read.slot) or _beside_range(source, read):
            operands = [value and read.outside(value) for value in read.node.inputs]
            shapes = tuple(() if v is None or v.shape is None else v.shape for v in operands)
            is_partial = source.shape is not None and dims.known_different(
                dims.product(source.shape), dims.product(shapes[read.slot])
            )
            demands.append(Demand(*wanted, shapes, _settings(read.node), read.offset, is_partial))
    return tuple(demands)


def _beside_range(source: Value, read: _Read) -> Requirement | None:
    """`arange(n) < lengths` makes a mask, and `arange(n) == ids` encodes ids as one-hot rows."""
    if not source.dtype.is_integer or not ops.has(read.node, Trait.COMPARING):
        return None
    other = read.other
    while (node := other.producer) and _moves(node):
        other = node.operands[0]
    stored = other.constant
    if stored is not None and 1 < stored.size == max(stored.shape):
        counts_up = stored.array.ravel().tolist() == list(range(stored.size))
    else:
        counts_up = node is not None and node.is_op("Range")
    if not counts_up:
        return None
    slot = 1 - read.slot
    if read.node.is_op("Equal"):
        return Requirement(Role.INDEX, lambda call: Interval(0, max(call.shapes[slot]) - 1))
    return Requirement(Role.LENGTH, lambda call: Interval(1, max(call.shapes[slot])))


def _settings(node: Node) -> dict[str, Any]:
    settings = {k: v for k, v in node.attributes.items() if isinstance(v, int | tuple)}
    names = node.signature.input_names if node.signature else ()
    for name, value in zip(names, node.inputs, strict=False):
        if value and value.constant and value.constant.size <= _MAX_SETTING_SIZE:
            settings[name] = value.constant.array.tolist()
    return settings


def _role(
    source: Value, reads: Sequence[_Read], demands: Sequence[Demand], shaped_like_ids: bool
) -> Role:
    roles = {demand.role for demand in demands}
    hint = _hinted_role(source, shaped_like_ids)
    if Role.INDEX in roles:
        return Role.POSITION if hint is Role.POSITION else Role.INDEX
    for role in (Role.LENGTH, Role.SIZE, Role.SETTING):
        if role in roles:
            return role
    return Role.MASK if _is_mask(source, reads) else hint


def _hinted_role(source: Value, shaped_like_ids: bool) -> Role:
    """The last resort, for integers and bools of which the graph says nothing."""
    name, rank = source.name.lower(), source.rank
    if rank is None or not (source.dtype.is_integer or source.dtype is DType.BOOL):
        return Role.DATA
    if rank and "position" in name and source.dtype.is_integer:
        return Role.POSITION
    if rank and re.search("mask(?!ed)", name):
        return Role.MASK
    if shaped_like_ids and not re.search("pos|type|segment", name):
        return Role.MASK
    return Role.LENGTH if rank <= 1 and "len" in name and source.dtype.is_integer else Role.DATA


def _is_mask(source: Value, reads: Sequence[_Read]) -> bool:
    if not source.rank:
        return False
    if source.dtype is DType.BOOL:
        return source.rank > 1 and any(map(_switches_off, reads))
    # Data is tested for 0 too, so a mask is also used for nothing but weighting and counting.
    weights = [r for r in reads if r.node.is_op("Mul") and r.other.constant is None]
    counts = [r for r in reads if r.node.is_op("ReduceSum", "CumSum")]
    switches = [r for r in reads if _switches_off(r)]
    if source.dtype.is_float:
        return bool(switches) and len(switches) + len(weights) + len(counts) >= len(reads)
    weighs_floats = any(read.value.dtype.is_float for read in weights)
    return bool(switches) or (weighs_floats and source.rank > 1 and source.dtype.bits > 8)


def _switches_off(read: _Read) -> bool:
    """Whether the node takes the elements for truth values."""
    node = read.node
    if node.is_op("Cast", "Where", "Not", "And", "Or"):
        return True
    if node.is_op("Attention"):
        return read.slot == 3 and not read.value.dtype.is_float
    if node.is_op("Equal"):
        return _scalar(read.other) in (0, 1) and (read.value.rank or 0) > 1
    if node.is_op("Sub") and _scalar(read.other) == 1:
        return any(
            later.node.is_op("Cast")
            or (later.node.is_op("Mul") and abs(_scalar(later.other) or 0) >= _LEAST_FILL)
            for later in _reads(node.output, callers=read.callers)
        )
    return False


def _thresholds(reads: Sequence[_Read], depth: int = 2) -> Iterator[float]:
    """The constants in `x > 3` and, up to `depth` nodes further on, in `max(abs(x)) > 3`."""
    for read in reads:
        node = read.node
        if ops.has(node, Trait.COMPARING):
            if (constant := _scalar(read.other)) is not None and math.isfinite(constant):
                yield constant - read.offset
        elif depth and read.slot == 0 and (node.is_op("Abs") or ops.has(node, Trait.REDUCING)):
            yield from _thresholds(list(_reads(node.output, read.offset, read.callers)), depth - 1)


def _scalar(value: Value) -> float | None:
    while (node := value.producer) and node.is_op("Cast", "CastLike", "Identity"):
        value = node.operands[0]
    tensor = value.constant
    if tensor is None or tensor.size != 1:
        return None
    if tensor.dtype.is_integer:
        return int(tensor.array.item())
    return float(tensor.array.item()) if tensor.dtype.is_float else None


def _constrained_values(nodes: Sequence[Node]) -> set[Value]:
    """The values whose contents go into a size, an index or the condition of a Loop."""
    pending: list[Value] = []
    for node in nodes:
        for slot, value in enumerate(node.inputs):
            wanted = requirement(node, slot)
            if value and wanted and (wanted.role is Role.SIZE or not value.dtype.is_float):
                pending.append(value)
        if node.is_op("Loop"):
            pending += [output.value for output in node.bodies[0].outputs[:1]]
    found: set[Value] = set()
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            pending += _computed_from(value, nodes)
    return found


def _computed_from(value: Value, nodes: Sequence[Node]) -> list[Value]:
    node, graph = value.producer, value.graph
    if node is not None:
        # These give places within an axis, whatever the values are.
        gives_places = node.is_op("ArgMax", "ArgMin", "NonZero", "NonMaxSuppression") or (
            node.is_op("TopK") and value is not node.outputs[0]
        )
        return [] if gives_places or node.is_op("Shape", "Size") else node.dependencies
    if not value.is_input or graph is graph.module.graph:
        return []
    if graph.owner:
        return graph.owner.dependencies
    calls = (call for call in nodes if (f := graph.module.callee(call)) and f.graph is graph)
    return [operand for call in calls for operand in call.operands]
