"""Finding tensors and nodes by the names that a user gives, and what depends on them.

Where a user gives names, `*` stands for any text. It is the only wildcard, because names hold
brackets and question marks. A name that exists means itself, even if it holds a `*`.
"""

from __future__ import annotations

import graphlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

import networkx as nx

from onnxpass import Graph, Model, Node, Output, UsageError, Value, did_you_mean

T = TypeVar("T")


def select(patterns: Iterable[str], names: Iterable[str], kind: str) -> list[str]:
    """The `names` that some pattern matches, each once, in the order of the patterns.

    Raises UsageError for a pattern that matches nothing. `kind` is the noun for that message.
    """
    known = dict.fromkeys(names)
    found = (name for pattern in patterns for name in _matches(pattern, known, kind))
    return list(dict.fromkeys(found))


def select_with(options: Mapping[str, T], names: Iterable[str], kind: str) -> dict[str, T]:
    """`options` by name instead of by pattern. An exact name wins, and then the first pattern."""
    return {name: options[key] for name, (key, _) in _best_keys(options, names, kind).items()}


def select_renamed(options: Mapping[str, str], names: Iterable[str], kind: str) -> dict[str, str]:
    """As `select_with`, and each `*` of a new name is what that `*` of the pattern matched.

    So {"past.*.key": "k_*"} gives {"past.0.key": "k_0", "past.1.key": "k_1"}.
    """
    return {
        name: filled(options[key], parts)
        for name, (key, parts) in _best_keys(options, names, kind).items()
    }


def filled(template: str, parts: Sequence[str]) -> str:
    """`template` with each `*` replaced by what a pattern matched. With no parts it is a name."""
    if not parts:
        return template
    first, *rest = template.split("*")
    if len(rest) > len(parts):
        raise UsageError(f"{template!r} has more * than its pattern has to fill them")
    return first + "".join(part + text for part, text in zip(parts, rest, strict=False))


def matching(pattern: str, names: Collection[str]) -> dict[str, tuple[str, ...]]:
    """The names that `pattern` matches, if any, each with what the `*` stand for."""
    if pattern in names:
        return {pattern: ()}
    if "*" not in pattern:
        return {}
    first, *middle, last = map(re.escape, pattern.split("*"))
    # A lookahead keeps the first place where each piece fits, so no pattern backtracks for long.
    pieces = "".join(
        f"(?=(?P<p{index}>.*?){piece})(?P=p{index}){piece}" for index, piece in enumerate(middle)
    )
    regex = re.compile(f"{first}{pieces}(.*){last}", re.DOTALL)
    return {name: match.groups() for name in names if (match := regex.fullmatch(name))}


def _best_keys(
    keys: Iterable[str], names: Iterable[str], kind: str
) -> dict[str, tuple[str, tuple[str, ...]]]:
    """For each name that is matched, the key that holds for it and what its `*` stand for."""
    known = dict.fromkeys(names)
    best: dict[str, tuple[str, tuple[str, ...]]] = {}
    for key in keys:
        for name, parts in _matches(key, known, kind).items():
            if name == key or name not in best:
                best[name] = (key, parts)
    return best


def _matches(pattern: str, names: Collection[str], kind: str) -> dict[str, tuple[str, ...]]:
    if found := matching(pattern, names):
        return found
    problem = f"no {kind} matches" if "*" in pattern else f"the model has no {kind}"
    raise UsageError(f"{problem} {pattern!r}.{did_you_mean(pattern, names)}")


