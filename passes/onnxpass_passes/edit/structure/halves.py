"""Splitting a model in two, so that the halves run in turn."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from onnxpass import (
    Case,
    Context,
    Contract,
    DType,
    Edit,
    Model,
    Output,
    PassError,
    Runner,
    Tensor,
    Trial,
    Type,
    UsageError,
    Value,
)
from onnxpass_passes.cleanup import EliminateDeadNodes
from onnxpass_passes.common.contracts import SameTensors
from onnxpass_passes.common.interface import boundary_types, feeds_for, public_names
from onnxpass_passes.common.lookup import Lookup, ancestors, dependents, is_inner
from onnxpass_passes.edit.structure.sizes import (
    is_size,
    needed_for_data,
    read_sizes_from,
    with_input_dims,
)


@dataclass(frozen=True)
class KeepHalf(Edit):
    """Keep one half of a model that is split at some tensors. `onnxpass split` writes both.

    Each output and each input goes to the half that computes or needs it. Beside those tensors,
    the first half hands on any other that the second could only get by repeating its layers.
    """

    at: tuple[str, ...]
    """Tensors, or nodes for their results."""
    half: Literal["first", "second"]
    """The half to keep."""

    def apply(self, model: Model, context: Context) -> Contract:
        split = _plan(model, context, self._tensors(model))
        if self.half == "first":
            _keep_first(model, context, split)
            if others := list(split.handed_on)[split.named_count :]:
                context.note(f"also handed on: {', '.join(map(repr, others))}")
            _note_measured_inputs(model, context)
            return SameTensors(
                {**split.handed_on, **{o.name: o.value for o in split.first_outputs}}
            )
        with context.tentatively():
            _keep_first(model, context, split)
            first = Runner(model, context.runtime.reference)
        _keep_second(model, context, split)
        _note_measured_inputs(model, context)
        return _AfterFirstHalf(first)

    def _tensors(self, model: Model) -> list[Value]:
        if not self.at:
            raise UsageError("name the tensors at which to split")
        lookup = Lookup(model)
        values = [value for pattern in self.at for value in lookup.results(pattern, is_inner)]
        for value in values:
            if not is_inner(value):
                raise PassError(
                    f"{value.name!r} is not computed in the main graph. Split at a tensor that is."
                )
        return list(dict.fromkeys(values))


@dataclass(frozen=True)
class _Split:
    handed_on: Mapping[str, Value]
    """What goes from the first half to the second. Those that the user named come first."""
    named_count: int
    types: Mapping[Value, Type]
    first_outputs: list[Output]
    second_outputs: list[Output]


def _plan(model: Model, context: Context, at: list[Value]) -> _Split:
    before, after = ancestors(at), dependents(at)
    late = [o for o in model.graph.outputs if o.value in after and o.value not in before]
    if not late:
        raise PassError("no output comes after these tensors, so there is no second half")
    late_names = {output.name for output in late}
    early = [output for output in model.graph.outputs if output.name not in late_names]
    costly = _costly(model, before | ancestors(output.value for output in early)) - set(at)
    edge = {*at, *costly}
    reached = ancestors((output.value for output in late), lambda v: v in edge or is_size(v))
    values = [*at, *sorted(reached & costly, key=lambda value: value.id)]
    types = with_input_dims(model, context, boundary_types(model, context, values))
    with context.tentatively():
        inputs = _cut_off_first_half(model, context, public_names(model, values), types, late)
        needed, own = needed_for_data(model), dependents(inputs)
        sizes = [
            node.output
            for node in model.graph.nodes
            if node.is_op("Shape", "Size")
            and node.operands[0] not in needed
            and node.operands[0] not in own
        ]
    types |= boundary_types(model, context, sizes)
    return _Split(public_names(model, [*values, *sizes]), len(at), types, early, late)


def _costly(model: Model, first_half: set[Value]) -> set[Value]:
    """The values of the first half that the second must not compute again.

    Those went through a layer with weights, or are random. What is made of a mask does not count.
    """
    varying = dependents(model.graph.inputs)
    from_weights = {value for value in model.graph.values() if _is_weight(value.constant)}
    costly: set[Value] = set()
    for node in model.graph.nodes:
        if first_half.isdisjoint(node.results) or is_size(node.output):
            continue
        sources = node.dependencies
        has_weights = bool(node.bodies) or not from_weights.isdisjoint(sources)
        if not costly.isdisjoint(sources) or not model.is_deterministic(node):
            costly.update(node.results)
        elif has_weights:
            (costly if node in varying else from_weights).update(node.results)
    return costly


def _is_weight(tensor: Tensor | None) -> bool:
    if tensor is None or tensor.dtype in (DType.BOOL, DType.INT64):
        return False
    return sum(size > 1 for size in tensor.shape) > 1


def _keep_first(model: Model, context: Context, split: _Split) -> None:
    stated = {output.name: output for output in split.first_outputs}
    added = [
        stated.get(name) or Output(name, value, split.types[value].to_proto())
        for name, value in split.handed_on.items()
    ]
    others = (output for output in split.first_outputs if output.name not in split.handed_on)
    model.graph.set_outputs([*added, *others])
    _drop_needless_inputs(model, context, {})


def _keep_second(model: Model, context: Context, split: _Split) -> None:
    _cut_off_first_half(model, context, split.handed_on, split.types, split.second_outputs)


def _cut_off_first_half(
    model: Model,
    context: Context,
    handed_on: Mapping[str, Value],
    types: Mapping[Value, Type],
    outputs: list[Output],
) -> list[Value]:
    """Make inputs of the tensors that are handed on, and return those that are needed."""
    graph = model.graph
    graph.set_outputs(outputs)
    inputs = {value: graph.add_input(name, types[value]) for name, value in handed_on.items()}
    for old, new in inputs.items():
        old.replace_uses(new)
    _drop_needless_inputs(model, context, inputs)
    return [value for value in inputs.values() if value.alive]


def _drop_needless_inputs(model: Model, context: Context, added: Mapping[Value, Value]) -> None:
    needed = needed_for_data(model)
    sources = [*added.items(), *((value, value) for value in model.graph.inputs)]
    read_sizes_from(model, [(old, new) for old, new in sources if new in needed])
    context.run(EliminateDeadNodes())
    inputs = dict.fromkeys([*added.values(), *model.graph.inputs])
    model.graph.set_inputs([value for value in inputs if value.user_count])


def _note_measured_inputs(model: Model, context: Context) -> None:
    needed = needed_for_data(model)
    for value in model.graph.inputs:
        if value not in needed:
            context.note(f"{value.name!r} stays for its shape, since no other input has its sizes")


@dataclass(frozen=True)
class _AfterFirstHalf(Contract):
    first: Runner

    compared_with = "the original, with the two halves run in turn"

    def cases(self, trial: Trial) -> Iterator[Case]:
        for feeds in trial.feeds:
            expected = self.expected(trial, feeds)
            trial.before.close()
            handed_on = self.first.run(feeds_for(self.first, feeds))
            self.first.close()
            yield Case(feeds_for(trial.after, {**feeds, **handed_on}), expected)
