"""Nodes that scale and shift by constants, as one kind of thing."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from onnxpass import Array, Builder, Node, Value, op, ops
from onnxpass.ops import Trait
from onnxpass_passes.common.regrouping import FLOATS, narrowed

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")

affine_op = op(*_ARITHMETIC, "Neg", "BatchNormalization")(...)
"""A node for which `Affine.of` may have an answer."""

_ONE, _ZERO = np.ones(1), np.zeros(1)


@dataclass(frozen=True)
class Affine:
    """`source * scale + shift`, with float64 vectors of one element or one for each channel."""

    source: Value
    scale: Array
    shift: Array
    axis: int | None = None
    """Where the channels lie, counted from the end. None if all elements are treated alike."""

    @staticmethod
    def of(node: Node | None) -> Affine | None:
        """What `node` does, if it is finite and keeps the shape of its operand."""
        if node is None or node.domain:
            return None
        if node.op_type in _ARITHMETIC:
            found = _of_arithmetic(node)
        elif node.op_type == "BatchNormalization":
            found = _of_batch_normalization(node)
        elif node.op_type == "Neg" and node.output.dtype in FLOATS:
            found = Affine(node.operands[0], -_ONE, _ZERO)
        else:
            return None
        is_finite = found and np.isfinite(found.scale).all() and np.isfinite(found.shift).all()
        return found if is_finite else None

    @property
    def scales(self) -> bool:
        """Whether `scale` has an effect."""
        return bool((self.scale != 1).any())

    @property
    def shifts(self) -> bool:
        """Whether `shift` has an effect."""
        return bool(self.shift.any())

    def then(self, outer: Affine) -> Affine | None:
        """This and then `outer`, unless their channels lie on different axes."""
        if self.axis and outer.axis and self.axis != outer.axis:
            return None
        shift = self.shift * outer.scale + outer.shift if self.shifts else outer.shift
        return Affine(self.source, self.scale * outer.scale, shift, self.axis or outer.axis)

    def across(self, node: Node, *, forward: bool) -> Affine | None:
        """The same scaling on the other side of a Transpose or a reshape."""
        if not (node.is_op("Transpose") or ops.has(node, Trait.RESHAPING)) or node.has_references:
            return None
        if self.axis is None:
            return self
        rule, before, after = ops.axis_rule(node), node.operands[0].rank, node.output.rank
        if rule is None or before is None or after is None:
            return None
        if forward:
            found = rule.of_operand(0, self.axis + before)
        else:
            found = rule.of_result(0, self.axis + after)
        if found is None or not (found.operands and found.results):
            return None
        axis = found.results[0] - after if forward else found.operands[0] - before
        return replace(self, axis=axis)

    def build(self, b: Builder) -> Value | None:
        """A Mul and an Add, as far as they are needed and the dtype can hold their constants."""
        result, dtype = self.source, self.source.dtype
        scale, shift = narrowed(self.scale, dtype), narrowed(self.shift, dtype)
        if scale is None or shift is None:
            return None
        if self.shifts and (self.scale == -1).all():
            return b.Sub(self._laid_out(shift), result)
        if self.scales:
            result = b.Mul(result, self._laid_out(scale))
        return b.Add(result, self._laid_out(shift)) if self.shifts else result

    def _laid_out(self, vector: Array) -> Array:
        if self.axis is None or vector.size == 1:
            return vector.reshape(())
        return vector.reshape(-1, *[1] * (-self.axis - 1))


def _of_arithmetic(node: Node) -> Affine | None:
    if node.attributes:  # Before opset 7 these choose another kind of broadcasting.
        return None
    source, other = node.operands
    is_mirrored = other.constant is None
    if is_mirrored:
        source, other = other, source
    tensor = other.constant
    if tensor is None or tensor.dtype not in FLOATS or not tensor.size:
        return None
    axes = [axis for axis in range(-len(tensor.shape), 0) if tensor.shape[axis] != 1]
    # A scalar fits an operand of any rank, even of one that is not known.
    shape = () if source.shape is None else source.shape
    if len(tensor.shape) > len(shape) or len(axes) > 1 or source.dtype != tensor.dtype:
        return None
    axis = axes[0] if axes else None
    if (axis and shape[axis] != tensor.size) or (is_mirrored and node.op_type == "Div"):
        return None
    vector = tensor.array.astype(np.float64).ravel()
    if node.op_type == "Add":
        return Affine(source, _ONE, vector, axis)
    if node.op_type == "Sub":
        sign = -_ONE if is_mirrored else _ONE
        return Affine(source, sign, -sign * vector, axis)
    with np.errstate(all="ignore"):
        return Affine(source, vector if node.op_type == "Mul" else 1 / vector, _ZERO, axis)


def _of_batch_normalization(node: Node) -> Affine | None:
    if node.output_count > 1 or node.has_references or node.get("training_mode"):
        return None
    source, *statistics = node.operands
    rank = source.rank
    if not node.get("is_test", 1) or not node.get("spatial", 1) or rank is None or rank < 2:
        return None
    tensors = [value.constant for value in statistics]
    arrays = [t.array.astype(np.float64) for t in tensors if t and t.size and len(t.shape) == 1]
    if len(arrays) < len(tensors) or source.dtype not in FLOATS:
        return None
    gain, bias, mean, variance = arrays
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + node.get("epsilon"))
        return Affine(source, scale, bias - mean * scale, 1 - rank)
