"""A model as it was at one moment, in the temporary files from which a runtime loads it.

Most weights outlive many rewrites. So each is written once, and a later snapshot points at the
file of an earlier one for as long as that file lives.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import onnx

from onnxpass.errors import FileError
from onnxpass.io.lower import lower
from onnxpass.ir.module import Module
from onnxpass.ir.tensors import Tensor
from onnxpass.model import Model, lift_model

# A runtime can map a tensor that starts on a page, which is worth the padding for a large one.
_PAGE_BYTES = 4096
_VECTOR_BYTES = 64
_LARGE_BYTES = 1 << 20


class _Folder:
    """The folder of all snapshots. A runtime reads weights only from beside the model."""

    def __init__(self) -> None:
        self.path, self.owner = Path(tempfile.mkdtemp(prefix="onnxpass-")), os.getpid()
        self.numbers = itertools.count()
        self.places: weakref.WeakKeyDictionary[Tensor, tuple[weakref.ref[ScratchFile], int]]
        self.places = weakref.WeakKeyDictionary()
        """The file and offset at which each tensor was written."""
        weakref.finalize(self, _remove, shutil.rmtree, self.path, self.owner)


class ScratchFile:
    """A path in the folder, whose file is removed when this is dropped."""

    def __init__(self, folder: _Folder, suffix: str) -> None:
        self.folder, self.path = folder, folder.path / f"{next(folder.numbers)}{suffix}"
        weakref.finalize(self, _remove, os.unlink, self.path, folder.owner)


def _remove(remover: Callable[[Path], None], path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked process must leave its parent's files.
        with contextlib.suppress(OSError):
            remover(path)


_folders: weakref.WeakValueDictionary[int, _Folder] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Snapshot:
    """A lowered model. Nothing is written before a runtime asks for it."""

    def __init__(self, model: Module) -> None:
        self._lowered = lower(model)
        self.proto, self.names = self._lowered.proto, self._lowered.names
        self.nbytes = self._lowered.nbytes
        self._folder: _Folder | None = None
        self._weight_files: set[ScratchFile] = set()
        self._unplaced = b""
        """The proto from before its weights were pointed at files."""

    @property
    def has_weight_files(self) -> bool:
        """Whether the model can be loaded only from `write`'s file, and not from `serialize`."""
        return bool(self._lowered.stubs)

    def to_model(self) -> Model:
        """A new model that is as this one was, and shares its weights."""
        proto = onnx.ModelProto.FromString(self._unplaced or self.serialize())
        return lift_model(proto, self._lowered.tensor)

    def serialize(self, expose: Sequence[str] = ()) -> bytes:
        """The model without its large weights, and with these tensors as further outputs."""
        graph = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in expose])
        # Parsing two messages in a row merges them, which appends the outputs.
        more = onnx.ModelProto(graph=graph).SerializeToString() if expose else b""
        return bytes(self.proto.SerializeToString() + more)

    def write(self, expose: Sequence[str] = (), *, inline: bool = False) -> ScratchFile:
        """A model file, which is valid while both it and this snapshot live.

        With `inline` it holds its weights if they fit, since not every runtime reads external data.
        """
        with _lock, _writing():
            if self._folder is None:
                folder = _folders[os.getpid()] = _folders.get(os.getpid()) or _Folder()
                self._write_weights(folder)
                self._folder = folder
            file = ScratchFile(self._folder, ".onnx")
            file.path.write_bytes(self.serialize(expose))
            if inline and self.has_weight_files and self.nbytes < onnx.checker.MAXIMUM_PROTOBUF:
                onnx.save(onnx.load(file.path), file.path)
            return file

    def _write_weights(self, folder: _Folder) -> None:
        if not self.has_weight_files:
            return
        self._unplaced = self._unplaced or self.serialize()
        own = ScratchFile(folder, ".data")
        with own.path.open("wb", buffering=_LARGE_BYTES) as stream:
            written: dict[Tensor, tuple[weakref.ref[ScratchFile], int]] = {}
            for stub, tensor in self._lowered.stubs:
                place = written.get(tensor) or folder.places.get(tensor)
                if place is None or (file := place[0]()) is None:
                    alignment = _PAGE_BYTES if tensor.nbytes > _LARGE_BYTES else _VECTOR_BYTES
                    stream.write(bytes(-stream.tell() % alignment))
                    file, place = own, written.setdefault(tensor, (weakref.ref(own), stream.tell()))
                    stream.writelines(tensor.chunks())
                self._weight_files.add(file)
                entries = {"location": file.path.name, "offset": place[1], "length": tensor.nbytes}
                del stub.external_data[:]
                for key, value in entries.items():
                    stub.external_data.add(key=key, value=str(value))
        folder.places.update(written)


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot write to {tempfile.gettempdir()}: {error.strerror}") from error
