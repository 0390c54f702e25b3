"""Joining models, in series, side by side, or as alternatives."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from onnxpass import (
    Builder,
    Case,
    Context,
    Contract,
    Dim,
    Edit,
    Feeds,
    Model,
    Output,
    PassError,
    RunError,
    Runner,
    TensorType,
    Trial,
    Type,
    UsageError,
    Value,
    did_you_mean,
    dims,
    load,
    run,
    types_conflict,
)
from onnxpass_passes.cleanup import InlineFunctions
from onnxpass_passes.common.interface import named_sizes, unused_name
from onnxpass_passes.common.lookup import filled, matching
from onnxpass_passes.common.opsets import require_opset
from onnxpass_passes.common.promotion import is_number
from onnxpass_passes.edit.interface.rename import rename_dims
from onnxpass_passes.edit.structure.switch import EitherModel, join_by_switch
from onnxpass_passes.legalize import ConvertOpset

_IF_OF_ANY_SHAPES = 11


@dataclass(frozen=True)
class Merge(Edit):
    """Join further models to this one, each after those before it or beside them, or by a switch.

    Opsets and IR versions are raised to the highest. Inputs and outputs keep their names, so a
    clash between those is refused. The result is verified against running the models in turn.
    """

    models: tuple[Any, ...]
    """The further models: paths, or in Python anything that `load` takes."""
    connect: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)
    """For an output of an earlier model, the input or inputs of a later one that get it, as in
    {"present.*": "past.*"}."""
    share: tuple[str, ...] = ()
    """Inputs of this name in several models are one input."""
    cast: bool = False
    """Cast a connected or shared tensor whose dtype does not fit."""
    keep: bool = False
    """Keep connected outputs as outputs too."""
    switch: str = ""
    """The name of a new input, bool[1]. Only one of two models runs, the second if it is true. They
    share the inputs and outputs that have the same names, and the weights that are equal."""

    def apply(self, model: Model, context: Context) -> Contract:
        if not self.models:
            raise UsageError("merge needs at least two models")
        return self._by_switch(model, context) if self.switch else self._in_turn(model, context)

    def _by_switch(self, model: Model, context: Context) -> Contract:
        if len(self.models) > 1 or self.connect or self.cast or self.keep:
            raise UsageError("switch takes two models, and none of connect, cast and keep")
        other, label = _loaded(self.models[0], 2)
        context.accept_feeds_of(other)
        contract = EitherModel(Runner(other, context.runtime.reference), self.switch)
        if other.opset < _IF_OF_ANY_SHAPES:
            require_opset(model, context, _IF_OF_ANY_SHAPES, "an older If needs equal shapes")
        _align(model, other, context, label)
        join_by_switch(model, other, context, self.switch, label)
        _keep_notes(model, other, 2)
        return contract

    def _in_turn(self, model: Model, context: Context) -> Contract:
        pairs = [
            (output, name)
            for output, names in self.connect.items()
            for name in ([names] if isinstance(names, str) else names)
        ]
        unused, unshared, stages = dict.fromkeys(pairs), dict.fromkeys(self.share), []
        offered, known = dict[str, Output](), [value.name for value in model.graph.inputs]
        renamed: dict[str, str] = {}
        for number, source in enumerate(self.models, 2):
            other, label = _loaded(source, number)
            runner = Runner(other, context.runtime.reference)
            names = dict.fromkeys(value.name for value in other.graph.inputs)
            _align(model, other, context, label)
            offered |= {output.name: output for output in model.graph.outputs}
            wires: dict[str, str] = {}
            for pair in pairs:
                for output, name in _links(*pair, offered, names):
                    if wires.setdefault(name, output) != output:
                        raise UsageError(f"the input {name!r} of {label} would get two outputs")
                    unused.pop(pair, None)
            common = {value.name: value for value in model.graph.inputs if value.name in names}
            given = {}
            for pattern in self.share:
                for name in matching(pattern, common):
                    given[name] = common[name]
                    unshared.pop(pattern, None)
            given |= {name: offered[output].value for name, output in wires.items()}
            leaving = set() if self.keep else set(wires.values())
            renamed |= _Join(model, other, context, label, self.cast).add(given, leaving, number)
            _keep_notes(model, other, number)
            stages.append(_Stage(runner, wires))
            known += names
        for output, name in unused:
            hint = did_you_mean(name, known) if output in offered else did_you_mean(output, offered)
            raise UsageError(
                f"no output {output!r} comes before a model with an input {name!r}.{hint}"
            )
        for name in unshared:
            raise UsageError(f"no two models have an input {name!r}.{did_you_mean(name, known)}")
        return _InTurn(stages, renamed)


def _loaded(source: Any, number: int) -> tuple[Model, str]:
    """A further model, which may be changed, and what messages call it."""
    label = str(source) if isinstance(source, str | os.PathLike) else f"model {number}"
    return source.copy() if isinstance(source, Model) else load(source), label


def _links(
    output: str, name: str, outputs: Collection[str], inputs: Collection[str]
) -> Iterator[tuple[str, str]]:
    """The outputs and inputs that one entry of `connect` joins."""
    for found, parts in matching(output, outputs).items():
        yield from ((found, target) for target in matching(filled(name, parts), inputs))


def _align(model: Model, other: Model, context: Context, label: str) -> None:
    """Bring both models to the same opsets, with functions that do not clash."""
    for domain in ("", "ai.onnx.ml"):
        own, theirs = model.opsets.get(domain), other.opsets.get(domain)
        if own and theirs and own < theirs:
            require_opset(model, context, theirs, f"{label} has it", domain)
        elif own and theirs and theirs < own:
            context.note(f"raised the {domain or 'opset'} of {label} from {theirs} to {own}")
            run(other, ConvertOpset(own, domain=domain), verify=False)
    # Functions belong to the model that defines them, so they come along as plain nodes.
    run(other, InlineFunctions(), verify=False)
    for function in other.functions.values():
        raise PassError(
            f"the function {function.name} of {label} cannot be inlined, and so not merged"
        )
    opsets = {**other.opsets, **model.opsets}
    for domain in (d for d, version in other.opsets.items() if opsets[d] != version):
        older = model if opsets[domain] < other.opsets[domain] else other
        opsets[domain] = max(opsets[domain], other.opsets[domain])
        for node in (node for node in older.walk() if node.domain == domain):
            newer = node.signature and onnx.defs.get_schema(node.op_type, opsets[domain], domain)
            if not newer or newer.since_version > older.opsets[domain]:
                raise PassError(
                    f"the models have different versions of {domain}, on which {node} depends"
                )
    model.opsets, model.ir_version = opsets, max(model.ir_version, other.ir_version)
    model.data_files += other.data_files


@dataclass(frozen=True)
class _Join:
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


def _keep_notes(model: Model, other: Model, number: int) -> None:
    """Add the other model's metadata and descriptions."""
    for own, theirs in (model, other), (model.graph, other.graph):
        entries = dict(own.metadata)
        for key, text in theirs.metadata.items():
            while entries.setdefault(key, text) != text:
                key += f".{number}"
        own.metadata = entries
        texts = dict.fromkeys(filter(None, (own.doc_string, theirs.doc_string)))
        own.doc_string = "\n\n".join(texts)


@dataclass(frozen=True)
class _Stage:
    runner: Runner
    wires: Mapping[str, str]
    """The earlier output that each connected input gets."""


@dataclass(frozen=True)
class _InTurn(Contract):
    stages: list[_Stage]
    renamed: Mapping[str, str]
    """The old name of each dim that was given a new one."""

    compared_with = "the models, run in turn"

    def cases(self, trial: Trial) -> Iterator[Case]:
        found = self._feeds(trial)
        trial.after.close()
        for feeds in found:
            outputs: dict[str, Any] = {}
            for stage in (_Stage(trial.before, {}), *self.stages):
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
