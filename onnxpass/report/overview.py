"""What `info` found, for the terminal and for notebooks."""

from __future__ import annotations

import itertools
import re
import shlex
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.filesize import decimal

from onnxpass.errors import printable
from onnxpass.inspection.flops import Flops
from onnxpass.inspection.overview import Info, InterfaceEntry
from onnxpass.report.page import table_html
from onnxpass.report.terminal import shortened, table

_MOST_ROWS = 8
_MOST_OPS = 24


def render_info(found: Info, *, everything: bool = False) -> RenderableType:
    """One screen, unless `everything` is asked for."""
    grid = table("", "")
    grid.columns[0].style = "bold"
    for heading, lines in _sections(found, everything=everything).items():
        grid.add_row(heading, "\n".join(map(printable, lines)))
    return Group(grid)


def info_html(found: Info) -> str:
    """The same screen, as a notebook shows it."""
    return table_html(_sections(found).items())


def _sections(found: Info, *, everything: bool = False) -> dict[str, list[str]]:
    """The lines to show under each heading."""
    opsets = ", ".join(f"{domain} {version}" for domain, version in found.opsets.items())
    notes = {"domain": found.domain, "version": found.model_version, "doc": found.doc_string}
    entries = [*((key, text) for key, text in notes.items() if text), *found.metadata.items()]
    ops = [f"{op} {count}" for op, count in found.ops.items()]
    sections = {
        "producer": [found.producer or "not stated"],
        "format": [f"IR version {found.ir_version}; opset {opsets}"],
        "metadata": [f"{k}: {v}" if everything else shortened(f"{k}: {v}") for k, v in entries],
        "inputs": _interface_lines(found.inputs, grouped=not everything),
        "outputs": _interface_lines(found.outputs, grouped=not everything),
        "nodes": [
            f"{sum(found.ops.values()):,}: "
            + ", ".join(ops if everything else _first(ops, _MOST_OPS))
        ],
        "functions": list(found.functions),
        "weights": [
            f"{dtype}: {w.parameters:,} parameters, {decimal(w.bytes)} in {w.tensors:,} tensors"
            for dtype, w in found.weights.items()
        ],
        "FLOPs": _flops_lines(found.flops),
    }
    return {
        heading: lines if everything else _first(lines, _MOST_ROWS)
        for heading, lines in sections.items()
        if lines
    }


def _interface_lines(entries: Sequence[InterfaceEntry], *, grouped: bool) -> list[str]:
    rows = [(e.name, f"{e.type} (has a default)" if e.has_default else e.type) for e in entries]
    if grouped and len(rows) > _MOST_ROWS:
        # A decoder has dozens of cache tensors whose names differ only in a number.
        families: dict[tuple[str, str], list[str]] = {}
        for name, kind in rows:
            families.setdefault((re.sub(r"\d+", "*", name), kind), []).append(name)
        rows = [
            (f"{pattern} ({len(names)})" if len(names) > 1 else names[0], kind)
            for (pattern, kind), names in families.items()
        ]
    width = min(max((len(name) for name, _ in rows), default=0), 32)
    return [f"{name:{width}}  {kind}" for name, kind in rows]


def _flops_lines(flops: Flops) -> list[str]:
    if flops.total is None:
        flags = dict.fromkeys(map(_size_flag, flops.missing))
        return [f"depend on sizes: pass {' '.join(_first(list(flags), _MOST_ROWS))}"]
    largest = itertools.islice(flops.by_op.items(), 3)
    shares = ", ".join(f"{op} {count / flops.total:.0%}" for op, count in largest if count)
    at = [f"{name}{list(shape)}" for name, shape in flops.shapes.items()]
    lines = [f"about {_amount(flops.total)}" + (f" ({shares})" if shares else "")]
    if at:
        lines.append(f"at {', '.join(_first(at, 3))}")
    if left_out := [f"{op} {count}" for op, count in flops.uncounted.items()]:
        lines.append(f"not counted: {', '.join(_first(left_out, _MOST_ROWS))}")
    return lines


def _size_flag(dim: str) -> str:
    if unnamed := re.fullmatch(r"(.*)\[\d+\]", dim):
        return f"--shape {shlex.quote(unnamed[1])}=N,N,..."
    return f"--size {shlex.quote(dim)}=N"


def _amount(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:.2f} {' kMGTP'[power]}" if power else str(count)


def _first(items: list[str], most: int) -> list[str]:
    return items if len(items) <= most + 1 else [*items[:most], f"and {len(items) - most} more"]
