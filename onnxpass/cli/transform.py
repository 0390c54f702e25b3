"""What all commands that write a model share: their flags, and load, run, save, report."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Sequence
from pathlib import Path

from onnxpass.cli.output import add_json_flag, emit
from onnxpass.cli.running import (
    add_custom_ops_flag,
    add_feeds_flag,
    add_max_error_flag,
    add_provider_flag,
    add_report_flag,
    add_threads_flag,
    add_tolerance_flags,
)
from onnxpass.cli.watch import PrintAfterChange, progress_bar
from onnxpass.errors import OnnxpassError, OnnxpassWarning
from onnxpass.io import files, write
from onnxpass.model import Model, load, save
from onnxpass.pipeline.manager import Pipeline, run
from onnxpass.pipeline.result import Hooks, Result
from onnxpass.report.bench import render_benchmark
from onnxpass.report.page import Report
from onnxpass.report.run import render_result
from onnxpass.runtime import worker
from onnxpass.runtime.backend import Runtime
from onnxpass.runtime.latency import Benchmark, bench
from onnxpass.runtime.runner import Runner


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    """Add `-o` and the choice of where weights go."""
    parser.add_argument(
        "-o", "--out", required=True, metavar="OUT", help="where to write the result"
    )
    add_storage_flags(parser)


def add_storage_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--external-data` and `--inline`."""
    storage = parser.add_mutually_exclusive_group()
    storage.add_argument(
        "--external-data",
        action="store_const",
        const=True,
        help="write the weights to a file of their own",
    )
    storage.add_argument(
        "--inline",
        dest="external_data",
        action="store_const",
        const=False,
        help="write the weights into OUT",
    )


def add_transform_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `transform` reads."""
    add_output_flags(parser)
    add_json_flag(parser)
    add_report_flag(parser)
    parser.add_argument("--bench", action="store_true", help="compare the latency before and after")
    parser.add_argument(
        "--print-after-change",
        action="store_true",
        help="print the graph after each pass that changes it",
    )
    add_run_flags(parser)


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `start_run` and `run_with_flags` read."""
    checks = parser.add_argument_group("verification")
    add_feeds_flag(checks)
    checks.add_argument("--no-verify", action="store_true", help="do not run the models")
    checks.add_argument(
        "--require-verified", action="store_true", help="fail if the result cannot be verified"
    )
    add_tolerance_flags(checks)
    add_max_error_flag(checks)
    runtime = parser.add_argument_group("the runtime that the result is verified and timed in")
    add_provider_flag(runtime)
    add_threads_flag(runtime)
    add_custom_ops_flag(runtime)


def check_destinations(sources: list[str], out: str | None, report: str | None) -> None:
    """Refuse, before any work, files that cannot be written or that the run is known to read."""
    for source in sources:
        files.model_file(Path(source), Path(source))
    if out:
        write.require_model_path(Path(out))
        files.reserve(Path(out), "the model")
        files.reserve(write.data_path(Path(out)), "the model's external data")
    if report:
        files.require_writable(Path(report))
        files.reserve(Path(report), "the report")


def start_run(args: argparse.Namespace) -> None:
    """Do what comes before the model is loaded."""
    if not args.no_verify and worker.is_isolated(Runtime()):
        worker.start()  # It takes a moment, in which the model can load.
    for path in args.feeds:
        files.input_file(path, "the feeds")
    for library in args.custom_ops:
        files.input_file(library, "a library of custom ops")


def run_with_flags(
    args: argparse.Namespace, model: Model, pipeline: Pipeline, hooks: Sequence[Hooks]
) -> Result:
    """Run a pipeline as the flags of `add_run_flags` say."""
    return run(
        model,
        pipeline,
        feeds=args.feeds,
        verify=not args.no_verify,
        require_verified=args.require_verified,
        rtol=args.rtol,
        atol=args.atol,
        custom_ops=args.custom_ops,
        provider=args.provider,
        threads=args.threads or 0,
        max_error=args.max_error,
        hooks=hooks,
    )


@files.guarded()
def transform(args: argparse.Namespace, source: str, pipeline: Pipeline) -> int:
    """Run a pipeline on the model at `source`, write the result and say what happened."""
    start_run(args)
    model, report = load(source), Report(f"{Path(source).name} to {Path(args.out).name}")
    check_destinations([], args.out, args.report)
    original = Runner(model) if args.bench else None
    with progress_bar() as bar:
        watcher = PrintAfterChange() if args.print_after_change else bar
        hooks = [watcher, report] if args.report else [watcher]
        result = run_with_flags(args, model, pipeline, hooks)
    benchmark = _compared(original, model, args) if original else None
    check_destinations([], args.out, args.report)  # The passes may have read more files.
    if args.report:
        report.save(args.report, result, benchmark)
    save(model, args.out, external_data=args.external_data)
    if benchmark is None:
        emit(args, result.to_json(), render_result(result))
    else:
        data = {**result.to_json(), "bench": benchmark.to_json()}
        emit(args, data, render_result(result), render_benchmark(benchmark))
    return 0


def _compared(original: Runner, model: Model, args: argparse.Namespace) -> Benchmark | None:
    """The latency before and after. The result is right without it, so a failure only warns."""
    for feeds in args.feeds, ():
        try:
            return bench(
                original,
                model,
                names=["before", "after"],
                feeds=feeds,
                threads=args.threads or 0,
                provider=args.provider,
                custom_ops=args.custom_ops,
            )
        except OnnxpassError as error:
            cause = error
    warnings.warn(f"latency could not be compared: {cause}", OnnxpassWarning, stacklevel=2)
    return None
