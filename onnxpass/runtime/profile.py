"""Time by node, from onnxruntime's profiler."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from onnxpass.errors import RunError, one_line
from onnxpass.runtime.backend import ONNXRUNTIME, Runtime

NodeTimes: TypeAlias = dict[tuple[str, str], float]
"""The seconds of one run, by the op and the name of each node."""

# The nodes of their bodies are reported too, and must not count twice.
_CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})


def profile_runs(
    open_session: Callable[[Any], Any], settings: Runtime, feed_sets: Sequence[Mapping[str, Any]]
) -> list[NodeTimes]:
    """Run each of the feeds once, in the session that `open_session` makes from its options."""
    if settings.backend != ONNXRUNTIME:
        raise RunError(f"{settings.backend} gives no profile")
    with tempfile.TemporaryDirectory(prefix="onnxpass-") as folder:
        options = settings.session_options()
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(folder, "profile"))
        session = open_session(options)
        try:
            for feeds in feed_sets:
                session.run(None, feeds)
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise RunError(one_line(error)) from error
        finally:
            path = Path(session.end_profiling())
        trace = path.read_text(encoding="utf-8", errors="replace")
    runs: list[NodeTimes] = [{}]
    for event in json.loads(trace, strict=False):
        if event["name"] == "model_run":
            runs.append({})
        elif event["cat"] == "Node":
            node = event["args"]["op_name"], event["name"].removesuffix("_kernel_time")
            runs[-1][node] = runs[-1].get(node, 0) + event["dur"] / 1e6
    # A huge model fills the profiler's buffer, and the last whole run then stands for the rest.
    whole = runs[:-1] or runs
    return [whole[min(index, len(whole) - 1)] for index in range(len(feed_sets))]


def by_op(runs: Sequence[NodeTimes]) -> dict[str, float]:
    """The seconds per run of each op, the slowest first. A node counts with its best run."""
    totals: dict[str, float] = {}
    for op, name in runs[0]:
        if op not in _CONTROL_FLOW:
            totals[op] = totals.get(op, 0) + min(run.get((op, name), 0) for run in runs)
    return dict(sorted(totals.items(), key=lambda item: -item[1]))
