"""Making a baked-in batch or length truly dynamic."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from onnxpass import (
    Context,
    Contract,
    Edit,
    Model,
    PassError,
    Shape,
    TensorType,
    UsageError,
    Value,
    did_you_mean,
    dims,
)
from onnxpass_passes.cleanup import Simplify
from onnxpass_passes.common.interface import replace_output
from onnxpass_passes.common.lookup import find_input
from onnxpass_passes.common.opsets import require_opset
from onnxpass_passes.edit.dynamic.contract import ByFrozenModel, Rows
from onnxpass_passes.edit.dynamic.guards import guard_lengths
from onnxpass_passes.edit.dynamic.marks import NotFollowedError, thawed_shape
from onnxpass_passes.edit.dynamic.padding import Padding, plan_padding
from onnxpass_passes.edit.dynamic.scan import scan_rows
from onnxpass_passes.edit.dynamic.selection import select_axes
from onnxpass_passes.edit.dynamic.thaw import Thawed, settle_shapes, thaw

Axes = Mapping[Value, int]


@dataclass(frozen=True)
class Unfreeze(Edit):
    """Make a batch or length that was baked in at export dynamic, with no padding at run time.

    A batch is proven to keep its rows apart; where it is not, the model runs in a Scan over the
    rows. A length rests on guesses, which are listed: shorter inputs are verified against the
    padded original, and longer ones stop the run unless `max_length` allows them.
    """

    axes: Mapping[int, str]
    """The axes to open, each with the name of its new dim."""
    inputs: tuple[str, ...] = ()
    """The inputs to change. By default, all that have the axis."""
    batch: str | None = None
    """Which new dim is the batch, or "" for none. By default the one named so, or axis 0."""
    max_length: int | None = None
    """The longest input that the model accepts. By default, the frozen length."""
    fill: Mapping[str, int | float | bool | str] = field(default_factory=dict)
    """What verification pads an input with, as in pad_dynamic."""

    def apply(self, model: Model, context: Context) -> Contract:
        select_axes(model, self.axes, self.inputs)
        if self.batch and self.batch not in self.axes.values():
            hint = did_you_mean(self.batch, self.axes.values())
            raise UsageError(f"batch names no dim of axes.{hint}")
        if self.max_length is not None and self.max_length < 1:
            raise UsageError("max_length must be at least 1")
        for name in self.fill:
            find_input(model, name)
        require_opset(model, context, 11, "sizes have to be computed at run time")
        settle_shapes(context)
        chosen = select_axes(model, self.axes, self.inputs)
        batch = guess_batch(self.axes) if self.batch is None else self.batch
        limits = dict.fromkeys(chosen.keys() - {batch}, self.max_length)
        shapes = {o.name: (o.value.shape, o.type) for o in model.graph.outputs}
        try:
            rows, paddings = open_sizes(model, context, chosen, batch, limits, self.fill)
        except NotFollowedError as error:
            raise PassError(f"cannot unfreeze the model: {error}. Try pad_dynamic.") from None
        for padding in paddings:
            guard_lengths(chosen[padding.name], padding.name, self.max_length or padding.frozen)
        context.run(Simplify())
        for name, (shape, stated) in shapes.items():
            if shape is not None and isinstance(stated, TensorType):
                sizes = _output_shape(name, shape, stated, batch, rows, paddings)
                replace_output(model, name, declared=TensorType(stated.dtype, sizes).to_proto())
        if self.max_length:
            short = [p for p in paddings if p.frozen > self.max_length]
            return ByFrozenModel(
                paddings, rows, dict.fromkeys((p.name for p in short), self.max_length)
            )
        return ByFrozenModel(paddings, rows)


def guess_batch(names: Mapping[int, str]) -> str:
    """Which of these dims, by axis, is a batch. Empty if none is."""
    named = [name for name in names.values() if "batch" in name.lower()]
    first = names.get(0, "")
    return named[0] if named else "" if re.search("seq|len|time", first.lower()) else first


def open_sizes(
    model: Model,
    context: Context,
    chosen: Mapping[str, Axes],
    batch: str,
    longest: Mapping[str, int | None],
    fill: Mapping[str, object],
) -> tuple[Rows | None, list[Padding]]:
    """Make each chosen size dynamic. `longest` has the lengths, and how long each has to get.

    Raises `NotFollowedError`.
    """
    rows, obstacle, position = None, None, model.journal.position
    if batch:
        try:
            found = thaw(model, chosen[batch], batch, is_batch=True)
            places = {name: marks[0].axis for name, marks in found.outputs.items() if marks}
            rows = Rows(found.flow.size.frozen, _by_name(chosen[batch]), places)
        except NotFollowedError as error:
            model.journal.rollback(position)
            obstacle = error
    paddings = []
    for name in (name for name in chosen if name != batch):
        padding = plan_padding(name, chosen[name], {}, fill, ())
        found = thaw(model, chosen[name], name, is_batch=False)
        if found.limits and (longest[name] or 0) > padding.frozen:
            raise PassError(
                f"{name!r} cannot grow to {longest[name]}: {found.limits[0]} has only "
                f"{padding.frozen} places"
            )
        _list_guesses(context, name, found)
        paddings.append(replace(padding, outputs=found.outputs))
    if obstacle:
        first, axis = next(iter(chosen[batch].items()))
        if (first.shape or ())[axis] != 1:
            raise obstacle
        rows = Rows(1, _by_name(chosen[batch]), scan_rows(model, chosen[batch], batch))
        context.warn(f"{obstacle}, so the model runs in a Scan, once for each row of {batch!r}")
    return rows, paddings


def _output_shape(
    name: str,
    frozen: Shape,
    stated: TensorType,
    batch: str,
    rows: Rows | None,
    paddings: list[Padding],
) -> Shape:
    """What the contract promises, which reads better than what inference finds."""
    pairs = zip(frozen, stated.shape or frozen, strict=False)
    sizes = [dim if isinstance(dim, int) else own for dim, own in pairs]
    sizes = sizes if len(sizes) == len(frozen) else list(frozen)
    for padding in paddings:
        sizes = list(thawed_shape(tuple(sizes), padding.outputs[name]))
    if rows is None or name not in rows.outputs:
        return tuple(sizes)
    if (axis := rows.outputs[name]) is None:
        return dims.symbol(batch), *sizes
    sizes[axis] = sizes[axis] // rows.frozen * dims.symbol(batch)
    return tuple(sizes)


def _by_name(axes: Axes) -> dict[str, int]:
    return {value.name: axis for value, axis in axes.items()}


def _list_guesses(context: Context, name: str, found: Thawed) -> None:
    for guess in found.guesses:
        context.note(f"guess for {name}: {guess}")
    if counts := Counter(node.op_type for node in found.flow.mixers):
        listed = ", ".join(f"{count} {op_type}" for op_type, count in counts.items())
        context.note(f"guess for {name}: no number near these stands for the length: {listed}")
