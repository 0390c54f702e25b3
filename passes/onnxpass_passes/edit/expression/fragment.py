"""Expressions as a small model of their own, which can be checked, run and copied into another."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from onnxpass import (
    Builder,
    DType,
    Graph,
    Model,
    Output,
    Runner,
    Runtime,
    Tensor,
    TensorType,
    Type,
    UsageError,
    Value,
    remove_if_unused,
)
from onnxpass_passes.edit.expression.emitter import Emitter
from onnxpass_passes.edit.expression.syntax import Expression
from onnxpass_passes.edit.expression.translator import Translator

# A constant of up to this many elements may be a setting, such as axes, so its data is passed on.
_SETTING_SIZE = 64


class Fragment:
    """Expressions, built at the host's opset or else at the oldest one that has what they need.

    An expression reads `reads`, and otherwise the results of earlier ones by their labels. With
    `several`, one may have several results. `dtypes` has results cast, by label.
    """

    def __init__(
        self,
        host: Model,
        expressions: Mapping[str, Expression],
        reads: Mapping[str, Value],
        *,
        several: bool = False,
        dtypes: Mapping[str, DType] | None = None,
    ) -> None:
        self._expressions, self._several, self._dtypes = expressions, several, dtypes or {}
        self._domains = host.opsets
        self._sources = {name: _source(value) for name, value in reads.items()}
        self.inputs = [name for name, item in self._sources.items() if not isinstance(item, Tensor)]
        """The names of the reads whose data `run` needs."""
        self.model = self._build_at_oldest_opset(host.opset)

    @property
    def types(self) -> list[Type | None]:
        """The type of each result."""
        return [output.type for output in self.model.graph.outputs]

    @property
    def description(self) -> str:
        """The expressions, for a message."""
        return ", ".join(expression.quote() for expression in self._expressions.values())

    def copy_into(self, graph: Graph, reads: Mapping[str, Value]) -> list[Value]:
        """Add the nodes to a graph of this fragment's opset, and return the results."""
        if self.model.opsets.keys() - graph.opsets.keys():
            added = {k: v for k, v in self.model.opsets.items() if k not in graph.opsets}
            graph.module.opsets = {**graph.module.opsets, **added}
        return Builder(graph).inline(self.model.graph, [reads[name] for name in self.inputs])

    def run(self, arrays: Mapping[str, Any], runtime: Runtime) -> list[Any]:
        """The results for these values of `inputs`, from a model built anew for their shapes."""
        sources = dict(self._sources)
        for name in self.inputs:
            array, known = arrays[name], sources[name]
            if isinstance(array, np.ndarray) and isinstance(known, TensorType):
                sources[name] = TensorType(known.dtype, array.shape)
        model = self._build(self.model.opset, sources)
        feeds = {f"input{slot}": arrays[name] for slot, name in enumerate(self.inputs)}
        return list(Runner(model, runtime).run(feeds).values())

    def _build_at_oldest_opset(self, opset: int) -> Model:
        newest = onnx.defs.onnx_opset_version()
        with contextlib.suppress(UsageError):
            return self._build(opset, self._sources)
        # What fails at the newest opset is a mistake, and no matter of versions.
        at_newest = self._build(newest, self._sources)
        # onnxruntime runs no opset before 7.
        for version in range(max(opset + 1, 7), newest):
            with contextlib.suppress(UsageError):
                return self._build(version, self._sources)
        return at_newest

    def _build(self, opset: int, sources: Mapping[str, Tensor | Type | None]) -> Model:
        model = Model(opset)
        model.opsets = {**self._domains, "": opset}
        b, graph = Emitter(model), model.graph
        tensors = {
            name: b.constant(source)
            if isinstance(source, Tensor)
            else graph.add_input(f"input{len(graph.inputs)}", source)
            for name, source in sources.items()
        }
        translator, results = Translator(b, tensors), []
        for label, expression in self._expressions.items():
            found = translator.results(expression)
            if not found or (len(found) > 1 and not self._several):
                raise UsageError(
                    f"{expression.quote()} has {len(found)} results. Pick one, as in [0]."
                )
            if dtype := self._dtypes.get(label):
                found = [_cast(b, found[0], dtype, label)]
            tensors.setdefault(label, found[0])
            results += found
        graph.set_outputs([Output(f"output{slot}", value) for slot, value in enumerate(results)])
        remove_if_unused(graph.values())
        return model


def _source(value: Value) -> Tensor | Type | None:
    tensor = value.constant
    return tensor if tensor and tensor.size <= _SETTING_SIZE else value.type


def _cast(b: Emitter, value: Value, dtype: DType, label: str) -> Value:
    if value.dtype.is_float and not dtype.is_float:
        raise UsageError(
            f"{label!r} is {dtype}, but its expression gives {value.dtype}. To round, use Cast."
        )
    return b.cast(value, dtype)
