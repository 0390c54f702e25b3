"""List the registered passes. `onnxpass PASS-NAME --help` shows one in full."""

from __future__ import annotations

import argparse
import inspect

from onnxpass.cli.output import add_json_flag, emit
from onnxpass.errors import printable
from onnxpass.pipeline.options import describe, options_of
from onnxpass.pipeline.passes import Edit
from onnxpass.pipeline.registry import registry
from onnxpass.report.terminal import table


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    add_json_flag(parser)


def execute(args: argparse.Namespace) -> int:
    """Run the command."""
    listing, entries = table("pass", "kind", "what it does"), []
    for name, cls in sorted(registry().items(), key=lambda item: issubclass(item[1], Edit)):
        kind = "edit" if issubclass(cls, Edit) else "optimization"
        doc = inspect.getdoc(cls) or ""
        listing.add_row(name, kind, printable(doc.partition("\n")[0]))
        options = [
            {"name": o.name, "type": describe(o.hint), "required": o.required, "doc": o.doc}
            for o in options_of(cls)
        ]
        entries.append({"name": name, "kind": kind, "doc": doc, "options": options})
    emit(args, {"passes": entries}, listing)
    return 0
