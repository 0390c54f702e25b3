"""Contracts that several edits share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxpass import Case, Contract, Feeds, Outputs, Trial, Value
from onnxpass_passes.common.interface import feeds_for


class OnNewInputs(Contract):
    """The original's values, starting from feeds that suit the new model."""

    def old_feeds(self, trial: Trial, feeds: Feeds) -> Feeds:
        """The original's inputs, given the new model's."""
        return feeds_for(trial.before, feeds)

    def cases(self, trial: Trial) -> Iterator[Case]:
        new = trial.after.usable_feeds(trial.given)
        trial.after.close()
        return (Case(feeds, self.expected(trial, self.old_feeds(trial, feeds))) for feeds in new)


class OnlyRuns(OnNewInputs):
    """Nothing says what the new model should return, so it is only run."""

    def expected(self, trial: Trial, feeds: Feeds) -> Outputs:
        return {}


@dataclass(frozen=True)
class SameTensors(Contract):
    """Outputs are tensors of the original's main graph, and so are new inputs."""

    outputs: Mapping[str, Value]
    inputs: Mapping[str, Value] = field(default_factory=dict)

    compared_with = "the same tensors of the original"

    def cases(self, trial: Trial) -> Iterator[Case]:
        for feeds in trial.feeds:
            # One run gives both ends, which therefore belong together even in a random model.
            found = fetch(trial, feeds, [*self.inputs.values(), *self.outputs.values()])
            inputs = {name: found[value] for name, value in self.inputs.items()}
            expected = {name: found[value] for name, value in self.outputs.items()}
            yield Case({**self.new_feeds(trial, feeds), **inputs}, expected)


def fetch(trial: Trial, feeds: Feeds, values: Sequence[Value]) -> dict[Value, Any]:
    """What these values of the original hold on `feeds`."""
    wanted = list(dict.fromkeys(values))
    return dict(zip(wanted, trial.before.fetch(feeds, wanted) if wanted else [], strict=True))
