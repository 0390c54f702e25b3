"""The flags that give sizes to a model's dynamic inputs."""

from __future__ import annotations

import argparse
import contextlib

from onnxpass.cli.words import Reader


def add_size_flags(parser: argparse._ActionsContainer) -> None:
    """Add `--size` and `--shape`, each of which gives a list of pairs."""
    parser.add_argument(
        "--size",
        action="extend",
        default=[],
        type=_sizes,
        metavar="DIM=N",
        help="the size of a named dim",
    )
    parser.add_argument(
        "--shape",
        action="extend",
        default=[],
        type=_shapes,
        metavar="INPUT=N,N,...",
        help="the shape of an input",
    )


def _sizes(word: str) -> list[tuple[str, int]]:
    with contextlib.suppress(ValueError):
        sizes = Reader().mapping([word], str, int | str)
        if all(name and _is_size(size) for name, size in sizes.items()):
            return list(sizes.items())
    raise argparse.ArgumentTypeError(f"write it like batch=8, not {word!r}")


def _shapes(word: str) -> list[tuple[str, list[int]]]:
    with contextlib.suppress(ValueError, TypeError):
        shapes = Reader().mapping([word], str, list[int | str])
        if all(name and all(map(_is_size, shape)) for name, shape in shapes.items()):
            return [(name, list(shape)) for name, shape in shapes.items()]
    raise argparse.ArgumentTypeError(f"write it like image=1,3,224,224, not {word!r}")


def _is_size(size: object) -> bool:
    return isinstance(size, int) and size >= 0
