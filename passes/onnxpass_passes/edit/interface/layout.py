"""Changing the axes of inputs and outputs: transposing, and adding or dropping one of size 1."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import onnx

from onnxpass import (
    Array,
    Builder,
    Case,
    Context,
    Contract,
    Edit,
    Feeds,
    Model,
    Output,
    Outputs,
    PassError,
    Shape,
    Tensor,
    TensorType,
    Trial,
    UsageError,
    Value,
)
from onnxpass_passes.common.lookup import select_with


class _Move(Protocol):
    """A change of a tensor's axes, which can be undone."""

    @property
    def inverse(self) -> _Move: ...
    def on_value(self, b: Builder, value: Value) -> Value: ...
    def on_array(self, array: Array) -> Array: ...
    def on_dims(self, dims: list[Any]) -> list[Any]: ...


@dataclass(frozen=True)
class _Transpose:
    perm: tuple[int, ...]

    @property
    def inverse(self) -> _Move:
        return _Transpose(tuple(map(self.perm.index, range(len(self.perm)))))

    def on_value(self, b: Builder, value: Value) -> Value:
        return b.Transpose(value, perm=self.perm) if self.perm else value

    def on_array(self, array: Array) -> Array:
        return np.transpose(array, self.perm).copy()

    def on_dims(self, dims: list[Any]) -> list[Any]:
        return [dims[axis] for axis in self.perm]


@dataclass(frozen=True)
class _Unsqueeze:
    axis: int

    @property
    def inverse(self) -> _Move:
        return _Squeeze(self.axis)

    def on_value(self, b: Builder, value: Value) -> Value:
        return b.Unsqueeze(value, axes=[self.axis])

    def on_array(self, array: Array) -> Array:
        return np.expand_dims(array, self.axis)

    def on_dims(self, dims: list[Any]) -> list[Any]:
        one = onnx.TensorShapeProto.Dimension(dim_value=1)
        return [*dims[: self.axis], one, *dims[self.axis :]]


@dataclass(frozen=True)
class _Squeeze:
    axis: int

    @property
    def inverse(self) -> _Move:
        return _Unsqueeze(self.axis)

    def on_value(self, b: Builder, value: Value) -> Value:
        return b.Squeeze(value, axes=[self.axis])

    def on_array(self, array: Array) -> Array:
        return np.squeeze(array, self.axis)

    def on_dims(self, dims: list[Any]) -> list[Any]:
        return [*dims[: self.axis], *dims[self.axis + 1 :]]


@dataclass(frozen=True)
class TransposeIo(Edit):
    """Change the layout of inputs or outputs, as from NHWC to NCHW.

    The new tensor is the old one transposed. `optimize` then cancels the Transposes inside.
    """

    keeps_types = True

    perms: Mapping[str, tuple[int, ...]]
    """The permutation, by the name of an input or output. [0, 3, 1, 2] makes NHWC into NCHW."""

    def apply(self, model: Model, context: Context) -> Contract:
        return _move_axes(model, self.perms, _transposing)


@dataclass(frozen=True)
class AddAxis(Edit):
    """Give inputs or outputs a further axis of size 1."""

    keeps_types = True

    axes: Mapping[str, int]
    """The axis, by the name of an input or output."""

    def apply(self, model: Model, context: Context) -> Contract:
        return _move_axes(model, self.axes, _adding)


@dataclass(frozen=True)
class DropAxis(Edit):
    """Take an axis of size 1 from inputs or outputs."""

    keeps_types = True

    axes: Mapping[str, int]
    """The axis, by the name of an input or output."""

    def apply(self, model: Model, context: Context) -> Contract:
        return _move_axes(model, self.axes, _dropping)


def _transposing(tensor: Value | Output, shape: Shape, axes: tuple[int, ...]) -> _Move:
    rank = len(shape)
    perm = tuple(_from_the_front(tensor, axis, rank) for axis in axes)
    if sorted(perm) != list(range(rank)):
        raise UsageError(f"{tensor.name!r} is {tensor.type}, so list each of its {rank} axes once")
    return _Transpose(perm)


