"""Hooks that show a run on stderr as it goes."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from onnxpass.errors import printable
from onnxpass.model import Model
from onnxpass.pipeline.result import Hooks, Step
from onnxpass.report.listing import model_text
from onnxpass.report.terminal import console

_QUIET_SECONDS = 1.0


class PrintAfterChange(Hooks):
    """Prints the model after each pass that changed it."""

    def __init__(self) -> None:
        self._printed_at = -1

    def after_pass(self, step: Step, model: Model) -> None:
        if step.changed and model.journal.position != self._printed_at:
            self._printed_at = model.journal.position
            lines = [f"# after {step.text}", *model_text(model).split("\n")]
            print("\n".join(map(printable, lines)), file=sys.stderr)


class _ProgressBar(Hooks):
    def __init__(self, progress: Progress) -> None:
        self._progress, self._task = progress, progress.add_task("starting", total=None)

    def before_pass(self, step: Step, model: Model) -> None:
        self._progress.update(self._task, description=step.name, completed=0)

    def on_progress(self, done: int, total: int) -> None:
        self._progress.update(self._task, completed=done, total=total)

    def on_work(self, label: str, done: int, total: int) -> None:
        self._progress.update(self._task, description=label, completed=done, total=total)

    def before_verification(self) -> None:
        self._progress.update(self._task, description="verifying", completed=0)


@contextlib.contextmanager
def progress_bar() -> Iterator[Hooks]:
    """Hooks for a bar that appears on a terminal once a run has taken a second."""
    terminal = console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    hidden = not terminal.is_terminal
    progress = Progress(*columns, console=terminal, transient=True, disable=hidden)
    timer = threading.Timer(_QUIET_SECONDS, progress.start)
    timer.start()
    try:
        yield _ProgressBar(progress)
    finally:
        timer.cancel()
        timer.join()
        if progress.live.is_started:
            progress.stop()
