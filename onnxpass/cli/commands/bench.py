"""Measure the latency of models in onnxruntime or other runtimes, and compare each with the first.

Runs are interleaved in random order, in several batches of new sessions. A speed-up comes with a
99% confidence interval, and is called "no measurable difference" if that includes 1.
"""

from __future__ import annotations

import argparse
from typing import get_args

from onnxpass.cli.output import add_json_flag, emit
from onnxpass.cli.running import (
    add_custom_ops_flag,
    add_feeds_flag,
    add_provider_flag,
    add_report_flag,
    add_threads_flag,
)
from onnxpass.cli.sizes import add_size_flags
from onnxpass.cli.transform import check_destinations
from onnxpass.report.bench import render_benchmark
from onnxpass.report.page import Report
from onnxpass.runtime.backend import Level
from onnxpass.runtime.latency import bench
from onnxpass.runtime.runner import Clock


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("models", nargs="+", metavar="MODEL", help="the baseline, then the others")
    parser.add_argument(
        "--seconds", type=float, default=3.0, help="how long to time each set of feeds (default: 3)"
    )
    parser.add_argument(
        "--clock",
        choices=get_args(Clock),
        default="wall",
        help="cpu leaves out time lost to other processes, and needs --threads 1 (default: wall)",
    )
    parser.add_argument("--profile", action="store_true", help="also show the time by op")
    add_json_flag(parser)
    add_report_flag(parser)
    inputs = parser.add_argument_group("inputs, given or generated (each flag may be repeated)")
    add_feeds_flag(inputs)
    add_size_flags(inputs)
    runtime = parser.add_argument_group("the runtime")
    runtime.add_argument(
        "--backend",
        action="append",
        default=[],
        metavar="NAME",
        help="onnxruntime (default), openvino, opencv or tract; repeat it to compare runtimes",
    )
    add_threads_flag(runtime, default=0)
    add_provider_flag(runtime)
    runtime.add_argument(
        "--level",
        choices=get_args(Level),
        default="all",
        help="onnxruntime's own optimizations (default: all)",
    )
    add_custom_ops_flag(runtime)


def execute(args: argparse.Namespace) -> int:
    """Run the command."""
    check_destinations(args.models, None, args.report)
    benchmark = bench(
        *args.models,
        feeds=args.feeds,
        sizes=dict(args.size),
        shapes=dict(args.shape),
        seconds=args.seconds,
        threads=args.threads,
        provider=args.provider,
        level=args.level,
        clock=args.clock,
        profile=args.profile,
        custom_ops=args.custom_ops,
        backend=args.backend,
    )
    if args.report:
        Report("onnxpass bench").save(args.report, benchmark=benchmark)
    emit(args, benchmark.to_json(), render_benchmark(benchmark))
    return 0
