"""Summarize a model: header, inputs and outputs, ops, weights and estimated FLOPs."""

from __future__ import annotations

import argparse

from onnxpass.cli.output import add_json_flag, emit
from onnxpass.cli.sizes import add_size_flags
from onnxpass.inspection.overview import info
from onnxpass.report.overview import render_info


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("model", metavar="IN", help="the model to read")
    parser.add_argument("--all", action="store_true", help="do not shorten to one screen")
    add_json_flag(parser)
    add_size_flags(parser.add_argument_group("sizes to count FLOPs at (each may be repeated)"))


def execute(args: argparse.Namespace) -> int:
    """Run the command."""
    found = info(args.model, sizes=dict(args.size), shapes=dict(args.shape))
    emit(args, found.to_json(), render_info(found, everything=args.all))
    return 0
