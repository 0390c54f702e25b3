"""Matching a pattern against the graph, with backtracking."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from onnxpass import ops
from onnxpass.ir.graph import Node, Value
from onnxpass.ir.tensors import SMALL_BYTES
from onnxpass.rewrite.patterns import AnyOf, Guarded, Literal, Omittable, Op, Pattern, Var

_ROUNDING_STEPS = 2


class Match(NamedTuple):
    """What a pattern's names stand for, and the nodes that it covers."""

    bindings: dict[str, Any]
    nodes: tuple[Node, ...]


class Matcher:
    """Yields each way in which a pattern matches. It can remember the miss that came nearest."""

    def __init__(self, *, explain: bool = False) -> None:
        self.explains = explain
        self.analyses: dict[Any, Any] = {}
        """Where rules keep what they work out about the model, for one sweep of the driver."""
        self.nearest_miss: tuple[int, str] = (-1, "")

    def miss(self, match: Match, reason: Callable[[], str]) -> Iterator[Match]:
        """No match, for this reason."""
        if self.explains:
            progress = len(match.nodes) + len(match.bindings)
            if progress > self.nearest_miss[0]:
                self.nearest_miss = progress, reason()
        return iter(())

    def value(self, pattern: Pattern, value: Value | None, match: Match) -> Iterator[Match]:
        """The ways to extend `match` so that `pattern` describes `value`."""
        if isinstance(pattern, Omittable):
            return iter([match]) if value is None else self.value(pattern.inner, value, match)
        if value is None:
            return self.miss(match, lambda: f"{match.nodes[-1]} lacks an input")
        if isinstance(pattern, Op):
            node = value.producer
            if node is None or (
                node.output_count > 1 and node.outputs[pattern.slot : pattern.slot + 1] != (value,)
            ):
                return self.miss(match, lambda: f"{value.name!r} is no result of {_ops(pattern)}")
            return self._node(pattern, node, match)
        if isinstance(pattern, Var):
            if pattern.constant and value.constant is None:
                return self.miss(match, lambda: f"{value.name!r} is not a constant")
            return self._bind(pattern.name, value, match)
        if isinstance(pattern, Literal):
            if _is_number(value, pattern.number):
                return iter([match])
            return self.miss(match, lambda: f"{value.name!r} is not the number {pattern.number:g}")
        if isinstance(pattern, AnyOf):
            return (m for option in pattern.alternatives for m in self.value(option, value, match))
        assert isinstance(pattern, Guarded)
        return self._guarded(pattern, value, match)

    def _guarded(self, pattern: Guarded, value: Value, match: Match) -> Iterator[Match]:
        for found in self.value(pattern.inner, value, match):
            if pattern.predicate and not pattern.predicate(value):
                self.miss(found, lambda: f"{value.name!r} fails a predicate")
            else:
                yield from self._bind(pattern.name, value, found)

    def _bind(self, name: str, item: Any, match: Match) -> Iterator[Match]:
        if not name:
            return iter([match])
        if name not in match.bindings:
            return iter([Match({**match.bindings, name: item}, match.nodes)])
        if _same(match.bindings[name], item):
            return iter([match])
        return self.miss(match, lambda: f"{name} would be both {match.bindings[name]} and {item}")

    def _node(self, pattern: Op, node: Node, match: Match) -> Iterator[Match]:
        if pattern.op_types:
            is_quotient = node.op_type == "Div" and pattern.chain and pattern.chain[0] == "Mul"
            op_types = pattern.chain[:1] if pattern.chain else pattern.op_types
            if node.domain != pattern.domain or not (is_quotient or node.op_type in op_types):
                return self.miss(match, lambda: f"{node} is not {_ops(pattern)}")
        if node.attributes and node.has_references:
            return self.miss(match, lambda: f"{node} takes an attribute from its caller")
        if pattern.name:
            bound = next(self._bind(pattern.name, node, match), None)
            if bound is None:
                return iter(())
            match = bound
        if pattern.chain:
            return self._chain(*pattern.chain, node, match)
        return self._operands(pattern, node, Match(match.bindings, (*match.nodes, node)))

    def _operands(self, pattern: Op, node: Node, match: Match) -> Iterator[Match]:
        settled = self._settings(pattern, node, match)
        if settled is None:
            return
        count = len(pattern.inputs)
        inputs = (*node.inputs, *[None] * count)[:count]
        yield from self._each(pattern.inputs, inputs, settled)
        if count == node.input_count == 2 and ops.has(node, ops.Trait.COMMUTATIVE):
            yield from self._each(pattern.inputs, inputs[::-1], settled)

    def _each(
        self, patterns: Sequence[Pattern], values: Sequence[Value | None], match: Match
    ) -> Iterator[Match]:
        if not patterns:
            yield match
        elif not (isinstance(patterns[0], Literal) and _raises_rank(values[0], match.nodes[-1])):
            reader = match.nodes[-1]
            for found in self.value(patterns[0], values[0], match):
                rest = Match(found.bindings, (*found.nodes, reader))
                yield from self._each(patterns[1:], values[1:], rest)

    def _settings(self, pattern: Op, node: Node, match: Match) -> Match | None:
        for name, wanted in pattern.settings.items():
            found = next(self._setting(wanted, name, node, match), None)
            if found is None:
                return None
            match = found
        if not pattern.is_open and (extra := _unmentioned(pattern, node)):
            self.miss(match, lambda: f"{node} has {extra}, which the pattern does not mention")
            return None
        return match

    def _setting(self, wanted: Any, name: str, node: Node, match: Match) -> Iterator[Match]:
        actual = node.get(name)
        if isinstance(wanted, Omittable):
            return (
                iter([match]) if actual is None else self._setting(wanted.inner, name, node, match)
            )
        if actual is None or isinstance(actual, Value):
            return self.miss(match, lambda: f"{node} has no constant {name}")
        if isinstance(wanted, Var):
            return self._bind(wanted.name, actual, match)
        wanted = tuple(wanted) if isinstance(wanted, list) else wanted
        if actual == wanted or (isinstance(wanted, float) and actual == float(np.float32(wanted))):
            return iter([match])
        return self.miss(match, lambda: f"{node} has {name}={actual!r}, not {wanted!r}")

    def _chain(
        self, op_type: str, terms: tuple[Pattern, ...], node: Node, match: Match
    ) -> Iterator[Match]:
        """Match a sum or product by each way of dealing its terms to the node's two operands."""
        if node.attributes:  # Before opset 7 these choose another kind of broadcasting.
            return
        match = Match(match.bindings, (*match.nodes, node))
        left, right = node.operands
        for left_terms, right_terms in _deals(terms):
            if node.op_type == "Div":
                divisor = right_terms[0]
                if len(right_terms) > 1 or not isinstance(divisor, Literal) or not divisor.number:
                    continue
                if not right.dtype.is_float:
                    continue
                right_terms = (Literal(1 / divisor.number),)
            for found in self._terms(op_type, left_terms, left, node, match):
                yield from self._terms(op_type, right_terms, right, node, found)

    def _terms(
        self, op_type: str, terms: tuple[Pattern, ...], value: Value, reader: Node, match: Match
    ) -> Iterator[Match]:
        if len(terms) == 1:
            if isinstance(terms[0], Literal) and _raises_rank(value, reader):
                return self.miss(match, lambda: f"{value.name!r} may raise the rank")
            return self.value(terms[0], value, match)
        node = value.producer
        if node is None or not (node.is_op(op_type) or (op_type == "Mul" and node.is_op("Div"))):
            return self.miss(match, lambda: f"{value.name!r} is no result of {op_type}")
        return self._chain(op_type, terms, node, match)


