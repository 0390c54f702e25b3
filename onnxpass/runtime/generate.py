"""Making up feeds that make sense for a graph, and changing feeds to look for trouble."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnxpass import ops
from onnxpass.dims import Sym
from onnxpass.errors import RunError
from onnxpass.ir.graph import Graph
from onnxpass.ir.types import OtherType
from onnxpass.runtime.feeds import Feeds
from onnxpass.runtime.generation import explorations, variations
from onnxpass.runtime.generation.operands import Role
from onnxpass.runtime.generation.sizes import (
    SIZE_PLANS,
    Shapes,
    SizePlan,
    Sizes,
    bind,
    item_type,
    shapes_of,
)
from onnxpass.runtime.generation.strides import downsampling
from onnxpass.runtime.generation.usage import Usage, study_inputs
from onnxpass.runtime.generation.values import fill

MAX_FEED_BYTES = 1 << 30
"""The most that the generated inputs of one run take, all together."""

_SEQUENCE_LENGTH = 2


class FeedGenerator:
    """Generates feeds for a graph as it was when this was made. Equal calls give equal feeds."""

    def __init__(self, graph: Graph) -> None:
        scopes = (scope for root in graph.module.roots for scope in root.scopes())
        nodes = [node for scope in scopes for node in scope.unordered_nodes]
        self._inputs = study_inputs(graph, nodes)
        stored = {value.name for value in graph.inputs if value.initializer is not None}
        self._required = [usage for usage in self._inputs if usage.name not in stored]
        self._sizes = Sizes(self._required, downsampling(graph, nodes))
        self._size_conditions = explorations.size_conditions(nodes)
        self._selects = any(ops.has(node, ops.Trait.DATA_DEPENDENT) for node in nodes)

    def generate(
        self,
        sizes: Mapping[str, int] | None = None,
        *,
        seed: int = 0,
        plan: tuple[int, int, int] | SizePlan = SIZE_PLANS[0],
    ) -> dict[str, Any]:
        """One set of feeds for the inputs that have no default.

        Args:
            sizes: Sizes for named dims.
            seed: Chooses the values.
            plan: For the other dims: the batch, a length, and how much longer each next one is.

        Raises:
            RunError: An input is of a type that cannot be generated, or all are too large.
        """
        return self._fill(self._sizes.choose(sizes or {}, SizePlan(*plan)), seed)

    def candidates(self, sizes: Mapping[str, int] | None = None) -> Iterator[Feeds]:
        """Feeds at one guess of the dynamic sizes after another; a model may reject some.

        Axes of one input that share a name get unequal sizes first, and then equal ones.
        Raises `RunError` if nothing at all can be generated.
        """
        guesses = [
            self._sizes.choose(sizes or {}, plan, unequal=unequal)
            for plan in SIZE_PLANS
            for unequal in ((True, False) if self._sizes.repeats_a_name else (False,))
        ]
        # The second guess stays even with the sizes of the first, for the sake of its values.
        guesses = [g for place, g in enumerate(guesses) if place == 1 or g not in guesses[:place]]
        fitting = [shapes for shapes in guesses if self._bytes(shapes) <= MAX_FEED_BYTES]
        for seed, shapes in enumerate(fitting or guesses):
            yield self._fill(shapes, seed)

    def variations(self, feeds: Feeds) -> Iterator[Feeds]:
        """At most four changes of feeds that work, which stay valid and look for trouble.

        They have masks with left padding and holes, large ids and rows of different scales; other
        values for the inputs with defaults; and whole numbers and exact zeros.
        """
        room = MAX_FEED_BYTES - sum(np.asarray(feeds[name]).nbytes for name in shapes_of(feeds))
        varied = variations.variations(self._inputs, feeds, room)
        if self._selects and (rows := self._with_two_rows(feeds)) is not feeds:
            # Only a batch can have rows that select different numbers of things.
            yield next(variations.variations(self._inputs, rows, room), rows)
            varied = itertools.islice(varied, 3)
        yield from varied

    def explorations(self, feeds: Feeds) -> Iterator[Feeds]:
        """A long series of changes of `feeds` that may reach what has not run, likeliest first.

        They have flipped bools, values and sizes around the constants that they are compared
        with, other trip counts, and other scales and signs. The model may reject any of them.
        """
        yield from explorations.other_conditions(self._inputs, feeds)
        sizes = bind(self._required, shapes_of(feeds))
        for symbol, size in explorations.critical_sizes(self._size_conditions, sizes):
            yield from self._resized(feeds, symbol, size)
        yield from explorations.other_values(self._inputs, feeds)

    def _resized(self, feeds: Feeds, symbol: Sym, size: int) -> Iterator[Feeds]:
        """`feeds` with the inputs that have this dim made anew, if they stay within the limit."""
        old = shapes_of(feeds)
        new = {
            usage.name: tuple(
                size if dim == symbol else length
                for dim, length in zip(usage.shape, old[usage.name], strict=True)
            )
            for usage in self._required
            if usage.shape is not None and symbol in usage.shape and usage.name in old
        }
        if self._bytes(old | new) <= MAX_FEED_BYTES:
            yield {**feeds, **self._fill(new, seed=0, beside=old)}

    def _with_two_rows(self, feeds: Feeds) -> Feeds:
        """A batch of one, repeated along every input that has that dynamic axis."""
        shapes = shapes_of(feeds)
        batched = [
            usage.name
            for usage in self._required
            if usage.shape and isinstance(usage.shape[0], Sym) and shapes[usage.name][0] == 1
            if len(usage.shape) > 1 or usage.role is Role.LENGTH
        ]
        if not batched or 2 * self._bytes(shapes) > MAX_FEED_BYTES:
            return feeds
        return {**feeds, **{name: np.repeat(feeds[name], 2, axis=0) for name in batched}}

    def _fill(self, shapes: Shapes, seed: int, beside: Shapes | None = None) -> dict[str, Any]:
        """Values for the inputs in `shapes`, which go with other inputs of the shapes `beside`."""
        if (needed := self._bytes(shapes)) > MAX_FEED_BYTES:
            largest = max(shapes, key=lambda name: math.prod(shapes[name]))
            raise RunError(
                f"the inputs would take over {MAX_FEED_BYTES / 2**30:.3g} GB: {needed / 2**30:.3g} "
                f"GB in all, with {largest!r} the largest"
            )
        rng, sizes = np.random.default_rng(seed), bind(self._required, (beside or {}) | shapes)
        feeds: dict[str, Any] = {}
        for usage in self._required:
            if usage.name not in shapes:
                continue
            kind = item_type(usage.type)
            if kind is None:
                raise RunError(f"the input {usage.name!r} is of a type that cannot be generated")
            arrays = [
                fill(usage, kind.dtype, shapes[usage.name], sizes, rng, seed)
                for _ in range(_array_count(usage))
            ]
            feeds[usage.name] = arrays if _is_sequence(usage) else arrays[0]
        return feeds

    def _bytes(self, shapes: Shapes) -> int:
        """Narrow types count as float32, which they are drawn in."""
        return sum(
            math.prod(shapes[usage.name]) * max(kind.dtype.numpy.itemsize, 4) * _array_count(usage)
            for usage in self._required
            if usage.name in shapes and (kind := item_type(usage.type))
        )


def _is_sequence(usage: Usage) -> bool:
    if not isinstance(usage.type, OtherType):
        return False
    proto = usage.type.proto
    return proto.HasField("sequence_type") or proto.optional_type.elem_type.HasField(
        "sequence_type"
    )


def _array_count(usage: Usage) -> int:
    return _SEQUENCE_LENGTH if _is_sequence(usage) else 1
