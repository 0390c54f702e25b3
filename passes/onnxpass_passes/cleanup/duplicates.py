"""Keeping one of several equal constants or computations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from onnxpass import (
    Builder,
    Context,
    DType,
    Graph,
    Model,
    Node,
    Pass,
    Rule,
    Tensor,
    Value,
    op,
    ops,
    remove_if_unused,
    rule,
)
from onnxpass.ops import Trait
from onnxpass_passes.common.keys import operation_key

SMALL_BYTES = 1024
"""Constants up to this size are compared by their data even before they are merged."""


@dataclass(frozen=True)
class EliminateCommonSubexpressions(Pass):
    """Compute once what several nodes compute alike. Random and unknown ops stay apart."""

    @property
    def rules(self) -> list[Rule]:
        """Made anew for each run."""
        return [common_subexpression_rule()]

    def run(self, model: Model, context: Context) -> None:
        context.apply(self.rules)


@dataclass(frozen=True)
class MergeEqualInitializers(Pass):
    """Store once the initializers whose types, shapes and bits are the same."""

    def run(self, model: Model, context: Context) -> None:
        for root in model.roots:
            stored = [v for scope in root.scopes() for v in scope.initializers if v.constant]
            groups = [[value for value in stored if not value.is_output]]
            # Each test costs more than the one before, and few weights get as far as the last.
            for describe in (lambda t: t.type), _first_bytes, (lambda t: t.digest):
                groups = [part for group in groups for part in _alike(group, describe)]
            for group in groups:
                _merge(group)


def common_subexpression_rule() -> Rule:
    """The rule that merges equal nodes. It remembers the nodes, so make it anew for each run."""
    seen: dict[tuple[Graph, Hashable], Node] = {}

    @rule(op.any)
    def merge_common_subexpression(b: Builder, root: Node) -> Node | None:
        """Reuse an equal node of this scope or an outer one."""
        if root.bodies or root.is_op("Constant", "Identity"):
            return None
        key, scope = _computation_key(root), root.graph
        for outer in enclosing_scopes(scope):
            twin = seen.get((outer, key))
            if twin and twin is not root and twin.alive and _computation_key(twin) == key:
                return twin if scope.module.is_deterministic(root) else None
        seen[scope, key] = root
        return None

    return merge_common_subexpression


def enclosing_scopes(graph: Graph) -> list[Graph]:
    """The scopes whose values `graph` can read, from the outermost to itself."""
    return [*enclosing_scopes(graph.parent), graph] if graph.parent else [graph]


def _computation_key(node: Node) -> Hashable:
    operands = [_operand_key(value) for value in node.inputs]
    # Of 0 and -0, which one Max and Min give depends on the order.
    is_symmetric = len(operands) == 2 and not node.is_op("Max", "Min")
    is_symmetric = is_symmetric and ops.has(node, Trait.COMMUTATIVE)
    return operation_key(node), frozenset(operands) if is_symmetric else tuple(operands)


def _operand_key(value: Value | None) -> Hashable:
    tensor = value and value.constant
    return tensor.digest if tensor and tensor.nbytes <= SMALL_BYTES else value


def _alike(values: Iterable[Value], describe: Callable[[Tensor], Hashable]) -> list[list[Value]]:
    groups = defaultdict(list)
    for value in values:
        if tensor := value.constant:
            groups[describe(tensor)].append(value)
    return [group for group in groups.values() if len(group) > 1]


def _first_bytes(tensor: Tensor) -> Hashable:
    length = min(tensor.nbytes, SMALL_BYTES)
    if tensor.dtype is DType.STRING:
        return length
    if tensor.extent:
        return tensor.extent.source.read(tensor.extent.offset, length)
    return bytes(next(tensor.chunks(), b"")[:length])


def _merge(equals: list[Value]) -> None:
    kept = equals[0]
    if not all(value.graph.sees(kept) for value in equals):
        kept = Builder(kept.graph).constant(kept.constant, name=kept.name)
    copies = [value for value in equals if value is not kept]
    for value in copies:
        value.replace_uses(kept)
    remove_if_unused(copies)
