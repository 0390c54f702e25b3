"""Expressions as a small model of their own, which can be checked, run and copied into another."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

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
from onnxpass_passes.edit.expression.emitter import ML_DOMAIN, Emitter, Operand
from onnxpass_passes.edit.expression.syntax import Expression
from onnxpass_passes.edit.expression.translator import Translator

# A constant of up to this many elements may be a setting, such as axes, so its data is passed on.
_SETTING_SIZE = 64

_Source: TypeAlias = Tensor | Type | None
"""What a fragment knows of a tensor that it reads: its data, or else its type."""


class Fragment:
    """Expressions, built at the host's opsets or else at the oldest that have what they need.

    An expression reads `reads`, which are tensors of the host or plain data, and otherwise the
    results of earlier ones by their labels. With `results`, one may have several, and a custom op
    has that many by default. `dtypes` has results cast, by label.
    """

    def __init__(
        self,
        host: Model,
        expressions: Mapping[str, Expression],
        reads: Mapping[str, Operand],
        results: int | None = None,
        dtypes: Mapping[str, DType] | None = None,
    ) -> None:
        self._expressions, self._results, self._dtypes = expressions, results, dtypes or {}
        self._reads = {name: item for name, item in reads.items() if isinstance(item, Value)}
        self._data = {name: item for name, item in reads.items() if name not in self._reads}
        self._sources = _sources(self._reads)
        self.tensors = list(self._reads.values())
        """All tensors of the host that the expressions read."""
        self.inputs = _varying(self._reads, self._sources)
        """Those of `tensors` whose data `compute` takes."""
        self.model = self._build_at_oldest_opsets(host.opsets)

    @property
    def types(self) -> list[Type | None]:
        """The type of each result."""
        return [output.type for output in self.model.graph.outputs]

    @property
    def description(self) -> str:
        """The expressions, for a message."""
        quotes = list(dict.fromkeys(item.quote() for item in self._expressions.values()))
        return ", ".join(quotes if len(quotes) <= 3 else [*quotes[:3], "..."])

    def copy_into(self, graph: Graph, current: Callable[[Value], Value]) -> list[Value]:
        """Add the nodes to a graph, reading `current(value)` for each tensor. Gives the results."""
        reads = {name: current(value) for name, value in self._reads.items()}
        sources = _sources(reads)
        # The opset may have risen, and what is read may have been given another type.
        model = self._build(graph.opsets, sources)
        return Builder(graph).inline(model.graph, _varying(reads, sources))

    def compute(self, runtime: Runtime, arrays: list[Any]) -> list[Any]:
        """The results for these values of `inputs`, from a model built anew for their shapes."""
        sources = dict(self._sources)
        names = [name for name, source in sources.items() if not isinstance(source, Tensor)]
        for name, array in zip(names, arrays, strict=True):
            if isinstance(array, np.ndarray):
                sources[name] = TensorType.of(array.dtype, array.shape)
        model = self._build(self.model.opsets, sources)
        feeds = {f"input{slot}": array for slot, array in enumerate(arrays)}
        return list(Runner(model, runtime).run(feeds).values())

    def _build_at_oldest_opsets(self, opsets: Mapping[str, int]) -> Model:
        if not any(ML_DOMAIN in expression.domains for expression in self._expressions.values()):
            return self._build_at_oldest_opset(opsets)
        newest = onnx.defs.onnx_ml_opset_version()
        for version in range(opsets.get(ML_DOMAIN, 1), newest):
            with contextlib.suppress(UsageError):
                return self._build_at_oldest_opset({**opsets, ML_DOMAIN: version})
        return self._build_at_oldest_opset({**opsets, ML_DOMAIN: newest})

    def _build_at_oldest_opset(self, opsets: Mapping[str, int]) -> Model:
        newest = onnx.defs.onnx_opset_version()
        with contextlib.suppress(UsageError):
            return self._build(opsets, self._sources)
        # What fails at the newest opset is a mistake, and no matter of versions.
        at_newest = self._build({**opsets, "": newest}, self._sources)
        # onnxruntime runs no opset before 7.
        for version in range(max(opsets.get("", 0) + 1, 7), newest):
            with contextlib.suppress(UsageError):
                return self._build({**opsets, "": version}, self._sources)
        return at_newest

    def _build(self, opsets: Mapping[str, int], sources: Mapping[str, _Source]) -> Model:
        model = Model(opsets.get("", 0))
        model.opsets = dict(opsets)
        b, graph = Emitter(model), model.graph
        named: dict[str, Operand] = dict(self._data)
        for name, source in sources.items():
            if isinstance(source, Tensor):
                named[name] = b.constant(source)
            else:
                named[name] = graph.add_input(f"input{len(graph.inputs)}", source)
        translator, results = Translator(b, named), []
        for label, expression in self._expressions.items():
            found = translator.results(expression, self._results)
            if not found or (len(found) > 1 and self._results is None):
                raise UsageError(
                    f"{expression.quote()} has {len(found)} results. Pick one, as in [0]."
                )
            if dtype := self._dtypes.get(label):
                found = [_cast(b, found[0], dtype, label)]
            named.setdefault(label, found[0])
            results += found
        graph.set_outputs([Output(f"output{slot}", value) for slot, value in enumerate(results)])
        remove_if_unused(graph.values())
        return model


def _sources(reads: Mapping[str, Value]) -> dict[str, _Source]:
    return {
        name: value.constant if _may_be_a_setting(value.constant) else value.type
        for name, value in reads.items()
    }


def _may_be_a_setting(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.size <= _SETTING_SIZE


def _varying(reads: Mapping[str, Value], sources: Mapping[str, _Source]) -> list[Value]:
    return [value for name, value in reads.items() if not isinstance(sources[name], Tensor)]


def _cast(b: Emitter, value: Value, dtype: DType, label: str) -> Value:
    if value.dtype.is_float and not dtype.is_float:
        raise UsageError(
            f"{label!r} is {dtype}, but its expression gives {value.dtype}. To round, use Cast."
        )
    return b.cast(value, dtype)
