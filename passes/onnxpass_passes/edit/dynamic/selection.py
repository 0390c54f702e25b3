"""Which axes of which inputs an `axes` option means, and declaring them dynamic."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx

from onnxpass import Dim, Model, PassError, UsageError, Value, dims
from onnxpass_passes.common.lookup import find_input, find_inputs, select_with

AxesOption: TypeAlias = Mapping[int | str, str | Mapping[int, str]]
"""Either {0: "batch"}, or by input, {"x": {0: "batch"}}."""


@dataclass(frozen=True)
class NewDim:
    """A fixed size of some inputs that is to become dynamic."""

    name: str
    frozen: int
    axes: tuple[tuple[str, int], ...]
    """Each input that has it, with the axis counted from the front."""

    @property
    def symbol(self) -> Dim:
        return dims.symbol(self.name)

    def values(self, model: Model) -> list[tuple[Value, int]]:
        """`axes`, with the inputs looked up."""
        return [(find_input(model, name), axis) for name, axis in self.axes]

    def declare(self, model: Model) -> None:
        """State the new name in the types of the inputs."""
        for value, axis in self.values(model):
            declare_dim(value, axis, self.name)


def declare_dim(value: Value, axis: int, dim: int | str) -> None:
    """State another size or name for one axis of an input."""
    value.declared = with_dim(value.declared, axis, dim)


def with_dim(declared: onnx.TypeProto | None, axis: int, dim: int | str | None) -> onnx.TypeProto:
    """A copy of a tensor's type with another size or name for one axis, and all else the same."""
    assert declared is not None
    result = copy.deepcopy(declared)
    entry = result.tensor_type.shape.dim[axis]
    entry.ClearField("value")
    if dim is not None:
        setattr(entry, "dim_value" if isinstance(dim, int) else "dim_param", dim)
    return result


def declared_dims(declared: onnx.TypeProto | None) -> list[int | str | None]:
    """The number or the name that a type states for each axis, or None where it states neither."""
    entries = declared.tensor_type.shape.dim if declared else ()
    stated = (e.dim_value if e.HasField("dim_value") else e.dim_param for e in entries)
    return [None if dim in (-1, "", "?", "-1") else dim for dim in stated]


def select_axes(model: Model, axes: AxesOption, inputs: Sequence[str]) -> list[NewDim]:
    """The dims that the options `axes` and `inputs` ask for.

    Raises:
        UsageError: If the options contradict themselves, or name what the model lacks.
        PassError: If the axes of one name do not all have the same fixed size.
    """
    common = {k: v for k, v in axes.items() if isinstance(k, int) and isinstance(v, str)}
    by_input = {k: v for k, v in axes.items() if isinstance(k, str) and not isinstance(v, str)}
    if not axes or len(axes) not in (len(common), len(by_input)) or not all(axes.values()):
        raise UsageError('write axes as {1: "seq"}, or by input as {"x": {0: "batch", 1: "seq"}}')
    if by_input and inputs:
        raise UsageError("axes names the inputs already, so leave out inputs")
    found = _by_input(model, by_input) if by_input else _for_all(model, common, inputs)
    places = [place for group in found.values() for place in group]
    for value, axis in places:
        if places.count((value, axis)) > 1:
            raise UsageError(f"axes names the axis {axis} of {value.name!r} twice")
    return [_new_dim(model, name, group) for name, group in found.items()]


def _for_all(
    model: Model, axes: Mapping[int, str], inputs: Sequence[str]
) -> dict[str, list[tuple[Value, int]]]:
    chosen = find_inputs(model, inputs)
    required = [value for value in model.graph.inputs if value.initializer is None]
    found: dict[str, list[tuple[Value, int]]] = defaultdict(list)
    for axis, name in axes.items():
        having = chosen or [value for value in required if _has_axis(value, axis)]
        if not having:
            raise UsageError(f"no input is known to have an axis {axis}")
        found[name] += [_counted_from_front(value, axis) for value in having]
    return found


def _by_input(
    model: Model, axes: Mapping[str, Mapping[int, str]]
) -> dict[str, list[tuple[Value, int]]]:
    found: dict[str, list[tuple[Value, int]]] = defaultdict(list)
    for key, own in select_with(axes, (v.name for v in model.graph.inputs), "input").items():
        for axis, name in own.items():
            found[name].append(_counted_from_front(find_input(model, key), axis))
    return found


def _has_axis(value: Value, axis: int) -> bool:
    return value.rank is not None and -value.rank <= axis < value.rank


def _counted_from_front(value: Value, axis: int) -> tuple[Value, int]:
    if not value.rank or not _has_axis(value, axis):
        raise UsageError(f"the input {value.name!r} is {value.type}: it has no axis {axis}")
    return value, axis % value.rank


def _new_dim(model: Model, name: str, places: Sequence[tuple[Value, int]]) -> NewDim:
    if name.strip() in ("", "?") or name.lstrip("-").isdigit():
        raise UsageError(f'{name!r} is no name for a dim. Write a word, as in {{1: "seq"}}.')
    size, *others = {value.shape[axis] for value, axis in places if value.shape}
    listing = ", ".join(dict.fromkeys(f"{value.name!r} is {value.type}" for value, _ in places))
    where = "axis " + " and ".join(dict.fromkeys(str(axis) for _, axis in places))
    if others:
        raise PassError(
            f"the inputs differ at {where}: {listing}. Choose with inputs=[...], or give the axes "
            f"of each input, as in axes={{{places[0][0].name!r}: {{{places[0][1]}: {name!r}}}}}."
        )
    if not isinstance(size, int) or not size:
        raise PassError(f"{where} has no fixed size to make dynamic: {listing}")
    if any(name in declared_dims(value.declared) for value in model.graph.inputs):
        raise PassError(f"an input has a dim named {name!r} already. Choose another name.")
    return NewDim(name, size, tuple((value.name, axis) for value, axis in places))
