"""Terminal output in which text from a model or a user stays text."""

from __future__ import annotations

from rich.console import Console, RenderableType
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Table

from onnxpass.errors import printable


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup. Pass what a model says through `printable` as well."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def line(text: object, style: str = "none") -> RenderableType:
    """One line that is never broken, so that it can be copied and searched."""
    return Segments([Segment(printable(text), Style.parse(style)), Segment.line()])


def table(*headers: str, numeric: tuple[int, ...] = ()) -> Table:
    """A plain table, whose `numeric` columns are aligned right."""
    made = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headers))
    for index, header in enumerate(headers):
        made.add_column(header, justify="right" if index in numeric else "left", overflow="fold")
    return made


def shortened(text: str, most: int = 68) -> str:
    """`text`, cut to a length that suits one line."""
    return text if len(text) <= most else text[: most - 3] + "..."
