"""Rules for sequences that only carry tensors from one node to the next."""

from __future__ import annotations

from onnxpass import Builder, Node, Value, op, rule, variables
from onnxpass_passes.common.values import axis_of

x, position = variables("x position")

_MAX_ITEMS = 256


@rule(op.SequenceAt(op.SequenceConstruct(...).named("made"), position), shared=True)
def pick_from_sequence(b: Builder, root: Node, made: Node) -> Value | None:
    """An item of a sequence that was just made is the tensor that went into it."""
    index, items = root.get("position"), made.operands
    return items[index] if isinstance(index, int) and -len(items) <= index < len(items) else None


@rule(op.ConcatFromSequence(op.SequenceConstruct(...).named("made"), ...))
def concat_without_sequence(b: Builder, root: Node, made: Node) -> Value | None:
    """Tensors are joined without being a sequence first."""
    return None if root.get("new_axis") else b.Concat(*made.operands, axis=root.get("axis"))


@rule(op.SplitToSequence(x, ...))
def split_without_sequence(b: Builder, root: Node, x: Value) -> dict[Value, Value] | None:
    """A SplitToSequence whose items are all picked at constant places is a Split."""
    sizes, readers = _item_sizes(root), root.output.users
    if not sizes or not all(r.is_op("SequenceAt") and r.graph is root.graph for r in readers):
        return None
    places = [reader.get("position") for reader in readers]
    if not all(isinstance(place, int) and -len(sizes) <= place < len(sizes) for place in places):
        return None
    axis = axis_of(root)
    if root.input(1) is None and not root.get("keepdims"):
        return {r.output: b.Gather(x, p, axis=axis) for r, p in zip(readers, places, strict=True)}
    parts = b.node("Split", x, axis=axis, split=sizes, outputs=len(sizes)).results
    return {reader.output: parts[place] for reader, place in zip(readers, places, strict=True)}


def _item_sizes(node: Node) -> list[int] | None:
    split, axis, shape = node.get("split", 1), axis_of(node), node.operands[0].shape
    if axis is None or shape is None or (node.input(1) and not node.get("keepdims")):
        return None
    if isinstance(split, tuple):
        return list(split)
    size = shape[axis]
    if not (isinstance(split, int) and isinstance(size, int) and size <= split * _MAX_ITEMS):
        return None
    return [min(split, size - start) for start in range(0, size, split)] if split > 0 else None


RULES = (pick_from_sequence, concat_without_sequence, split_without_sequence)
