"""Compare two models: interface, metadata, nodes, attributes, weights, and values when run.

The exit status is 1 if anything differs.
"""

from __future__ import annotations

import argparse

from onnxpass.cli.output import add_json_flag, emit
from onnxpass.cli.running import add_custom_ops_flag, add_feeds_flag, add_tolerance_flags
from onnxpass.inspection.difference import diff
from onnxpass.report.difference import render_diff


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("old", metavar="A", help="the model to start from")
    parser.add_argument("new", metavar="B", help="the model to compare with it")
    parser.add_argument("--all", action="store_true", help="do not shorten to one screen")
    add_json_flag(parser)
    values = parser.add_argument_group("values")
    values.add_argument("--no-values", action="store_true", help="do not run the models")
    values.add_argument(
        "--backend", metavar="NAME", help="run B in openvino, opencv or tract, and A in onnxruntime"
    )
    add_feeds_flag(values)
    add_tolerance_flags(values)
    add_custom_ops_flag(values)


def execute(args: argparse.Namespace) -> int:
    """Run the command."""
    found = diff(
        args.old,
        args.new,
        feeds=args.feeds,
        values=not args.no_values,
        rtol=args.rtol,
        atol=args.atol,
        custom_ops=args.custom_ops,
        backend=args.backend,
    )
    emit(args, found.to_json(), render_diff(found, everything=args.all))
    return int(found.is_different)
