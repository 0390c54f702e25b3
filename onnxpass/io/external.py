"""Reading external data, lazily and only from the model's own folder."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import BinaryIO, ClassVar

import onnx

from onnxpass.errors import FileError
from onnxpass.io.read import recognize
from onnxpass.ir.tensors import Extent, Tensor, with_raw_data
from onnxpass.ir.types import DType

_OPEN_FILES_CAN_GO = os.name != "nt"
"""Windows neither removes nor replaces a file that is open."""


class DataFile:
    """A file of weights. It is opened for each read, since a model may have thousands."""

    _in_use: ClassVar[weakref.WeakSet[DataFile]] = weakref.WeakSet()

    def __init__(self, path: Path, model_path: Path) -> None:
        self.path, self.model_path = path, model_path
        status = path.stat()
        self.size = status.st_size
        self._identity = _identity(status)
        self._held: BinaryIO | None = None
        self._lock = threading.Lock()
        self._in_use.add(self)

    def read(self, offset: int, length: int) -> bytes:
        """These bytes of the file as it was when the model was loaded."""
        with self._lock:
            if self._held is not None:
                self._held.seek(offset)
                return self._held.read(length)
        with self._open() as file:
            file.seek(offset)
            return file.read(length)

    @classmethod
    def hold_all(cls, path: Path) -> None:
        """Keep a file that is about to be removed readable for the models loaded from it."""
        identity = file_identity(path)
        for file in list(cls._in_use):
            if file._identity == identity and file._held is None:
                file._held = file._open() if _OPEN_FILES_CAN_GO else file._temporary_copy()
                weakref.finalize(file, file._held.close)

    def _temporary_copy(self) -> BinaryIO:
        copy: BinaryIO = tempfile.TemporaryFile()  # noqa: SIM115
        with self._open() as file:
            shutil.copyfileobj(file, copy)
        return copy

    def _open(self) -> BinaryIO:
        try:
            file = self.path.open("rb")
        except OSError as error:
            raise FileError(f"cannot read the weights in {self.path}: {error.strerror}") from error
        if _identity(os.fstat(file.fileno())) != self._identity:
            file.close()
            raise FileError(f"the weights in {self.path} changed after the model was loaded")
        return file


class TensorReader:
    """Turns the TensorProtos of one model into lazy tensors."""

    def __init__(self, model_path: Path | None) -> None:
        self.model_path = model_path
        self.model_identity = file_identity(model_path) if model_path else None
        self.files: dict[str, DataFile] = {}
        self.inline_bytes = 0
        """The size of the numbers that lie in the model's own file."""
        self._weights: dict[int, tuple[onnx.TensorProto, memoryview]] = {}

    def add_weights(self, weights: Iterable[tuple[onnx.TensorProto, memoryview]]) -> None:
        """Take the `raw_data` that `read_proto` left out of these protos."""
        self._weights.update((id(proto), (proto, data)) for proto, data in weights)

    def __call__(self, proto: onnx.TensorProto) -> Tensor:
        if not 0 < proto.data_type <= max(DType) or any(size < 0 for size in proto.dims):
            raise FileError(f"tensor {proto.name!r} has no valid data type and shape")
        if proto.data_location != onnx.TensorProto.EXTERNAL:
            tensor = self._inline(proto)
            self.inline_bytes += 0 if tensor.dtype is DType.STRING else tensor.nbytes
            return tensor
        entries = {entry.key: entry.value for entry in proto.external_data}
        location, offset = entries.get("location", ""), entries.get("offset", "0")
        if not offset.isdecimal():
            raise FileError(f"tensor {proto.name!r} has the invalid data offset {offset!r}")
        if location not in self.files:
            self.files[location] = self._locate(location, proto.name)
        file = self.files[location]
        tensor = Tensor(proto, Extent(file, int(offset)))
        if entries.get("length", str(tensor.nbytes)) not in (str(tensor.nbytes), "0"):
            raise FileError(
                f"tensor {proto.name!r} states {entries['length']!r} bytes of data, "
                f"but {tensor.type} takes {tensor.nbytes}"
            )
        if int(offset) + tensor.nbytes > file.size:
            if cause := recognize(file.read(0, 4096)):
                raise FileError(f"the weights file {location!r} {cause}")
            raise FileError(
                f"the weights file {location!r} is too short: it has {file.size} bytes, and tensor "
                f"{proto.name!r} ends at {int(offset) + tensor.nbytes}. Was its download cut off?"
            )
        return tensor

    def _inline(self, proto: onnx.TensorProto) -> Tensor:
        if id(proto) in self._weights:
            _, data = self._weights[id(proto)]
            tensor = with_raw_data(proto, data)
            if tensor.dtype is not DType.STRING and tensor.nbytes == len(data):
                return tensor
            proto.raw_data = bytes(data)  # Whoever reads it will say what is wrong.
        return Tensor(proto)

    def _locate(self, location: str, tensor: str) -> DataFile:
        subject = f"tensor {tensor!r} has its data in {location!r}"
        if self.model_path is None:
            raise FileError(
                f"{subject}. Load the model by its path, so that the file can be found."
            )
        if PurePosixPath(location).is_absolute() or PureWindowsPath(location).anchor:
            raise FileError(f"{subject}, an absolute path. It must be relative to the model.")
        if ".." in PureWindowsPath(location).parts:
            raise FileError(f"{subject}, which leaves the model's folder through '..'")
        path = self.model_path.parent / location
        if "\0" in location or not path.is_file():
            raise FileError(f"{subject}, which is missing from {self.model_path.parent.absolute()}")
        # In the Hugging Face cache both are links, and their targets share a folder.
        folders = self.model_path.parent.resolve(), self.model_path.resolve().parent
        if not any(map(path.resolve().is_relative_to, folders)):
            raise FileError(f"{subject}, a link that leads out of the model's folder")
        return DataFile(path.resolve(), self.model_path)


def file_identity(path: Path) -> tuple[int, int, int] | None:
    """What differs once the file at `path` has been changed or replaced."""
    try:
        return _identity(path.stat())
    except (OSError, ValueError):
        return None


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
