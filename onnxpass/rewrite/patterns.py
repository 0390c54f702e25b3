"""The pattern language: `0.5 * x * (1 + op.Erf(x / sqrt(2)))`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import EllipsisType
from typing import Any, TypeAlias

from onnxpass.ir.graph import Value

Operand: TypeAlias = "Pattern | float"


class Pattern:
    """Describes a value. Arithmetic on patterns gives patterns, and `a | b` accepts either."""

    def where(self, predicate: Callable[[Value], object]) -> Pattern:
        """Match only values for which `predicate` is true."""
        return Guarded(self, predicate)

    def bind(self, name: str) -> Pattern:
        """Also hand the matched value to the rule, as its parameter `name`."""
        return Guarded(self, name=name)

    def parts(self) -> Iterator[Pattern]:
        """This pattern and all those inside it."""
        yield self

    def __or__(self, other: Operand) -> Pattern:
        return AnyOf((self, as_pattern(other)))

    def __add__(self, other: Operand) -> Op:
        return op.Add(self, other)

    def __radd__(self, other: Operand) -> Op:
        return op.Add(other, self)

    def __sub__(self, other: Operand) -> Op:
        return op.Sub(self, other)

    def __rsub__(self, other: Operand) -> Op:
        return op.Sub(other, self)

    def __mul__(self, other: Operand) -> Op:
        return op.Mul(self, other)

    def __rmul__(self, other: Operand) -> Op:
        return op.Mul(other, self)

    def __truediv__(self, other: Operand) -> Op:
        return op.Div(self, other)

    def __rtruediv__(self, other: Operand) -> Op:
        return op.Div(other, self)

    def __pow__(self, other: Operand) -> Op:
        return op.Pow(self, other)

    def __neg__(self) -> Op:
        return op.Neg(self)


@dataclass(frozen=True, eq=False)
class Var(Pattern):
    """Any value, or as a keyword of an op any constant setting. Twice means the same twice."""

    name: str
    constant: bool = False


@dataclass(frozen=True, eq=False)
class Literal(Pattern):
    """A constant of one element, equal to `number` but for the rounding of its dtype."""

    number: float


@dataclass(frozen=True, eq=False)
class Omittable(Pattern):
    """An input or setting that may be absent, in which case its names are bound to None."""

    inner: Pattern

    def parts(self) -> Iterator[Pattern]:
        yield self
        yield from self.inner.parts()


@dataclass(frozen=True, eq=False)
class Guarded(Pattern):
    """A pattern with a predicate on its value, or a name for it."""

    inner: Pattern
    predicate: Callable[[Value], object] | None = None
    name: str = ""

    def parts(self) -> Iterator[Pattern]:
        yield self
        yield from self.inner.parts()


@dataclass(frozen=True, eq=False)
class AnyOf(Pattern):
    """The first of some alternatives that lets the whole rule apply."""

    alternatives: tuple[Pattern, ...]

    def parts(self) -> Iterator[Pattern]:
        yield self
        for alternative in self.alternatives:
            yield from alternative.parts()


@dataclass(frozen=True, eq=False)
class Op(Pattern):
    """A result of a node. No `op_types` means any op of any domain."""

    op_types: tuple[str, ...]
    domain: str = ""
    inputs: tuple[Pattern, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    is_open: bool = False
    """Whether inputs and attributes that the pattern does not mention may be anything."""
    slot: int = 0
    name: str = ""

    def named(self, name: str) -> Op:
        """Also hand the matched node to the rule, as its parameter `name`."""
        return replace(self, name=name)

    def output(self, slot: int) -> Op:
        """Match another result of the node than its first."""
        return replace(self, slot=slot)

    def parts(self) -> Iterator[Pattern]:
        yield self
        for inner in (*self.inputs, *self.settings.values()):
            if isinstance(inner, Pattern):
                yield from inner.parts()

    @functools.cached_property
    def chain(self) -> tuple[str, tuple[Pattern, ...]] | None:
        """For a sum or product, which may be grouped in any way: its op and all its terms."""
        if len(self.inputs) != 2 or self.domain or self.is_open or self.settings:
            return None
        left, right = self.inputs
        if self.op_types == ("Div",) and isinstance(right, Literal) and right.number:
            op_type, right = "Mul", Literal(1 / right.number)
        elif self.op_types in (("Add",), ("Mul",)):
            op_type = self.op_types[0]
        else:
            return None
        terms: list[Pattern] = []
        for side in left, right:
            inner = side.chain if isinstance(side, Op) and not side.name else None
            terms += inner[1] if inner and inner[0] == op_type else [side]
        return op_type, tuple(terms)


class _OpFactory:
    """Makes op patterns: `op.Relu(x)`, `op("Relu", "Tanh")(x)`, `op.any`.

    Keywords match settings, be they attributes or constant inputs. All else must be omitted or
    have its default, unless the last input is `...`.
    """

    any = Op((), is_open=True)

    def __call__(self, *op_types: str, domain: str = "") -> Callable[..., Op]:
        def make(*inputs: Operand | EllipsisType, **settings: Any) -> Op:
            given = tuple(as_pattern(item) for item in inputs if not isinstance(item, EllipsisType))
            return Op(op_types, domain, given, settings, is_open=len(given) < len(inputs))

        return make

    def __getattr__(self, op_type: str) -> Callable[..., Op]:
        if not op_type[:1].isupper():
            raise AttributeError(op_type)
        return self(op_type)


op = _OpFactory()


def variables(names: str) -> list[Pattern]:
    """A pattern that matches anything, for each of these space-separated names."""
    return [Var(name) for name in names.split()]


def constants(names: str) -> list[Pattern]:
    """A pattern that matches any constant `Value`, for each of these space-separated names."""
    return [Var(name, constant=True) for name in names.split()]


def optional(pattern: Pattern) -> Pattern:
    """An input or setting that may be absent. The rule then gets None."""
    return Omittable(pattern)


def as_pattern(operand: Operand) -> Pattern:
    """A pattern, or a literal for a number."""
    return operand if isinstance(operand, Pattern) else Literal(operand)
