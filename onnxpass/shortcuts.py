"""Loading, running a pass and lowering, in one call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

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
    static: bool = False,
    skip: Sequence[str] = (),
    keep_functions: bool = False,
    rtol: float | None = None,
) -> onnx.ModelProto:
    """An optimized copy of a model. `load`, `run` and `save` offer more, and pass 2 GB.

    Args:
        source: A path, bytes, a ModelProto or a Model. It is left as it is.
        verify: Whether to run both models and compare their outputs.
        target: A runtime's name, or a TOML profile. "onnx" gives standard ops that any can run.
        opset: An opset to convert to first. A newer one allows more fusions.
        feeds: Inputs to verify on, besides generated ones: dicts of arrays, or .npz files.
        static: Whether to fix the inputs' shapes to those of the first feeds.
        skip: Passes and rules to leave out, by name.
        keep_functions: Whether to optimize inside the model's functions instead of inlining them.
        rtol: The error to allow, relative to an output's magnitude.

    Returns:
        The new model, with all its weights inside.

    Raises:
        UsageError: The model cannot be read, an argument is wrong, or the result passes 2 GB.
        VerificationError: The result differs from the original.
    """
    model = load(source)
    pipeline = registry().create(
        "optimize",
        target=target,
        opset=opset,
        static=static,
        skip=skip,
        keep_functions=keep_functions,
    )
    run(model, pipeline, feeds=feeds, verify=verify, rtol=rtol)
    proto = model.to_proto()
    release(model)
    return proto