class Lookup:
    """The names in the main graph and its bodies, as they were when this was made."""

    def __init__(self, model: Model) -> None:
        self._main = model.graph
        self._tensors: dict[str, list[Value]] = defaultdict(list)
        self._nodes: dict[str, list[Node]] = defaultdict(list)
        # Public names come first, so that they win over an inner tensor's.
        for value in model.graph.inputs:
            self._tensors[value.name].append(value)
        for output in model.graph.outputs:
            self._tensors[output.name].append(output.value)
        for scope in model.graph.scopes():
            for value in scope.values():
                self._tensors[value.name].append(value)
            for node in scope.unordered_nodes:
                if node.name:
                    self._nodes[node.name].append(node)

    @property
    def tensor_names(self) -> Collection[str]:
        """The name of every tensor, those of inputs and outputs first."""
        return self._tensors.keys()

    def has_tensor(self, name: str) -> bool:
        """Whether some tensor has this name."""
        return name in self._tensors

    def tensor(self, name: str, scope: Graph | None = None) -> Value:
        """The tensor that `name` means in `scope`, or else the only one so named in any body."""
        if name not in self._tensors:
            raise UsageError(
                f"the model has no tensor {name!r}.{did_you_mean(name, self._tensors)}"
            )
        found = self._tensors[name]
        visible = [value for value in found if (scope or self._main).sees(value)]
        return max(visible, key=lambda v: _nesting(v.graph)) if visible else _only(found, name)

    def node(self, name: str) -> Node:
        """The node of this name, or else the one that computes the tensor of this name."""
        if name in self._nodes:
            return _only(self._nodes[name], name)
        if name in self._tensors and (producer := self.tensor(name).producer):
            return producer
        computed = (known for known, values in self._tensors.items() if values[0].producer)
        hint = did_you_mean(name, [*self._nodes, *computed])
        raise UsageError(f"the model has no node {name!r}, nor one that computes it.{hint}")

    def tensors(self, pattern: str, where: Callable[[Value], object] = bool) -> list[Value]:
        """The tensor of this name, or all that match the pattern and for which `where` holds."""
        if "*" not in pattern or pattern in self._tensors:
            return [self.tensor(pattern)]
        return _gathered(pattern, self._tensors, "tensor", where)

    def nodes(self, pattern: str) -> list[Node]:
        """What `node` gives for a name. A pattern matches names of nodes, or else of results."""
        if "*" not in pattern or pattern in self._nodes or pattern in self._tensors:
            return [self.node(pattern)]
        if matching(pattern, self._nodes):
            return _gathered(pattern, self._nodes, "node", bool)
        results = _gathered(pattern, self._tensors, "node or result", lambda v: v.producer)
        return list(dict.fromkeys(value.producer for value in results if value.producer))

    def tensors_or_nodes(
        self, pattern: str, where: Callable[[Value], object] = bool
    ) -> Sequence[Value | Node]:
        """What `tensors` gives, or else the nodes of this name or pattern."""
        if pattern in self._nodes and pattern not in self._tensors:
            return [self.node(pattern)]
        if matching(pattern, self._tensors):
            return self.tensors(pattern, where)
        select([pattern], [*self._tensors, *self._nodes], "tensor or node")
        return self.nodes(pattern)

    def results(self, pattern: str, where: Callable[[Value], object] = bool) -> list[Value]:
        """What `tensors_or_nodes` gives, with each node's results in its place."""
        found = self.tensors_or_nodes(pattern, where)
        return [v for item in found for v in ([item] if isinstance(item, Value) else item.results)]


def _gathered(
    pattern: str, known: Mapping[str, list[T]], kind: str, where: Callable[[T], object]
) -> list[T]:
    names = select([pattern], known, kind)
    found = list(dict.fromkeys(item for name in names for item in known[name] if where(item)))
    if not found:
        raise UsageError(f"no {kind} that can be used here matches {pattern!r}, only {names[0]!r}")
    return found


def find_nodes(model: Model, names: Iterable[str], op_types: Iterable[str]) -> list[Node]:
    """The nodes of the main graph and its bodies that have these names or op types, in order."""
    lookup, every = Lookup(model), list(model.graph.walk())
    named = {node for name in names for node in lookup.nodes(name)}
    wanted = set(select(op_types, (node.op_type for node in every), "op type"))
    return [node for node in every if node in named or node.op_type in wanted]


