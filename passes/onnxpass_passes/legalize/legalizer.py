"""Rewriting the nodes that a target objects to, in the manner of MLIR's dialect conversion.

Each decomposition that fits an objected node is tried in turn. The nodes that it builds are
legalized likewise, and if one of them cannot be, the attempt is undone. So for a target without
HardSwish, HardSigmoid or Max:

    HardSwish -> x * HardSigmoid(x) -> x * Max(0, Min(1, x/6 + 1/2)) -> x * Where(...)

A change of type or rank leaves a Cast or a Reshape at its edges, which is objected to as well. It
is let stand, since it goes away once the neighbour has been changed too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from onnxpass import Context, Model, Node, Rule, ops, remove_if_unused
from onnxpass.ops import Trait
from onnxpass_passes.legalize.decompositions import AT_EDGES, LOWERING, RETYPING, SHRINKING

Objection: TypeAlias = Callable[[Node], str | None]
_Attempts: TypeAlias = frozenset[Hashable]


class Legalizer:
    """Tries `rules`, in order, on the nodes that `objection` gives a reason for.

    Those that lower the rank are tried only where a tensor has more than `max_rank` axes.
    """

    def __init__(
        self,
        model: Model,
        context: Context,
        objection: Objection,
        rules: Sequence[Rule],
        max_rank: int | None = None,
    ) -> None:
        self._max_rank = math.inf if max_rank is None else max_rank
        self._model, self._context, self._objection, self._rules = model, context, objection, rules
        self._edges: dict[Node, _Attempts] = {}
        """The Casts and Reshapes that are let stand, with the attempts that led to each."""
        self._needs_kernels = True

    def run(self) -> dict[Node, str]:
        """Rewrite all that can be, and return the nodes that are left with their objections."""
        while True:
            start, left = self._model.checkpoint(), {}
            for node in list(self._model.walk()):
                if node.alive and (reason := self._objection(node)):
                    self._needs_kernels = ops.has_kernel(node)
                    self._legalize(node, self._edges.get(node, frozenset()))
                    left[node] = reason
            if not start.changed:
                return left

    def _legalize(self, node: Node, under_way: _Attempts) -> None:
        """Replace `node` by legal nodes, or change nothing.

        `under_way` holds the attempts that led to `node`. Repeating one would go in circles.
        """
        if not any(value.user_count for value in node.results):
            remove_if_unused(node.results)
            return
        ranks = (len(value.shape) for value in (*node.operands, *node.results) if value.shape)
        is_high = max(ranks, default=0) > self._max_rank
        for rule in (rule for rule in self._rules if is_high or rule not in LOWERING):
            attempt = _attempt(rule, node)
            fits = rule.root_ops is None or node.op_type in rule.root_ops
            if fits and attempt not in under_way and self._try(rule, node, under_way | {attempt}):
                return

    def _try(self, rule: Rule, node: Node, under_way: _Attempts) -> bool:
        start, first_new = self._model.checkpoint(), next(self._model.ids)
        if not self._context.apply([rule], at=node):
            return False

        def built() -> list[Node]:
            return [new for new in start.touched_nodes if new.id > first_new and not new.is_return]

        self._edges |= {new: under_way for new in built() if new.op_type == AT_EDGES.get(rule)}
        for new in built():
            is_final = rule in RETYPING and not new.is_op("Cast")
            if new.alive and not is_final and self._is_refused(new):
                self._legalize(new, under_way)
                # An edge may yet go away with a later node, but nothing else will.
                if new.alive and not _is_edge(new) and rule not in SHRINKING:
                    break
        remaining = (new for new in built() if new not in self._edges)
        if rule in SHRINKING or not any(map(self._is_refused, remaining)):
            return True
        start.rollback()
        return False

    def _is_refused(self, built: Node) -> bool:
        # onnxruntime has to run the result, if it ran the original, to verify it.
        lacks_kernel = self._needs_kernels and not ops.has_kernel(built)
        return lacks_kernel or bool(ops.fault(built) or self._objection(built))


def _attempt(rule: Rule, node: Node) -> Hashable:
    """What may be tried once on the way to a node. One change of type reaches any type."""
    if rule in RETYPING:
        return RETYPING
    return rule if rule in AT_EDGES else (rule, node.op_type)


def _is_edge(node: Node) -> bool:
    return node.is_op("Cast") or ops.has(node, Trait.RESHAPING)
