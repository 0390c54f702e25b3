"""What a target would refuse, and whether legalizing can rewrite it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

from onnxpass.errors import OnnxpassWarning
from onnxpass.inspection.faults.fault import Fault
from onnxpass.ir.graph import Node
from onnxpass.model import Model
from onnxpass.pipeline.manager import run
from onnxpass.pipeline.registry import registry
from onnxpass.pipeline.targets import Target


def target_faults(model: Model, name: str) -> list[Fault]:
    """Each node that the target of this name or profile objects to. `model` is left as it is."""
    target, rewritten = Target.find(name), model.copy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", OnnxpassWarning)  # What is left is listed below.
        run(rewritten, registry().create("legalize", target=name, partial=True), verify=False)
    can = f"It can be rewritten: run `onnxpass legalize IN -o OUT --target {name}`."
    cannot = "No rewrite is known for it as it stands. Try optimize first, or cut the model here."
    left = {_identity(node) for node in rewritten.walk() if target.objections(node)}
    faults = list(_model_faults(model, target, can if rewritten.opset in target.opsets else cannot))
    for node in model.walk():
        if reason := target.objections(node):
            fix = cannot if _identity(node) in left else can
            faults.append(Fault("target", str(node), f"for {target.name}, {reason}", fix))
    return faults


def _model_faults(model: Model, target: Target, opset_fix: str) -> Iterator[Fault]:
    if model.opset and model.opset not in target.opsets:
        first, last = target.opsets[0], target.opsets[-1]
        limit = f"needs at least {first}" if model.opset < first else f"reads up to {last}"
        problem = f"has opset {model.opset}; {target.name} {limit}"
        yield Fault("target", "the model", problem, opset_fix)
    for value in model.graph.inputs if target.fixed_shapes else ():
        if value.shape is None or not all(isinstance(dim, int) for dim in value.shape):
            problem = f"is {value.type}; {target.name} needs fixed shapes"
            yield Fault("target", f"input {value.name!r}", problem, "Fix its shape with set-shape.")


def _identity(node: Node) -> tuple[str, ...]:
    """What a node keeps through a copy and a change of opset."""
    return node.op_type, *(value.name for value in node.results)
