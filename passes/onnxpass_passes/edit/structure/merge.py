"""Joining models, in series, side by side, or as alternatives."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx

from onnxpass import (
    Context,
    Contract,
    Edit,
    Model,
    Output,
    PassError,
    Runner,
    UsageError,
    did_you_mean,
    load,
    run,
)
from onnxpass_passes.cleanup import InlineFunctions
from onnxpass_passes.common.lookup import filled, matching
from onnxpass_passes.common.opsets import require_opset
from onnxpass_passes.edit.structure.series import InTurn, Join, Stage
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
            renamed |= Join(model, other, context, label, self.cast).add(given, leaving, number)
            _keep_notes(model, other, number)
            stages.append(Stage(runner, wires))
            known += names
        if unused:
            output, name = next(iter(unused))
            hint = did_you_mean(name, known) if output in offered else did_you_mean(output, offered)
            raise UsageError(
                f"no output {output!r} comes before a model with an input {name!r}.{hint}"
            )
        if unshared:
            name = next(iter(unshared))
            raise UsageError(f"no two models have an input {name!r}.{did_you_mean(name, known)}")
        return InTurn(stages, renamed)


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
    if other.functions:
        function = next(iter(other.functions.values()))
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
