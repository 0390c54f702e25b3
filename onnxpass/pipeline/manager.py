"""The pass manager: it runs passes, undoes what fails, and has the result verified."""

from __future__ import annotations

import contextlib
import os
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from onnxpass.analysis.declarations import refresh_outputs
from onnxpass.errors import (
    FileError,
    OnnxpassError,
    OnnxpassWarning,
    PassError,
    UsageError,
    VerificationError,
)
from onnxpass.model import Model, gc_paused
from onnxpass.pipeline.passes import Edit, Pass, Repeat
from onnxpass.pipeline.result import Hooks, Result, Step, Summary
from onnxpass.pipeline.stages import Mismatch, Stages
from onnxpass.pipeline.text import parse_pipeline
from onnxpass.rewrite.driver import Driver, Rewrite, RuleError
from onnxpass.rewrite.rules import Rule
from onnxpass.runtime.compare import Tolerance
from onnxpass.runtime.feeds import Feeds, FeedSource, load_feeds, misfit
from onnxpass.runtime.runner import Runtime, input_ports

Pipeline: TypeAlias = str | Pass | Iterable[str | Pass]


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
) -> Result:
    """Run passes, given as objects or as text, on `model` in place, and verify the result.

    If this raises, the model is as it was.
    """
    if not isinstance(model, Model):
        raise UsageError(f"run takes the Model that load returns, not {type(model).__name__}")
    if require_verified and not verify:
        raise UsageError("verification cannot be both required and off")
    passes, given, watchers = _passes_of(pipeline), load_feeds(feeds), list(hooks)
    runtime, tolerance = (
        Runtime(custom_ops=tuple(map(str, custom_ops))),
        Tolerance(rtol, atol),
    )
    left_out: dict[str, str] = {}
    with gc_paused(), _undone_on_error(model):
        start, before = model.journal.position, Summary.of(model)
        while True:
            stages = Stages(model, given, runtime, tolerance) if verify else None
            context = Context(model, given, runtime, tolerance, stages, watchers, left_out)
            try:
                context.run_pipeline(passes)
                break
            except Mismatch as mismatch:
                if not context.leave_out(mismatch):
                    raise
                model.journal.rollback(start)
        verdict = stages.verdict if stages else None
        if verdict and verdict.status == "unverified":
            if require_verified:
                raise VerificationError(str(verdict))
            context.warn(str(verdict))
        messages = tuple(dict.fromkeys([*left_out.values(), *context.warnings]))
        for message in messages:
            warnings.warn(message, OnnxpassWarning, stacklevel=2)
        steps, notes = tuple(context.steps), tuple(context.notes)
        return Result(before, Summary.of(model), steps, verdict, notes, messages)


