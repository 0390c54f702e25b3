"""Loading, running a pass and lowering, in one call."""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from onnxpass.model import Model, Source, load, release
from onnxpass.pipeline.manager import run
from onnxpass.pipeline.registry import registry
from onnxpass.runtime.feeds import FeedSource


def optimize(
    source: Source | Model,
    *,
    verify: bool = True,
    target: str = "onnx",
    opset: int | None = None,
    feeds: FeedSource | Iterable[FeedSource] = (),
) -> onnx.ModelProto:
    """An optimized copy of a model. `load`, `run` and `save` offer more, and pass 2 GB.

    Args:
        source: A path, bytes, a ModelProto or a Model. It is left as it is.
        verify: Whether to run both models and compare their outputs.
        target: The runtime to optimize for. "onnx" gives standard ops that any can run.
        opset: An opset to convert to first. A newer one allows more fusions.
        feeds: Inputs to verify on, besides generated ones: dicts of arrays, or .npz files.

    Returns:
        The new model, with all its weights inside.

    Raises:
        UsageError: The model cannot be read, an argument is wrong, or the result passes 2 GB.
        VerificationError: The result differs from the original.
    """
    model = load(source)
    pipeline = registry().create("optimize", target=target, opset=opset)
    run(model, pipeline, feeds=feeds, verify=verify)
    proto = model.to_proto()
    release(model)
    return proto
