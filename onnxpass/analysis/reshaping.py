"""What a Reshape gives, where a 0 in its target copies a size and sizes may be 0 themselves."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from onnxpass import dims
from onnxpass.analysis.facts import NotKnown
from onnxpass.dims import Dim
from onnxpass.ir.types import Shape


def reshape_outcome(
    old: Sequence[Dim], target: Sequence[Dim], allowzero: bool, case: dims.Emptiness
) -> Shape | None:
    """The result's shape, or None if the Reshape fails. All dims are those of `case`.

    Raises `NotKnown` if that depends on more than which sizes are 0.
    """
    shape = list(target)
    for axis, entry in enumerate(target):
        if entry == 0 and not allowzero:
            if axis >= len(old):
                return None
            shape[axis] = old[axis]
        elif entry not in (0, -1) and not dims.known_le(1, entry):
            raise NotKnown
    if -1 not in target:
        fails = dims.known_different(dims.product(old), dims.product(shape))
        return None if fails else tuple(shape)
    axis = target.index(-1)
    others = shape[:axis] + shape[axis + 1 :]
    if 0 in others:
        # ONNX forbids this. With allowzero, onnxruntime goes by the sizes that are not 0, which
        # is what exporters count on while only the batch is empty.
        if not allowzero or case.empty > 1:
            return None
        old, others = ([size for size in side if size != 0] for side in (old, others))
    if not dims.known_le(1, divisor := dims.product(others)):
        raise NotKnown
    shape[axis] = dims.product(old) // divisor
    return tuple(shape)


@functools.lru_cache(maxsize=4096)
def reshape_result(old: Shape, target: Shape, allowzero: bool) -> tuple[Dim | None, ...] | None:
    """The dims of the result on any input for which there is one, with None for an unknown."""
    if not all(entry == -1 or dims.known_le(0, entry) for entry in target):
        return None
    copies = not allowzero
    usual = [old[a] if d == 0 and copies and a < len(old) else d for a, d in enumerate(target)]
    exact = [
        dims.nonzero_or(entry, old[axis]) if copies and entry != -1 and axis < len(old) else entry
        for axis, entry in enumerate(target)
    ]
    for shape in usual, exact:
        if -1 in target:
            axis = target.index(-1)
            shape[axis] = dims.product(old) // dims.product(shape[:axis] + shape[axis + 1 :])
    # Only with allowzero can a -1 stand beside an empty axis.
    fallback: list[Dim | None] = [
        None if entry == -1 and allowzero else dim for entry, dim in zip(target, exact, strict=True)
    ]
    is_plain = usual == exact and not (allowzero and -1 in target)
    cases = None if is_plain else dims.emptiness_cases([*old, *target])
    if cases is None:
        return tuple(fallback)
    holds = [True] * len(target)
    try:
        for case in cases:
            if actual := reshape_outcome(case(old), case(target), allowzero, case):
                holds = [h and a == b for h, a, b in zip(holds, actual, case(usual), strict=True)]
    except NotKnown:
        return tuple(fallback)
    return tuple(a if h else b for h, a, b in zip(holds, usual, fallback, strict=True))
