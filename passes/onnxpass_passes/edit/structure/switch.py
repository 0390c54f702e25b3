"""Two models as the branches of one If, with one copy of the weights that they share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxpass import (
    Builder,
    Case,
    Context,
    Contract,
    Dim,
    DType,
    Graph,
    Model,
    Output,
    PassError,
    Runner,
    Tensor,
    TensorType,
    Trial,
    Type,
    Value,
    dims,
    remove_if_unused,
)
from onnxpass_passes.cleanup import EliminateDeadNodes
from onnxpass_passes.common.interface import feeds_for, named_sizes, require_free, unused_name

_Pair = tuple[Dim | None, Dim | None]
"""What an axis is in the first model and in the second, or None where a model lacks the tensor."""


def join_by_switch(model: Model, other: Model, context: Context, switch: str, label: str) -> None:
    """Make `model` run its own graph where the new input `switch` is false, and else `other`'s."""
    graph = model.graph
    require_free(model, [switch])
    require_free(other, [switch])
    own_inputs, theirs = graph.inputs, {value.name: value for value in other.graph.inputs}
    input_types = _paired(own_inputs, other.graph.inputs, label)
    output_types = _paired(graph.outputs, other.graph.outputs, label)
    _check_names(model, other, label)
    joint = _JointDims(input_types)

    inputs = {value.name: value for value in own_inputs}
    for name, value in theirs.items():
        if name not in inputs:
            inputs[name] = graph.add_input(name)
            inputs[name].initializer = value.initializer
            inputs[name].doc_string, inputs[name].metadata = value.doc_string, value.metadata
    for name, pair in input_types.items():
        inputs[name].declare(joint.type_of(*pair))

    lacking = [name for name, pair in output_types.items() if None in pair]
    for name in lacking:
        own, other_type = output_types[name]
        empty = _empty_type(name, own or other_type)
        output_types[name] = own or empty, other_type or empty
    declared = {name: joint.type_of(*pair) for name, pair in output_types.items()}
    first_types, second_types = ({k: pair[i] for k, pair in output_types.items()} for i in (0, 1))
    first = _branch(model, graph, own_inputs, first_types, "first")
    second = _branch(model, other.graph, [inputs[name] for name in theirs], second_types, "second")
    flag = graph.add_input(switch, TensorType(DType.BOOL, (1,)))
    node = Builder(model).node(
        "If", flag, outputs=len(declared), name=switch, then_branch=second, else_branch=first
    )
    stated = {output.name: output for output in (*other.graph.outputs, *graph.outputs)}
    graph.set_outputs(
        [
            replace(stated[name], value=value, declared=kind.to_proto() if kind else None)
            for (name, kind), value in zip(declared.items(), node.results, strict=True)
        ]
    )
    context.run(EliminateDeadNodes())
    if saved := _share_weights(model):
        context.note(f"the models share {saved / 1e6:,.1f} MB of weights")
    if lacking:
        context.note(f"empty where the chosen model lacks them: {', '.join(map(repr, lacking))}")


def _paired(
    own: Iterable[Value | Output], theirs: Iterable[Value | Output], label: str
) -> dict[str, tuple[Type | None, Type | None]]:
    """The type of each input or output in either model, by name."""
    first, second = ({item.name: item.type for item in side} for side in (own, theirs))
    pairs = {name: (first.get(name), second.get(name)) for name in first | second}
    for name, (a, b) in pairs.items():
        if a is None or b is None:
            continue
        if not (isinstance(a, TensorType) and isinstance(b, TensorType)):
            fits = a == b
        elif a.shape is None or b.shape is None:
            fits = a.dtype == b.dtype
        else:
            fits = a.dtype == b.dtype and len(a.shape) == len(b.shape)
        if not fits:
            raise PassError(
                f"{name!r} is {a} in the first model and {b} in {label}. "
                "Adapt one with retype, add_axis or drop_axis."
            )
    return pairs


def _check_names(model: Model, other: Model, label: str) -> None:
    sides = model.graph, other.graph
    first, second = ({output.name for output in side.outputs} for side in sides)
    if first.isdisjoint(second):
        raise PassError(f"{label} has none of the first model's outputs. Match them with rename.")
    inputs = {value.name: value for value in other.graph.inputs}
    for value in model.graph.inputs:
        twin = inputs.setdefault(value.name, value)
        if _default_of(twin) != _default_of(value):
            raise PassError(
                f"the input {value.name!r} has another default in {label}. Rename it in one model."
            )
    if both := inputs.keys() & (first | second):
        raise PassError(f"{min(both)!r} would be both an input and a result of the If. Rename one.")


def _default_of(value: Value) -> object:
    stored = value.initializer
    return stored.digest if isinstance(stored, Tensor) else stored


