"""Inference for ops that work element by element, with arithmetic on symbolic contents."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from onnxpass import dims, ops
from onnxpass.analysis.facts import (
    TRACKED_DTYPES,
    Facts,
    NotKnown,
    Site,
    broadcast_shapes,
    infers_if_valid,
)
from onnxpass.dims import Dim
from onnxpass.ir.types import DType
from onnxpass.ops import Trait, contrib

_PREDICATES = ops.named(Trait.COMPARING)


def _decide(yes: bool, no: bool) -> int:
    if yes == no:
        raise NotKnown
    return int(yes)


def _at_most(a: Dim, b: Dim) -> int:
    return _decide(dims.known_le(a, b), dims.known_le(b + 1, a))


def _divide(a: Dim, b: Dim) -> Dim:
    # ONNX truncates where Python floors, and a divisor of 0 must stay an error.
    if dims.known_le(1, b):
        if dims.known_le(0, a) or dims.exact_quotient(a, b) is not None:
            return a // b
        if dims.known_le(a, 0):
            return -(-a // b)
    raise NotKnown


def _remainder(a: Dim, b: Dim) -> Dim:
    if not dims.known_le(0, a):
        raise NotKnown
    return a - _divide(a, b) * b


def _select(condition: Dim, a: Dim, b: Dim) -> Dim:
    return a if a == b or _decide(condition == 1, condition == 0) else b


def _fold(function: Callable[[Dim, Dim], Dim]) -> Callable[..., Dim]:
    return lambda *values: functools.reduce(function, values)


_ON_DIMS: dict[str, Callable[..., Dim]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _divide,
    "Mod": _remainder,
    "Abs": lambda a: dims.maximum(a, -a),
    "Min": _fold(dims.minimum),
    "Max": _fold(dims.maximum),
    "Equal": lambda a, b: _decide(a == b, dims.known_different(a, b)),
    "Less": lambda a, b: _at_most(a + 1, b),
    "LessOrEqual": _at_most,
    "Greater": lambda a, b: _at_most(b + 1, a),
    "GreaterOrEqual": lambda a, b: _at_most(b, a),
    "Not": lambda a: 1 - a,
    "And": operator.mul,
    "Or": lambda a, b: a + b - a * b,
    "Where": _select,
}
# These hold even where the arithmetic wraps around; the others need operands of bounded size.
_RING_OPS = frozenset({"Add", "Sub", "Mul", "Neg", "Where"})


@infers_if_valid(*_ON_DIMS, "Xor", "Pow", "PRelu", "Sum", "Mean")
def _broadcasting(site: Site) -> Facts:
    op_type = site.node.op_type
    if site.attributes.get("broadcast"):  # Before opset 7, the second operand fits the first.
        raise NotKnown
    if op_type == "PRelu" and site.node.graph.opsets[""] < 7:
        return Facts(site.inputs[0].type)
    typed = site.inputs[1:] if op_type == "Where" else site.inputs
    dtype = DType.BOOL if op_type in _PREDICATES else typed[0].dtype
    if op_type not in _PREDICATES and op_type != "Pow":
        # A mismatch, which insert_casts may repair, leaves the type open.
        dtypes = {facts.dtype for facts in typed if facts.dtype}
        dtype = dtypes.pop() if len(dtypes) == 1 else DType.UNDEFINED
    shapes = [facts.known_shape for facts in site.inputs]
    if None in shapes:
        return Facts.of(dtype, None)
    operands = [facts.contents for facts in site.inputs if facts.contents is not None]
    if dtype and op_type in _ON_DIMS and len(operands) == len(site.inputs):
        function = functools.partial(_checked, op_type, dtype)
        try:
            return Facts.holding(dtype, np.frompyfunc(function, len(operands), 1)(*operands))
        except NotKnown:
            pass
    return Facts.of(dtype, broadcast_shapes([facts.shape for facts in site.inputs]))


def _checked(op_type: str, dtype: DType, *operands: Dim) -> Dim:
    if op_type not in _RING_OPS and not all(map(_is_bounded, operands)):
        raise NotKnown
    return _fitting(_ON_DIMS[op_type](*operands), dtype)


def _is_bounded(dim: Dim) -> bool:
    return all(map(math.isfinite, dims.bounds(dim)))


def _fitting(dim: Dim, dtype: DType) -> Dim:
    """`dim`, if `dtype` holds it. What a model computes from sizes is taken to fit."""
    limit = 2 ** (dtype.bits - 1)
    offset = dims.evaluate(dim, dict.fromkeys(dims.leaves(dim), 1))
    if not isinstance(offset, int) or not -limit <= offset < limit:
        raise NotKnown
    if dtype is not DType.INT64 and not _is_bounded(dim):
        raise NotKnown
    return dim


@infers_if_valid("Cast", "CastLike")
def _cast(site: Site) -> Facts:
    source = site.inputs[0]
    dtype = site.inputs[1].dtype if len(site.inputs) > 1 else DType.of(site.attributes["to"])
    if source.contents is not None and dtype in TRACKED_DTYPES:
        convert = _truth if dtype is DType.BOOL else functools.partial(_fitting, dtype=dtype)
        try:
            return Facts.holding(dtype, np.frompyfunc(convert, 1, 1)(source.contents))
        except NotKnown:
            pass
    return Facts.of(dtype, source.known_shape)


def _truth(dim: Dim) -> int:
    return _decide(dims.known_different(dim, 0), dim == 0)


@infers_if_valid("Identity")
def _identity(site: Site) -> Facts:
    return site.inputs[0]


_OTHERWISE = {*_ON_DIMS, "Cast", "Identity", "IsInf", "IsNaN", "RegexFullMatch"}


@infers_if_valid(*set(ops.named(Trait.UNARY | Trait.SOFTMAX)) - _OTHERWISE)
@infers_if_valid("SimplifiedLayerNormalization")
@infers_if_valid("RotaryEmbedding", domain=contrib.DOMAIN)
def _same_type(site: Site) -> Facts:
    """The schema would say the same, ten times slower."""
    return Facts(site.inputs[0].type)
