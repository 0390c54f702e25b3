"""Making frozen sizes dynamic: one sweep that follows them and rewrites each node in turn.

A node is rewritten before the next is looked at, so inference always sees a graph that is right so
far. That is how the model's own arithmetic on a length, such as computed pads, stays in force.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxpass import Builder, Context, Dim, Model, Node, TensorType, dims, ops
from onnxpass.ops import Places, Trait
from onnxpass_passes.cleanup import EliminateDeadNodes, Simplify
from onnxpass_passes.common.lookup import dependents
from onnxpass_passes.edit.dynamic.frozen import FrozenFacts, flatten_graph
from onnxpass_passes.edit.dynamic.idioms import replace_idioms
from onnxpass_passes.edit.dynamic.layouts import (
    Factor,
    Layout,
    Layouts,
    NotFollowedError,
    with_batch_alone,
)
from onnxpass_passes.edit.dynamic.limits import Guess, Limits
from onnxpass_passes.edit.dynamic.operands import OperandAdapter
from onnxpass_passes.edit.dynamic.positions import check_positions
from onnxpass_passes.edit.dynamic.propagation import Propagation
from onnxpass_passes.edit.dynamic.scan import plan_rows, scan_rows
from onnxpass_passes.edit.dynamic.selection import NewDim, declared_dims
from onnxpass_passes.edit.dynamic.sizes import RuntimeSizes, UnreadableSizeError
from onnxpass_passes.edit.dynamic.targets import restate, restate_reshape

_COMMON_NUMBERS = 32
"""A number up to this is too common to be taken for a size just because it equals one."""


@dataclass(frozen=True)
class Rewritten:
    """Where the new dims ended up, and what that rests on."""

    batch: NewDim | None
    lengths: Sequence[NewDim]
    limits: Limits
    outputs: Mapping[str, Layouts]
    """The layouts of each output, or in a Scan those of one row, if its rank is known."""
    row_axes: Mapping[str, int | None]
    """Where outputs have their rows, or None if on a new first axis. Those left out have none."""
    measuring: frozenset[str]
    """The outputs whose values are computed from a length as a number."""
    warnings: Sequence[str]


def make_dynamic(
    model: Model, context: Context, batch: NewDim | None, lengths: Sequence[NewDim]
) -> Rewritten:
    """Make these sizes of the inputs dynamic. A batch of 1 whose rows mix runs in a Scan.

    Raises:
        NotFollowedError: If that cannot be done. The caller then has to undo the changes.
    """
    frozen = _prepared(model, context, lengths)
    try:
        return _vectorized(model, context, frozen, batch, lengths)
    except NotFollowedError as error:
        obstacle = error
    if batch is not None and not lengths:
        # With no length to read, any graph will do that computes the same for the frozen batch.
        checkpoint = model.checkpoint()
        if context.run(Simplify()):
            with contextlib.suppress(NotFollowedError):
                return _vectorized(model, context, _prepared(model, context, ()), batch, ())
        checkpoint.rollback()
    if batch is None or batch.frozen != 1:
        raise obstacle
    places = plan_rows(model, frozen, batch)
    row = _sweep(model, context, frozen, None, lengths)
    scan_rows(model, batch, places)
    warning = f"{obstacle}, so the model runs in a Scan, once for each row of {batch.name!r}"
    return replace(row, batch=batch, row_axes=places, warnings=[warning, *row.warnings])


def find_batch(
    model: Model, context: Context, candidates: Sequence[NewDim], *, may_scan: bool
) -> NewDim | None:
    """Which of these dims is a batch, going by the graph alone.

    That is one on axis 0, or else one of size 1, whose rows stay apart. With `may_scan`, a size of
    1 on axis 0 is a batch even if they do not.
    """
    leading = [new for new in candidates if any(axis == 0 for _, axis in new.axes)]
    for new in dict.fromkeys([*leading, *(new for new in candidates if new.frozen == 1)]):
        if may_scan and new.frozen == 1 and new in leading:
            return new
        with context.tentatively(), contextlib.suppress(NotFollowedError):
            _sweep(model, context, _prepared(model, context, ()), new, ())
            return new
    return None


def declare_outputs(model: Model, rewritten: Rewritten, fixed: Mapping[str, int]) -> None:
    """State the outputs' dims as they were followed, which reads better than what is inferred.

    `fixed` has the sizes of the new dims that got a number.
    """
    for slot, output in enumerate(model.graph.outputs):
        kind, layouts = output.type, rewritten.outputs.get(output.name)
        if not isinstance(kind, TensorType) or layouts is None:
            continue
        place, batch = rewritten.row_axes.get(output.name, -1), rewritten.batch
        stated = declared_dims(output.declared)[1 if place is None else 0 :]
        sizes: list[Dim | str | None] = []
        for axis, layout in enumerate(layouts):
            dim = batch.symbol if batch and axis == place and not layout.has_batch else layout.dim
            dim = dims.evaluate(dim, fixed)
            own = stated[axis] if len(stated) == len(layouts) else None
            # A size that was dynamic before keeps its name.
            is_old = dim == layout.frozen and not isinstance(dim, int)
            sizes.append(own if is_old and isinstance(own, str) else dim)
        if batch and place is None:
            sizes.insert(0, dims.evaluate(batch.symbol, fixed))
        declared = TensorType.of(kind.dtype, sizes).to_proto()
        model.graph.set_output(slot, replace(output, declared=declared))


def _prepared(model: Model, context: Context, lengths: Sequence[NewDim]) -> FrozenFacts:
    flatten_graph(model, context, lengths)
    frozen, checkpoint = FrozenFacts(model, context), model.checkpoint()
    replace_idioms(Builder(model), frozen)
    if checkpoint.changed:
        context.run(EliminateDeadNodes())
        return FrozenFacts(model, context)
    return frozen


def _vectorized(
    model: Model,
    context: Context,
    frozen: FrozenFacts,
    batch: NewDim | None,
    lengths: Sequence[NewDim],
) -> Rewritten:
    """A sweep, and if that fails, one that lets Reshapes move the batch. A failure is undone."""
    checkpoint = model.checkpoint()
    try:
        return _sweep(model, context, frozen, batch, lengths)
    except NotFollowedError:
        checkpoint.rollback()
        if batch is not None and batch.frozen == 1:
            with contextlib.suppress(NotFollowedError):
                return _sweep(model, context, frozen, batch, lengths, moves_batch=True)
            checkpoint.rollback()
        raise


def _sweep(
    model: Model,
    context: Context,
    frozen: FrozenFacts,
    batch: NewDim | None,
    lengths: Sequence[NewDim],
    *,
    moves_batch: bool = False,
) -> Rewritten:
    graph, b = model.graph, Builder(model)
    propagation = Propagation(model, frozen, batch, lengths, moves_batch=moves_batch)
    sizes = RuntimeSizes(graph)
    adapter, warnings = OperandAdapter(b, propagation, sizes), []
    for new in filter(None, (batch, *lengths)):
        new.declare(model)
    for length in lengths:
        if length.frozen == 1:
            text = "it is frozen at 1, so a tensor that holds it looks like one that is broadcast"
            propagation.limits.guesses.append(Guess(frozenset([length.name]), text))
    for value in graph.inputs:
        sizes.offer(value, propagation.layouts(value))
    for node in frozen.nodes:
        warnings += _check_numbers(propagation, node, lengths)
        try:
            _rewrite(b, propagation, sizes, adapter, node)
        except UnreadableSizeError:
            raise NotFollowedError(node, "needs a size that no tensor before it has") from None
    try:
        layouts = _output_layouts(model, propagation, sizes, adapter, batch)
    except UnreadableSizeError:
        raise NotFollowedError("an output", "needs a size that no tensor has") from None
    numbers = [
        node
        for node in frozen.nodes
        if ops.has(node, Trait.ELEMENTWISE) and not propagation.measured.isdisjoint(node.operands)
        if node.output in propagation.dynamic or node.output.dtype.is_float
    ]
    measuring = dependents(
        [*numbers, *(o.value for o in graph.outputs if o.value in propagation.measured)]
    )
    context.run(EliminateDeadNodes())
    for node, copies in adapter.redrawn.items():
        if copies > 1 or node.alive:
            raise NotFollowedError(node, "draws numbers that are read at different sizes")
    return Rewritten(
        batch,
        lengths,
        propagation.limits,
        layouts,
        {name: a for name, own in layouts.items() for a, x in enumerate(own) if x.has_batch},
        frozenset(output.name for output in graph.outputs if output.value in measuring),
        warnings,
    )


def _rewrite(
    b: Builder, propagation: Propagation, sizes: RuntimeSizes, adapter: OperandAdapter, node: Node
) -> None:
    check_positions(b, propagation, node)
    needs, rule = propagation.follow(node), propagation.frozen.rules[node]
    for slot, wanted in needs.items():
        operand, axes = node.inputs[slot], (rule and rule.of_operand(slot, a) for a in wanted)
        assert operand is not None
        is_weight = any(axis and axis.places is Places.MIXED for axis in axes)
        node.set_input(slot, adapter.adapt(operand, wanted, is_weight=is_weight))
    restate(b, sizes, propagation, node)
    for value in node.results:
        sizes.offer(value, propagation.layouts(value))


def _output_layouts(
    model: Model,
    propagation: Propagation,
    sizes: RuntimeSizes,
    adapter: OperandAdapter,
    batch: NewDim | None,
) -> dict[str, Layouts]:
    """The layouts of the outputs. One that is only made to the inputs' shape gets rows too."""
    graph, found = model.graph, {}
    shaped = dependents(value for value, _ in batch.values(model)) if batch else set()
    for slot, output in enumerate(graph.outputs):
        layouts = propagation.layouts(output.value)
        if (parted := with_batch_alone(layouts)) != layouts:
            reshape = Builder(model).node("Flatten", output.value)
            restate_reshape(Builder(model), sizes, reshape, layouts, parted)
            graph.set_output(slot, replace(output, value=reshape.output))
            layouts = parted
        if any(layout.outside_batch != 1 for layout in layouts):
            raise NotFollowedError(output.value, "interleaves the size with another")
        lacks_rows = output.value in shaped and not any(layout.has_batch for layout in layouts)
        if lacks_rows and len(layouts) > 1 and batch and layouts[0] == Layout.fixed(batch.frozen):
            rows = Layout.of(Factor(batch.frozen, batch.symbol, is_batch=True))
            graph.set_output(slot, replace(output, value=adapter.adapt(output.value, {0: rows})))
            layouts = (rows, *layouts[1:])
        if layouts or propagation.frozen.shapes.get(output.value) is not None:
            found[output.name] = layouts
    return found


