"""The model that users and passes hold: the IR with inference, loading and saving attached."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

import onnx

import onnxpass
from onnxpass import ops
from onnxpass.analysis import declarations
from onnxpass.analysis.inference import Inference
from onnxpass.errors import InvalidModelError, UsageError
from onnxpass.io import write
from onnxpass.io.check import lower_checked
from onnxpass.io.external import DataFile, TensorReader
from onnxpass.io.lift import ReadTensor, lift
from onnxpass.io.lower import MAX_PROTO_BYTES, lower
from onnxpass.io.read import parse_proto, read_proto, require_whole
from onnxpass.ir.graph import Node
from onnxpass.ir.module import Module

Source: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

DEFAULT_OPSET = 21
"""The opset of a new model: one that every supported onnxruntime runs, and most others."""


class Model(Module):
    """An ONNX model. `load` reads one, and `Model()` starts an empty one for a `Builder`."""

    inference: Inference
    data_files: tuple[DataFile, ...] = ()
    """The external data that the model was loaded with."""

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
        """Lower the model, checked and with all its weights inside."""
        with gc_paused():
            return lower_checked(self).fill()

    def copy(self) -> Model:
        """An independent model that shares this one's weights, which are immutable."""
        lowered = lower(self)
        twin = lift_model(lowered.proto, lowered.tensor)
        vars(twin)["data_files"] = self.data_files
        return twin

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

    def _repr_html_(self) -> str:
        return onnxpass.info(self)._repr_html_()

    def __repr__(self) -> str:
        inputs = ", ".join(f"{value.name}: {value.type}" for value in self.graph.inputs)
        outputs = ", ".join(f"{output.name}: {output.type}" for output in self.graph.outputs)
        return f"Model(({inputs}) -> ({outputs}), opset {self.opset})"


def load(source: Source) -> Model:
    """Lift a model from a path, from bytes or from a ModelProto, which is left alone."""
    proto, reader = read_source(source)
    try:
        model = lift_model(proto, reader)
    except InvalidModelError as error:
        raise InvalidModelError(
            f"{reader.model_path or 'the model'} is invalid: {error}"
        ) from error
    vars(model)["data_files"] = tuple(reader.files.values())
    return model


def read_source(source: Source) -> tuple[onnx.ModelProto, TensorReader]:
    """A proto that nobody else holds, and what finds its external data."""
    if isinstance(source, onnx.ModelProto):
        require_whole(source, "the model")
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
        return proto, TensorReader(None)
    if isinstance(source, bytes):
        return parse_proto(source, "the model"), TensorReader(None)
    return read_proto(Path(source)), TensorReader(Path(source))


def lift_model(proto: onnx.ModelProto, read_tensor: ReadTensor) -> Model:
    """A model with these contents and nothing to undo."""
    model = Model()
    with gc_paused(), model.journal.paused():
        lift(proto, model, read_tensor)
        model.origin = model.journal.position
    return model


def save(model: Model, path: str | os.PathLike[str], *, external_data: bool | None = None) -> None:
    """Check the model and write it, in the format that the suffix names.

    Weights go to a file beside it if `external_data` is true; by default, if they came from one
    or exceed 2 GB. A save that fails leaves the earlier model and its data whole.
    """
    with gc_paused():
        lowered = lower_checked(model)
    if external_data is None:
        external_data = bool(model.data_files) or lowered.nbytes > MAX_PROTO_BYTES
    write.write_model(lowered, Path(path), external=external_data)


def oldest_ir_version(opset: int) -> int:
    """The first IR version whose files could have this standard opset."""
    return min(row[1] for row in onnx.helper.VERSION_TABLE if row[2] >= opset)


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Stop the cycle collector, which would scan a growing graph again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
