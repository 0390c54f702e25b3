"""Arithmetic on dims, which are integers or canonical polynomials over opaque atoms.

`(4*n + 3) // 2` becomes `2*n + 1`, and so equals every other way of writing that. What a polynomial
cannot express, such as `min(n, 512)`, is an atom of it: a variable that knows only its bounds.

`a == b` means that the two are proven equal. `a != b` means only that they are not: use
`known_different`, `known_le` or `bounds` to prove anything else.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import TypeAlias

__all__ = [
    "MAX_SIZE",
    "Dim",
    "Emptiness",
    "Sym",
    "anonymous",
    "bounds",
    "broadcast",
    "emptiness_cases",
    "evaluate",
    "exact_quotient",
    "is_named",
    "known_different",
    "known_le",
    "leaves",
    "maximum",
    "minimum",
    "nonzero_or",
    "product",
    "symbol",
    "symbols",
]

MAX_SIZE = 2**31 - 1
"""No axis is taken to be longer than this, as exporters that cast shapes to int32 assume."""

# Past these an expression becomes opaque, so that long chains of ops cost linear time.
_MAX_KEY_LENGTH = 600
_MAX_TERMS = 16
_MAX_DEGREE = 8
_MAX_CASE_VARIABLES = 5


@dataclass(frozen=True, order=True, slots=True)
class _Atom:
    """A symbol, or a function of dims that polynomials cannot express."""

    key: str
    kind: str = field(compare=False)
    low: float = field(compare=False)
    high: float = field(compare=False)
    name: str = field(compare=False, default="")
    arguments: tuple[Dim, ...] = field(compare=False, default=())

    def __hash__(self) -> int:
        return hash(self.key)

    def __str__(self) -> str:
        if self.kind == "floordiv":
            left, right = (
                f"({d})" if " " in str(d) or "*" in str(d) else d for d in self.arguments
            )
            return f"({left}//{right})"
        if self.arguments:
            return f"{self.kind}({', '.join(map(str, self.arguments))})"
        return self.name or "?"


_Monomial: TypeAlias = tuple[_Atom, ...]


@dataclass(frozen=True, slots=True, repr=False)
class Sym:
    """An integer that is known only at run time."""

    _terms: tuple[tuple[_Monomial, int], ...]
    _is_size: bool = field(default=False, compare=False)

    def __add__(self, other: Dim) -> Dim:
        if type(other) is int and other == 0 and not self._is_size:
            return self
        return _polynomial([*self._terms, *_terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        if type(other) is int and other == 1 and not self._is_size:
            return self
        return _polynomial(
            (tuple(sorted(left + right)), a * b)
            for left, a in self._terms
            for right, b in _terms(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __repr__(self) -> str:
        text = ""
        for monomial, factor in sorted(self._terms, key=lambda term: (not term[0], term[1] < 0)):
            parts = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
            text += (" - " if factor < 0 else " + ") + "*".join([*parts, *map(str, monomial)])
        return text[3:] if text.startswith(" +") else "-" + text[3:]


Dim: TypeAlias = int | Sym


def symbol(name: str) -> Sym:
    """The size that a model calls `name`."""
    return _of_atom(_Atom(repr(name), "symbol", 0, MAX_SIZE, name))


def anonymous(key: str, *, signed: bool = False) -> Sym:
    """A size, or any integer if `signed`, that equals only itself and others of this `key`."""
    low, high = (-math.inf, math.inf) if signed else (0, MAX_SIZE)
    return _of_atom(_Atom(f"?{'i' if signed else 's'}{key}", "anonymous", low, high))


def as_size(dim: Dim) -> Dim:
    """The same dim, marked as the length of a real axis, which cannot be negative."""
    return dim if isinstance(dim, int) or dim._is_size else replace(dim, _is_size=True)


def bounds(dim: Dim) -> tuple[float, float]:
    """The least and the greatest value that `dim` may take. Either may be infinite."""
    if isinstance(dim, int):
        return dim, dim
    low: float = 0
    high: float = 0
    for monomial, factor in dim._terms:
        ends: list[float] = [factor]
        for atom in monomial:
            ends = [a * b if a and b else 0 for a in ends for b in (atom.low, atom.high)]
            ends = [min(ends), max(ends)]
        low, high = low + min(ends), high + max(ends)
    return (max(low, 0), min(high, MAX_SIZE)) if dim._is_size else (low, high)


def known_le(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` is proven."""
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    if bounds(a)[1] <= bounds(b)[0] or bounds(b - a)[0] >= 0:
        return True
    return any(known_le(part, b) for part in _arguments(a, "min")) or any(
        known_le(a, part) for part in _arguments(b, "max")
    )


def known_different(a: Dim, b: Dim) -> bool:
    """Whether `a != b` is proven."""
    if a == b or (isinstance(a, int) and isinstance(b, int)):
        return a != b
    (low_a, high_a), (low_b, high_b), (low, high) = bounds(a), bounds(b), bounds(a - b)
    return high_a < low_b or high_b < low_a or low > 0 or high < 0


