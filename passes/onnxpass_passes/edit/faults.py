"""Finding the nodes that an edit would leave unable to run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from onnxpass import Model, Node, PassError, Value, ops
from onnxpass_passes.common.lookup import dependents


@contextlib.contextmanager
def readers_checked(model: Model, changed: Iterable[Value | Node], advice: str) -> Iterator[None]:
    """Refuse, on leaving, if a node that depends on these values has been broken meanwhile."""
    affected = dependents(changed)
    sound = [node for node in model.walk() if node in affected and not ops.fault(node)]
    yield
    for node in sound:
        if node.alive and (problem := ops.fault(node)):
            given = " and ".join(str(value.type) for value in node.operands)
            raise PassError(f"{node} would get {given}, which it cannot take: {problem}. {advice}")
