"""Writing a model, streamed and atomically: its one rename is the moment that it changes."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
import re
import secrets
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import Message

from onnxpass.errors import FileError, OnnxpassWarning
from onnxpass.io.external import DataFile
from onnxpass.io.lower import LoweredModel
from onnxpass.io.read import file_format
from onnxpass.ir.tensors import Chunk

# Ends each data file that we write, so that we never remove anybody else's.
_TRAILER = b"\0external data written by onnxpass\0"
_PAGE_BYTES = 4096
_LENGTH_DELIMITED = 2


def write_model(lowered: LoweredModel, path: Path, *, external: bool) -> None:
    """Write a model to `path`, or else leave `path` and its data as they were."""
    data_path, old_data = None, _replaced_data(path)
    try:
        with atomic_file(path) as file:
            if external and lowered.stubs:
                data_path = _unused_data_path(path)
                with atomic_file(data_path) as data_file:
                    write_data(lowered, data_file, data_path.name)
                lowered = LoweredModel(lowered.proto, [])
            _write_proto(lowered, file, file_format(path))
    except BaseException:
        if data_path is not None and not _mentions(path, data_path.name):
            data_path.unlink(missing_ok=True)
        raise
    _remove_unused_data(old_data)


def _replaced_data(path: Path) -> list[Path]:
    """The data files that we wrote for the model now at `path`."""
    pattern = re.compile(re.escape(path.name) + r"(\.\d+)?\.data")
    with contextlib.suppress(OSError):
        named = [file for file in path.parent.iterdir() if pattern.fullmatch(file.name)]
        return [file for file in named if _is_ours(file) and _mentions(path, file.name)]
    return []


def _remove_unused_data(candidates: list[Path]) -> None:
    """Remove those of `candidates` that no file beside them names, such as a copy of the model."""
    for data_path in candidates:
        with contextlib.suppress(OSError):
            others = (file for file in data_path.parent.iterdir() if file.suffix != ".data")
            if not any(_mentions(file, data_path.name) for file in others):
                DataFile.hold_all(data_path)
                data_path.unlink()


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on disk."""
    scratch = path.parent / f".onnxpass-{secrets.token_hex(6)}.tmp"
    try:
        if path.exists() and not path.is_file():
            raise FileError(f"cannot write {path}: it is not a regular file")
        with scratch.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, scratch)
        scratch.replace(path)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def write_data(lowered: LoweredModel, file: BinaryIO, location: str) -> None:
    """Stream the large tensors into `file`, and point the stubs at it."""
    for stub, tensor in lowered.stubs:
        # A runtime can map a tensor that starts on a page.
        file.write(bytes(-file.tell() % (_PAGE_BYTES if tensor.nbytes > 1 << 20 else 64)))
        del stub.external_data[:]
        for key, value in (
            ("location", location),
            ("offset", file.tell()),
            ("length", tensor.nbytes),
        ):
            stub.external_data.add(key=key, value=str(value))
        file.writelines(tensor.chunks())
    file.write(_TRAILER)


def _write_proto(lowered: LoweredModel, file: BinaryIO, form: str) -> None:
    if form == "protobuf":
        file.writelines(_serialized(lowered))
        return
    proto = lowered.fill()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The onnxtxt format is experimental")
        file.write(onnx.serialization.registry.get(form).serialize_proto(proto))
    if form == "onnxtxt":
        message = (
            ".onnxtxt holds no doc strings or metadata below the model's own, and no sparse "
            "tensors; .onnx, .json and .textproto hold everything"
        )
        warnings.warn(message, OnnxpassWarning, stacklevel=2)


def _serialized(lowered: LoweredModel) -> Iterator[Chunk]:
    """The bytes of a model, with the main graph's weights in memory one at a time."""
    model, graph = lowered.proto, lowered.proto.graph
    initializers = list(graph.initializer)
    own = set(map(id, initializers))
    lowered.fill([pair for pair in lowered.stubs if id(pair[0]) not in own])
    weights = {id(stub): tensor for stub, tensor in lowered.stubs}
    entries = []
    for proto in initializers:
        if tensor := weights.get(id(proto)):
            proto.ClearField("external_data")
            proto.ClearField("data_location")
        size = tensor.nbytes if tensor else 0
        head = proto.SerializeToString() + (_field(proto, "raw_data", size) if tensor else b"")
        entries.append((_field(graph, "initializer", len(head) + size) + head, tensor, size))
    graph.ClearField("initializer")
    rest = graph.SerializeToString()
    # Fields go in the order of their numbers, so that a file cut short lacks its opsets.
    after = onnx.ModelProto()
    for descriptor, value in model.ListFields():
        if descriptor.number > model.GRAPH_FIELD_NUMBER:
            getattr(after, descriptor.name).extend(value)
            model.ClearField(descriptor.name)
    model.ClearField("graph")
    yield model.SerializeToString()
    yield _field(model, "graph", len(rest) + sum(len(head) + size for head, _, size in entries))
    yield rest
    for head, tensor, _ in entries:
        yield head
        yield from tensor.chunks() if tensor else ()
    yield after.SerializeToString()


def _field(message: Message, name: str, length: int) -> bytes:
    """What precedes a field of `length` bytes in protobuf's wire format."""
    number = message.DESCRIPTOR.fields_by_name[name].number
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(length)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _unused_data_path(path: Path) -> Path:
    numbered = (f"{path.name}.{number}.data" for number in itertools.count(1))
    paths = map(path.with_name, itertools.chain([f"{path.name}.data"], numbered))
    return next(candidate for candidate in paths if not os.path.lexists(candidate))


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or path.stat().st_size < len(_TRAILER):
        return False
    with path.open("rb") as file:
        file.seek(-len(_TRAILER), os.SEEK_END)
        return file.read() == _TRAILER


def _mentions(path: Path, name: str) -> bool:
    """Whether `path` may be a model that has external data in the file `name`."""
    if not path.is_file() or not 0 < path.stat().st_size <= onnx.checker.MAXIMUM_PROTOBUF:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        may_be_model = data[:1] == b"\x08" or file_format(path) != "protobuf"
        return may_be_model and data.find(os.fsencode(name)) >= 0
