"""Comparing two models, by structure and by value."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, get_args

from rich.console import Group, RenderableType

from onnxpass._version import FORMAT_VERSION
from onnxpass.inspection.difference.alignment import Alignment
from onnxpass.inspection.difference.structure import Change, Kind, structural_changes
from onnxpass.inspection.difference.values import ValueComparison, compare_values
from onnxpass.model import Model, Source, gc_paused, load
from onnxpass.report.terminal import line, shortened
from onnxpass.runtime.compare import Tolerance
from onnxpass.runtime.feeds import FeedSource, load_feeds
from onnxpass.runtime.runner import Runtime

_MOST_OF_A_KIND = 4
_STYLES = {"same": "green", "different": "red", "not compared": "yellow"}


@dataclass(frozen=True)
class Diff:
    """What differs between two models."""

    changes: tuple[Change, ...]
    values: ValueComparison | None
    """None if the models were not run."""

    @property
    def is_different(self) -> bool:
        """Whether anything differs, be it only a name."""
        return bool(self.changes or (self.values and self.values.status == "different"))

    def to_json(self) -> dict[str, Any]:
        """Plain data, as `--json` prints it."""
        return {"format_version": FORMAT_VERSION, "different": self.is_different, **asdict(self)}


def diff(
    old: Source | Model,
    new: Source | Model,
    *,
    feeds: FeedSource | Iterable[FeedSource] = (),
    values: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    custom_ops: Iterable[str | os.PathLike[str]] = (),
) -> Diff:
    """Compare two models. With `values` they are also run, on `feeds` or on generated inputs."""
    given, tolerance = load_feeds(feeds), Tolerance(rtol, atol)
    a, b = (source if isinstance(source, Model) else load(source) for source in (old, new))
    with gc_paused():
        alignment = Alignment(a, b)
        changes = tuple(structural_changes(a, b, alignment))
    runtime = Runtime(custom_ops=tuple(map(str, custom_ops)))
    compared = compare_values(a, b, alignment.values, given, runtime, tolerance) if values else None
    return Diff(changes, compared)


def render_diff(found: Diff, *, everything: bool = False) -> RenderableType:
    """One screen, unless `everything` is asked for."""
    lines = []
    for kind in get_args(Kind):
        changes = [change for change in found.changes if change.kind == kind]
        shown = changes if everything else changes[:_MOST_OF_A_KIND]
        lines += [line(f"{kind}: {c if everything else shortened(str(c), 200)}") for c in shown]
        if hidden := len(changes) - len(shown):
            lines.append(line(f"  and {hidden} more; --all lists them"))
    lines = lines or [line("structure: same", "green")]
    if values := found.values:
        lines.append(line(f"values: {values.status}: {values.detail}", _STYLES[values.status]))
    return Group(*lines)
