"""Computing inputs inside the graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from onnxpass import (
    Case,
    Context,
    Contract,
    Edit,
    Feeds,
    Model,
    PassError,
    RunError,
    Trial,
    UsageError,
    Value,
    types_conflict,
)
from onnxpass_passes.common.interface import parse_type, require_free
from onnxpass_passes.common.lookup import find_input
from onnxpass_passes.edit.expression.helpers import raw_image_type
from onnxpass_passes.edit.planting import Planting

_Numbers = float | tuple[float, ...]


@dataclass(frozen=True)
class DeriveInputs(Edit):
    """Compute inputs from other inputs, so that the caller no longer passes them.

    Where the user's feeds hold such an input, the expression has to give just that.
    """

    inputs: Mapping[str, str]
    """An expression for each, such as "input_ids != 0" or "positions(input_ids)"."""
    new: Mapping[str, str] = field(default_factory=dict)
    """Inputs to add for the expressions, with types such as "uint8[batch, 3]"."""

    def apply(self, model: Model, context: Context) -> Contract:
        if not self.inputs:
            raise UsageError(
                'derive_inputs needs inputs, as in {"attention_mask": "input_ids != 0"}'
            )
        derived = [find_input(model, name) for name in self.inputs]
        require_free(model, self.new, leaving=self.inputs)
        added = []
        for name, text in self.new.items():
            for value in (value for value in derived if value.name == name):
                value.name = f"{name}_derived"
            added.append(model.graph.add_input(name, parse_type(text)))
        texts = {
            value.name: text for value, text in zip(derived, self.inputs.values(), strict=True)
        }
        planting = Planting(model, context, texts, dtypes={v.name: v.dtype for v in derived})
        _check_reads(planting, derived)
        contract = _Derived(planting, list(self.inputs), [value.name for value in planting.reads])
        contract.check_against(context)
        planting.raise_opset()
        for value, result in zip(derived, planting.plant(), strict=True):
            if types_conflict(value.type, result.type):
                raise PassError(
                    f"{value.name!r} is {value.type}, but its expression gives {result.type}"
                )
            value.replace_uses(result)
            if result.producer:
                result.name = value.name
        inputs = [value for value in model.graph.inputs if value not in added]
        place = min(map(inputs.index, derived))
        model.graph.set_inputs(
            [v for v in (*inputs[:place], *added, *inputs[place:]) if v not in derived]
        )
        return contract


@dataclass(frozen=True)
class ImageInput(Edit):
    """Take uint8 images as [batch, height, width, channels], and normalize them in the model.

    The float input becomes `(image * scale - mean) / std`, with the channels first.
    """

    input: str
    """The float input of [batch, channels, height, width]. It keeps its name."""
    scale: _Numbers = 1 / 255
    """One number, or one for each channel."""
    mean: _Numbers = 0.0
    """One number, or one for each channel."""
    std: _Numbers = 1.0
    """One number, or one for each channel."""

    def apply(self, model: Model, context: Context) -> Contract:
        kind = raw_image_type(find_input(model, self.input).type)
        if kind is None:
            raise PassError(f"{self.input!r} is not [batch, channels, height, width]")
        numbers = (
            list(n) if isinstance(n, tuple) else n for n in (self.scale, self.mean, self.std)
        )
        text = f"normalize_image(t({self.input!r}), {', '.join(map(repr, numbers))})"
        return DeriveInputs({self.input: text}, {self.input: str(kind)}).apply(model, context)


def _check_reads(planting: Planting, derived: list[Value]) -> None:
    for value in planting.reads:
        if value in derived:
            raise PassError(f"{value.name!r} is read before it is derived. List it first.")
        if not value.is_input and value.constant is None:
            raise PassError(
                f"{value.name!r} is an inner tensor, and inputs are derived from inputs"
            )


@dataclass(frozen=True)
class _Derived(Contract):
    planting: Planting
    names: list[str]
    reads: list[str]

    def cases(self, trial: Trial) -> Iterator[Case]:
        given = [self.new_feeds(trial, feeds) for feeds in trial.given]
        known = {port.name for port in trial.before.inputs}
        for feeds in trial.after.usable_feeds(given):
            old = {name: data for name, data in feeds.items() if name in known}
            yield Case(feeds, self.expected(trial, old | self._computed(feeds)))

    def check_against(self, context: Context) -> None:
        for number, feeds in enumerate(context.feeds, 1):
            if not all(
                v.constant or (v.name in feeds and v.name not in self.names)
                for v in self.planting.reads
            ):
                continue
            try:
                computed = self._computed(feeds)
            except RunError:
                continue  # These feeds are meant for another step of the pipeline.
            for name in computed.keys() & feeds.keys():
                if problem := context.tolerance.compare(feeds[name], computed[name]).problem:
                    raise PassError(f"{name!r} would not be what feeds {number} hold: {problem}")

    def _computed(self, feeds: Feeds) -> dict[str, object]:
        pairs = zip(self.reads, self.planting.reads, strict=True)
        arrays = [
            feeds[name] if name in feeds else getattr(v.initializer, "array", v.array)
            for name, v in pairs
        ]
        return dict(zip(self.names, self.planting.compute(arrays), strict=True))
