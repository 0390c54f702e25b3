"""Run a pipeline of passes, such as 'prune_outputs(keep=["logits"]), optimize'."""

from __future__ import annotations

import argparse

from onnxpass.cli.transform import add_transform_flags, transform
from onnxpass.errors import FileError
from onnxpass.io.files import input_file
from onnxpass.io.read import NOT_UTF8
from onnxpass.pipeline.text import parse_pipeline


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("model", metavar="IN", help="the model to read")
    parser.add_argument(
        "-p",
        "--pipeline",
        action="append",
        required=True,
        help="pipeline text, or @FILE; may be repeated",
    )
    add_transform_flags(parser)


def execute(args: argparse.Namespace) -> int:
    """Run the command."""
    passes = [item for text in args.pipeline for item in parse_pipeline(_resolve(text))]
    return transform(args, args.model, passes)


def _resolve(text: str) -> str:
    if not text.startswith("@"):
        return text
    try:
        return input_file(text[1:], "the pipeline").read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FileError(f"cannot read the pipeline {text[1:]}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise FileError(f"the pipeline {text[1:]} {NOT_UTF8}") from error
