"""An expression read as a pattern, in which a name stands for any tensor or setting."""

from __future__ import annotations

import ast
import inspect
import itertools
import keyword
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxpass import (
    Array,
    Builder,
    Context,
    Graph,
    Model,
    Node,
    Pattern,
    Rule,
    Tensor,
    UsageError,
    Value,
    op,
    optional,
    rule,
    variables,
)
from onnxpass_passes.cleanup import InlineFunctions
from onnxpass_passes.common.lookup import Lookup
from onnxpass_passes.edit.expression import Expression, operators
from onnxpass_passes.edit.expression.emitter import Operand, as_array, with_implied_settings
from onnxpass_passes.edit.expression.syntax import domain_of, tensor_name
from onnxpass_passes.edit.nodes import results_in_use, tell_of_functions

# The terms of a sum or product are tried in every grouping.
_MOST_TERMS = 8
_MISSES_SHOWN = 2

_OPERATORS: dict[type, str] = {
    ast.Add: "Add",
    ast.Sub: "Sub",
    ast.Mult: "Mul",
    ast.Div: "Div",
    ast.Pow: "Pow",
    ast.Mod: "Mod",
    ast.MatMult: "MatMul",
    ast.BitAnd: "And",
    ast.BitOr: "Or",
    ast.BitXor: "Xor",
    ast.Eq: "Equal",
    ast.Lt: "Less",
    ast.Gt: "Greater",
    ast.LtE: "LessOrEqual",
    ast.GtE: "GreaterOrEqual",
    ast.USub: "Neg",
    ast.Invert: "Not",
}


@dataclass(frozen=True)
class Match:
    """One place where a pattern was found."""

    roots: list[Node]
    bindings: dict[str, Operand]
    """What each name stands for: a tensor, or the plain data of a setting."""
    unnamed: list[Value]
    """The inputs that a `...` stands for."""

    @property
    def results(self) -> list[Value]:
        """The tensors that the pattern gives, up to the last that is in use."""
        if len(self.roots) > 1:
            return [root.output for root in self.roots]
        return results_in_use(self.roots[0])


