"""When Python's cycle collector runs. It counts objects and not bytes, which suits models badly.

It scans a growing graph again and again, and yet lets a dozen dropped models with large weights
pile up. So it is paused while a graph is built, and called when a model is dropped.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
from collections.abc import Iterator

# Beside loading this much, a full run of the collector costs little.
_HEAVY_BYTES = 1 << 20
_collects = True


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Stop the collector for a while."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def collect(weight_bytes: int) -> None:
    """Free a model that has just been dropped. For a light one, only young objects are scanned."""
    if _collects:
        gc.collect(2 if weight_bytes >= _HEAVY_BYTES else 1)


def never_collect() -> None:
    """Turn the collector off for good, in a process that ends with its one command."""
    global _collects
    _collects = False
    gc.disable()
    atexit.register(gc.freeze)
