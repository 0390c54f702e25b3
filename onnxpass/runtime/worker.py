"""The worker process, in which a runtime can crash, hang or run out of memory without us.

One worker holds all sessions. It starts when first needed, and again after it has died; a session
that died with it is loaded again by its `Runner`. `onnxpass.runtime.server` is the other end.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, cast

from onnxpass.errors import OnnxpassError, RunError, one_line
from onnxpass.runtime.backend import (
    ONNXRUNTIME,
    CrashError,
    EndlessRunError,
    Outputs,
    Runtime,
    backend_address,
    with_absolute_paths,
)

TIME_LIMIT = 600.0
"""The seconds after which any one load or run in the worker is stopped."""

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; import numpy;"
    "from onnxpass.runtime.server import serve; serve()"
)
_LOG_TAIL_BYTES = 300


class Worker:
    """One worker process."""

    def __init__(self) -> None:
        self.closed: list[int] = []
        """The keys of sessions to free before the next request."""
        self._lock, self._parent = threading.Lock(), os.getpid()
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(os.path.abspath, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # numpy's threads would only spin.
            )
        except OSError as error:
            raise RunError(f"cannot start a process for the runtime: {error}") from error
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        atexit.register(self.stop)

    @property
    def is_alive(self) -> bool:
        """Whether it takes requests from this process, which a forked one must not send."""
        return self._parent == os.getpid() and self._process.poll() is None

    def call(self, task: str, seconds: float, method: str, *arguments: Any) -> Any:
        """The result of a method of `Server`. `task` says in messages what the runtime was at."""
        timer = threading.Timer(seconds, self._process.kill)
        timer.daemon = True
        with self._lock:
            closed = [self.closed.pop() for _ in range(len(self.closed))]
            deadline, logged = time.monotonic() + seconds, self._log_size
            timer.start()
            try:
                pickle.dump((closed, method, arguments), self._requests, pickle.HIGHEST_PROTOCOL)
                self._requests.flush()
                reply = pickle.load(self._replies)
            except (OSError, EOFError, pickle.UnpicklingError):
                raise self._failure(task, seconds, deadline, logged) from None
            except BaseException:  # After Ctrl-C, the reply would meet the next request.
                self.stop()
                raise
            finally:
                timer.cancel()
        if isinstance(reply, OnnxpassError):
            raise reply
        return reply

    def stop(self) -> None:
        """End the process, whatever it is doing."""
        atexit.unregister(self.stop)
        if self._parent == os.getpid():
            self._process.kill()
            self._process.wait()
            for file in self._requests, self._replies, self._log:
                with contextlib.suppress(OSError):
                    file.close()

    @property
    def _log_size(self) -> int:
        return os.fstat(self._log.fileno()).st_size

    def _failure(self, task: str, seconds: float, deadline: float, logged: int) -> RunError:
        status = self._process.wait()  # The timer still bounds this.
        self._log.seek(max(logged, self._log_size - _LOG_TAIL_BYTES))
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        self.stop()
        if time.monotonic() >= deadline:
            return EndlessRunError(f"{task} did not end within {seconds:g} s")
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return CrashError(one_line(RunError(": ".join([f"{task} crashed ({cause})", *last_words]))))


class WorkerSession:
    """A model that is loaded in the worker, until this is dropped."""

    _keys = itertools.count()

    def __init__(self, path: Path, settings: Runtime) -> None:
        self._worker, self._key, self._name = start(), next(self._keys), settings.backend
        self._timed_feeds: Mapping[str, Any] | None = None
        self.load_seconds: float = self._worker.call(
            f"loading the model in {self._name}",
            TIME_LIMIT,
            "load",
            self._key,
            backend_address(settings.backend),
            path.absolute(),
            with_absolute_paths(settings),
        )
        weakref.finalize(self, self._worker.closed.append, self._key)

    @property
    def is_alive(self) -> bool:
        """Whether the worker still holds the model."""
        return self._worker.is_alive

    def run(
        self, feeds: Mapping[str, Any], names: Sequence[str], seconds: float, max_bytes: int | None
    ) -> Outputs:
        """The outputs of these names. Raises `RunError`."""
        return cast(Outputs, self._call(seconds, "run", feeds, names, max_bytes))

    def time(self, feeds: Mapping[str, Any], seconds: float, clock: str, *, warm: bool) -> float:
        """The seconds of one run. Feeds are sent once, since copying them empties the caches."""
        is_new, self._timed_feeds = feeds is not self._timed_feeds, feeds
        return float(self._call(2 * seconds, "time", dict(feeds) if is_new else None, clock, warm))

    def _call(self, seconds: float, method: str, *arguments: Any) -> Any:
        task, limit = f"a run in {self._name}", min(seconds, TIME_LIMIT)
        return self._worker.call(task, limit, method, self._key, *arguments)


_worker: Worker | None = None
_isolates_onnxruntime = False


def start() -> Worker:
    """The worker. If it has to be started, this does not wait for it."""
    global _worker
    if _worker is None or not _worker.is_alive:
        if _worker:
            _worker.stop()
        _worker = Worker()
    return _worker


def isolate_onnxruntime() -> None:
    """Have onnxruntime too run in the worker, as the command line does."""
    global _isolates_onnxruntime
    _isolates_onnxruntime = True


def is_isolated(settings: Runtime) -> bool:
    """Whether this runtime runs in the worker."""
    return _isolates_onnxruntime or settings.backend != ONNXRUNTIME


def backend_version(name: str) -> str:
    """The version of a backend's runtime, or "" if it states none.

    Raises:
        MissingRuntimeError: The runtime is not installed.
        UsageError: There is no such backend.
    """
    return str(
        start().call(f"importing {name}", TIME_LIMIT, "version", name, backend_address(name))
    )
