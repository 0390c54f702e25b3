"""Tied weights: a language model's last product often reads its embedding table.

In int8 that product needs weights in a form of its own, so it gets a copy while the search runs.
"""

from __future__ import annotations

from collections.abc import Callable

from onnxpass import Builder, Model, Node, Value, remove_if_unused


def untie(model: Model) -> Callable[[], None]:
    """Give products a copy of each table that they read. The result undoes that where it can."""
    lookups = (node.operands[0] for node in model.graph.walk() if node.is_op("Gather"))
    tables = dict.fromkeys(value for value in lookups if value.constant and value.rank == 2)
    copies: list[tuple[Value, Value, bool]] = []
    for table in tables:
        assert table.constant
        b = Builder(table.graph)
        transposed = [node.output for node in table.users if _swaps_axes(node)]
        for is_transposed, sources in ((False, [table]), (True, transposed)):
            uses = [use for v in sources for use in v.uses if use.node.is_op("MatMul", "Gemm")]
            if uses:
                data = table.constant.array.T if is_transposed else table.constant
                copy = b.constant(data, name=f"{table.name}_untied")
                copies.append((copy, table, is_transposed))
                for node, slot in uses:
                    node.set_input(slot, copy)
        remove_if_unused(transposed)

    def tie_again() -> None:
        for copy, table, is_transposed in copies:
            if copy.user_count:
                copy.replace_uses(Builder(table.graph).Transpose(table) if is_transposed else table)
                remove_if_unused([copy])

    return tie_again


def _swaps_axes(node: Node) -> bool:
    return node.is_op("Transpose") and tuple(node.get("perm", (1, 0))) == (1, 0)
