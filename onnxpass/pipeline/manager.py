"""The pass manager: it runs passes, undoes what fails, and has the result verified."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable

from onnxpass.errors import OnnxpassWarning, UsageError, VerificationError
from onnxpass.io import files
from onnxpass.memory import gc_paused
from onnxpass.model import Model, declare_files
from onnxpass.pipeline.context import ROUNDING, Context, passes_of, undone_on_error
from onnxpass.pipeline.context import Pipeline as Pipeline
from onnxpass.pipeline.result import Hooks, Result, Summary
from onnxpass.pipeline.stages import Mismatch, Stages
from onnxpass.runtime.backend import CPU, Runtime
from onnxpass.runtime.compare import Tolerance
from onnxpass.runtime.feeds import FeedSource, contradicted_dims, load_feeds
from onnxpass.runtime.runner import declared_inputs


def run(
    model: Model,
    pipeline: Pipeline,
    *,
    feeds: FeedSource | Iterable[FeedSource] = (),
    verify: bool = True,
    require_verified: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    custom_ops: Iterable[str | os.PathLike[str]] = (),
    hooks: Iterable[Hooks] = (),
    provider: str = CPU,
    threads: int = 0,
    max_error: float | None = None,
) -> Result:
    """Run passes on a model in place, and verify the result. If this raises, it is as it was.

    Args:
        model: What `load` returns.
        pipeline: Pipeline text, a pass, or a list of either.
        feeds: Inputs to run the model on: a dict of arrays, the path of a file or folder, or any
            iterable of those. Without them, inputs are generated.
        verify: Whether to run the result beside the original.
        require_verified: Fail where the verdict would be "unverified".
        rtol: Floats may differ by this much of the largest magnitude in their tensor. By default,
            each element has a scale of its own.
        atol: They may differ by this much more.
        custom_ops: Libraries of custom ops for onnxruntime.
        hooks: What watches the run.
        provider: The execution provider or backend on which the result is verified and tuned. The
            original runs on onnxruntime's CPU.
        threads: The runtime's threads, or 0 for its own choice.
        max_error: The error budget for rules that approximate, as `ErrorBudget` measures it.

    Raises:
        UsageError: The pipeline, the feeds or an argument is wrong.
        PassError: A pass refuses its work.
        VerificationError: The result is wrong, or is unverified and `require_verified` is set.
    """
    if not isinstance(model, Model):
        raise UsageError(f"run takes the Model that load returns, not {type(model).__name__}")
    if require_verified and not verify:
        raise UsageError("verification cannot be both required and off")
    if max_error is not None and not max_error > 0:
        raise UsageError(f"max_error must be above 0, such as 0.02, not {max_error}")
    inputs = declared_inputs(model)
    passes, given, watchers = passes_of(pipeline), load_feeds(feeds, inputs), list(hooks)
    runtime = Runtime(threads=threads, provider=provider, custom_ops=tuple(map(str, custom_ops)))
    tolerance = Tolerance(rtol, atol)
    model.inference.distrust(contradicted_dims(given, inputs))
    left_out: dict[str, str] = {}
    with gc_paused(), files.guarded(), undone_on_error(model):
        declare_files(model)
        start, before = model.checkpoint(), Summary.of(model)
        while True:
            stages = Stages(model, given, runtime, tolerance, max_error) if verify else None
            if stages and ROUNDING in left_out:
                stages.blames_rounding = False
            context = Context(
                model, given, runtime, tolerance, stages, watchers, left_out, max_error
            )
            try:
                context.run_pipeline(passes)
                break
            except Mismatch as mismatch:
                if not context.leave_out(mismatch):
                    raise
                start.rollback()
        verdict = stages.verdict if stages else None
        if verdict and verdict.status == "unverified":
            if require_verified:
                raise VerificationError(str(verdict))
            context.warn(str(verdict))
        messages = tuple(dict.fromkeys([*left_out.values(), *context.warnings]))
        for message in messages:
            warnings.warn(message, OnnxpassWarning, stacklevel=2)
        steps, notes = tuple(context.steps), tuple(context.notes)
        return Result(
            before, Summary.of(model), steps, verdict, notes, messages, context.records, left_out
        )
