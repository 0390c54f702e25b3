"""Which numbers a tensor can hold, and so whether a node may compute in a narrower type.

Intervals flow forward from constants, dims and small types, and backward from the readers that
fail on other numbers: an index lies within its table, and an entry of a shape is a size.

    real = Cast<int64>(Not(Equal(ids, 1)))    [0, 1]
    count = CumSum(real)                      [0, length]
    mixed = Mul(ids, 1000003)                 anything, unless `ids` also indexes a small table

Sums and products wrap around, so their low 32 bits come from the operands' low 32 bits alone.
Where the end of such a chain fits int32, the whole chain may therefore be computed in it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

import ml_dtypes

from onnxpass import DType, Node, TensorType, Use, Value, dims, ops
from onnxpass.ops import Trait
from onnxpass_passes.common.promotion import MANTISSA_BITS, is_number
from onnxpass_passes.common.solving import solve


class Interval(NamedTuple):
    """The numbers from `low` to `high`, both included. Either may be infinite."""

    low: float
    high: float

    @property
    def magnitude(self) -> float:
        """The greatest absolute value."""
        return max(-self.low, self.high)

    def within(self, other: Interval) -> bool:
        """Whether `other` holds all of these numbers."""
        return other.low <= self.low and self.high <= other.high


ANYTHING = Interval(-math.inf, math.inf)
_SIZES = Interval(0, dims.MAX_SIZE)


def limits(dtype: DType) -> Interval:
    """The finite numbers of a type."""
    if dtype is DType.BOOL:
        return Interval(0, 1)
    if dtype.is_integer:
        whole = ml_dtypes.iinfo(dtype.numpy)  # type: ignore[no-untyped-call]
        return Interval(int(whole.min), int(whole.max))
    if dtype in MANTISSA_BITS:
        real = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
        return Interval(-float(real.max), float(real.max))
    return ANYTHING


def whole_numbers(dtype: DType) -> Interval:
    """The integers that a type holds without a gap."""
    if dtype.is_float:
        greatest = 2 ** MANTISSA_BITS.get(dtype, 0)
        return Interval(-greatest, greatest)
    return limits(dtype)


def selects(node: Node) -> bool:
    """Whether each element of the result is one of an operand's, whatever their type."""
    return ops.has(node, Trait.MOVING) or (
        node.is_op(*_SELECTING) and node.get("reduction", "none") in ("none", "max", "min")
    )


def data_operands(node: Node) -> list[Value]:
    """The operands that have the type of the node's first result."""
    return [value for slot in _data_slots(node) if (value := node.inputs[slot])]


