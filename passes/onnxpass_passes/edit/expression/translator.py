"""From the tree of an expression to nodes."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
from collections.abc import Mapping

from onnxpass import UsageError, Value, did_you_mean
from onnxpass_passes.edit.expression import indexing, operators
from onnxpass_passes.edit.expression.emitter import Emitter, Operand
from onnxpass_passes.edit.expression.helpers import HELPERS
from onnxpass_passes.edit.expression.syntax import Expression, domain_of, tensor_name


class _LocatedError(UsageError):
    """An error that already quotes the part of the expression that caused it."""


class Translator:
    """Builds expressions into one graph. A call that is written twice is built once."""

    def __init__(self, emitter: Emitter, tensors: Mapping[str, Operand]) -> None:
        self._b, self._tensors = emitter, tensors
        self._calls: dict[str, Operand] = {}
        self._is_repeatable = True
        self._default_outputs: dict[ast.expr, int | None] = {}

    def results(self, expression: Expression, count: int | None = None) -> list[Value]:
        """The expression's tensor, or several if it is a tuple or an op with several results.

        If the whole is a custom op that does not say how many results it has, it has `count`.
        """
        tree = expression.tree
        self._default_outputs[tree] = count
        try:
            if isinstance(tree, ast.Tuple):
                found = tuple(self._part(expression, item) for item in tree.elts)
            else:
                found = self._part(expression, tree)
            return list(map(self._b.tensor, found if isinstance(found, tuple) else [found]))
        except UsageError as error:
            place = "" if isinstance(error, _LocatedError) else f"in {expression.quote()}: "
            raise UsageError(f"{place}{error}") from None

    def _part(self, expression: Expression, part: ast.expr) -> Operand:
        try:
            return self._build(expression, part)
        except _LocatedError:
            raise
        except UsageError as error:
            raise _LocatedError(f"in {expression.quote(part)}: {error}") from None

    def _build(self, expression: Expression, part: ast.expr) -> Operand:
        b, inner = self._b, functools.partial(self._part, expression)
        if (name := tensor_name(part)) is not None:
            return self._tensors[name]
        match part:
            case ast.Constant(value=value) if value is not ...:
                return value
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return indexing.stack(b, [inner(item) for item in items])
            case ast.UnaryOp():
                return operators.unary(b, part.op, inner(part.operand))
            case ast.BinOp():
                return operators.binary(b, part.op, inner(part.left), inner(part.right))
            case ast.Compare():
                sides = itertools.pairwise([inner(side) for side in (part.left, *part.comparators)])
                pairs = zip(part.ops, sides, strict=True)
                return functools.reduce(b.And, [operators.binary(b, op, *xy) for op, xy in pairs])
            case ast.Subscript():
                return self._subscript(expression, inner(part.value), part.slice)
            case ast.Call(func=ast.Name(id=function)):
                key = ast.dump(part)
                if key not in self._calls or not self._is_repeatable:
                    keywords = {str(item.arg): inner(item.value) for item in part.keywords}
                    if b.is_custom(function, domain_of(part)) and "types" not in keywords:
                        keywords.setdefault("outputs", self._default_outputs.get(part))
                    self._calls[key] = self._call(function, list(map(inner, part.args)), keywords)
                return self._calls[key]
        raise UsageError("this can only stand inside an index")

    def _subscript(self, expression: Expression, indexed: Operand, inside: ast.expr) -> Value:
        def key(part: ast.expr | None) -> Operand:
            if isinstance(part, ast.Slice):
                return slice(key(part.lower), key(part.upper), key(part.step))
            if isinstance(part, ast.Constant):
                return part.value
            return None if part is None else self._part(expression, part)

        if not isinstance(indexed, tuple):
            parts = inside.elts if isinstance(inside, ast.Tuple) else [inside]
            return indexing.index(self._b, self._b.tensor(indexed), list(map(key, parts)))
        number = key(inside)
        if type(number) is not int or not -len(indexed) <= number < len(indexed):
            raise UsageError(f"the op has {len(indexed)} results. Pick one by its number.")
        return self._b.tensor(indexed[number])

    def _call(self, name: str, arguments: list[Operand], keywords: dict[str, Operand]) -> Operand:
        for argument in (*arguments, *keywords.values()):
            if isinstance(argument, tuple):
                self._b.tensor(argument)  # Says that one result must be picked.
        if "domain" not in keywords and (helper := HELPERS.get(name)):
            try:
                call = inspect.signature(helper).bind(self._b, *arguments, **keywords)
            except TypeError as error:
                _, *wanted = inspect.signature(helper).parameters
                raise UsageError(f"{name} takes {', '.join(wanted)}: {error}") from None
            return helper(*call.args, **call.kwargs)
        if not name[0].isupper() and "domain" not in keywords:
            ops = filter(self._b.supports, [name.capitalize()])
            hint = did_you_mean(name, [*ops, *HELPERS])
            raise UsageError(f"there is no op or helper {name!r}.{hint}")
        node = self._b.node(name, *arguments, **keywords)
        # Two draws of a random op are two draws, and so is all that is computed from them.
        # A custom op is built once, so that each of its results can be picked from one node.
        self._is_repeatable &= node.signature is None or self._b.model.is_deterministic(node)
        return node.output if node.output_count == 1 else tuple(node.results)
