"""Printing a command's result, for a person or as JSON."""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping
from typing import Any

from rich.console import RenderableType

from onnxpass._version import FORMAT_VERSION
from onnxpass.report.terminal import console


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    """Add `--json`."""
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def emit(args: argparse.Namespace, data: Mapping[str, Any], *views: RenderableType) -> None:
    """Print `data` if `--json` was given, and otherwise the views."""
    if args.json:
        print(json.dumps({"format_version": FORMAT_VERSION, **data}, indent=2))
    else:
        for view in views:
            console().print(view, crop=False)
