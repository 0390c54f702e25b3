"""Element types and the types of values."""

from __future__ import annotations

import enum
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import DTypeLike

from onnxpass import dims
from onnxpass.dims import Dim
from onnxpass.errors import UsageError, did_you_mean

Shape: TypeAlias = tuple[Dim, ...]

# Exporters write these for "dynamic"; two dims that share one need not be equal.
_PLACEHOLDER_NAMES = frozenset({"", "?", "-1", "None", "none", "*"})
_unknown_ids = itertools.count()


class DType(enum.IntEnum):
    """An element type. Its number is ONNX's, so it can be the `to` of a Cast."""

    UNDEFINED = 0
    FLOAT32 = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8
    BOOL = 9
    FLOAT16 = 10
    FLOAT64 = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    FLOAT8E4M3FN = 17
    FLOAT8E4M3FNUZ = 18
    FLOAT8E5M2 = 19
    FLOAT8E5M2FNUZ = 20
    UINT4 = 21
    INT4 = 22
    FLOAT4E2M1 = 23
    FLOAT8E8M0 = 24
    UINT2 = 25
    INT2 = 26
    FLOAT6E2M3 = 27
    FLOAT6E3M2 = 28

    @classmethod
    def of(cls, dtype: int | str | DTypeLike) -> DType:
        """The type with this ONNX number, name ("int32", "float") or numpy dtype.

        Raises:
            UsageError: There is no type of that name.
        """
        if isinstance(dtype, int):
            return cls(dtype)
        if isinstance(dtype, str):
            name = {"FLOAT": "FLOAT32", "DOUBLE": "FLOAT64"}.get(dtype.upper(), dtype.upper())
            if name not in cls.__members__ or name == "UNDEFINED":
                raise UsageError(f"{dtype!r} is not a dtype.{did_you_mean(dtype, map(str, cls))}")
            return cls[name]
        return cls(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """The numpy dtype. Strings are objects, and exotic types come from ml_dtypes."""
        return onnx.helper.tensor_dtype_to_np_dtype(self)

    @functools.cached_property
    def is_float(self) -> bool:
        """Whether this is a real floating-point type of any width."""
        return "FLOAT" in self.name

    @functools.cached_property
    def is_integer(self) -> bool:
        """Whether this is a signed or unsigned integer type. Bool is not."""
        return "INT" in self.name

    @functools.cached_property
    def bits(self) -> int:
        """The width of one stored element."""
        width = re.search(r"\d+", self.name)
        return int(width[0]) if width else self.numpy.itemsize * 8

    def __str__(self) -> str:
        return self.name.lower()


@dataclass(frozen=True, slots=True)
class TensorType:
    """The type of a tensor. A `shape` of None means that even the rank is unknown."""

    dtype: DType
    shape: Shape | None = None

    @classmethod
    def of(
        cls, dtype: int | str | DTypeLike, shape: Sequence[Dim | str | None] | None = None
    ) -> TensorType:
        """A type from plain values, such as `("float32", ["batch", 3, None])`."""
        return cls(DType.of(dtype), None if shape is None else tuple(map(_parse_dim, shape)))

    def to_proto(self, spell: Callable[[Dim], str] | None = None) -> onnx.TypeProto:
        """The ONNX form. `spell` names each symbolic dim; by default, unnamed ones stay blank."""
        proto = onnx.TypeProto()
        proto.tensor_type.elem_type = self.dtype
        if self.shape is not None:
            proto.tensor_type.shape.SetInParent()
            for dim in self.shape:
                entry = proto.tensor_type.shape.dim.add()
                if isinstance(dim, int):
                    entry.dim_value = dim
                elif spell or dims.is_named(dim):
                    entry.dim_param = (spell or str)(dim)
        return proto

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype}[unknown rank]"
        sizes = (str(dim) if dims.is_named(dim) else "?" for dim in self.shape)
        return f"{self.dtype}[{', '.join(sizes)}]"


@dataclass(frozen=True, slots=True)
class OtherType:
    """The type of a sequence, optional, map, sparse tensor or opaque value."""

    proto: onnx.TypeProto

    def to_proto(self) -> onnx.TypeProto:
        """The ONNX form."""
        return self.proto

    def __str__(self) -> str:
        kind = self.proto.WhichOneof("value") or ""
        inner = getattr(self.proto, kind)
        if kind in ("sequence_type", "optional_type"):
            return f"{kind.removesuffix('_type')}({type_from_proto(inner.elem_type)})"
        if kind == "map_type":
            return f"map({DType(inner.key_type)}, {type_from_proto(inner.value_type)})"
        return kind.removesuffix("_type")


Type: TypeAlias = TensorType | OtherType


def type_from_proto(proto: onnx.TypeProto | None, key: str | None = None) -> Type | None:
    """Read an ONNX type. Its unknown dims equal only those read with the same `key`."""
    if proto is None or not proto.WhichOneof("value"):
        return None
    if not proto.HasField("tensor_type"):
        return OtherType(proto)
    tensor = proto.tensor_type
    if not tensor.HasField("shape"):
        return TensorType(DType(tensor.elem_type))
    shape = tuple(
        _parse_dim(
            dim.dim_value if dim.HasField("dim_value") else dim.dim_param, key and f"{key}.{axis}"
        )
        for axis, dim in enumerate(tensor.shape.dim)
    )
    return TensorType(DType(tensor.elem_type), shape)


def types_conflict(a: Type | None, b: Type | None) -> bool:
    """Whether no value can have both types."""
    if a is None or b is None:
        return False
    if isinstance(a, OtherType) or isinstance(b, OtherType):
        return type(a) is not type(b)
    if a.dtype and b.dtype and a.dtype != b.dtype:
        return True
    if a.shape is None or b.shape is None or a.shape == b.shape:
        return False
    return len(a.shape) != len(b.shape) or any(map(dims.known_different, a.shape, b.shape))


def _parse_dim(dim: Dim | str | None, key: str | None = None) -> Dim:
    if isinstance(dim, dims.Sym):
        return dim
    if isinstance(dim, str):
        if dim not in _PLACEHOLDER_NAMES:
            return dims.symbol(dim)
    elif dim is not None and dim >= 0:
        return int(dim)
    return dims.anonymous(key or f"u{next(_unknown_ids)}")
