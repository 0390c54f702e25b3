"""Rules that merge Transposes, and move them until they meet."""

from __future__ import annotations

from collections.abc import Sequence

from onnxpass import Builder, Node, Value, op, ops, rule, variables
from onnxpass.ops import Places
from onnxpass_passes.cleanup.layouts import Perm, Region, inverse, transposed
from onnxpass_passes.common.exactness import rounding_rule
from onnxpass_passes.common.values import sole_user

x, perm, inner = variables("x perm inner")


@rule(op.Transpose(x, perm=perm))
def remove_identity_transpose(b: Builder, x: Value, perm: tuple[int, ...]) -> Value | None:
    """Remove a Transpose that moves nothing."""
    return x if list(perm) == sorted(perm) else None


@rule(op.Transpose(op.Transpose(x, perm=inner), perm=perm), shared=True)
def merge_transposes(b: Builder, x: Value, inner: Sequence[int], perm: Sequence[int]) -> Value:
    """Two Transposes are one."""
    return transposed(b, x, inner, perm)


def _combine_no_places(nodes: Sequence[Node]) -> bool:
    """Whether no node adds up elements, which in another layout it would do in another order."""
    rules = filter(None, map(ops.axis_rule, nodes))
    return all(axis.places is not Places.MIXED for rule in rules for axis in rule)


@rounding_rule(op.Transpose(x, perm=perm), keeps_bits=_combine_no_places)
def move_transpose_up(b: Builder, root: Node, x: Value, perm: Perm) -> dict[Value, Value] | None:
    """Move a Transpose before the nodes that do not mind the layout, if it meets others there."""
    if x.graph is not root.graph or sole_user(root.output, "Transpose"):
        return None
    region = Region(x, perm, upwards=True)
    return region.rebuild(b) if region.grow_until_it_pays() else None


@rounding_rule(op.Transpose(x, perm=perm), keeps_bits=_combine_no_places)
def move_transpose_down(b: Builder, root: Node, perm: Perm) -> dict[Value, Value] | None:
    """Move a Transpose past the nodes that read it, if it meets others or a reduction there."""
    region = Region(root.output, inverse(perm), upwards=False)
    return region.rebuild(b) if region.grow_until_it_pays() else None


RULES = (remove_identity_transpose, merge_transposes, move_transpose_up, move_transpose_down)
