"""Rules for If."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from onnxpass import (
    Builder,
    Model,
    Node,
    Replacement,
    TensorType,
    Value,
    op,
    rule,
    types_conflict,
    variables,
)

(condition,) = variables("condition")


@rule(op.If(condition, ...))
def inline_known_branch(b: Builder, root: Node, condition: Value) -> Replacement:
    """Replace an If whose condition is known by the branch that it takes."""
    if condition.elements not in ((0,), (1,)):
        return None
    return b.inline(root.get("then_branch" if condition.elements == (1,) else "else_branch"), [])


@contextlib.contextmanager
def restating_types(model: Model) -> Iterator[None]:
    """Afterwards, correct the stated types that held only for a branch which is gone.

    The branches of an If may differ in shape, and a model may state either one for the result.
    """
    branches = model.op_counts()["If"]
    yield
    if branches and model.op_counts()["If"] < branches:
        model.refresh_annotations(only_stale=True)
        for slot, output in enumerate(model.graph.outputs):
            if output.value.shape is not None and types_conflict(output.type, output.value.type):
                inferred = TensorType(output.value.dtype, output.value.shape)
                model.graph.set_output(slot, replace(output, declared=inferred.to_proto()))
