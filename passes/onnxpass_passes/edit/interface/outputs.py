"""Edits of the list of outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxpass import Context, Contract, Edit, Model, PassError, UsageError, Value
from onnxpass_passes.cleanup import EliminateDeadNodes
from onnxpass_passes.common.contracts import SameTensors
from onnxpass_passes.common.interface import new_outputs, require_free, unused_name
from onnxpass_passes.common.lookup import (
    Lookup,
    find_inputs,
    find_outputs,
    is_inner,
    select_renamed,
)


@dataclass(frozen=True)
class PruneOutputs(Edit):
    """Keep only some outputs, and drop the nodes that nothing needs any more."""

    keep: tuple[str, ...] = ()
    """Names of the outputs to keep, in the order wanted."""
    drop: tuple[str, ...] = ()
    """Names of the outputs to drop, such as "present*"."""

    def apply(self, model: Model, context: Context) -> Contract:
        if bool(self.keep) == bool(self.drop):
            raise UsageError("prune_outputs takes either keep or drop")
        if self.keep:
            kept = find_outputs(model, self.keep)
        else:
            dropped = {output.name for output in find_outputs(model, self.drop)}
            kept = [output for output in model.graph.outputs if output.name not in dropped]
        if not kept:
            raise PassError("prune_outputs would drop every output")
        model.graph.set_outputs(kept)
        context.run(EliminateDeadNodes())
        return Contract()


@dataclass(frozen=True)
class AddOutputs(Edit):
    """Expose inner tensors as outputs, after those that the model has."""

    tensors: tuple[str, ...]
    """Names of tensors, or of nodes for their results. "*" exposes all that are computed."""
    names: Mapping[str, str] = field(default_factory=dict)
    """Other names for the new outputs, by the tensor's."""

    def apply(self, model: Model, context: Context) -> Contract:
        lookup = Lookup(model)
        values = dict.fromkeys(
            value
            for pattern in self.tensors
            for value in lookup.results(pattern, lambda v: is_inner(v) and not v.is_output)
        )
        names = select_renamed(self.names, (v.name for v in values), "tensor to expose named")
        wanted: dict[str, Value] = {}
        for value in values:
            # Tensors that passes made may share a name, since names are settled on saving.
            name = names.get(value.name) or unused_name(value.name, wanted)
            if wanted.setdefault(name, value) is not value:
                raise PassError(f"there would be two outputs named {name!r}. Rename one.")
        added = new_outputs(model, context, wanted)
        require_free(
            model, (o.name for o in added if not (o.value.is_input and o.name == o.value.name))
        )
        model.graph.set_outputs([*model.graph.outputs, *added])
        return SameTensors({output.name: output.value for output in model.graph.outputs})


@dataclass(frozen=True)
class Reorder(Edit):
    """Put inputs or outputs in another order. Those not named follow, as they were."""

    keeps_types = True

    inputs: tuple[str, ...] = ()
    """The inputs that come first."""
    outputs: tuple[str, ...] = ()
    """The outputs that come first."""

    def apply(self, model: Model, context: Context) -> Contract:
        if not (self.inputs or self.outputs):
            raise UsageError("reorder needs inputs or outputs")
        graph = model.graph
        outputs = [*find_outputs(model, self.outputs), *graph.outputs]
        graph.set_outputs(list({output.name: output for output in outputs}.values()))
        graph.set_inputs(list(dict.fromkeys([*find_inputs(model, self.inputs), *graph.inputs])))
        return Contract()
