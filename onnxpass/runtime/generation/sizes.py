"""Choosing sizes for the dynamic axes of the inputs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from onnxpass import dims
from onnxpass.dims import Dim, Sym
from onnxpass.ir.types import OtherType, Shape, TensorType, Type, type_from_proto
from onnxpass.runtime.feeds import Feeds
from onnxpass.runtime.generation.strides import Downsampling, InputAxis
from onnxpass.runtime.generation.usage import Usage

Shapes: TypeAlias = dict[str, tuple[int, ...]]
Bindings: TypeAlias = dict[Sym, int]
"""The size that each of inference's symbols has in some feeds."""


class SizePlan(NamedTuple):
    """One guess at the sizes that a model takes."""

    batch: int
    length: int
    step: int
    """By how much each further dim is longer. Unequal sizes show up swapped axes."""
    aligned: bool = True
    """Whether a length is rounded up to a multiple of the model's stride."""


# The later entries suit models that need one particular size, or a multiple of some window.
SIZE_PLANS = [
    SizePlan(2, 7, 2),
    SizePlan(3, 12, 1, aligned=False),
    *(SizePlan(*plan) for plan in [(1, 5, 0), (2, 2, 0), (3, 3, 0), (2, 64, 32), (1, 32, 32)]),
    *(SizePlan(*plan) for plan in [(2, 64, 0), (1, 224, 0), (2, 256, 0), (1, 512, 0)]),
    *(SizePlan(*plan) for plan in [(1, 1024, 0), (1, 1, 0), (1, 16000, 0)]),
]

_MAX_STRIDE = 4096
_MAX_DOUBLED_STRIDE = 64


class Sizes:
    """Chooses the shapes of a graph's inputs."""

    def __init__(self, inputs: Sequence[Usage], windows: Mapping[InputAxis, Downsampling]) -> None:
        self._inputs = inputs
        self._declared = {usage.name: _declared_shape(usage) for usage in inputs}
        self._downsampling: dict[Dim, Downsampling] = {}
        for (name, axis), found in windows.items():
            if name in self._declared and found.stride <= _MAX_STRIDE:
                dim = self._declared[name][axis]
                self._downsampling[dim] = found.join(self._downsampling.get(dim, found))
        self.repeats_a_name = any(
            isinstance(dim, Sym) and shape.count(dim) > 1
            for shape in self._declared.values()
            for dim in shape
        )
        """Whether some input has one dim name on two axes, which may or may not be equal."""

    def choose(self, given: Mapping[str, int], plan: SizePlan, *, unequal: bool = False) -> Shapes:
        """The shape of each input. With `unequal`, an input's axes of one name differ."""
        fixed: dict[Dim, int] = {dims.symbol(name): size for name, size in given.items()}
        chosen: dict[tuple[Dim, int], int] = {}
        lengths: dict[object, int] = {}
        totals = []
        for axis, (dim, repeat) in self._dynamic_axes(fixed, unequal):
            key, is_batch = (dim, repeat), "batch" in str(dim).lower() and not repeat
            if axis == 0 or is_batch:
                chosen.setdefault(key, fixed.get(dim, plan.batch))
            elif key not in chosen and dim not in fixed and re.search(r"total|\+", str(dim)):
                totals.append(key)  # A decoder's mask covers the past and the new tokens.
            else:
                # Unnamed dims at the same axis are usually the same size.
                group = key if dims.is_named(dim) else axis
                length = self._length(dim, plan, len(lengths))
                size = lengths.setdefault(group, chosen.get(key, fixed.get(dim, length)))
                chosen.setdefault(key, size)
        chosen |= dict.fromkeys(totals, sum(lengths.values()) or plan.length)
        return {
            name: tuple(
                dim if isinstance(dim, int) else chosen[dim, repeat]
                for dim, repeat in _numbered(shape, fixed, unequal)
            )
            for name, shape in self._declared.items()
        }

    def _dynamic_axes(
        self, fixed: Mapping[Dim, int], unequal: bool
    ) -> Iterator[tuple[int, tuple[Dim, int]]]:
        for usage in self._inputs:
            for axis, key in enumerate(_numbered(self._declared[usage.name], fixed, unequal)):
                if isinstance(key[0], Sym):
                    yield axis, key

    def _length(self, dim: Dim, plan: SizePlan, earlier: int) -> int:
        """The size of a dim that comes after `earlier` others which are no batch."""
        stride, least = self._downsampling.get(dim, Downsampling())
        if stride == 1 or not plan.aligned:
            return max(plan.length, least) + plan.step * earlier
        count = -(-max(plan.length, least) // stride)
        if plan.step:
            # A last feature map of one pixel would leave most of each kernel unused.
            count = max(count, 2 if stride <= _MAX_DOUBLED_STRIDE else 1)
            count += -(-plan.step // stride) * earlier
        return count * stride


def bind(inputs: Sequence[Usage], shapes: Shapes) -> Bindings:
    """The sizes that inference's symbols have when the inputs are of these shapes."""
    return {
        dim: size
        for usage in inputs
        if usage.shape is not None and usage.name in shapes
        for dim, size in zip(usage.shape, shapes[usage.name], strict=False)
        if isinstance(dim, Sym)
    }


def shapes_of(feeds: Feeds) -> Shapes:
    """The shapes of the feeds that are tensors."""
    return {name: np.shape(v) for name, v in feeds.items() if not isinstance(v, list | dict)}


def item_type(declared: Type | None) -> TensorType | None:
    """The type of a tensor, or of those in a sequence or an optional, if it is known."""
    while isinstance(declared, OtherType):
        kind = declared.proto.WhichOneof("value")
        if kind not in ("sequence_type", "optional_type"):
            return None
        declared = type_from_proto(getattr(declared.proto, kind).elem_type)
    return declared if declared and declared.dtype else None


def _declared_shape(usage: Usage) -> Shape:
    kind = item_type(usage.type)
    return (2,) if kind is None or kind.shape is None else kind.shape


def _numbered(shape: Shape, fixed: Mapping[Dim, int], unequal: bool) -> list[tuple[Dim, int]]:
    """Each dim with the number of its earlier uses in `shape`, if those are to differ from it."""
    return [
        (dim, shape[:axis].count(dim) if unequal and dim not in fixed else 0)
        for axis, dim in enumerate(shape)
    ]