class Context:
    """What a running pass can ask of the manager."""

    def __init__(
        self,
        model: Model,
        feeds: list[Feeds],
        runtime: Runtime,
        tolerance: Tolerance,
        stages: Stages | None,
        hooks: list[Hooks],
        left_out: dict[str, str],
    ) -> None:
        self.runtime = runtime
        """The user's settings for onnxruntime, for a pass that runs the model itself."""
        self.tolerance = tolerance
        self.steps: list[Step] = []
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._model, self._feeds, self._stages = model, feeds, stages
        self._hooks, self._left_out = _AllHooks(hooks), left_out
        self._running: list[Pass] = []
        self._recovering: set[str] = set()
        self._interfaces = [input_ports(model)]

    @property
    def feeds(self) -> list[Feeds]:
        """The user's feeds, and what earlier edits made of them. Not all need fit the model."""
        return self._stages.feeds if self._stages else self._feeds

    def note(self, text: str) -> None:
        """Tell the user something that the pass did."""
        self.notes.append(text)

    def warn(self, text: str) -> None:
        """Tell the user something that may be a problem."""
        self.warnings.append(text)

    def verify_optimized(self) -> None:
        """Have the result verified with onnxruntime's own optimizations on."""
        if self._stages:
            self._stages.runtime = replace(self.runtime, level="all")

    def run(self, *passes: Pass | str) -> bool:
        """Run other passes, and say whether they changed the model."""
        position = self._model.journal.position
        for item in _passes_of(passes):
            if not (self._recovers and item.pass_name in self._left_out):
                self._run_one(item)
        return self._model.journal.position != position

    def apply(self, rules: Sequence[Rule], *, once: bool = False) -> bool:
        """Apply rules until none fits any more, or in one sweep, and say whether one did."""
        position = self._model.journal.position
        while True:
            wanted = [r for r in rules if not (self._recovers and r.name in self._left_out)]
            try:
                Driver(self._model, wanted, self._hooks).run(once=once)
                return self._model.journal.position != position
            except RuleError as error:
                if not self._recovers or isinstance(error.__cause__, FileError | MemoryError):
                    raise
                self._left_out[error.rule] = f"{error}; it was left out from there on"

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[None]:
        """Undo, on leaving, all that was done inside, and leave no trace of it in the result."""
        position, counts = self._model.journal.position, (len(self.steps), len(self.notes))
        hooks, self._hooks = self._hooks, _AllHooks([])
        try:
            yield
        finally:
            self._hooks = hooks
            self._model.journal.rollback(position)
            del self.steps[counts[0] :], self.notes[counts[1] :]

    def run_edit(self, edit: Edit) -> None:
        """Apply an edit as a stage of its own, unless another edit's contract covers it."""
        model = self._model
        is_stage = not any(isinstance(outer, Edit) for outer in self._running[:-1])
        if is_stage:
            self._close_stage()
        position = model.journal.position
        stated = [output.declared for output in model.graph.outputs]
        contract = edit.apply(model, self)
        if model.journal.position != position:
            model.inference.forget()
        if model.journal.position != position and not edit.keeps_types:
            model.refresh_annotations()
            outputs = model.graph.outputs
            refresh_outputs(
                model, [o.name for o in outputs if all(o.declared is not old for old in stated)]
            )
        self._interfaces.append(input_ports(model))
        if is_stage and self._stages:
            self._hooks.before_verification()
            self._stages.close(contract)

    def run_pipeline(self, passes: list[Pass]) -> None:
        """Run the whole pipeline, and verify what is still unverified."""
        if not any(isinstance(item, Edit | Repeat) for item in passes):
            self._check_feeds()  # The inputs will stay, so a mistake can be named at once.
        self.run(*passes)
        self._check_feeds()
        self._close_stage(last=True)

    def leave_out(self, mismatch: Mismatch) -> bool:
        """Put the culprit on the list of what to leave out, if its pass recovers."""
        mark = mismatch.culprit
        if mark is None or self._recovering.isdisjoint(
            mark.passes if mark.rule else mark.passes[:-1]
        ):
            return False
        name = mark.rule or mark.passes[-1]
        is_new = name not in self._left_out
        self._left_out[name] = f"{mismatch} It was left out."
        return is_new

    @property
    def _recovers(self) -> bool:
        return any(item.recovers for item in self._running)

    def _run_one(self, item: Pass) -> None:
        model, journal = self._model, self._model.journal
        step = Step(item.pass_name, str(item), len(self._running), _node_count(model))
        self.steps.append(step)
        self._hooks.before_pass(step, model)
        if item.recovers:
            self._recovering.add(item.pass_name)
        position, marks, started = journal.position, len(journal.marks), time.perf_counter()
        self._running.append(item)
        journal.passes += (item.pass_name,)
        try:
            with _undone_on_error(model):
                item.run(model, self)
            journal.mark()
        except (OnnxpassError, MemoryError):
            raise
        except Exception as error:  # A pass is anybody's code.
            raise PassError(f"the pass {item.pass_name} crashed: {error!r}") from error
        finally:
            self._running.pop()
            journal.passes = journal.passes[:-1]
        step.seconds, step.changed = time.perf_counter() - started, journal.position != position
        step.nodes_after = _node_count(model) if step.changed else step.nodes_before
        step.rules = dict(Counter(mark.rule for mark in journal.marks[marks:] if mark.rule))
        self._hooks.after_pass(step, model)

    def _close_stage(self, *, last: bool = False) -> None:
        stages = self._stages
        if stages and (stages.is_open or (last and stages.verdict is None)):
            self._hooks.before_verification()
            stages.close()

    def _check_feeds(self) -> None:
        """Each of the user's feeds must suit the model at some point of the pipeline."""
        for number, feeds in enumerate(self._feeds, 1):
            problems = [misfit(feeds, inputs) for inputs in self._interfaces]
            if all(problems):
                which = (
                    f"feeds {number} of {len(self._feeds)}" if len(self._feeds) > 1 else "the feeds"
                )
                raise UsageError(f"{which} do not fit: {problems[0]}")


class _AllHooks(Hooks):
    def __init__(self, hooks: list[Hooks]) -> None:
        self._hooks = hooks

    def before_pass(self, step: Step, model: Model) -> None:
        for hook in self._hooks:
            hook.before_pass(step, model)

    def after_pass(self, step: Step, model: Model) -> None:
        for hook in self._hooks:
            hook.after_pass(step, model)

    def on_rewrite(self, rewrite: Rewrite) -> None:
        for hook in self._hooks:
            hook.on_rewrite(rewrite)

    def on_progress(self, done: int, total: int) -> None:
        for hook in self._hooks:
            hook.on_progress(done, total)

    def before_verification(self) -> None:
        for hook in self._hooks:
            hook.before_verification()


@contextlib.contextmanager
def _undone_on_error(model: Model) -> Iterator[None]:
    position = model.journal.position
    try:
        yield
    except BaseException:
        model.journal.rollback(position)
        raise


def _passes_of(pipeline: Pipeline) -> list[Pass]:
    passes: list[Pass] = []
    for item in [pipeline] if isinstance(pipeline, str | Pass | type) else pipeline:
        if not isinstance(item, str | Pass):
            raise UsageError(
                f"a pipeline holds text and pass objects, such as Name(), not {item!r}"
            )
        passes += parse_pipeline(item) if isinstance(item, str) else [item]
    return passes


def _node_count(model: Model) -> int:
    counts = model.op_counts()
    return counts.total() - counts["Constant"]
