"""Protobuf's wire format, as far as it takes to keep large weights out of protobuf.

protobuf copies a weight when it parses it, and again each time that its `raw_data` is read. So a
file is read into one buffer, and only what is left without the weights gets parsed.

A message is a row of fields. Each has a number, and either a value or a length and that many bytes,
which may be a message in turn: the model holds the graph, which holds each initializer.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from onnx import GraphProto, ModelProto, TensorProto

from onnxpass.ir.tensors import Chunk

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_LARGE_BYTES = 1 << 16


class _Field(NamedTuple):
    number: int
    head: int
    """Where its number starts."""
    start: int
    """Where its bytes start."""
    end: int


def field_head(number: int, length: int) -> bytes:
    """What precedes the `length` bytes of a field."""
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(length)


def without_weights(data: memoryview) -> tuple[Chunk, dict[int, slice]]:
    """A model without the `raw_data` of its large initializers, and where that lies, by index.

    A damaged model comes back whole, for protobuf to complain of.
    """
    places: dict[int, slice] = {}
    try:
        [graph] = _fields(data, 0, len(data), ModelProto.GRAPH_FIELD_NUMBER)
        tensors = _fields(data, graph.start, graph.end, GraphProto.INITIALIZER_FIELD_NUMBER)
        replacements = []
        for index, tensor in enumerate(tensors):
            if tensor.end - tensor.start >= _LARGE_BYTES:
                raw = list(
                    _fields(data, tensor.start, tensor.end, TensorProto.RAW_DATA_FIELD_NUMBER)
                )
                if len(raw) == 1:
                    places[index] = slice(raw[0].start, raw[0].end)
                    replacements.append((tensor, _rewritten(data, tensor, [(raw[0], b"")])))
    except (ValueError, IndexError):
        return data, {}
    if not places:
        return data, {}
    pieces = data[: graph.head], _rewritten(data, graph, replacements), data[graph.end :]
    return b"".join(pieces), places


def _rewritten(data: memoryview, message: _Field, changes: list[tuple[_Field, bytes]]) -> bytes:
    """The field `message`, with other bytes in the place of some of its own fields."""
    pieces: list[Chunk] = []
    position = message.start
    for field, replacement in changes:
        pieces += data[position : field.head], replacement
        position = field.end
    body = b"".join([*pieces, data[position : message.end]])
    return field_head(message.number, len(body)) + body


def _fields(data: memoryview, position: int, end: int, number: int) -> Iterator[_Field]:
    """The length-delimited fields of this number in the message that lies between two places."""
    while position < end:
        head = position
        tag, start = _read_varint(data, head)
        kind = tag & 7
        if kind == _LENGTH_DELIMITED:
            length, start = _read_varint(data, start)
            position = start + length
        elif kind == _VARINT:
            _, position = _read_varint(data, start)
        elif kind in _FIXED_SIZES:
            position = start + _FIXED_SIZES[kind]
        if position <= head or position > end:
            raise ValueError("the message is damaged")
        if tag == number << 3 | _LENGTH_DELIMITED:
            yield _Field(number, head, start, position)


def _read_varint(data: memoryview, position: int) -> tuple[int, int]:
    """The number that starts at `position`, seven bits to a byte, and where it ends."""
    number = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        number |= (byte & 127) << shift
        position += 1
        if byte < 128:
            return number, position
    raise ValueError("the number is too long")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
