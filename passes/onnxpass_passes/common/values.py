"""Small questions about values and nodes that several passes share."""

from __future__ import annotations

import numpy as np

from onnxpass import DType, Node, Shape, Value, dims

END = 2**63 - 1
"""The end of a Slice that goes to the end."""


def producer(value: Value | None, *op_types: str) -> Node | None:
    """The node that computes `value`, if it is one of these standard ops."""
    node = value.producer if value else None
    return node if node and node.is_op(*op_types) and not node.has_references else None


def sole_user(value: Value, *op_types: str) -> Node | None:
    """The one node that reads `value`, if it is in the same scope and one of these ops, if any."""
    node = value.users[0] if value.user_count == 1 else None
    if node is None or node.is_return or node.graph is not value.graph or node.has_references:
        return None
    return node if not op_types or node.is_op(*op_types) else None


def depth(value: Value) -> int:
    """A number that is greater than that of all which `value` depends on."""
    return value.graph.module.inference.depth_of(value)


def has_shape_of(a: Value, b: Value) -> bool:
    """Whether the two are proven to have one shape."""
    shape = a.shape
    return shape is not None and shape == b.shape


def broadcast(*shapes: Shape) -> Shape:
    """The shape that these broadcast to."""
    rank = max(map(len, shapes))
    result: Shape = (1,) * rank
    for shape in shapes:
        result = tuple(map(dims.broadcast, result, (1,) * (rank - len(shape)) + shape))
    return result


def axes_of(node: Node, name: str = "axes") -> tuple[int, ...] | None:
    """A node's `axes` or `axis`, counted from the front of its first operand, if they are known."""
    axes, rank = node.get(name), node.operands[0].rank
    axes = (axes,) if isinstance(axes, int) else axes
    if rank is None or not isinstance(axes, tuple) or not all(-rank <= a < rank for a in axes):
        return None
    return tuple(axis % rank for axis in axes)


def axis_of(node: Node) -> int | None:
    """As `axes_of`, for a node with one `axis`."""
    axes = axes_of(node, "axis")
    return axes[0] if axes else None


def is_last_axis_softmax(node: Node) -> bool:
    """Whether this is a Softmax over the last axis alone, which means the same at every opset."""
    last = (node.operands[0].rank or 0) - 1
    return node.is_op("Softmax") and (node.get("axis") == -1 or axis_of(node) == last)


def uniform_value(value: Value) -> np.generic | None:
    """The one number that fills a constant, or a constant that is only expanded."""
    tensor = value.constant
    if tensor is None and (node := producer(value, "ConstantOfShape")):
        tensor = node.get("value")
        if tensor is None:
            return np.float32(0)
    elif tensor is None and (node := producer(value, "Expand")):
        tensor = node.operands[0].constant
    if tensor is None or tensor.dtype is DType.STRING or not 0 < tensor.nbytes <= 1 << 20:
        return None
    items = tensor.array.reshape(-1, 1)
    bits = items.view(np.uint8)
    return items[0, 0] if (bits == bits[0]).all() else None