def is_inner(value: Value) -> bool:
    """Whether the main graph computes `value`. Only those are meant by a pattern that cuts."""
    return value.graph.parent is None and value.producer is not None and value.constant is None


def find_input(model: Model, name: str) -> Value:
    """The model's input of this name."""
    return _among({value.name: value for value in model.graph.inputs}, name, "input")


def find_output(model: Model, name: str) -> Output:
    """The model's output of this name."""
    return _among({output.name: output for output in model.graph.outputs}, name, "output")


def find_inputs(model: Model, patterns: Iterable[str]) -> list[Value]:
    """The model's inputs that these names or patterns mean."""
    inputs = {value.name: value for value in model.graph.inputs}
    return [inputs[name] for name in select(patterns, inputs, "input")]


def find_outputs(model: Model, patterns: Iterable[str]) -> list[Output]:
    """The model's outputs that these names or patterns mean."""
    outputs = {output.name: output for output in model.graph.outputs}
    return [outputs[name] for name in select(patterns, outputs, "output")]


def _nesting(graph: Graph) -> int:
    """How many graphs enclose this one."""
    return 0 if graph.parent is None else 1 + _nesting(graph.parent)


def outermost(node: Node) -> Node:
    """`node`, or the node of the main graph in whose bodies it lies."""
    while (owner := node.graph.owner) is not None:
        node = owner
    return node


def dependents(starts: Iterable[Value | Node], *, next_trips: bool = True) -> set[object]:
    """`starts`, and the nodes and values that depend on them, also by way of bodies.

    Without `next_trips`, what goes round a loop is not followed.
    """
    found: set[object] = set()
    pending: list[Value | Node] = list(starts)
    while pending:
        # Each search stays in one networkx graph: the main one's, or a function's.
        root = pending[0].graph.root
        sources = [item for item in pending if item.graph.root is root]
        pending = [item for item in pending if item.graph.root is not root]
        view = nx.subgraph_view(root.networkx, filter_node=lambda item: item not in found)
        reached = [item for layer in nx.bfs_layers(view, sources) for item in layer]
        found.update(reached)
        # No edge leads from a node's operands to the inputs of its bodies.
        bodies = (body for item in reached if isinstance(item, Node) for body in item.bodies)
        if next_trips:
            pending += (value for body in bodies for value in body.inputs if value not in found)
    return found


def ancestors(ends: Iterable[Value], stop: Callable[[Value], object] | None = None) -> set[Value]:
    """`ends` and all that they are computed from, going no further than where `stop` holds."""
    pending = list(ends)
    found = set(pending)
    while pending:
        value = pending.pop()
        if value.producer and not (stop and stop(value)):
            unseen = [source for source in value.producer.dependencies if source not in found]
            found.update(unseen)
            pending += unseen
    return found


def nodes_between(inputs: Iterable[Value], results: Iterable[Value]) -> list[Node]:
    """The nodes that compute `results` from `inputs` and constants, each after those it reads."""
    starts = set(inputs)
    values = ancestors(results, starts.__contains__) - starts
    nodes = {value.producer for value in values if value.producer and not value.constant}
    needs = {
        node: [v.producer for v in node.dependencies if v in values and v.producer in nodes]
        for node in sorted(nodes, key=lambda node: node.id)
    }
    return [node for node in graphlib.TopologicalSorter(needs).static_order() if node]


def _among(known: Mapping[str, T], name: str, kind: str) -> T:
    if name not in known:
        raise UsageError(f"the model has no {kind} {name!r}.{did_you_mean(name, known)}")
    return known[name]


def _only(found: list[T], name: str) -> T:
    if len(found) > 1:
        kind = "nodes" if isinstance(found[0], Node) else "tensors in different bodies"
        raise UsageError(
            f"{len(found)} {kind} are named {name!r}. Go by the name of a node or of its result, "
            "whichever is unique; `onnxpass print` shows both."
        )
    return found[0]
