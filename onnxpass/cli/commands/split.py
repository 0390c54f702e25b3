"""Split a model in two at some tensors, and write both halves.

The second half takes those tensors from the first, and the inputs that its own layers read. The
halves are verified in turn against the whole.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from onnxpass.cli.output import add_json_flag, emit
from onnxpass.cli.transform import add_run_flags, add_storage_flags, run_with_flags, start_run
from onnxpass.cli.watch import progress_bar
from onnxpass.errors import UsageError
from onnxpass.io import files, write
from onnxpass.model import load, save
from onnxpass.pipeline.registry import registry
from onnxpass.report.run import render_result

_HALVES = ("first", "second")


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("model", metavar="IN", help="the model to read")
    parser.add_argument(
        "--at",
        action="extend",
        nargs="+",
        required=True,
        metavar="TENSOR",
        help="the tensors that go from the first half to the second",
    )
    parser.add_argument(
        "-o",
        "--out",
        action="append",
        required=True,
        metavar="OUT",
        help="where to write the first half, and then again for the second",
    )
    add_storage_flags(parser)
    add_json_flag(parser)
    add_run_flags(parser)


@files.guarded()
def execute(args: argparse.Namespace) -> int:
    """Run the command."""
    if len(args.out) != len(_HALVES):
        raise UsageError("split writes two models, so give -o twice: -o FIRST -o SECOND")
    start_run(args)
    whole, paths = load(args.model), dict(zip(_HALVES, map(Path, args.out), strict=True))
    for half, path in paths.items():
        write.require_model_path(path)
        files.reserve(path, f"the {half} half")
        files.reserve(write.data_path(path), f"the {half} half's external data")
    models, results = {"first": whole.copy(), "second": whole}, {}
    for half, model in models.items():
        with progress_bar() as bar:
            edit = registry().create("keep_half", at=args.at, half=half)
            results[half] = run_with_flags(args, model, edit, [bar])
    # A half that replaces IN goes last, so that a failure before it loses nothing.
    for half in sorted(_HALVES, key=lambda half: bool(files.read_as(paths[half]))):
        save(models[half], paths[half], external_data=args.external_data)
    views = [view for half in _HALVES for view in (f"{half} half:", render_result(results[half]))]
    emit(args, {half: result.to_json() for half, result in results.items()}, *views)
    return 0
