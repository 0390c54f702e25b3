"""Writing what inference knows into the model."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnxpass import Context, Model, Output, Pass, TensorType, types_conflict


@dataclass(frozen=True)
class InferShapes(Pass):
    """State the type and shape of every inner value, with dims such as `past + sequence`.

    Stale statements are replaced. An output keeps what it states, unless that is disproven, and
    gains the dims that it left blank.
    """

    def run(self, model: Model, context: Context) -> None:
        model.refresh_annotations()
        values = (v for scope in model.graph.scopes() for v in scope.values() if v.producer)
        inferred = [(value, value.type) for value in values if not value.is_output]
        outputs = [_completed(output) for output in model.graph.outputs]
        for value, kind in inferred:
            if kind is not None and (value.dtype or not isinstance(kind, TensorType)):
                value.declare(kind)
        model.graph.set_outputs(outputs)


def _completed(output: Output) -> Output:
    stated, inferred = output.type, output.value.type
    if not isinstance(stated, TensorType) or not isinstance(inferred, TensorType):
        return output
    if output.declared is None or inferred.shape is None:
        return output
    if stated.shape is None or types_conflict(stated, TensorType(stated.dtype, inferred.shape)):
        return replace(output, declared=TensorType(stated.dtype, inferred.shape).to_proto())
    declared, found = type(output.declared)(), inferred.to_proto().tensor_type.shape.dim
    declared.CopyFrom(output.declared)
    for entry, known in zip(declared.tensor_type.shape.dim, found, strict=True):
        if not entry.WhichOneof("value"):
            entry.MergeFrom(known)
    return replace(output, declared=declared)
