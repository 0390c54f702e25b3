"""Parsing a model file, and saying what it is when it is not one."""

from __future__ import annotations

import os
import warnings
from pathlib import Path

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from onnxpass.errors import FileError, one_line
from onnxpass.io.wire import without_weights

_TEXT_FORMATS = frozenset({"json", "onnxtxt", "textproto"})
_PARSE_ERRORS = (
    DecodeError,
    json_format.Error,
    text_format.Error,
    onnx.parser.ParseError,
    ValueError,
    RecursionError,
)
MAX_BODY_DEPTH = 30
"""How deep bodies may nest. Protobuf's own limit, which onnxruntime has too, is just above."""
TOO_DEEP = f"nests bodies more than {MAX_BODY_DEPTH} levels deep."
NOT_UTF8 = "is not UTF-8 text. Save it as UTF-8; PowerShell's `>` writes UTF-16."
_CONVERT = "Convert it with `onnxpass convert`."
_EXPORT = "Export it with torch.onnx.export."
_SIGNATURES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull`.",
    b"<!doctype": "is an HTML page, not a model. Download the raw file.",
    b"<html": "is an HTML page, not a model. Download the raw file.",
    b"\x89hdf": f"is a Keras (HDF5) file, not an ONNX model. {_CONVERT}",
    b"\x80\x02": f"is a PyTorch (pickle) file, not an ONNX model. {_EXPORT}",
    b"\x80\x04": "is a Python pickle, not an ONNX model.",
    b"\x80\x05": "is a Python pickle, not an ONNX model.",
    b"\x1f\x8b": "is a gzip archive. Unpack it first.",
    b"bzh": "is a bzip2 archive. Unpack it first.",
    b"\xfd7zxz": "is an xz archive. Unpack it first.",
    b"7z\xbc\xaf": "is a 7-Zip archive. Unpack it first.",
    b"\x93numpy": "is a numpy array, not a model.",
    b"gguf": "is a GGUF file, not an ONNX model.",
}


def file_format(path: Path) -> str:
    """onnx's name for the format that the file's suffix stands for."""
    name = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    return name if name in _TEXT_FORMATS else "protobuf"


def read_proto(path: Path) -> tuple[onnx.ModelProto, list[tuple[onnx.TensorProto, memoryview]]]:
    """Parse a model file, and leave its external data unread.

    Returns:
        The model, and those of its initializers that lack their `raw_data`, each with that data.
    """
    data, form = _read_bytes(path), file_format(path)
    rest, places = without_weights(data) if form == "protobuf" else (data, {})
    proto = parse_proto(rest, str(path), form)
    return proto, [(proto.graph.initializer[index], data[place]) for index, place in places.items()]


def _read_bytes(path: Path) -> memoryview:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > onnx.checker.MAXIMUM_PROTOBUF:
                cause = recognize(file.read(4096)) or "is over 2 GB, which no ONNX file can be."
                raise FileError(f"{path} {cause}")
            return memoryview(file.read())
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error


def parse_proto(data: bytes | memoryview, subject: str, form: str = "protobuf") -> onnx.ModelProto:
    """Parse a model. `subject` names it in an error."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The onnxtxt format is experimental")
            if form == "protobuf":
                proto = onnx.ModelProto.FromString(data)  # type: ignore[arg-type]
            else:
                proto = onnx.load_model_from_string(str(data, "utf-8-sig"), form)
    except _PARSE_ERRORS as error:
        detail = (
            error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        )
        if "depth" in str(detail).lower():
            cause = TOO_DEEP
        elif isinstance(error, UnicodeDecodeError):
            cause = NOT_UTF8
        elif form == "protobuf":
            cause = "is cut short or damaged, or is not an ONNX model."
        else:
            cause = f"is not valid {form}: {one_line(ValueError(detail))}"
        raise FileError(f"{subject} {recognize(bytes(data[:4096])) or cause}") from error
    require_whole(proto, subject, recognize(bytes(data[:4096])))
    return proto


def require_whole(proto: onnx.ModelProto, subject: str, cause: str | None = None) -> None:
    """Refuse what parses, yet is the start of a model, some other message or past a limit."""
    if not proto.HasField("graph"):
        raise FileError(f"{subject} {cause or 'has no graph: it is cut short, or is not a model.'}")
    graphs: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    for _ in range(MAX_BODY_DEPTH + 1):
        attributes = [a for graph in graphs for node in graph.node for a in node.attribute]
        graphs = [a.g for a in attributes if a.HasField("g")]
        graphs += (body for a in attributes for body in a.graphs)
    if graphs:
        raise FileError(f"{subject} {TOO_DEEP}")
    if proto.ir_version < 3:
        raise FileError(f"{subject} has IR version {proto.ir_version}; 3 is the oldest supported.")
    if not proto.opset_import:
        raise FileError(f"{subject} names no opset: it is probably cut short.")


def recognize(head: bytes) -> str | None:
    """What a file that starts with these bytes is, as the rest of a sentence about it."""
    if not head.strip():
        return "is empty."
    if head[4:8] == b"ORTM":
        return (
            "is in onnxruntime's .ort format, which cannot be edited. Use the .onnx it came from."
        )
    if head[4:8] == b"TFL3":
        return "is a TensorFlow Lite file, not an ONNX model."
    if head[257:262] == b"ustar":
        return "is a tar archive. Unpack it first."
    if head[8:10] == b'{"':
        return "is a safetensors file, which holds weights but no graph."
    if head.startswith(b"PK\x03\x04"):
        if b"data.pkl" in head or b"/data/" in head:
            return f"is a PyTorch file, not an ONNX model. {_EXPORT}"
        if b"keras_version" in head:
            return f"is a Keras file, not an ONNX model. {_CONVERT}"
        return "is a zip archive. Unpack it first."
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return next((cause for magic, cause in _SIGNATURES.items() if start.startswith(magic)), None)
