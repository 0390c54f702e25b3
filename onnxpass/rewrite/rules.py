"""Rules: a pattern, and a function that builds the replacement."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from onnxpass.errors import UsageError
from onnxpass.ir.builder import Builder
from onnxpass.ir.graph import Node, Value
from onnxpass.ir.order import dependencies, postorder
from onnxpass.rewrite import screening
from onnxpass.rewrite.matcher import Match, Matcher
from onnxpass.rewrite.patterns import Guarded, Op, Pattern, Var, op

Replacement: TypeAlias = Value | Node | Sequence[Value | None] | Mapping[Value, Value] | None
"""New values for the roots' results: one, a node's, several, or a mapping from old to new."""


RULE_NAMES: set[str] = set()
"""The names of all the rules that have been made."""


class Rule:
    """A rewrite that keeps the values. The `rule` decorator makes one."""

    def __init__(
        self,
        patterns: Sequence[Pattern],
        build: Callable[..., Replacement],
        *,
        since_opset: int = 0,
        shared: bool = False,
        approximates: bool = False,
    ) -> None:
        self.name = build.__name__
        RULE_NAMES.add(self.name)
        self.approximates = approximates
        """Whether the replacement differs by more than rounding."""
        self.__doc__ = inspect.getdoc(build)
        self._patterns, self._build = patterns, build
        self._since_opset, self._shared = since_opset, shared
        self._parameters = list(inspect.signature(build).parameters)[1:]
        named = (
            part for p in patterns for part in p.parts() if isinstance(part, Var | Op | Guarded)
        )
        if unbound := set(self._parameters) - {part.name for part in named} - {"root"}:
            raise UsageError(f"the pattern of rule {self.name} does not bind {min(unbound)!r}")
        self._fits_any_root = (
            type(self) is Rule
            and len(patterns) == 1
            and patterns[0] is op.any
            and not since_opset
            and self._parameters == ["root"]
        )
        self.root_ops = screening.root_ops(patterns[0])
        """The op types at which a match can start, or None for any."""
        self._operand_ops = screening.operand_ops(patterns[0])

    def attempt(self, root: Node, matcher: Matcher) -> tuple[Match, dict[Value, Value]] | None:
        """Build the replacement for the first match at `root` that the function accepts."""
        if (
            self._fits_any_root
            and not matcher.explains
            and not (root.attributes and root.has_references)
        ):
            return self._attempt_anywhere(root)
        if self._operand_ops and not matcher.explains and not _reads(root, self._operand_ops):
            return None
        start = Match({"root": root}, ())
        if root.graph.opsets.get("", 0) < self._since_opset:
            matcher.miss(start, lambda: f"the rule needs opset {self._since_opset}")
            return None
        journal = root.journal
        for match, roots in self._matches(self._patterns, root, start, matcher):
            if not self._shared and len(match.nodes) > 1 and (user := _outside_user(match, roots)):
                matcher.miss(match, lambda: f"{user[0]} is also needed by {user[1]}")
                continue
            position, first_new = journal.position, next(root.graph._module.ids)
            arguments: dict[str, Any] = {
                name: match.bindings.get(name) for name in self._parameters
            }
            replacements = _paired(self._build(Builder(root.graph), **arguments), roots)
            reason: str | None = "the rule's function declines"
            if replacements and not _makes_cycle(replacements, first_new):
                reason = self._objection(replacements, first_new, matcher.analyses)
                if reason is None:
                    return match, replacements
            if journal.position != position:
                journal.rollback(position)
            if matcher.explains:
                done = Match(match.bindings, (*match.nodes, root))
                matcher.miss(done, lambda: f"the pattern matches, but {reason}")  # noqa: B023
        return None

    def _objection(
        self, replacements: Mapping[Value, Value], first_new: int, analyses: dict[Any, Any]
    ) -> str | None:
        """For a subclass: why replacements that are built, with ids past `first_new`, are wrong."""
        return None

    def _attempt_anywhere(self, root: Node) -> tuple[Match, dict[Value, Value]] | None:
        """The same without matching, for a rule that is tried on every node."""
        module = root.graph._module
        position, first_new = module.journal.position, next(module.ids)
        if (result := self._build(Builder(root.graph), root=root)) is not None:
            replacements = _paired(result, [root])
            if replacements and not _makes_cycle(replacements, first_new):
                return Match({}, (root,)), replacements
        if module.journal.position != position:
            module.journal.rollback(position)
        return None

    def _can_occur(self, present: set[str]) -> bool:
        return all(screening.can_occur(pattern, present) for pattern in self._patterns)

    def explain(self, root: Node) -> str:
        """Why this rule does not apply at `root`, going by the match that got furthest."""
        matcher, position = Matcher(explain=True), root.journal.position
        try:
            applies = self.attempt(root, matcher)
        finally:
            root.journal.rollback(position)
        reason = matcher.nearest_miss[1] or "the pattern does not match"
        return (
            f"{self.name} applies at {root}" if applies else f"{self.name} misses {root}: {reason}"
        )

    def _matches(
        self, patterns: Sequence[Pattern], root: Node, start: Match, matcher: Matcher
    ) -> Iterator[tuple[Match, list[Node]]]:
        for match in matcher.value(patterns[0], next(iter(root.results), None), start):
            if len(patterns) == 1:
                yield match, [root]
                continue
            for other in _nodes_after(match, patterns[1]):
                if other.graph is root.graph:
                    for found, roots in self._matches(patterns[1:], other, match, matcher):
                        yield found, [root, *roots]

    def __repr__(self) -> str:
        return f"Rule({self.name})"


def rule(
    *patterns: Pattern, since_opset: int = 0, shared: bool = False, approximates: bool = False
) -> Callable[[Callable[..., Replacement]], Rule]:
    """Turn a function into a rule. It gets a `Builder`, then the pattern's names that it asks for.

    The name `root` is always the node to be replaced. The function returns the new value, or None
    to decline; what it built is then undone.

    Args:
        patterns: What to match. Several, which share a name, match several roots at once, and the
            function then returns a value for each.
        since_opset: The rule does not apply at an older opset.
        shared: Apply even while other nodes need an inner result, which does that work twice.
        approximates: The replacement differs by more than rounding. Such a rule needs the user's
            `max_error`, and is judged by it.
    """
    return functools.partial(
        Rule, patterns, since_opset=since_opset, shared=shared, approximates=approximates
    )


def _reads(node: Node, op_types: frozenset[str]) -> bool:
    """Whether one of these ops computes an operand of `node`."""
    for value in node.inputs:
        if value is not None and (source := value.producer) and source.op_type in op_types:
            return True
    return False


def _nodes_after(match: Match, pattern: Pattern) -> list[Node]:
    """The nodes near enough to what `match` has bound to be the root of `pattern`."""
    frontier = [v for v in match.bindings.values() if isinstance(v, Value) and v.constant is None]
    found: dict[Node, None] = {}
    for _ in (part for part in pattern.parts() if isinstance(part, Op)):
        users = [user for value in frontier for user in value.users if user not in found]
        found.update(dict.fromkeys(users))
        frontier = [value for user in users for value in user.results]
    return [node for node in found if node.results and node not in match.nodes]


def _outside_user(match: Match, roots: list[Node]) -> tuple[Node, object] | None:
    for node in match.nodes:
        if node in roots:
            continue
        if node.graph is not roots[0].graph:
            return node, "an outer scope"
        for value in node.results:
            for user in node.graph.topology.targets(value):
                if user not in match.nodes:
                    return node, user
    return None


def _paired(result: Replacement, roots: list[Node]) -> dict[Value, Value]:
    """Old values with their replacements; empty if a result that is needed would get none."""
    if result is None:
        return {}
    if isinstance(result, Mapping):
        return {old: new for old, new in result.items() if old is not new and old.user_count}
    news = (
        [result]
        if isinstance(result, Value)
        else result.outputs
        if isinstance(result, Node)
        else result
    )
    olds = roots[0].outputs if len(roots) == 1 else [root.output for root in roots]
    pairs = {
        old: new for old, new in zip(olds, news, strict=False) if old and new and old is not new
    }
    needed = (value for root in roots for value in root.results if value.user_count)
    return pairs if all(value in pairs for value in needed) else {}


def _old_sources(value: Value, first_new: int) -> set[Value]:
    """The values from before the rule ran that `value` is made of."""
    made = postorder(
        [value], lambda v: dependencies(v.producer) if v.id > first_new and v.producer else ()
    )
    return {source for source in made if source.id < first_new}


def _makes_cycle(replacements: dict[Value, Value], first_new: int) -> bool:
    """Whether one of several new values is computed from a value that is being replaced."""
    if len(replacements) == 1:
        return False
    graph = next(iter(replacements)).graph
    depth_of = graph.module.inference.depth_of
    sources = ((old, _old_sources(new, first_new)) for old, new in replacements.items())
    if all(depth_of(source) < depth_of(old) for old, found in sources for source in found):
        return False
    shallowest = min(map(depth_of, replacements))
    pending: list[Any] = list(replacements.values())
    seen = set(pending)
    while pending:
        vertex = pending.pop()
        if vertex in replacements:
            return True
        if not isinstance(vertex, Value) or depth_of(vertex) > shallowest:
            unseen = [source for source in graph.topology.sources(vertex) if source not in seen]
            seen.update(unseen)
            pending += unseen
    return False
