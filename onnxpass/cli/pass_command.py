"""The subcommand of a pass, made from its fields."""

from __future__ import annotations

import argparse
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx

from onnxpass.cli.parser import Parser
from onnxpass.cli.transform import add_transform_flags, transform
from onnxpass.cli.words import Reader
from onnxpass.errors import UsageError
from onnxpass.io.read import read_proto
from onnxpass.pipeline.options import (
    Option,
    alternatives,
    describe,
    entry_types,
    item_type,
    options_of,
)
from onnxpass.pipeline.registry import registry
from onnxpass.rewrite.rules import RULE_NAMES

_DEST = "option:"
_SHARED_FLAGS = {"provider", "threads", "max_error"}
"""Flags of every command. A pass's option of the same name takes over the flag and serves both."""


def run_pass_command(name: str, words: Sequence[str]) -> int:
    """Parse the arguments of the pass `name`, and run it."""
    cls = registry()[name]
    parser = Parser(name.replace("_", "-"), inspect.getdoc(cls))
    parser.add_argument("model", metavar="IN", help="the model to read")
    group = parser.add_argument_group("options of the pass")
    add_transform_flags(parser)
    parser.set_defaults(**{shared: parser.get_default(shared) for shared in _SHARED_FLAGS})
    for option in options_of(cls):
        _add_flag(group, option)
    args = parser.parse(words)
    reader, options = Reader(_name_test(Path(args.model))), {}
    for option in options_of(cls):
        if (given := getattr(args, _DEST + option.name)) is not None:
            try:
                options[option.name] = _read(option, given, reader)
            except ValueError as error:
                raise UsageError(f"{_flag(option)}: {error}") from None
    chosen = registry().create(name, **options)
    for shared in options.keys() & _SHARED_FLAGS:
        setattr(args, shared, getattr(chosen, shared))
    return transform(args, args.model, chosen)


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


def _read(option: Option, given: Any, reader: Reader) -> Any:
    hint = _main_type(option)
    if item := item_type(hint):
        return reader.items(given, item)
    if entry := entry_types(hint):
        return reader.mapping(given, *entry)
    return given if hint is bool else reader.value(given, option.hint)


def _name_test(model: Path) -> Callable[[str], bool]:
    """A test of whether a word is a pattern, or names a file, pass, rule or part of the model."""

    @functools.cache
    def names() -> set[str]:
        # A pipe can be read only once, and most words need no reading at all.
        own = _names(read_proto(model)[0].graph) if model.is_file() else ()
        return {*registry(), *RULE_NAMES, *own}

    def is_name(word: str) -> bool:
        is_pattern = "*" in word and "," not in word
        return is_pattern or os.path.lexists(word) or word in names()

    return is_name


def _names(graph: onnx.GraphProto) -> Iterator[str]:
    for info in (*graph.input, *graph.output):
        yield info.name
        yield from (dim.dim_param for dim in info.type.tensor_type.shape.dim)
    yield from (tensor.name for tensor in graph.initializer)
    for node in graph.node:
        yield from (node.name, node.op_type, *node.output)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _names(attribute.g)
