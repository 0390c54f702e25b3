"""Small drawings of a rewrite, as boxes and lines that the template turns into SVG."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from onnxpass.inspection.formatting import data_text
from onnxpass.ir import order
from onnxpass.ir.graph import Node, Value
from onnxpass.report.terminal import shortened
from onnxpass.rewrite.driver import Rewrite

_MOST_NODES = 10
_WIDTH, _HEIGHT, _GAP = 132, 20, 12


@dataclass(frozen=True)
class Box:
    """A node, or a tensor that the nodes read."""

    x: int
    y: int
    label: str
    title: str
    is_node: bool


@dataclass(frozen=True)
class Drawing:
    """Boxes of one size in rows, and the lines between them."""

    boxes: list[Box]
    lines: list[tuple[int, int, int, int]]
    width: int
    height: int
    box_width: int = _WIDTH
    box_height: int = _HEIGHT


def draw_rewrite(rewrite: Rewrite) -> tuple[Drawing, Drawing]:
    """What goes, and what comes."""
    built = set(rewrite.built)
    olds, news = list(rewrite.replacements)[:3], list(rewrite.replacements.values())[:3]
    kept = {*news, *(value for node in built for value in node.operands)}
    going = set(rewrite.matched) | {value.producer for value in olds if value.producer}
    pending = list(going)
    while pending and len(going) < _MOST_NODES:
        for value in pending.pop().operands:
            if value.producer and value not in kept and going.issuperset(value.users):
                if value.producer not in going:
                    pending.append(value.producer)
                going.add(value.producer)
    return _draw(olds, going), _draw(news, built)


def _draw(ends: list[Value], nodes: Collection[Node]) -> Drawing:
    shown: set[Node] = set()

    def item(value: Value) -> Node | Value:
        node = value.producer
        if (
            node in nodes
            and node
            and (value in ends or not value.constant)
            and len(shown | {node}) <= _MOST_NODES
        ):
            shown.add(node)
            return node
        return value

    sources: dict[Node | Value, list[Node | Value]] = {}

    def needs(vertex: Node | Value) -> list[Node | Value]:
        operands = vertex.operands[:3] if isinstance(vertex, Node) else []
        return sources.setdefault(vertex, [item(value) for value in operands])

    # Rows are counted from the bottom, so that a constant lies just above its reader.
    vertices = list(order.postorder(map(item, ends), needs))
    heights: dict[Node | Value, int] = defaultdict(int)
    for vertex in reversed(vertices):
        for source in sources[vertex]:
            heights[source] = max(heights[source], heights[vertex] + 1)
    rows = [
        [v for v in vertices if heights[v] == h]
        for h in range(max(heights.values(), default=0), -1, -1)
    ]
    width = max(map(len, rows)) * (_WIDTH + _GAP)
    boxes = {
        vertex: _box(
            vertex,
            (width - len(row) * (_WIDTH + _GAP) + _GAP) // 2 + x * (_WIDTH + _GAP),
            1 + y * (_HEIGHT + _GAP),
        )
        for y, row in enumerate(rows)
        for x, vertex in enumerate(row)
    }
    pairs = ((boxes[source], boxes[vertex]) for vertex in vertices for source in sources[vertex])
    lines = [(a.x + _WIDTH // 2, a.y + _HEIGHT, b.x + _WIDTH // 2, b.y) for a, b in pairs]
    return Drawing(list(boxes.values()), lines, width, len(rows) * (_HEIGHT + _GAP) - _GAP + 2)


def _box(vertex: Node | Value, x: int, y: int) -> Box:
    if isinstance(vertex, Node):
        return Box(x, y, shortened(vertex.op_type, 20), str(vertex), is_node=True)
    if tensor := vertex.constant:
        label = shortened(data_text(tensor) if tensor.size <= 4 else str(tensor.type), 21)
    else:  # Exporters' names differ at their ends.
        label = vertex.name if len(vertex.name) <= 20 else "..." + vertex.name[-17:]
    return Box(x, y, label, f"{vertex.name}: {vertex.type}", is_node=False)
