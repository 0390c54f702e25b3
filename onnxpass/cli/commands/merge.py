"""Join models, each after those before it or beside them, or as the two sides of a switch.

Opsets and IR versions are raised to the highest. The result is verified against running the
models in turn.
"""

from __future__ import annotations

import argparse

from onnxpass.cli.transform import add_transform_flags, transform
from onnxpass.cli.words import Reader
from onnxpass.errors import UsageError
from onnxpass.pipeline.registry import registry


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("models", nargs="+", metavar="MODEL", help="two or more, in order")
    parser.add_argument(
        "--connect",
        action="append",
        default=[],
        metavar="OUTPUT=INPUT",
        help="feed an earlier model's output to a later one; may be repeated",
    )
    parser.add_argument(
        "--share",
        action="append",
        default=[],
        metavar="INPUT",
        help="make the inputs of this name one; may be repeated",
    )
    parser.add_argument("--cast", action="store_true", help="cast where dtypes do not fit")
    parser.add_argument("--keep", action="store_true", help="keep connected outputs as outputs")
    parser.add_argument(
        "--switch",
        default="",
        metavar="INPUT",
        help="add this bool[1] input, and run only one of two models: the second if it is true",
    )
    add_transform_flags(parser)


def execute(args: argparse.Namespace) -> int:
    """Run the command."""
    connect: dict[str, list[str]] = {}
    for word in args.connect:
        try:
            pairs = Reader().pairs(word)
        except ValueError:
            raise UsageError(f"--connect takes OUTPUT=INPUT, not {word!r}") from None
        for output, name in pairs:
            connect.setdefault(output, []).append(name)
    first, *others = args.models
    edit = registry().create(
        "merge",
        models=others,
        connect=connect,
        share=args.share,
        cast=args.cast,
        keep=args.keep,
        switch=args.switch,
    )
    return transform(args, first, edit)
