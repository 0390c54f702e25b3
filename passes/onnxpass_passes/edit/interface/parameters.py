"""Reading and changing weights and attributes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxpass import (
    Array,
    Builder,
    Context,
    Contract,
    DType,
    Edit,
    FileError,
    Model,
    Node,
    Pass,
    PassError,
    Runner,
    Runtime,
    Tensor,
    TensorType,
    UsageError,
    Value,
    remove_if_unused,
)
from onnxpass_passes.common.contracts import OnlyRuns, Spliced
from onnxpass_passes.common.interface import read_array
from onnxpass_passes.common.lookup import Lookup
from onnxpass_passes.edit.faults import fault, readers_checked


@dataclass(frozen=True)
class ExportWeights(Pass):
    """Write weights to .npy files. The model stays as it is."""

    files: Mapping[str, str]
    """The file to write, by the weight's name."""

    def run(self, model: Model, context: Context) -> None:
        lookup = Lookup(model)
        tensors = {name: _stored(lookup.tensor(name)) for name in self.files}
        for name, path in self.files.items():
            array, dtype = tensors[name].array, tensors[name].dtype
            if array.dtype.isbuiltin != 1 or dtype is DType.STRING:  # .npy has no such types.
                array = array.astype(str if dtype is DType.STRING else np.float32)
            try:
                with Path(path).open("wb") as file:
                    np.save(file, array, allow_pickle=False)
            except OSError as error:
                raise FileError(f"cannot write {path}: {error.strerror}") from error
            context.note(f"wrote {name!r} to {path} as {array.dtype}{list(array.shape)}")


@dataclass(frozen=True)
class ReplaceWeights(Edit):
    """Give weights other data, which takes the old dtype. The shape may change if readers allow."""

    weights: Mapping[str, Any]
    """An array, or the path of an .npy file, by the weight's name."""

    def apply(self, model: Model, context: Context) -> Contract:
        lookup = Lookup(model)
        values = {lookup.tensor(name): given for name, given in self.weights.items()}
        arrays = {value: _converted(value, given) for value, given in values.items()}
        contract = Spliced(
            model, context, [v.uses for v in arrays], [], lambda _: [*arrays.values()]
        )
        with readers_checked(model, arrays, "Keep the weight's shape."):
            for value, array in arrays.items():
                if value.producer:
                    value.producer.attributes = {"value": Tensor(array)}
                else:
                    value.initializer = Tensor(array)
                if value.is_input and value.shape != array.shape:
                    value.declare(Tensor(array).type)
        return contract


@dataclass(frozen=True)
class SetAttributes(Edit):
    """Set attributes of one node, or settings such as `axes` that its opset takes as inputs."""

    node: str
    """The node's name, or its result's."""
    attributes: Mapping[str, Any]
    """The new values. None restores the default."""

    def apply(self, model: Model, context: Context) -> Contract:
        node = Lookup(model).node(self.node)
        reads = [value for value in node.operands if value.constant is None]
        alone: list[Runner] = []

        def compute(arrays: list[Any]) -> list[Any]:
            feeds = {f"input{slot}": array for slot, array in enumerate(arrays)}
            return list(alone[0].run(feeds).values())

        uses = [value.uses for value in node.results]
        contract = OnlyRuns() if node.bodies else Spliced(model, context, uses, reads, compute)
        with readers_checked(model, node.results, "Choose another value."):
            for name, value in self.attributes.items():
                _set(node, name, value)
            if problem := fault(model, node):
                raise PassError(f"{node} would be invalid: {problem}")
        alone += [] if node.bodies else [_alone(node, reads, context.runtime)]
        return contract


def _stored(value: Value) -> Tensor:
    tensor = value.constant or value.initializer
    if not isinstance(tensor, Tensor):
        raise UsageError(f"{value.name!r} is no dense weight: it is computed, or fed by the caller")
    return tensor


def _converted(value: Value, given: Any) -> Array:
    dtype = _stored(value).dtype
    array = read_array(given) if isinstance(given, str) else np.asarray(given)
    try:
        with np.errstate(all="ignore"):
            converted = array.astype(dtype.numpy)
            is_kept = dtype is DType.STRING or (
                np.isfinite(converted) == np.isfinite(array)
                if dtype.is_float
                else converted == array
            )
    except (TypeError, ValueError):
        is_kept = False
    if not np.all(is_kept):
        raise PassError(
            f"{value.name!r} is {dtype}, which does not hold the new {array.dtype} data"
        )
    return converted


def _set(node: Node, name: str, value: Any) -> None:
    known = node.signature
    if known is None or name not in known.input_names or name in known.attribute_kinds:
        is_dtype = name in ("to", "dtype") and isinstance(value, str)
        node.set_attribute(name, DType.of(value) if is_dtype else value)
        return
    slot = known.input_names.index(name)
    others = [None if i == slot else operand for i, operand in enumerate(node.inputs)]
    made = Builder(node.graph).like(node, *others, **{name: value})
    old, new = node.input(slot), made.input(slot)
    node.set_input(slot, new)
    remove_if_unused([made.output, *filter(None, [old])])


def _alone(node: Node, reads: list[Value], runtime: Runtime) -> Runner:
    """A model of this one node."""
    model = Model()
    model.opsets = node.graph.opsets
    b = Builder(model)
    sources = {value: b.constant(value.constant) for value in node.operands if value.constant}
    for slot, value in enumerate(reads):
        sources[value] = model.graph.add_input(f"input{slot}", TensorType(value.dtype))
    copies = b.copy([node], sources)
    for slot, value in enumerate(node.results):
        b.output(copies[value], f"output{slot}")
    return Runner(model, runtime)
