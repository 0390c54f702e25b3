"""What edits of a model's inputs and outputs share."""

from __future__ import annotations

import itertools
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxpass import (
    Array,
    Context,
    Feeds,
    FileError,
    Model,
    Output,
    PassError,
    RunError,
    Runner,
    TensorType,
    Type,
    UsageError,
    Value,
    input_file,
)


def parse_type(text: str) -> TensorType:
    """A type written as in `float32[batch, 3, ?]`. A scalar is `float32[]`."""
    found = re.fullmatch(r"\s*(\w+)\s*\[(.*)\]\s*", text)
    if found is None:
        raise UsageError(f"write a type as in float32[batch, 3], not {text!r}")
    words = [word.strip() for word in found[2].split(",")] if found[2].strip() else []
    return TensorType.of(
        found[1], [int(w) if re.fullmatch(r"\d{1,18}", w, re.A) else w for w in words]
    )


def read_array(path: str) -> Array:
    """The array in an .npy file."""
    try:
        array = np.load(input_file(path, "an array"), allow_pickle=False)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError) as error:
        raise FileError(
            f"{path} is not a whole .npy file of numbers; pickles are not loaded"
        ) from error
    if not isinstance(array, np.ndarray):
        raise FileError(f"{path} is an archive. Write one array with numpy.save.")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def require_free(model: Model, names: Iterable[str], leaving: Iterable[str] = ()) -> None:
    """Refuse names that are empty, repeated, or those of inputs and outputs that stay."""
    taken = {*(v.name for v in model.graph.inputs), *(o.name for o in model.graph.outputs)}
    taken -= set(leaving)
    for name in names:
        if not name:
            raise UsageError("a name cannot be empty")
        if name in taken:
            raise PassError(f"there would be two inputs or outputs named {name!r}. Rename one.")
        taken.add(name)


def replace_output(model: Model, name: str, **changes: Any) -> None:
    """Change fields of the output of this name."""
    outputs = model.graph.outputs
    model.graph.set_outputs([replace(o, **changes) if o.name == name else o for o in outputs])


def replace_inputs(model: Model, gone: Iterable[Value], added: Sequence[Value]) -> None:
    """Drop inputs that nothing reads any more, and move new ones to the place of the first."""
    leaving, moving = set(gone), set(added)
    inputs = [value for value in model.graph.inputs if value not in moving]
    place = next(index for index, value in enumerate(inputs) if value in leaving)
    inputs[place:place] = added
    model.graph.set_inputs([value for value in inputs if value not in leaving])


def named_sizes(runner: Runner, feeds: Feeds) -> dict[str, int]:
    """The sizes that these feeds give to the named dims of the inputs."""
    sizes: dict[str, int] = {}
    for spec in runner.inputs:
        if spec.name in feeds and isinstance(spec.type, TensorType) and spec.type.shape:
            sizes.update(zip(map(str, spec.type.shape), np.shape(feeds[spec.name]), strict=False))
    return sizes


def feeds_for(runner: Runner, arrays: Feeds) -> dict[str, Any]:
    """Those of `arrays` that are inputs of this model."""
    return {spec.name: arrays[spec.name] for spec in runner.inputs if spec.name in arrays}


def boundary_types(model: Model, context: Context, values: Iterable[Value]) -> dict[Value, Type]:
    """The types with which inner tensors can be inputs or outputs.

    That needs a dtype and a rank. Where inference does not give them, the model is run.
    """
    types: dict[Value, Type] = {}
    unknown = []
    for value in values:
        if value.graph is not model.graph:
            raise PassError(
                f"{value.name!r} lies in a body of {value.graph.owner}. Use that node's results."
            )
        if value.type is not None and _has_rank(value.type):
            types[value] = value.type
        else:
            unknown.append(value)
    return (types | _observed_types(model, context, unknown)) if unknown else types


def new_outputs(model: Model, context: Context, values: Mapping[str, Value]) -> list[Output]:
    """An output for each name and tensor. One that the model has keeps what it states."""
    own = {o.name: o for o in model.graph.outputs if values.get(o.name) is o.value}
    types = boundary_types(model, context, (v for name, v in values.items() if name not in own))
    return [own.get(name) or Output(name, v, types[v].to_proto()) for name, v in values.items()]


def public_names(model: Model, values: Iterable[Value]) -> dict[str, Value]:
    """These tensors, by their names as outputs or else by their own, made unique."""
    outputs = {output.value: output.name for output in reversed(model.graph.outputs)}
    taken, named = set(outputs.values()), {}
    for value in dict.fromkeys(values):
        name = outputs.get(value) or unused_name(value.name, taken)
        taken.add(name)
        named[name] = value
    return named


def unused_name(name: str, taken: Container[str]) -> str:
    """`name`, with a number behind it if it is taken."""
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return next(found for found in itertools.chain([name], numbered) if found not in taken)


def _has_rank(kind: Type) -> bool:
    return not isinstance(kind, TensorType) or (bool(kind.dtype) and kind.shape is not None)


def _observed_types(model: Model, context: Context, values: list[Value]) -> dict[Value, Type]:
    types: dict[Value, Type] = {}
    try:
        runner = Runner(model, context.runtime.reference)
        runs = [runner.fetch(feeds, values) for feeds in runner.usable_feeds(context.feeds)]
    except RunError as error:
        for value in values:
            stated = Output("", value, value.declared).type
            if stated is None or not _has_rank(stated):
                raise PassError(
                    f"the type of {value.name!r} is not known, and the model does not run: {error} "
                    'In an expression, a custom op takes types=["float32[batch, 3]"].'
                ) from error
            types[value] = stated
        return types
    for value, samples in zip(values, zip(*runs, strict=True), strict=True):
        if len({np.ndim(sample) for sample in samples}) > 1:
            raise PassError(
                f"the rank of {value.name!r} varies, so it cannot be an input or output"
            )
        types[value] = TensorType.of(np.asarray(samples[0]).dtype, [None] * np.ndim(samples[0]))
    return types
