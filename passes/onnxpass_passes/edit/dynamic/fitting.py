"""Making a tensor that holds a frozen size, such as a table of positions, follow the input."""

from __future__ import annotations

import numpy as np

from onnxpass import Array, Builder, Graph, Node, Value
from onnxpass_passes.common.axes import source_axes
from onnxpass_passes.common.values import RESHAPES
from onnxpass_passes.edit.dynamic.marks import Mark, NotFollowedError, Size

_MAX_DEPTH = 50


class Fitter:
    """Builds sizes and fitted tensors, each once."""

    def __init__(self, graph: Graph, *, is_batch: bool) -> None:
        self.guesses: list[str] = []
        self.limits: list[str] = []
        """What has no more than the frozen number of places."""
        self._b, self._is_batch = Builder(graph), is_batch
        self._sizes: dict[tuple[Size, int], Value] = {}
        self._fitted: dict[tuple[Value, Mark], Value] = {}

    def size(self, size: Size, times: int = 1) -> Value:
        """A multiple of the size at run time, as a vector of one element."""
        if (size, times) not in self._sizes:
            b = self._b
            read = b.Gather(b.Shape(size.holder), [size.axis]) if times == 1 else self.size(size)
            self._sizes[size, times] = read if times == 1 else b.Mul(read, times)
        return self._sizes[size, times]

    def fit(self, value: Value, mark: Mark, depth: int = 0) -> Value:
        """`value` with the dynamic size where `mark` says that it has the frozen one."""
        if (value, mark) not in self._fitted:
            shape = value.shape or ()
            if not mark.is_outermost(shape) or not isinstance(mark.inner, int):
                raise NotFollowedError(value, "holds the size among others")
            self._fitted[value, mark] = self._fit(value, mark, depth)
        return self._fitted[value, mark]

    def _fit(self, value: Value, mark: Mark, depth: int) -> Value:
        b, node, array = self._b, value.producer, value.array
        if value.is_input and value.initializer is None:
            raise NotFollowedError(value, "is an input that has to change as well")
        if self._is_batch and mark.size.frozen == 1:
            return b.Tile(value, self._ones_but(value, mark, self.size(mark.size)))
        if array is not None:
            return self._constant(value, array, mark)
        if node is not None and depth < _MAX_DEPTH and (made := self._rebuilt(node, mark, depth)):
            return made
        return self._first_places(value, mark)

    def _rebuilt(self, node: Node, mark: Mark, depth: int) -> Value | None:
        b, value = self._b, node.output
        if node.is_op("ConstantOfShape", "Expand") and mark.inner == 1:
            target, rank = node.operands[-1], value.rank or 0
            data = node.operands[0] if node.is_op("Expand") else None
            axis = mark.axis - rank + (data.rank or 0 if data else 0)
            if data and axis >= 0 and (data.shape or ())[axis] != 1:
                data = self.fit(data, mark.on(axis), depth + 1)
            if target.shape == (rank,):
                target = b.Where(np.arange(rank) == mark.axis, self.size(mark.size), target)
                return b.like(node, *filter(None, [data]), target).output
        axes = (
            source_axes(node, mark.axis)
            if not node.is_op(*RESHAPES) or node.is_op("Unsqueeze")
            else None
        )
        if not axes or node.is_op("MatMul", "Gemm"):
            return None
        inputs = list(node.inputs)
        for slot, axis in axes.items():
            inputs[slot] = self.fit(node.operands[slot], mark.on(axis), depth + 1)
        return b.like(node, *inputs).output

    def _constant(self, value: Value, array: Array, mark: Mark) -> Value:
        b, frozen = self._b, mark.size.frozen
        blocks = np.split(array, frozen, mark.axis)
        if all(np.array_equal(block, blocks[0]) for block in blocks):
            self.guesses.append(f"{value.name!r} is the same at every place, and is repeated")
            return b.Tile(blocks[0], self._ones_but(value, mark, self.size(mark.size)))
        is_countable = mark.inner == 1 and array.dtype.kind in "if" and array.itemsize >= 4
        if is_countable and not self._is_batch and (np.diff(array, axis=mark.axis) == 1).all():
            self.guesses.append(f"{value.name!r} counts the positions, and became a Range")
            steps = b.Range(0, b.Squeeze(self.size(mark.size), axes=[0]), 1)
            layout = [-1 if axis == mark.axis else 1 for axis in range(array.ndim)]
            return b.Add(b.Reshape(b.Cast(steps, to=value.dtype), layout), blocks[0])
        return self._first_places(value, mark)

    def _first_places(self, value: Value, mark: Mark) -> Value:
        if self._is_batch:
            raise NotFollowedError(value, "differs from row to row")
        assert isinstance(mark.inner, int)
        self.guesses.append(
            f"{value.name!r} has {mark.size.frozen} places, and the first are taken"
        )
        self.limits.append(repr(value.name))
        return self._b.Slice(value, [0], self.size(mark.size, mark.inner), [mark.axis])

    def _ones_but(self, value: Value, mark: Mark, entry: Value) -> Value:
        return self._b.Where(np.arange(value.rank or 0) == mark.axis, entry, 1)
