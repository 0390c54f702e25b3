"""Joining models, in series or side by side."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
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
    Model,
    Output,
    PassError,
    Runner,
    TensorType,
    Trial,
    UsageError,
    Value,
    did_you_mean,
    dims,
    load,
    run,
    types_conflict,
)
from onnxpass_passes.cleanup import InlineFunctions
from onnxpass_passes.common.opsets import require_opset
from onnxpass_passes.common.promotion import is_number
from onnxpass_passes.edit.interface.rename import rename_dims
from onnxpass_passes.legalize import ConvertOpset


@dataclass(frozen=True)
class Merge(Edit):
    """Join further models to this one, each after those before it or beside them.

    Opsets and IR versions are raised to the highest. Inputs and outputs keep their names, so a
    clash between those is refused. The result is verified against running the models in turn.
    """

    models: tuple[Any, ...]
    """The further models: paths, or in Python anything that `load` takes."""
    connect: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)
    """For an output of an earlier model, the input or inputs of a later one that get it."""
    share: tuple[str, ...] = ()
    """Inputs of this name in several models are one input."""
    cast: bool = False
    """Cast a connected or shared tensor whose dtype does not fit."""
    keep: bool = False
    """Keep connected outputs as outputs too."""

    def apply(self, model: Model, context: Context) -> Contract:
        if not self.models:
            raise UsageError("merge needs at least two models")
        pairs = [
            (o, i)
            for o, ins in self.connect.items()
            for i in ([ins] if isinstance(ins, str) else ins)
        ]
        unused, unshared, stages = dict.fromkeys(pairs), dict.fromkeys(self.share), []
        offered, known = dict[str, Output](), [value.name for value in model.graph.inputs]
        for number, source in enumerate(self.models, 2):
            other = source.copy() if isinstance(source, Model) else load(source)
            runner, names = Runner(other, context.runtime), [v.name for v in other.graph.inputs]
            label = str(source) if isinstance(source, str | os.PathLike) else f"model {number}"
            _align(model, other, context, label)
            offered |= {output.name: output for output in model.graph.outputs}
            links = [(o, i) for o, i in pairs if o in offered and i in names]
            wires = {i: o for o, i in links}
            if len(wires) < len(links):
                raise UsageError(f"an input of {label} is connected to two outputs")
            shared = {
                v.name: v for v in model.graph.inputs if v.name in self.share and v.name in names
            }
            given = shared | {i: offered[o].value for i, o in wires.items()}
            leaving = () if self.keep else wires.values()
            _Join(model, other, context, label, self.cast).add(given, set(leaving), number)
            stages.append(_Stage(runner, wires))
            known += names
            unused = {pair: None for pair in unused if pair not in links}
            unshared = {name: None for name in unshared if name not in shared}
        for output, name in unused:
            hint = did_you_mean(name, known) if output in offered else did_you_mean(output, offered)
            raise UsageError(
                f"no output {output!r} comes before a model with an input {name!r}.{hint}"
            )
        for name in unshared:
            raise UsageError(f"no two models have an input {name!r}.{did_you_mean(name, known)}")
        return _InTurn(stages)


def _align(model: Model, other: Model, context: Context, label: str) -> None:
    """Bring both models to the same opsets, with functions that do not clash."""
    if model.opset:
        require_opset(model, context, other.opset, f"{label} has it")
    if 0 < other.opset < model.opset:
        context.note(f"raised the opset of {label} from {other.opset} to {model.opset}")
        run(other, ConvertOpset(model.opset), verify=False)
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

    def add(self, given: Mapping[str, Value], leaving: set[str], number: int) -> None:
        """Copy the other model in. It reads `given`, and the outputs in `leaving` go."""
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
        fitted = {v: self._fitted(given[v.name], v) for v in source.inputs if v.name in given}
        self._separate_dims(fitted, number)
        inputs = [fitted.get(value) or self._new_input(value) for value in source.inputs]
        results = zip(source.outputs, Builder(graph).inline(source, inputs), strict=True)
        graph.set_outputs([*kept, *(replace(output, value=value) for output, value in results)])
        self._keep_notes(number)

    def _fitted(self, value: Value, port: Value) -> Value:
        misfit = f"{self.label} takes {port.name!r} as {port.type}, but would get {value.type}"
        if value.dtype and port.dtype and value.dtype != port.dtype:
            if not (self.cast and is_number(value.dtype) and is_number(port.dtype)):
                raise PassError(f"{misfit}. Ask for a Cast with cast, or use retype.")
            value = Builder(self.model).Cast(value, to=port.dtype)
        stated = (o.type for o in self.model.graph.outputs if o.value is value)
        if any(types_conflict(kind, port.type) for kind in (value.type, *stated)):
            raise PassError(f"{misfit}. Adapt one with add_axis, drop_axis, set_shape or append.")
        sizes = zip(value.shape or (), port.shape or (), strict=False)
        if any(isinstance(fixed, int) and fixed != size for size, fixed in sizes):
            self.context.warn(f"{misfit}, so the result is right only where those agree")
        return value

    def _separate_dims(self, fitted: Mapping[Value, Value], number: int) -> None:
        """One name means one size, which two models' dims are only if a connection says so."""
        own = {
            n for v in self.model.graph.inputs for dim in v.shape or () for n in dims.symbols(dim)
        }
        tied: dict[Dim, Dim] = {}
        for port, value in fitted.items():
            tied.update(zip(port.shape or (), value.shape or (), strict=False))
        names = {}
        for dim in (d for v in self.other.graph.inputs if v not in fitted for d in v.shape or ()):
            for name in dims.symbols(dim) & own:
                if tied.get(dim) != dim:
                    names[name] = f"{name}_{number}"
        rename_dims(self.other, names)
        for old, new in names.items():
            self.context.note(f"the dim {old!r} of {self.label} is {new!r} now, as it may differ")

    def _new_input(self, port: Value) -> Value:
        value = self.model.graph.add_input(port.name)
        value.declared, value.initializer = port.declared, port.initializer
        value.doc_string, value.metadata = port.doc_string, port.metadata
        return value

    def _keep_notes(self, number: int) -> None:
        for own, theirs in (self.model, self.other), (self.model.graph, self.other.graph):
            entries = dict(own.metadata)
            for key, text in theirs.metadata.items():
                while entries.setdefault(key, text) != text:
                    key += f".{number}"
            own.metadata = entries
            own.doc_string = "\n\n".join(
                dict.fromkeys(filter(None, (own.doc_string, theirs.doc_string)))
            )


@dataclass(frozen=True)
class _Stage:
    runner: Runner
    wires: Mapping[str, str]
    """The earlier output that each connected input gets."""


@dataclass(frozen=True)
class _InTurn(Contract):
    stages: list[_Stage]

    def cases(self, trial: Trial) -> Iterator[Case]:
        found = trial.after.usable_feeds(trial.given)
        trial.after.close()
        for feeds in found:
            outputs: dict[str, Any] = {}
            for stage in (_Stage(trial.before, {}), *self.stages):
                given = {**feeds, **{name: outputs[output] for name, output in stage.wires.items()}}
                ports = (port for port in stage.runner.inputs if port.name in given)
                outputs |= stage.runner.run(
                    {p.name: _as_type(given[p.name], p.type) for p in ports}
                )
                stage.runner.close()
            yield Case(feeds, {port.name: outputs[port.name] for port in trial.after.outputs})


def _as_type(data: Any, kind: object) -> Any:
    if isinstance(kind, TensorType) and is_number(kind.dtype):
        return np.asarray(data).astype(kind.dtype.numpy, copy=False)
    return data