@functools.cache
def _deals(terms: tuple[Pattern, ...]) -> list[tuple[tuple[Pattern, ...], tuple[Pattern, ...]]]:
    sides = itertools.product((True, False), repeat=len(terms))
    pairs = (
        (
            tuple(itertools.compress(terms, side)),
            tuple(itertools.compress(terms, (not s for s in side))),
        )
        for side in sides
    )
    return [(left, right) for left, right in pairs if left and right]


def _unmentioned(pattern: Op, node: Node) -> str | None:
    """An attribute that differs from its default, or an input, that `pattern` leaves out."""
    count = len(pattern.inputs)
    if not node.attributes and node.input_count <= count:
        return None
    known = node.signature
    mentioned = {known.setting_name(name) if known else name for name in pattern.settings}
    for name, value in node.attributes.items():
        if name not in mentioned and (known is None or known.defaults.get(name) != value):
            return f"{name}={value!r}"
    names = known.input_names if known else ()
    for slot, value in enumerate(node.inputs[count:], count):
        if value is not None and mentioned.isdisjoint(names[slot : slot + 1]):
            return f"the input {value.name!r}"
    return None


def _is_number(value: Value, number: float) -> bool:
    tensor = value.constant
    if tensor is None or tensor.size != 1 or not (tensor.dtype.is_float or tensor.dtype.is_integer):
        return False
    actual = tensor.array.item()
    # A number that even a narrow float holds, such as 1 or 0.5, is meant exactly.
    if not tensor.dtype.is_float or float(ml_dtypes.bfloat16(number)) == number:
        return bool(actual == number)
    step = float(ml_dtypes.finfo(tensor.dtype.numpy).eps)  # type: ignore[no-untyped-call]
    return bool(abs(float(actual) - number) <= _ROUNDING_STEPS * step * abs(number))


def _raises_rank(value: Value | None, reader: Node) -> bool:
    """Whether a constant may give `reader` a higher rank than a scalar would."""
    tensor = value and value.constant
    if tensor is None or not tensor.shape:
        return False
    others = (other.rank or 0 for other in reader.operands if other is not value)
    return len(tensor.shape) > max(others, default=0)


def _same(a: Any, b: Any) -> bool:
    if a is b or not isinstance(a, Value) or not isinstance(b, Value):
        return bool(a == b)
    left, right = a.constant, b.constant
    return bool(left and right and left.nbytes < SMALL_BYTES and left.digest == right.digest)


def _ops(pattern: Op) -> str:
    return " or ".join(pattern.op_types) or "a node"
