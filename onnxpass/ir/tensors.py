"""Immutable tensors whose data is read only when somebody asks for it."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import numpy_helper

from onnxpass.errors import FileError, UsageError, one_line
from onnxpass.ir.spill import spill
from onnxpass.ir.types import DType, TensorType

Array: TypeAlias = NDArray[Any]
Chunk: TypeAlias = bytes | memoryview

SMALL_BYTES = 1024
"""Tensors under this size always stay in the model file, where shape inference reads them."""

_CACHED_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 24


class DataSource(Protocol):
    """A file of external data."""

    def read(self, offset: int, length: int) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Extent:
    """Where in a file a tensor's bytes start."""

    source: DataSource
    offset: int


class Tensor:
    """An immutable constant, with a `dtype` and a `shape`. Its data is in memory or in a file.

    Args:
        data: What numpy makes an array of, which is copied; or a TensorProto, which is shared.
        extent: Where the bytes of a TensorProto that holds none lie. It is for the loader.
    """

    def __init__(self, data: ArrayLike | onnx.TensorProto, extent: Extent | None = None) -> None:
        self.extent = extent
        self.proto: onnx.TensorProto | None = None
        self._array: Array | None = None
        self._raw_data: memoryview | None = None
        if isinstance(data, onnx.TensorProto):
            self.proto = data
            self.dtype, self.shape = DType(data.data_type), tuple(data.dims[:])
            return
        array = np.array(data, order="C")
        if array.dtype.kind in "OUS" and not _is_all_text(data):
            raise UsageError(f"a tensor holds only numbers or only text, unlike {data!r:.60}")
        if array.dtype.kind in "US":
            array = array.astype(str).astype(object)
        array.flags.writeable = False
        self.dtype, self.shape = DType.of(array.dtype), array.shape
        is_plain = self.dtype is not DType.STRING and self.dtype.bits >= 8
        if is_plain and (place := spill(self, array)):
            self.extent = Extent(*place)
        else:
            self._array = array

    @property
    def type(self) -> TensorType:
        """The dtype and shape."""
        return TensorType(self.dtype, self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @functools.cached_property
    def nbytes(self) -> int:
        """The size of the data as it is stored."""
        if self.dtype is DType.STRING:
            return sum(map(len, self.to_proto().string_data))
        return (self.size * self.dtype.bits + 7) // 8

    @property
    def array(self) -> Array:
        """The data, read-only. A large stored tensor is read anew each time, so keep the result."""
        if self._array is not None:
            return self._array
        if self.extent and self.dtype.bits >= 8:
            data = self.extent.source.read(self.extent.offset, self.nbytes)
            array = np.frombuffer(data, self.dtype.numpy).reshape(self.shape)
        elif self._raw_data is not None and self.dtype.bits >= 8:
            array = np.frombuffer(self._raw_data, self.dtype.numpy).reshape(self.shape)
            array = array if array.flags.aligned else array.copy()
        else:
            array = _decode(self.to_proto())
        array.flags.writeable = False
        if array.nbytes <= _CACHED_BYTES:
            self._array = array
        return array

    def chunks(self) -> Iterator[bytes | memoryview]:
        """The data in ONNX's raw form, piece by piece. Strings have no such form."""
        if self.extent:
            for start in range(0, self.nbytes, _CHUNK_BYTES):
                length = min(_CHUNK_BYTES, self.nbytes - start)
                yield self.extent.source.read(self.extent.offset + start, length)
        elif self._raw_data is not None:
            yield self._raw_data
        elif self.proto is not None and self.proto.HasField("raw_data"):
            data = self.proto.raw_data
            if len(data) != self.nbytes:
                raise FileError(
                    f"tensor {self.proto.name!r} holds {len(data)} bytes, "
                    f"but {self.type} takes {self.nbytes}"
                )
            yield data
        elif self.dtype.bits >= 8:
            yield self.array.reshape(-1).view(np.uint8).data
        else:
            yield numpy_helper.from_array(self.array).raw_data

    @functools.cached_property
    def digest(self) -> bytes:
        """A hash that two tensors share only if their types, shapes and bits are the same."""
        parts: Iterable[Chunk] = self.chunks()
        if self.dtype is DType.STRING:
            parts = (b"%d:%b" % (len(text), text) for text in self.to_proto().string_data)
        digest = hashlib.sha256(f"{self.type}".encode())
        for part in parts:
            digest.update(part)
        return digest.digest()

    def header(self) -> onnx.TensorProto:
        """A new TensorProto with all but the data."""
        header = onnx.TensorProto(data_type=self.dtype, dims=self.shape)
        if self.proto is not None:
            header.metadata_props.extend(self.proto.metadata_props)
            for field in ("name", "doc_string"):
                if self.proto.HasField(field):
                    setattr(header, field, getattr(self.proto, field))
        return header

    def to_proto(self) -> onnx.TensorProto:
        """A TensorProto that holds the data. It may be shared, so do not change it."""
        if self.proto is None:
            return numpy_helper.from_array(self.array)
        if self.extent is None and self._raw_data is None:
            return self.proto
        proto = self.header()
        proto.raw_data = b"".join(self.chunks())
        return proto

    def __repr__(self) -> str:
        return f"Tensor({self.type})"


def with_raw_data(header: onnx.TensorProto, data: memoryview) -> Tensor:
    """The tensor that `header` would be with this `raw_data`, which is shared and not copied."""
    tensor = Tensor(header)
    tensor._raw_data = data
    return tensor


def _is_all_text(data: ArrayLike) -> bool:
    return all(isinstance(item, str | bytes) for item in np.asarray(data, object).flat)


def _decode(proto: onnx.TensorProto) -> Array:
    if proto.data_type == DType.STRING:
        # numpy_helper passes through a fixed-width array, which drops trailing NULs.
        texts = [text.decode(errors="surrogateescape") for text in proto.string_data]
        return np.array(texts, object).reshape(tuple(proto.dims))
    try:
        return numpy_helper.to_array(proto)
    except (ValueError, TypeError) as error:
        raise FileError(f"tensor {proto.name!r} is damaged: {one_line(error)}") from error
