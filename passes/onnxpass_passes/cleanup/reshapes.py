"""Rules for ops that change the shape and leave the order of the elements."""

from __future__ import annotations

from collections.abc import Sequence

from onnxpass import (
    Builder,
    Node,
    NotKnown,
    Shape,
    Value,
    dims,
    op,
    ops,
    reshape_outcome,
    rule,
    variables,
)
from onnxpass.ops import Trait
from onnxpass_passes.cleanup.layouts import keeps_order
from onnxpass_passes.common.reshapes import (
    ReshapeStep,
    constant_target,
    steps_agree,
)
from onnxpass_passes.common.values import producer

x, target = variables("x target")

_REARRANGING = (*ops.named(Trait.RESHAPING), "Transpose")


@rule(op.Reshape(x, target, ...), since_opset=5)
def make_target_constant(b: Builder, root: Node, x: Value, target: Value) -> Value | None:
    """Replace a computed target by a constant, if that is the same even where sizes are 0."""
    if target.constant is not None or x.shape is None:
        return None
    constant = constant_target(x.shape, _steps([root]))
    return None if constant is None else b.Reshape(x, list(constant))


@rule(op(*_REARRANGING)(...), since_opset=5)
def merge_reshapes(b: Builder, root: Node) -> Value | None:
    """Two reshaping ops in a row become one or none. So do Transposes that move only unit axes."""
    inner = producer(root.operands[0], *_REARRANGING)
    if inner is None or not (_keeps_order(root) and _keeps_order(inner)):
        return None
    source, old, new = inner.operands[0], inner.operands[0].shape, root.output.shape
    if old is not None and old == new:
        return source
    if inner.output.user_count > 1:
        return None
    if old is None or new is None:
        is_explicit = root.is_op("Reshape") and _is_explicit(root)
        return b.like(root, source, root.operands[1]).output if is_explicit else None
    if axes := _unit_axes_between(old, new):
        return b.Unsqueeze(source, axes=axes)
    if axes := _unit_axes_between(new, old):
        return b.Squeeze(source, axes=axes)
    steps = _steps([inner, root])
    if (constant := constant_target(old, steps)) is not None:
        return b.Reshape(source, list(constant))
    if root.is_op("Reshape") and (_is_explicit(root) or steps_agree(old, steps, steps[1:])):
        return b.like(root, source, root.operands[1]).output
    return None


@rule(op.Reshape(op.Transpose(op.Reshape(x, ...).named("inner"), ...).named("middle"), ...))
def transpose_without_reshaping(
    b: Builder, root: Node, x: Value, inner: Node, middle: Node
) -> Value | None:
    """Axes that are joined, moved and parted again are only moved."""
    old, perm, steps = x.shape, middle.get("perm"), _steps([inner, root])
    if old is None or perm is None or not steps or len(old) != root.output.rank:
        return None
    cases = dims.emptiness_cases([*old, *steps[0][0], *steps[1][0]])
    if cases is None:
        return None
    moves: list[int] | None = None
    try:
        for case in cases:
            sizes = case(old)
            joined = reshape_outcome(sizes, case(steps[0][0]), steps[0][1], case)
            if joined is None:
                continue
            if not case.empty:
                groups = _groups(sizes, joined)
                moves = [axis for group in perm for axis in groups[group]] if groups else None
            moved = [joined[axis] for axis in perm]
            result = reshape_outcome(moved, case(steps[1][0]), steps[1][1], case)
            if not moves or result not in (None, tuple(sizes[axis] for axis in moves)):
                return None
    except NotKnown:
        return None
    return b.Transpose(x, perm=moves) if moves else None


def _keeps_order(node: Node) -> bool:
    return not node.is_op("Transpose") or keeps_order(node.operands[0], node.get("perm"))


def _is_explicit(reshape: Node) -> bool:
    """Whether the target copies no size, and so means the same whatever the input's shape."""
    entries = reshape.operands[1].elements
    return entries is not None and all(dims.known_different(entry, 0) for entry in entries)


def _steps(nodes: Sequence[Node]) -> tuple[ReshapeStep, ...]:
    """Each node as a Reshape, or nothing if one is not understood."""
    steps = []
    for node in nodes:
        is_reshape = node.is_op("Reshape") and node.input_count > 1
        entries = node.operands[1].elements if is_reshape else node.output.shape
        if entries is None:
            return ()
        steps.append((entries, not is_reshape or bool(node.get("allowzero"))))
    return tuple(steps)


def _unit_axes_between(short: Shape, long: Shape) -> list[int] | None:
    """The axes of size 1 by which `long` exceeds `short`."""
    axes, rest = [], list(short)
    for axis, dim in enumerate(long):
        if rest and rest[0] == dim:
            del rest[0]
        elif dim == 1:
            axes.append(axis)
        else:
            return None
    return None if rest else axes


def _groups(fine: Shape, coarse: Shape) -> list[list[int]] | None:
    """For each axis of `coarse`, the axes of `fine` that it joins."""
    groups, start = [], 0
    for size in coarse:
        ends = range(start + 1, len(fine) + 1)
        end = next((end for end in ends if dims.product(fine[start:end]) == size), None)
        if end is None:
            return None
        groups.append(list(range(start, end)))
        start = end
    return groups if start == len(fine) else None


RULES = (make_target_constant, merge_reshapes, transpose_without_reshaping)
