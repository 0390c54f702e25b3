"""Targets: what a runtime or compiler accepts, and how a model is made to suit it."""

from __future__ import annotations

import importlib.metadata
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxpass.errors import UsageError, did_you_mean, one_line
from onnxpass.ir.graph import Node
from onnxpass.pipeline.passes import Pass
from onnxpass.pipeline.profiles import read_profile
from onnxpass.rewrite.rules import Rule

ENTRY_POINT_GROUP = "onnxpass.targets"


@dataclass(frozen=True)
class Target:
    """A runtime or compiler that a model has to suit.

    A package offers one, or a function that returns one, as an entry point in "onnxpass.targets".
    """

    name: str
    opsets: range = range(1, sys.maxsize)
    """The versions of the default opset that it reads."""
    objections: Callable[[Node], str | None] = lambda node: None
    """Why it would refuse a node or compute it wrongly, or None if it would not."""
    decompositions: tuple[Rule, ...] = ()
    """Its own rewrites for nodes that it objects to. They are tried before the shared ones."""
    candidates: tuple[Pass, ...] = ()
    """Optional passes, which are timed in its backend and kept if they win."""
    backend: str | None = None
    """The name of the `Backend` that runs models in it, or None if it cannot be run."""
    rtol: float = 1e-3
    """How far its results may lie from onnxruntime's, relative to an output's magnitude."""
    max_rank: int | None = None
    """The most axes that a tensor may have. `objections` enforces it; rewrites aim for it."""
    fixed_shapes: bool = False
    """Whether it needs every input's shape to be fixed."""
    preparations: tuple[Pass, ...] = ()
    """Passes that run first, for needs that concern no one node, such as names for all dims."""
    external_data: bool = True
    """Whether it reads weights from a file beside the model."""

    @classmethod
    def find(cls, name: str | os.PathLike[str], *, others: Sequence[str] = ()) -> Target:
        """The installed target of this name, or the one that a .toml profile describes.

        Args:
            name: A name, or the path of a profile.
            others: Further names that the caller knows, to offer in place of a mistyped one.

        Raises:
            UsageError: There is no such target, or its plugin or profile is faulty.
        """
        name = os.fspath(name)
        if name.lower().endswith(".toml"):
            profile = read_profile(Path(name))
            return cls(
                profile.name,
                profile.opsets,
                profile.objection,
                max_rank=profile.max_rank,
                fixed_shapes=profile.fixed_shapes,
            )
        entries = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
        if name not in entries.names:
            hint = did_you_mean(name, [*others, *sorted(entries.names)])
            raise UsageError(f"there is no target {name!r}.{hint} A profile's name ends in .toml.")
        try:
            offer = entries[name].load()
            target = offer() if callable(offer) else offer
        except Exception as error:  # A plugin is anybody's code.
            raise UsageError(f"the target {name!r} does not load: {one_line(error)}") from error
        if not isinstance(target, cls):
            raise UsageError(f"the entry point {entries[name].value} is not a Target")
        return target
