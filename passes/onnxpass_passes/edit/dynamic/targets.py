"""Rewriting the nodes that state a shape: Reshape, Expand, Resize and those that fill a tensor."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from onnxpass import Builder, DType, Node, Value, ops
from onnxpass.ops import Trait
from onnxpass_passes.edit.dynamic.layouts import Layout, Layouts, NotFollowedError, around_batch
from onnxpass_passes.edit.dynamic.propagation import Propagation
from onnxpass_passes.edit.dynamic.sizes import RuntimeSizes, UnreadableSizeError

_DRAWN_LIKE = {"RandomNormal": "RandomNormalLike", "RandomUniform": "RandomUniformLike"}


def restate(b: Builder, sizes: RuntimeSizes, propagation: Propagation, node: Node) -> None:
    """Make what `node` states or reads of shapes fit the layouts that were found for it."""
    if node.is_op("Shape", "Size"):
        _keep_batch_frozen(b, sizes, node, propagation.layouts(node.operands[0]))
        return
    layouts, rule = propagation.dynamic.get(node.output), propagation.frozen.rules[node]
    if layouts is None:
        return
    if ops.has(node, Trait.RESHAPING):
        if node.operands[0] in propagation.dynamic:
            restate_reshape(b, sizes, node, propagation.layouts(node.operands[0]), layouts)
    elif node.is_op(*_DRAWN_LIKE):
        node.set_input(0, _zeros(b, sizes, layouts))
        node.set_attribute("shape", None)
        node.op_type = _DRAWN_LIKE[node.op_type]
    elif rule is not None:
        sources = propagation.layouts(node.input(0))
        stated = [
            axis.results[0]
            for axis in rule
            if axis.stated and 0 in axis.operands and sources[axis.operands[0]].is_dynamic
        ]
        _restate_target(b, sizes, propagation, node, stated)


def filled_to(
    b: Builder,
    sizes: RuntimeSizes,
    node: Node,
    inputs: Sequence[Value | None],
    layouts: Layouts,
    axes: Collection[int],
) -> Value | None:
    """A copy of a node that spreads or draws numbers over `axes`, with these layouts for them."""
    if node.is_op(*_DRAWN_LIKE):
        settings = {**node.attributes, "shape": None}
        return b.op(_DRAWN_LIKE[node.op_type], _zeros(b, sizes, layouts), **settings)
    if node.is_op(*_DRAWN_LIKE.values()) and node.operands[0].dtype is DType.FLOAT32:
        return b.like(node, _zeros(b, sizes, layouts)).output
    if node.is_op("ConstantOfShape"):
        return b.like(node, sizes.shape(layouts)).output
    if node.is_op("Expand"):
        return b.Expand(inputs[0], sizes.shape(layouts))
    if node.is_op("Tile"):
        entries = {axis: sizes.of(layouts[axis]) for axis in axes}
        return b.Tile(inputs[0], sizes.with_entries(node.operands[1], len(layouts), entries))
    if node.is_op("Resize") and _has_sizes(node):
        chosen = [layouts[axis] for axis in node.get("axes") or range(len(layouts))]
        return b.like(node, *inputs[:3], sizes.shape(chosen)).output
    return None


def _restate_target(
    b: Builder, sizes: RuntimeSizes, propagation: Propagation, node: Node, axes: Sequence[int]
) -> None:
    if not axes:
        return
    layouts, sources = propagation.layouts(node.output), propagation.layouts(node.operands[0])
    if node.is_op("Expand") and (counts := propagation.layouts(node.operands[1])):
        count = counts[0].frozen
        assert isinstance(count, int)  # Or else the rank of the result would not be known.
        entries = {axis - len(layouts) + count: b.constant([1]) for axis in axes}
        node.set_input(1, sizes.with_entries(node.operands[1], count, entries))
    elif node.is_op("Resize") and (target := node.input(3)):
        listed = [axis % len(layouts) for axis in node.get("axes") or range(len(layouts))]
        computed = target.elements if target in propagation.measured else None
        entries = {}
        for index, axis in enumerate(listed):
            is_computed = computed and not isinstance(computed[index], int)
            if axis in axes and (layouts[axis].has_batch or not is_computed):
                entries[index] = _resized(b, sizes, node, sources[axis], layouts[axis])
        node.set_input(3, sizes.with_entries(target, len(listed), entries))
    else:
        raise NotFollowedError(node, "has the size among its settings")


def _resized(b: Builder, sizes: RuntimeSizes, node: Node, old: Layout, new: Layout) -> Value:
    if node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NotFollowedError(node, "resizes to a fixed size")
    try:
        return sizes.of(new)
    except UnreadableSizeError:
        return b.Mul(sizes.of(old), new.frozen // old.frozen)


def restate_reshape(
    b: Builder, sizes: RuntimeSizes, node: Node, old: Layouts, new: Layouts
) -> None:
    """Make a reshaping node turn the layouts `old` into `new`."""
    source, result = around_batch(old), around_batch(new)
    if source and result and source[0].frozen != result[0].frozen:
        node.set_input(0, _batch_moved(b, sizes, node.operands[0], source[:2], result[:2]))
        old = ()
    elif node.is_op("Squeeze", "Unsqueeze") and node.get("axes"):
        longer, shorter = (old, new) if node.is_op("Squeeze") else (new, old)
        units = _unit_axes(node, len(longer))
        if units and [own for a, own in enumerate(longer) if a not in units] == list(shorter):
            return
    copied = [axis < len(old) and old[axis] == layout for axis, layout in enumerate(new)]
    unknown = [axis for axis, layout in enumerate(new) if not isinstance(layout.dim, int)]
    entries: list[Value | None] = []
    for axis, layout in enumerate(new):
        if axis in unknown and copied[axis]:
            entries.append(b.constant([0]))
        elif unknown == [axis]:
            entries.append(None)
        else:
            entries.append(_entry(b, sizes, node, axis, layout))
    if entries.count(None) > 1:
        raise NotFollowedError(node, "has several sizes that are not known")
    node.op_type, node.attributes = "Reshape", {}
    node.set_input(1, b.Concat(*(entry or b.constant([-1]) for entry in entries), axis=0))


def _batch_moved(
    b: Builder, sizes: RuntimeSizes, value: Value, old: Layouts, new: Layouts
) -> Value:
    """`value` as [before, batch, rest], where `old` and `new` have those first two axes."""
    for front in old, new[::-1]:
        target = b.Concat(sizes.shape(front), b.constant([-1]), axis=0)
        value = b.Transpose(b.Reshape(value, target), perm=[1, 0, 2])
    return value


def _unit_axes(node: Node, rank: int) -> set[int]:
    axes = node.get("axes")
    return {axis % rank for axis in axes} if isinstance(axes, tuple) else set()


def _entry(b: Builder, sizes: RuntimeSizes, node: Node, axis: int, layout: Layout) -> Value | None:
    """One entry of a Reshape's target, or None if only -1 can stand there."""
    try:
        return sizes.of(layout)
    except UnreadableSizeError:
        entries = node.operands[1].elements if node.is_op("Reshape") else None
        if layout.has_batch or entries is None or isinstance(entries[axis], int):
            return None
        return b.Gather(node.operands[1], [axis])


def _keep_batch_frozen(b: Builder, sizes: RuntimeSizes, node: Node, layouts: Layouts) -> None:
    """What the model computes from a shape, it has to compute as it did for one batch."""
    if not any(layout.has_batch for layout in layouts):
        return
    entries = {a: sizes.of(own.frozen_batch) for a, own in enumerate(layouts) if own.has_batch}
    node.set_input(0, sizes.with_entries(b.Shape(node.operands[0]), len(layouts), entries))
    if node.is_op("Size"):
        node.op_type, node.attributes = "ReduceProd", {"keepdims": 0}
    else:
        axes = np.arange(len(layouts), dtype=np.int64)[node.get("start", 0) : node.get("end")]
        node.op_type, node.attributes = "Gather", {}
        node.set_input(1, b.constant(axes))


def _has_sizes(resize: Node) -> bool:
    is_plain = resize.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    return is_plain and bool(resize.get("sizes"))


def _zeros(b: Builder, sizes: RuntimeSizes, layouts: Layouts) -> Value:
    """What a random op takes its shape from. Float32 is also its default type."""
    return b.Expand(b.constant(0, DType.FLOAT32), sizes.shape(layouts))
