"""Saving a model and its external data so that, at every moment, the two on disk match.

Two files cannot be swapped at once. So where the old `m.onnx` reads `m.onnx.data`, the new data
gets a second name for a moment. Each step is one rename, and a kill may come between any two:

1. the new data becomes `m.onnx.1.data`;
2. a new model that reads that name becomes `m.onnx`;
3. a link to the new data becomes `m.onnx.data`, which nothing reads by now;
4. a new model that reads that name becomes `m.onnx`, and `m.onnx.1.data` goes.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import mmap
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import onnx

from onnxpass.errors import FileError
from onnxpass.io import files
from onnxpass.io.external import DataFile
from onnxpass.io.lower import LoweredModel
from onnxpass.io.read import file_format
from onnxpass.io.serialize import DATA_TRAILER, protobuf_chunks, with_data_in, write_data
from onnxpass.io.text import to_text_format

# Programs go by these suffixes, and would take an ONNX file for a damaged one of their own.
_OTHER_FORMATS = {
    "onnxruntime's own format": ".ort",
    "another runtime's format": ".engine .gguf .mlmodel .mnn .plan .rknn .tflite .trt .xml",
    "a training framework's format": ".ckpt .h5 .keras .pt .pth .safetensors",
    "numpy's format": ".npy .npz",
    "an archive": ".7z .bz2 .gz .tar .tgz .xz .zip",
}


def require_model_path(path: Path) -> None:
    """Refuse a path that a model cannot be saved to."""
    for kind, suffixes in _OTHER_FORMATS.items():
        if path.suffix.lower() in suffixes.split():
            raise FileError(
                f"cannot write {path}: {path.suffix} stands for {kind}. "
                "Use .onnx, .json, .textproto or .onnxtxt."
            )
    files.require_writable(path, model=path)


def data_path(path: Path, number: int = 0) -> Path:
    """Where the weights of the model at `path` go. Numbers serve if that name is taken."""
    return path.with_name(f"{path.name}.{number}.data" if number else f"{path.name}.data")


def write_model(lowered: LoweredModel, path: Path, *, external: bool) -> None:
    """Write a model to `path`, or else leave `path` and its data as they were."""
    require_model_path(path)
    with files.scratch_files(path) as scratch:
        if external and lowered.stubs:
            mode_of = data_path(path) if data_path(path).is_file() else path
            with scratch.create(mode_of) as (data, file):
                write_data(lowered, file)
            with files.folder_lock(path.parent):
                _put_in_place(lowered, data, path, scratch)
        else:
            written = _write_proto(lowered, path, scratch)
            with files.folder_lock(path.parent):
                written.replace(path)
                _remove_unused_data(path)


def _put_in_place(lowered: LoweredModel, data: Path, path: Path, scratch: files.Scratch) -> None:
    """Take the steps in this module's docstring, or only the last two if they are enough."""
    names = (data_path(path, number) for number in itertools.count())
    target = next(name for name in names if _is_replaceable(name, path))
    renames = []
    if _reads(path, target):
        interim = next(name for name in names if not os.path.lexists(name))
        model = _write_proto(with_data_in(lowered, interim.name), path, scratch)
        renames += [(_second_name(data, scratch), interim), (model, path)]
    model = _write_proto(with_data_in(lowered, target.name), path, scratch)
    renames += [(data, target), (model, path)]
    DataFile.hold_all(target)
    try:
        # All is written by now, so a full disk cannot stop this half way.
        for source, destination in renames:
            source.replace(destination)
    finally:
        _remove_unused_data(path)


def _write_proto(lowered: LoweredModel, path: Path, scratch: files.Scratch) -> Path:
    form = file_format(path)
    with scratch.create(mode_of=path) as (written, file):
        if form == "protobuf":
            file.writelines(protobuf_chunks(lowered))
        else:
            file.write(to_text_format(lowered.fill(), form, path))
    return written


def _second_name(data: Path, scratch: files.Scratch) -> Path:
    link = scratch.new_path()
    try:
        link.hardlink_to(data)
    except OSError:  # FAT and some network file systems have no links.
        with scratch.create(mode_of=data) as (link, file), data.open("rb") as source:
            shutil.copyfileobj(source, file)
    return link


def _remove_unused_data(path: Path) -> None:
    """Remove the data that we wrote for earlier models at `path`, or in saves that were killed."""
    pattern = re.compile(re.escape(path.name) + r"(\.\d+)?\.data")
    with contextlib.suppress(OSError):
        for data in [file for file in path.parent.iterdir() if pattern.fullmatch(file.name)]:
            if _is_ours(data) and not _reads(path, data) and _is_replaceable(data, path):
                DataFile.hold_all(data)
                data.unlink()


def _is_replaceable(data: Path, path: Path) -> bool:
    """Whether a save to `path` may take the name `data`: it is free, or serves no other model."""
    if files.read_as(data, model=path):
        return False
    if not os.path.lexists(data):
        return True
    if not (_is_ours(data) or (data.is_file() and _reads(path, data))):
        return False
    return not any(_reads(other, data) for other in _neighbours(path))


def _neighbours(path: Path) -> Iterator[Path]:
    for other in path.parent.iterdir():
        is_scratch = other.name.startswith(files.SCRATCH_PREFIX)
        if other.suffix != ".data" and not is_scratch and not _is_same_entry(other, path):
            yield other


def _is_same_entry(listed: Path, path: Path) -> bool:
    """Whether these are one name, if the file system ignores case. Two links are two models."""
    same_but_for_case = listed.name.casefold() == path.name.casefold()
    return listed == path or (same_but_for_case and path.exists() and listed.samefile(path))


def _is_ours(data: Path) -> bool:
    if data.is_symlink() or not data.is_file() or data.stat().st_size < len(DATA_TRAILER):
        return False
    with data.open("rb") as file:
        file.seek(-len(DATA_TRAILER), os.SEEK_END)
        return file.read() == DATA_TRAILER


def _reads(path: Path, data: Path) -> bool:
    """Whether `path` may be a model that has external data in `data`, which lies beside it."""
    names = data.name, f"./{data.name}"
    is_binary = file_format(path) == "protobuf"
    if is_binary:
        entries = (onnx.StringStringEntryProto(key="location", value=name) for name in names)
        needles = [entry.SerializeToString() for entry in entries]
    else:
        quoted = (
            json.dumps(name, ensure_ascii=escape) for name in names for escape in (False, True)
        )
        needles = [text.encode() for text in quoted]
    try:
        if not path.is_file() or not 0 < path.stat().st_size <= onnx.checker.MAXIMUM_PROTOBUF:
            return False
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            may_be_model = text[:1] == b"\x08" or not is_binary  # The tag of ir_version.
            return may_be_model and any(text.find(needle) >= 0 for needle in needles)
    except (FileNotFoundError, PermissionError):  # It has gone since, or is somebody else's.
        return False
