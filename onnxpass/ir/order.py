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
    return node.operands + [value for body in node.bodies for value in body.captures()]


def sort(nodes: Collection[Node]) -> list[Node]:
    """The nodes of one scope in an order that runs, and otherwise in order of creation."""

    def needs(node: Node) -> list[Node]:
        producers = (value.producer for value in dependencies(node))
        return [producer for producer in producers if producer is not None and producer in nodes]

    return list(postorder(sorted(nodes, key=by_id), needs))


def postorder(starts: Iterable[T], needs: Callable[[T], Iterable[T]]) -> Iterator[T]:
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
                    raise InvalidModelError(f"the graph has a cycle through {needed}")
            else:
                stack.pop()
                finished[item] = True
                yield item
