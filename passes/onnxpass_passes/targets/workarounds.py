"""Rewrites that step round a fault of a runtime, as against an op that it lacks."""

from __future__ import annotations

import copy
import math
import re
from dataclasses import dataclass

import numpy as np

from onnxpass import (
    Builder,
    Context,
    Contract,
    DType,
    Edit,
    Model,
    Node,
    Pass,
    Value,
    op,
    rule,
    variables,
)
from onnxpass_passes.common.values import producer

(x,) = variables("x")

RECURRENT = ("GRU", "LSTM", "RNN")


def barrier(b: Builder, value: Value) -> Value:
    """The same floats, behind a node through which no runtime matches a pattern."""
    return b.Min(value, math.inf)


def has_scalar(node: Node | None, at_least: float = 0) -> bool:
    """Whether an operand is one constant number of at least this magnitude."""
    tensors = (value.constant for value in node.operands) if node else ()
    return any(t and t.size == 1 and abs(float(t.array.item())) >= at_least for t in tensors)


def is_huge_mask_product(node: Node) -> bool:
    """Whether this is `(1 - mask) * -3.4e38`, whose distribution would swallow what is added."""
    if not (node.is_op("Mul") and node.output.dtype.is_float and has_scalar(node, at_least=1e6)):
        return False
    return any(has_scalar(producer(value, "Sub", "Add")) for value in node.operands)


@rule(op.Mul(...), since_opset=8)
def shield_mask_product(b: Builder, root: Node) -> Node | None:
    """Keep `(1 - mask) * huge` from being multiplied out."""
    if not is_huge_mask_product(root):
        return None
    return b.like(root, *(v if v.constant else barrier(b, v) for v in root.operands))


def is_one_plus_tanh(node: Node) -> bool:
    """Whether this is `1 + Tanh(x)`, the heart of the approximation of Gelu."""
    if not node.is_op("Add") or not any(producer(value, "Tanh") for value in node.operands):
        return False
    return any(
        t and t.size == 1 and t.array.item() == 1 for t in (v.constant for v in node.operands)
    )


@rule(1 + op.Tanh(x), shared=True, since_opset=7)
def tanh_as_sigmoid(b: Builder, root: Node, x: Value) -> Value | None:
    """`1 + Tanh(x)` is `2 * Sigmoid(2 * x)`."""
    return b.Mul(b.Sigmoid(b.Mul(x, 2.0)), 2.0) if x.rank == root.output.rank else None


def counts_its_padding(node: Node) -> bool:
    """Whether this is an AveragePool that pads, and counts the zeros."""
    is_pool = node.is_op("AveragePool") and node.get("count_include_pad")
    return bool(is_pool) and any(node.get("pads", ()))


@rule(op.AveragePool(x, ...))
def pad_before_pool(b: Builder, root: Node, x: Value) -> Node | None:
    """A pool that counts its padding is a Pad, and a pool without any."""
    # With ceil_mode, a last window that starts in the padding is dropped, but not one in the data.
    if not counts_its_padding(root) or root.get("ceil_mode"):
        return None
    pads = root.get("pads")
    begin, end = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    padded = b.Pad(x, pads=[0, 0, *begin, 0, 0, *end])
    return b.like(root, padded, pads=None, count_include_pad=None)


def runs_backwards(node: Node) -> bool:
    """Whether this is a recurrent layer whose one direction is the reverse."""
    return node.is_op(*RECURRENT) and node.get("direction") == "reverse"


@rule(op.any, since_opset=10)
def reverse_by_slices(b: Builder, root: Node) -> list[Value | None] | None:
    """A layer that runs backwards is a forward one on the flipped sequence, flipped again."""
    has_lengths = root.input_count > 4 and root.input(4) is not None
    if not runs_backwards(root) or has_lengths or root.get("layout"):
        return None

    def flipped(value: Value) -> Value:
        return b.Slice(value, starts=[-1], ends=[np.iinfo(np.int64).min], axes=[0], steps=[-1])

    forward = b.like(root, flipped(root.operands[0]), *root.inputs[1:], direction=None)
    return [flipped(forward.output) if root.outputs[0] else None, *forward.outputs[1:]]


def reads_stored_bools(node: Node) -> bool:
    """Whether an operand is a constant of bools, such as a causal mask."""
    return any(value.constant and value.dtype is DType.BOOL for value in node.operands)


@rule(op.any, since_opset=6)
def store_bools_as_floats(b: Builder, root: Node) -> Node | None:
    """A constant of bools is a Cast of a constant of floats."""
    if root.bodies or root.is_op("Cast") or not reads_stored_bools(root):
        return None

    def stored(value: Value | None) -> Value | None:
        if value is None or value.constant is None or value.dtype is not DType.BOOL:
            return value
        return b.Cast(b.constant(value.constant, DType.FLOAT32), to=DType.BOOL)

    return b.like(root, *map(stored, root.inputs))


def name_dims(model: Model) -> None:
    """Give each nameless dim of an input a name of its own, which any size still fits."""
    for value in model.graph.inputs:
        if value.declared is None or value.initializer is not None:
            continue
        declared = copy.deepcopy(value.declared)
        stem = re.sub(r"\W", "_", value.name, flags=re.ASCII)
        for axis, entry in enumerate(declared.tensor_type.shape.dim):
            is_fixed = entry.HasField("dim_value") and entry.dim_value >= 0
            if not is_fixed and not re.search("[A-Za-z]", entry.dim_param):
                entry.dim_param = f"dim{axis}_of_{stem}"
        if declared != value.declared:
            value.declared = declared


@dataclass(frozen=True)
class NameDims(Edit):
    """Name the dims of inputs that have no name."""

    keeps_types = True

    def apply(self, model: Model, context: Context) -> Contract:
        name_dims(model)
        return Contract()


@dataclass(frozen=True)
class DropStatedShapes(Pass):
    """Remove the stated types of inner values, which are often stale."""

    def run(self, model: Model, context: Context) -> None:
        for scope in model.graph.scopes():
            for value in scope.values():
                if value.producer and value.declared is not None and value.producer.signature:
                    value.declare(None)