class TextPattern:
    """A pattern such as "x * Sigmoid(x)", read for a model's opset. A tuple has several roots."""

    def __init__(self, text: str, model: Model) -> None:
        self._model, self._expression = model, Expression(text)
        self._counter = itertools.count()
        self._keys = {name: self._key(name) for name in self._expression.names}
        self._open: dict[str, int] = {}
        """For each op that ends in `...`, how many of its inputs the pattern describes."""
        self._tensors = Lookup(model)
        tree = self._expression.tree
        trees = tree.elts if isinstance(tree, ast.Tuple) else [tree]
        self._roots = [self._key() for _ in trees]
        try:
            self._patterns = [self._root(*pair) for pair in zip(trees, self._roots, strict=True)]
        except UsageError as error:
            raise UsageError(f"in the pattern {self._expression.quote()}: {error}") from None
        if not self._patterns:
            raise UsageError("the pattern is empty")

    def matches(self, context: Context) -> list[Match]:
        """Each place in the main graph and its subgraphs. Raises `UsageError` if there is none."""
        found: dict[Node, Match] = {}

        def note(b: Builder, match: Match) -> None:
            found.setdefault(match.roots[0], match)

        finder = self._rule("It", note)
        context.apply([finder], once=True)
        reachable = [m for root, m in found.items() if root.graph.root is self._model.graph]
        if self._model.functions:
            # A match may also span a call, or need a setting that the call gives.
            with context.tentatively():
                context.run(InlineFunctions())
                context.apply([finder], once=True)
        text = self._expression.quote()
        if not found:
            raise UsageError(f"nothing matches {text}. {self._misses(finder)}")
        if len(reachable) < len(found):
            tell_of_functions(context, text, also_outside=bool(reachable))
        return reachable

    def _misses(self, finder: Rule) -> str:
        assert finder.root_ops is not None
        nodes = [
            node
            for node in self._model.graph.walk()
            if node.op_type in finder.root_ops and any(value.user_count for value in node.results)
        ]
        if not nodes:
            return f"The model has no {' or '.join(sorted(finder.root_ops))} node."
        return " ".join(f"{finder.explain(node)}." for node in nodes[:_MISSES_SHOWN])

    def rule(
        self, name: str, build: Callable[[Builder, Match], list[Value]], **options: Any
    ) -> Rule:
        """A rule that replaces each place that is there now, once, by what `build` gives."""
        present = set(self._model.graph.walk())

        def build_once(b: Builder, match: Match) -> list[Value] | None:
            return build(b, match) if present.issuperset(match.roots) else None

        return self._rule(name, build_once, **options)

    def _rule(self, name: str, build: Callable[[Builder, Match], Any], **options: Any) -> Rule:
        def function(b: Builder, **bound: Any) -> Any:
            unnamed = [v for key, count in self._open.items() for v in _unnamed(bound[key], count)]
            bindings = {name: _operand(bound[key]) for name, key in self._keys.items()}
            return build(b, Match([bound[key].producer for key in self._roots], bindings, unnamed))

        # A rule is handed the names that its function's signature asks for.
        keys = ["_builder", *self._keys.values(), *self._open, *self._roots]
        parameters = [inspect.Parameter(k, inspect.Parameter.POSITIONAL_OR_KEYWORD) for k in keys]
        vars(function)["__signature__"] = inspect.Signature(parameters)
        function.__name__ = name
        return rule(*self._patterns, shared=True, **options)(function)

    def _key(self, name: str = "") -> str:
        """What the matcher calls a variable: the user's name, unless that may be taken."""
        is_plain = name.isidentifier() and not keyword.iskeyword(name)
        return (
            name
            if is_plain and name not in ("root", "b") and name[0] != "_"
            else f"_{next(self._counter)}"
        )

    def _root(self, tree: ast.expr, key: str) -> Pattern:
        pattern = None if tensor_name(tree) is not None else self._part(tree)
        if not isinstance(pattern, Pattern) or isinstance(tree, ast.Subscript):
            raise UsageError("it must end in an op, as in Relu(x) or x + 1")
        chains = (getattr(part, "chain", None) for part in pattern.parts())
        if any(chain and len(chain[1]) > _MOST_TERMS for chain in chains):
            raise UsageError(f"a sum or product may have at most {_MOST_TERMS} terms")
        return pattern.bind(key)

    def _part(self, part: ast.expr) -> Any:
        """A pattern, or plain data."""
        if (name := tensor_name(part)) is not None:
            [variable] = variables(self._keys[name])
            if isinstance(part, ast.Name):
                return variable
            tensor = self._tensors.tensor(name)
            return variable.where(lambda value: value is tensor)
        match part:
            case ast.Constant(value=value):
                return value
            case ast.List(elts=items) | ast.Tuple(elts=items):
                data = [self._part(item) for item in items]
                if any(isinstance(item, Pattern) for item in data):
                    raise UsageError("a list holds only numbers. A name may stand for all of it.")
                return data
            case ast.UnaryOp(op=symbol, operand=operand):
                inner = self._part(operand)
                if isinstance(inner, int | float) and isinstance(symbol, ast.USub):
                    return -inner
                return self._operator(symbol, inner)
            case ast.BinOp(left=left, op=symbol, right=right):
                sides = self._part(left), self._part(right)
                number = operators.on_numbers(symbol, *sides)
                return self._operator(symbol, *sides) if number is None else number
            case ast.Compare(left=left, ops=[ast.NotEq()], comparators=[right]):
                return op.Not(self._operator(ast.Eq(), self._part(left), self._part(right)))
            case ast.Compare(left=left, ops=[comparison], comparators=[right]):
                return self._operator(comparison, self._part(left), self._part(right))
            case ast.Call():
                return self._call(part)
            case ast.Subscript(value=ast.Call() as call, slice=ast.Constant(value=int(slot))):
                if tensor_name(call) is None:
                    return self._call(call, slot)
        raise UsageError(f"write {self._expression.quote(part)} as the ops that the graph has")

    def _operator(self, symbol: ast.AST, *operands: Any) -> Pattern:
        if type(symbol) not in _OPERATORS:
            raise UsageError(
                f"write Python's {type(symbol).__name__} as the ops that the graph has"
            )
        return op(_OPERATORS[type(symbol)])(*map(self._input, operands))

    def _call(self, call: ast.Call, slot: int = 0) -> Pattern:
        op_type, domain = ast.unparse(call.func), domain_of(call)
        inputs = [self._part(argument) for argument in call.args]
        settings = {str(k.arg): self._part(k.value) for k in call.keywords if k.arg != "domain"}
        is_open = bool(inputs) and inputs[-1] is ...
        inputs = inputs[:-1] if is_open else inputs
        if not domain:
            if not onnx.defs.has(op_type):
                raise UsageError(f"ONNX has no op {op_type!r}. Give another's domain with domain=.")
            if op_type == "Constant":
                raise UsageError("write a constant as a number or a list")
            inputs, placed = _placed(op_type, self._model.opset, inputs)
            given = placed | settings
            settings = with_implied_settings(op_type, given)
            if is_open:
                settings = {name: item for name, item in settings.items() if name in given}
        axes = {
            name: item
            for name, item in settings.items()
            if name in ("axis", "axes") and not isinstance(item, Pattern)
        }
        settings |= {name: variables(self._key())[0] for name in axes}
        operands = [*map(self._input, inputs), ...] if is_open else map(self._input, inputs)
        node = op(op_type, domain=domain)(*operands, **settings).output(slot)
        if is_open:
            self._open[key := self._key()] = len(inputs)
            node = node.named(key)
        return node.where(lambda value: _has_axes(value, axes)) if axes else node

    def _input(self, item: Any) -> Any:
        if isinstance(item, Pattern | int | float):
            return item
        if item is ...:
            raise UsageError("`...` can only be the last input of an op")
        [anything] = variables(self._key())
        if item is None:
            return optional(anything.where(lambda value: False))
        data = as_array(item)
        return anything.where(lambda value: _holds(value, data))


