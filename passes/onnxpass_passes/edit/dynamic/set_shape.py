"""Giving inputs other shapes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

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
    dims,
)
from onnxpass_passes.cleanup import FoldConstants
from onnxpass_passes.common.contracts import OnlyRuns, OnNewInputs
from onnxpass_passes.common.lookup import find_input, select_renamed, select_with
from onnxpass_passes.common.opsets import require_opset
from onnxpass_passes.edit.dynamic.contract import BATCH_SIZES, ByFrozenModel, Rows
from onnxpass_passes.edit.dynamic.layouts import NotFollowedError
from onnxpass_passes.edit.dynamic.lengths import limit_length, note_guesses, trial_sizes
from onnxpass_passes.edit.dynamic.limits import ValidSizes
from onnxpass_passes.edit.dynamic.outputs import Rewritten, declare_outputs
from onnxpass_passes.edit.dynamic.padding import Padding
from onnxpass_passes.edit.dynamic.rewriting import find_batch, make_dynamic
from onnxpass_passes.edit.dynamic.selection import NewDim, declare_dim, declared_dims, with_dim
from onnxpass_passes.edit.faults import readers_checked

_Changes: TypeAlias = dict[tuple[str, int], int | str]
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
        if not self.shapes:
            raise UsageError('set_shape needs shapes, as in {"input_ids": [1, 256]}')
        shapes = select_with(self.shapes, (value.name for value in model.graph.inputs), "input")
        changes: _Changes = {}
        for name, shape in shapes.items():
            changes |= _changes_of(model, name, shape)
        return _change_inputs(model, context, _with_shared_dims(model, changes))


@dataclass(frozen=True)
class SetDims(Edit):
    """Fix or rename dynamic dims by their names, in every input and output that has them."""

    dims: Mapping[str, int | str]
    """For the name of each dim, its size or its new name, as in {"batch": 1}."""

    def apply(self, model: Model, context: Context) -> Contract:
        if not self.dims:
            raise UsageError('set_dims needs dims, as in {"batch": 1}')
        graph = model.graph
        stated = {value.name: declared_dims(value.declared) for value in graph.inputs}
        shapes = [*stated.values(), *(declared_dims(output.declared) for output in graph.outputs)]
        names = [dim for shape in shapes for dim in shape if isinstance(dim, str)]
        wanted = select_with(self.dims, names, "dim")
        texts = select_renamed({key: str(size) for key, size in self.dims.items()}, names, "dim")
        wanted |= {name: texts[name] for name, size in wanted.items() if isinstance(size, str)}
        for name, size in wanted.items():
            if size == "" or (isinstance(size, int) and not 0 <= size <= dims.MAX_SIZE):
                raise UsageError(f"the dim {name!r} cannot be {size!r}")
            is_derived = not any(name in shape for shape in stated.values())
            if is_derived and isinstance(size, int) and name in self.dims:
                raise PassError(
                    f"only outputs have the dim {name!r}, so its size follows from the inputs"
                )
        changes = {
            (name, axis): wanted[dim]
            for name, shape in stated.items()
            for axis, dim in enumerate(shape)
            if isinstance(dim, str) and dim in wanted
        }
        contract = _change_inputs(model, context, changes)
        _restate_outputs(model, wanted)
        return contract


def _restate_outputs(model: Model, wanted: Mapping[str, int | str]) -> None:
    """State the sizes that inference proves, and for the other dims the `wanted` names."""
    outputs = list(model.graph.outputs)
    for slot, output in enumerate(outputs):
        stated, declared = declared_dims(output.declared), output.declared
        shape = output.value.shape if output.value.rank == len(stated) else None
        for axis, dim in enumerate(stated):
            size = wanted.get(dim) if isinstance(dim, str) else None
            if shape and isinstance(proven := shape[axis], int):
                declared = with_dim(declared, axis, proven)
            elif size is not None:
                declared = with_dim(declared, axis, size if isinstance(size, str) else None)
        outputs[slot] = replace(output, declared=declared)
    model.graph.set_outputs(outputs)


def _changes_of(model: Model, name: str, shape: Sequence[int | str | None]) -> _Changes:
    value = find_input(model, name)
    if not isinstance(value.type, TensorType) or value.rank not in (None, len(shape)):
        raise PassError(f"the input {name!r} is {value.type}, and set_shape keeps the rank")
    if any(isinstance(size, int) and not -1 <= size <= dims.MAX_SIZE for size in shape):
        raise UsageError(f"{list(shape)} is not a shape")
    if value.rank is None:
        value.declare(TensorType.of(value.dtype, [None] * len(shape)))
    return {
        (name, axis): f"{name}_dim{axis}" if size in (-1, "", "?") else size
        for axis, (old, size) in enumerate(zip(declared_dims(value.declared), shape, strict=True))
        if size is not None and size != old
    }


def _with_shared_dims(model: Model, changes: _Changes) -> _Changes:
    """`changes`, and the same for the other axes that have the name of a changed one."""
    places: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for value in model.graph.inputs:
        for axis, dim in enumerate(declared_dims(value.declared)):
            if isinstance(dim, str):
                places[dim].append((value.name, axis))
    result = dict(changes)
    for dim, group in places.items():
        given = (changes[p] for p in group if p in changes and changes[p] != f"{p[0]}_dim{p[1]}")
        sizes = list(dict.fromkeys(given))
        # Exporters put one name on axes of one input that differ, as in [1, dynamic, dynamic].
        is_ambiguous = len({name for name, _ in group}) < len(group)
        if len(sizes) > 1 and not is_ambiguous:
            raise PassError(f"the dim {dim} cannot be both {sizes[0]} and {sizes[1]}")
        if len(sizes) == 1 and not is_ambiguous:
            result = dict.fromkeys(group, sizes[0]) | result
    return result


def _change_inputs(model: Model, context: Context, changes: _Changes) -> Contract:
    targets = _frozen_dims(model, changes)
    could_run = _run_fault(model, context) is None
    contract: Contract = OnNewInputs()
    contract.compared_with = "the original, on inputs of the new shapes"
    advice, checkpoint = "Choose a size that the model can take.", model.checkpoint()
    is_all = len(changes) == sum(len(new.axes) for new in targets)
    if targets:
        try:
            contract = _change_frozen(model, context, targets, is_all)
        except NotFollowedError as error:
            if any(isinstance(size, str) for size in targets.values()):
                raise PassError(
                    f"cannot change the shapes: {error}. {error.advice}".strip()
                ) from None
            # The nodes may take the new size as they are, which the checks below will tell.
            checkpoint.rollback()
            contract, advice = OnlyRuns(), f"It could not be adapted, because {error}."
            context.warn(f"{error}, so no constant was adapted to the new shapes")
        if 0 in targets.values():
            contract = OnlyRuns()
    with readers_checked(model, [find_input(model, name) for name, _ in changes], advice):
        for (name, axis), size in changes.items():
            declare_dim(find_input(model, name), axis, size)
    if targets:
        context.run(FoldConstants())
    if isinstance(contract, ByFrozenModel):
        _restate_outputs(model, {})
    model.refresh_annotations()
    with context.tentatively():
        model.graph.set_outputs([replace(o, declared=None) for o in model.graph.outputs])
        fault = could_run and _run_fault(model, context)
    if fault:
        raise PassError(f"the model would not run with these shapes: {fault}. {advice}")
    return contract


def _frozen_dims(model: Model, changes: _Changes) -> dict[NewDim, int | str]:
    """The fixed sizes that change, each with its new size.

    Axes of several inputs are one dim if they change alike. Those of one input are, if named alike.
    """
    groups: dict[tuple[int, int | str, int], list[tuple[str, int]]] = defaultdict(list)
    seen: Counter[object] = Counter()
    for (name, axis), size in changes.items():
        old = declared_dims(find_input(model, name).declared)[axis]
        if isinstance(old, int) and old > 0:
            groups[old, size, 0 if isinstance(size, str) else seen[name, old, size]].append(
                (name, axis)
            )
            seen[name, old, size] += 1
    found: dict[NewDim, int | str] = {}
    for (old, size, _), axes in groups.items():
        label = size if isinstance(size, str) else f"axis {axes[0][1]} of {axes[0][0]}"
        if any(new.name == label for new in found):
            raise PassError(f"the axes that are to be {label!r} differ in size now")
        found[NewDim(label, old, tuple(axes))] = size
    return found


def _change_frozen(
    model: Model, context: Context, targets: Mapping[NewDim, int | str], is_all: bool
) -> Contract:
    """Make the sizes dynamic, as unfreeze does. The caller then fixes those that get a number.

    `is_all` says that no other size changes.
    """
    require_opset(model, context, 11, "sizes have to be computed while they change")
    has_rows = all(find_input(model, name).rank != 1 for new in targets for name, _ in new.axes)
    batch = find_batch(model, context, list(targets), may_scan=has_rows)
    lengths = [new for new in targets if new is not batch]
    paddings = [Padding.plan(model, length, {}) for length in lengths]
    original = model.copy() if lengths else None
    rewritten = make_dynamic(model, context, batch, lengths)
    fixed = {new.name: size for new, size in targets.items() if isinstance(size, int)}
    _check_sizes(rewritten, fixed)
    valid = []
    for length in lengths:
        if (size := fixed.get(length.name)) is None:
            valid.append(limit_length(model, context, rewritten, length, None))
        else:
            note_guesses(context, rewritten, length, size)
            valid.append(ValidSizes(size, 1, size))
    for warning in rewritten.warnings:
        context.warn(warning)
    if is_all:
        declare_outputs(model, rewritten, fixed)
    counts = [fixed[batch.name]] if batch and batch.name in fixed else BATCH_SIZES
    return ByFrozenModel(
        paddings,
        rewritten.outputs,
        trial_sizes(paddings, valid),
        Rows(batch, rewritten.row_axes, counts) if batch else None,
        original,
        leaky=frozenset(length.name for length in lengths),
        measuring=rewritten.measuring,
        guessed=rewritten.guessed,
        starts_from_result=not is_all,
    )


def _check_sizes(rewritten: Rewritten, fixed: Mapping[str, int]) -> None:
    limits, lengths = rewritten.limits, rewritten.lengths
    sizes = {length.name: fixed.get(length.name, length.frozen) for length in lengths}
    if all(sizes.values()) and (node := limits.objector(sizes)):
        frozen = {length.name: length.frozen for length in lengths}
        wrong = (n for n in lengths if limits.objector(frozen | {n.name: sizes[n.name]}))
        terms = ", and ".join(f"{n.name} must be {limits.valid_sizes(n, lengths)}" for n in wrong)
        raise PassError(f"the model would not run with these shapes, because of {node}: {terms}")


def _run_fault(model: Model, context: Context) -> RunError | None:
    try:
        runner = Runner(model, context.runtime.reference)
        runner.run(runner.usable_feeds(context.feeds, count=1)[0])
    except RunError as error:
        return error
    return None
