"""What the driver asks before it commits a replacement, so that no rule has to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnxpass import ops
from onnxpass.ir.graph import Node, Value

Objection: TypeAlias = Callable[[Node], str | None]
"""Says why a node is not wanted, if it is not."""


@dataclass(frozen=True)
class Policy:
    """Which replacements may be made."""

    objections: Sequence[Objection] = ()
    may_approximate: bool = False
    keeps_bits: bool = False
    """Whether no new arithmetic on floats may be built, since it would round in another way."""

    def refuses(
        self, matched: Sequence[Node], built: Sequence[Node], replaced: Iterable[Value] = ()
    ) -> bool:
        """Whether `built` brings in something unwanted that the old nodes did not have.

        Those are the `matched` ones, and any others that go with the `replaced` values.
        """
        if self.keeps_bits and _arithmetic(built) - _arithmetic(matched):
            return True
        objected = self._objected(built) if self.objections else None
        return bool(objected and objected - self._objected([*matched, *_dropped(replaced)]))

    def _objected(self, nodes: Iterable[Node]) -> set[str]:
        present = (node for node in nodes if node.alive and not node.is_return)
        return {node.op_type for node in present if any(f(node) for f in self.objections)}


def _dropped(replaced: Iterable[Value]) -> list[Node]:
    """The nodes that compute the `replaced` values, and those that only these read."""
    nodes = [value.producer for value in replaced if value.producer]
    for node in nodes:
        private = (value for value in dict.fromkeys(node.operands) if value.user_count == 1)
        nodes += (value.producer for value in private if value.producer)
    return nodes


def _arithmetic(nodes: Iterable[Node]) -> Counter[Hashable]:
    """The ops that compute floats from floats, each with the constants that it uses."""
    found: Counter[Hashable] = Counter()
    for node in nodes:
        floats = [value for value in node.operands if value.dtype.is_float]
        is_float = any(value.dtype.is_float for value in node.results)
        if floats and is_float and not ops.has(node, ops.Trait.MOVING):
            numbers = [item for item in node.attributes.values() if isinstance(item, float)]
            digests = [value.constant.digest for value in floats if value.constant]
            found[(node.op_type, *numbers, *digests)] += 1
    return found
