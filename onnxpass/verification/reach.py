"""Which nodes and operands could have moved the outputs that a run compared.

The search goes back from those outputs. It stops at a branch that was not taken, at an empty
tensor, at a step such as ArgMax, and at a gate that was shut: a Relu whose input was all negative,
a Where that never chose that side. A copy of the model with probes tells which were.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from onnxpass import dims, ops
from onnxpass.ir.builder import Builder
from onnxpass.ir.graph import Graph, Node, Output, Use, Value
from onnxpass.ir.types import DType, TensorType
from onnxpass.model import Model
from onnxpass.verification.changes import Change, return_node

Obstacle: TypeAlias = Use | Graph | Value
"""What may have stood in the way: a gate's operand, a body that may not run, or an empty value."""

_NUDGE = 0.9375
_NOTICEABLE = 1e-6


def reach(roots: Iterable[Value], is_passable: Callable[[Obstacle], bool]) -> set[Change]:
    """The nodes and operands from which a path leads to `roots`, over obstacles that let it by."""
    found: set[Change] = set()
    pending, seen = list(roots), set[Node]()

    def follow(node: Node) -> bool:
        """Go on through the operands, and say whether the node's result depends on any."""
        is_open = not node.operands or node.is_op("Shape", "Size")
        for slot, value in enumerate(node.inputs):
            if value is None or node.is_op("Shape", "Size"):
                continue
            use = Use(node, slot)
            if not (is_gate(use) or is_step(use)) or is_passable(use):
                found.add(use)
                pending.append(value)
                is_open |= is_gate(use) or not ops.has(node, ops.Trait.MASKING)
        is_gated = any(is_gate(Use(node, slot)) for slot in range(node.input_count))
        return is_open or not is_gated

    while pending:
        value = pending.pop()
        node = value.producer
        if node is None or is_empty(value):
            continue
        if (may_be_empty(value) and not is_passable(value)) or node in seen:
            continue
        seen.add(node)
        if follow(node):
            found.add(node)
        for body in node.bodies:
            if body.outputs and is_passable(body):
                follow(return_node(body))
    return found


def can_matter(obstacle: Obstacle) -> bool:
    """Whether any run on numbers might get past. What is chosen only in place of NaN never is."""
    if not isinstance(obstacle, Use) or not obstacle.node.is_op("Where") or obstacle.slot != 1:
        return True
    test = obstacle.node.operands[0].producer
    return test is None or not test.is_op("IsNaN")


def is_gate(use: Use) -> bool:
    """Whether a change of this float operand may leave the node's result as it is."""
    node, value = use.node, use.node.inputs[use.slot]
    if value is None or not ops.has(node, ops.Trait.MASKING) or not value.dtype.is_float:
        return False
    if ops.has(node, ops.Trait.UNARY) and use.slot:
        return False
    # A constant factor is either never 0, or always.
    return not (node.is_op("Mul") and node.operands[1 - use.slot].constant is not None)


def is_step(use: Use) -> bool:
    """Whether this float operand is rounded or compared, which hides most of its errors."""
    value = use.node.inputs[use.slot]
    is_computed = value is not None and value.constant is None and value.dtype.is_float
    return is_computed and ops.has(use.node, ops.Trait.STEP)


def is_empty(value: Value) -> bool:
    """Whether a tensor never has elements, so that no change can show in it."""
    return value.shape is not None and 0 in value.shape


def may_be_empty(value: Value) -> bool:
    """Whether a tensor has elements on some inputs, and none on others."""
    if not isinstance(value.type, TensorType):
        return False
    return value.shape is None or not all(dims.known_le(1, d) or d == 0 for d in value.shape)


