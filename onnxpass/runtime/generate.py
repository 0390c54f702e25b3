"""Making up feeds that make sense: ids within their table, masks with padding, distinct rows."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxpass import dims
from onnxpass.errors import RunError
from onnxpass.ir.graph import Graph, Value
from onnxpass.ir.tensors import Array
from onnxpass.ir.types import DType, OtherType, TensorType, Type, type_from_proto
from onnxpass.runtime.feeds import Feeds

MAX_FEED_BYTES = 1 << 30
"""No larger input is generated."""

_MOVES_ELEMENTS = frozenset(
    {
        "Cast",
        "Concat",
        "Expand",
        "Flatten",
        "Identity",
        "Reshape",
        "Slice",
        "Squeeze",
        "Transpose",
        "Unsqueeze",
    }
)
# (batch, length, by how much each further dim is longer). Unequal sizes show up swapped axes,
# and the later entries suit models that need multiples of a stride or one particular size.
_SIZE_PLANS = [
    *[(2, 7, 2), (3, 12, 1), (1, 5, 0), (2, 2, 0), (3, 3, 0), (2, 64, 32), (1, 32, 32)],
    *[(2, 64, 0), (1, 224, 0), (2, 256, 0), (1, 512, 0), (1, 1024, 0), (1, 1, 0), (1, 16000, 0)],
]


@dataclass(frozen=True)
class _Input:
    name: str
    type: Type | None
    table_rows: int | None
    """The size of the smallest table that the input indexes."""
    compared_to: tuple[int, ...]


class FeedGenerator:
    """Generates feeds for a graph as it was when this was made."""

    def __init__(self, graph: Graph) -> None:
        self._inputs = [_study(value) for value in graph.inputs if value.initializer is None]
        self._id_shapes = [
            spec.type.shape
            for spec in self._inputs
            if spec.table_rows and isinstance(spec.type, TensorType)
        ]

    def candidates(self, sizes: Mapping[str, int] | None = None) -> Iterator[Feeds]:
        """Feeds at one guess of the dynamic sizes after another; a model may reject some."""
        seen: list[list[tuple[int, ...]]] = []
        for seed, plan in enumerate(_SIZE_PLANS):
            try:
                feeds = self.generate(sizes, seed=seed, plan=plan)
            except RunError:
                if not seen:
                    raise
                continue
            seen.append([np.shape(item) for item in feeds.values()])
            if seen.count(seen[-1]) == 1 or seed == 1:
                yield feeds

    def generate(
        self,
        sizes: Mapping[str, int] | None = None,
        *,
        seed: int = 0,
        plan: tuple[int, int, int] = _SIZE_PLANS[0],
    ) -> dict[str, Any]:
        """One set of feeds, with these sizes for the named dims."""
        rng, chosen = np.random.default_rng(seed), self._choose_sizes(sizes or {}, plan)
        feeds: dict[str, Any] = {}
        for spec in self._inputs:
            kind = _item_type(spec.type)
            if kind is None:
                raise RunError(f"the input {spec.name!r} is of a type that cannot be generated")
            guess = (2,) if kind.shape is None else kind.shape
            shape = tuple(d if isinstance(d, int) else chosen.get(d, plan[0]) for d in guess)
            if math.prod(shape) * max(kind.dtype.numpy.itemsize, 4) > MAX_FEED_BYTES:
                raise RunError(f"the input {spec.name!r} would take over {MAX_FEED_BYTES >> 30} GB")
            is_sequence = isinstance(spec.type, OtherType) and "sequence" in str(spec.type)
            arrays = [
                np.asarray(self._fill(spec, kind, shape, rng, seed, plan[1])).astype(
                    kind.dtype.numpy
                )
                for _ in range(1 + is_sequence)
            ]
            feeds[spec.name] = arrays if is_sequence else arrays[0]
        return feeds

    def _choose_sizes(
        self, given: Mapping[str, int], plan: tuple[int, int, int]
    ) -> dict[dims.Dim, int]:
        batch, length, step = plan
        chosen: dict[dims.Dim, int] = {dims.symbol(name): size for name, size in given.items()}
        lengths: dict[object, int] = {}
        totals = []
        for spec in self._inputs:
            shape = spec.type.shape if isinstance(spec.type, TensorType) else None
            for axis, dim in enumerate(shape or ()):
                if isinstance(dim, int) or (dim in chosen and axis == 0):
                    continue
                if dim not in chosen and (axis == 0 or "batch" in str(dim).lower()):
                    chosen[dim] = batch
                elif dim not in chosen and re.search(r"total|\+", str(dim)):
                    totals.append(dim)
                elif "batch" not in str(dim).lower():
                    # Unnamed dims at the same axis are usually the same size.
                    key = dim if dims.is_named(dim) else axis
                    size = lengths.setdefault(key, chosen.get(dim, length + step * len(lengths)))
                    chosen.setdefault(dim, size)
        return chosen | dict.fromkeys(totals, sum(lengths.values()) or length)

    def _fill(
        self,
        spec: _Input,
        kind: TensorType,
        shape: tuple[int, ...],
        rng: np.random.Generator,
        seed: int,
        length: int,
    ) -> Array:
        name, dtype = spec.name.lower(), kind.dtype
        if dtype is DType.STRING:
            return rng.choice(["a", "the", "Model", "two words", "größe"], shape)
        beside_ids = len(shape) == 2 and not spec.table_rows and kind.shape in self._id_shapes
        if shape and ("mask" in name or (beside_ids and not re.search("pos|type|segment", name))):
            return _mask(shape, seed)
        if dtype is DType.BOOL:
            return rng.integers(0, 2, shape) if shape else np.array(seed % 2 == 0)
        if not dtype.is_integer:
            # Positive inputs keep a Log or Sqrt finite, so that there is something to compare.
            values = rng.standard_normal(shape, np.float32)
            return np.abs(values) + 0.05 if seed % 2 else values
        if "position" in name and shape:
            return np.broadcast_to(np.arange(shape[-1]) % (spec.table_rows or dims.MAX_SIZE), shape)
        if spec.table_rows:
            ids = rng.integers(
                min(spec.table_rows > 2, 1), min(spec.table_rows, _top(dtype)), shape
            )
            return ids * _mask(shape, seed) if len(shape) == 2 else ids
        if "len" in name and len(shape) <= 1:
            return np.maximum(length - np.arange(math.prod(shape)), 1).reshape(shape)
        if spec.compared_to and math.prod(shape) == 1:
            return np.full(shape, [*spec.compared_to, 1][seed % (len(spec.compared_to) + 1)])
        return rng.integers(1, _top(dtype) if dtype.bits <= 8 else 5, shape)


def _top(dtype: DType) -> int:
    return 1 << (dtype.bits - dtype.name.startswith("INT"))


def _mask(shape: Sequence[int], seed: int) -> Array:
    """Ones, then zeros: rows of different lengths."""
    rows, width = math.prod(shape[:-1]), shape[-1]
    lengths = np.maximum(width - (np.arange(rows) + seed % 2) * max(width // 4, 1), 1)
    return (np.arange(width) < lengths[:, None]).reshape(shape)


def _item_type(declared: Type | None) -> TensorType | None:
    while isinstance(declared, OtherType):
        kind = declared.proto.WhichOneof("value")
        if kind not in ("sequence_type", "optional_type"):
            return None
        declared = type_from_proto(getattr(declared.proto, kind).elem_type)
    return declared if declared and declared.dtype else None


def _study(source: Value) -> _Input:
    """Follow an integer input to the tables that it indexes and the numbers it is tested for."""
    tables: list[int] = []
    compared: list[int] = []
    pending = [source] if source.dtype.is_integer else []
    seen = set(pending)
    while pending:
        for node, slot in pending.pop().uses:
            if node.is_op("Gather") and slot == 1 and not node.has_references:
                shape = node.operands[0].shape or ()
                if -len(shape) <= node.get("axis") < len(shape):
                    tables += [rows for rows in [shape[node.get("axis")]] if isinstance(rows, int)]
            elif node.is_op("Equal"):
                other = node.operands[1 - slot].constant
                compared += (
                    [int(other.array.item())]
                    if other and other.size == 1 and other.dtype.is_integer
                    else []
                )
            elif node.is_op(*_MOVES_ELEMENTS) and (slot == 0 or node.is_op("Concat")):
                pending += [node.output] * (node.output not in seen)
                seen.add(node.output)
    return _Input(
        source.name, type_from_proto(source.declared), min(tables, default=None), tuple(compared)
    )
