"""The pass that sets the IR version, which is the version of the file format."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx

from onnxpass import (
    Context,
    DType,
    Model,
    Node,
    OtherType,
    Pass,
    PassError,
    Tensor,
    UsageError,
    Value,
    oldest_ir_version,
)

_OLDEST = 3
"""Older files have no opsets."""
_NEWER_DTYPES = {
    4: (DType.BFLOAT16,),
    9: (DType.FLOAT8E4M3FN, DType.FLOAT8E4M3FNUZ, DType.FLOAT8E5M2, DType.FLOAT8E5M2FNUZ),
    10: (DType.UINT4, DType.INT4),
    11: (DType.FLOAT4E2M1,),
    12: (DType.FLOAT8E8M0,),
    13: (DType.UINT2, DType.INT2),
    14: (DType.FLOAT6E2M3, DType.FLOAT6E3M2),
}
_DTYPE_SINCE = {dtype: version for version, dtypes in _NEWER_DTYPES.items() for dtype in dtypes}


@dataclass(frozen=True)
class SetIrVersion(Pass):
    """Set the IR version, for a runtime that says "Unsupported model IR version".

    It refuses a version that cannot hold the model's opset, types or functions. Notes on nodes and
    tensors stay, since a reader of an older version skips them.
    """

    version: int
    """The version of the file format, which is not the opset."""

    def run(self, model: Model, context: Context) -> None:
        if not _OLDEST <= self.version <= onnx.IR_VERSION:
            raise UsageError(
                f"there is no IR version {self.version}; choose {_OLDEST} to {onnx.IR_VERSION}"
            )
        if self.version < model.ir_version:
            needed, reason = max(_needs(model, self.version), default=(0, ""))
            if needed > self.version:
                raise PassError(f"IR version {needed} is needed for {reason}")
        if self.version != model.ir_version:
            model.ir_version = self.version


def _needs(model: Model, wanted: int) -> Iterator[tuple[int, str]]:
    """What the model holds that a file of some IR version brought, with that version."""
    if model.opset:
        newest = max(row[2] for row in onnx.helper.VERSION_TABLE if row[1] <= wanted)
        advice = f"opset {model.opset}. Run convert_opset(version={newest}) first."
        yield oldest_ir_version(model.opset), advice
    for function in model.functions.values():
        since = 10 if function.overload else 9 if function.defaults else 8
        yield since, f"the function {function.name!r}. Run inline_functions first."
    for scope in (scope for root in model.roots for scope in root.scopes()):
        for value in scope.values():
            yield from _needs_of_value(value)
        for node in scope.nodes:
            yield from _needs_of_node(node)
    if model.leftovers and model.leftovers.training_info:
        yield 7, "the model's training information"


def _needs_of_value(value: Value) -> Iterator[tuple[int, str]]:
    yield _DTYPE_SINCE.get(value.dtype, 0), f"{value.name!r}, which is {value.dtype}"
    if isinstance(value.initializer, onnx.SparseTensorProto):
        yield 6, f"{value.name!r}, which is sparse"
    if isinstance(value.type, OtherType) and value.type.proto.HasField("optional_type"):
        yield 8, f"{value.name!r}, which is optional"
    if value.is_input and value.initializer is not None:
        yield 4, f"{value.name!r}, which is an input with a default"


def _needs_of_node(node: Node) -> Iterator[tuple[int, str]]:
    for item in node.attributes.values():
        if isinstance(item, Tensor):
            yield _DTYPE_SINCE.get(item.dtype, 0), f"{node}, which holds {item.dtype}"
    if node.leftovers and node.leftovers.device_configurations:
        yield 11, f"{node}, which is placed on devices"
