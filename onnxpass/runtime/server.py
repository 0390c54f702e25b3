"""What runs inside the worker process. `onnxpass.runtime.worker` is the other end."""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from onnxpass.errors import OnnxpassError, RunError, one_line
from onnxpass.runtime.backend import LoadError, Outputs, Runtime, Session, import_backend
from onnxpass.runtime.measure import check_size, time_run

MEMORY_SHARE = 0.75
"""The share of the machine's memory that the worker may allocate, where the system can limit it."""

# A runtime may compute on threads of its own, and nothing else happens in this process.
_CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
_NOISE = re.compile(
    r"Stack backtrace:.*"  # tract
    r"|(?:OpenCV\(\S+\) |Exception from |at )\S+\.[ch]pp:\d+:(?: error:)?"  # C++ source places
    r"|\(-2:Unspecified error\)(?: in function 'handleNode'\s+>)?",  # OpenCV
    re.DOTALL,
)


class Server:
    """The sessions, by the keys that the parent gave them. Each public method is a request."""

    def __init__(self) -> None:
        self._sessions: dict[int, Session] = {}
        self._timed_feeds: dict[int, Mapping[str, Any]] = {}

    def version(self, name: str, address: str) -> str:
        """The version of a backend's runtime, or "" if it states none."""
        with _reported_as(LoadError, f"the backend {name} does not start: "):
            return str(getattr(import_backend(name, address), "version", ""))

    def load(self, key: int, address: str, path: Path, settings: Runtime) -> float:
        """Open a session, and return the seconds that the runtime took."""
        with _reported_as(LoadError, f"{settings.backend} cannot load the model: "):
            backend = import_backend(settings.backend, address)
            start = time.perf_counter()
            self._sessions[key] = backend.load(path, settings)
            return time.perf_counter() - start

    def run(
        self, key: int, feeds: Mapping[str, Any], names: Sequence[str], max_bytes: int | None
    ) -> Outputs:
        """The outputs of these names."""
        with _reported_as(RunError):
            outputs = self._sessions[key].run(feeds)
        if missing := [name for name in names if name not in outputs]:
            raise RunError(f"the runtime did not return the output {missing[0]!r}")
        wanted = {name: outputs[name] for name in names}
        check_size(wanted, max_bytes)
        return wanted

    def time(self, key: int, feeds: Mapping[str, Any] | None, clock: str, warm: bool) -> float:
        """The seconds of one run. No feeds stand for those that the session was last timed on."""
        if feeds is not None:
            self._timed_feeds[key] = feeds
        session, arrays = self._sessions[key], self._timed_feeds[key]
        with _reported_as(RunError):
            return time_run(lambda: session.run(arrays), _CLOCKS[clock], warm=warm)

    def close(self, key: int) -> None:
        """Free a session."""
        self._sessions.pop(key, None)
        self._timed_feeds.pop(key, None)


@contextlib.contextmanager
def _reported_as(kind: type[RunError], prefix: str = "") -> Iterator[None]:
    try:
        yield
    except OnnxpassError:
        raise
    except Exception as error:  # A backend is anybody's code.
        raise kind(prefix + _cause(error)) from error


def _cause(error: Exception) -> str:
    """A runtime's message, without what only its own developers could use."""
    return one_line(RunError(_NOISE.sub("", str(error)) or type(error).__name__))


def serve() -> None:
    """Answer pickled requests from stdin on stdout, until the parent closes stdin or dies."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Runtimes print, which must not get among the replies.
    _limit_memory()
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(sys.stdin.buffer, requests), daemon=True).start()
    server = Server()
    while True:
        _answer(server, requests.get(), replies)


def _answer(server: Server, request: tuple[list[int], str, Any], replies: BinaryIO) -> None:
    closed, method, arguments = request
    for key in closed:
        server.close(key)
    try:
        reply = getattr(server, method)(*arguments)
    except OnnxpassError as error:
        reply = error
    pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
    replies.flush()


def _listen(pipe: BinaryIO, requests: queue.SimpleQueue[Any]) -> None:
    """Read on a thread of its own, so that the parent's death ends even a run that hangs."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        os._exit(1)


def _limit_memory() -> None:
    """Have an allocation fail, and so a run, before the machine starts to swap."""
    if sys.platform != "linux":  # Other systems do not enforce such a limit.
        return
    import resource

    limit = int(MEMORY_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or limit < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
