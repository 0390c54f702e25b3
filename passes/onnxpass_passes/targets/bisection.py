"""Finding the first node at which a runtime fails, and the smallest model that shows it.

The first k nodes of a model are a model too, whose outputs are the values that later nodes read.
Bisecting over k finds a node that turns a good prefix into a bad one. That node is then run alone,
on the very tensors that it gets in the model. Many faults lie in a runtime's fusion of several
nodes, so if it passes alone it is run with 1, 3, 7 and so on of the nodes before it.
"""

from __future__ import annotations

import bisect
import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxpass import (
    Builder,
    DType,
    Feeds,
    Model,
    Node,
    Output,
    RunError,
    Runner,
    TensorType,
    Value,
    excerpt,
)
from onnxpass_passes.targets.trial import Failure, RuntimeTrial
from onnxpass_passes.targets.workarounds import name_dims

_SIMILAR = 0.7
"""The share of their words that two messages of one fault have in common."""


@dataclass(frozen=True)
class Culprit:
    """The first node that fails, and a model that fails in the same way."""

    node: Node
    where: str
    """The node in words, which outlast it."""
    reproducer: Model
    failure: Failure
    """The reproducer's, with its feeds."""
    fails_alone: bool
    """Whether the reproducer is just this node."""


class Bisection:
    """The search for the cause of one failure of `model`."""

    def __init__(self, model: Model, trial: RuntimeTrial, failure: Failure) -> None:
        self._model, self._trial, self._failure = model, trial, failure
        self._nodes = [node for node in model.graph.nodes if not node.is_op("Constant")]

    def culprit(self) -> Culprit | None:
        """The first node that fails, or None if none does, as when an unused input is to blame."""
        found: dict[int, Culprit | None] = {}

        def fails(last: int) -> bool:
            found[last] = self._probe(self._nodes[: last + 1], self._live_results(last))
            return found[last] is not None

        first = found.get(bisect.bisect_left(range(len(self._nodes)), True, key=fails))
        return first and self._smallest(first)

    def _smallest(self, culprit: Culprit) -> Culprit:
        """The same culprit, with as few nodes before it as still show the failure."""
        ancestors, count = _nearest_first(culprit.node), 1
        while True:
            chosen = set(ancestors[:count])
            nodes = [node for node in self._nodes if node in chosen]
            smaller = self._probe(nodes, culprit.node.results)
            if smaller and _is_same_fault(smaller.failure, culprit.failure):
                return smaller
            if count >= len(ancestors):
                return culprit
            count *= 2

    def _live_results(self, last: int) -> list[Value]:
        """The results of the nodes up to `last` that later nodes read or the model returns."""
        needed = {value for node in self._nodes[last + 1 :] for value in node.dependencies}
        results = (value for node in self._nodes[: last + 1] for value in node.results)
        live = [value for value in results if value in needed or value.is_output]
        return live or self._nodes[last].results

    def _probe(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> Culprit | None:
        """Whether these nodes fail as the model does: by an error, or by wrong values."""
        made = {value for node in nodes for value in node.results}
        read = dict.fromkeys(value for node in nodes for value in node.dependencies)
        inputs = [value for value in read if value not in made and value.constant is None]
        part = excerpt(nodes, outputs, inputs)
        _return_floats(part, outputs)
        try:
            feeds = self._feeds(part, inputs)
        except RunError:
            return None
        name_dims(part)
        failure = self._trial.failure(part, [feeds])
        if failure is None or failure.ran != self._failure.ran:
            return None
        return Culprit(nodes[-1], _in_words(nodes[-1]), part, failure, fails_alone=len(nodes) == 1)

    def _feeds(self, part: Model, sources: Sequence[Value]) -> Feeds:
        """What the model has in `sources`, for the inputs of `part` that stand for them."""
        given = self._failure.feeds
        inner = [value for value in sources if not value.is_input]
        fetched = Runner(self._model, self._trial.reference).fetch(given, inner) if inner else []
        arrays = dict(zip(inner, fetched, strict=True))
        feeds = {}
        for value, source in zip(part.graph.inputs, sources, strict=True):
            if source in arrays:
                feeds[value.name] = array = arrays[source]
                if isinstance(array, np.ndarray) and source.shape is None:
                    value.declare(TensorType.of(array.dtype, array.shape))
            elif source.name in given:
                feeds[value.name] = given[source.name]
            else:
                value.initializer = source.initializer
        return feeds


def _is_same_fault(a: Failure, b: Failure) -> bool:
    """Cutting a node out can bring errors of its own, as when its shape is no longer known."""
    first, second = (re.findall(r"[A-Za-z]+", failure.cause) for failure in (a, b))
    return a.ran or difflib.SequenceMatcher(None, first, second).ratio() > _SIMILAR


def _return_floats(part: Model, sources: Sequence[Value]) -> None:
    """Cast the outputs that were inner tensors. A runtime may return no shapes or bools."""
    b = Builder(part)
    for slot, (output, source) in enumerate(zip(part.graph.outputs, sources, strict=True)):
        if not source.is_output and (source.dtype.is_integer or source.dtype is DType.BOOL):
            floats = b.Cast(output.value, to=DType.FLOAT32)
            part.graph.set_output(slot, Output(output.name, floats))


def _in_words(node: Node) -> str:
    """The node with its result, which is what `cut` takes."""
    result = node.results[0].name
    return f"{node} (result {result!r})" if node.name and node.name != result else str(node)


def _nearest_first(node: Node) -> list[Node]:
    """`node` and all the nodes that it depends on, breadth first."""
    found, seen = [node], {node}
    for reader in found:
        for value in reader.dependencies:
            if value.producer and value.constant is None and value.producer not in seen:
                seen.add(value.producer)
                found.append(value.producer)
    return found
