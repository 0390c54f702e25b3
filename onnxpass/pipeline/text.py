"""Pipeline text: Python's call syntax, read with `ast` and never evaluated."""

from __future__ import annotations

import ast
import warnings
from typing import Any

from onnxpass.errors import UsageError
from onnxpass.pipeline.options import literal
from onnxpass.pipeline.passes import Pass, Repeat
from onnxpass.pipeline.registry import Registry, instantiate, registry

MAX_TEXT_LENGTH = 1_000_000


def parse_pipeline(text: str, passes: Registry | None = None) -> list[Pass]:
    """The passes that pipeline text lists.

    Args:
        text: Calls such as `optimize(opset=20)`, separated by commas or new lines. `#` starts a
            comment. The text is parsed, and never evaluated.
        passes: Where to look the names up. The default has those of all installed packages.

    Raises:
        UsageError: The text does not parse, or names an unknown pass or option.
    """
    if len(text) > MAX_TEXT_LENGTH:
        raise UsageError(f"the pipeline is longer than {MAX_TEXT_LENGTH} characters")
    source = "\n".join(line.lstrip() for line in text.split("\n"))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            statements = ast.parse(source).body
    except SyntaxError as error:
        place = f" in line {error.lineno}: {error.text.strip()[:80]}" if error.text else ""
        raise UsageError(f"cannot read the pipeline: {error.msg}{place}") from None
    except (ValueError, RecursionError, MemoryError):
        raise UsageError("cannot read the pipeline: it is not text, or nests too deeply") from None
    reader = _Reader(source, registry() if passes is None else passes)
    found = [reader.call(item) for statement in statements for item in _items(statement)]
    if not found:
        raise UsageError("the pipeline names no pass")
    return found


def _items(statement: ast.stmt) -> list[ast.expr] | list[ast.stmt]:
    if not isinstance(statement, ast.Expr):
        return [statement]
    value = statement.value
    return value.elts if isinstance(value, ast.Tuple | ast.List) else [value]


class _Reader:
    def __init__(self, source: str, passes: Registry) -> None:
        self._source, self._passes = source, passes

    def call(self, node: ast.AST) -> Pass:
        arguments: list[ast.expr]
        keywords: list[ast.keyword]
        match node:
            case ast.Name(id=name):
                arguments, keywords = [], []
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=keywords):
                pass
            case _:
                has_hyphen = isinstance(node, ast.BinOp)
                hint = " Names have underscores here, not hyphens." if has_hyphen else ""
                raise UsageError(f"{self._quote(node)} is not a pass.{hint}")
        options: dict[str, Any] = {}
        for keyword in keywords:
            if keyword.arg is None or keyword.arg in options:
                raise UsageError(f"{name}: write each option once, as name=value")
            options[keyword.arg] = self._literal(keyword.value)
        if name == Repeat.pass_name:
            if not arguments:
                raise UsageError("repeat needs passes, as in repeat(fold_constants)")
            return instantiate(Repeat, {**options, "passes": [self.call(a) for a in arguments]})
        if arguments and name in self._passes:
            raise UsageError(f"{name}: write {self._quote(arguments[0])} with its option's name")
        return self._passes.create(name, **options)

    def _literal(self, node: ast.expr) -> Any:
        try:
            value = literal(node)
        except (ValueError, TypeError, RecursionError, OverflowError):
            problem = f"{self._quote(node)} is not a plain value. Text needs quotes."
            raise UsageError(problem) from None
        if isinstance(node, ast.Dict) and len(value) < len(node.keys):
            raise UsageError(f"{self._quote(node)} has a key twice")
        return value

    def _quote(self, node: ast.AST) -> str:
        return f"`{(ast.get_source_segment(self._source, node) or '')[:80]}`"
