"""Rewriting a graph so that a frozen size of its inputs is dynamic."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxpass import Builder, Context, Dim, Model, Node, Shape, Value, dims
from onnxpass_passes.cleanup import EliminateDeadNodes, InlineFunctions, no_ops, reshapes
from onnxpass_passes.cleanup.folding import folding_rules
from onnxpass_passes.common.values import RESHAPES
from onnxpass_passes.edit.dynamic.fitting import Fitter
from onnxpass_passes.edit.dynamic.flow import Flow, Marks
from onnxpass_passes.edit.dynamic.marks import NotFollowedError


@dataclass(frozen=True)
class Thawed:
    """What was assumed, and where the size ends up."""

    flow: Flow
    outputs: Mapping[str, Marks]
    guesses: list[str]
    limits: list[str]


def settle_shapes(context: Context) -> None:
    """Turn the model's arithmetic on fixed shapes into constants, as `Flow` needs it."""
    context.run(InlineFunctions(), EliminateDeadNodes())
    context.apply(
        [
            no_ops.remove_identity,
            no_ops.remove_whole_slice,
            reshapes.transpose_without_reshaping,
            *folding_rules(weights=False),
        ]
    )


def declare_dim(value: Value, axis: int, dim: int | str | None) -> None:
    """State another size or name for one axis of an input, and leave the rest of its type."""
    declared = copy.deepcopy(value.declared)
    assert declared is not None
    entry = declared.tensor_type.shape.dim[axis]
    entry.ClearField("value")
    if dim is not None:
        setattr(entry, "dim_value" if isinstance(dim, int) else "dim_param", dim)
    value.declared = declared


def thaw(model: Model, axes: Mapping[Value, int], name: str, *, is_batch: bool) -> Thawed:
    """Make these axes of the inputs the dynamic dim `name`. Raises `NotFollowedError`."""
    graph = model.graph
    flow, nodes = Flow(graph, axes, name, is_batch=is_batch), graph.nodes
    if flow.obstacles:
        raise flow.obstacles[0]
    outputs = {output.name: flow.marks.get(output.value, ()) for output in graph.outputs}
    for output in graph.outputs:
        if not all(mark.is_outermost(output.value.shape or ()) for mark in outputs[output.name]):
            raise NotFollowedError(output.value, "interleaves the size with another")
    frozen = {v: v.shape or () for node in nodes for v in (*node.operands, *node.results)}
    for value, axis in axes.items():
        declare_dim(value, axis, name)
    fitter = Fitter(graph, is_batch=is_batch)
    for node in nodes:
        for slot, mark in flow.misfits.get(node, ()):
            operand = node.inputs[slot]
            assert operand is not None
            node.set_input(slot, fitter.fit(operand, mark))
        _Retargeter(flow, fitter, frozen).visit(node)
    return Thawed(flow, outputs, fitter.guesses, fitter.limits)


@dataclass(frozen=True)
class _Retargeter:
    """Rebuilds the targets of nodes that spell out a shape. Shared constants stay as they are."""

    flow: Flow
    fitter: Fitter
    frozen: Mapping[Value, Shape]

    def visit(self, node: Node) -> None:
        b = Builder(node.graph)
        if node.is_op("Shape") and (marks := self.flow.marks.get(node.operands[0])):
            return self._keep_frozen(b, node, marks)
        marks = self.flow.marks.get(node.output, ()) if node.results else ()
        if not marks:
            return None
        if node.is_op(*RESHAPES) and not node.is_op("Unsqueeze"):
            target = b.Concat(*self._entries(b, node, marks), axis=0)
            node.op_type, node.attributes = "Reshape", {}
            node.set_input(1, target)
        elif node.is_op("Expand"):
            target = node.operands[1]
            count = (target.shape or (0,))[0]
            places = np.arange(len(self.frozen[node.output]))[-count:]
            node.set_input(1, b.Where(np.isin(places, [mark.axis for mark in marks]), 1, target))
        elif node.is_op("Resize") and (sizes := node.input(3)) and not node.get("axes"):
            is_marked = np.isin(np.arange(node.output.rank or 0), [mark.axis for mark in marks])
            pairs = zip(self.frozen[node.output], self.frozen[node.operands[0]], strict=True)
            factors = [
                new // old if own else 1 for own, (new, old) in zip(is_marked, pairs, strict=True)
            ]
            node.set_input(3, b.Where(is_marked, b.Mul(b.Shape(node.operands[0]), factors), sizes))
        return None

    def _keep_frozen(self, b: Builder, node: Node, marks: Marks) -> None:
        """What reads the shape was followed as if it were frozen, so it has to stay so."""
        shape, uses = self.frozen[node.operands[0]], node.output.uses
        axes = range(len(shape))[node.get("start", 0) : node.get("end")]
        sizes = node.output
        for mark in (mark for mark in marks if mark.axis in axes):
            old = b.Div(b.Mul(sizes, mark.size.frozen), self.fitter.size(mark.size))
            is_fixed = isinstance(shape[mark.axis], int)
            sizes = b.Where(
                np.array(axes) == mark.axis, shape[mark.axis] if is_fixed else old, sizes
            )
        node.output.replace_uses(sizes, uses)

    def _entries(self, b: Builder, node: Node, marks: Marks) -> list[Value]:
        source, entries = node.operands[0], list[Value | None]()
        old, marked = self.frozen[source], {mark.axis for mark in self.flow.marks[source]}
        for axis, size in enumerate(self.frozen[node.output]):
            own = [mark for mark in marks if mark.axis == axis]
            times: Dim = size // dims.product(mark.size.frozen for mark in own)
            same = [a for a, dim in enumerate(old) if dim == size and a not in marked]
            if isinstance(times, int):
                entry = self.fitter.size(own[0].size, times) if own else b.constant([times])
                for mark in own[1:]:
                    entry = b.Mul(entry, self.fitter.size(mark.size))
                entries.append(entry)
            elif same and not own:
                entries.append(b.Gather(b.Shape(source), same[:1]))
            elif not own and node.is_op("Reshape") and _spells_out(node, axis):
                entries.append(b.Gather(node.operands[1], [axis]))
            else:
                entries.append(None)
        if entries.count(None) > 1:
            raise NotFollowedError(node, "has several sizes that are not known")
        return [entry or b.constant([-1]) for entry in entries]


def _spells_out(reshape: Node, axis: int) -> bool:
    entries = reshape.operands[1].elements
    return entries is not None and entries[axis] not in (0, -1)