def _placed(op_type: str, opset: int, inputs: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The inputs that the op has at this opset, and by name those that are attributes there."""
    if not onnx.defs.has(op_type, opset):
        return inputs, {}
    own, newest = onnx.defs.get_schema(op_type, opset), onnx.defs.get_schema(op_type)
    if len(inputs) <= own.max_input:
        return inputs, {}
    if len(inputs) > newest.max_input:
        raise UsageError(f"{op_type} takes at most {newest.max_input} inputs")
    pairs = list(zip((formal.name for formal in newest.inputs), inputs, strict=False))
    return inputs[: own.max_input], dict(pairs[own.max_input :])


def _has_axes(value: Value, wanted: dict[str, Any]) -> bool:
    """Whether the node of `value` has these axes, from whichever end they are counted."""
    node = value.producer
    assert node is not None
    rank = value.rank if node.is_op("Unsqueeze") or not node.operands else node.operands[0].rank

    def from_the_front(axes: Any) -> list[Any]:
        listed = np.ravel(axes).tolist()
        return [a + rank if rank and isinstance(a, int) and a < 0 else a for a in listed]

    return all(from_the_front(node.get(k)) == from_the_front(axes) for k, axes in wanted.items())


def _holds(value: Value, data: Array) -> bool:
    tensor = value.constant
    if tensor is None or tensor.shape != data.shape:
        return False
    if tensor.dtype.is_float and data.dtype != object:
        data = data.astype(tensor.dtype.numpy)
    return bool(np.array_equal(tensor.array, data))


def _unnamed(node: Node, named_count: int) -> list[Value]:
    """What a node reads beside its first inputs, from inside its subgraphs too."""
    captured = dict.fromkeys(value for body in node.bodies for value in body.captures())
    return [*filter(None, node.inputs[named_count:]), *captured]


def _operand(bound: Any) -> Operand:
    if isinstance(bound, Graph):
        raise UsageError("a name cannot stand for a subgraph. End the op with `...`.")
    if isinstance(bound, Tensor):
        return bound.array.tolist()
    return list(bound) if isinstance(bound, tuple) else bound
