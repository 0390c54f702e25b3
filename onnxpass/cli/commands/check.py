"""List all that is wrong with a model, each fault with its node and a fix.

The exit status is 1 if there is an error, and 0 if there are only warnings.
"""

from __future__ import annotations

import argparse
from dataclasses import asdict

from onnxpass.cli.output import add_json_flag, emit
from onnxpass.cli.running import add_custom_ops_flag
from onnxpass.inspection.faults import check
from onnxpass.report.faults import render_faults


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("model", metavar="IN", help="the model to read")
    parser.add_argument("--all", action="store_true", help="list every fault of a kind")
    parser.add_argument(
        "--target",
        metavar="NAME",
        help="also list what openvino, opencv, tract or a .toml profile would refuse",
    )
    add_custom_ops_flag(parser)
    add_json_flag(parser)


def execute(args: argparse.Namespace) -> int:
    """Run the command."""
    faults = check(args.model, custom_ops=args.custom_ops, target=args.target)
    emit(args, {"faults": list(map(asdict, faults))}, render_faults(faults, everything=args.all))
    return int(any(fault.severity == "error" for fault in faults))
