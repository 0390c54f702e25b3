"""Time by op, from onnxruntime's profiler."""

from __future__ import annotations

import json
import tempfile
from collections import Counter
from pathlib import Path

from onnxpass.runtime.feeds import Feeds
from onnxpass.runtime.runner import Runner, as_arrays

_RUNS = 8
# The nodes of their bodies are reported too, and must not count twice.
_CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})


def profile_ops(runner: Runner, feeds: Feeds) -> dict[str, float]:
    """The seconds per run of each op, the slowest first. A node counts with its best run."""
    with tempfile.TemporaryDirectory(prefix="onnxpass-") as folder:
        options = runner.runtime.session_options()
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(folder, "profile"))
        session = runner.open_session(options)
        for _ in range(_RUNS):
            session.run(None, as_arrays(feeds))
        trace = Path(session.end_profiling()).read_text(encoding="utf-8", errors="replace")
    runs: list[Counter[tuple[str, str]]] = []
    microseconds: Counter[tuple[str, str]] = Counter()
    for event in json.loads(trace, strict=False):
        if event["name"] == "model_run":
            runs.append(microseconds)
            microseconds = Counter()
        elif event["cat"] == "Node" and event["args"]["op_name"] not in _CONTROL_FLOW:
            microseconds[event["args"]["op_name"], event["name"]] += event["dur"]
    runs = runs or [microseconds]  # A huge model fills the profiler's buffer in its first run.
    totals: Counter[str] = Counter()
    for op, node in runs[0]:
        totals[op] += min(run[op, node] for run in runs)
    return {op: total / 1e6 for op, total in totals.most_common()}
