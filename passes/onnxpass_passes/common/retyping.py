"""Making nodes compute in another element type, with Casts only where a region of them ends."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from onnxpass import Builder, DType, Node, Tensor, Value, ops, remove_if_unused
from onnxpass.ops import TypeConstraint
from onnxpass_passes.common.promotion import convert_exactly, holds_exactly, is_number
from onnxpass_passes.common.ranges import Ranges, limits, whole_numbers
from onnxpass_passes.common.regrouping import peak
from onnxpass_passes.common.values import producer

Plan: TypeAlias = dict[Node, dict[str, DType]]
"""For some nodes, in the graph's order, the new type of each type variable that changes."""

_ANY_TYPE = ("Cast", "Shape", "Size")
"""Ops that take every type alike, so that converting their operand would gain nothing."""


def constraints_with(node: Node, dtype: DType) -> list[TypeConstraint]:
    """The type constraints of `node` whose operands are all of this type."""
    if node.bodies or node.has_references or node.is_op("BitCast", "CastLike", *_ANY_TYPE):
        return []
    if not all(value.dtype for value in (*node.operands, *node.results)):
        return []
    return [
        constraint
        for constraint in ops.type_constraints(node)
        if {value.dtype for value in operands_of(node, constraint)} == {dtype}
    ]


def operands_of(node: Node, constraint: TypeConstraint) -> list[Value]:
    """The operands that a type constraint binds."""
    return [value for slot in constraint.operands if (value := node.inputs[slot])]


class Retyper:
    """Rebuilds nodes in other types. It remembers each conversion, so that none is made twice."""

    def __init__(self, ranges: Ranges | None = None) -> None:
        self.ranges = ranges or Ranges()
        self._copies: dict[tuple[Value, DType], Value] = {}
        self._originals: dict[Value, Value] = {}

    def plan(self, nodes: Iterable[Node], old: DType, new: DType) -> Plan:
        """For each of `nodes`, given in order, the type variables that may go from `old` to `new`.

        Integers must stay the same numbers. From one float type to another, rounding may differ.
        """
        plan: Plan = {}
        narrowed: set[Node] = set()
        # Whether a node may wrap around depends on its readers, so they are decided first.
        for node in reversed(list(nodes)):
            for constraint in constraints_with(node, old):
                dtypes = {**plan.get(node, {}), constraint.variable: new}
                if new not in constraint.allowed or not ops.has_kernel(node, dtypes):
                    continue
                if self._computes_same(node, constraint, old, new, narrowed):
                    plan[node] = dtypes
                    if 0 in constraint.results:
                        narrowed.add(node)
        return dict(reversed(plan.items()))

    def rebuild(self, b: Builder, node: Node, dtypes: Mapping[str, DType]) -> list[Value | None]:
        """Build `node` with these types for its type variables. The results are cast back."""
        rebuilt = b.like(node, *self._inputs(node, dtypes))
        rebuilt.name = node.name
        pairs = zip(node.outputs, rebuilt.outputs, strict=True)
        return [old and new and self.cast_back(b, new, old.dtype) for old, new in pairs]

    def cast_back(self, b: Builder, value: Value, dtype: DType) -> Value:
        """A Cast of `value` to its former type, which readers that are rebuilt too will skip."""
        if value.dtype in (dtype, DType.UNDEFINED):
            return value
        label = value.producer.name if value.producer else ""
        cast = b.Cast(value, to=dtype, name=label and f"{label}/Cast")
        self._originals[cast] = value
        return cast

    def adopt_casts(self, nodes: Iterable[Node], dtype: DType) -> None:
        """Treat those of `nodes` that cast to `dtype` without loss as if `cast_back` made them."""
        for node in nodes:
            is_cast = node.is_op("Cast") and node.output.dtype is dtype
            if is_cast and holds_exactly(dtype, node.operands[0].dtype):
                self._originals[node.output] = node.operands[0]

    def is_cast_back(self, value: Value) -> bool:
        """Whether `cast_back` made `value`."""
        return value in self._originals

    def carry_out(self, plan: Plan) -> None:
        """Change the nodes of `plan` in place, so that they keep their names."""
        for node, dtypes in plan.items():
            operands, olds = node.operands, [(v, v.dtype, v.uses) for v in node.results]
            for slot, value in enumerate(self._inputs(node, dtypes)):
                node.set_input(slot, value)
            for value, dtype, uses in olds:
                value.replace_uses(self.cast_back(Builder(node.graph), value, dtype), uses)
            remove_if_unused(operands)

    def skip_casts_back(self) -> None:
        """Let the readers that take any type read what was cast back, and remove idle Casts."""
        for cast, original in self._originals.items():
            for reader in cast.users if cast.alive and original.alive else ():
                if reader.is_op("Cast") and reader.output.dtype is original.dtype:
                    reader.output.replace_uses(original)
                    remove_if_unused(reader.results)
                elif reader.is_op(*_ANY_TYPE) and is_number(reader.output.dtype):
                    reader.set_input(0, original)
            remove_if_unused([cast])

    def _inputs(self, node: Node, dtypes: Mapping[str, DType]) -> list[Value | None]:
        inputs = list(node.inputs)
        for constraint in (c for c in ops.type_constraints(node) if c.variable in dtypes):
            for slot, value in zip(constraint.operands, operands_of(node, constraint), strict=True):
                inputs[slot] = self.converted(value, dtypes[constraint.variable])
        return inputs

    def converted(self, value: Value, dtype: DType) -> Value:
        """`value` in another type."""
        if (original := self._originals.get(value)) and original.dtype is dtype:
            return original
        while (cast := producer(value, "Cast")) and self._may_skip(cast, dtype):
            value = cast.operands[0]
        if value.dtype is dtype:
            return value
        known = self._copies.get((value, dtype))
        if known is None or not known.alive:
            # Made in the value's own scope, one copy serves the readers in every body.
            known = self._copies[value, dtype] = _convert(Builder(value.graph), value, dtype)
        return known

    def _may_skip(self, cast: Node, dtype: DType) -> bool:
        source, result = cast.operands[0], cast.output
        if source.dtype is result.dtype or holds_exactly(result.dtype, source.dtype):
            return True
        is_whole = result.dtype.is_integer and dtype.is_integer and dtype.bits < result.dtype.bits
        return is_whole and self.ranges.of(result).within(limits(dtype))

    def _computes_same(
        self, node: Node, constraint: TypeConstraint, old: DType, new: DType, narrowed: set[Node]
    ) -> bool:
        operands = operands_of(node, constraint)
        if old.is_float:
            arrays = (array for value in operands if (array := value.array) is not None)
            greatest = float(limits(new).high)
            return new.is_float and all(peak(a[np.isfinite(a)]) <= greatest for a in arrays)
        if node.is_op("Slice") and 0 not in constraint.operands:
            # A constant bound is clipped, since any large number means the same.
            room = whole_numbers(new)
            return all(v.constant or self.ranges.of(v).within(room) for v in operands)
        return self.ranges.computes_same(node, constraint.operands, new, narrowed)


def _convert(b: Builder, value: Value, dtype: DType) -> Value:
    if (array := value.array) is not None:
        if dtype.is_integer and value.dtype is DType.INT64:
            array = np.clip(array, *limits(dtype))
        return b.constant(array, dtype, name=value.name)
    fill = producer(value, "ConstantOfShape")
    if fill and (tensor := convert_exactly(fill.get("value", Tensor(np.zeros(1, "f"))), dtype)):
        return b.like(fill, *fill.inputs, value=tensor).output
    return b.Cast(value, to=dtype)
