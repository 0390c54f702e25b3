"""Finding the nodes that an edit would leave unable to run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from onnxpass import Model, Node, PassError, Value, dims
from onnxpass_passes.common.lookup import dependents


def fault(model: Model, node: Node) -> str | None:
    """Why `node` cannot run on the types of its inputs, if that is proven."""
    if problem := model.fault(node):
        return problem
    if node.is_op("Reshape"):
        old, new = node.operands[0].shape, node.output.shape
        if old is not None and new is not None:
            have, want = dims.product(old), dims.product(new)
            if dims.known_different(have, want):
                return f"{have} elements cannot become {want}"
    return None


@contextlib.contextmanager
def readers_checked(model: Model, changed: Iterable[Value | Node], advice: str) -> Iterator[None]:
    """Refuse, on leaving, if a node that depends on these values has been broken meanwhile."""
    affected = dependents(changed)
    sound = [node for node in model.walk() if node in affected and not fault(model, node)]
    yield
    for node in sound:
        if node.alive and (problem := fault(model, node)):
            given = " and ".join(str(value.type) for value in node.operands)
            raise PassError(f"{node} would get {given}, which it cannot take: {problem}. {advice}")
