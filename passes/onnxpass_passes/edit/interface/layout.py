"""Changing the axes of inputs and outputs: transposing, and adding or dropping one of size 1."""

from __future__ import annotations

import abc
import contextlib
import copy
from collections.abc import Iterator, Mapping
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
    Outputs,
    PassError,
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
class _MoveAxes(Edit):
    """An edit whose new inputs and outputs are the old ones, with their axes moved."""

    keeps_types = True

    @abc.abstractmethod
    def _options(self) -> Mapping[str, Any]:
        """What the user asks for, by name or pattern."""

    @abc.abstractmethod
    def _move(self, name: str, kind: TensorType, option: Any, *, is_input: bool) -> _Move:
        """The move from the old tensor, whose rank is known, to the new one."""

    def apply(self, model: Model, context: Context) -> Contract:
        b = Builder(model)
        inputs = {value.name: value for value in model.graph.inputs}
        interface = {output.name: output for output in model.graph.outputs} | inputs
        moves, declared, unit_dims = {}, {}, {}
        for name, option in select_with(self._options(), interface, "input or output").items():
            kind = interface[name].type
            if not isinstance(kind, TensorType) or kind.shape is None:
                raise PassError(f"{name!r} is {kind}, not a tensor of known rank")
            move = moves[name] = self._move(name, kind, option, is_input=name in inputs)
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


@dataclass(frozen=True)
class TransposeIo(_MoveAxes):
    """Change the layout of inputs or outputs, as from NHWC to NCHW.

    The new tensor is the old one transposed. `optimize` then cancels the Transposes inside.
    """

    perms: Mapping[str, tuple[int, ...]]
    """The permutation, by the name of an input or output. [0, 3, 1, 2] makes NHWC into NCHW."""

    def _options(self) -> Mapping[str, Any]:
        return self.perms

    def _move(self, name: str, kind: TensorType, option: Any, *, is_input: bool) -> _Move:
        rank = _rank(kind)
        perm = tuple(_from_the_front(name, kind, axis, rank) for axis in option)
        if sorted(perm) != list(range(rank)):
            raise UsageError(f"{name!r} is {kind}, so list each of its {rank} axes once")
        return _Transpose(perm)


@dataclass(frozen=True)
class AddAxis(_MoveAxes):
    """Give inputs or outputs a further axis of size 1."""

    axes: Mapping[str, int]
    """The axis, by the name of an input or output."""

    def _options(self) -> Mapping[str, Any]:
        return self.axes

    def _move(self, name: str, kind: TensorType, option: Any, *, is_input: bool) -> _Move:
        return _Unsqueeze(_from_the_front(name, kind, option, _rank(kind) + 1))


@dataclass(frozen=True)
class DropAxis(_MoveAxes):
    """Take an axis of size 1 from inputs or outputs."""

    axes: Mapping[str, int]
    """The axis, by the name of an input or output."""

    def _options(self) -> Mapping[str, Any]:
        return self.axes

    def _move(self, name: str, kind: TensorType, option: Any, *, is_input: bool) -> _Move:
        assert kind.shape is not None
        axis = _from_the_front(name, kind, option, len(kind.shape))
        size = kind.shape[axis]
        if isinstance(size, int) and size != 1:
            raise PassError(f"axis {option} of {name!r} is not 1: it is {kind}")
        # A dynamic input can be given a size of 1, but nothing holds a dynamic output to it.
        if size != 1 and not is_input:
            raise PassError(
                f"axis {option} of {name!r} is not 1: it is {kind}. Fix it with set_shape."
            )
        return _Squeeze(axis)


def _rank(kind: TensorType) -> int:
    assert kind.shape is not None
    return len(kind.shape)


def _from_the_front(name: str, kind: TensorType, axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise UsageError(f"{name!r} is {kind}, for which there is no axis {axis}")
    return axis % rank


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
