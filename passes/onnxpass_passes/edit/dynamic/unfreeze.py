"""Making a baked-in batch, length or image size truly dynamic."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnxpass import (
    Context,
    Contract,
    Edit,
    Model,
    OnnxpassError,
    PassError,
    UsageError,
    did_you_mean,
)
from onnxpass_passes.cleanup import Simplify
from onnxpass_passes.common.lookup import select_with
from onnxpass_passes.common.opsets import require_opset
from onnxpass_passes.edit.dynamic.contract import ByFrozenModel, Rows
from onnxpass_passes.edit.dynamic.layouts import NotFollowedError
from onnxpass_passes.edit.dynamic.lengths import limit_length, trial_sizes
from onnxpass_passes.edit.dynamic.outputs import declare_outputs
from onnxpass_passes.edit.dynamic.pad import PadDynamic
from onnxpass_passes.edit.dynamic.padding import Padding
from onnxpass_passes.edit.dynamic.rewriting import find_batch, make_dynamic
from onnxpass_passes.edit.dynamic.selection import NewDim, select_axes


@dataclass(frozen=True)
class Unfreeze(Edit):
    """Make a batch, length or image size that was baked in at export dynamic, with no padding.

    A batch is proven to keep its rows apart; where it is not, the model runs in a Scan over the
    rows. A detector's anchor grids are rebuilt for any size. A length that some other constant
    holds rests on guesses, which are listed: then shorter inputs are verified against the padded
    original, and longer ones stop the run unless `max_length` allows them.
    """

    axes: Mapping[int | str, str | Mapping[int, str]]
    """Each axis with the name of its new dim: {0: "batch"}, or by input, {"h0": {1: "batch"}}."""
    inputs: tuple[str, ...] = ()
    """The inputs to change. By default, all that have the axis."""
    batch: str | None = None
    """Which new dim is the batch, or "" for none. By default the one named so, or axis 0."""
    max_length: int | None = None
    """The longest input that the model accepts. By default, the frozen length if it is a guess."""
    fill: Mapping[str, int | float | bool | str] = field(default_factory=dict)
    """What verification pads an input with, as in pad_dynamic."""

    def apply(self, model: Model, context: Context) -> Contract:
        chosen = select_axes(model, self.axes, self.inputs)
        fill = select_with(self.fill, (value.name for value in model.graph.inputs), "input")
        if self.max_length is not None and self.max_length < 1:
            raise UsageError("max_length must be at least 1")
        start = model.checkpoint()
        require_opset(model, context, 11, "sizes have to be computed at run time")
        batch = self._batch(model, context, chosen)
        lengths = [new for new in chosen if new is not batch]
        paddings = [Padding.plan(model, length, fill) for length in lengths]
        original = model.copy() if lengths else None
        try:
            rewritten = make_dynamic(model, context, batch, lengths)
            valid = [limit_length(model, context, rewritten, n, self.max_length) for n in lengths]
        except NotFollowedError as error:
            start.rollback()
            advice = error.advice or self._advice(context, batch)
            raise PassError(f"cannot unfreeze the model: {error}. {advice}".strip()) from None
        for warning in rewritten.warnings:
            context.warn(warning)
        context.run(Simplify())
        declare_outputs(model, rewritten, {})
        return ByFrozenModel(
            paddings,
            rewritten.outputs,
            trial_sizes(paddings, valid),
            Rows(batch, rewritten.row_axes) if batch else None,
            original,
            leaky=frozenset(length.name for length in lengths) - rewritten.guessed,
            measuring=rewritten.measuring,
            guessed=rewritten.guessed,
        )

    def _batch(self, model: Model, context: Context, chosen: Sequence[NewDim]) -> NewDim | None:
        by_name = {new.name: new for new in chosen}
        if self.batch and self.batch not in by_name:
            raise UsageError(f"batch names no dim of axes.{did_you_mean(self.batch, by_name)}")
        if self.batch is not None:
            return by_name.get(self.batch)
        if named := [new for new in chosen if "batch" in new.name.lower()]:
            return named[0]
        # A max_length shows that the only dim is meant as a length, unless it works as a batch.
        may_scan = self.max_length is None or len(chosen) > 1
        found = find_batch(model, context, chosen, may_scan=may_scan)
        for new in chosen:
            if new is not found and any(axis == 0 for _, axis in new.axes):
                context.note(
                    f"{new.name} is taken for a length, whose places may depend on each other"
                )
        return found

    def _advice(self, context: Context, batch: NewDim | None) -> str:
        """A way out, which has been tried."""
        for edit, advice in self._alternatives(batch):
            with context.tentatively(), contextlib.suppress(OnnxpassError):
                context.run(edit)
                return advice
        return ""

    def _alternatives(self, batch: NewDim | None) -> Iterator[tuple[Edit, str]]:
        if batch is None:
            pad = PadDynamic(self.axes, self.fill, inputs=self.inputs)
            yield pad, "Use pad_dynamic instead."
            leaky = (
                "pad_dynamic with allow_leaks=True works, but its results depend on the padding."
            )
            yield replace(pad, allow_leaks=True), leaky
        elif batch.frozen > 1:
            yield replace(self, batch=""), 'If the rows may depend on each other, pass batch="".'
