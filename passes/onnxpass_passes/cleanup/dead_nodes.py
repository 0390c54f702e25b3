"""Removing what no output depends on."""

from __future__ import annotations

from dataclasses import dataclass

from onnxpass import Context, Contract, Edit, Model, Pass, remove_if_unused


@dataclass(frozen=True)
class EliminateDeadNodes(Pass):
    """Remove the nodes, initializers and functions that no output depends on, in bodies too."""

    inputs: bool = False
    """Also remove the inputs that nothing reads, which changes the interface."""

    def run(self, model: Model, context: Context) -> None:
        for root in model.roots:
            remove_if_unused(value for scope in root.scopes() for value in scope.values())
        _remove_uncalled_functions(model)
        if self.inputs:
            context.run(_RemoveUnusedInputs())


@dataclass(frozen=True)
class _RemoveUnusedInputs(Edit):
    pass_name = "remove_unused_inputs"

    def apply(self, model: Model, context: Context) -> Contract:
        model.graph.set_inputs([value for value in model.graph.inputs if value.user_count])
        return Contract()


def _remove_uncalled_functions(model: Model) -> None:
    if not model.functions:
        return
    called = {function.key for function in model.called_functions()}
    if len(called) < len(model.functions):
        model.functions = {key: f for key, f in model.functions.items() if key in called}