def product(factors: Iterable[Dim]) -> Dim:
    """The number of elements in a shape."""
    result: Dim = 1
    for factor in factors:
        result = result * factor
    return result


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """The dim `q` for which `q * b == a`, if there is one. It says nothing when `b` is 0."""
    if b == 0:
        return None
    quotient: Dim = 0
    divisor, divisor_factor = max(_terms(b), key=_degree_order)
    for _ in range(_MAX_TERMS + 1):
        if a == 0:
            return quotient
        monomial, factor = max(_terms(a), key=_degree_order)
        if factor % divisor_factor or Counter(divisor) - Counter(monomial):
            return None
        rest = tuple(sorted((Counter(monomial) - Counter(divisor)).elements()))
        step = _polynomial([(rest, factor // divisor_factor)])
        quotient, a = quotient + step, a - step * b
    return None


def minimum(a: Dim, b: Dim) -> Dim:
    """The lesser of two dims."""
    if known_le(a, b):
        return a
    if known_le(b, a):
        return b
    return _symmetric("min", a, b, *map(min, bounds(a), bounds(b)))


def maximum(a: Dim, b: Dim) -> Dim:
    """The greater of two dims."""
    if known_le(b, a):
        return a
    if known_le(a, b):
        return b
    return _symmetric("max", a, b, *map(max, bounds(a), bounds(b)))


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that two sizes broadcast to, where they do. It is not `maximum`: 0 beats 1."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    for one, other in (a, b), (b, a):
        if isinstance(one, int):
            return one
        # min(n, 512) is 1 only when n is.
        clipped = _arguments(other, "min")
        if one in clipped and all(part == one or known_le(2, part) for part in clipped):
            return one
    if isinstance(b, int) or known_different(b, 1):
        return b
    return a if known_different(a, 1) else _symmetric("broadcast", a, b, 0, MAX_SIZE)


def nonzero_or(dim: Dim, fallback: Dim) -> Dim:
    """`dim`, or `fallback` where it is 0: what an entry of a Reshape's target means."""
    if dim == 0:
        return fallback
    if known_different(dim, 0) or exact_quotient(fallback, dim) is not None:
        return dim
    return _function("nonzero_or", (dim, fallback), min(bounds(fallback)[0], 1), MAX_SIZE)


def symbols(dim: Dim) -> set[str]:
    """The names of the model's dims that `dim` depends on."""
    return {atom.name for atom in _leaves(dim) if atom.kind == "symbol"}


def leaves(dim: Dim) -> set[Sym]:
    """The named and anonymous symbols that `dim` is made of."""
    return set(map(_of_atom, _leaves(dim)))


def is_named(dim: Dim) -> bool:
    """Whether `dim` is a number or depends on named dims alone."""
    return all(atom.kind == "symbol" for atom in _leaves(dim))


def evaluate(dim: Dim, sizes: Mapping[str, Dim] | Mapping[Sym, Dim]) -> Dim:
    """`dim` with symbols, given by name or as dims, replaced by `sizes`."""
    given = {symbol(k) if isinstance(k, str) else k: size for k, size in sizes.items()}
    return _substituted(dim, _by_atom(given))


def _by_atom(sizes: Mapping[Sym, Dim]) -> dict[_Atom, Dim]:
    return {atom: size for dim, size in sizes.items() if (atom := _only_atom(dim))}


def _substituted(dim: Dim, values: dict[_Atom, Dim]) -> Dim:
    """`dim` with atoms replaced by `values`, to which those of the atoms inside it are added."""
    if isinstance(dim, int):
        return dim
    total: Dim = 0
    for monomial, factor in dim._terms:
        for atom in monomial:
            if atom not in values:
                arguments = [_substituted(argument, values) for argument in atom.arguments]
                function = _FUNCTIONS.get(atom.kind)
                values[atom] = reduce(function, arguments) if function else _of_atom(atom)
        total = total + factor * product(map(values.__getitem__, monomial))
    return total


@dataclass(frozen=True)
class Emptiness:
    """One choice of which sizes are 0. All the others are at least 1."""

    empty: int
    """How many are 0."""
    _sizes: Mapping[Sym, Dim]
    _atoms: dict[_Atom, Dim] = field(default_factory=dict, compare=False)
    """The values of the atoms that have been met so far."""

    def __post_init__(self) -> None:
        self._atoms.update(_by_atom(self._sizes))

    def __call__(self, shape: Iterable[Dim]) -> tuple[Dim, ...]:
        """These dims in this case. They can be compared only with others of the same case."""
        return tuple(map(self._at, shape))

    def _at(self, dim: Dim) -> Dim:
        if isinstance(dim, int):
            return dim
        return self._sizes[dim] if dim in self._sizes else _substituted(dim, self._atoms)


def emptiness_cases(shape: Iterable[Dim]) -> list[Emptiness] | None:
    """Cases that together cover all values of these dims, or None if they would be too many.

    Much that holds for real sizes fails at 0, and this is how to prove that it does not.
    """
    found = {size for dim in shape for size in _variables(dim)}
    sizes = sorted(found, key=_key)
    if len(sizes) > _MAX_CASE_VARIABLES:
        return None
    choices: list[tuple[Dim, Dim]] = [
        (_of_atom(_Atom(f"+{i}", "anonymous", 1, MAX_SIZE)), 0) for i in range(len(sizes))
    ]
    return [
        Emptiness(choice.count(0), dict(zip(sizes, choice, strict=True)))
        for choice in itertools.product(*choices)
    ]


def _variables(dim: Dim) -> Iterator[Sym]:
    """The parts of `dim` that may be 0 whatever the others are."""
    if isinstance(dim, int):
        return
    if bounds(dim)[0] == 0 and any(factor < 0 for _, factor in dim._terms):
        yield dim
        return
    for atom in (atom for monomial, _ in dim._terms for atom in monomial if atom.low == 0):
        if atom.arguments and atom.kind != "floordiv":
            for argument in atom.arguments:
                yield from _variables(argument)
        else:
            yield _of_atom(atom)


def _floor_divide(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int) and b:
        return a // b
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if not isinstance(b, int) or b <= 0:
        positive = known_le(0, a) and known_le(0, b)
        low, high = (0, bounds(a)[1]) if positive else (-math.inf, math.inf)
        return _function("floordiv", (a, b), low, high)
    whole = _polynomial((m, f // b) for m, f in _terms(a) if not m or f % b == 0)
    rest = a - whole * b
    offset = dict(_terms(rest)).get((), 0)
    if inner := _arguments(rest - offset, "floordiv"):
        numerator, divisor = inner
        if isinstance(divisor, int) and divisor > 0:
            return whole + _floor_divide(numerator + offset * divisor, divisor * b)
    if isinstance(rest, int):
        return whole
    low, high = (end if math.isinf(end) else end // b for end in bounds(rest))
    return whole + _function("floordiv", (rest, b), low, high)


_FUNCTIONS = {
    "floordiv": _floor_divide,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
    "nonzero_or": nonzero_or,
}


def _terms(dim: Dim) -> tuple[tuple[_Monomial, int], ...]:
    return dim._terms if isinstance(dim, Sym) else (((), int(dim)),)


def _degree_order(term: tuple[_Monomial, int]) -> tuple[int, _Monomial]:
    return len(term[0]), term[0]


def _of_atom(atom: _Atom) -> Sym:
    return Sym((((atom,), 1),))


def _polynomial(terms: Iterable[tuple[_Monomial, int]]) -> Dim:
    factors: dict[_Monomial, int] = {}
    for monomial, factor in terms:
        factors[monomial] = factors.get(monomial, 0) + factor
    kept = tuple(sorted(term for term in factors.items() if term[1]))
    if not any(monomial for monomial, _ in kept):
        return factors.get((), 0)
    if len(kept) > _MAX_TERMS or any(len(m) > _MAX_DEGREE or abs(f) >> 64 for m, f in kept):
        return _opaque(_key(Sym(kept)), -math.inf, math.inf)
    return Sym(kept)


def _key(dim: Dim) -> str:
    return "+".join("*".join([str(f), *(atom.key for atom in m)]) for m, f in _terms(dim))


def _opaque(key: str, low: float, high: float) -> Sym:
    return _of_atom(_Atom("?" + hashlib.sha256(key.encode()).hexdigest(), "anonymous", low, high))


def _function(kind: str, arguments: tuple[Dim, ...], low: float, high: float) -> Sym:
    key = f"{kind}({','.join(map(_key, arguments))})"
    if len(key) > _MAX_KEY_LENGTH:
        return _opaque(key, low, high)
    return _of_atom(_Atom(key, kind, low, high, arguments=arguments))


def _symmetric(kind: str, a: Dim, b: Dim, *limits: float) -> Sym:
    parts = {*(_arguments(a, kind) or [a]), *(_arguments(b, kind) or [b])}
    return _function(kind, tuple(sorted(parts, key=_key)), *limits)


def _arguments(dim: Dim, kind: str) -> tuple[Dim, ...]:
    """The arguments of `dim`, if it is exactly one atom of this kind."""
    atom = _only_atom(dim)
    return atom.arguments if atom and atom.kind == kind else ()


def _only_atom(dim: Dim) -> _Atom | None:
    match _terms(dim):
        case [((atom,), 1)]:
            return atom
    return None


def _leaves(dim: Dim) -> Iterator[_Atom]:
    for monomial, _ in _terms(dim):
        for atom in monomial:
            if not atom.arguments:
                yield atom
            for argument in atom.arguments:
                yield from _leaves(argument)
