"""Join models, each after those before it or beside them.

Opsets and IR versions are raised to the highest. The result is verified against running the
models in turn.
"""

from __future__ import annotations

import argparse

from onnxpass.cli.transform import add_transform_flags, transform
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
    add_transform_flags(parser)


def execute(args: argparse.Namespace) -> int:
    """Run the command."""
    connect: dict[str, list[str]] = {}
    for word in args.connect:
        output, equals, name = word.partition("=")
        if not equals:
            raise UsageError(f"--connect takes OUTPUT=INPUT, not {word!r}")
        connect.setdefault(output, []).append(name)
    first, *others = args.models
    options = {"connect": connect, "share": args.share, "cast": args.cast, "keep": args.keep}
    return transform(args, first, registry().create("merge", models=others, **options))
