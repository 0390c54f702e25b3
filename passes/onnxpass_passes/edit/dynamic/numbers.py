"""Lengths that a model uses as numbers: read at run time, or baked into a constant."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxpass import Array, Model, Node, Value, ops
from onnxpass.ops import Trait
from onnxpass_passes.common.lookup import dependents
from onnxpass_passes.edit.dynamic.layouts import Layout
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
    if not numbers:
        return []
    reduced = [axis for value in node.operands for axis in _reduced_axes(propagation, value)]
    for axis in reduced:
        if isinstance(axis.frozen, int) and _holds(numbers, axis.frozen):
            text = f"the {axis.frozen} in {node} is not the length, and stays"
            propagation.limits.guesses.append(Guess(axis.lengths, text))
            return []
    own = [axis for value in node.operands for axis in propagation.layouts(value) if axis.lengths]
    if not own and not reduced:
        return []
    sizes = {length.frozen: frozenset([length.name]) for length in lengths} if own else {}
    count = Layout.of(*(factor for axis in reduced for factor in axis.factors))
    nearby = {axis.frozen: axis.lengths for axis in (*own, *reduced, count) if axis.lengths}
    for size, names in (sizes | nearby).items():
        if isinstance(size, int) and size > _COMMON_NUMBERS:
            forms = _derived_numbers(propagation, size) if size in nearby else {}
            for text, number in ({f"the number {size}": size} | forms).items():
                if _holds(numbers, number):
                    return [_warning(node, text, names)]
    return []


def _reduced_axes(propagation: Propagation, value: Value) -> list[Layout]:
    """The axes that follow a length, and that the producer of `value` has reduced."""
    node = value.producer
    if node is None or node not in propagation.mixers or not ops.has(node, Trait.REDUCING):
        return []
    kept = propagation.layouts(value)
    return [a for a in propagation.layouts(node.operands[0]) if a.lengths and a not in kept]


def _derived_numbers(propagation: Propagation, size: int) -> dict[str, float]:
    """What models commonly make of a size, by its description."""
    forms = {f"{size} - 1": float(size - 1)}
    # Attention scales by the root of a head's size, and a detector by strides such as 8 and 16.
    layouts = (axis for axes in propagation.dynamic.values() for axis in axes)
    may_be_stride = math.sqrt(size).is_integer() and len(propagation.frozen_lengths) > 1
    if not may_be_stride and Layout.fixed(size) not in layouts:
        forms[f"the square root of {size}"] = math.sqrt(size)
    return forms


def _holds(arrays: Sequence[Array], number: float) -> bool:
    """Whether some element is this number or its reciprocal."""
    return any(
        np.isclose(array, wanted, rtol=5e-4 if array.dtype == np.float16 else 1e-6, atol=0).any()
        for array in arrays
        for wanted in (number, 1 / number)
    )


def _warning(node: Node, number: str, names: frozenset[str]) -> str:
    return (
        f"{node} holds {number} or its reciprocal, which stays as it is. If that comes from "
        f"{' and '.join(map(repr, sorted(names)))}, the result is wrong at other sizes"
    )
