"""Edits of the list of outputs."""

from __future__ import annotations

from dataclasses import dataclass

from onnxpass import Context, Contract, Edit, Model, PassError, UsageError, did_you_mean
from onnxpass_passes.cleanup import EliminateDeadNodes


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
            if name not in outputs:
                raise UsageError(f"the model has no output {name!r}.{did_you_mean(name, outputs)}")
        kept = dict.fromkeys(self.keep) or [name for name in outputs if name not in self.drop]
        if not kept:
            raise PassError("prune_outputs would drop every output")
        model.graph.set_outputs([outputs[name] for name in kept])
        context.run(EliminateDeadNodes())
        return Contract()