class Ranges:
    """The intervals of a graph's values, worked out on demand. Make a new one after an edit.

    Args:
        unbounded: Values that are taken to have a type so wide that they never wrap around.
    """

    def __init__(self, unbounded: Container[Value] = ()) -> None:
        self._unbounded = unbounded
        self._held: dict[Value, Interval] = {}
        self._required: dict[Value, Interval] = {}
        self._outputs = functools.cache(lambda graph: graph.outputs)

    def of(self, value: Value) -> Interval:
        """The numbers that `value` holds in every run that does not fail."""
        return solve(value, self._held, _sources, self._hold)

    def before_wrapping(self, node: Node) -> Interval:
        """The numbers that `node` would give as its first result if its type had no limits."""
        if node.has_references or node.attributes.get("broadcast"):
            return ANYTHING
        if not node.domain and (transfer := _TRANSFERS.get(node.op_type)):
            return transfer(node, [self.of(value) for value in data_operands(node)])
        return _hull(map(self.of, data_operands(node))) if selects(node) else ANYTHING

    def computes_same(
        self, node: Node, slots: Sequence[int], dtype: DType, narrowed: Container[Node] = ()
    ) -> bool:
        """Whether `node` gives the same integers if the operands in `slots` become `dtype`.

        Args:
            node: A node whose results follow the type of those operands, or do not depend on it.
            slots: All the slots of one type constraint.
            dtype: An integer or float type.
            narrowed: The readers of the result that will compute in `dtype` as well.
        """
        room = whole_numbers(dtype)
        operands = [value for slot in slots if (value := node.inputs[slot])]
        fitting = [self.of(value).within(room) for value in operands]
        if tuple(slots) != _data_slots(node):
            return all(fitting) and _reads_only_numbers(node, operands, dtype)
        result, exact = node.output, self.before_wrapping(node)
        may_wrap = result not in self._unbounded and not exact.within(limits(result.dtype))
        if dtype.is_float:
            is_whole = not node.is_op("Div", "Mod")
            return is_whole and all(fitting) and exact.within(room) and not may_wrap
        if may_wrap and dtype.bits > result.dtype.bits:
            return False
        if all(fitting) and exact.within(room):
            return True
        constants_fit = all(fits for fits, v in zip(fitting, operands, strict=True) if v.constant)
        if not (_keeps_low_bits(node) and constants_fit):
            return False
        return all(
            self.of(value).within(room)
            or all(self._reads_low_bits(use, dtype, narrowed) for use in value.uses)
            for value in node.results
        )

    def _reads_low_bits(self, use: Use, dtype: DType, narrowed: Container[Node]) -> bool:
        node, slot = use
        if node.is_return:
            stated = self._outputs(node.graph)[slot].type
            target = stated.dtype if isinstance(stated, TensorType) else DType.UNDEFINED
        elif node.is_op("Cast"):
            target = node.output.dtype
        else:
            return node in narrowed and _keeps_low_bits(node) and slot in _data_slots(node)
        return target.is_integer and target.bits <= dtype.bits

    def _hold(self, value: Value, _: object) -> Interval:
        room = ANYTHING if value in self._unbounded else limits(value.dtype)
        found = self._computed(value)
        found = found if found.within(room) else room
        return _common([found, solve(value, self._required, _readers_results, self._require)])

    def _computed(self, value: Value) -> Interval:
        if (array := value.array) is not None and is_number(value.dtype):
            return Interval(array.min().item(), array.max().item()) if array.size else _ZERO
        node = value.producer
        if node is None or not (value is node.outputs[0] or ops.has(node, Trait.MOVING)):
            return _SIZES if node and node.is_op("TopK") else ANYTHING
        if node.is_op("Cast", "CastLike"):
            source = node.operands[0]
            return self.of(source) if _is_whole(source) else ANYTHING
        found = self.before_wrapping(node)
        if value.elements and value not in self._unbounded:
            return _common([found, _hull(Interval(*dims.bounds(dim)) for dim in value.elements)])
        return found

    def _require(self, value: Value, _: object) -> Interval:
        # A reader in a body may never run.
        uses = (use for use in value.uses if use.node.graph is value.graph)
        return _common(map(self._required_by, uses))

    def _required_by(self, use: Use) -> Interval:
        node, slot = use
        if _passes_on_all(use):
            result = self._required[node.output]
            return Interval(-result.high, result.high) if node.is_op("Abs") else result
        if slot == 1 and node.is_op("Gather", "GatherElements", "Scatter", "ScatterElements"):
            size = _length(node.operands[0], node.get("axis"))
            return Interval(-size, size - 1)
        is_index = slot == 1 and node.is_op("GatherND", "ScatterND")
        is_shape = (slot == 1 and node.is_op("Expand", "Reshape")) or node.is_op("ConstantOfShape")
        return Interval(-dims.MAX_SIZE, dims.MAX_SIZE) if is_index or is_shape else ANYTHING


def _sources(value: Value) -> list[Value]:
    node = value.producer
    if node and node.is_op("Cast", "CastLike"):
        return list(filter(_is_whole, node.operands[:1]))
    return data_operands(node) if node and (node.op_type in _TRANSFERS or selects(node)) else []


def _readers_results(value: Value) -> list[Value]:
    return [use.node.output for use in value.uses if _passes_on_all(use)]


def _passes_on_all(use: Use) -> bool:
    """Whether every element of the operand shows in the result, so that it has its limits."""
    node, slot = use
    if node.is_op("Cast"):
        source, target = node.operands[0].dtype, node.output.dtype
        return source.is_integer and target.is_integer and limits(source).within(limits(target))
    keeps_all = ops.has(node, Trait.RESHAPING) or node.is_op("Abs", "Identity", "Transpose")
    return node.is_op("Concat") or (keeps_all and slot == 0)


def _is_whole(value: Value) -> bool:
    return value.dtype.is_integer or value.dtype is DType.BOOL


def _data_slots(node: Node) -> tuple[int, ...]:
    return next((c.operands for c in ops.type_constraints(node) if 0 in c.results), ())


def _reads_only_numbers(node: Node, operands: Iterable[Value], dtype: DType) -> bool:
    """Whether a type means nothing to the op. To Attention, a bool mask is not a float one."""
    if ops.has(node, Trait.COMPARING) or node.is_op("ArgMax", "ArgMin", "NonZero", "OneHot"):
        return True
    are_integers = dtype.is_integer and all(value.dtype.is_integer for value in operands)
    # An int32 takes no zero point, and onnx's inference fails on a Pad's axes in int32.
    return are_integers and not node.is_op("DequantizeLinear", "Pad")


def _keeps_low_bits(node: Node) -> bool:
    # Reductions are left out because onnxruntime sums integers as doubles.
    return ops.has(node, Trait.MOVING) or node.is_op("Add", "CumSum", "Mul", "Neg", "Sub", "Where")


def _length(value: Value, axis: object) -> float:
    """The most places that an axis may have."""
    shape = value.shape
    if shape is None or not isinstance(axis, int) or not -len(shape) <= axis < len(shape):
        return dims.MAX_SIZE
    return min(dims.bounds(shape[axis])[1], dims.MAX_SIZE)


def _hull(intervals: Iterable[Interval]) -> Interval:
    ends = [end for interval in intervals for end in interval]
    return Interval(min(ends), max(ends)) if ends else ANYTHING