class Probes:
    """Outputs that are added to a copy of some nodes, and tell which obstacles a run passed."""

    def __init__(self, obstacles: Collection[Obstacle]) -> None:
        self._names: dict[Hashable, str] = {}
        self._probed: dict[Hashable, Obstacle] = {}
        for obstacle in obstacles:
            self._probed.setdefault(_key(obstacle), obstacle)

    @property
    def values(self) -> list[Value]:
        """The values whose copies `attach` needs."""
        return [_anchor(obstacle) for obstacle in self._probed.values()]

    def attach(self, copy: Model, copies: Sequence[Value], changes: Collection[Change]) -> None:
        """Make the probes the only outputs of `copy`.

        An activation right after one of `changes` has to be open in each of its channels.
        """
        b, outputs = Builder(copy), list[Output]()
        for (key, obstacle), anchor in zip(self._probed.items(), copies, strict=True):
            self._names[key] = f"probe {len(outputs)}"
            outputs.append(Output(self._names[key], _probe(b, obstacle, anchor, changes)))
        copy.graph.set_outputs(outputs)

    def passed(self, obstacle: Obstacle, readings: Mapping[str, object]) -> bool:
        """Whether the run that gave these outputs got past `obstacle`."""
        reading = readings.get(self._names.get(_key(obstacle), ""))
        return reading is not None and bool(np.all(np.asarray(reading) > _NOTICEABLE))


def can_probe(obstacle: Obstacle, nodes: Collection[Node]) -> bool:
    """Whether the obstacle is at one of `nodes`, and of a kind for which there is a probe."""
    if isinstance(obstacle, Value):
        return obstacle.producer in nodes
    if isinstance(obstacle, Graph):
        return obstacle.owner in nodes
    node = obstacle.node
    return node in nodes and is_gate(obstacle) and node.output.dtype.is_float


def _key(obstacle: Obstacle) -> Hashable:
    """Tensors with the same dynamic dims are empty together, so one probe serves them all."""
    if isinstance(obstacle, Value) and obstacle.shape is not None:
        return frozenset(dim for dim in obstacle.shape if not isinstance(dim, int))
    return obstacle


def _anchor(obstacle: Obstacle) -> Value:
    if isinstance(obstacle, Value):
        return obstacle
    node = obstacle.owner if isinstance(obstacle, Graph) else obstacle.node
    assert node is not None
    return node.output


def _probe(b: Builder, obstacle: Obstacle, anchor: Value, changes: Collection[Change]) -> Value:
    """A tensor whose elements are all above 0 if the run passes the obstacle."""
    node = anchor.producer
    if isinstance(obstacle, Value) or node is None:
        return b.Size(anchor)
    if isinstance(obstacle, Graph):
        return _body_probe(b, obstacle, node)
    inputs, operand = list(node.inputs), obstacle.node.inputs[obstacle.slot]
    assert operand is not None
    inputs[obstacle.slot] = b.Mul(inputs[obstacle.slot], b.constant(_NUDGE, operand.dtype))
    moved = b.Sub(b.like(node, *inputs).output, anchor)
    if obstacle.node.output.dtype is not DType.FLOAT32:
        moved = b.Cast(moved, to=DType.FLOAT32)
    if b.opset >= 9:  # A mask of minus infinity, for one, has made some NaN.
        moved = b.Where(b.IsNaN(moved), np.float32(0), moved)
    return b.ReduceL1(moved, axes=_pooled_axes(obstacle, operand, changes), keepdims=0)


def _pooled_axes(gate: Use, operand: Value, changes: Collection[Change]) -> list[int] | None:
    """All axes but the channels, where new weights may be wrong in one that is dead. Or None."""
    layer, rank = operand.producer, operand.rank or 0
    if layer is None or rank < 2 or not ops.has(gate.node, ops.Trait.UNARY):
        return None
    weights = [
        slot for slot, v in enumerate(layer.inputs) if v and v.constant and v.constant.size > 1
    ]
    if not any(layer in changes or Use(layer, slot) in changes for slot in weights):
        return None
    channels = 1 if layer.is_op("Conv", "ConvTranspose") else rank - 1
    return [axis for axis in range(rank) if axis != channels]


def _body_probe(b: Builder, body: Graph, owner: Node) -> Value:
    if owner.is_op("If"):
        assert body.owner is not None
        is_then = body is body.owner.attributes["then_branch"]
        return b.Identity(owner.operands[0]) if is_then else b.Not(owner.operands[0])
    if not owner.is_op("Loop"):
        return b.Size(owner.operands[-1])
    # The trip count and the condition, as far as they are given, allow a first trip.
    limits = [b.Reshape(b.Cast(v, to=DType.FLOAT32), [1]) for v in owner.inputs[:2] if v]
    return b.Concat(b.constant([1.0]), *limits, axis=0)
