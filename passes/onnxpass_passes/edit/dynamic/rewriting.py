"""Making frozen sizes dynamic: one sweep that follows them and rewrites each node in turn.

A node is rewritten before the next is looked at, so inference always sees a graph that is right so
far. That is how the model's own arithmetic on a length, such as computed pads, stays in force.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from onnxpass import Builder, Context, Model, Node
from onnxpass.ops import Places
from onnxpass_passes.cleanup import EliminateDeadNodes, Simplify
from onnxpass_passes.edit.dynamic.frozen import FrozenFacts, flatten_graph
from onnxpass_passes.edit.dynamic.idioms import replace_idioms
from onnxpass_passes.edit.dynamic.layouts import NotFollowedError
from onnxpass_passes.edit.dynamic.limits import Guess
from onnxpass_passes.edit.dynamic.numbers import check_numbers, measuring_outputs
from onnxpass_passes.edit.dynamic.operands import OperandAdapter
from onnxpass_passes.edit.dynamic.outputs import Rewritten, output_layouts
from onnxpass_passes.edit.dynamic.positions import check_positions
from onnxpass_passes.edit.dynamic.propagation import Propagation
from onnxpass_passes.edit.dynamic.scan import plan_rows, scan_rows
from onnxpass_passes.edit.dynamic.selection import NewDim
from onnxpass_passes.edit.dynamic.sizes import RuntimeSizes, UnreadableSizeError
from onnxpass_passes.edit.dynamic.targets import restate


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
        warnings += check_numbers(propagation, node)
        try:
            _rewrite(b, propagation, sizes, adapter, node)
        except UnreadableSizeError:
            raise NotFollowedError(node, "needs a size that no tensor before it has") from None
    try:
        layouts = output_layouts(model, propagation, sizes, adapter, batch)
    except UnreadableSizeError:
        raise NotFollowedError("an output", "needs a size that no tensor has") from None
    measuring = measuring_outputs(model, propagation)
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
        measuring,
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