def _adding(tensor: Value | Output, shape: Shape, axis: int) -> _Move:
    return _Unsqueeze(_from_the_front(tensor, axis, len(shape) + 1))


def _dropping(tensor: Value | Output, shape: Shape, axis: int) -> _Move:
    place = _from_the_front(tensor, axis, len(shape))
    problem = f"axis {axis} of {tensor.name!r} is not 1: it is {tensor.type}"
    if isinstance(shape[place], int) and shape[place] != 1:
        raise PassError(problem)
    # A dynamic input can be given a size of 1, but nothing holds a dynamic output to it.
    if shape[place] != 1 and isinstance(tensor, Output):
        raise PassError(f"{problem}. Fix it with set_shape.")
    return _Squeeze(place)


def _from_the_front(tensor: Value | Output, axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise UsageError(f"{tensor.name!r} is {tensor.type}, for which there is no axis {axis}")
    return axis % rank


def _move_axes(
    model: Model, options: Mapping[str, Any], choose: Callable[[Value | Output, Shape, Any], _Move]
) -> Contract:
    """Move the axes of the inputs and outputs that `options` names, each as `choose` says."""
    b = Builder(model)
    inputs = {value.name: value for value in model.graph.inputs}
    interface = {output.name: output for output in model.graph.outputs} | inputs
    moves, declared, unit_dims = {}, {}, {}
    for name, option in select_with(options, interface, "input or output").items():
        kind = interface[name].type
        if not isinstance(kind, TensorType) or kind.shape is None:
            raise PassError(f"{name!r} is {kind}, not a tensor of known rank")
        move = moves[name] = choose(interface[name], kind.shape, option)
        declared[name] = _restated(interface[name].declared or kind.to_proto(), move)
        if isinstance(move, _Squeeze):
            unit_dims[str(kind.shape[move.axis])] = 1
    for name, value in inputs.items():
        if name in moves:
            uses, value.declared = value.uses, declared[name]
            if isinstance(value.initializer, Tensor):
                value.initializer = Tensor(moves[name].on_array(value.initializer.array))
            value.replace_uses(moves[name].inverse.on_value(b, value), uses)
    outputs = list(model.graph.outputs)
    for slot, output in enumerate(outputs):
        if output.name in moves:
            result = inputs.get(output.name) or moves[output.name].on_value(b, output.value)
            outputs[slot] = replace(output, value=result, declared=declared[output.name])
    model.graph.set_outputs(outputs)
    return _Moved(moves, unit_dims)


def _restated(declared: onnx.TypeProto, move: _Move) -> onnx.TypeProto:
    changed = copy.deepcopy(declared)
    del changed.tensor_type.shape.dim[:]
    changed.tensor_type.shape.dim.extend(move.on_dims(list(declared.tensor_type.shape.dim)))
    return changed


@dataclass(frozen=True)
class _Moved(Contract):
    moves: Mapping[str, _Move]
    sizes: Mapping[str, int]
    """The dims that have to be 1 now."""

    compared_with = "the original, with the axes moved in numpy"

    def cases(self, trial: Trial) -> Iterator[Case]:
        given = list(trial.given)
        for feeds in trial.given:
            with contextlib.suppress(ValueError):  # These feeds are for another model.
                given.append(_moved(feeds, self.moves))
        back = {name: move.inverse for name, move in self.moves.items()}
        for feeds in trial.after.usable_feeds(given, self.sizes):
            yield Case(feeds, _moved(trial.before.run(_moved(feeds, back)), self.moves))


def _moved(arrays: Feeds, moves: Mapping[str, _Move]) -> Outputs:
    return {k: moves[k].on_array(array) if k in moves else array for k, array in arrays.items()}
