"""What `diff` found, for the terminal."""

from __future__ import annotations

from typing import get_args

from rich.console import Group, RenderableType

from onnxpass.inspection.difference import Diff
from onnxpass.inspection.difference.structure import ChangeKind
from onnxpass.report.terminal import line, shortened

_MOST_OF_A_KIND = 4
_STYLES = {"same": "green", "different": "red", "not compared": "yellow"}


def render_diff(found: Diff, *, everything: bool = False) -> RenderableType:
    """One screen, unless `everything` is asked for."""
    lines = []
    for kind in get_args(ChangeKind):
        changes = [change for change in found.changes if change.kind == kind]
        shown = changes if everything else changes[:_MOST_OF_A_KIND]
        lines += [line(f"{kind}: {c if everything else shortened(str(c), 200)}") for c in shown]
        if hidden := len(changes) - len(shown):
            lines.append(line(f"  and {hidden} more; --all lists them"))
    lines = lines or [line("structure: same", "green")]
    if values := found.values:
        lines.append(line(f"values: {values.status}: {values.detail}", _STYLES[values.status]))
    return Group(*lines)
