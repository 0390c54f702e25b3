"""Rules for tensors that are repeated only to meet an op that would broadcast them anyway."""

from __future__ import annotations

import heapq

from onnxpass import Builder, Node, Shape, Tensor, Value, op, ops, rule
from onnxpass.ops import Trait
from onnxpass_passes.common.values import broadcast, depth

_MAX_READERS = 256
_MAX_SHRUNK = 16


@rule(op("ConstantOfShape", "Expand")(...))
def leave_to_broadcasting(b: Builder, root: Node) -> dict[Value, Value] | None:
    """Drop an Expand or a filled tensor, if the elementwise ops after it reach the same shape."""
    small = () if root.is_op("ConstantOfShape") else root.operands[0].shape
    region = None if small is None else _region(root.output, small)
    if not region:
        return None
    if root.is_op("Expand"):
        copies = {root.output: root.operands[0]}
    else:
        fill: Tensor | None = root.get("value")
        copies = {root.output: b.constant(fill.array.reshape(()) if fill else 0.0)}
    copies = b.copy(region, copies)
    return {node.output: copies[node.output] for node, is_whole in region.items() if is_whole}


def _region(start: Value, small: Shape) -> dict[Node, bool] | None:
    """The nodes that would see a smaller operand, each with whether its result stays whole."""
    shrunk, region = {start: small}, dict[Node, bool]()
    pending: list[tuple[int, int, Node]] = []

    def reach(value: Value) -> bool:
        if value.user_count > _MAX_READERS or len(shrunk) > _MAX_SHRUNK:
            return False
        for user in value.users:
            if user.graph is not start.graph or not ops.has(user, Trait.ELEMENTWISE):
                return False
            heapq.heappush(pending, (depth(user.output), user.id, user))
        return True

    if not reach(start):
        return None
    while pending:
        node = heapq.heappop(pending)[2]
        if node in region:
            continue
        operands = [node.operands[slot] for slot in ops.data_slots(node)]
        shapes = [shape for v in operands if (shape := shrunk.get(v, v.shape)) is not None]
        if len(shapes) < len(operands) or any(v in shrunk for v in node.operands[len(operands) :]):
            return None
        region[node] = broadcast(*shapes) == node.output.shape
        if not region[node]:
            shrunk[node.output] = broadcast(*shapes)
            if not reach(node.output):
                return None
    return region


RULES = (leave_to_broadcasting,)
