"""Indexing as in numpy, and lists that hold tensors."""

from __future__ import annotations

from collections.abc import Sequence

from onnxpass import DType, UsageError, Value
from onnxpass_passes.common.values import END
from onnxpass_passes.edit.expression.emitter import NEGATIVE_AXES, Emitter, Operand
from onnxpass_passes.edit.expression.operators import common_dtype


def stack(b: Emitter, items: list[Operand]) -> Operand:
    """A list: plain data if all its items are, and else a vector of its scalars and vectors."""
    if not any(isinstance(item, Value | tuple) for item in items):
        return items
    dtype = common_dtype(items)
    vectors = [_vector(b, item, dtype) for item in items]
    return vectors[0] if len(vectors) == 1 else b.Concat(*vectors, axis=0)


def index(b: Emitter, x: Value, keys: Sequence[Operand]) -> Value:
    """`x[keys]`. A key is an integer, a slice, None, `...`, or a list or tensor of indices."""
    picks = [key for key in keys if key not in (None, ...) and not isinstance(key, slice)]
    if len(picks) > 1 and any(b.tensor(key).rank != 0 for key in picks):
        raise UsageError("beside a list of indices there can only be slices. Index in two steps.")
    keys = _without_ellipsis(keys, x.rank)
    # From the last key to the first, so that no step moves the axes that are still to come.
    axis = sum(key is not None for key in keys)
    for key in reversed(keys):
        if key is None:
            x = b.Unsqueeze(x, axes=[axis])
        else:
            axis -= 1
            x = _slice(b, x, axis, key) if isinstance(key, slice) else _pick(b, x, axis, key)
    return x


def _without_ellipsis(keys: Sequence[Operand], rank: int | None) -> list[Operand]:
    used = sum(key not in (None, ...) for key in keys)
    if rank is not None and used > rank:
        raise UsageError(f"{used} indices are too many for {rank} axes")
    if ... not in keys:
        return list(keys)
    if rank is None or keys.count(...) > 1:
        raise UsageError("`...` can stand only once, and only where the rank is known")
    place = keys.index(...)
    return [*keys[:place], *[slice(None)] * (rank - used), *keys[place + 1 :]]


def _pick(b: Emitter, x: Value, axis: int, key: Operand) -> Value:
    indices, size = b.tensor(key), x.shape[axis] if x.shape else None
    if not indices.dtype.is_integer:
        raise UsageError(f"an index must be an integer, not {indices.dtype}")
    if (known := indices.array) is not None and known.size:
        low, high = int(known.min()), int(known.max())
        if isinstance(size, int) and not -size <= low <= high < size:
            raise UsageError(f"an index is out of range for axis {axis}, whose size is {size}")
        if low < 0 and b.opset < NEGATIVE_AXES:
            length = b.Gather(b.Shape(x), axis)
            indices = b.Add(b.Mul(length, (known < 0).astype("int64")), known.astype("int64"))
    return b.Gather(x, indices, axis=axis)


def _slice(b: Emitter, x: Value, axis: int, key: slice) -> Value:
    start, stop, step = key.start, key.stop, 1 if key.step is None else key.step
    if type(step) is not int or not step:
        raise UsageError("the step of a slice must be an integer other than 0")
    for end in (start, stop):
        is_integer = end.dtype.is_integer if isinstance(end, Value) else type(end) is int
        if end is not None and not is_integer:
            raise UsageError("the ends of a slice must be integers")
    if step < 0:
        # Going backwards, Slice treats a start before the front unlike Python. So mirror first.
        x = b.Slice(x, starts=[-1], ends=[-END], axes=[axis], steps=[-1])
        start, stop = (None if end is None else _mirrored(b, end) for end in (start, stop))
    if start is None and stop is None and abs(step) == 1:
        return x
    starts, ends = _bound(b, start, 0), _bound(b, stop, END)
    steps = [abs(step)] if abs(step) != 1 else None
    return b.Slice(x, starts=starts, ends=ends, axes=[axis], steps=steps)


def _mirrored(b: Emitter, end: Operand) -> Operand:
    return b.Sub(-1, end) if isinstance(end, Value) else -1 - end


def _bound(b: Emitter, end: Operand, default: int) -> Operand:
    if isinstance(end, Value):
        return _vector(b, end, DType.INT64)
    return [default if end is None else end]


def _vector(b: Emitter, item: Operand, dtype: DType | None) -> Value:
    item = [item] if isinstance(item, int | float | str) else item
    value = b.cast(item, dtype) if dtype else b.tensor(item)
    if value.rank not in (0, 1):
        raise UsageError(f"a list holds scalars and vectors, not {value.type}. Use Concat.")
    return value if value.rank else b.Unsqueeze(value, axes=[0])
