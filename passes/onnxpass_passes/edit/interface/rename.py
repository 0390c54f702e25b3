"""Renaming tensors and dims."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import onnx

from onnxpass import (
    Context,
    Contract,
    Edit,
    Feeds,
    Model,
    Outputs,
    Trial,
    UsageError,
    Value,
)
from onnxpass_passes.common.interface import require_free
from onnxpass_passes.common.lookup import Lookup, matching, select_renamed


@dataclass(frozen=True)
class Rename(Edit):
    """Rename inputs, outputs, inner tensors and dims, all at once, so that swaps work.

    An inner tensor that has a wanted name moves aside.
    """

    keeps_types = True

    names: Mapping[str, str] = field(default_factory=dict)
    """New names by old: of a tensor, or else of a dim, as in {"past.*.key": "k_*"}."""
    dims: Mapping[str, str] = field(default_factory=dict)
    """New names of dims, for when a tensor has the same old name."""

    def apply(self, model: Model, context: Context) -> Contract:
        if not (self.names or self.dims):
            raise UsageError('rename needs names, as in {"old": "new"}')
        lookup = Lookup(model)
        known = {entry.dim_param for kind in _stated_types(model) for entry in _dims(kind)} - {""}
        of_dims = {
            old: new
            for old, new in self.names.items()
            if matching(old, known) and not matching(old, lookup.tensor_names)
        }
        of_tensors = {old: new for old, new in self.names.items() if old not in of_dims}
        dims = select_renamed({**of_dims, **self.dims}, sorted(known), "dim")
        tensors = select_renamed(of_tensors, lookup.tensor_names, "tensor")
        # A pattern means all its tensors, even those of different bodies that share a name.
        values = {value for old in of_tensors for value in lookup.tensors(old)}
        require_free(model, tensors.values(), leaving=tensors)
        _rename_tensors(model, tensors, values)
        rename_dims(model, dims)
        return _Renamed(tensors)


@dataclass(frozen=True)
class _Renamed(Contract):
    names: Mapping[str, str]

    compared_with = "the original, under the old names"

    def new_feeds(self, trial: Trial, feeds: Feeds) -> Feeds:
        return {self.names.get(name, name): data for name, data in feeds.items()}

    def expected(self, trial: Trial, feeds: Feeds) -> Outputs:
        return dict(self.new_feeds(trial, trial.before.run(feeds)))


def rename_dims(model: Model, names: Mapping[str, str]) -> None:
    """Rename dims wherever the model states them, also as a word in `past + length`."""
    if not names:
        return

    def renamed(declared: onnx.TypeProto | None) -> onnx.TypeProto | None:
        kind = copy.deepcopy(declared)
        for entry in _dims(kind):
            if entry.dim_param in names:
                entry.dim_param = names[entry.dim_param]
            elif re.search(r"[-+*/(]", entry.dim_param):
                entry.dim_param = re.sub(
                    r"[A-Za-z_]\w*", lambda m: names.get(m[0], m[0]), entry.dim_param
                )
        return declared if kind == declared else kind

    for scope in model.graph.scopes():
        for value in scope.values():
            value.declared = renamed(value.declared)
        scope.set_outputs([replace(o, declared=renamed(o.declared)) for o in scope.outputs])


def _rename_tensors(model: Model, names: Mapping[str, str], values: set[Value]) -> None:
    # An output's name is its own, so the value behind it is renamed only if it shares that name.
    moving = {value: names[value.name] for value in values if value.name in names}
    everything = [value for scope in model.graph.scopes() for value in scope.values()]
    wanted, taken = set(names.values()), {value.name for value in everything}
    for value in everything:
        if value not in moving and value.name in wanted:
            name = value.name
            while name in taken or name in wanted:
                name += "_old"
            value.name = name
    for value, name in moving.items():
        value.name = name
    model.graph.set_outputs(
        [replace(o, name=names.get(o.name, o.name)) for o in model.graph.outputs]
    )


def _stated_types(model: Model) -> Iterator[onnx.TypeProto | None]:
    for scope in model.graph.scopes():
        yield from (value.declared for value in scope.values())
        yield from (output.declared for output in scope.outputs)


def _dims(kind: onnx.TypeProto | None) -> list[onnx.TensorShapeProto.Dimension]:
    while kind is not None and (field := kind.WhichOneof("value")):
        inner = getattr(kind, field)
        if field in ("tensor_type", "sparse_tensor_type"):
            return list(inner.shape.dim)
        kind = inner.value_type if field == "map_type" else getattr(inner, "elem_type", None)
    return []
