"""The model that users and passes hold: the IR with inference, loading and saving attached."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeAlias

import onnx

import onnxpass
from onnxpass import ops
from onnxpass.analysis import declarations
from onnxpass.analysis.inference import Inference
from onnxpass.errors import FileError, InvalidModelError, UsageError
from onnxpass.io import files, write
from onnxpass.io.check import lower_checked
from onnxpass.io.external import DataFile, TensorReader, file_identity
from onnxpass.io.lift import ReadTensor, lift
from onnxpass.io.lower import MAX_PROTO_BYTES, lower
from onnxpass.io.read import parse_proto, read_proto, require_whole
from onnxpass.ir.graph import Node
from onnxpass.ir.module import Module, with_bodies
from onnxpass.memory import collect, gc_paused
from onnxpass.ops.table import entry_of

Source: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

DEFAULT_OPSET = 21
"""The opset of a new model: one that every supported onnxruntime runs, and most others."""


class Model(Module):
    """An ONNX model. `load` reads one, and `Model()` starts an empty one for a `Builder`.

    It can be copied and pickled. Dropping a loaded model frees its weights at once, unless one of
    its graphs, nodes or values is still held.

    Args:
        opset: The version of the standard domain.
    """

    inference: Inference
    """What answers `Value.type` and `Value.elements`."""
    data_files: tuple[DataFile, ...] = ()
    """The external data that the model was loaded with."""
    _path: Path | None = None
    _loaded_bytes: int | None = None
    """The size of the weights that came into memory with the model, if it was loaded."""

    def __init__(self, opset: int = DEFAULT_OPSET) -> None:
        super().__init__()
        if not 1 <= opset <= onnx.defs.onnx_opset_version():
            raise UsageError(f"there is no opset {opset}")
        vars(self)["inference"] = Inference(self._stand_in)
        with self.journal.paused():
            self.opsets = {"": opset}
            self.ir_version = max(oldest_ir_version(opset), 4)
            self.producer_name = "onnxpass"

    def to_proto(self) -> onnx.ModelProto:
        """Lower the model, checked and with all its weights inside.

        Raises:
            InvalidModelError: onnx's checker finds a fault that the model was not loaded with.
            UsageError: The model passes 2 GB, so only `save` can write it.
        """
        with gc_paused():
            return lower_checked(self).fill()

    def copy(self) -> Model:
        """An independent model that shares this one's weights, which are immutable."""
        with gc_paused():
            lowered = lower(self)
            twin = lift_model(lowered.proto, lowered.tensor)
        vars(twin).update(data_files=self.data_files, _path=self._path)
        return twin

    def is_deterministic(self, node: Node) -> bool:
        """Whether equal inputs are known to give equal results. An unknown op may be random."""
        nodes: Iterable[Node] = [node]
        if node.bodies or self.callee(node):
            called = (inner for f in self.called_functions([node]) for inner in f.graph.nodes)
            nodes = (inner for inner in with_bodies([node, *called]) if not self.callee(inner))
        return all(
            (inner.signature or entry_of(inner)) and not ops.has(inner, ops.Trait.RANDOM)
            for inner in nodes
        )

    def fault(self, node: Node) -> str | None:
        """Why a node does not fit its op's schema, given the inferred types, if it does not."""
        return ops.fault(node)

    def transform_proto(self, transform: Callable[[onnx.ModelProto], onnx.ModelProto]) -> None:
        """Replace the model by what a function makes of its proto, as one undoable change.

        Tensors of 1 KB or more reach the function as stubs: external data whose location starts
        with "#". Those that come back get their data again. No old Node or Value stays valid.
        """
        with gc_paused():
            lowered = lower(self)
            lift(transform(lowered.proto), self, lowered.tensor)

    def refresh_annotations(self, *, only_stale: bool = False) -> None:
        """Restate the stored types of inner values and bodies: all, or those shown to be wrong."""
        declarations.refresh_annotations(self, only_stale=only_stale)

    def __copy__(self) -> Model:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Model:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (lower(self).fill().SerializeToString(),)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, this module's names may be gone already.
        if self._loaded_bytes is not None and self is not self._stand_in and not is_finalizing():
            release(self)

    def _repr_html_(self) -> str:
        return onnxpass.info(self)._repr_html_()

    def __repr__(self) -> str:
        inputs = ", ".join(f"{value.name}: {value.type}" for value in self.graph.inputs)
        outputs = ", ".join(f"{output.name}: {output.type}" for output in self.graph.outputs)
        return f"Model(({inputs}) -> ({outputs}), opset {self.opset})"


