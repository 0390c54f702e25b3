"""The worklist driver, which applies rules until none applies any more."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from onnxpass.errors import OnnxpassError, PassError
from onnxpass.ir.graph import Node, Value, remove_if_unused
from onnxpass.ir.types import types_conflict
from onnxpass.model import Model
from onnxpass.rewrite.matcher import Matcher
from onnxpass.rewrite.policy import Policy
from onnxpass.rewrite.rules import Rule

# Rules that need more applications than this are taken to undo each other.
_REWRITES_PER_NODE = 20
_SPARE_REWRITES = 1000
_PROGRESS_STEP = 500
_FEW_USERS = 4


class RuleError(PassError):
    """A rule raised, or built something that cannot stand in for the old value."""

    def __init__(self, rule: str, root: Node, cause: str) -> None:
        super().__init__(f"the rule {rule} failed at {root}: {cause}")
        self.rule = rule


@dataclass(frozen=True)
class Rewrite:
    """A rule application that is about to be made. Old and new nodes are both in the graph."""

    rule: str
    matched: tuple[Node, ...]
    built: tuple[Node, ...]
    replacements: Mapping[Value, Value]


class Observer(Protocol):
    """Who is told what the driver does."""

    def on_rewrite(self, rewrite: Rewrite) -> None: ...
    def on_progress(self, done: int, total: int) -> None: ...


class Driver:
    """Applies a set of rules, in the order given, to every node of a model."""

    def __init__(
        self,
        module: Model,
        rules: Sequence[Rule],
        observer: Observer,
        policy: Policy,
    ) -> None:
        self._policy, self._inference = policy, module.inference
        self._module, self._rules, self._observer = module, rules, observer
        self._by_op: dict[str, list[Rule]] = {}
        self._op_types: set[str] = set()
        """The ops that the model has or has had. Rules that need another one are not tried."""
        self._matcher = Matcher()
        self._fired: list[str] = []
        self._budget = 0

    def run(self, *, once: bool = False) -> None:
        """Sweep until nothing changes, or only `once`."""
        while True:
            nodes, before = list(self._module.walk()), len(self._fired)
            self._note_ops(nodes)
            self._budget = self._budget or _SPARE_REWRITES + _REWRITES_PER_NODE * len(nodes)
            self._sweep(nodes)
            if once or len(self._fired) == before:
                return

    def run_at(self, node: Node) -> None:
        """Apply the first rule that fits at `node`, if any."""
        self._budget = _SPARE_REWRITES
        self._by_op[node.op_type] = self._rooted_at(node.op_type)
        self._visit(node)

    def _note_ops(self, nodes: Iterable[Node]) -> None:
        if new := {node.op_type for node in nodes} - self._op_types:
            self._op_types |= new
            self._by_op.clear()

    def _rooted_at(self, op_type: str) -> list[Rule]:
        return [r for r in self._rules if r.root_ops is None or op_type in r.root_ops]

    def _rules_for(self, node: Node) -> list[Rule]:
        if node.op_type not in self._by_op:
            rooted = self._rooted_at(node.op_type)
            self._by_op[node.op_type] = [r for r in rooted if r._can_occur(self._op_types)]
        return self._by_op[node.op_type]

    def _sweep(self, nodes: list[Node]) -> None:
        # A rewrite may have lifted what an analysis held against another one.
        self._matcher.analyses.clear()
        # Going in graph order means that inference, being lazy, sees each node about once.
        places = {node: place for place, node in enumerate(nodes)}
        heap = [(place, node.id, node) for place, node in enumerate(nodes)]
        queued = set(nodes)
        while heap:
            place, _, node = heapq.heappop(heap)
            queued.remove(node)
            if place % _PROGRESS_STEP == 0:
                self._observer.on_progress(place, len(nodes))
            targets = node.graph.topology.targets
            if not any(map(targets, targets(node))):  # It was removed, or nothing reads it.
                continue
            for neighbour in self._visit(node):
                if neighbour not in queued and not neighbour.is_return:
                    queued.add(neighbour)
                    entry = places.setdefault(neighbour, place), neighbour.id, neighbour
                    heapq.heappush(heap, entry)

    def _visit(self, node: Node) -> list[Node]:
        """Apply the first rule that fits, and return the nodes to look at again."""
        journal, first_new = self._module.journal, next(self._module.ids)
        for rule in self._rules_for(node):
            position = journal.position
            try:
                found = rule.attempt(node, self._matcher)
                if found is None:
                    continue
                made = dict.fromkeys(journal.subjects_since(position))
                built = tuple(item for item in made if isinstance(item, Node))
                rewrite = Rewrite(rule.name, tuple(dict.fromkeys(found[0].nodes)), built, found[1])
                if self._policy.refuses(rewrite.matched, built, rewrite.replacements):
                    journal.rollback(position)
                    continue
                if rule.approximates and not self._policy.may_approximate:
                    raise PassError("it approximates, so it needs an error budget (--max-error)")
                where = repr(node)
                neighbours = self._commit(rewrite, made, first_new)
            except Exception as error:  # A rule is anybody's code.
                journal.rollback(position)
                cause = str(error) if isinstance(error, OnnxpassError) else repr(error)
                raise RuleError(rule.name, node, cause) from error
            journal.mark(rule.name, where, approximates=rule.approximates)
            self._count(rule)
            self._note_ops(built)
            return neighbours
        return []

    def _commit(self, rewrite: Rewrite, made: Iterable[object], first_new: int) -> list[Node]:
        for old, new in rewrite.replacements.items():
            if new.id > first_new and _is_custom(new.producer) and new.shape is None:
                new.declare(old.type)
            if types_conflict(old.type, new.type):
                raise PassError(f"it replaces {old.type} by {new.type}")
        self._observer.on_rewrite(rewrite)
        neighbours = list(rewrite.built)
        built = [v for node in neighbours for v in node.results]
        built += (item for item in made if isinstance(item, Value))
        for old, new in rewrite.replacements.items():
            uses = [use for use in old.uses if use.node.id < first_new]
            if new.id > first_new:
                _inherit(old, new, first_new)
            self._inference.substitute(old, new, uses)
            neighbours += (use.node for use in uses)
        for survivor in remove_if_unused([*built, *rewrite.replacements]):
            # With a reader less, it may now be the inside of a match.
            if survivor.user_count <= _FEW_USERS:
                neighbours += survivor.users
        return neighbours

    def _count(self, rule: Rule) -> None:
        self._fired.append(rule.name)
        if len(self._fired) > self._budget:
            busiest = ", ".join(Counter(self._fired[-_SPARE_REWRITES // 10 :]))
            raise PassError(f"after {self._budget} rewrites these rules still fire: {busiest}")


def _is_custom(node: Node | None) -> bool:
    return node is not None and node.signature is None and not node.graph.module.callee(node)


def _inherit(old: Value, new: Value, first_new: int) -> None:
    """Give a new value, and its node, the names by which users know the old ones."""
    new.name = old.name
    before, after = old.producer, new.producer
    if before and after and after.id > first_new and not after.name:
        after.name, after.doc_string, after.metadata = (
            before.name,
            before.doc_string,
            before.metadata,
        )
