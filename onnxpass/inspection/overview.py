"""A model at a glance: its header, interface, ops, weights and arithmetic."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import onnx

from onnxpass import dims
from onnxpass._version import FORMAT_VERSION
from onnxpass.inspection.flops import Flops, estimate_flops
from onnxpass.inspection.loading import open_model
from onnxpass.ir.tensors import Tensor
from onnxpass.ir.types import TensorType, Type
from onnxpass.model import Model, Source
from onnxpass.runtime.runner import declared_inputs


@dataclass(frozen=True)
class InterfaceEntry:
    """An input or output."""

    name: str
    type: str
    dtype: str | None = None
    """None unless it is a tensor."""
    shape: tuple[int | str | None, ...] | None = None
    """Numbers, symbols, and None for an unknown dim. None itself if the rank is unknown."""
    has_default: bool = False


@dataclass
class Weights:
    """The stored tensors of one dtype."""

    tensors: int = 0
    parameters: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class Info:
    """What `info` tells about a model."""

    producer: str
    ir_version: int
    opsets: Mapping[str, int]
    domain: str
    model_version: int
    doc_string: str
    metadata: Mapping[str, str]
    inputs: tuple[InterfaceEntry, ...]
    outputs: tuple[InterfaceEntry, ...]
    ops: Mapping[str, int]
    """The count of each op, in bodies and functions too, the most frequent first."""
    functions: tuple[str, ...]
    weights: Mapping[str, Weights]
    """Initializers and tensor attributes, by dtype."""
    flops: Flops

    def to_json(self) -> dict[str, Any]:
        """Plain data, as `--json` prints it."""
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def _repr_html_(self) -> str:
        from onnxpass.report.overview import info_html  # Jupyter asks the object itself.

        return info_html(self)


def info(
    source: Source | Model,
    *,
    sizes: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Info:
    """Summarize a model without running it or reading its external data.

    Args:
        source: A path, bytes, a ModelProto or a Model.
        sizes: The sizes of named dims at which to count FLOPs. A batch is 1 by default.
        shapes: The shapes of inputs, likewise.

    Raises:
        UsageError: The model cannot be read, or a size or shape does not fit it.
    """
    model = open_model(source)
    return Info(
        f"{model.producer_name} {model.producer_version}".strip(),
        model.ir_version,
        {domain or "ai.onnx": version for domain, version in model.opsets.items()},
        model.domain,
        model.model_version,
        model.doc_string,
        dict(model.metadata),
        tuple(_entry(i.name, i.type, i.has_default) for i in declared_inputs(model)),
        tuple(_entry(output.name, output.type) for output in model.graph.outputs),
        dict(sorted(model.op_counts().items(), key=lambda item: (-item[1], item[0]))),
        tuple(f"{function.domain}.{function.name}" for function in model.functions.values()),
        _weights(model),
        estimate_flops(model, sizes or {}, shapes or {}),
    )


def _entry(name: str, kind: Type | None, has_default: bool = False) -> InterfaceEntry:
    if not isinstance(kind, TensorType):
        return InterfaceEntry(name, str(kind or "unknown type"), has_default=has_default)
    shape = None if kind.shape is None else tuple(map(_plain_dim, kind.shape))
    return InterfaceEntry(name, str(kind), str(kind.dtype), shape, has_default)


def _plain_dim(dim: dims.Dim) -> int | str | None:
    if isinstance(dim, int):
        return dim
    return str(dim) if dims.is_named(dim) else None


def _weights(model: Model) -> dict[str, Weights]:
    found: dict[str, Weights] = {}
    for tensor in _stored_tensors(model):
        total = found.setdefault(str(tensor.dtype), Weights())
        total.tensors += 1
        total.parameters += tensor.size
        total.bytes += tensor.nbytes
    return dict(sorted(found.items(), key=lambda item: -item[1].bytes))


def _stored_tensors(model: Model) -> Iterator[Tensor]:
    for scope in (scope for root in model.roots for scope in root.scopes()):
        items: list[object] = [value.initializer for value in scope.initializers]
        for node in scope.unordered_nodes:
            constant = node.is_op("Constant") and node.results and node.output.constant
            items += [constant] if constant else node.attributes.values()
        for item in items:
            if isinstance(item, onnx.SparseTensorProto):
                yield Tensor(item.values)
            elif isinstance(item, Tensor):
                yield item