def _common(intervals: Iterable[Interval]) -> Interval:
    low, high = ANYTHING
    for interval in intervals:
        low, high = max(low, interval.low), min(high, interval.high)
    # Only an empty tensor meets limits that exclude each other.
    return Interval(low, high) if low <= high else _ZERO


def _product(a: Interval, b: Interval) -> Interval:
    ends = [x * y if x and y else 0 for x in a for y in b]
    return Interval(min(ends), max(ends))


def _sum(_: Node, terms: Sequence[Interval]) -> Interval:
    return Interval(sum(term.low for term in terms), sum(term.high for term in terms))


def _quotient(node: Node, operands: Sequence[Interval]) -> Interval:
    a, b = operands
    smallest = max(b.low, -b.high, 1 if all(map(_is_whole, node.operands)) else 0)
    if not smallest:
        return ANYTHING
    greatest = a.magnitude / smallest
    return Interval(0 if min(a.low, b.low) >= 0 else -greatest, greatest)


def _remainder(node: Node, operands: Sequence[Interval]) -> Interval:
    a, b = operands
    signed = a if node.get("fmod") else b
    return Interval(-b.magnitude if signed.low < 0 else 0, b.magnitude)


def _running_sum(node: Node, operands: Sequence[Interval]) -> Interval:
    axis = node.get("axis")
    axis = axis[0] if isinstance(axis, tuple) and axis else axis
    return _product(operands[0], Interval(0, _length(node.operands[0], axis)))


def _total(node: Node, operands: Sequence[Interval]) -> Interval:
    x, axes = node.operands[0], node.get("axes")
    if x.rank is None:
        return ANYTHING
    summed = axes if isinstance(axes, tuple) and axes else range(x.rank)
    return _product(operands[0], Interval(0, math.prod(_length(x, axis) for axis in summed)))


def _extreme(node: Node, operands: Sequence[Interval]) -> Interval:
    # Of no elements it is the end of the type's range.
    shape, axes = node.operands[0].shape, node.get("axes")
    if shape is None:
        return ANYTHING
    sizes = [shape[axis] for axis in axes] if isinstance(axes, tuple) and axes else shape
    return operands[0] if all(dims.known_le(1, size) for size in sizes) else ANYTHING


def _dot_product(node: Node, operands: Sequence[Interval]) -> Interval:
    return _product(_product(*operands), Interval(0, _length(node.operands[0], -1)))


def _clip(node: Node, operands: Sequence[Interval]) -> Interval:
    (low, high), *bounds = operands
    if node.input(1):
        low, high = max(low, bounds[0].low), max(high, bounds[0].high)
    if node.input(2):
        low, high = min(low, bounds[-1].low), min(high, bounds[-1].high)
    return ANYTHING if node.attributes else Interval(low, high)


def _fill(node: Node, _: Sequence[Interval]) -> Interval:
    tensor = node.get("value")
    return _ZERO if tensor is None else Interval(tensor.array.item(), tensor.array.item())


def _or_zero(node: Node, operands: Sequence[Interval]) -> Interval:
    return ANYTHING if "value" in node.attributes else _hull([*operands, _ZERO])


_ZERO = Interval(0, 0)
_SELECTING = (
    "Clip",
    "Max",
    "Min",
    "OneHot",
    "Pad",
    "ScatterElements",
    "ScatterND",
    "TopK",
    "Where",
)

# By op: the interval of the first result, from those of the operands that have its type.
_TRANSFERS: dict[str, Callable[[Node, Sequence[Interval]], Interval]] = {
    "Abs": lambda _, x: Interval(0, x[0].magnitude),
    "Add": _sum,
    "ArgMax": lambda node, _: Interval(0, _length(node.operands[0], node.get("axis")) - 1),
    "ArgMin": lambda node, _: Interval(0, _length(node.operands[0], node.get("axis")) - 1),
    "Clip": _clip,
    "ConstantOfShape": _fill,
    "CumSum": _running_sum,
    "Div": _quotient,
    "MatMul": _dot_product,
    "Max": lambda _, x: Interval(max(i.low for i in x), max(i.high for i in x)),
    "Min": lambda _, x: Interval(min(i.low for i in x), min(i.high for i in x)),
    "Mod": _remainder,
    "Mul": lambda _, x: _product(*x),
    "Neg": lambda _, x: Interval(-x[0].high, -x[0].low),
    "NonMaxSuppression": lambda _, __: _SIZES,
    "NonZero": lambda _, __: _SIZES,
    "Pad": _or_zero,
    "Range": lambda _, x: _hull(x[:2]),
    "ReduceMax": _extreme,
    "ReduceMin": _extreme,
    "ReduceSum": _total,
    "Relu": lambda _, x: Interval(max(x[0].low, 0), max(x[0].high, 0)),
    "Shape": lambda _, __: _SIZES,
    "Sign": lambda _, __: Interval(-1, 1),
    "Sub": lambda _, x: Interval(x[0].low - x[1].high, x[0].high - x[1].low),
    "Sum": _sum,
    "Trilu": _or_zero,
}
