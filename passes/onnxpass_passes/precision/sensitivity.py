"""How much of one layer's noise reaches the outputs.

Loading a model for each layer would take too long. So one model holds them all, each behind an If
that picks the quantized form when an extra input holds that layer's number.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from onnxpass import Builder, DType, ErrorBudget, Model, Runner, Runtime, Value
from onnxpass_passes.precision.layers import Encoding, Layer, Reader, last_first
from onnxpass_passes.precision.samples import Samples

_SWITCH = "onnxpass.quantized_layer"


def errors_alone(
    model: Model,
    encodings: Mapping[Layer, Encoding],
    samples: Samples,
    budget: ErrorBudget,
    runtime: Runtime,
) -> Iterator[float]:
    """For each layer in turn, the error of the model in which only that one is quantized."""
    if not encodings:
        return
    checkpoint, b = model.checkpoint(), Builder(model)
    try:
        switch = b.input(_SWITCH, DType.INT64, [])
        readers = {layer: layer.weight.users for layer in encodings}
        for layer in last_first(encodings):
            is_chosen = b.Equal(switch, layer.place)
            for node in readers[layer]:
                _add_branch(Reader.of(node), encodings[layer], is_chosen)
        runner = Runner(model, runtime)
    finally:
        checkpoint.rollback()
    for layer in encodings:
        yield samples.judge(runner, budget, {_SWITCH: np.array(layer.place, np.int64)}).error


def _add_branch(reader: Reader, encoding: Encoding, is_chosen: Value) -> None:
    """The float node stays outside, where the runtime can optimize it as usual."""
    b, uses = Builder(reader.node.graph), [result.uses for result in reader.results]
    chosen, other = b.body("quantized"), b.body("exact")
    for index, (old, new) in enumerate(
        zip(reader.results, encoding.build(chosen, reader), strict=True)
    ):
        chosen.output(new, f"quantized_{index}")
        other.output(other.Identity(old), f"exact_{index}")
    results = b.node(
        "If", is_chosen, outputs=len(uses), then_branch=chosen.graph, else_branch=other.graph
    ).results
    for old, new, old_uses in zip(reader.results, results, uses, strict=True):
        old.replace_uses(new, old_uses)
