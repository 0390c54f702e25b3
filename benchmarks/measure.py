"""Judging a tool from outside, with onnx and onnxruntime alone."""

import random
import statistics
import subprocess
import time
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort

TOLERANCE = 2e-3
"""Of the largest magnitude in the original's output."""
_FEWEST_ROUNDS = 5
_TOOL_SECONDS = 900


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    peak_mb: float


def cost_of(command):
    """Run a command. GNU time gives its own peak, where a direct child would inherit ours."""
    timed = ["/usr/bin/time", "-f", "\n%U %S %M", "timeout", str(_TOOL_SECONDS), *map(str, command)]
    done = subprocess.run(timed, capture_output=True, text=True, errors="replace", check=True)
    user, system, kilobytes = map(float, done.stderr.splitlines()[-1].split())
    return Cost(user + system, kilobytes * 1024 / 1e6)


def count_nodes(path):
    """The nodes other than Constant, in bodies and functions too."""

    def count(graph):
        bodies = (a.g for node in graph.node for a in node.attribute if a.HasField("g"))
        return sum(node.op_type != "Constant" for node in graph.node) + sum(map(count, bodies))

    model = onnx.load(path, load_external_data=False)
    return sum(map(count, [model.graph, *model.functions]))


def open_session(path, threads=1):
    """A session with the runtime's own optimizations on. 0 threads is the runtime's choice."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # Idle threads of one session would otherwise spin on the cores that the next one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def is_right(path, original, all_feeds):
    """Whether a model runs, and gives the outputs of the session `original`."""
    try:
        session = open_session(path)
        actual = [array for feeds in all_feeds for array in session.run(None, feeds)]
    except Exception:  # onnxruntime's errors share no narrower base class.
        return False
    expected = [array for feeds in all_feeds for array in original.run(None, feeds)]
    return [(a.shape, a.dtype) for a in actual] == [(b.shape, b.dtype) for b in expected] and all(
        np.allclose(a, b, rtol=0, atol=TOLERANCE * np.abs(b).max(initial=0))
        for a, b in zip(actual, expected, strict=True)
    )


def speed_ups(sessions, feeds, seconds, clock):
    """The speed of each later session against the first, from rounds in random order."""
    times = [[] for _ in sessions]
    deadline = time.monotonic() + seconds
    while len(times[0]) < _FEWEST_ROUNDS or time.monotonic() < deadline:
        for index in random.sample(range(len(sessions)), len(sessions)):
            sessions[index].run(None, feeds)  # This brings its weights back into the caches.
            start = clock()
            sessions[index].run(None, feeds)
            times[index].append(clock() - start)
    return [statistics.median(np.divide(times[0], samples).tolist()) for samples in times[1:]]
