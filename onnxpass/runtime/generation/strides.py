"""How far the convolutions and pools of a model shrink each axis of its inputs.

Each dynamic axis is followed through the graph. After `Conv(kernel 3, stride 2)` and then
`MaxPool(kernel 2, stride 2)` it has a stride of 4, and needs 5 places to leave one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnxpass import ops
from onnxpass.ir.graph import Graph, Node, Value
from onnxpass.ops import Places

InputAxis = tuple[str, int]
"""The name of an input, and one of its axes."""


class Downsampling(NamedTuple):
    """What the windows on one path do to an axis."""

    stride: int = 1
    least: int = 1
    """The smallest size at which every window still fits."""

    def join(self, other: Downsampling) -> Downsampling:
        """What suits both paths."""
        return Downsampling(max(self.stride, other.stride), max(self.least, other.least))


def downsampling(graph: Graph, nodes: Sequence[Node]) -> dict[InputAxis, Downsampling]:
    """For the dynamic axes of the inputs of `graph`, what all paths from them need."""
    paths: dict[tuple[Value | None, int], dict[InputAxis, Downsampling]] = {
        (value, axis): {(value.name, axis): Downsampling()}
        for value in graph.inputs
        for axis, dim in enumerate(value.shape if value.shape is not None else [])
        if axis and not isinstance(dim, int)
    }
    found: dict[InputAxis, Downsampling] = {}
    if not paths or not any(map(_has_windows, nodes)):
        return found
    reached = {value for value, _ in paths}
    for node in graph.walk():
        rule = None if reached.isdisjoint(node.operands) else ops.axis_rule(node)
        if rule is None:
            continue
        for axis in rule:
            # Upsampling ends a path: the skip connection that it meets carries on.
            if 0 not in axis.results or _upsamples(node, axis):
                continue
            onward: dict[InputAxis, Downsampling] = {}
            for slot, place in axis.operands.items():
                for source, before in paths.get((node.inputs[slot], place), {}).items():
                    after = _after_window(node, place - 2, before) if axis.resized else before
                    onward[source] = after.join(onward.get(source, after))
                    found[source] = after.join(found.get(source, after))
            if onward:
                paths[node.output, axis.results[0]] = onward
                reached.add(node.output)
    return found


def _has_windows(node: Node) -> bool:
    known = node.signature
    return known is not None and not {"strides", "blocksize"}.isdisjoint(known.attribute_kinds)


def _upsamples(node: Node, axis: ops.Axis) -> bool:
    interpolates = axis.places is Places.MIXED and not _has_windows(node)
    return axis.resized and (interpolates or node.is_op("ConvTranspose", "DepthToSpace"))


def _padding(pad: Node, axis: int) -> int:
    """How many places a Pad is known to add."""
    old, new = pad.operands[0].shape, pad.output.shape
    added = new[axis] - old[axis] if old and new else 0
    return added if isinstance(added, int) else 0


def _after_window(node: Node, index: int, before: Downsampling) -> Downsampling:
    """`index` counts the spatial axes."""
    if node.is_op("Pad"):
        return Downsampling(before.stride, before.least - _padding(node, index + 2) * before.stride)
    if index < 0 or not _has_windows(node):
        return before
    if block := node.get("blocksize"):
        return Downsampling(before.stride * block, before.least + (block - 1) * before.stride)

    def along(values: Sequence[object] | None, default: int, place: int = index) -> int:
        value = values[place] if values and place < len(values) else default
        return value if isinstance(value, int) else default

    weights = next((v.shape for v in node.operands[1:] if v.shape and len(v.shape) > 2), ())
    kernel, pads = node.get("kernel_shape") or weights[2:], node.get("pads")
    overhang = (along(kernel, 1) - 1) * along(node.get("dilations"), 1)
    overhang -= along(pads, 0) + along(pads, 0, len(kernel) + index)
    if node.get("auto_pad", "").startswith("SAME"):
        overhang = 0
    return Downsampling(
        before.stride * max(along(node.get("strides"), 1), 1),
        before.least + max(overhang, 0) * before.stride,
    )
