"""Contracts that several edits share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxpass import (
    Case,
    Context,
    Contract,
    DType,
    Feeds,
    Model,
    Outputs,
    Runner,
    TensorType,
    Trial,
    Use,
    Value,
)
from onnxpass_passes.common.lookup import dependents


class OnNewInputs(Contract):
    """The original's values, starting from feeds that suit the new model."""

    def old_feeds(self, trial: Trial, feeds: Feeds) -> Feeds:
        """The original's inputs, given the new model's."""
        names = {port.name for port in trial.before.inputs}
        return {name: value for name, value in feeds.items() if name in names}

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

    def cases(self, trial: Trial) -> Iterator[Case]:
        for feeds in trial.feeds:
            # One run gives both ends, which therefore belong together even in a random model.
            found = fetch(trial, feeds, [*self.inputs.values(), *self.outputs.values()])
            inputs = {name: found[value] for name, value in self.inputs.items()}
            expected = {name: found[value] for name, value in self.outputs.items()}
            yield Case({**self.new_feeds(trial, feeds), **inputs}, expected)


class Spliced(Contract):
    """The original in two halves, between which some tensors are computed apart from both.

    Make it before the edit. `compute` gets the data of `reads`, and gives that for each group of
    `uses`. Inside a body nothing can be handed in, and only the other outputs are compared.
    """

    def __init__(
        self,
        model: Model,
        context: Context,
        uses: Sequence[Sequence[Use]],
        reads: Sequence[Value],
        compute: Callable[[list[Any]], Sequence[Any]],
    ) -> None:
        graph, self._reads, self._compute = model.graph, reads, compute
        olds = [group[0].node.inputs[group[0].slot] for group in uses if group]
        changed = dependents(use.node for group in uses for use in group)
        self._unchanged = {o.name for o in graph.outputs if o.value not in changed} - {
            graph.outputs[slot].name
            for group in uses
            for node, slot in group
            if node.is_return and node.graph is graph
        }
        self._model = None
        if all(value and value.graph is graph for value in (*olds, *reads)):
            with context.tentatively():
                for index, group in enumerate(uses):
                    stand_in = graph.add_input(_spliced_name(index), TensorType(DType.FLOAT32))
                    for node, slot in group:
                        node.set_input(slot, stand_in)
                self._model = model.copy()

    def expected(self, trial: Trial, feeds: Feeds) -> Outputs:
        if self._model is None:
            return {k: v for k, v in trial.before.run(feeds).items() if k in self._unchanged}
        found = fetch(trial, feeds, self._reads)
        trial.before.close()
        arrays = self._compute([found[value] for value in self._reads])
        given = {_spliced_name(index): np.asarray(array) for index, array in enumerate(arrays)}
        model = self._model
        for name, array in given.items():
            model.value(name).declare(TensorType.of(array.dtype, array.shape))
        model.refresh_annotations()
        model.graph.set_outputs([replace(output, declared=None) for output in model.graph.outputs])
        return Runner(model, trial.before.runtime).run({**feeds, **given})


def fetch(trial: Trial, feeds: Feeds, values: Sequence[Value]) -> dict[Value, Any]:
    """What these values of the original hold on `feeds`."""
    wanted = list(dict.fromkeys(values))
    return dict(zip(wanted, trial.before.fetch(feeds, wanted) if wanted else [], strict=True))


def _spliced_name(index: int) -> str:
    return f"spliced tensor {index}"
