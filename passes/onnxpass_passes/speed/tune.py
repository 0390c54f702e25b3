"""Choosing rewrites by timing them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from onnxpass import Context, Model, Pass, PassError, RunError, Tolerance, UsageError
from onnxpass_passes.speed.candidates import CANDIDATES, DEFAULTS
from onnxpass_passes.speed.referee import Gain, Referee


@dataclass(frozen=True)
class Tune(Pass):
    """Time rewrites in onnxruntime on this machine, and keep those that make the model faster.

    The usual clean-up and fusions stay unless they slow the model down. Each further candidate
    stays if it wins and makes none of the feeds slower. The chosen pipeline is printed as text,
    which gives the same model again without timing.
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
        deadline = time.monotonic() + self.budget
        runtime = replace(context.runtime, level="all", threads=self.threads)
        try:
            referee = Referee(model, context.feeds, runtime, Tolerance())
        except RunError as error:
            context.warn(f"nothing could be timed, so only the default passes ran: {error}")
            chosen: Sequence[Pass] = [item for group in DEFAULTS for item in group]
        else:
            choice = _Search(model, context, referee, deadline).best()
            for line in choice.log:
                context.note(line)
            context.note(f"speed-up while tuning: {choice.gain}")
            chosen = choice.passes
        if chosen:
            context.run(*chosen)
            context.note(f"chosen pipeline: {', '.join(map(str, chosen))}")
        else:
            context.note("no pass was chosen, so the model is as it was")


@dataclass
class _Choice:
    gain: Gain
    passes: list[Pass] = field(default_factory=list)
    log: list[str] = field(default_factory=list)
    has_suspects: bool = False
    """Whether a default pass was kept although it was a loss."""


@dataclass
class _Search:
    model: Model
    context: Context
    referee: Referee
    deadline: float

    def best(self) -> _Choice:
        """Candidates rely on the default passes, so a slow one is dropped only on a second try."""
        first = self._greedy(trust_defaults=True)
        if not first.has_suspects and not first.gain.is_loss:
            return first
        choices = [first, self._greedy(trust_defaults=False)]
        harmless = [choice for choice in choices if not choice.gain.is_loss]
        return max(harmless, key=lambda choice: choice.gain.mean)

    def _greedy(self, *, trust_defaults: bool) -> _Choice:
        choice, journal = _Choice(self.referee.no_gain), self.model.journal
        with self.context.tentatively():
            best = self.referee.load(self.model)
            for index, group in enumerate([*DEFAULTS, *CANDIDATES]):
                item = group[-1] if index < len(DEFAULTS) else group[0]
                is_default, position = index < len(DEFAULTS), journal.position
                if not is_default and time.monotonic() >= self.deadline:
                    self.context.warn(f"the time budget of tune ran out before {item} was tried")
                    break
                try:
                    if not self.context.run(*group if is_default else group[:1]):
                        continue
                    if not is_default:
                        self.context.run(*group[1:])
                    version = self.referee.load(self.model)
                except (RunError, PassError) as error:
                    self.context.warn(f"{item} was dropped: {error}")
                    journal.rollback(position)
                    continue
                gain = self.referee.race(best, version)
                total = choice.gain * gain
                if is_default:
                    keep = trust_defaults or not (gain.is_loss or total.is_loss)
                else:
                    keep = gain.is_win and (choice.gain.is_loss or not total.is_loss)
                choice.log.append(f"{'kept' if keep else 'rejected'} {item}: {gain}")
                if keep:
                    best, choice.gain = version, total
                    choice.passes += group
                    choice.has_suspects |= gain.is_loss
                else:
                    journal.rollback(position)
                del version  # No more than two models are in the runtime at once.
        return choice
