"""Computing inputs inside the graph."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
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
    Runtime,
    Trial,
    UsageError,
    Value,
    types_conflict,
)
from onnxpass_passes.common.interface import feeds_for, parse_type, replace_inputs, require_free
from onnxpass_passes.common.lookup import select_with
from onnxpass_passes.edit.expression import Expressions, Fragment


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
        known = {value.name: value for value in model.graph.inputs}
        texts = select_with(self.inputs, known, "input")
        derived = {known[name]: text for name, text in texts.items()}
        require_free(model, self.new, leaving=texts)
        for name in self.new.keys() & texts.keys():
            known[name].name = f"{name}_derived"
        added = [model.graph.add_input(name, parse_type(text)) for name, text in self.new.items()]
        labelled = {value.name: text for value, text in derived.items()}
        expressions = Expressions(model, context, labelled, {v.name: v.dtype for v in derived})
        fragment = expressions.bind({})
        _check_reads(fragment, derived)
        contract = _Derived(fragment, list(texts), [value.name for value in fragment.inputs])
        contract.check_against(context)
        expressions.raise_opsets([*derived, *added])
        gone = [expressions.current(value) for value in derived]
        for value, result in zip(gone, expressions.build(fragment), strict=True):
            if types_conflict(value.type, result.type):
                raise PassError(
                    f"{value.name!r} is {value.type}, but its expression gives {result.type}"
                )
            value.replace_uses(result)
            if result.producer:
                result.name = value.name
        replace_inputs(model, gone, [expressions.current(value) for value in added])
        return contract


def _check_reads(fragment: Fragment, derived: Container[Value]) -> None:
    for value in fragment.tensors:
        if value in derived:
            raise PassError(f"{value.name!r} is read before it is derived. List it first.")
        if not value.is_input and value.constant is None:
            raise PassError(
                f"{value.name!r} is an inner tensor, and inputs are derived from inputs"
            )


@dataclass(frozen=True)
class _Derived(Contract):
    fragment: Fragment
    names: list[str]
    reads: list[str]
    """The names that the fragment's inputs had when the edit was made."""

    compared_with = "the original, on inputs that the expressions give by themselves"

    def cases(self, trial: Trial) -> Iterator[Case]:
        given = [self.new_feeds(trial, feeds) for feeds in trial.given]
        for feeds in trial.after.usable_feeds(given):
            old = feeds_for(trial.before, feeds) | self._computed(feeds, trial.before.runtime)
            yield Case(feeds, self.expected(trial, old))

    def check_against(self, context: Context) -> None:
        for number, feeds in enumerate(context.feeds, 1):
            fed = feeds.keys() - self.names
            if not all(value.constant or value.name in fed for value in self.fragment.inputs):
                continue
            try:
                computed = self._computed(feeds, context.runtime.reference)
            except (RunError, UsageError):
                continue  # These feeds are meant for another step of the pipeline.
            for name in (name for name in computed if name in feeds):
                if problem := context.tolerance.compare(feeds[name], computed[name]).problem:
                    raise PassError(f"{name!r} would not be what feeds {number} hold: {problem}")

    def _computed(self, feeds: Feeds, runtime: Runtime) -> dict[str, object]:
        arrays = [
            feeds[name] if name in feeds else getattr(value.initializer, "array", value.array)
            for name, value in zip(self.reads, self.fragment.inputs, strict=True)
        ]
        return dict(zip(self.names, self.fragment.compute(runtime, arrays), strict=True))
