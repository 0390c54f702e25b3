"""The command line."""

from onnxpass.cli.entry import main

__all__ = ["main"]
