"""Open a model in Netron, which is served to this machine alone until Ctrl-C."""

from __future__ import annotations

import argparse
import contextlib
import threading

from onnxpass.report.viewer import view


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("model", metavar="IN", help="the model to read")
    parser.add_argument("--port", type=int, default=0, help="default: any free one")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")


def execute(args: argparse.Namespace) -> int:
    """Run the command."""
    with view(args.model, port=args.port, browse=not args.no_browser) as viewer:
        print(f"serving at {viewer.url}; stop with Ctrl-C", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            threading.Event().wait()
    return 0
