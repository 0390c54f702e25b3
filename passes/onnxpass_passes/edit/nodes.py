"""The nodes that an edit takes out, and which of their results something has to stand in for."""

from __future__ import annotations

from collections.abc import Sequence

from onnxpass import Context, Model, Node, UsageError, Value
from onnxpass_passes.common.lookup import find_nodes, matching


def chosen_nodes(
    model: Model, context: Context, names: Sequence[str], op_types: Sequence[str]
) -> list[Node]:
    """As `find_nodes`, and tells the user of such ops in functions, which edits do not reach."""
    reachable = {node.op_type for node in model.graph.walk()}
    inside = {node.op_type for f in model.called_functions() for node in f.graph.walk()}
    for op_type in op_types:
        if matching(op_type, inside):
            tell_of_functions(context, op_type, also_outside=bool(matching(op_type, reachable)))
    return find_nodes(model, names, op_types)


def tell_of_functions(context: Context, what: str, *, also_outside: bool) -> None:
    """Warn that an edit leaves `what` inside functions. Raises `UsageError` if it leaves it all."""
    advice = "Run inline_functions first."
    if not also_outside:
        raise UsageError(f"{what} is found only inside functions. {advice}")
    context.warn(f"{what} stays as it is inside functions. {advice}")


def results_in_use(node: Node) -> list[Value]:
    """A node's results up to the last that is read, and at least the first."""
    counts = (count for count, value in enumerate(node.results, 1) if value.user_count)
    return node.results[: max(counts, default=1)]
