"""Edits of the list of outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxpass import Context, Contract, Edit, Model, PassError, UsageError
from onnxpass_passes.cleanup import EliminateDeadNodes
from onnxpass_passes.common.contracts import SameTensors
from onnxpass_passes.common.interface import new_output, require_free
from onnxpass_passes.common.lookup import Lookup, find_input, find_output


@dataclass(frozen=True)
class PruneOutputs(Edit):
    """Keep only some outputs, and drop the nodes that nothing needs any more."""

    keep: tuple[str, ...] = ()
    """Names of the outputs to keep, in the order wanted."""
    drop: tuple[str, ...] = ()
    """Names of the outputs to drop."""

    def apply(self, model: Model, context: Context) -> Contract:
        if bool(self.keep) == bool(self.drop):
            raise UsageError("prune_outputs takes either keep or drop")
        outputs = {output.name: output for output in model.graph.outputs}
        for name in self.keep + self.drop:
            find_output(model, name)
        kept = dict.fromkeys(self.keep) or [name for name in outputs if name not in self.drop]
        if not kept:
            raise PassError("prune_outputs would drop every output")
        model.graph.set_outputs([outputs[name] for name in kept])
        context.run(EliminateDeadNodes())
        return Contract()


@dataclass(frozen=True)
class AddOutputs(Edit):
    """Expose inner tensors as outputs, after those that the model has."""

    tensors: tuple[str, ...]
    """Names of tensors, or of nodes for their results."""
    names: Mapping[str, str] = field(default_factory=dict)
    """Other names for the new outputs, by the tensor's."""

    def apply(self, model: Model, context: Context) -> Contract:
        lookup = Lookup(model)
        values = dict.fromkeys(value for name in self.tensors for value in lookup.results(name))
        for name in self.names.keys() - {value.name for value in values}:
            raise UsageError(f"{name!r} in names is not among the tensors")
        added = [new_output(model, context, v, self.names.get(v.name, v.name)) for v in values]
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
        first = [find_output(model, name) for name in dict.fromkeys(self.outputs)]
        graph.set_outputs([*first, *(o for o in graph.outputs if o.name not in self.outputs)])
        inputs = [find_input(model, name) for name in self.inputs]
        graph.set_inputs(list(dict.fromkeys([*inputs, *graph.inputs])))
        return Contract()
