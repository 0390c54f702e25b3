"""Choosing rewrites by timing them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxpass import Context, ErrorBudget, Feeds, Model, Pass, RunError, Runtime, UsageError
from onnxpass_passes.cleanup import Simplify
from onnxpass_passes.common.tuning import Choice, Tuner, plugin_candidates
from onnxpass_passes.speed.candidates import CANDIDATES, DEFAULTS


@dataclass(frozen=True)
class Tune(Pass):
    """Time rewrites in onnxruntime on this machine, and keep those that make the model faster.

    The usual clean-up and fusions stay unless they slow the model down. Each further candidate,
    built in or from a plugin, stays if it wins beyond noise and makes none of the feeds slower.
    The chosen pipeline is printed as text, which gives the same model again without timing.
    """

    budget: float = 240.0
    """After this many seconds, no further candidate is tried."""
    threads: int = 1
    """The threads to time with, or 0 for the runtime's choice. Only 1 copes with a busy machine."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.budget >= 0 and self.threads >= 0):
            raise UsageError("the budget and the threads of tune cannot be negative")

    def run(self, model: Model, context: Context) -> None:
        context.verify_optimized()
        try:
            choice = self.choose(model, context)
        except RunError as error:
            context.warn(f"nothing could be timed, so only the default passes ran: {error}")
            passes = [item for group in DEFAULTS for item in group]
            context.run(*passes)
            context.note(f"chosen pipeline: {', '.join(map(str, passes))}")
        else:
            choice.apply(context)
            self._try_approximations(model, context)

    def choose(
        self, model: Model, context: Context, feeds: Sequence[Feeds] | None = None
    ) -> Choice:
        """Search as `run` does, and leave the model as it was.

        Args:
            model: The model to speed up.
            context: That of the running pass.
            feeds: What to time on, in place of the user's feeds.

        Raises:
            RunError: The model does not run, so nothing can be timed.
        """
        runtime = self._runtime(context)
        candidates = [*CANDIDATES, *plugin_candidates(runtime.backend)]
        tuner = Tuner(model, context, runtime, feeds)
        return tuner.search(
            candidates, defaults=DEFAULTS, cleanup=[Simplify()], seconds=self.budget
        )

    def _try_approximations(self, model: Model, context: Context) -> None:
        """These come last, so that they are judged against the best exact model."""
        runtime = self._runtime(context)
        candidates = plugin_candidates(runtime.backend, approximating=True)
        if candidates and context.max_error is not None:
            tuner = Tuner(model, context, runtime, criterion=ErrorBudget(context.max_error))
            tuner.search(candidates, seconds=self.budget).apply(context)

    def _runtime(self, context: Context) -> Runtime:
        """The threads given for the whole run count, unless this pass was given its own."""
        threads = context.runtime.threads if self.threads == Tune.threads else 0
        return replace(context.runtime, level="all", threads=threads or self.threads)
