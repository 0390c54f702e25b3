"""What changed between two states of a model, and which values are to be equal in both."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from onnxpass.ir.graph import Graph, Node, Use, Value
from onnxpass.ir.tensors import Tensor
from onnxpass.model import Model

Change: TypeAlias = Node | Use
"""A node that is new or computes something else, or an old node's operand that is another."""


@dataclass(frozen=True, slots=True)
class _OldNode:
    operation: tuple[Any, ...]
    inputs: tuple[Value | None, ...]
    operands: tuple[object, ...]
    """For each input, its data if it is a constant, and else its name."""


class Changes:
    """The changes that the main graph and its bodies have seen since a position of the journal.

    A mere copy of a node, as inlining makes, is no change. A change inside a function counts as one
    of each call.
    """

    def __init__(self, model: Model, start: int) -> None:
        with model.journal.visiting(start):
            self._old = {node: _describe(node) for node in _nodes(model)}
            self._old_outputs = {output.name: output.value for output in model.graph.outputs}
            self._by_name: dict[str, list[Value]] = defaultdict(list)
            self._by_results: dict[Hashable, list[_OldNode]] = defaultdict(list)
            for node, old in self._old.items():
                self._by_results[_result_names(node)].append(old)
                for value in node.results:
                    self._by_name[value.name].append(value)
            self._old_sources = {v for node in self._old for v in node.operands if not v.producer}
        self._model = model
        found = [change for node in _nodes(model) for change in self._changes_of(node)]
        altered = {node_of(change).graph.root for change in found} - {model.graph}
        self.found: list[Change] = [c for c in found if node_of(c).graph.root is model.graph]
        for node in model.graph.walk() if altered else ():
            if model.callee(node) and any(
                f.graph in altered for f in model.called_functions([node])
            ):
                self.found.append(node)
        self._altered_nodes = {change for change in self.found if isinstance(change, Node)}

    def old_operand(self, use: Use) -> Value | None:
        """What a node that is the same in both states read in that slot before."""
        node, slot = use
        if node.is_return and node.graph is self._model.graph:
            return self._old_outputs.get(node.graph.outputs[slot].name)
        old = self._old.get(node)
        is_kept = old is not None and node not in self._altered_nodes and slot < len(old.inputs)
        return old.inputs[slot] if old and is_kept else None

    def counterpart(self, value: Value) -> Value | None:
        """The value of the old state that `value` has taken the place of, or that it still is."""
        if old := next(filter(None, map(self.old_operand, value.uses)), None):
            return old
        return value if self.is_old(value) or value in self._old_sources else None

    def namesake(self, value: Value) -> Value | None:
        """The one value of the old state with this name, unless that is just the builder's."""
        node, named = value.producer, self._by_name.get(value.name, [])
        is_telling = node is not None and value.name != f"{node.op_type.lower()}_output"
        return named[0] if is_telling and len(named) == 1 else None

    def is_old(self, value: Value) -> bool:
        """Whether a node of the old state computed this very value."""
        return value in self._by_name.get(value.name, ())

    def _changes_of(self, node: Node) -> Iterator[Change]:
        new, old = _describe(node), self._old.get(node)
        if old is not None and old.operation == new.operation:
            for slot, value in enumerate(new.inputs):
                if value is not None and not _same_operand(old, new, slot):
                    yield Use(node, slot)
            if not node.is_return and any(old.inputs[s] and not node.input(s) for s in _slots(old)):
                yield node
        elif node.is_return:
            yield from (Use(node, slot) for slot in range(node.input_count))
        elif not node.is_op("Constant"):
            twins = self._by_results.get(_result_names(node), ())
            if not any(_is_copy(twin, new) for twin in twins):
                yield node


def node_of(change: Change) -> Node:
    """The node at which a change lies."""
    return change if isinstance(change, Node) else change.node


def _nodes(model: Model) -> Iterator[Node]:
    for scope in (scope for root in model.roots for scope in root.scopes()):
        yield from scope.unordered_nodes
        if scope.outputs:
            yield return_node(scope)


def return_node(scope: Graph) -> Node:
    """The node whose operands are the outputs of `scope`, which has some."""
    users = scope.outputs[0].value.users
    return next(node for node in users if node.is_return and node.graph is scope)


def _describe(node: Node) -> _OldNode:
    version = node.signature.schema.since_version if node.signature else None
    settings: Mapping[str, Any] = node.attributes
    if node.bodies:
        settings = {name: item for name, item in settings.items() if not isinstance(item, Graph)}
    operands = tuple(value and (value.constant or value.name) for value in node.inputs)
    return _OldNode((node.op_type, node.domain, version, dict(settings)), node.inputs, operands)


def _result_names(node: Node) -> tuple[str, ...]:
    return tuple(value.name for value in node.results)


def _slots(old: _OldNode) -> range:
    return range(len(old.inputs))


def _same_operand(old: _OldNode, new: _OldNode, slot: int) -> bool:
    """A new value under the old name is no change here, since its own node is one."""
    if slot >= len(old.inputs):
        return False
    before, after = old.operands[slot], new.operands[slot]
    if isinstance(before, Tensor) and isinstance(after, Tensor):
        return before is after or (before.type == after.type and before.digest == after.digest)
    is_renamed = old.inputs[slot] is new.inputs[slot] and type(before) is type(after)
    return before == after or is_renamed


def _is_copy(old: _OldNode, new: _OldNode) -> bool:
    if old.operation != new.operation or len(old.inputs) != len(new.inputs):
        return False
    return all(_same_operand(old, new, slot) for slot in _slots(old))
