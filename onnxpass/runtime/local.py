"""onnxruntime in this process, behind the methods of a session in the worker."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxpass.errors import RunError
from onnxpass.runtime.backend import EndlessRunError, Outputs, Runtime
from onnxpass.runtime.backends.onnxruntime import OnnxruntimeSession
from onnxpass.runtime.measure import check_size, time_run


def local_clock(clock: str) -> Callable[[], float]:
    """The cpu clock counts this thread alone, since the caller's program may have others."""
    return time.thread_time if clock == "cpu" else time.perf_counter


class LocalSession:
    """A model that onnxruntime has loaded in this process."""

    is_alive = True

    def __init__(self, source: Path | bytes, settings: Runtime, options: Any = None) -> None:
        start = time.perf_counter()
        self._session = OnnxruntimeSession(source, settings, options)
        self.load_seconds = time.perf_counter() - start
        self.native = self._session.native

    def run(
        self, feeds: Mapping[str, Any], names: Sequence[str], seconds: float, max_bytes: int | None
    ) -> Outputs:
        """The outputs of these names. Raises `RunError`."""
        with self._stopped_after(seconds):
            outputs = self._session.run(feeds)
        wanted = {name: outputs[name] for name in names}
        check_size(wanted, max_bytes)
        return wanted

    def time(self, feeds: Mapping[str, Any], seconds: float, clock: str, *, warm: bool) -> float:
        """The seconds of one run."""
        with self._stopped_after(2 * seconds):
            return time_run(lambda: self._session.run(feeds), local_clock(clock), warm=warm)

    @contextlib.contextmanager
    def _stopped_after(self, seconds: float) -> Iterator[None]:
        if seconds == math.inf:
            yield
            return
        options = self._session.run_options
        timer = threading.Timer(seconds, setattr, (options, "terminate", True))
        timer.start()
        try:
            yield
        except RunError as error:
            if options.terminate:
                raise EndlessRunError(f"a run did not end within {seconds:g} s") from error
            raise
        finally:
            timer.cancel()
            options.terminate = False