def _check_numbers(propagation: Propagation, node: Node, lengths: Sequence[NewDim]) -> list[str]:
    """Look for a length that is baked into a number, and return what to warn of.

    In `sum / 100` after a reduction over 100 places, that is likely enough to count as a guess.
    """
    if not lengths or not ops.has(node, Trait.ELEMENTWISE):
        return []
    arrays = (propagation.frozen.array(v) for v in node.operands if v not in propagation.measured)
    numbers = [a for a in arrays if a is not None and a.size <= 4 and a.dtype.kind in "fi"]

    def holds(size: object) -> bool:
        return isinstance(size, int) and any(
            np.isclose(array, number, rtol=1e-6, atol=0).any()
            for array in numbers
            for number in (size, 1 / size)
        )

    for value in node.operands if numbers else ():
        source = value.producer
        if source in propagation.mixers and source and ops.has(source, Trait.REDUCING):
            reduced = set(propagation.layouts(source.operands[0])) - set(propagation.layouts(value))
            for layout in reduced:
                if layout.lengths and holds(layout.frozen):
                    text = f"the {layout.frozen} in {node} is not the length, and stays"
                    propagation.limits.guesses.append(Guess(layout.lengths, text))
                    return []
    return [
        f"{node} holds the number {length.frozen} or its reciprocal, which stays as it is. If that "
        f"stands for {length.name!r}, the result is wrong at other sizes"
        for length in lengths
        if length.frozen > _COMMON_NUMBERS and holds(length.frozen)
        if any(value in propagation.dynamic for value in node.operands)
    ]
