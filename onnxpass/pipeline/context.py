"""What a running pass can ask of the manager: other passes, rules, feeds and notes."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from onnxpass.analysis.declarations import refresh_outputs
from onnxpass.errors import FileError, OnnxpassError, PassError, UsageError, did_you_mean
from onnxpass.ir.graph import Node
from onnxpass.model import Model
from onnxpass.pipeline.options import options_of
from onnxpass.pipeline.passes import Edit, Pass, Repeat
from onnxpass.pipeline.registry import registry
from onnxpass.pipeline.result import AllHooks, Hooks, Step
from onnxpass.pipeline.stages import Mismatch, Stages
from onnxpass.pipeline.text import parse_pipeline
from onnxpass.rewrite.driver import Driver, RuleError
from onnxpass.rewrite.policy import Objection, Policy
from onnxpass.rewrite.rules import RULE_NAMES, Rule
from onnxpass.runtime.backend import Runtime
from onnxpass.runtime.compare import Tolerance
from onnxpass.runtime.feeds import Feeds, misfit
from onnxpass.runtime.judging import RESPONSE
from onnxpass.runtime.runner import declared_inputs

Pipeline: TypeAlias = str | Pass | Iterable[str | Pass]

ROUNDING = "<rounding>"
"""Among the names of what is left out, this stands for every rewrite that changes the rounding."""


class Context:
    """What a running pass can ask of the manager. `run` makes one, and hands it to each pass."""

    def __init__(
        self,
        model: Model,
        feeds: Sequence[Feeds],
        runtime: Runtime,
        tolerance: Tolerance,
        stages: Stages | None,
        hooks: list[Hooks],
        left_out: dict[str, str],
        max_error: float | None = None,
    ) -> None:
        self.runtime = runtime
        """The user's settings for the runtime, for a pass that runs the model itself."""
        self.tolerance = tolerance
        """The user's `rtol` and `atol`."""
        self.max_error = max_error
        """The user's error budget for rules that approximate, if there is one."""
        self.steps: list[Step] = []
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.records: dict[str, Any] = {}
        """Plain data that a pass wants in `Result.records`, under a key of its own."""
        self._model, self._feeds, self._stages = model, feeds, stages
        self._hooks, self._left_out = AllHooks(hooks), left_out
        self._running: list[Pass] = []
        self._recovering: set[str] = set()
        self._interfaces = [declared_inputs(model)]
        self._skipped: frozenset[str] = frozenset()
        self._objections: list[Objection] = []
        self._is_tentative = False
        self._on_work = self._hooks.on_work

    @property
    def feeds(self) -> Sequence[Feeds]:
        """The user's feeds, and what earlier edits made of them. Not all need fit the model."""
        return self._stages.feeds if self._stages else self._feeds

    def note(self, text: str) -> None:
        """Tell the user something that the pass did."""
        self.notes.append(text)

    def warn(self, text: str) -> None:
        """Tell the user something that may be a problem."""
        self.warnings.append(text)

    def progress(self, label: str, done: int, total: int) -> None:
        """Show that the work called `label` has taken `done` of its `total` steps."""
        self._on_work(label, done, total)

    def accept_feeds_of(self, other: Model) -> None:
        """Let some of the user's feeds be meant for another model, which an edit runs."""
        self._interfaces.append(declared_inputs(other))

    def verify_optimized(self) -> None:
        """Have the result verified with onnxruntime's own optimizations on."""
        self.verify_in(replace(self.runtime, level="all"))

    def verify_in(self, runtime: Runtime, rtol: float | None = None, note: str = "") -> None:
        """From now on, run the result in `runtime` to verify it. The original runs in onnxruntime.

        Args:
            runtime: Where the result runs.
            rtol: The tolerance that suits its kernels. One that the user gave wins.
            note: What the verdict is to say beside.
        """
        if self._stages:
            self._stages.notes = (note,) if note else ()
            self._stages.runtime = runtime
            if rtol is not None and self.tolerance.rtol is None:
                self._stages.tolerance = replace(self.tolerance, rtol=rtol)

    def run(self, *passes: Pass | str) -> bool:
        """Run other passes, given as objects or as text, and say whether they changed the model."""
        start = self._model.checkpoint()
        for item in passes_of(passes):
            if self._is_wanted(item.pass_name):
                self._run_one(item)
        return start.changed

    def apply(self, rules: Sequence[Rule], *, once: bool = False, at: Node | None = None) -> bool:
        """Apply rules until none fits any more, and say whether one did.

        Args:
            rules: At each node, the first that fits is applied.
            once: Sweep over the graph only once.
            at: Try this one node alone, whatever `refusing` says, and apply at most one rule.

        Raises:
            PassError: A rule fails, or approximates although the user gave no `max_error`.
        """
        start = self._model.checkpoint()
        self._mark_own_changes()
        # Verification takes each stretch of exact rewrites by itself, so they had better be few.
        exact = [rule for rule in rules if not rule.approximates]
        if at is None and exact and len(exact) < len(rules):
            self._drive(exact, once, at)
        self._drive(rules, once, at)
        return start.changed

    @contextlib.contextmanager
    def refusing(self, objection: Callable[[Node], str | None]) -> Iterator[None]:
        """Inside, no rule may build a node to which `objection` gives a reason."""
        self._objections.append(objection)
        try:
            yield
        finally:
            self._objections.pop()

    @contextlib.contextmanager
    def skipping(self, names: Collection[str]) -> Iterator[None]:
        """Inside, the passes and rules of these names do not run.

        Raises:
            UsageError: On leaving, if no pass or rule has one of the names.
        """
        # Other passes may apply the rules of a skipped one by themselves.
        rules = {rule.name for name in names for rule in _rules_of(name)}
        outer, self._skipped = self._skipped, self._skipped | set(names) | rules
        try:
            yield
        finally:
            self._skipped = outer
        # Some rules are made only as their pass runs.
        known = {*registry(), *RULE_NAMES} if names else set()
        for name in sorted(set(names) - known):
            raise UsageError(f"there is no pass or rule {name!r}.{did_you_mean(name, known)}")

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[None]:
        """Undo, on leaving, all that was done inside, and leave no trace of it in the result."""
        self._model.journal.sync()
        start, counts = self._model.checkpoint(), (len(self.steps), len(self.notes))
        outer = self._hooks, self._is_tentative
        self._hooks, self._is_tentative = AllHooks([]), True
        try:
            yield
        finally:
            self._hooks, self._is_tentative = outer
            self._model.journal.sync()
            start.rollback()
            del self.steps[counts[0] :], self.notes[counts[1] :]

    def run_edit(self, edit: Edit) -> None:
        """Apply an edit as a stage of its own, unless another edit's contract covers it."""
        model = self._model
        is_nested = any(isinstance(outer, Edit) for outer in self._running[:-1])
        stages = None if is_nested or self._is_tentative else self._stages
        if stages and stages.is_open:
            self._close_stage()
        start, stated = model.checkpoint(), {id(o.declared): o for o in model.graph.outputs}
        contract = edit.apply(model, self)
        model.journal.sync()
        if start.changed:
            model.inference.forget()
        if start.changed and not edit.keeps_types:
            model.refresh_annotations()
            restated = {o.name for o in model.graph.outputs if id(o.declared) not in stated}
            refresh_outputs(model, restated)
        self._interfaces.append(declared_inputs(model))
        if stages:
            self._hooks.before_verification()
            stages.close(contract)

    def run_pipeline(self, passes: list[Pass]) -> None:
        """Run the whole pipeline, and verify what is still unverified."""
        if not any(isinstance(item, Edit | Repeat) for item in passes):
            self._check_feeds()  # The inputs will stay, so a mistake can be named at once.
        self.run(*passes)
        self._check_feeds()
        if self._stages and (self._stages.is_open or self._stages.verdict is None):
            self._close_stage()

    def leave_out(self, mismatch: Mismatch) -> bool:
        """Put the culprit on the list of what to leave out, if its pass recovers."""
        mark = mismatch.culprit
        if mark is None and RESPONSE in mismatch.verdict.metrics and self._recovering:
            name, remedy = ROUNDING, "Only the rewrites that keep the bits were made."
        elif mark and self._recovering.intersection(mark.passes if mark.rule else mark.passes[:-1]):
            name, remedy = mark.rule or mark.passes[-1], "It was left out."
        else:
            return False
        is_new = name not in self._left_out
        self._left_out[name] = f"{mismatch} {remedy}"
        return is_new

    @property
    def _recovers(self) -> bool:
        return any(item.recovers for item in self._running)

    def _is_wanted(self, name: str) -> bool:
        return name not in self._skipped and not (name in self._left_out and self._recovers)

    def _drive(self, rules: Sequence[Rule], once: bool, at: Node | None) -> None:
        policy = Policy(
            objections=() if at else self._objections,
            may_approximate=self.max_error is not None or self._stages is None,
            keeps_bits=not self._is_wanted(ROUNDING),
        )
        while True:
            wanted = [rule for rule in rules if self._is_wanted(rule.name)]
            driver = Driver(self._model, wanted, self._hooks, policy)
            try:
                return driver.run_at(at) if at else driver.run(once=once)
            except RuleError as error:
                if not self._recovers or isinstance(error.__cause__, FileError | MemoryError):
                    raise
                self._left_out[error.rule] = f"{error}; it was left out from there on"

    def _mark_own_changes(self) -> None:
        """What the running pass has changed by hand must not be laid to the next rule or pass."""
        journal = self._model.journal
        if self._running and journal.position > (
            journal.marks[-1].position if journal.marks else 0
        ):
            journal.mark()

    def _run_one(self, item: Pass) -> None:
        model, journal = self._model, self._model.journal
        self._mark_own_changes()
        step = Step(item.pass_name, str(item), len(self._running), _node_count(model))
        self.steps.append(step)
        self._hooks.before_pass(step, model)
        if item.recovers:
            self._recovering.add(item.pass_name)
        start, marks, started = model.checkpoint(), len(journal.marks), time.perf_counter()
        self._running.append(item)
        journal.passes += (item.pass_name,)
        try:
            with undone_on_error(model):
                item.run(model, self)
            journal.mark()
        except (OnnxpassError, MemoryError):
            raise
        except Exception as error:  # A pass is anybody's code.
            raise PassError(f"the pass {item.pass_name} crashed: {error!r}") from error
        finally:
            self._running.pop()
            journal.passes = journal.passes[:-1]
        step.seconds, step.changed = time.perf_counter() - started, start.changed
        step.nodes_after = _node_count(model) if step.changed else step.nodes_before
        step.rules = dict(Counter(mark.rule for mark in journal.marks[marks:] if mark.rule))
        self._hooks.after_pass(step, model)

    def _close_stage(self) -> None:
        assert self._stages is not None
        self._hooks.before_verification()
        self._stages.close()

    def _check_feeds(self) -> None:
        """Each of the user's feeds must suit the model at some point of the pipeline."""
        for number, feeds in enumerate(self._feeds, 1):
            problems = [misfit(feeds, inputs) for inputs in self._interfaces]
            if all(problems):
                count = len(self._feeds)
                which = f"feeds {number} of {count}" if count > 1 else "the feeds"
                raise UsageError(f"{which} do not fit: {problems[0]}")


def _rules_of(name: str) -> Sequence[Rule]:
    """The rules that a pass of this name declares, if there is one."""
    cls = registry().get(name)
    if cls is None or any(option.required for option in options_of(cls)):
        return ()
    return getattr(cls(), "rules", ())


@contextlib.contextmanager
def undone_on_error(model: Model) -> Iterator[None]:
    """Take the model back to where it was, if the block raises."""
    model.journal.sync()
    start = model.checkpoint()
    try:
        yield
    except BaseException:
        model.journal.sync()
        start.rollback()
        raise


def passes_of(pipeline: Pipeline) -> list[Pass]:
    """The passes of a pipeline that is text, a pass, or a mix of those."""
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
