"""Following dynamic factors through a Reshape, which merges axes and cuts them into parts."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from onnxpass import Dim, Node, Shape, dims, ops
from onnxpass_passes.edit.dynamic.layouts import (
    Factor,
    Layout,
    Layouts,
    NotFollowedError,
    lengths_of,
)
from onnxpass_passes.edit.dynamic.limits import Limits


def reshaped(
    node: Node,
    rule: ops.AxisRule,
    old: Layouts,
    shape: Shape,
    asked: Mapping[int, Dim],
    limits: Limits,
) -> Layouts:
    """The layouts of a reshaping node's result.

    Args:
        node: The node, and `rule` its axis rule.
        old: The layouts of its operand.
        shape: The frozen shape of its result.
        asked: By axis, the entries of its target that can follow a length: -1, or computed ones.
        limits: Gets what the lengths must obey, such as that the parts of a cut come out even.

    Raises:
        NotFollowedError: If a size is cut into parts, and nothing says which of them is dynamic.
    """
    if 0 in shape:
        raise NotFollowedError(node, "reshapes a tensor without elements")
    kept = {axis.operands[0]: axis.results[0] for axis in rule if axis.operands and axis.results}
    layouts, cuts = _regrouped(old, shape, kept)
    computed = {axis: dim for axis, dim in asked.items() if dim != -1}
    if cuts or not all(layouts[axis].lengths for axis in computed):
        layouts = _as_asked(node, old, layouts, cuts, asked, limits)
    for axis, dim in computed.items():
        limits.require_equal(node, dim, layouts[axis].frozen_batch.dim)
    return layouts


def _as_asked(
    node: Node,
    old: Layouts,
    new: Layouts,
    cuts: Sequence[range],
    asked: Mapping[int, Dim],
    limits: Limits,
) -> Layouts:
    """Where a length is cut, the target has to say which part follows it, as in [-1, 4]."""
    is_told = all(any(axis in asked for axis in cut) for cut in cuts)
    keeps_batch = any(own.has_batch for own in old) == any(own.has_batch for own in new)
    if not (is_told and keeps_batch and lengths_of(old)):
        raise NotFollowedError(node, "cuts the size into parts")
    layouts, total = list(new), dims.product(layout.one_row.dim for layout in old)
    chosen = [a for a, dim in asked.items() if dim != -1 or any(a in cut for cut in cuts)]
    for axis in sorted(chosen, key=lambda axis: asked[axis] == -1):
        own = layouts[axis]
        if own.outside_batch != 1 or (own.has_batch and asked[axis] != -1):
            raise NotFollowedError(node, "cuts the size into parts")
        others = dims.product(item.one_row.dim for a, item in enumerate(layouts) if a != axis)
        dim = total // others if asked[axis] == -1 else asked[axis]
        limits.require_at_least(node, dim, 1)
        part = Factor(own.one_row.frozen, dim, lengths=lengths_of(old))
        layouts[axis] = Layout.of(*own.batch.factors, part)
    limits.require_equal(node, total, dims.product(item.one_row.dim for item in layouts))
    return tuple(layouts)


def _regrouped(old: Layouts, new: Shape, kept: Mapping[int, int]) -> tuple[Layouts, list[range]]:
    """Follow the dynamic factors through a Reshape to the frozen shape `new`.

    A factor keeps its stride, the number of elements between two of its places, and so it lies in
    the axis whose strides span its own. A factor of 1 fits in several, and goes by preference to
    where `kept` says that its axis went.

    Returns:
        The layouts of the result, and for each factor that the Reshape cuts into parts, the axes
        that those parts lie in. The layouts leave such a factor out.
    """
    strides = [dims.product(new[axis + 1 :]) for axis in range(len(new))]
    factors = [(axis, factor) for axis, layout in enumerate(old) for factor in layout.factors]
    moving = [
        _Moving(factor, dims.product(f.frozen for _, f in factors[i + 1 :]), kept.get(axis))
        for i, (axis, factor) in enumerate(factors)
        if factor.is_dynamic
    ]
    choices = [item.fitting_axes(new, strides) for item in moving]
    placed: list[list[_Moving]] = [[] for _ in new]
    cuts, earliest = [], 0
    for index, item in enumerate(moving):
        latest = min((max(axes) for axes in choices[index + 1 :] if axes), default=len(new))
        if axes := [axis for axis in choices[index] if earliest <= axis <= latest]:
            earliest = item.best_of(axes, new, strides)
            placed[earliest].append(item)
        else:
            cuts.append(item.spanned_axes(new, strides))
    layouts = tuple(map(_filled, placed, new, strides))
    first = factors[0][1] if len(moving) == 1 else None
    if cuts and new and first and first.is_batch and first.frozen == 1:
        # Rows that lie one after another do so in any shape, even one whose sizes are not known.
        return (Layout.of(first, *layouts[0].factors), *layouts[1:]), []
    return layouts, cuts


@dataclass(frozen=True)
class _Moving:
    """A dynamic factor on its way through a Reshape."""

    factor: Factor
    stride: Dim
    preferred: int | None

    @property
    def extent(self) -> Dim:
        return self.stride * self.factor.frozen

    def fitting_axes(self, shape: Shape, strides: Sequence[Dim]) -> list[int]:
        return [
            axis
            for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
            if _divides(stride, self.stride) and _divides(self.extent, size * stride)
        ]

    def best_of(self, axes: Collection[int], shape: Shape, strides: Sequence[Dim]) -> int:
        def preference(axis: int) -> tuple[bool, ...]:
            is_alone = shape[axis] == self.factor.frozen
            holds_features = axis == len(shape) - 1
            is_outermost = shape[axis] * strides[axis] == self.extent
            return is_alone and axis == self.preferred, is_alone, not holds_features, is_outermost

        return max(axes, key=preference)

    def spanned_axes(self, shape: Shape, strides: Sequence[Dim]) -> range:
        outer = sum(dims.known_le(self.extent, stride) for stride in strides)
        extents = (size * stride for size, stride in zip(shape, strides, strict=True))
        return range(outer, len(shape) - sum(dims.known_le(e, self.stride) for e in extents))


def _filled(items: Sequence[_Moving], size: Dim, stride: Dim) -> Layout:
    """The axis that holds these factors, with fixed ones in the gaps between them."""
    factors, extent = [], size * stride
    for item in items:
        factors += [*Layout.fixed(extent // item.extent).factors, item.factor]
        extent = item.stride
    return (
        Layout.of(*factors, *Layout.fixed(extent // stride).factors)
        if items
        else Layout.fixed(size)
    )


def _divides(divisor: Dim, dim: Dim) -> bool:
    return dims.exact_quotient(dim, divisor) is not None
