"""The flags that give sizes to a model's dynamic inputs."""

from __future__ import annotations

import argparse


def add_size_flags(parser: argparse._ActionsContainer) -> None:
    """Add `--size` and `--shape`, each of which gives a list of pairs."""
    parser.add_argument(
        "--size",
        action="append",
        default=[],
        type=_size,
        metavar="DIM=N",
        help="the size of a named dim",
    )
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        type=_shape,
        metavar="INPUT=N,N,...",
        help="the shape of an input",
    )


def _size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"write it like batch=8, not {text!r}")
    return name, int(size)


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, shape = text.rpartition("=")
    sizes = [size.strip() for size in shape.strip("[]").split(",")]
    if not name or not all(map(str.isdecimal, sizes)):
        raise argparse.ArgumentTypeError(f"write it like image=1,3,224,224, not {text!r}")
    return name, list(map(int, sizes))
