"""One model copied in behind or beside another, and held to running the two in turn."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxpass import (
    Builder,
    Case,
    Context,
    Contract,
    Dim,
    Feeds,
    Model,
    PassError,
    RunError,
    Runner,
    TensorType,
    Trial,
    Type,
    Value,
    dims,
    types_conflict,
)
from onnxpass_passes.common.interface import named_sizes, unused_name
from onnxpass_passes.common.promotion import is_number
from onnxpass_passes.edit.interface.rename import rename_dims


@dataclass(frozen=True)
class Join:
    """Adds `other`, which messages call `label`, to `model`."""

    model: Model
    other: Model
    context: Context
    label: str
    cast: bool

    def add(self, given: Mapping[str, Value], leaving: set[str], number: int) -> dict[str, str]:
        """Copy the other model in. It reads `given`, and the outputs in `leaving` go.

        Returns the old names of its dims that got new ones, by those.
        """
        graph, source = self.model.graph, self.other.graph
        kept = [output for output in graph.outputs if output.name not in leaving]
        taken = {*(value.name for value in graph.inputs), *(output.name for output in kept)}
        for value in source.inputs:
            if value.name in taken and value.name not in given:
                raise PassError(
                    f"{self.label} has an input {value.name!r} too. Share, connect or rename it."
                )
        taken |= {value.name for value in source.inputs if value.name not in given}
        for output in source.outputs:
            if output.name in taken and not (output.value.is_input and output.name not in given):
                raise PassError(f"the output {output.name!r} of {self.label} clashes. Rename it.")
        stated = {output.value: output.type for output in graph.outputs}
        fitted = {
            value: self._fitted(given[value.name], value, stated.get(given[value.name]))
            for value in source.inputs
            if value.name in given
        }
        renamed = self._separate_dims(fitted, number)
        inputs = [fitted.get(value) or self._new_input(value) for value in source.inputs]
        results = zip(source.outputs, Builder(graph).inline(source, inputs), strict=True)
        graph.set_outputs([*kept, *(replace(output, value=value) for output, value in results)])
        return renamed

    def _fitted(self, value: Value, target: Value, stated: Type | None) -> Value:
        """What the other model's input `target` gets for `value`, whose type is also `stated`."""
        misfit = f"{self.label} takes {target.name!r} as {target.type}, but would get {value.type}"
        if value.dtype and target.dtype and value.dtype != target.dtype:
            if not (self.cast and is_number(value.dtype) and is_number(target.dtype)):
                raise PassError(f"{misfit}. Ask for a Cast with cast, or use retype.")
            value, stated = Builder(self.model).Cast(value, to=target.dtype), None
        if any(types_conflict(kind, target.type) for kind in (value.type, stated)):
            raise PassError(f"{misfit}. Adapt one with add_axis, drop_axis, set_shape or append.")
        if any(isinstance(fixed, int) and fixed != size for fixed, size in _sizes(target, value)):
            self.context.warn(f"{misfit}, so the result is right only where those agree")
        return value

    def _separate_dims(self, fitted: Mapping[Value, Value], number: int) -> dict[str, str]:
        """One name means one size, which two models' dims are only if a connection says so."""
        own = {name for dim in _dims_of(self.model.graph.inputs) for name in dims.symbols(dim)}
        tied = dict(pair for target, value in fitted.items() for pair in _sizes(target, value))
        names = {}
        for dim in _dims_of(value for value in self.other.graph.inputs if value not in fitted):
            for name in sorted(dims.symbols(dim) & own):
                if tied.get(dim) != dim:
                    names[name] = unused_name(f"{name}_{number}", own)
        rename_dims(self.other, names)
        for old, new in names.items():
            self.context.note(f"the dim {old!r} of {self.label} is {new!r} now, as it may differ")
        return {new: old for old, new in names.items()}

    def _new_input(self, source: Value) -> Value:
        value = self.model.graph.add_input(source.name)
        value.declared, value.initializer = source.declared, source.initializer
        value.doc_string, value.metadata = source.doc_string, source.metadata
        return value


def _sizes(a: Value, b: Value) -> list[tuple[Dim, Dim]]:
    """The dims of two tensors of one rank, axis by axis, as far as they are known."""
    if a.shape is None or b.shape is None:
        return []
    return list(zip(a.shape, b.shape, strict=True))


def _dims_of(values: Iterable[Value]) -> list[Dim]:
    return [dim for value in values if value.shape is not None for dim in value.shape]


@dataclass(frozen=True)
class Stage:
    """One of the further models."""

    runner: Runner
    wires: Mapping[str, str]
    """The earlier output that each connected input gets."""


@dataclass(frozen=True)
class InTurn(Contract):
    """The original and then each further model, fed what the earlier ones gave."""

    stages: list[Stage]
    renamed: Mapping[str, str]
    """The old name of each dim that was given a new one."""

    compared_with = "the models, run in turn"

    def cases(self, trial: Trial) -> Iterator[Case]:
        found = self._feeds(trial)
        trial.after.close()
        for feeds in found:
            outputs: dict[str, Any] = {}
            for stage in (Stage(trial.before, {}), *self.stages):
                given = {**feeds, **{name: outputs[output] for name, output in stage.wires.items()}}
                inputs = (spec for spec in stage.runner.inputs if spec.name in given)
                outputs |= stage.runner.run(
                    {spec.name: _as_type(given[spec.name], spec.type) for spec in inputs}
                )
                stage.runner.close()
            yield Case(feeds, {spec.name: outputs[spec.name] for spec in trial.after.outputs})

    def _feeds(self, trial: Trial) -> list[Feeds]:
        if self.renamed:
            # Such dims may differ. But the halves of a decoder need one length for both caches.
            with contextlib.suppress(RunError):
                sizes = named_sizes(trial.before, trial.before.usable_feeds(count=1)[0])
                sizes |= {new: sizes[old] for new, old in self.renamed.items() if old in sizes}
                return trial.after.usable_feeds(trial.given, sizes)
        return trial.after.usable_feeds(trial.given)


def _as_type(data: Any, kind: object) -> Any:
    if isinstance(kind, TensorType) and is_number(kind.dtype):
        return np.asarray(data).astype(kind.dtype.numpy, copy=False)
    return data
