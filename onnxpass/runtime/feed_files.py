"""The files and folders in which people keep feeds: numpy's, and onnx's test data sets."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnxpass.errors import FileError, one_line
from onnxpass.io.files import input_file
from onnxpass.ir.tensors import Array
from onnxpass.ir.types import OtherType, Type

_USE_SAVEZ = "Write it with numpy.savez(file, name=array, ...)."
_CONTAINERS: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
    "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
    "map_type": (onnx.MapProto, numpy_helper.to_dict),
}


@dataclass(frozen=True)
class Interface:
    """What it takes to name the arrays that a file leaves nameless."""

    types: Mapping[str, Type | None]
    required: Sequence[str]
    """The inputs that have no default, in order."""


def readers(path: Path, interface: Interface) -> list[Callable[[], dict[str, Any]]]:
    """For each set of feeds in a file or folder, a function that reads it."""
    try:
        if not path.is_dir():
            path.stat()
            return [partial(_read_file, _declared(path), interface)]
        entries = sorted(path.iterdir(), key=_natural_order)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    # macOS leaves a hidden "._x.npz" beside each "x.npz" in an archive.
    entries = [entry for entry in entries if not entry.name.startswith(".")]
    if tensors := [entry for entry in entries if re.fullmatch(r"input_\d+\.pb", entry.name)]:
        return [partial(_read_test_data, list(map(_declared, tensors)), interface)]
    if folders := [e for e in entries if e.name.startswith("test_data_set") and e.is_dir()]:
        return [reader for folder in folders for reader in readers(folder, interface)]
    archives = [entry for entry in entries if entry.suffix.lower() == ".npz"]
    arrays = [entry for entry in entries if entry.suffix.lower() == ".npy"]
    named = [_declared(entry) for entry in arrays if entry.stem in interface.types]
    if not archives and len(named) > 1:
        return [lambda: {entry.stem: _read_numpy(entry) for entry in named}]
    if not archives and not arrays:
        raise FileError(
            f"the folder {path} holds no feeds: no .npz or .npy file, no input_0.pb "
            "and no test_data_set_0 folder"
        )
    return [partial(_read_file, _declared(entry), interface) for entry in archives or arrays]


def _declared(path: Path) -> Path:
    """Nothing in this run may write over it, even before it has been read."""
    return input_file(path, "the feeds")


def _natural_order(path: Path) -> list[str | int]:
    """Sorts 2 before 10."""
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def _read_file(path: Path, interface: Interface) -> dict[str, Any]:
    if path.suffix.lower() == ".pb":
        return _read_test_data([path], interface)
    contents = _read_numpy(path)
    if isinstance(contents, dict):
        return contents
    if len(interface.required) != 1:
        wanted = ", ".join(map(repr, interface.required))
        but = f", but the model takes {wanted}" if wanted else ""
        raise FileError(f"{path} holds one array and no input names{but}. {_USE_SAVEZ}")
    return {interface.required[0]: contents}


def _read_numpy(path: Path) -> Array | dict[str, Array]:
    try:
        with path.open("rb") as file:
            contents = np.load(file, allow_pickle=False)
            if isinstance(contents, np.ndarray):
                return _native(contents)
            return {name: _native(np.asarray(array)) for name, array in contents.items()}
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "Object arrays" in str(error):
            cause = "holds a pickled array, which is never loaded. Use numbers or numpy strings."
        elif "pickle" in str(error):
            cause = f"is not an .npz file (if it is a pickle, it is never loaded). {_USE_SAVEZ}"
        else:
            kind = ".npy" if path.suffix.lower() == ".npy" else ".npz"
            cause = f"is not a whole {kind} file: {one_line(error)}"
        raise FileError(f"{path} {cause}") from error


def _native(array: Array) -> Array:
    """onnxruntime would read the bytes of a big-endian array as they lie."""
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _read_test_data(paths: Sequence[Path], interface: Interface) -> dict[str, Any]:
    """Match by name if the files name the inputs, and else by position, as onnx's runner does."""
    order = [*interface.required, *(n for n in interface.types if n not in interface.required)]
    types = [interface.types[name] for name in order] + [None] * len(paths)
    stored = [_read_value(path, kind) for path, kind in zip(paths, types, strict=False)]
    by_name = dict(stored)
    if len(by_name) == len(stored) and all(name in order if order else name for name in by_name):
        return by_name
    if len(stored) > len(order):
        raise FileError(
            f"{paths[0].parent} holds {len(stored)} inputs, but the model takes {len(order)}"
        )
    return {name: value for name, (_, value) in zip(order, stored, strict=False)}


def _read_value(path: Path, declared: Type | None) -> tuple[str, Any]:
    """The name and the value in a serialized tensor, sequence, optional or map."""
    kind = declared.proto.WhichOneof("value") if isinstance(declared, OtherType) else None
    message, convert = _CONTAINERS.get(kind or "", (onnx.TensorProto, numpy_helper.to_array))
    try:
        proto = message.FromString(path.read_bytes())
        if _has_external_data(proto):
            raise FileError(f"{path} keeps its data in another file, which feeds may not do")
        return proto.name, convert(proto)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise FileError(f"{path} is not a whole {message.__name__}: {one_line(error)}") from error


def _has_external_data(message: Any) -> bool:
    if isinstance(message, onnx.TensorProto):
        return message.data_location == onnx.TensorProto.EXTERNAL
    return any(
        _has_external_data(part)
        for field, value in message.ListFields()
        if field.message_type
        for part in (value if isinstance(value, Sequence) else [value])
    )
