"""Comparing two models, by structure and by value."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from onnxpass._version import FORMAT_VERSION
from onnxpass.errors import RunError
from onnxpass.inspection.difference.alignment import Alignment
from onnxpass.inspection.difference.structure import Change, structural_changes
from onnxpass.inspection.difference.values import ValueComparison, compare_values
from onnxpass.memory import gc_paused
from onnxpass.model import Model, Source, load
from onnxpass.runtime.backend import Runtime
from onnxpass.runtime.compare import Tolerance
from onnxpass.runtime.feeds import Feeds, FeedSource, load_feeds
from onnxpass.runtime.runner import Runner, declared_inputs
from onnxpass.runtime.worker import backend_version

_RTOL_ACROSS_RUNTIMES = 1e-3


@dataclass(frozen=True)
class Diff:
    """What differs between two models."""

    changes: tuple[Change, ...]
    values: ValueComparison | None
    """None if the models were not run."""

    @property
    def is_different(self) -> bool:
        """Whether anything differs, be it only a name."""
        return bool(self.changes or (self.values and self.values.status == "different"))

    def to_json(self) -> dict[str, Any]:
        """Plain data, as `--json` prints it."""
        return {"format_version": FORMAT_VERSION, "different": self.is_different, **asdict(self)}


def diff(
    old: Source | Model,
    new: Source | Model,
    *,
    feeds: FeedSource | Iterable[FeedSource] = (),
    values: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    custom_ops: Iterable[str | os.PathLike[str]] = (),
    backend: str | None = None,
) -> Diff:
    """Compare two models: interface, metadata, nodes, attributes, weights and values.

    Args:
        old: A path, bytes, a ModelProto or a Model.
        new: The model to compare with it.
        feeds: Inputs to run both on. Without them, inputs are generated.
        values: Whether to run the models at all.
        rtol: The error to allow, relative to an output's magnitude.
        atol: The absolute error to allow.
        custom_ops: Libraries of custom ops for onnxruntime.
        backend: Another runtime, such as "openvino", to run `new` in. If it cannot, they differ.

    Raises:
        UsageError: A model or the feeds cannot be read.
    """
    runtime = Runtime(custom_ops=tuple(map(str, custom_ops)))
    if backend is not None:
        backend_version(backend)  # A runtime that is not installed is named before any work.
        runtime = replace(runtime, backend=backend)
        rtol = _RTOL_ACROSS_RUNTIMES if rtol is None else rtol
    a, b = (source if isinstance(source, Model) else load(source) for source in (old, new))
    given, tolerance = load_feeds(feeds, declared_inputs(a)), Tolerance(rtol, atol)
    with gc_paused():
        alignment = Alignment(a, b)
        changes = tuple(structural_changes(a, b, alignment))
    compared = compare_values(a, b, alignment.values, given, runtime, tolerance) if values else None
    was_not_compared = compared is not None and compared.status == "not compared"
    if backend is not None and was_not_compared and (refusal := _refusal(b, runtime, given)):
        compared = ValueComparison("different", refusal)
    return Diff(changes, compared)


def _refusal(model: Model, runtime: Runtime, given: Sequence[Feeds]) -> str | None:
    """Why a runtime cannot load a model, or cannot run it on feeds that onnxruntime takes."""
    try:
        usable = Runner(model, runtime.reference).usable_feeds(given)[:1]
    except RunError:
        usable = []
    runner = Runner(model, runtime)
    try:
        runner.load()
        for feeds in usable:  # OpenCV finds an op that it lacks only in the first run.
            runner.run(feeds)
    except RunError as error:
        return str(error)
    return None
