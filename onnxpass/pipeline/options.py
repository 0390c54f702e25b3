"""A pass's options, as its dataclass fields declare them."""

from __future__ import annotations

import ast
import collections.abc
import dataclasses
import functools
import inspect
import itertools
import os
import textwrap
import types
import typing
from typing import Any, Literal, Union

import numpy as np

from onnxpass.errors import did_you_mean

_SEQUENCES = (tuple, list, collections.abc.Sequence)
_MAPPINGS = (dict, collections.abc.Mapping)
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


@dataclasses.dataclass(frozen=True)
class Option:
    """One field of a pass."""

    name: str
    hint: Any
    default: Any
    """`dataclasses.MISSING` if the option is required."""
    owner: type

    @property
    def required(self) -> bool:
        """Whether there is no default."""
        return self.default is dataclasses.MISSING

    @property
    def doc(self) -> str:
        """The string that follows the field in the class."""
        found = (_field_docs(base).get(self.name) for base in self.owner.__mro__[:-1])
        return next(filter(None, found), "")


@functools.cache
def options_of(cls: type) -> tuple[Option, ...]:
    """The options of a pass class."""
    if not dataclasses.is_dataclass(cls):
        return ()
    hints = typing.get_type_hints(cls)
    return tuple(
        Option(
            field.name,
            hints[field.name],
            field.default
            if field.default_factory is dataclasses.MISSING
            else field.default_factory(),
            cls,
        )
        for field in dataclasses.fields(cls)
        if field.init
    )


def alternatives(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or the one type."""
    return typing.get_args(hint) if typing.get_origin(hint) in (Union, types.UnionType) else (hint,)


def item_type(hint: Any) -> Any:
    """The type of a list's items, or None if `hint` is no list."""
    return typing.get_args(hint)[0] if typing.get_origin(hint) in _SEQUENCES else None


def entry_types(hint: Any) -> tuple[Any, ...] | None:
    """The types of a mapping's keys and values, or None if `hint` is no mapping."""
    return typing.get_args(hint) if typing.get_origin(hint) in _MAPPINGS else None


def literal(node: ast.expr) -> Any:
    """The value of a Python or JSON literal. Raises what `ast.literal_eval` does."""
    return ast.literal_eval(_JsonConstants().visit(node))


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def convert(value: Any, hint: Any) -> Any:
    """`value` as the type `hint`, with tuples for lists. Raises ValueError if it is not one."""
    value = value.item() if isinstance(value, np.generic) else value
    if len(choices := alternatives(hint)) > 1:
        for choice in sorted(choices, key=lambda choice: choice is not type(value)):
            try:
                return convert(value, choice)
            except ValueError:
                continue
    elif item := item_type(hint):
        if isinstance(value, list | tuple):
            return tuple(convert(entry, item) for entry in value)
    elif entry := entry_types(hint):
        if isinstance(value, collections.abc.Mapping):
            return {convert(k, entry[0]): convert(v, entry[1]) for k, v in value.items()}
    elif typing.get_origin(hint) is Literal:
        if value in typing.get_args(hint):
            return value
        raise ValueError(
            f"{value!r} is not known.{did_you_mean(str(value), map(str, typing.get_args(hint)))}"
        )
    elif hint is Any:
        return value
    elif hint is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif hint is float and type(value) is int and abs(value) < 1e308:
        return float(value)
    elif isinstance(value, typing.get_origin(hint) or hint) and (
        hint is bool or not isinstance(value, bool)
    ):
        return value
    raise ValueError(f"expected {describe(hint)}, not {textwrap.shorten(repr(value), 60)}")


def describe(hint: Any) -> str:
    """A type in the words of pipeline text."""
    if len(choices := alternatives(hint)) > 1:
        return " or ".join(map(describe, choices))
    if item := item_type(hint):
        return f"[{describe(item)}, ...]"
    if entry := entry_types(hint):
        return f"{{{describe(entry[0])}: {describe(entry[1])}}}"
    if typing.get_origin(hint) is Literal:
        return " or ".join(map(repr, typing.get_args(hint)))
    return "None" if hint is type(None) else str(getattr(hint, "__name__", hint))


@functools.cache
def _field_docs(cls: type) -> dict[str, str]:
    try:
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    except (OSError, TypeError):  # A class typed at a prompt has no source.
        return {}
    docs = {}
    for pair in itertools.pairwise(getattr(definition, "body", ())):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(
                value=ast.Constant(value=str(doc))
            ):
                docs[name] = " ".join(doc.split())
    return docs
