"""Repairing a model by trial: most of what stops a runtime is a bug, which only a run can find.

The model is run. If it fails, bisecting names a node, the target learns to object to all nodes of
that kind, and legalizing rewrites them. This repeats until the model runs or nothing is rewritten.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxpass import Builder, Context, Feeds, Model, Node, Target, op, rule
from onnxpass_passes.legalize.target import legalize
from onnxpass_passes.targets.bisection import Bisection, Culprit
from onnxpass_passes.targets.trial import Failure, RuntimeTrial
from onnxpass_passes.targets.workarounds import barrier

_MOST_ROUNDS = 16


@dataclass(frozen=True)
class Repair:
    """How far a repair got."""

    target: Target
    """The target, with all that it has learnt to object to."""
    repaired: Sequence[Culprit]
    """The nodes at which the runtime failed, and which were rewritten."""
    failure: Failure | None = None
    culprit: Culprit | None = None


def repair(
    model: Model, context: Context, target: Target, trial: RuntimeTrial, feeds: Sequence[Feeds]
) -> Repair:
    """Legalize `model`, and go on until it runs right on `feeds` or cannot be helped."""
    legalize(model, context, target)
    repaired: list[Culprit] = []
    first_new = next(model.ids)
    while failure := trial.failure(model, feeds):
        context.progress(f"looking for what fails in {target.name}", len(repaired), _MOST_ROUNDS)
        culprit = Bisection(model, trial, failure).culprit()
        if culprit is None or len(repaired) == _MOST_ROUNDS:
            return Repair(target, repaired, failure, culprit)
        wiser, start = _objecting_to(culprit, target), model.checkpoint()
        legalize(model, context, wiser)
        if culprit.node.alive:
            start.rollback()
            # A node that a repair has built means nothing to the user, unlike the one it replaced.
            known = [each for each in (*repaired, culprit) if each.node.id < first_new]
            return Repair(target, repaired, failure, known[-1] if known else culprit)
        target = wiser
        repaired.append(culprit)
    return Repair(target, repaired)


def _objecting_to(culprit: Culprit, target: Target) -> Target:
    """`target`, which now also objects to nodes like the culprit."""
    in_context = not culprit.fails_alone
    op_type, kind = culprit.node.op_type, _kind(culprit.node, in_context=in_context)

    def is_alike(node: Node) -> bool:
        return node.op_type == op_type and _kind(node, in_context=in_context) == kind

    @rule(op.any, since_opset=8)
    def separate_from_operands(b: Builder, root: Node) -> Node | None:
        """The node is right by itself, so keep the runtime from fusing it with those before it."""
        if root.bodies or not is_alike(root):
            return None
        is_computed = [
            v and v.producer and not v.constant and v.dtype.is_float for v in root.inputs
        ]
        pairs = zip(root.inputs, is_computed, strict=True)
        return b.like(root, *(barrier(b, v) if v and computed else v for v, computed in pairs))

    def objections(node: Node) -> str | None:
        return "it failed at a node like this" if is_alike(node) else target.objections(node)

    more = (separate_from_operands,) if in_context else ()
    return replace(target, objections=objections, decompositions=(*target.decompositions, *more))


def _kind(node: Node, *, in_context: bool) -> object:
    """What makes nodes of one op alike to a runtime. In context, the ops before them count too."""
    operands = [v and (v.dtype, v.rank, v.constant is None) for v in node.inputs]
    sources = [v.producer and v.producer.op_type for v in node.operands] if in_context else []
    return node.domain, dict(node.attributes), operands, len(node.results), sources