class _JointDims:
    """Dims that hold for both models: two axes share a name only if they are equal in both.

    A mask is [batch, seq] like the ids in a prefill model, and [batch, total] with a cache. So
    the pair (seq, seq) stays "seq", and the pair (seq, total) needs another name: "total".
    """

    def __init__(self, inputs: Mapping[str, tuple[Type | None, Type | None]]) -> None:
        pairs = dict.fromkeys(axis for both in inputs.values() for axis in _axes(*both) or [])
        self._names: dict[_Pair, Dim] = {(a, b): a for a, b in pairs if a == b and a is not None}
        for pair in pairs:
            if pair not in self._names and None not in pair:
                self._names[pair] = self._new_name(pair)
        shared = dict(self._names)
        for pair in pairs:
            if pair not in self._names:
                side = 0 if pair[1] is None else 1
                dim = pair[side]
                alike = (name for both, name in shared.items() if both[side] == dim)
                self._names[pair] = (
                    dim if isinstance(dim, int) else next(alike, None) or self._new_name(pair)
                )
        self._input_symbols = {
            name for pair in pairs for dim in pair if dim is not None for name in dims.symbols(dim)
        } | set(map(str, self._names.values()))

    def type_of(self, first: Type | None, second: Type | None) -> Type | None:
        """A type that holds for an input or output whichever model runs."""
        kind = first or second
        if not isinstance(kind, TensorType):
            return kind
        axes = _axes(first, second)
        return TensorType.of(kind.dtype, None if axes is None else [self._dim(a) for a in axes])

    def _dim(self, pair: _Pair) -> Dim | None:
        if pair in self._names:
            return self._names[pair]
        a, b = pair
        is_own = a is not None and self._input_symbols.isdisjoint(dims.symbols(a))
        return a if a == b and is_own else None

    def _new_name(self, pair: _Pair) -> Dim:
        taken = set(map(str, self._names.values()))
        named = [str(d) for d in pair[::-1] if not isinstance(d, int | None) and dims.is_named(d)]
        if not named:
            return dims.anonymous(f"switch {len(self._names)}")
        free = (name for name in named if name not in taken)
        return dims.symbol(next(free, None) or unused_name(named[0], taken))


def _axes(first: Type | None, second: Type | None) -> list[_Pair] | None:
    shapes = [kind.shape for kind in (first, second) if isinstance(kind, TensorType)]
    if not shapes or shapes[0] is None or shapes[-1] is None:
        return None
    pairs = zip(shapes[0], shapes[-1], strict=True)
    return [(a if first else None, b if second else None) for a, b in pairs]


def _branch(
    model: Model,
    source: Graph,
    inputs: Iterable[Value],
    types: Mapping[str, Type | None],
    name: str,
) -> Graph:
    b = Builder(model).body(name)
    names = (output.name for output in source.outputs)
    results = dict(zip(names, b.inline(source, list(inputs)), strict=True))
    outputs = []
    for label, kind in types.items():
        if isinstance(kind, TensorType):
            if label not in results:
                results[label] = b.constant(np.zeros(np.array(kind.shape, int), kind.dtype.numpy))
            kind = TensorType(kind.dtype)  # onnx would hold its own inference to a stated shape.
        outputs.append(Output(f"{name}/{label}", results[label], kind.to_proto() if kind else None))
    b.graph.set_outputs(outputs)
    return b.graph


def _empty_type(name: str, kind: Type | None) -> TensorType:
    """What a branch returns for an output that only the other model has, of type `kind`."""
    if not isinstance(kind, TensorType) or not kind.shape:
        raise PassError(
            f"only one model has the output {name!r}, and {kind} cannot be empty. "
            "Drop it with prune_outputs."
        )
    shape = [size if isinstance(size, int) else 0 for size in kind.shape]
    if all(shape):
        shape[0] = 0
    return TensorType(kind.dtype, tuple(shape))


def _share_weights(model: Model) -> int:
    """Store equal constants once, where both branches see them. Returns the bytes saved."""
    twins: dict[bytes, list[Value]] = defaultdict(list)
    for scope in model.graph.scopes():
        for value in scope.values():
            if value.constant:
                twins[value.constant.digest].append(value)
    saved = 0
    for first, *others in twins.values():
        if others and (tensor := first.constant):
            kept = Builder(model).constant(tensor, name=first.name)
            saved += len(others) * tensor.nbytes
            for value in first, *others:
                value.replace_uses(kept)
            remove_if_unused([first, *others])
    return saved


@dataclass(frozen=True)
class EitherModel(Contract):
    """Each of the two models, run by itself."""

    second: Runner
    switch: str

    compared_with = "each of the two models"

    def cases(self, trial: Trial) -> Iterator[Case]:
        for flag, runner in (False, trial.before), (True, self.second):
            own = [
                feeds_for(runner, feeds) if self.switch in feeds else feeds
                for feeds in trial.given
                if bool(np.any(feeds.get(self.switch, flag))) == flag
            ]
            for feeds in runner.usable_feeds(own):
                unread = trial.after.generator.generate(named_sizes(trial.after, feeds))
                yield Case({**unread, **feeds, self.switch: np.array([flag])}, runner.run(feeds))
            runner.close()
