"""What edits of a model's inputs and outputs share."""

from __future__ import annotations

import re
from collections.abc import Iterable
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
        array = np.load(path, allow_pickle=False)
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


def named_sizes(runner: Runner, feeds: Feeds) -> dict[str, int]:
    """The sizes that these feeds give to the named dims of the inputs."""
    return {
        str(dim): size
        for port in runner.inputs
        if port.name in feeds and isinstance(port.type, TensorType)
        for dim, size in zip(port.type.shape or (), np.shape(feeds[port.name]), strict=False)
    }


def boundary_type(model: Model, context: Context, value: Value) -> Type:
    """The type with which an inner tensor can be an input or output. That needs a rank."""
    if value.graph is not model.graph:
        raise PassError(
            f"{value.name!r} lies in a body of {value.graph.owner}. Use that node's results."
        )
    kind = value.type
    if kind is not None and not (
        isinstance(kind, TensorType) and (not kind.dtype or kind.shape is None)
    ):
        return kind
    try:
        runner = Runner(model, context.runtime)
        samples = [runner.fetch(feeds, [value])[0] for feeds in runner.usable_feeds(context.feeds)]
    except RunError as error:
        stated = Output("", value, value.declared).type
        if isinstance(stated, TensorType) and stated.dtype and stated.shape is not None:
            return stated
        raise PassError(
            f"the type of {value.name!r} is not known, and the model does not run: {error}"
        ) from error
    if len({np.ndim(sample) for sample in samples}) > 1:
        raise PassError(f"the rank of {value.name!r} varies, so it cannot be an input or output")
    return TensorType.of(np.asarray(samples[0]).dtype, [None] * np.ndim(samples[0]))


def new_output(model: Model, context: Context, value: Value, name: str | None = None) -> Output:
    """An output for a tensor. One that it is already keeps what it states."""
    own = (o for o in model.graph.outputs if o.value is value and name in (None, o.name))
    return next(own, None) or Output(
        name or value.name, value, boundary_type(model, context, value).to_proto()
    )
