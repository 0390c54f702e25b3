"""List the registered passes by job. `onnxpass PASS-NAME --help` shows one in full."""

from __future__ import annotations

import argparse
import inspect
import itertools

from onnxpass.cli.output import add_json_flag, emit
from onnxpass.errors import printable
from onnxpass.pipeline.options import describe, options_of
from onnxpass.pipeline.passes import Edit, Pass
from onnxpass.pipeline.registry import registry
from onnxpass.report.terminal import line, table

JOBS = {
    "optimize": "Optimize a model, with the same interface and values",
    "precision": "Quantize, or convert to float16",
    "edit.dynamic": "Make dynamic axes static, or static axes dynamic",
    "edit.interface": "Change inputs, outputs, names, weights and metadata",
    "edit.structure": "Cut, extend and merge graphs",
    "edit.subgraphs": "Find and replace subgraphs",
    "edit.vision": "Add pre- and post-processing for images",
    "legalize": "Convert opsets, repair types, and fit a model to a runtime",
    "cleanup": "Simplify: constant folding, dead nodes and the like (part of optimize)",
    "fuse": "Fuse into standard ops (part of optimize)",
    "speed": "Speed up onnxruntime (part of optimize --target onnxruntime)",
}
"""The headings, by the package that a built-in pass lies in."""
_BUILT_IN = "onnxpass_passes"
_PLUGINS = "Plugins"


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    add_json_flag(parser)


def execute(args: argparse.Namespace) -> int:
    """Run the command."""
    listings = {job: table("", "") for job in [*JOBS.values(), _PLUGINS]}
    width, entries = max(map(len, registry()), default=0), []
    for name, cls in sorted(registry().items(), key=lambda item: issubclass(item[1], Edit)):
        job, doc = job_of(cls), inspect.getdoc(cls) or ""
        listings[job].add_row(f"  {name:{width}}", printable(doc.partition("\n")[0]))
        listings[job].columns[0].no_wrap = True
        options = [
            {"name": o.name, "type": describe(o.hint), "required": o.required, "doc": o.doc}
            for o in options_of(cls)
        ]
        kind = "edit" if issubclass(cls, Edit) else "optimization"
        entries.append({"name": name, "kind": kind, "job": job, "doc": doc, "options": options})
    sections = ((line(job, "bold"), rows) for job, rows in listings.items() if rows.row_count)
    emit(args, {"passes": entries}, *itertools.chain.from_iterable(sections))
    return 0


def job_of(cls: type[Pass]) -> str:
    """The heading that a pass is listed under."""
    module = f"{cls.__module__}."
    return next((j for p, j in JOBS.items() if module.startswith(f"{_BUILT_IN}.{p}.")), _PLUGINS)
