"""The tuner: it tries rewrites one by one, and keeps those that make the model faster.

A candidate has to clear three hurdles, the cheapest first. The nodes that it replaces must take
enough time for it to pay, it must win a race against the best model so far, and the model must
still give the original's values.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxpass import (
    Context,
    Criterion,
    Feeds,
    Model,
    Node,
    Pass,
    PassError,
    RulePass,
    RunError,
    Runner,
    Runtime,
    Tolerance,
    Verifier,
    registry,
    timing_feeds,
)
from onnxpass_passes.common.racing import Gain, Racer
from onnxpass_passes.common.time_shares import TimeShares

_MOST_FEEDS = 4
_LEAST_SHARE = 0.01
"""Nodes that take less of the time could not win a race even if they took none."""


@dataclass
class Choice:
    """What a search has chosen."""

    gain: Gain
    """The speed-up over the model as it was."""
    passes: list[Pass] = field(default_factory=list)
    """Running these gives the chosen model."""
    promising: list[Pass] = field(default_factory=list)
    """The chosen candidates, and among them those that seemed faster but did not clearly win."""
    log: list[str] = field(default_factory=list)
    """A line on each rewrite that applied."""

    def apply(self, context: Context) -> None:
        """Run the chosen passes, and tell the user how they were chosen."""
        for line in self.log:
            context.note(line)
        context.note(f"speed-up while tuning: {self.gain}")
        if self.passes:
            context.run(*self.passes)
            context.note(f"chosen pipeline: {', '.join(map(str, self.passes))}")
        else:
            context.note("no pass was chosen, so the model is as it was")


def plugin_candidates(backend: str, *, approximating: bool = False) -> list[Pass]:
    """The exact passes, or else the approximating ones, that name this backend in `tuned_for`."""
    passes = registry()
    offered = (passes.create(name) for name in passes if backend in passes[name].tuned_for)
    return [item for item in offered if _approximates(item) == approximating]


def _approximates(item: Pass) -> bool:
    return isinstance(item, RulePass) and any(rule.approximates for rule in item.rules)


class Tuner:
    """Compares versions of a model with the model as it is now, by value and by the clock.

    Args:
        model: A search changes it only for a while.
        context: That of the running pass.
        runtime: Where versions are run and timed. The expected values come from its `reference`.
        feeds: By default the user's, or generated ones. Of many, a few of different sizes count.
        criterion: What a version has to meet. By default, the user's tolerance.

    Raises:
        RunError: There are no feeds on which the model runs.
    """

    def __init__(
        self,
        model: Model,
        context: Context,
        runtime: Runtime,
        feeds: Sequence[Feeds] | None = None,
        criterion: Tolerance | Criterion | None = None,
    ) -> None:
        self._model, self._context, self._runtime = model, context, runtime
        self._original = original = Runner(model, runtime.reference)
        given = context.feeds if feeds is None else feeds
        self.feeds = timing_feeds(original, given, count=2, most=_MOST_FEEDS)
        original.close()
        criterion = criterion or context.tolerance
        # Rounding shows on any feeds, but an error budget is a statistic of all the samples.
        judged = given if given and not isinstance(criterion, Tolerance) else self.feeds
        self._verifier = Verifier.of(original, judged, criterion)
        self._racer = Racer(self.feeds)

    def race(self, old: Runner, new: Runner, *, decisive: bool = False) -> Gain:
        """How much faster `new` is, whatever its values. Raises `RunError` if either fails.

        A `decisive` race, on which a whole search rests, may take longer to outlast the noise.
        """
        return self._racer.race(old, new, patience=4 if decisive else 1)

    def search(
        self,
        candidates: Sequence[Pass],
        *,
        defaults: Sequence[Sequence[Pass]] = (),
        cleanup: Sequence[Pass] = (),
        seconds: float = math.inf,
    ) -> Choice:
        """Choose passes, and leave the model as it was.

        Args:
            candidates: Each, in this order, stays if it wins and makes none of the feeds slower.
            defaults: Groups of passes that run first, and stay unless they slow the model down.
            cleanup: Runs after each candidate that changes the model.
            seconds: After this long, no further candidate is tried.

        Raises:
            RunError: The model as it is does not run in the runtime.
        """
        deadline = time.monotonic() + seconds
        choices = []
        all_defaults = [item for group in defaults for item in group]
        with self._context.tentatively():
            state = self._start()
            gain = self._try_default(state, all_defaults, keep_loss=True)
            # Candidates rely on the defaults, and may well win back what those lose.
            if gain is not None:
                choices.append(self._try_candidates(state, candidates, cleanup, deadline))
        if gain is None or gain.is_loss:
            winners = [c for c in candidates if not choices or c in choices[0].passes]
            with self._context.tentatively():
                state = self._start()
                for group in defaults:
                    self._try_default(state, group, keep_loss=False)
                choices.append(self._try_candidates(state, winners, cleanup, deadline))
        return max(choices, key=lambda choice: (not choice.gain.is_loss, choice.gain.mean))

    def _start(self) -> _State:
        return _State(Runner(self._model, self._runtime), Choice(Gain.none(len(self.feeds))))

    def _try_default(self, state: _State, group: Sequence[Pass], *, keep_loss: bool) -> Gain | None:
        """The gain of some default passes, or None if they fail."""
        start, label = self._model.checkpoint(), ", ".join(map(str, group))
        try:
            if not self._context.run(*group):
                return Gain.none(len(self.feeds))
            version = Runner(self._model, self._runtime)
            self._check_values(version)
        except (RunError, PassError) as error:
            if not keep_loss:  # Otherwise they are tried again one by one, which names the cause.
                self._drop(state, label, error)
            start.rollback()
            return None
        gain = self._racer.race(state.best, version, for_win=False)
        if keep_loss or not gain.is_loss:
            state.keep(label, group, version, gain)
        else:
            state.choice.log.append(f"rejected {label}: {gain}")
            start.rollback()
        return gain

    def _try_candidates(
        self, state: _State, candidates: Sequence[Pass], cleanup: Sequence[Pass], deadline: float
    ) -> Choice:
        shares = TimeShares(self._model, self._runtime, self.feeds)
        for done, candidate in enumerate(candidates):
            self._context.progress("tuning", done, len(candidates))
            if time.monotonic() >= deadline:
                self._context.warn(f"the time budget of tune ran out before {candidate} was tried")
                break
            start = self._model.checkpoint()
            try:
                if not self._try_candidate(state, candidate, cleanup, shares):
                    start.rollback()
            except (RunError, PassError) as error:
                self._drop(state, str(candidate), error)
                start.rollback()
        self._context.progress("tuning", len(candidates), len(candidates))
        return state.choice

    def _try_candidate(
        self, state: _State, candidate: Pass, cleanup: Sequence[Pass], shares: TimeShares
    ) -> bool:
        """Whether it stays. If not, the caller takes it back."""
        start, log = self._model.checkpoint(), state.choice.log
        neighbours = {node: _neighbours(node) for node in self._model.walk()}
        if not self._context.run(candidate):
            return False
        self._context.run(*cleanup)
        replaced = [node for node in neighbours if not node.alive] or start.touched_nodes
        # The runtime may now fuse the nodes next to those, or keep them in a faster layout.
        affected = set(replaced).union(*(neighbours.get(node, ()) for node in replaced))
        if (share := shares.of(affected)) < _LEAST_SHARE:
            log.append(f"skipped {candidate}: its nodes take {share:.1%} of the time")
            return False
        version = Runner(self._model, self._runtime)
        gain, so_far = self._racer.race(state.best, version), state.choice.gain
        if gain.mean > 1 and not gain.is_loss and not gain.is_win:
            state.choice.promising.append(candidate)
        # Small losses on one set of feeds must not add up.
        if not gain.is_win or ((so_far * gain).is_loss and not so_far.is_loss):
            log.append(f"rejected {candidate}: {gain}")
            return False
        self._check_values(version)
        state.keep(str(candidate), [candidate, *cleanup], version, gain)
        state.choice.promising.append(candidate)
        shares.hand_on(replaced, self._model)
        return True

    def _check_values(self, version: Runner) -> None:
        """Raises `RunError` unless `version` meets the criterion."""
        verdict = self._verifier.judge(version, keep_open=True)
        self._original.close()
        if verdict.status == "failed":
            raise RunError(verdict.reason)

    def _drop(self, state: _State, label: str, error: Exception) -> None:
        if self._runtime == self._runtime.reference:
            self._context.warn(f"{label} was dropped: {error}")
        else:  # Other runtimes are expected to refuse some forms.
            state.choice.log.append(f"dropped {label}: {error}")


@dataclass
class _State:
    """A search so far. Only the best version and its challenger are ever in the runtime."""

    best: Runner
    choice: Choice

    def keep(self, label: str, passes: Sequence[Pass], version: Runner, gain: Gain) -> None:
        self.best = version
        self.choice.gain *= gain
        self.choice.passes += passes
        self.choice.log.append(f"kept {label}: {gain}")


def _neighbours(node: Node) -> list[Node]:
    producers = [value.producer for value in node.operands if value.producer]
    readers = [user for value in node.results for user in value.users if not user.is_return]
    return producers + readers
