"""What `check` found, for the terminal."""

from __future__ import annotations

from rich.console import Group, RenderableType

from onnxpass.inspection.faults import Fault
from onnxpass.report.terminal import line

_MOST_OF_A_KIND = 10


def render_faults(faults: list[Fault], *, everything: bool = False) -> RenderableType:
    """Each fault with its fix, but only the first few of a kind unless `everything` is wanted."""
    groups: dict[tuple[str, str], list[Fault]] = {}
    for fault in faults:
        groups.setdefault((fault.severity, fault.kind), []).append(fault)
    lines = []
    for (severity, kind), group in groups.items():
        shown = group if everything else group[:_MOST_OF_A_KIND]
        for fault, following in zip(shown, [*shown[1:], None], strict=True):
            lines.append(line(f"{severity}: {fault}", "red" if severity == "error" else "yellow"))
            if following is None or following.fix != fault.fix:
                lines.append(line(f"  fix: {fault.fix}"))
        if hidden := len(group) - len(shown):
            lines.append(line(f"  and {hidden} more of the kind {kind}; --all lists them"))
    errors = sum(fault.severity == "error" for fault in faults)
    tally = f"errors: {errors}, warnings: {len(faults) - errors}" if faults else "no faults"
    return Group(*lines, line(tally, "bold" if errors else "green"))
