"""Importing a Keras model through Keras's own ONNX export."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import os
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxpass.errors import (
    FileError,
    OnnxpassWarning,
    PassError,
    UsageError,
    VerificationError,
    one_line,
)
from onnxpass.model import Model, load
from onnxpass.pipeline.manager import run
from onnxpass.pipeline.registry import registry
from onnxpass.pipeline.result import Result
from onnxpass.runtime.backend import Outputs
from onnxpass.runtime.compare import Tolerance
from onnxpass.runtime.contracts import Contract, Trial, Verdict
from onnxpass.runtime.feeds import Feeds, FeedSource, load_feeds
from onnxpass.runtime.runner import Runner, declared_inputs
from onnxpass.runtime.verify import Verification

# Another framework's kernels round in other ways, in small elements too.
_TOLERANCE = Tolerance(rtol=5e-4)


def from_keras(
    path: str | os.PathLike[str],
    *,
    feeds: FeedSource | Iterable[FeedSource] = (),
    verify: bool = True,
) -> tuple[Model, Result]:
    """Import a Keras model and optimize it. This needs the `keras` extra.

    Args:
        path: A .keras or .h5 file. It is loaded in Keras's safe mode.
        feeds: Inputs to verify on. Without them, inputs are generated.
        verify: Whether to compare the result with Keras's predictions.

    Returns:
        The model, and the result of optimizing it, whose verdict is against Keras.

    Raises:
        UsageError: Keras is missing, or cannot load the file.
        PassError: Keras cannot export the model.
        VerificationError: The model does not give Keras's predictions.
    """
    source = _load(Path(path))
    model = _exported(source)
    given = load_feeds(feeds, declared_inputs(model))
    result = run(model, registry().create("optimize"), feeds=given, verify=verify)
    if not verify:
        return model, result
    verdict = _compared(source, model, given)
    if verdict.status == "failed":
        raise VerificationError(f"the model does not give Keras's predictions: {verdict.reason}")
    if verdict.status == "unverified":
        warnings.warn(str(verdict), OnnxpassWarning, stacklevel=2)
    return model, replace(result, verdict=verdict)


def _load(path: Path) -> Any:
    if importlib.util.find_spec("keras") is None:
        raise UsageError("importing a Keras model needs Keras: pip install 'onnxpass[keras]'")
    if not path.is_file():
        raise FileError(f"cannot read {path}: there is no such file")
    os.environ.setdefault("KERAS_BACKEND", "torch")
    try:
        import keras
    except ImportError as error:
        raise UsageError(
            f"Keras lacks its back end ({error}): pip install 'onnxpass[keras]'"
        ) from error
    try:
        return keras.saving.load_model(path.absolute(), compile=False, safe_mode=True)
    except Exception as error:  # Keras's errors share no narrower base.
        if "Lambda" in str(error) or "lambda" in str(error):
            raise FileError(
                f"{path} holds Python code in a Lambda layer, which is never run"
            ) from error
        raise FileError(f"Keras cannot load {path}: {one_line(error)}") from error


def _inputs(source: Any) -> Any:
    """The model's input tensors, nested as it takes them."""
    import keras

    return source.inputs[0] if isinstance(source, keras.Sequential) else source.input


def _exported(source: Any) -> Model:
    import keras

    def spec(tensor: Any) -> Any:
        return keras.InputSpec(tensor.dtype, tensor.shape, name=tensor.name)

    with (
        tempfile.TemporaryDirectory(prefix="onnxpass-") as folder,
        warnings.catch_warnings(),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        warnings.simplefilter("ignore")
        target = Path(folder, "model.onnx")
        try:
            # Without a signature, Keras refuses a model that was loaded and never called.
            signature = [keras.tree.map_structure(spec, _inputs(source))]
            source.export(str(target), "onnx", verbose=False, input_signature=signature)
        except Exception as error:  # Nor do those of its back ends.
            raise PassError(f"Keras cannot export the model: {one_line(error)}") from error
        return load(load(target).to_proto())


def _compared(source: Any, model: Model, given: Sequence[Feeds]) -> Verdict:
    runner = Runner(model)
    return Verification(_AsInKeras(source), Trial(runner, runner, given), _TOLERANCE).judge(runner)


@dataclass(frozen=True)
class _AsInKeras(Contract):
    """The outputs are those of the Keras model."""

    source: Any

    def expected(self, trial: Trial, feeds: Feeds) -> Outputs:
        import keras

        arrays = [feeds[info.name] for info in trial.after.inputs]
        inputs = keras.tree.pack_sequence_as(_inputs(self.source), arrays)
        results = keras.tree.flatten(self.source.predict_on_batch(inputs))
        names = (info.name for info in trial.after.outputs)
        return dict(zip(names, map(np.asarray, results), strict=True))
