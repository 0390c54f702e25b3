"""What `check` finds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

FaultKind: TypeAlias = Literal[
    "dangling_name",
    "duplicate_name",
    "cycle",
    "order",
    "weights",
    "dtype",
    "stale_type",
    "invalid",
    "opset",
    "runtime",
    "target",
]

EXPORT_AGAIN = "Repair it where the model was made, or export it again."


@dataclass(frozen=True)
class Fault:
    """One thing that is wrong with a model."""

    kind: FaultKind
    where: str
    """The node, as in "Add 'sum'", or else the tensor or "the model"."""
    problem: str
    fix: str
    severity: Literal["error", "warning"] = "error"
    """A warning is a doubt, or a breach of the standard that onnxruntime tolerates."""

    def __str__(self) -> str:
        return f"{self.where}: {self.problem}"
