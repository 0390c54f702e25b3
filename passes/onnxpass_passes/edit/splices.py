"""The contract of edits that change what the readers of some tensors get.

The original is cut where the edit acts, and run piece by piece. For `y = g(HardSwish(f(x)))` with
the HardSwish replaced, that is f, then the replacement in a model of its own, then g. No piece
holds a node that the edit made, so a wrong connection or a wrong neighbour shows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxpass import (
    Builder,
    Context,
    Contract,
    Feeds,
    Model,
    Node,
    Outputs,
    Runner,
    Runtime,
    Tensor,
    TensorType,
    Trial,
    Use,
    Value,
    excerpt,
    remove_if_unused,
)
from onnxpass_passes.common.lookup import dependents

_DOMAIN = "onnxpass.splice"


@dataclass(frozen=True)
class Splice:
    """One place where the readers of some tensors get other data."""

    old: Sequence[Value]
    reads: Sequence[Value]
    compute: Callable[[list[Any]], Sequence[Any]]
    """Gets the data of `reads`, and gives what is read in place of each of `old`."""
    uses: Sequence[Use] | None = None
    """The readers that get it. By default all do, other splices included."""

    @property
    def all_uses(self) -> Sequence[Use]:
        """The readers that get the new data."""
        return [use for old in self.old for use in old.uses] if self.uses is None else self.uses


class Spliced(Contract):
    """The original in pieces, between which the splices are computed. Make it before the edit.

    Inside a body nothing can be handed in, and then only the outputs that stay are compared.
    `subject` says in words what the splices are.
    """

    def __init__(
        self, model: Model, context: Context, splices: Sequence[Splice], subject: str
    ) -> None:
        graph, self._splices = model.graph, splices
        self._unchanged = _unchanged_outputs(model, splices)
        self._model = None
        self.compared_with = "the original, in the outputs that the edit does not reach"
        if all(v.graph is graph for splice in splices for v in (*splice.old, *splice.reads)):
            with context.tentatively():
                _put_placeholders(model, splices)
                self._model = model.copy()
            self.compared_with = f"the original, run in pieces around {subject}"

    def expected(self, trial: Trial, feeds: Feeds) -> Outputs:
        if self._model is None:
            return {k: v for k, v in trial.before.run(feeds).items() if k in self._unchanged}
        trial.before.close()
        graph = self._model.graph
        known = {value: feeds[value.name] for value in graph.inputs if value.name in feeds}
        for placeholders, nodes in _pieces(self._model):
            for node in placeholders:
                arrays = [_data(value, known) for value in node.operands]
                results = self._splices[node.attributes["index"]].compute(arrays)
                known.update(zip(node.results, results, strict=True))
            known |= _run_piece(nodes, known, trial.before.runtime)
        return {output.name: _data(output.value, known) for output in graph.outputs}


def _unchanged_outputs(model: Model, splices: Sequence[Splice]) -> set[str]:
    uses = {use for splice in splices for use in splice.all_uses}
    changed = dependents(use.node for use in uses)
    slots = {slot for node, slot in uses if node.is_return and node.graph is model.graph}
    outputs = enumerate(model.graph.outputs)
    return {o.name for slot, o in outputs if o.value not in changed and slot not in slots}


def _put_placeholders(model: Model, splices: Sequence[Splice]) -> None:
    """Put a node of no known op in the place of each splice."""
    b = Builder(model)
    nodes = [
        b.node("Splice", *splice.reads, outputs=len(splice.old), domain=_DOMAIN, index=index)
        for index, splice in enumerate(splices)
    ]
    for splice, node in zip(splices, nodes, strict=True):
        for old, new in zip(splice.old, node.results, strict=True):
            uses = old.uses if splice.uses is None else splice.uses
            old.replace_uses(new, [use for use in uses if use.node is not node])
    remove_if_unused(old for splice in splices for old in splice.old)


def _pieces(model: Model) -> list[tuple[list[Node], list[Node]]]:
    """The placeholders and then the other nodes, by how many placeholders lie before them."""
    depths: dict[Node | None, int] = {None: 0}
    pieces: dict[int, tuple[list[Node], list[Node]]] = defaultdict(lambda: ([], []))
    for node in model.graph.nodes:
        depth = max((depths[value.producer] for value in node.dependencies), default=0)
        if node.domain == _DOMAIN:
            depth += 1
            pieces[depth][0].append(node)
        elif not node.is_op("Constant") or node.output.constant is None:
            pieces[depth][1].append(node)
        depths[node] = depth
    return [pieces[depth] for depth in sorted(pieces)]


def _data(value: Value, known: dict[Value, Any]) -> Any:
    if value in known:
        return known[value]
    stored = value.constant or value.initializer
    assert isinstance(stored, Tensor)
    return stored.array


def _run_piece(nodes: list[Node], known: dict[Value, Any], runtime: Runtime) -> dict[Value, Any]:
    """What these nodes give to the rest of the model."""
    inside = set(nodes)
    ends = [v for node in nodes for v in node.results if not inside.issuperset(v.users)]
    if not ends:
        return {}
    read = dict.fromkeys(v for node in nodes for v in node.dependencies if v.producer not in inside)
    inputs = [value for value in read if value.constant is None]
    piece, feeds = excerpt(nodes, ends, inputs), {}
    for value, copy in zip(inputs, piece.graph.inputs, strict=True):
        if value not in known:
            copy.initializer = value.initializer
            continue
        feeds[copy.name] = data = known[value]
        if isinstance(data, np.ndarray):
            copy.declare(TensorType.of(data.dtype, data.shape))
    piece.refresh_annotations()
    return dict(zip(ends, Runner(piece, runtime).run(feeds).values(), strict=True))
