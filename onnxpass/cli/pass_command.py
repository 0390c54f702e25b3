"""The subcommand of a pass, made from its fields."""

from __future__ import annotations

import argparse
import ast
import contextlib
import inspect
import warnings
from collections.abc import Sequence
from typing import Any

from onnxpass.cli.parser import Parser
from onnxpass.cli.transform import add_transform_flags, transform
from onnxpass.errors import UsageError
from onnxpass.pipeline.options import (
    Option,
    alternatives,
    convert,
    describe,
    entry_types,
    item_type,
    options_of,
)
from onnxpass.pipeline.registry import registry

_DEST = "option:"
_SHARED_FLAGS = ("provider", "threads", "max_error")
"""Flags of every command. A pass's option of the same name takes over the flag and serves both."""


def run_pass_command(name: str, words: Sequence[str]) -> int:
    """Parse the arguments of the pass `name`, and run it."""
    cls = registry()[name]
    parser = Parser(name.replace("_", "-"), inspect.getdoc(cls))
    parser.add_argument("model", metavar="IN", help="the model to read")
    group = parser.add_argument_group("options of the pass")
    add_transform_flags(parser)
    for option in options_of(cls):
        _add_flag(group, option)
    args = parser.parse(words)
    for option in options_of(cls):
        if option.name in _SHARED_FLAGS and (word := getattr(args, _DEST + option.name)):
            setattr(args, option.name, _read(option, word))
    given = ((option, getattr(args, _DEST + option.name)) for option in options_of(cls))
    options = {option.name: _read(option, value) for option, value in given if value is not None}
    return transform(args, args.model, registry().create(name, **options))


def _flag(option: Option) -> str:
    return "--" + option.name.replace("_", "-")


def _main_type(option: Option) -> Any:
    return next(choice for choice in alternatives(option.hint) if choice is not type(None))


def _add_flag(group: argparse._ArgumentGroup, option: Option) -> None:
    hint, text = _main_type(option), option.doc
    settings: dict[str, Any] = {"metavar": "VALUE"}
    if hint is bool:
        settings = {"action": argparse.BooleanOptionalAction}
    elif item_type(hint) or entry_types(hint):
        settings = {"action": "append", "metavar": "KEY=VALUE" if entry_types(hint) else "VALUE"}
        text += " May be repeated."
    else:
        text += f" ({describe(hint)})"
    if not option.required and option.default not in (None, False, (), {}, ""):
        text += f" Default: {option.default}."
    text = text.replace("%", "%%")
    group.add_argument(
        _flag(option), dest=_DEST + option.name, required=option.required, help=text, **settings
    )


def _read(option: Option, given: Any) -> Any:
    hint = _main_type(option)
    if item := item_type(hint):
        return [_read_word(word, item) for word in given]
    if entry := entry_types(hint):
        pairs = [word.partition("=") for word in given]
        for key, equals, _ in pairs:
            if not equals:
                raise UsageError(f"{_flag(option)} takes KEY=VALUE, not {key!r}")
        mapping = {
            _read_word(key, entry[0]): _read_word(value, entry[1]) for key, _, value in pairs
        }
        if len(mapping) < len(pairs):
            raise UsageError(f"{_flag(option)} has one key twice")
        return mapping
    return given if hint is bool else _read_word(given, option.hint)


def _read_word(word: str, hint: Any) -> Any:
    """A number or list if the type allows one and the word spells one, such as `1,seq`."""
    if hint is str:
        return word
    with (
        contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        return convert(ast.literal_eval(word.strip()), hint)
    choices = alternatives(hint)
    item = next(filter(None, map(item_type, choices)), None)
    if item and ("," in word or str not in choices):
        parts = word.strip().removeprefix("[").removesuffix("]").split(",")
        return [_read_word(part.strip(), item) for part in parts if part.strip()]
    return word
