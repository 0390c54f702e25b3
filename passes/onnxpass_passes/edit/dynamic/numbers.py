"""Lengths that a model uses as numbers: read at run time, or baked into a constant."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from onnxpass import Array, Model, Node, Value, ops
from onnxpass.ops import Trait
from onnxpass_passes.common.lookup import dependents
from onnxpass_passes.edit.dynamic.layouts import Layout
from onnxpass_passes.edit.dynamic.limits import Guess
from onnxpass_passes.edit.dynamic.propagation import Propagation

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


def check_numbers(propagation: Propagation, node: Node) -> list[str]:
    """Look for a length that is baked into a number, and return what to warn of.

    In `sum / 100` after a reduction over 100 places, that is likely enough to count as a guess.
    """
    if not propagation.frozen_lengths or not ops.has(node, Trait.ELEMENTWISE):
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
    for text, number, names in _suspects(propagation, node, reduced):
        if _holds(numbers, number):
            return [
                f"{node} holds {text} or its reciprocal, which stays as it is. If that comes from "
                f"{' and '.join(map(repr, sorted(names)))}, the result is wrong at other sizes"
            ]
    return []


def _suspects(
    propagation: Propagation, node: Node, reduced: Sequence[Layout]
) -> Iterator[tuple[str, float, frozenset[str]]]:
    """The numbers that `node` might make of a size: each in words, and the lengths behind it."""
    own = [axis for value in node.operands for axis in propagation.layouts(value) if axis.lengths]
    for name, frozen in propagation.frozen_lengths.items():
        if own and frozen > _COMMON_NUMBERS:
            yield f"the number {frozen}", frozen, frozenset([name])
    summed = Layout.of(*(factor for axis in reduced for factor in axis.factors))
    for axis in (*own, *reduced, summed):
        size = axis.frozen
        if isinstance(size, int) and size > _COMMON_NUMBERS:
            yield f"the number {size}", size, axis.lengths
            if axis is summed:  # As in a variance. Elsewhere 255 is no sign of a size of 256.
                yield f"{size} - 1", size - 1, axis.lengths
            if not _has_another_root(propagation, size):
                yield f"the square root of {size}", math.sqrt(size), axis.lengths


def _reduced_axes(propagation: Propagation, value: Value) -> list[Layout]:
    """The axes that follow a length, and that the producer of `value` has reduced."""
    node = value.producer
    if node is None or node not in propagation.mixers or not ops.has(node, Trait.REDUCING):
        return []
    kept = propagation.layouts(value)
    return [a for a in propagation.layouts(node.operands[0]) if a.lengths and a not in kept]


def _has_another_root(propagation: Propagation, size: int) -> bool:
    """Attention scales by the root of a head's size, and a detector by strides such as 8 and 16."""
    if len(propagation.frozen_lengths) > 1 and math.sqrt(size).is_integer():
        return True
    fixed = Layout.fixed(size)
    return any(fixed in axes for axes in propagation.dynamic.values())


def _holds(arrays: Sequence[Array], number: float) -> bool:
    """Whether some element is this number or its reciprocal."""
    return any(
        np.isclose(array, wanted, rtol=5e-4 if array.dtype == np.float16 else 1e-6, atol=0).any()
        for array in arrays
        for wanted in (number, 1 / number)
    )
