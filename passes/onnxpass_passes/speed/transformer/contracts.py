"""Edits that give up a part of an output, which few callers read, for speed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxpass import (
    Array,
    Builder,
    Context,
    Contract,
    DType,
    Edit,
    Feeds,
    Model,
    Output,
    Outputs,
    PassError,
    Tensor,
    Trial,
    UsageError,
)
from onnxpass_passes.cleanup import Simplify
from onnxpass_passes.common.interface import replace_output
from onnxpass_passes.common.lookup import find_input, find_output, find_outputs
from onnxpass_passes.common.opsets import require_opset
from onnxpass_passes.common.shapes import known_shape
from onnxpass_passes.speed.transformer.padding import SkipPadding
from onnxpass_passes.speed.transformer.push_down import PushDownSlices


@dataclass(frozen=True)
class ZeroPaddedOutputs(Edit):
    """Return zeros at the padded positions of per-token outputs, and skip the work for those."""

    mask: str = "attention_mask"
    """The [batch, length] input that is 0 at padded positions."""
    outputs: tuple[str, ...] = ()
    """Names or patterns with `*`. By default, every float output of [batch, length, width]."""

    def apply(self, model: Model, context: Context) -> Contract:
        require_opset(model, context, 11, "skipping tokens needs CumSum")
        context.run(Simplify())
        b, mask = Builder(model), find_input(model, self.mask)
        if mask.rank != 2:
            raise UsageError(f"the mask must be [batch, length], but {self.mask!r} is {mask.type}")
        names = [output.name for output in find_outputs(model, self.outputs)] or [
            output.name
            for output in model.graph.outputs
            if _is_per_token(output) and known_shape(output.value)[:2] == mask.shape
        ]
        if not names:
            raise PassError(f"no output is known to follow {self.mask!r}. Name some with outputs.")
        is_real = b.Unsqueeze(b.Cast(mask, to=DType.BOOL), axes=[2])
        for name in names:
            replace_output(model, name, value=b.Where(is_real, _per_token(model, name).value, 0))
            context.note(f"{name!r} now holds zeros where {self.mask!r} is 0")
        context.run(SkipPadding())
        default = mask.initializer.array if isinstance(mask.initializer, Tensor) else None
        return _Zeroed(self.mask, default, tuple(names))


@dataclass(frozen=True)
class LastTokenOnly(Edit):
    """Return a decoder's logits for the last token only, and skip the work for the others."""

    output: str = "logits"
    """The [batch, length, width] output, whose length becomes 1."""

    def apply(self, model: Model, context: Context) -> Contract:
        require_opset(model, context, 11, "the index counts from the end")
        context.run(Simplify())
        value = _per_token(model, self.output).value
        last = Builder(model).Gather(value, [-1], axis=1)
        replace_output(model, self.output, value=last, declared=None)
        context.note(f"{self.output!r} now holds the last token only, so pad prompts on the left")
        context.run(PushDownSlices())
        return _LastToken(self.output)


@dataclass(frozen=True)
class _Zeroed(Contract):
    mask: str
    default: Array | None
    names: tuple[str, ...]
    compared_with = "the original, with zeros at the padded positions"

    def expected(self, trial: Trial, feeds: Feeds) -> Outputs:
        outputs = super().expected(trial, feeds)
        is_real = np.asarray(feeds.get(self.mask, self.default))[..., None] != 0
        return outputs | {name: np.where(is_real, outputs[name], 0) for name in self.names}


@dataclass(frozen=True)
class _LastToken(Contract):
    name: str
    compared_with = "the original's last token"

    def expected(self, trial: Trial, feeds: Feeds) -> Outputs:
        outputs = super().expected(trial, feeds)
        return outputs | {self.name: outputs[self.name][:, -1:]}


def _is_per_token(output: Output) -> bool:
    return output.value.rank == 3 and output.value.dtype.is_float


def _per_token(model: Model, name: str) -> Output:
    output = find_output(model, name)
    if not _is_per_token(output):
        raise PassError(f"{name!r} is {output.type}, not floats of [batch, length, width]")
    return output