def load(source: Source | Model) -> Model:
    """Read a model. External data stays on disk until it is needed.

    Args:
        source: A path, bytes, a ModelProto or another Model. It is left as it is.

    Raises:
        FileError: The file or its external data cannot be read, or is not a model.
        InvalidModelError: The graph has a cycle, or reads a name that nothing defines.
    """
    if isinstance(source, Model):
        return source.copy()
    proto, reader = read_source(source)
    try:
        return lift_source(proto, reader, reader)
    except InvalidModelError as error:
        subject = reader.model_path or "the model"
        raise InvalidModelError(f"{subject} is invalid: {error}") from error


def read_source(source: Source) -> tuple[onnx.ModelProto, TensorReader]:
    """A proto that nobody else holds, and what finds its external data."""
    if isinstance(source, onnx.ModelProto):
        require_whole(source, "the model")
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
        return proto, TensorReader(None)
    if isinstance(source, bytes | bytearray | memoryview):
        return parse_proto(bytes(source), "the model"), TensorReader(None)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            f"a model is a path, bytes, a ModelProto or a Model, not {type(source).__name__}"
        )
    reader = TensorReader(Path(source))
    proto, weights = read_proto(Path(source))
    reader.add_weights(weights)
    return proto, reader


def lift_source(proto: onnx.ModelProto, reader: TensorReader, read_tensor: ReadTensor) -> Model:
    """The model that `read_source` found. `read_tensor` is `reader`, or a wrapper around it."""
    model, path = lift_model(proto, read_tensor), reader.model_path
    # A save replaces the model before its data, so with the model the data is the old one too.
    if path and reader.files and file_identity(path) != reader.model_identity:
        raise FileError(f"{path} was replaced while it was being read. Try again.")
    data_files = tuple(reader.files.values())
    vars(model).update(data_files=data_files, _path=path, _loaded_bytes=reader.inline_bytes)
    declare_files(model)
    return model


def declare_files(model: Model) -> None:
    """Keep the writers in this `guarded` block from the files that `model` was loaded from."""
    if model._path:
        files.model_file(model._path, model._path)
    for file in model.data_files:
        files.model_file(file.path, file.model_path)


def lift_model(proto: onnx.ModelProto, read_tensor: ReadTensor) -> Model:
    """A model with these contents and nothing to undo."""
    model = Model()
    with gc_paused(), model.journal.paused():
        lift(proto, model, read_tensor)
        model.origin = model.journal.position
    return model


def save(
    model: Model | Source, path: str | os.PathLike[str], *, external_data: bool | None = None
) -> None:
    """Check a model and write it. A save that fails leaves the earlier model and its data whole.

    Args:
        model: A Model, or anything that `load` takes.
        path: Where to write. The suffix names the format: .onnx, .json, .textproto or .onnxtxt.
        external_data: Whether the weights go to `PATH.data`. By default they do if they came from
            external data or exceed 2 GB.

    Raises:
        FileError: `path` cannot be written, or holds the model's own weights.
        InvalidModelError: onnx's checker finds a fault that the model was not loaded with.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"save takes a model and then a path, not {type(path).__name__}")
    with files.guarded():
        if not isinstance(model, Model):
            model = load(model)
        declare_files(model)
        with gc_paused():
            lowered = lower_checked(model)
        if external_data is None:
            external_data = bool(model.data_files) or lowered.nbytes > MAX_PROTO_BYTES
        write.write_model(lowered, Path(path), external=external_data)


def release(model: Model) -> None:
    """Free now what only `model` holds. It cannot be used afterwards, but its parts still can."""
    weight_bytes = model._loaded_bytes or 0
    vars(model)["_handle"] = weakref.ref(model._stand_in)
    object.__setattr__(model, "__dict__", {})
    collect(weight_bytes)


def oldest_ir_version(opset: int) -> int:
    """The first IR version whose files could have this standard opset."""
    return min(row[1] for row in onnx.helper.VERSION_TABLE if row[2] >= opset)
