"""Feeds: reading them, and checking them against a model's inputs."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from onnxpass import dims
from onnxpass.errors import FileError, did_you_mean, one_line
from onnxpass.ir.types import DType, TensorType, Type

Feeds: TypeAlias = Mapping[str, Any]
"""Arrays by input name. A sequence is a list of arrays."""

FeedSource: TypeAlias = Feeds | str | os.PathLike[str]


@dataclass(frozen=True)
class Port:
    """An input or output of a model."""

    name: str
    type: Type | None
    has_default: bool = False


def load_feeds(sources: FeedSource | Iterable[FeedSource]) -> list[Feeds]:
    """One or more sets of feeds, each a mapping or the path of an .npz file."""
    if isinstance(sources, Mapping | str | os.PathLike):
        sources = [sources]
    return [source if isinstance(source, Mapping) else _read(source) for source in sources]


def _read(path: str | os.PathLike[str]) -> Feeds:
    advice = "Write it with numpy.savez(file, name=array, ...)."
    try:
        archive = np.load(path, allow_pickle=False)
        if isinstance(archive, np.ndarray):
            raise FileError(f"{path} holds one array and no input names. {advice}")
        with archive:
            arrays = {name: np.asarray(array) for name, array in archive.items()}
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        if "Object arrays" in str(error):
            cause = "holds a pickled array, which is never loaded. Use numbers or numpy strings."
        elif "pickle" in str(error):
            cause = f"is not an .npz file (if it is a pickle, it is never loaded). {advice}"
        else:
            cause = f"is not a whole .npz file: {one_line(error)}"
        raise FileError(f"{path} {cause}") from error
    # onnxruntime would read the bytes of a big-endian array as they lie.
    return {name: a.astype(a.dtype.newbyteorder("="), copy=False) for name, a in arrays.items()}


def misfit(feeds: Feeds, inputs: Sequence[Port]) -> str | None:
    """Why `feeds` do not suit these inputs, if they do not."""
    names = [port.name for port in inputs]
    for name in feeds:
        if name not in names:
            return f"the model has no input {name!r}.{did_you_mean(name, names)}"
    sizes: dict[dims.Dim, tuple[int, str]] = {}
    for port in inputs:
        if port.name not in feeds:
            if not port.has_default:
                return f"the input {port.name!r} is missing"
        elif isinstance(port.type, TensorType):
            array = np.asarray(feeds[port.name])
            if problem := _array_misfit(array, port.name, port.type, sizes):
                return problem
    return None


def _array_misfit(
    array: np.ndarray[Any, Any],
    name: str,
    wanted: TensorType,
    sizes: dict[dims.Dim, tuple[int, str]],
) -> str | None:
    problem = f"the input {name!r} takes {wanted}, not {array.dtype}{list(array.shape)}"
    is_text = wanted.dtype is DType.STRING and array.dtype.kind in "OUS"
    if wanted.dtype and not is_text and array.dtype != wanted.dtype.numpy:
        return problem
    if wanted.shape is None:
        return None
    if len(wanted.shape) != array.ndim:
        return problem
    for dim, size in zip(wanted.shape, array.shape, strict=True):
        if isinstance(dim, int):
            if dim != size:
                return problem
        elif (first := sizes.setdefault(dim, (size, name)))[0] != size:
            return f"the dim {str(dim)!r} is {first[0]} in {first[1]!r} but {size} in {name!r}"
    return None
