"""The flags of commands that run models."""

from __future__ import annotations

import argparse


def add_feeds_flag(parser: argparse._ActionsContainer) -> None:
    """Add `--feeds`."""
    parser.add_argument(
        "--feeds",
        action="append",
        default=[],
        metavar="F.npz",
        help="inputs to run on; may be repeated",
    )


def add_tolerance_flags(parser: argparse._ActionsContainer) -> None:
    """Add `--rtol` and `--atol`."""
    parser.add_argument(
        "--rtol", type=float, help="allowed error, relative to an output's magnitude"
    )
    parser.add_argument("--atol", type=float, help="allowed absolute error")


def add_custom_ops_flag(parser: argparse._ActionsContainer) -> None:
    """Add `--custom-ops`."""
    parser.add_argument(
        "--custom-ops",
        action="append",
        default=[],
        metavar="LIB",
        help="a library of custom ops for onnxruntime; may be repeated",
    )


def add_report_flag(parser: argparse._ActionsContainer) -> None:
    """Add `--report`."""
    parser.add_argument("--report", metavar="FILE.html", help="also write the result as one page")
