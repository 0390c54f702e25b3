"""Reading an expression, and refusing all of Python's syntax that the language lacks."""

from __future__ import annotations

import ast
import warnings

from onnxpass import UsageError

MAX_LENGTH = 100_000
MAX_DEPTH = 100

SUBJECT = "_"
"""Stands for the tensor that an edit is about."""

_QUOTING = 'Write a tensor whose name is not an identifier as t("name").'
_ALLOWED = (
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.Subscript, ast.Slice),
    *(ast.Name, ast.Constant, ast.List, ast.Tuple),
)
_ADVICE: dict[type, str] = {
    ast.Attribute: f"{_QUOTING} Ops are functions, as in Shape(x).",
    ast.BoolOp: "Use & and | on tensors.",
    ast.IfExp: "Use Where(condition, a, b).",
}


class Expression:
    """An expression whose syntax has been checked."""

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        self.tree = self._parse()
        self.parts = self._checked_parts()
        """Every part of the tree, in reading order."""
        self.names = list(dict.fromkeys(n for n in map(tensor_name, self.parts) if n is not None))
        """The tensors that it reads."""

    @property
    def numbers(self) -> list[str]:
        """The numbers that stand where a tensor could, and so may be meant as its name."""
        settings: set[ast.AST] = set()
        for part in self.parts:
            if isinstance(part, ast.Subscript):
                settings.update(ast.walk(part.slice))
            elif isinstance(part, ast.Call):
                settings.update(inner for keyword in part.keywords for inner in ast.walk(keyword))
        constants = (
            p.value for p in self.parts if isinstance(p, ast.Constant) and p not in settings
        )
        return [str(value) for value in constants if type(value) in (int, float)]

    @property
    def domains(self) -> set[str]:
        """The domains that its ops name."""
        return {domain_of(part) for part in self.parts if isinstance(part, ast.Call)}

    def quote(self, part: ast.expr | None = None) -> str:
        """The expression or a part of it, short enough for a message."""
        text = " ".join((self.text if part is None else ast.unparse(part)).split())
        return f"`{text if len(text) <= 80 else text[:77] + '...'}`"

    def _parse(self) -> ast.expr:
        if len(self.text) > MAX_LENGTH:
            raise UsageError(f"an expression may have at most {MAX_LENGTH} characters")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(self.text, mode="eval").body
        except SyntaxError as error:
            raise UsageError(f"cannot read {self.quote()}: {error.msg}. {_QUOTING}") from None
        except ValueError:
            raise UsageError(f"cannot read {self.quote()}: it is not valid text") from None
        except (RecursionError, MemoryError):
            raise self._too_deep() from None

    def _checked_parts(self) -> list[ast.expr]:
        parts: list[ast.expr] = []
        pending = [(self.tree, 1)]
        while pending:
            part, depth = pending.pop()
            if depth > MAX_DEPTH:
                raise self._too_deep()
            parts.append(part)
            pending += ((child, depth + 1) for child in reversed(_children(part)))
        # Messages quote a part, which is safe only now that the depth is known.
        for part in parts:
            if problem := _problem(part):
                raise UsageError(f"cannot read {self.quote()}: {problem}".rstrip())
        return parts

    def _too_deep(self) -> UsageError:
        return UsageError(f"an expression may nest at most {MAX_DEPTH} deep. Use several edits.")


def tensor_name(part: ast.expr) -> str | None:
    """The name of the tensor that `part` stands for, if it does."""
    match part:
        case ast.Name(id=name):
            return name
        case ast.Call(func=ast.Name(id="t"), args=[ast.Constant(value=str(name))], keywords=[]):
            return name
    return None


def domain_of(call: ast.Call) -> str:
    """What a call gives as `domain=`, or the standard domain."""
    for keyword in call.keywords:
        if keyword.arg == "domain" and isinstance(keyword.value, ast.Constant):
            return str(keyword.value.value)
    return ""


def _children(part: ast.expr) -> list[ast.expr]:
    if isinstance(part, ast.Call):
        return [*part.args, *(keyword.value for keyword in part.keywords)]
    return [child for child in ast.iter_child_nodes(part) if isinstance(child, ast.expr)]


def _problem(part: ast.expr) -> str | None:
    match part:
        case ast.Call(func=ast.Name(id="t")) if tensor_name(part) is None:
            return 't takes one name in quotes, as in t("ids:0").'
        case ast.Call(func=ast.Name(), keywords=keywords):
            names = [keyword.arg for keyword in keywords]
            if None in names or len(set(names)) < len(names):
                return "write each keyword once, as name=value."
        case ast.Call():
            return "only ops and helpers can be called, as in Relu(x)."
        case ast.Constant(value=bytes() | complex()):
            return "bytes and complex numbers are not supported."
        case ast.Constant(value=int(number)) if number > 2**63:
            return "an integer does not fit in 64 bits."
        case ast.Constant(value=str(text)) if any("\ud800" <= c <= "\udfff" for c in text):
            return "a string is not valid text."
        case _ if not isinstance(part, _ALLOWED):
            kind = type(part).__name__
            return f"Python's {kind} is not part of the language. {_ADVICE.get(type(part), '')}"
    return None
