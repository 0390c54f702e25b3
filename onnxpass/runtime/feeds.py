"""Feeds: reading them, and checking them against a model's inputs."""

from __future__ import annotations

import functools
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeAlias, overload

import numpy as np

from onnxpass import dims
from onnxpass.errors import FileError, UsageError, did_you_mean
from onnxpass.ir.types import DType, TensorType, Type
from onnxpass.runtime import feed_files

Feeds: TypeAlias = Mapping[str, Any]
"""Arrays by input name. A sequence is a list of arrays."""

FeedSource: TypeAlias = Feeds | str | os.PathLike[str]
"""Feeds, or the path of a file or folder that holds some."""

_Reader: TypeAlias = Callable[[], Feeds]


@dataclass(frozen=True)
class ValueInfo:
    """The name and the declared type of an input or output of a model."""

    name: str
    type: Type | None
    has_default: bool = False


def load_feeds(
    sources: FeedSource | Iterable[FeedSource], inputs: Sequence[ValueInfo] = ()
) -> Sequence[Feeds]:
    """Sets of feeds that are read when asked for, as often as wanted, and not kept in memory.

    Args:
        sources: One source or any iterable of them. A source is a mapping from input names to
            arrays, an .npz or .npy file, a folder of those, one of onnx's `test_data_set_N`
            folders, or their parent. What an iterator yields is kept in a temporary file.
        inputs: The model's inputs, which name the arrays that come without a name.

    Raises:
        UsageError: A source is of no such kind or, as a `FileError`, cannot be read. What is
            wrong inside a file or an iterator shows only when that set is asked for.
    """
    types = {info.name: info.type for info in inputs}
    required = [info.name for info in inputs if not info.has_default]
    readers = _readers(sources, feed_files.Interface(types, required), _Spool())
    return _LazyFeeds(readers)


class _LazyFeeds(Sequence[Feeds]):
    """Holds, for each set of feeds that has been reached, only the function that reads it."""

    def __init__(self, readers: Iterable[_Reader]) -> None:
        self._reached: list[_Reader] = []
        self._remaining = iter(readers)
        self._failure: Exception | None = None

    def readers(self) -> Iterator[_Reader]:
        index = 0
        while self._has(index):
            yield self._reached[index]
            index += 1

    def _has(self, index: int) -> bool:
        while len(self._reached) <= index:
            if self._failure:  # An iterator that has raised would seem to have ended.
                raise self._failure
            try:
                self._reached.append(next(self._remaining))
            except StopIteration:
                return False
            except Exception as error:
                self._failure = error
                raise
        return True

    def __iter__(self) -> Iterator[Feeds]:
        return (read() for read in self.readers())

    def __bool__(self) -> bool:
        return self._has(0)

    def __len__(self) -> int:
        while self._has(len(self._reached)):
            pass
        return len(self._reached)

    @overload
    def __getitem__(self, index: int) -> Feeds: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Feeds]: ...
    def __getitem__(self, index: int | slice) -> Feeds | Sequence[Feeds]:
        if isinstance(index, slice):
            ends = (index.start or 0, index.stop, index.step or 1)
            counts_from_front = all(end is not None and end >= 0 for end in ends)
            self._has(index.stop - 1 if counts_from_front else len(self))
            return _LazyFeeds(self._reached[index])
        self._has(index if index >= 0 else len(self))
        return self._reached[index]()


class _Spool:
    """A nameless temporary file for what an iterator yields only once."""

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(prefix="onnxpass-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def store(self, feeds: Feeds) -> _Reader:
        try:
            offset = self._file.seek(0, os.SEEK_END)
            pickle.dump(dict(feeds), self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise FileError(f"cannot keep the feeds in {folder}: {error.strerror}") from error
        return functools.partial(self._load, offset)

    def _load(self, offset: int) -> Feeds:
        self._file.seek(offset)
        feeds: Feeds = pickle.load(self._file)  # Only `store` can have written this file.
        return feeds


def _readers(source: object, interface: feed_files.Interface, spool: _Spool) -> Iterable[_Reader]:
    if isinstance(source, Mapping):
        return [lambda: source]
    if isinstance(source, str | os.PathLike):
        return feed_files.readers(Path(source), interface)
    if isinstance(source, _LazyFeeds):
        return source.readers()
    if isinstance(source, list | tuple):
        parts = [_readers(item, interface, spool) for item in source]  # A bad path fails now.
        return (reader for part in parts for reader in part)
    if isinstance(source, Iterable) and not isinstance(source, bytes | np.ndarray):
        return _drawn(source, interface, spool)
    raise UsageError(
        "feeds are a dict of arrays by input name, the path of a file or folder, or an iterable "
        f"of those, not {type(source).__name__}"
    )


def _drawn(
    items: Iterable[object], interface: feed_files.Interface, spool: _Spool
) -> Iterator[_Reader]:
    for item in items:
        if isinstance(item, Mapping):
            yield spool.store(item)
        else:
            yield from _readers(item, interface, spool)


def misfit(feeds: Feeds, inputs: Sequence[ValueInfo]) -> str | None:
    """Why `feeds` do not suit these inputs, if they do not. A named dim takes any size."""
    names = [info.name for info in inputs]
    for name in feeds:
        if name not in names:
            return f"the model has no input {name!r}.{did_you_mean(str(name), names)}"
    for info in inputs:
        if info.name not in feeds:
            if not info.has_default:
                return f"the input {info.name!r} is missing"
        elif isinstance(info.type, TensorType):
            array = np.asarray(feeds[info.name])
            if not _fits(array, info.type):
                given = f"{array.dtype}{list(array.shape)}"
                return f"the input {info.name!r} takes {info.type}, not {given}"
    return None


def contradicted_dims(samples: Iterable[Feeds], inputs: Sequence[ValueInfo]) -> set[str]:
    """The dim names to which one set of feeds gives two sizes. Sets that misfit are skipped."""
    contradicted: set[str] = set()
    for feeds in samples:
        if misfit(feeds, inputs):
            continue
        sizes: dict[dims.Dim, int] = {}
        for info in inputs:
            if info.name in feeds and isinstance(info.type, TensorType) and info.type.shape:
                for dim, size in zip(info.type.shape, np.shape(feeds[info.name]), strict=True):
                    if sizes.setdefault(dim, size) != size:
                        contradicted |= dims.symbols(dim)
    return contradicted


def _fits(array: np.ndarray[Any, Any], wanted: TensorType) -> bool:
    is_text = wanted.dtype is DType.STRING and array.dtype.kind in "OUS"
    if wanted.dtype and not is_text and array.dtype != wanted.dtype.numpy:
        return False
    if wanted.shape is None:
        return True
    return len(wanted.shape) == array.ndim and all(
        dim == size
        for dim, size in zip(wanted.shape, array.shape, strict=True)
        if isinstance(dim, int)
    )
