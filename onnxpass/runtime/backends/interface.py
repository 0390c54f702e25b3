"""What a model file declares, for runtimes that lose the names, dtypes or ranks of outputs."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxpass.runtime.backend import Outputs


class Interface:
    """The outputs of the model at `path`."""

    def __init__(self, path: Path) -> None:
        outputs = onnx.load(path, "protobuf", load_external_data=False).graph.output
        self.names = [output.name for output in outputs]
        # Copies, since a part of the proto would keep all its weights in memory.
        self._types = [onnx.TypeProto.FromString(o.type.SerializeToString()) for o in outputs]

    def outputs(self, arrays: Iterable[NDArray[Any]]) -> Outputs:
        """The arrays by name, each with its declared dtype and rank where that loses nothing."""
        return {
            name: _with_dtype(_with_rank(array, kind.tensor_type), kind.tensor_type.elem_type)
            for name, kind, array in zip(self.names, self._types, arrays, strict=True)
        }


def _with_rank(array: NDArray[Any], kind: onnx.TypeProto.Tensor) -> NDArray[Any]:
    """Add or drop axes of size 1."""
    if not kind.HasField("shape") or array.ndim == len(kind.shape.dim):
        return array
    sizes = [size for size in array.shape if size != 1]
    open_axes = sum(dim.dim_value != 1 for dim in kind.shape.dim)
    if len(sizes) > open_axes or 0 < len(sizes) < open_axes:
        return array
    remaining = iter(sizes)
    return array.reshape(
        [1 if dim.dim_value == 1 else next(remaining, 1) for dim in kind.shape.dim]
    )


def _with_dtype(array: NDArray[Any], elem_type: int) -> NDArray[Any]:
    if not elem_type or array.dtype == (dtype := onnx.helper.tensor_dtype_to_np_dtype(elem_type)):
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    return converted if dtype.kind == "f" or np.array_equal(converted, array) else array
