"""Giving inputs other shapes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnxpass import (
    Context,
    Contract,
    Edit,
    Model,
    PassError,
    RunError,
    Runner,
    TensorType,
    UsageError,
    Value,
    dims,
)
from onnxpass_passes.cleanup import FoldConstants
from onnxpass_passes.common.contracts import OnlyRuns, OnNewInputs
from onnxpass_passes.common.lookup import find_input
from onnxpass_passes.common.opsets import require_opset
from onnxpass_passes.edit.dynamic.contract import BATCH_SIZES, ByFrozenModel
from onnxpass_passes.edit.dynamic.guards import guard_lengths
from onnxpass_passes.edit.dynamic.marks import NotFollowedError
from onnxpass_passes.edit.dynamic.padding import LeakTest, Padding
from onnxpass_passes.edit.dynamic.thaw import declare_dim, settle_shapes
from onnxpass_passes.edit.dynamic.unfreeze import open_sizes
from onnxpass_passes.edit.faults import readers_checked

_Size = int | str | None
_Changes = dict[tuple[str, int], _Size]
"""The new size of each axis of each input that gets one."""


@dataclass(frozen=True)
class SetShape(Edit):
    """Give inputs other shapes: fix a dynamic size, or change a fixed one. The outputs follow.

    A fixed size is followed through the graph as in unfreeze, and constants that hold it are
    adapted or named. Other inputs that share a named dim get its new size too.
    """

    shapes: Mapping[str, tuple[int | str | None, ...]]
    """The new shape of each input. A dim is a number, a name, or None to leave it."""

    def apply(self, model: Model, context: Context) -> Contract:
        changes = self._changes(model)
        groups = _frozen_groups(model, changes)
        could_run = _run_fault(model, context) is None
        contract: Contract = OnNewInputs()
        advice, position = "Choose a size that the model can take.", model.journal.position
        try:
            contract = _reopen(model, context, groups, changes) if groups else contract
        except NotFollowedError as error:
            if not all(isinstance(size, int) for size in changes.values()):
                raise PassError(f"cannot change the shapes: {error}. Try pad_dynamic.") from None
            # The nodes may take the new size as they are, which the checks below will tell.
            model.journal.rollback(position)
            contract, advice = OnlyRuns(), f"It could not be adapted, because {error}."
            context.warn(f"{error}, so no constant was adapted to the new shapes")
        inputs = [find_input(model, name) for name, _ in changes]
        with readers_checked(model, inputs, advice):
            for (name, axis), size in changes.items():
                declare_dim(find_input(model, name), axis, size)
        if groups:
            context.run(FoldConstants())
        model.refresh_annotations()
        with context.tentatively():
            model.graph.set_outputs([replace(o, declared=None) for o in model.graph.outputs])
            fault = could_run and _run_fault(model, context)
        if fault:
            raise PassError(f"the model would not run with these shapes: {fault}. {advice}")
        return contract

    def _changes(self, model: Model) -> _Changes:
        if not self.shapes:
            raise UsageError('set_shape needs shapes, as in {"input_ids": [1, 256]}')
        changes: _Changes = {}
        named: dict[dims.Dim, _Size] = {}
        for name, shape in self.shapes.items():
            value = find_input(model, name)
            if not isinstance(value.type, TensorType) or value.rank not in (None, len(shape)):
                raise PassError(f"the input {name!r} is {value.type}, and set_shape keeps the rank")
            if any(isinstance(size, int) and not -1 <= size <= dims.MAX_SIZE for size in shape):
                raise UsageError(f"{list(shape)} is not a shape")
            if value.rank is None:
                value.declare(TensorType.of(value.dtype, [None] * len(shape)))
            for axis, (old, size) in enumerate(zip(value.shape or (), shape, strict=True)):
                if size is None or size == (old if isinstance(old, int) else str(old)):
                    continue
                changes[name, axis] = f"{name}_dim{axis}" if size == -1 else size
                if not isinstance(old, int) and named.setdefault(old, size) != size:
                    raise PassError(f"the dim {old} cannot be both {named[old]} and {size}")
        for value in model.graph.inputs:
            for axis, old in enumerate(value.shape or ()):
                if old in named and named[old] != -1:
                    changes.setdefault((value.name, axis), named[old])
        return changes


def _frozen_groups(model: Model, changes: _Changes) -> dict[str, dict[str, int]]:
    """The fixed sizes that change, each with a name and the axis of each input that has it."""
    groups: dict[str, dict[str, int]] = defaultdict(dict)
    for (name, axis), size in changes.items():
        old = (find_input(model, name).shape or ())[axis]
        if isinstance(old, int) and old:
            label = size if isinstance(size, str) else f"axis {axis} ({old} to {size})"
            groups[label][name] = axis
    return groups


def _reopen(
    model: Model, context: Context, groups: dict[str, dict[str, int]], changes: _Changes
) -> Contract:
    require_opset(model, context, 11, "sizes have to be computed while they change")
    settle_shapes(context)
    chosen = {label: {find_input(model, n): a for n, a in g.items()} for label, g in groups.items()}
    wanted = {label: changes[next(iter(group.items()))] for label, group in groups.items()}
    fixed = {label: size for label, size in wanted.items() if isinstance(size, int)}
    batch = next((label for label, axes in chosen.items() if _is_batch(axes)), "")
    frozen = model.copy()
    rows, paddings = open_sizes(
        model, context, chosen, batch, {n: fixed.get(n) for n in chosen}, {}
    )
    for padding in (padding for padding in paddings if padding.name not in fixed):
        guard_lengths(chosen[padding.name], padding.name, padding.frozen)
    is_comparable = len(changes) == sum(map(len, groups.values())) and 0 not in fixed.values()
    if not is_comparable or not all(_can_pad(frozen, context, p, fixed) for p in paddings):
        return OnlyRuns()
    if rows is not None:
        rows = replace(rows, sizes=[fixed[batch]] if batch in fixed else BATCH_SIZES)
    return ByFrozenModel(paddings, rows, fixed)


def _is_batch(axes: Mapping[Value, int]) -> bool:
    return all(axis == 0 and (value.rank or 0) > 1 for value, axis in axes.items())


def _can_pad(frozen: Model, context: Context, padding: Padding, fixed: Mapping[str, int]) -> bool:
    """Whether the original, on padded input, says what the result should be."""
    try:
        leaks = LeakTest(frozen, context, padding).best(dict.fromkeys(padding.masks, 0))[1]
    except RunError:
        return False
    return not leaks and fixed.get(padding.name, 0) <= padding.frozen


def _run_fault(model: Model, context: Context) -> RunError | None:
    try:
        runner = Runner(model, context.runtime)
        runner.run(runner.usable_feeds(context.feeds, count=1)[0])
    except RunError as error:
        return error
    return None
