"""The order of nodes, and what depends on what. Nothing here recurses along a chain."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from onnxpass.errors import InvalidModelError

if TYPE_CHECKING:
    from onnxpass.ir.graph import Node, Value

T = TypeVar("T")
by_id = operator.attrgetter("id")


def dependencies(node: Node) -> list[Value]:
    """A node's operands, and what its bodies capture, even in nodes that are dead."""
    if not node.bodies:
        return node.operands
    return node.operands + [value for body in node.bodies for value in body.captures()]


def sort(nodes: Collection[Node]) -> list[Node]:
    """The nodes of one scope in an order that runs, and otherwise in order of creation."""
    placed: dict[Node, None] = {}

    def needs(node: Node) -> list[Node]:
        return [
            producer
            for value in dependencies(node)
            if (producer := value.producer) and producer not in placed and producer in nodes
        ]

    for node in sorted(nodes, key=by_id):
        if node not in placed:
            for ready in postorder([node], needs) if needs(node) else (node,):
                placed[ready] = None
    return list(placed)


def postorder(
    starts: Iterable[T],
    needs: Callable[[T], Iterable[T]],
    describe_cycle: Callable[[T], str] = "the graph has a cycle through {}".format,
) -> Iterator[T]:
    """`starts` and all that they need, each once and after what it needs."""
    finished: dict[T, bool] = {}
    for start in starts:
        if start in finished:
            continue
        finished[start] = False
        stack = [(start, iter(needs(start)))]
        while stack:
            item, remaining = stack[-1]
            for needed in remaining:
                if needed not in finished:
                    finished[needed] = False
                    stack.append((needed, iter(needs(needed))))
                    break
                if not finished[needed]:
                    raise InvalidModelError(describe_cycle(needed))
            else:
                stack.pop()
                finished[item] = True
                yield item
