"""The type constraints of op schemas, and the choice of a type that meets one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from onnxpass import DType, Graph, Node, PassError, TensorType, Use, Value
from onnxpass_passes.common.promotion import (
    NUMERIC,
    convert_exactly,
    has_kernel,
    is_number,
    kind,
    promotes,
)

_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
# These give whole numbers for whole numbers, so they compute the same in an integer type.
_SELECTIONS = (
    *("Clip", "Concat", "Expand", "Flatten", "Gather", "Identity", "Max", "Min", "Pad"),
    *("Reshape", "ScatterElements", "ScatterND", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
    "Where",
)
_ARITHMETIC = ("Abs", "Add", "Mul", "Neg", "Range", "Sub", "Sum")


@dataclass(frozen=True)
class Constraint:
    """Some operands of a node that must share one type, out of `allowed`."""

    node: Node
    variable: str
    operands: dict[int, Value]
    """By slot, those whose type is known."""
    allowed: frozenset[DType]

    @property
    def dtypes(self) -> list[DType]:
        """The different types that the operands have."""
        return list(dict.fromkeys(value.dtype for value in self.operands.values()))

    @property
    def is_met(self) -> bool:
        """Whether the operands are as the schema asks."""
        return len(self.dtypes) == 1 and self.dtypes[0] in self.allowed

    @property
    def types_result(self) -> bool:
        """Whether the node's first result has the operands' type."""
        known = self.node.signature
        return known is not None and known.output_types[0] == self.variable

    @property
    def problem(self) -> str:
        """What is wrong, in words."""
        if len(self.dtypes) > 1:
            return f"{self.node} mixes {' and '.join(map(str, self.dtypes))}"
        return f"{self.node} takes no {self.dtypes[0]} as input {min(self.operands)}"

    def choose(self, wanted: DType | None, needs_cast: Callable[[Value, DType], bool]) -> DType:
        """The type that loses nothing and needs the fewest Casts, or else the nearest one.

        `wanted` is the type that the readers of the node's result need, if they agree on one.
        """
        options = [dtype for dtype in NUMERIC if dtype in self.allowed]
        if not options or not all(map(is_number, self.dtypes)):
            raise PassError(f"{self.problem}, and no Cast between numbers repairs that")
        options = [d for d in options if has_kernel(self.node, self.variable, d)] or options
        wanted = wanted if self.types_result else None
        values, highest = set(self.operands.values()), max(map(kind, self.dtypes))

        def cost(dtype: DType) -> tuple[int, ...]:
            misses_result = wanted not in (None, dtype)
            casts = sum(needs_cast(value, dtype) for value in values) + misses_result
            # Integers divide as integers, however many Casts a float type would save.
            is_new, is_odd = dtype not in self.dtypes, dtype is DType.BFLOAT16
            return kind(dtype) > highest, casts, is_new, misses_result, is_odd

        if safe := [d for d in options if all(self._holds(v, d, wanted) for v in values)]:
            return min(safe, key=cost)
        return max(options, key=lambda d: (kind(d), d.bits, not d.name.startswith("U")))

    def _holds(self, value: Value, dtype: DType, wanted: DType | None) -> bool:
        if promotes(value.dtype, dtype):
            return True
        # A constant may take a narrower type, if the op then still computes the same numbers.
        node, tensor = self.node, value.constant
        if dtype is wanted and node.is_op(*_SELECTIONS, *_ARITHMETIC):
            is_harmless = True
        elif kind(dtype) == kind(value.dtype):
            is_harmless = dtype.is_float or dtype.bits >= 32 or node.is_op(*_SELECTIONS)
        else:
            is_harmless = False
        is_harmless = is_harmless or node.is_op(*_COMPARISONS)
        return is_harmless and tensor is not None and convert_exactly(tensor, dtype) is not None


def constraints_of(node: Node) -> Iterator[Constraint]:
    """What the schema asks of the element types of `node`'s operands."""
    known = node.signature
    if known is None:
        return
    groups: dict[str, dict[int, Value]] = {}
    for slot, value in enumerate(node.inputs):
        if value is not None and value.dtype and (variable := _variable(node, slot)):
            groups.setdefault(variable, {})[slot] = value
    for variable, operands in groups.items():
        yield Constraint(node, variable, operands, known.dtypes[variable])


def wanted_types(root: Graph) -> dict[Value, DType]:
    """For each value whose readers all need one type, that type."""
    wanted: dict[Value, DType] = {}
    declared = {scope: scope.outputs for scope in root.scopes()}

    def need(use: Use) -> DType | None:
        node, known = use.node, use.node.signature
        if node.is_return:
            output = declared[node.graph][use.slot]
            stated = output.declared and output.type
            return stated.dtype if isinstance(stated, TensorType) else None
        variable = _variable(node, use.slot)
        if known is None or variable is None:
            return None
        allowed = known.dtypes[variable]
        if len(allowed) == 1 or allowed == {DType.INT32, DType.INT64}:
            return max(allowed)
        passes_on = node.is_op(*_SELECTIONS, *_ARITHMETIC) and known.output_types[0] == variable
        return wanted.get(node.output) if passes_on else None

    for node in reversed(list(root.walk())):
        for value in node.results:
            needs = set(map(need, value.uses))
            if len(needs) == 1 and (dtype := needs.pop()):
                wanted[value] = dtype
    return wanted


def _variable(node: Node, slot: int) -> str | None:
    """The type variable of an operand, unless it is free, as the state of a Loop is."""
    known = node.signature
    if known is None or (slot >= len(known.input_types) and not known.variadic):
        return None
    is_last = slot >= len(known.input_types) - 1
    if is_last and known.variadic and not known.schema.inputs[-1].is_homogeneous:
        return None
    return known.input_type(slot)
