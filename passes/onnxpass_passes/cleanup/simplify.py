"""All folding and clean-up rules in one worklist."""

from __future__ import annotations

from dataclasses import dataclass

from onnxpass import Context, Model, Pass, Rule, RulePass
from onnxpass_passes.cleanup import (
    algebra,
    broadcasts,
    casts,
    no_ops,
    reshapes,
    sequences,
    shapes,
    slices,
    transposes,
)
from onnxpass_passes.cleanup.branches import restating_types
from onnxpass_passes.cleanup.dead_nodes import EliminateDeadNodes
from onnxpass_passes.cleanup.duplicates import (
    SMALL_BYTES,
    MergeEqualInitializers,
    common_subexpression_rule,
)
from onnxpass_passes.cleanup.folding import folding_rules

_STATELESS_RULES = tuple(
    rule
    for family in (casts, shapes, transposes, reshapes, slices, broadcasts, sequences, algebra)
    for rule in family.RULES
)


@dataclass(frozen=True)
class Simplify(Pass):
    """Fold constants, and remove dead, repeated and needless nodes and shape arithmetic."""

    @property
    def rules(self) -> list[Rule]:
        """Made anew for each run, because some of them remember the nodes that they saw."""
        return [
            *no_ops.RULES,
            *folding_rules(),
            common_subexpression_rule(),
            shapes.equal_shape_value_rule(),
            *_STATELESS_RULES,
        ]

    def run(self, model: Model, context: Context) -> None:
        with restating_types(model):
            self._simplify(model, context)

    def _simplify(self, model: Model, context: Context) -> None:
        rules = self.rules
        context.run(EliminateDeadNodes())
        # Most arithmetic on shapes goes with the Reshape that it serves, and need not be tidied.
        is_busy = context.apply([r for r in rules if r not in shapes.RULES], once=True)
        is_busy |= context.apply(shapes.RULES, once=True)
        while True:
            if is_busy:
                context.apply(rules)
            is_busy = True
            weights = _weight_count(model)
            # This comes late because a shared weight stands in the way of folding.
            context.run(EliminateDeadNodes(), MergeEqualInitializers())
            if _weight_count(model) == weights:
                return


@dataclass(frozen=True)
class EliminateNoOps(RulePass):
    """Remove the nodes that return their input, such as Identity, Dropout and a product with 1."""

    rules = no_ops.RULES


def _weight_count(model: Model) -> int:
    """How many constants are too large for the rules to compare by their data."""
    scopes = (scope for root in model.roots for scope in root.scopes())
    tensors = (value.constant for scope in scopes for value in scope.initializers)
    return sum(tensor.nbytes > SMALL_BYTES for tensor in tensors if tensor)
