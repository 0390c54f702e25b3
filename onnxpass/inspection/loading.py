"""Opening a model to look at it, which needs its graph but not its weights."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import onnx

from onnxpass.errors import FileError, InvalidModelError, OnnxpassWarning
from onnxpass.ir.tensors import Extent, Tensor
from onnxpass.model import Model, Source, lift_source, read_source


@dataclass(frozen=True)
class _Absent:
    error: FileError

    def read(self, offset: int, length: int) -> bytes:
        raise FileError(str(self.error))


def absent_tensor(proto: onnx.TensorProto, error: FileError) -> Tensor:
    """A tensor with the type of `proto`, whose data raises `error` when it is read."""
    return Tensor(proto, Extent(_Absent(error), 0))


def open_model(source: Source | Model) -> Model:
    """As `load`, but a weights file that is missing is only a warning until it is needed."""
    if isinstance(source, Model):
        return source
    proto, reader = read_source(source)
    errors: list[FileError] = []

    def read(tensor: onnx.TensorProto) -> Tensor:
        try:
            return reader(tensor)
        except FileError as error:
            errors.append(error)
            return absent_tensor(tensor, error)

    try:
        model = lift_source(proto, reader, read)
    except InvalidModelError as error:
        subject = reader.model_path or "the model"
        raise InvalidModelError(f"{subject} is invalid: {error}. Try `onnxpass check`.") from error
    if errors:
        warnings.warn(str(errors[0]), OnnxpassWarning, stacklevel=3)
    return model
