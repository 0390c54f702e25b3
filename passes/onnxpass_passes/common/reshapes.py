"""Finding a constant Reshape target that is right even where sizes are 0.

[N, M, 4] becomes [N, M, 2, 2] with the target [0, 0, 2, 2], in which a 0 copies a size. It seems to
become [N, 4 * M] with [0, -1], but that fails for N = 0. So each candidate is tried, symbolically,
for every choice of which dims are 0.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

from onnxpass import Builder, Dim, NotKnown, Shape, Value, dims, reshape_outcome

ReshapeStep = tuple[Shape, bool]
"""The target of a Reshape, and its allowzero."""


def reshaped(b: Builder, value: Value, shape: Shape) -> Value | None:
    """`value` in another shape of as many elements, if constants can say which."""
    old = value.shape
    if old is None or old == shape:
        return None if old is None else value
    constant = constant_target(old, ((shape, True),))
    return None if constant is None else b.Reshape(value, list(constant))


@functools.lru_cache(maxsize=4096)
def constant_target(old: Shape, steps: tuple[ReshapeStep, ...]) -> Shape | None:
    """A target of numbers that takes `old` where `steps` do."""
    cases = dims.emptiness_cases([*old, *(dim for entries, _ in steps for dim in entries)])
    try:
        usual = cases and steps and _outcome(old, steps, cases[0])
    except NotKnown:
        return None
    if not cases or not usual:
        return None
    candidates = _candidates(cases[0](old), usual)
    return next((c for c in candidates if steps_agree(old, steps, ((c, False),))), None)


def _candidates(old: Shape, new: Sequence[Dim]) -> Iterator[Shape]:
    choices = [
        [dim] if isinstance(dim, int) else [0, -1] if old[axis : axis + 1] == (dim,) else [-1]
        for axis, dim in enumerate(new)
    ]
    return (c for c in itertools.islice(itertools.product(*choices), 16) if c.count(-1) <= 1)


def steps_agree(
    old: Shape, steps: tuple[ReshapeStep, ...], others: tuple[ReshapeStep, ...]
) -> bool:
    """Whether `others` give what `steps` give, wherever those do not fail."""
    cases = dims.emptiness_cases([*old, *(dim for entries, _ in steps for dim in entries)])
    if not steps or not cases:
        return False
    try:
        return all(_outcome(old, steps, c) in (None, _outcome(old, others, c)) for c in cases)
    except NotKnown:
        return False


def _outcome(old: Shape, steps: tuple[ReshapeStep, ...], case: dims.Emptiness) -> Shape | None:
    shape: Shape | None = case(old)
    for entries, allowzero in steps:
        shape = None if shape is None else reshape_outcome(shape, case(entries), allowzero, case)
    return shape
