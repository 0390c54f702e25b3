"""Edits of the list of inputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxpass import (
    Array,
    Case,
    Context,
    Contract,
    DType,
    Edit,
    Feeds,
    Model,
    PassError,
    Tensor,
    Trial,
    UsageError,
    Value,
    types_conflict,
)
from onnxpass_passes.common.interface import named_sizes, parse_type, read_array, require_free
from onnxpass_passes.common.lookup import find_inputs, select_with
from onnxpass_passes.common.promotion import convert_exactly
from onnxpass_passes.edit.expression.emitter import as_array
from onnxpass_passes.edit.faults import readers_checked


@dataclass(frozen=True)
class AddInputs(Edit):
    """Add inputs that nothing reads yet, for a later edit or a caller that passes them."""

    keeps_types = True

    inputs: Mapping[str, str]
    """The type of each, such as "float32[batch, 3]"."""

    def apply(self, model: Model, context: Context) -> Contract:
        require_free(model, self.inputs)
        for name, text in self.inputs.items():
            model.graph.add_input(name, parse_type(text))
        return _Added()


class _Added(Contract):
    def new_feeds(self, trial: Trial, feeds: Feeds) -> Feeds:
        return {**trial.after.generator.generate(named_sizes(trial.before, feeds)), **feeds}


@dataclass(frozen=True)
class RemoveInputs(Edit):
    """Remove inputs that nothing reads, or that have a default, which then becomes a constant."""

    names: tuple[str, ...] = ()
    """The inputs to remove."""
    defaults: bool = False
    """Remove every input that has a default, as when an exporter lists all weights as inputs."""

    def apply(self, model: Model, context: Context) -> Contract:
        if not (self.names or self.defaults):
            raise UsageError("remove_inputs needs names or defaults")
        gone = dict.fromkeys(find_inputs(model, self.names))
        if self.defaults:
            gone |= dict.fromkeys(v for v in model.graph.inputs if v.initializer is not None)
        for value in gone:
            if value.user_count and value.initializer is None:
                raise PassError(
                    f"the input {value.name!r} is read by {value.users[0]}. Give it a value with "
                    "bind_inputs, or compute it with derive_inputs."
                )
        model.graph.set_inputs([value for value in model.graph.inputs if value not in gone])
        return _Bound({})


@dataclass(frozen=True)
class BindInputs(Edit):
    """Turn inputs into constants."""

    values: Mapping[str, Any]
    """For each input a number, a nested list, an array, or the path of an .npy file."""

    def apply(self, model: Model, context: Context) -> Contract:
        known = {value.name: value for value in model.graph.inputs}
        inputs = {
            known[name]: data for name, data in select_with(self.values, known, "input").items()
        }
        arrays = {value.name: _fitted(value, given) for value, given in inputs.items()}
        with readers_checked(model, inputs, "Choose a value of another shape."):
            for value in inputs:
                value.initializer, value.declared = Tensor(arrays[value.name]), None
            model.graph.set_inputs([value for value in model.graph.inputs if value not in inputs])
        return _Bound(arrays)


@dataclass(frozen=True)
class _Bound(Contract):
    arrays: Mapping[str, Array]

    compared_with = "the original, fed what is now constant"

    def cases(self, trial: Trial) -> Iterable[Case]:
        given = [self.new_feeds(trial, feeds) for feeds in trial.given]
        try:
            found = trial.after.usable_feeds(given, named_sizes(trial.before, self.arrays))
        finally:
            trial.after.close()
        # An input that is gone and was not read still has to be fed.
        unread = trial.before.generator.generate()
        return [Case(f, self.expected(trial, {**unread, **f, **self.arrays})) for f in found]


def _fitted(value: Value, given: Any) -> Array:
    """`given` in the input's type. One number fills a fixed shape."""
    if isinstance(given, str) and (given.endswith(".npy") or value.dtype is not DType.STRING):
        given = read_array(given)
    if not value.dtype:
        raise PassError(f"the input {value.name!r} is {value.type}, and a constant is a tensor")
    is_exact = not (value.dtype.is_float or value.dtype is DType.STRING)
    if not isinstance(given, np.ndarray):
        given = as_array(given, None if is_exact else value.dtype)
    if is_exact and convert_exactly(Tensor(given), value.dtype) is None:
        raise UsageError(
            f"the input {value.name!r} is {value.dtype}, which does not hold that value"
        )
    array: Array = given.astype(value.dtype.numpy)
    if not array.ndim and value.shape is not None:
        sizes = [size for size in value.shape if isinstance(size, int)]
        if len(sizes) == value.rank:
            array = np.broadcast_to(array, sizes)
    if types_conflict(value.type, Tensor(array).type):
        raise PassError(
            f"the input {value.name!r} is {value.type}, not of shape {list(array.shape)}. "
            "For a value that follows other inputs, use derive_inputs."
        )
    return array
