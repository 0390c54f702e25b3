"""Reading and changing weights and attributes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxpass import (
    Array,
    Builder,
    Context,
    Contract,
    DType,
    Edit,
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
    excerpt,
    ops,
    output_file,
    remove_if_unused,
)
from onnxpass_passes.common.contracts import OnlyRuns
from onnxpass_passes.common.interface import read_array
from onnxpass_passes.common.lookup import Lookup, filled, matching
from onnxpass_passes.edit.faults import readers_checked
from onnxpass_passes.edit.splices import Splice, Spliced


@dataclass(frozen=True)
class ExportWeights(Pass):
    """Write weights to .npy files. The model stays as it is."""

    files: Mapping[str, str]
    """The file to write, by the weight's name, as in {"fc.*": "fc_*.npy"}."""

    def run(self, model: Model, context: Context) -> None:
        files = _by_weight(model, self.files)
        if len(set(files.values())) < len(files):
            raise UsageError('several weights would go to one file. Name them as in "w_*.npy".')
        tensors = {value: _stored(value) for value in files}
        for value, path in files.items():
            name, array, dtype = value.name, tensors[value].array, tensors[value].dtype
            if array.dtype.isbuiltin != 1 or dtype is DType.STRING:  # .npy has no such types.
                array = array.astype(str if dtype is DType.STRING else np.float32)
            with output_file(path) as file:
                np.save(file, array, allow_pickle=False)
            context.note(f"wrote {name!r} to {path} as {array.dtype}{list(array.shape)}")


@dataclass(frozen=True)
class ReplaceWeights(Edit):
    """Give weights other data, which takes the old dtype. The shape may change if readers allow."""

    weights: Mapping[str, Any]
    """An array, or the path of an .npy file, by the weight's name."""

    def apply(self, model: Model, context: Context) -> Contract:
        values = _by_weight(model, self.weights)
        arrays = {value: _converted(value, given) for value, given in values.items()}
        splice = Splice(list(arrays), [], lambda _: list(arrays.values()))
        contract = Spliced(model, context, [splice], "the new weights")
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
    """Set attributes of nodes, or settings such as `axes` that its opset takes as inputs."""

    node: str
    """The node's name, or its result's. A pattern means several."""
    attributes: Mapping[str, Any]
    """The new values. None restores the default."""

    def apply(self, model: Model, context: Context) -> Contract:
        nodes = Lookup(model).nodes(self.node)
        changed = {node: _NodeAlone(node, context.runtime.reference) for node in nodes}
        splices = [Splice(node.results, alone.reads, alone.run) for node, alone in changed.items()]
        contract: Contract = OnlyRuns()
        if not any(node.bodies for node in nodes):
            contract = Spliced(model, context, splices, "what is changed")
        results = (value for node in nodes for value in node.results)
        with readers_checked(model, results, "Choose another value."):
            for node, alone in changed.items():
                for name, value in self.attributes.items():
                    _set(node, name, value)
                if problem := ops.fault(node):
                    raise PassError(f"{node} would be invalid: {problem}")
                alone.take_copy()
        return contract


class _NodeAlone:
    """Runs one node by itself, as it is when `take_copy` is called."""

    def __init__(self, node: Node, runtime: Runtime) -> None:
        self._node, self._runtime = node, runtime
        self.reads = list(dict.fromkeys(v for v in node.dependencies if v.constant is None))

    def take_copy(self) -> None:
        model = excerpt([self._node], inputs=self.reads)
        for value in model.graph.inputs:
            if value.dtype:  # An earlier node's change may alter the shape.
                value.declare(TensorType(value.dtype))
        self._runner = Runner(model, self._runtime)

    def run(self, arrays: list[Any]) -> list[Any]:
        feeds = {spec.name: array for spec, array in zip(self._runner.inputs, arrays, strict=True)}
        return list(self._runner.run(feeds).values())


def _by_weight(model: Model, options: Mapping[str, Any]) -> dict[Value, Any]:
    """`options` by weight. What a `*` matches goes into a path, without leaving its folder."""
    lookup, found = Lookup(model), {}
    for pattern, option in options.items():
        for value in lookup.tensors(pattern, lambda v: v.constant or v.initializer):
            if value.name == pattern or value not in found:
                parts = matching(pattern, {value.name}).get(value.name, ())
                safe = [re.sub(r"[^\w.-]|^\.+", "_", part) for part in parts]
                found[value] = filled(option, safe) if isinstance(option, str) else option
    return found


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
