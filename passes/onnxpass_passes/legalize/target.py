"""The pass that makes a model legal for a target."""

from __future__ import annotations

import contextlib
import json
from collections import defaultdict
from dataclasses import dataclass

import onnx

from onnxpass import Context, Model, Node, Pass, PassError, Target, Value
from onnxpass_passes.cleanup import InlineFunctions
from onnxpass_passes.common.lookup import dependents, outermost
from onnxpass_passes.legalize.building import fixed
from onnxpass_passes.legalize.decompositions import LIBRARY
from onnxpass_passes.legalize.legalizer import Legalizer
from onnxpass_passes.legalize.opsets.convert import ConvertOpset, is_runnable

_LISTED = 3
"""How many nodes with one objection a message names."""
_RICH_OPSET = 13
"""From this opset on, the ops that decompositions are made of take integers as well."""


@dataclass(frozen=True)
class Legalize(Pass):
    """Rewrite the nodes that a runtime or compiler would refuse into nodes that it takes.

    The model is converted to the nearest opset that the target reads. Then only the nodes that it
    objects to are decomposed. Those that are left are named, with the tensors at which to `cut`.
    Approximations, such as Erf by Tanh, are used only under `--max-error`.
    """

    target: str
    """The name of an installed target, or the path of a .toml profile."""
    partial: bool = False
    """Keep what could be rewritten and warn of the rest, instead of failing."""

    def run(self, model: Model, context: Context) -> None:
        target = Target.find(self.target)
        problems = []
        try:
            reach_opset(model, context, target)
        except PassError as error:
            problems.append(str(error))
        if target.fixed_shapes:
            dynamic = (value for value in model.graph.inputs if fixed(value.shape) is None)
            if names := ", ".join(repr(value.name) for value in dynamic):
                problems.append(f"{target.name} needs fixed shapes. Fix {names} with set_shape.")
        if left := legalize(model, context, target):
            problems.append(describe_left(model, target, left))
        if problems and not self.partial:
            raise PassError("\n".join(problems))
        for problem in problems:
            context.warn(problem)


def reach_opset(model: Model, context: Context, target: Target) -> None:
    """Convert the model to the nearest opset that `target` reads.

    Raises:
        PassError: It cannot be converted. The model is then as it was.
    """
    if not model.opset or model.opset in target.opsets:
        return
    known = range(1, onnx.defs.onnx_opset_version() + 1)
    versions = [version for version in known if version in target.opsets and is_runnable(version)]
    if not versions:
        raise PassError(f"onnxruntime runs none of the opsets that {target.name} reads")
    context.run(ConvertOpset(min(versions, key=lambda version: abs(version - model.opset))))


def legalize(model: Model, context: Context, target: Target) -> dict[Node, str]:
    """Decompose the nodes that `target` objects to, in a model of an opset that it reads.

    Returns:
        The nodes that are left, each with its objection.
    """

    def attempt() -> dict[Node, str]:
        rules = (*target.decompositions, *LIBRARY)
        allowed = [r for r in rules if context.max_error is not None or not r.approximates]
        return Legalizer(model, context, target.objections, allowed, target.max_rank).run()

    # In a function no type is known, neither to the target nor to a decomposition.
    if model.functions and _objects_when_inlined(model, context, target):
        context.run(InlineFunctions())
    left = attempt()
    if left and model.opset < _RICH_OPSET and _RICH_OPSET in target.opsets:
        start = model.checkpoint()
        with contextlib.suppress(PassError):
            context.run(ConvertOpset(_RICH_OPSET))
            if len(fewer := attempt()) < len(left):
                return fewer
        start.rollback()
    return left


def describe_left(model: Model, target: Target, left: dict[Node, str]) -> str:
    """The nodes that `target` still objects to, and how to cut them off, in words."""
    groups = defaultdict(list)
    for node, reason in left.items():
        groups[reason].append(str(node))
    lines = [f"{target.name} refuses what could not be rewritten:"]
    for reason, names in groups.items():
        more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
        lines.append(f"  {', '.join(names[:_LISTED])}{more}: {reason}")
    nodes = {outermost(node) for node in left if node.graph.root is model.graph}
    return "\n".join([*lines, *_advice(model, nodes)])


def _objects_when_inlined(model: Model, context: Context, target: Target) -> bool:
    if any(map(target.objections, model.walk())):
        return True
    with context.tentatively():
        context.run(InlineFunctions())
        return any(map(target.objections, model.walk()))


def _advice(model: Model, refused: set[Node]) -> list[str]:
    """The larger of the parts before and after all of `refused`, as a `cut`."""
    nodes, after, before = model.graph.nodes, dependents(refused), set(refused)
    for node in reversed(nodes):
        if node in before:
            before.update(filter(None, (value.producer for value in node.dependencies)))
    computed = _computed_from_inputs(model)
    head = [node for node in nodes if node not in after and computed.issuperset(node.results)]
    tail = [node for node in nodes if node not in before and computed.issuperset(node.results)]
    if head and len(head) >= len(tail):
        names = {output.value: output.name for output in model.graph.outputs}
        ends = [
            names.get(value, value.name)
            for node in head
            for value in node.results
            if value in names or any(outermost(user) in after for user in value.users)
        ]
        cut = f"cut(outputs={json.dumps(ends)})"
        return [f"To keep the part before them, {len(head)} of {len(nodes)} nodes: {cut}"]
    read = dict.fromkeys(value for node in tail for value in node.dependencies)
    starts = [value.name for value in read if value.producer in before and value in computed]
    if not starts:
        return []
    kept = [o.name for o in model.graph.outputs if o.value.producer not in before]
    outputs = f", outputs={json.dumps(kept)}" if len(kept) < len(model.graph.outputs) else ""
    cut = f"cut(inputs={json.dumps(starts)}{outputs})"
    return [f"To keep the part after them, {len(tail)} of {len(nodes)} nodes: {cut}"]


def _computed_from_inputs(model: Model) -> set[Value]:
    return {item for item in dependents(model.graph.inputs) if isinstance(item, Value)}
