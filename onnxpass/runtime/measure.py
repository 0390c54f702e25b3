"""Measuring one run, in whichever process the session lives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from onnxpass.errors import RunError

# A coarse clock may read no time at all, of which there is no ratio.
_TICK = 1e-9
# Beside a run this long, refilling the caches hardly shows.
_LONG_RUN_SECONDS = 0.02


def time_run(run: Callable[[], object], now: Callable[[], float], *, warm: bool) -> float:
    """The seconds of one call of `run`, which follows another unless it is both warm and long.

    The call before refills the caches, which other sessions have emptied.
    """
    start = now()
    run()
    middle = now()
    if warm and middle - start >= _LONG_RUN_SECONDS:
        return middle - start
    run()
    return max(now() - middle, _TICK)


def nbytes(tensors: Any) -> int:
    """The size of an array, or of all arrays in a mapping or a list."""
    if isinstance(tensors, Mapping):
        return sum(map(nbytes, tensors.values()))
    if isinstance(tensors, list):
        return sum(map(nbytes, tensors))
    return int(getattr(tensors, "nbytes", 0))


def check_size(outputs: Mapping[str, Any], max_bytes: int | None) -> None:
    """Raise `RunError` if the outputs are larger than `max_bytes`."""
    if max_bytes is not None and (size := nbytes(outputs)) > max_bytes:
        raise RunError(f"its outputs take {size / 1e6:.0f} MB, which is past the memory limit")
