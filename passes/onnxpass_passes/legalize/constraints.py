"""The choice of an element type for operands that break a constraint of their op's schema."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import ml_dtypes

from onnxpass import DType, Graph, Node, PassError, TensorType, Use, Value, ops
from onnxpass.ops import Trait, TypeConstraint
from onnxpass_passes.common.promotion import NUMERIC, convert_exactly, is_number, kind, promotes
from onnxpass_passes.common.ranges import Ranges, limits, selects

_MAX_FOLLOWED = 64
"""How many nodes may take their type from a narrowed constant. Past that, it is not narrowed."""


@dataclass(frozen=True)
class Mismatch:
    """Operands of a node that must share one type out of some, and do not."""

    node: Node
    constraint: TypeConstraint
    operands: dict[int, Value]
    """By slot, those whose type is known."""

    @property
    def dtypes(self) -> list[DType]:
        """The different types that the operands have."""
        return list(dict.fromkeys(value.dtype for value in self.operands.values()))

    @property
    def problem(self) -> str:
        """What is wrong, in words."""
        if len(self.dtypes) > 1:
            return f"{self.node} mixes {' and '.join(map(str, self.dtypes))}"
        return f"{self.node} takes no {self.dtypes[0]} as input {min(self.operands)}"

    def choose(
        self, wanted: Collection[DType], needs_cast: Callable[[Value, DType], bool]
    ) -> DType:
        """The type that loses nothing and needs the fewest Casts, or else the nearest one.

        Args:
            wanted: The types that all readers of the node's result take, if they are particular.
            needs_cast: Whether a value can take a type only by a new Cast.

        Raises:
            PassError: The operands, or the types allowed, are not numbers.
        """
        options = [dtype for dtype in NUMERIC if dtype in self.constraint.allowed]
        if not options or not all(map(is_number, self.dtypes)):
            raise PassError(f"{self.problem}, and no Cast between numbers repairs that")
        variable = self.constraint.variable
        options = [d for d in options if ops.has_kernel(self.node, {variable: d})] or options
        wanted = wanted if 0 in self.constraint.results else ()
        values, highest = set(self.operands.values()), max(map(kind, self.dtypes))

        def cost(dtype: DType) -> tuple[int, ...]:
            misses_result = bool(wanted) and dtype not in wanted
            casts = sum(needs_cast(value, dtype) for value in values) + misses_result
            # Integers divide as integers, however many Casts a float type would save.
            is_new, is_odd = dtype not in self.dtypes, dtype is DType.BFLOAT16
            return kind(dtype) > highest, casts, is_new, misses_result, is_odd

        if safe := [dtype for dtype in options if self._loses_nothing(dtype, wanted)]:
            return min(safe, key=cost)
        return max(options, key=lambda d: (kind(d), d.bits, not d.name.startswith("U")))

    def _loses_nothing(self, dtype: DType, wanted: Collection[DType]) -> bool:
        wider = [value for value in self.operands.values() if not promotes(value.dtype, dtype)]
        if not wider:
            return True
        # A constant may take a narrower type, if the same numbers are then still computed.
        if not all(_can_take(value, dtype) for value in wider):
            return False
        if ops.has(self.node, Trait.COMPARING):
            return True
        changes_kind = any(kind(value.dtype) != kind(dtype) for value in wider)
        if changes_kind and not (dtype in wanted and _keeps_whole_numbers(self.node)):
            return False
        if dtype.is_float:
            return dtype in wanted or not _may_overflow(self.node, dtype, wanted)
        return 0 not in self.constraint.results or _stays_within(self.node, dtype)


def mismatches_of(node: Node) -> Iterator[Mismatch]:
    """The constraints that `node` breaks. Each is looked at once the one before is dealt with."""
    for constraint in ops.type_constraints(node):
        slots = constraint.operands
        typed = {slot: value for slot in slots if (value := node.inputs[slot]) and value.dtype}
        dtypes = {value.dtype for value in typed.values()}
        if len(dtypes) > 1 or not dtypes <= constraint.allowed:
            yield Mismatch(node, constraint, typed)


def wanted_types(root: Graph) -> dict[Value, frozenset[DType]]:
    """For each value whose readers all need one type, or else an index, the types that do."""
    wanted: dict[Value, frozenset[DType]] = {}
    declared = {scope: scope.outputs for scope in root.scopes()}
    constraints = functools.cache(_constraints_by_slot)

    def need(use: Use) -> frozenset[DType]:
        if use.node.is_return:
            output = declared[use.node.graph][use.slot]
            stated = output.declared and output.type
            return frozenset([stated.dtype] if isinstance(stated, TensorType) else [])
        if (constraint := constraints(use.node).get(use.slot)) is None:
            return frozenset()
        if len(constraint.allowed) == 1 or constraint.allowed == {DType.INT32, DType.INT64}:
            return constraint.allowed
        passes_on = 0 in constraint.results and _keeps_whole_numbers(use.node)
        return wanted.get(use.node.output, frozenset()) if passes_on else frozenset()

    for node in reversed(list(root.walk())):
        for value in node.results:
            if needs := [need(use) for use in value.uses]:
                wanted[value] = frozenset.intersection(*needs) - {DType.UNDEFINED}
    return wanted


def _constraints_by_slot(node: Node) -> dict[int, TypeConstraint]:
    return {slot: each for each in ops.type_constraints(node) for slot in each.operands}


def _can_take(value: Value, dtype: DType) -> bool:
    """Whether `value` promotes to `dtype`, or is a constant that it holds."""
    if promotes(value.dtype, dtype):
        return True
    return value.constant is not None and convert_exactly(value.constant, dtype) is not None


def _keeps_whole_numbers(node: Node) -> bool:
    """Whether whole numbers give whole numbers, so that integers compute what floats do."""
    return selects(node) or node.is_op("Abs", "Add", "Mul", "Neg", "Range", "Sub", "Sum")


def _may_overflow(node: Node, dtype: DType, wanted: Collection[DType]) -> bool:
    """Whether `node` may give an infinity in a float type that a wider one would not."""
    if dtype.bits >= 32 and DType.FLOAT64 not in wanted:
        return False
    # What is less than half a step above the greatest float is rounded down to it.
    step = float(ml_dtypes.finfo(dtype.numpy).eps)  # type: ignore[no-untyped-call]
    return Ranges().before_wrapping(node).magnitude > limits(dtype).high * (1 + step / 4)


def _stays_within(start: Node, dtype: DType) -> bool:
    """Whether `start`, and all that takes its type from it, computes the same in `dtype`."""
    slots = {start: next(c.operands for c in ops.type_constraints(start) if 0 in c.results)}
    results, pending = set(start.results), [start]
    constraints = functools.cache(_constraints_by_slot)
    while pending:
        for use in (use for value in pending.pop().results for use in value.uses):
            node, constraint = use.node, constraints(use.node).get(use.slot)
            if node.bodies or node.graph.module.callee(node) or len(slots) > _MAX_FOLLOWED:
                return False
            if node in slots or constraint is None or 0 not in constraint.results:
                continue
            # A reader that meets a wider operand is promoted anyway.
            operands = filter(None, (node.inputs[slot] for slot in constraint.operands))
            if dtype in constraint.allowed and all(
                value.constant is None or _can_take(value, dtype) for value in operands
            ):
                slots[node] = constraint.operands
                results.update(node.results)
                pending.append(node)
    ranges = Ranges(unbounded=results)
    return all(ranges.computes_same(node, slots[node], dtype, slots) for node in slots)
