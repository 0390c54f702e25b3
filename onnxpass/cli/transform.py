"""What all commands that write a model share: their flags, and load, run, save, report."""

from __future__ import annotations

import argparse
from pathlib import Path

from onnxpass.cli.output import add_json_flag, emit
from onnxpass.cli.watch import PrintAfterChange, progress_bar
from onnxpass.errors import FileError
from onnxpass.model import load, save
from onnxpass.pipeline.manager import Pipeline, run
from onnxpass.report.run import render_result


def add_transform_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `transform` reads."""
    parser.add_argument(
        "-o", "--out", required=True, metavar="OUT", help="where to write the result"
    )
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
    add_json_flag(parser)
    parser.add_argument(
        "--print-after-change",
        action="store_true",
        help="print the graph after each pass that changes it",
    )
    checks = parser.add_argument_group("verification")
    checks.add_argument(
        "--feeds",
        action="append",
        default=[],
        metavar="F.npz",
        help="inputs to run on; may be repeated",
    )
    checks.add_argument("--no-verify", action="store_true", help="do not run the models")
    checks.add_argument(
        "--require-verified", action="store_true", help="fail if the result cannot be verified"
    )
    checks.add_argument(
        "--rtol", type=float, help="allowed error, relative to an output's magnitude"
    )
    checks.add_argument("--atol", type=float, help="allowed absolute error")
    checks.add_argument(
        "--custom-ops",
        action="append",
        default=[],
        metavar="LIB",
        help="a library of custom ops for onnxruntime",
    )


def transform(args: argparse.Namespace, source: str, pipeline: Pipeline) -> int:
    """Run a pipeline on the model at `source`, write the result and say what happened."""
    if not (folder := Path(args.out).parent).is_dir():
        raise FileError(f"cannot write {args.out}: there is no folder {folder}")
    model = load(source)
    with progress_bar() as bar:
        result = run(
            model,
            pipeline,
            feeds=args.feeds,
            verify=not args.no_verify,
            require_verified=args.require_verified,
            rtol=args.rtol,
            atol=args.atol,
            custom_ops=args.custom_ops,
            hooks=[PrintAfterChange() if args.print_after_change else bar],
        )
        save(model, args.out, external_data=args.external_data)
    emit(args, result.to_json(), render_result(result))
    return 0
