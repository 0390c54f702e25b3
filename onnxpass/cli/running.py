"""The flags of commands that run models."""

from __future__ import annotations

import argparse

from onnxpass.runtime.backend import CPU


def add_feeds_flag(parser: argparse._ActionsContainer) -> None:
    """Add `--feeds`."""
    parser.add_argument(
        "--feeds",
        action="append",
        default=[],
        metavar="PATH",
        help="inputs to run on: an .npz or .npy file, or a folder of them; may be repeated",
    )


def add_tolerance_flags(parser: argparse._ActionsContainer) -> None:
    """Add `--rtol` and `--atol`."""
    parser.add_argument(
        "--rtol", type=float, help="allowed error, relative to an output's magnitude"
    )
    parser.add_argument("--atol", type=float, help="allowed absolute error")


def add_max_error_flag(parser: argparse._ActionsContainer) -> None:
    """Add `--max-error`, which is None unless given."""
    parser.add_argument(
        "--max-error",
        type=float,
        metavar="E",
        help="the error budget for passes that change the values, such as 0.02 for 2%%",
    )


def add_provider_flag(parser: argparse._ActionsContainer) -> None:
    """Add `--provider`."""
    parser.add_argument(
        "--provider",
        default=CPU,
        metavar="NAME",
        help="an execution provider of onnxruntime, or a backend such as openvino (default: CPU)",
    )


def add_threads_flag(parser: argparse._ActionsContainer, default: int | None = None) -> None:
    """Add `--threads`. A default of None leaves each pass its own."""
    parser.add_argument(
        "--threads",
        type=int,
        default=default,
        metavar="N",
        help="the threads to time with; 0 is the runtime's choice",
    )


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
