"""The bytes of a model and of its external data, with one weight in memory at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

import onnx

from onnxpass.io.lower import LoweredModel
from onnxpass.io.wire import field_head
from onnxpass.ir.tensors import Chunk

DATA_TRAILER = b"\0external data written by onnxpass\0"
"""Ends each data file that we write, which tells it from anybody else's."""

_PAGE_BYTES = 4096


def write_data(lowered: LoweredModel, file: BinaryIO) -> None:
    """Stream the large tensors into `file`, and give each stub its offset there."""
    for stub, tensor in lowered.stubs:
        # A runtime can map a tensor that starts on a page.
        file.write(bytes(-file.tell() % (_PAGE_BYTES if tensor.nbytes > 1 << 20 else 64)))
        stub.external_data.add(key="offset", value=str(file.tell()))
        stub.external_data.add(key="length", value=str(tensor.nbytes))
        file.writelines(tensor.chunks())
    file.write(DATA_TRAILER)


def with_data_in(lowered: LoweredModel, location: str) -> LoweredModel:
    """The model after `write_data`, with its stubs pointing at the file of this name."""
    for stub, _ in lowered.stubs:
        stub.external_data[0].value = location
    return LoweredModel(lowered.proto)


def protobuf_chunks(lowered: LoweredModel) -> Iterator[Chunk]:
    """The bytes of a model, with its stubs filled. That uses `lowered` up."""
    if not lowered.stubs:
        yield lowered.proto.SerializeToString()
        return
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
        head = proto.SerializeToString()
        if tensor:
            head += field_head(proto.RAW_DATA_FIELD_NUMBER, size)
        head = field_head(graph.INITIALIZER_FIELD_NUMBER, len(head) + size) + head
        entries.append((head, tensor, size))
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
    length = len(rest) + sum(len(head) + size for head, _, size in entries)
    yield field_head(model.GRAPH_FIELD_NUMBER, length)
    yield rest
    for head, tensor, _ in entries:
        yield head
        yield from tensor.chunks() if tensor else ()
    yield after.SerializeToString()
