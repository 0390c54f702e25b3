"""The one way to write a file: atomically, and never over a file that the run reads.

A command, or a call of `run`, is one `guarded` block. Each reader in it names its file with
`input_file`, and each writer goes through `output_file`.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import secrets
import stat
import sys
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from onnxpass.errors import FileError

SCRATCH_PREFIX = ".onnxpass-"
_LOCK_SECONDS = 60


@dataclass(frozen=True)
class _Input:
    role: str
    model: Path | None
    """The model file that this is, or that this holds weights of. Saving there may replace it."""


@dataclass
class _Guard:
    """Both are keyed by each of a file's `_identities`."""

    inputs: dict[Hashable, set[_Input]] = field(default_factory=dict)
    reserved: dict[Hashable, str] = field(default_factory=dict)


_guard: contextvars.ContextVar[_Guard | None] = contextvars.ContextVar("guard", default=None)


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Remember the files that are read inside. A block within another adds to the outer one."""
    token = _guard.set(_guard.get() or _Guard())
    try:
        yield
    finally:
        _guard.reset(token)


def input_file(path: str | os.PathLike[str], role: str = "an input") -> Path:
    """Declare that the run reads a file, so that nothing in the run can write over it.

    Args:
        path: The file. It need not exist.
        role: What to call it in an error, such as "the feeds".

    Returns:
        `path`, for the caller to open.
    """
    _add_input(Path(path), _Input(role, None))
    return Path(path)


def model_file(path: Path, model: Path) -> None:
    """Declare that the run reads `model` or its data, which only a save to `model` may replace."""
    _add_input(path, _Input("a model" if path == model else f"the weights of {model}", model))


def reserve(path: Path, role: str) -> None:
    """Keep `output_file` from a path that the command itself is going to write."""
    if guard := _guard.get():
        for key in _identities(path):
            if guard.reserved.setdefault(key, role) != role:
                raise FileError(f"{guard.reserved[key]} and {role} cannot both go to {path}")


@contextlib.contextmanager
def output_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file for writing bytes. It takes the place of `path` when the block ends well.

    A failure or a kill leaves the earlier file whole. The new one has the earlier one's mode.

    Raises:
        FileError: `path` cannot be written, the run reads it, or the command's result goes there.
    """
    guard = _guard.get() or _Guard()
    for key in _identities(Path(path)):
        if role := guard.reserved.get(key):
            raise FileError(f"cannot write {path}: {role} goes there. Choose another name.")
    with atomic_file(Path(path)) as file:
        yield file


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """As `output_file`, for the command that has reserved `path`."""
    require_writable(path)
    with scratch_files(path) as scratch:
        with scratch.create(mode_of=path) as (written, file):
            yield file
        written.replace(path)


def require_writable(path: Path, *, model: Path | None = None) -> None:
    """Refuse a path that cannot be written, or that the run reads other than as part of `model`."""
    with _naming_errors(path):
        if path.is_dir():
            raise FileError(f"cannot write {path}: it is a folder")
        if path.exists() and not path.is_file():
            raise FileError(f"cannot write {path}: it is not a regular file")
        if not path.parent.is_dir():
            raise FileError(f"cannot write {path}: there is no folder {path.parent}")
    if role := read_as(path, model=model):
        raise FileError(
            f"writing {path} would overwrite {role}, which this run reads. Choose another name."
        )


def read_as(path: Path, *, model: Path | None = None) -> str | None:
    """What the run reads `path` as, unless that is only as a part of the model at `model`."""
    guard, own = _guard.get() or _Guard(), set(_identities(model)) if model else set()
    found = {item for key in _identities(path) for item in guard.inputs.get(key, ())}
    others = (i for i in found if i.model is None or own.isdisjoint(_identities(i.model)))
    return min((item.role for item in others), default=None)


class Scratch:
    """Files in the making, in the folder that they are meant for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.paths: list[Path] = []

    def new_path(self) -> Path:
        """A free name, whose file is removed in the end unless it has been renamed."""
        self.paths.append(self._folder / f"{SCRATCH_PREFIX}{secrets.token_hex(6)}.tmp")
        return self.paths[-1]

    @contextlib.contextmanager
    def create(self, mode_of: Path) -> Iterator[tuple[Path, BinaryIO]]:
        """A new file that is on disk when the block ends, with the mode of another if it exists."""
        path = self.new_path()
        with path.open("xb") as file:
            if mode_of.exists():  # Before any bytes, so that private ones are never readable.
                with contextlib.suppress(PermissionError):  # Not every file system has modes.
                    path.chmod(stat.S_IMODE(mode_of.stat().st_mode))
            yield path, file
            file.flush()
            os.fsync(file.fileno())


@contextlib.contextmanager
def scratch_files(path: Path) -> Iterator[Scratch]:
    """The scratch files for writing `path`. An OSError inside becomes a FileError about it."""
    scratch = Scratch(path.parent)
    try:
        with _naming_errors(path):
            yield scratch
    finally:
        for leftover in scratch.paths:
            with contextlib.suppress(OSError):
                leftover.unlink()


@contextlib.contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """Wait until no other save renames files in `folder`. The lock ends with its process."""
    path, deadline = folder / f"{SCRATCH_PREFIX}lock", time.monotonic() + _LOCK_SECONDS
    while (descriptor := _try_lock(path)) is None:
        if time.monotonic() > deadline:
            raise FileError(f"another save has held {path} for {_LOCK_SECONDS} s")
        time.sleep(0.02)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()
        os.close(descriptor)


if sys.platform == "win32":

    def _try_lock(path: Path) -> int | None:
        try:  # Windows removes such a file when its process ends.
            return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
        except (FileExistsError, PermissionError):  # The second comes while it is being removed.
            return None

else:
    import fcntl

    def _try_lock(path: Path) -> int | None:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file since it was opened here.
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        except (BlockingIOError, FileNotFoundError):
            pass
        except OSError:  # Some network file systems have no locks, and saving must still work.
            return descriptor
        os.close(descriptor)
        return None


@contextlib.contextmanager
def _naming_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error


def _add_input(path: Path, item: _Input) -> None:
    if guard := _guard.get():
        for key in _identities(path):
            guard.inputs.setdefault(key, set()).add(item)


def _identities(path: Path) -> Iterator[Hashable]:
    """Keys that all the names of one file share, through links and in any case."""
    with contextlib.suppress(OSError, ValueError):
        yield os.path.normcase(os.path.realpath(path))
        status = path.stat()
        if status.st_ino:
            yield status.st_dev, status.st_ino
