"""Inference for an op without a function of its own: by onnx's schema and the table's equation."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx

from onnxpass import dims
from onnxpass.analysis.facts import Facts, Site
from onnxpass.dims import Dim
from onnxpass.ir.tensors import Tensor
from onnxpass.ir.types import DType, OtherType, TensorType, Type
from onnxpass.ops.axes import Equation, NoRule
from onnxpass.ops.table import Entry, Trait, entry_of
from onnxpass.ops.validity import SCHEMA_ERRORS, infer_with_onnx

_TRIAL_SIZE = 720


def infer_without_rule(site: Site) -> list[Facts]:
    """The facts of each output, as far as they can be trusted."""
    entry = entry_of(site.node)
    try:
        results = _by_schema(site)
    except SCHEMA_ERRORS:
        return []
    if entry is None:
        # onnx's sizes are at times not the runtime's, and only the table's ops are tested for that.
        return [_rank_only(facts, site, slot) for slot, facts in enumerate(results)]
    if site.node.signature is None:
        dtype = entry.dtype or (site.inputs[0].dtype if site.inputs else DType.UNDEFINED)
        results = [Facts.of(dtype, None)] * site.node.output_count
    shapes = _by_table(site, entry)
    return [
        _overlaid(facts, shapes[slot], site, slot) if slot < len(shapes) else facts
        for slot, facts in enumerate(results)
    ]


def _by_table(site: Site, entry: Entry) -> Sequence[Sequence[Dim | None]]:
    equation = entry.axes
    if not isinstance(equation, Equation):
        if Trait.ELEMENTWISE not in entry.traits:
            return []
        equation = Equation(",".join(["..."] * len(site.inputs)) + "->...")
    try:
        return equation.result_shapes([facts.known_shape for facts in site.inputs], site.node)
    except NoRule:
        return []


def _overlaid(facts: Facts, shape: Sequence[Dim | None], site: Site, slot: int) -> Facts:
    """`facts`, with the dims that the table tells."""
    if not isinstance(facts.type, TensorType):
        return facts
    if facts.known_shape is not None and len(facts.shape) == len(shape):
        shape = [old if new is None else new for old, new in zip(facts.shape, shape, strict=True)]
    return Facts.of(facts.dtype, site.filled(shape, slot))


def _rank_only(facts: Facts, site: Site, slot: int) -> Facts:
    if facts.known_shape is None:
        return facts
    return Facts.of(facts.dtype, site.filled([None] * len(facts.shape), slot))


def _by_schema(site: Site) -> list[Facts]:
    # Symbolic dims cross onnx's code as names, and are read back from those.
    names: dict[Dim, str] = {}
    data = [_data(facts) for facts in site.inputs]

    def name_of(dim: Dim) -> str:
        return names.setdefault(dim, f"\N{SECTION SIGN}{len(names)}")

    def infer(types: Sequence[Type | None]) -> list[Facts]:
        found = infer_with_onnx(site.node, site.attributes, types, data, name_of)
        meanings = {name: dim for dim, name in names.items()}
        return [_read(proto, meanings, site, slot) for slot, proto in enumerate(found)]

    results = infer([facts.type for facts in site.inputs])
    new_sizes = _static_sizes(results) - _static_sizes(site.inputs) - {1}
    if not names or not new_sizes:
        return results
    # Some of onnx's functions read a symbolic dim as 0, which a trial with numbers shows up.
    try:
        trial = infer([_with_trial_sizes(facts.type) for facts in site.inputs])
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


def _data(facts: Facts) -> Tensor | None:
    if facts.tensor is not None:
        return facts.tensor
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
