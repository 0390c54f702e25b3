"""Import a Keras model (.keras or .h5), optimize it, and verify it against Keras's predictions.

This needs the extra: pip install 'onnxpass[keras]'. Keras's safe mode stays on.
"""

from __future__ import annotations

import argparse
import gc

from onnxpass.cli.output import add_json_flag, emit
from onnxpass.cli.running import add_feeds_flag
from onnxpass.cli.transform import add_output_flags, check_destinations
from onnxpass.io.files import input_file
from onnxpass.keras_import import from_keras
from onnxpass.model import save
from onnxpass.report.run import render_result


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("model", metavar="IN", help="the Keras file to read")
    add_output_flags(parser)
    add_json_flag(parser)
    add_feeds_flag(parser)
    parser.add_argument("--no-verify", action="store_true", help="do not run the models")


def execute(args: argparse.Namespace) -> int:
    """Run the command."""
    input_file(args.model, "the Keras model")
    check_destinations([], args.out, None)
    gc.enable()  # An export leaves much garbage behind.
    model, result = from_keras(args.model, feeds=args.feeds, verify=not args.no_verify)
    save(model, args.out, external_data=args.external_data)
    emit(args, result.to_json(), render_result(result))
    return 0
