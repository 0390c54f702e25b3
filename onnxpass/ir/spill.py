"""Where the weights that passes compute lie: in memory up to a budget, then in a temporary file."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from typing import Any

from numpy.typing import NDArray

from onnxpass.errors import FileError

MEMORY_BUDGET = 128 << 20
"""How many bytes of large computed tensors a process holds in memory."""

_LARGE_BYTES = 1 << 20


class SpillFile:
    """A file without a name, which goes when the last tensor in it does."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, array: NDArray[Any]) -> int:
        """Write a contiguous array, and return its offset."""
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            array.tofile(self._file)
            return offset

    def read(self, offset: int, length: int) -> bytes:
        """Bytes that `append` wrote."""
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)


_held: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
_files: weakref.WeakSet[SpillFile] = weakref.WeakSet()


def spill(owner: object, array: NDArray[Any]) -> tuple[SpillFile, int] | None:
    """Write `array` out and say where, or else charge it to the budget while `owner` lives."""
    if array.nbytes < _LARGE_BYTES:
        return None
    if sum(_held.values()) + array.nbytes <= MEMORY_BUDGET:
        _held[owner] = array.nbytes
        return None
    try:
        file = next(iter(_files), None) or SpillFile()
        _files.add(file)
        return file, file.append(array)
    except OSError as error:
        cause = error.strerror or error
        raise FileError(f"cannot write to {tempfile.gettempdir()}: {cause}") from error
