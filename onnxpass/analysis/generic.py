"""Inference for any standard op, by the function that onnx has in its schema."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx

from onnxpass import dims
from onnxpass.analysis.facts import OMITTED, Facts, Site
from onnxpass.dims import Dim
from onnxpass.ir.attributes import attribute_to_proto
from onnxpass.ir.tensors import SMALL_BYTES, Tensor
from onnxpass.ir.types import DType, OtherType, TensorType, Type

_TRIAL_SIZE = 720

SCHEMA_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError)


def infer_by_schema(site: Site) -> list[Facts]:
    """The facts of each output. Raises one of `SCHEMA_ERRORS` if onnx finds the node invalid."""
    node, known = site.node, site.node.signature
    given = {f"i{slot}": facts for slot, facts in enumerate(site.inputs) if facts is not OMITTED}
    if known is None or node.bodies or not all(map(_is_typed, given.values())):
        return []
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend(f"i{slot}" * (f is not OMITTED) for slot, f in enumerate(site.inputs))
    proto.output.extend(f"o{slot}" * bool(value) for slot, value in enumerate(node.outputs))
    for name, value in site.attributes.items():
        attribute_to_proto(proto.attribute.add(), name, value, known.attribute_kinds.get(name))

    # Symbolic dims cross onnx's code as names, and are read back from those.
    spellings: dict[Dim, str] = {}

    def spell(dim: Dim) -> str:
        return spellings.setdefault(dim, f"\N{SECTION SIGN}{len(spellings)}")

    data = {name: found.to_proto() for name, f in given.items() if (found := _small_data(f))}
    opsets = [onnx.helper.make_opsetid(*entry) for entry in node.graph.opsets.items()]

    def infer(types: Mapping[str, Type | None]) -> list[Facts]:
        protos = {
            name: kind.to_proto(spell) if isinstance(kind, TensorType) else kind.proto
            for name, kind in types.items()
            if kind
        }
        found = onnx.shape_inference.infer_node_outputs(
            known.schema, proto, protos, data, {}, opsets
        )
        meanings = {name: dim for dim, name in spellings.items()}
        return [_read(found.get(f"o{i}"), meanings, site, i) for i in range(node.output_count)]

    results = infer({name: facts.type for name, facts in given.items()})
    new_sizes = _static_sizes(results) - _static_sizes(given.values()) - {1}
    if not spellings or not new_sizes:
        return results
    # Some of onnx's functions read a symbolic dim as 0, which a trial with numbers shows up.
    try:
        trial = infer({name: _with_trial_sizes(facts.type) for name, facts in given.items()})
    except SCHEMA_ERRORS:
        trial = [Facts()] * len(results)
    return [_confirmed(*pair, site, i) for i, pair in enumerate(zip(results, trial, strict=True))]


def _static_sizes(values: Iterable[Facts]) -> set[int]:
    return {dim for facts in values for dim in facts.known_shape or () if isinstance(dim, int)}


def _with_trial_sizes(kind: Type | None) -> Type | None:
    if not isinstance(kind, TensorType) or kind.shape is None:
        return kind
    return TensorType(
        kind.dtype, tuple(d if isinstance(d, int) else _TRIAL_SIZE for d in kind.shape)
    )


def _confirmed(facts: Facts, trial: Facts, site: Site, slot: int) -> Facts:
    if facts.known_shape is None:
        return facts
    others = trial.known_shape or [dim or None for dim in facts.shape]
    pairs = enumerate(zip(facts.shape, others, strict=True))
    shape = [site.fresh(i, slot) if isinstance(a, int) and a != b else a for i, (a, b) in pairs]
    return Facts.of(facts.dtype, shape)


def _is_typed(facts: Facts) -> bool:
    return isinstance(facts.type, OtherType) or bool(facts.dtype)


def _small_data(facts: Facts) -> Tensor | None:
    if facts.tensor is not None:
        return facts.tensor if facts.tensor.nbytes < SMALL_BYTES else None
    if facts.contents is not None and all(isinstance(dim, int) for dim in facts.contents.flat):
        return Tensor(facts.contents.astype(facts.dtype.numpy))
    return None


def _read(proto: onnx.TypeProto | None, meanings: dict[str, Dim], site: Site, slot: int) -> Facts:
    if proto is None or not proto.WhichOneof("value"):
        return Facts()
    if not proto.HasField("tensor_type"):
        return Facts(OtherType(without_sizes(proto)))
    tensor = proto.tensor_type
    if not tensor.HasField("shape"):
        return Facts.of(DType(tensor.elem_type), None)
    shape = [
        dim.dim_value
        if dim.HasField("dim_value") and 0 <= dim.dim_value <= dims.MAX_SIZE
        else meanings.get(dim.dim_param) or site.fresh(axis, slot)
        for axis, dim in enumerate(tensor.shape.dim)
    ]
    return Facts.of(DType(tensor.elem_type), shape)


def without_sizes(proto: onnx.TypeProto) -> onnx.TypeProto:
    """A sequence or optional type without its items' shape, which may differ between items."""
    result = inner = onnx.TypeProto()
    result.CopyFrom(proto)
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if inner.HasField("tensor_type"):
        inner.tensor_type.ClearField("shape")
    return result
