"""Lengths that a model uses as numbers: read at run time, or baked into a constant."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxpass import Model, Node, ops
from onnxpass.ops import Trait
from onnxpass_passes.common.lookup import dependents
from onnxpass_passes.edit.dynamic.limits import Guess
from onnxpass_passes.edit.dynamic.propagation import Propagation
from onnxpass_passes.edit.dynamic.selection import NewDim

_COMMON_NUMBERS = 32
"""A number up to this is too common to be taken for a size just because it equals one."""


def measuring_outputs(model: Model, propagation: Propagation) -> frozenset[str]:
    """The outputs whose values are computed from a length, as in `x / seq`."""
    measured, outputs = propagation.measured, model.graph.outputs
    readers = dependents(
        node
        for node in propagation.frozen.nodes
        if ops.has(node, Trait.ELEMENTWISE) and not measured.isdisjoint(node.operands)
        if node.output in propagation.dynamic or node.output.dtype.is_float
    )
    return frozenset(o.name for o in outputs if o.value in readers or o.value in measured)


def check_numbers(propagation: Propagation, node: Node, lengths: Sequence[NewDim]) -> list[str]:
    """Look for a length that is baked into a number, and return what to warn of.

    In `sum / 100` after a reduction over 100 places, that is likely enough to count as a guess.
    """
    if not lengths or not ops.has(node, Trait.ELEMENTWISE):
        return []
    arrays = (propagation.frozen.array(v) for v in node.operands if v not in propagation.measured)
    numbers = [a for a in arrays if a is not None and a.size <= 4 and a.dtype.kind in "fi"]

    def holds(size: object) -> bool:
        return isinstance(size, int) and any(
            np.isclose(array, number, rtol=1e-6, atol=0).any()
            for array in numbers
            for number in (size, 1 / size)
        )

    for value in node.operands if numbers else ():
        source = value.producer
        if source in propagation.mixers and source and ops.has(source, Trait.REDUCING):
            reduced = set(propagation.layouts(source.operands[0])) - set(propagation.layouts(value))
            for layout in reduced:
                if layout.lengths and holds(layout.frozen):
                    text = f"the {layout.frozen} in {node} is not the length, and stays"
                    propagation.limits.guesses.append(Guess(layout.lengths, text))
                    return []
    return [
        f"{node} holds the number {length.frozen} or its reciprocal, which stays as it is. If that "
        f"stands for {length.name!r}, the result is wrong at other sizes"
        for length in lengths
        if length.frozen > _COMMON_NUMBERS and holds(length.frozen)
        if any(value in propagation.dynamic for value in node.operands)
    ]
