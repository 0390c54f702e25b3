"""Choosing the feeds that models are timed on."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from onnxpass import dims
from onnxpass.errors import OnnxpassWarning, RunError, UsageError, did_you_mean
from onnxpass.ir.types import Shape, TensorType
from onnxpass.runtime.backend import EndlessRunError, LoadError
from onnxpass.runtime.feeds import Feeds, misfit
from onnxpass.runtime.generate import MAX_FEED_BYTES
from onnxpass.runtime.measure import nbytes
from onnxpass.runtime.runner import Runner

Shapes: TypeAlias = Mapping[str, Sequence[int]]

# Verification's tiny sizes would time the runtime's overhead and not the model.
_SIZE_PLANS = [(1, 128, 0), (4, 64, 0), (1, 48, 0), (1, 512, 0)]


def timing_feeds(
    runner: Runner, given: Sequence[Feeds] = (), count: int = 1, *, most: int | None = None
) -> list[Feeds]:
    """Feeds to time a model on.

    Args:
        runner: The model.
        given: The user's feeds, of which not all need fit.
        count: How many sets to generate, each at other common sizes, if none of `given` fits.
        most: If more of `given` fit, take only so many, from the smallest to the largest.

    Returns:
        Those of `given` that fit the model, or else at least one generated set that runs.

    Raises:
        RunError: The model does not load, or no generated set runs.
    """
    sizes = {
        place: nbytes(feeds)
        for place, feeds in enumerate(given)
        if misfit(feeds, runner.inputs) is None
    }
    places = list(sizes)
    if most is not None and len(places) > most:
        places.sort(key=sizes.__getitem__)
        spread = [places[round(at)] for at in np.linspace(0, len(places) - 1, most)]
        places = list({sizes[place]: place for place in spread}.values())  # One of each size.
    return [given[place] for place in places] or _generate(runner, {}, {}, count)


def share_given(runners: Mapping[str, Runner], given: Sequence[Feeds]) -> list[list[Feeds]]:
    """For each of the user's feeds, what each model takes of them."""
    names = [info.name for runner in runners.values() for info in runner.inputs]
    for feeds in given:
        for name in feeds.keys() - names:
            raise UsageError(f"no model has the input {name!r}.{did_you_mean(name, names)}")
        for name, runner in runners.items():
            if problem := misfit(_taken(feeds, runner), runner.inputs):
                raise UsageError(f"the feeds do not fit {name}: {problem}")
    return [[_taken(feeds, runner) for runner in runners.values()] for feeds in given]


def share_generated(
    runners: Mapping[str, Runner], sizes: Mapping[str, int], shapes: Shapes
) -> list[Feeds]:
    """Generated feeds for each model: the same ones, if any fit all the models."""
    _check_request(list(runners.values()), sizes, shapes)
    own: list[Feeds] = []
    for name, runner in runners.items():
        try:
            own += _generate(runner, sizes, shapes, 1)
        except RunError as error:
            raise RunError(f"{name}: {error}") from error
        finally:
            runner.close()
        pairs = [(_taken(own[-1], other), other) for other in runners.values()]
        if not any(misfit(feeds, other.inputs) for feeds, other in pairs):
            return [feeds for feeds, _ in pairs]
    message = "the models take different inputs, so each is timed on feeds of its own"
    warnings.warn(message, OnnxpassWarning, stacklevel=3)
    return own


def _taken(feeds: Feeds, runner: Runner) -> Feeds:
    return {info.name: feeds[info.name] for info in runner.inputs if info.name in feeds}


def _declared_shapes(runner: Runner) -> dict[str, Shape]:
    """The dims of each tensor input, of which there are none if its rank is unknown."""
    return {
        info.name: () if info.type.shape is None else info.type.shape
        for info in runner.inputs
        if isinstance(info.type, TensorType)
    }


def _check_request(runners: Sequence[Runner], sizes: Mapping[str, int], shapes: Shapes) -> None:
    declared = [item for runner in runners for item in _declared_shapes(runner).items()]
    inputs = [name for name, _ in declared]
    named = [
        str(dim)
        for _, shape in declared
        for dim in shape
        if not isinstance(dim, int) and dims.is_named(dim)
    ]
    for name in sizes.keys() - named:
        hint = did_you_mean(name, named) or " Give the input's whole shape instead."
        raise UsageError(f"no input has a dim named {name!r}.{hint}")
    for name in shapes.keys() - inputs:
        raise UsageError(f"no model has the input {name!r}.{did_you_mean(name, inputs)}")
    for name, shape in [*shapes.items(), *((name, [size]) for name, size in sizes.items())]:
        if min(shape, default=0) < 0:
            raise UsageError(f"{name!r} cannot have a negative size")
        if 4 * math.prod(shape) > MAX_FEED_BYTES:
            raise UsageError(f"{name!r} would take over {MAX_FEED_BYTES >> 30} GB; pass feeds")


def _generate(runner: Runner, sizes: Mapping[str, int], shapes: Shapes, count: int) -> list[Feeds]:
    sizes = dict(sizes)
    for name, declared in _declared_shapes(runner).items():
        pairs = zip(declared, shapes.get(name, ()), strict=False)
        sizes |= {str(dim): size for dim, size in pairs if dims.is_named(dim)}
    found: dict[object, Feeds] = {}
    errors: list[RunError] = []
    for guess in _guesses(runner, sizes):
        feeds = {k: np.resize(v, shapes[k]) if k in shapes else v for k, v in guess.items()}
        if problem := misfit(feeds, runner.inputs):
            raise UsageError(problem)
        try:
            runner.run(feeds)
        except (EndlessRunError, LoadError):
            raise
        except RunError as error:
            errors.append(error)
            continue
        found.setdefault(tuple(map(np.shape, feeds.values())), feeds)
        if len(found) == count:
            break
    if not found:
        raise RunError(f"no generated input works; pass some with --feeds ({errors[0]})")
    return list(found.values())


def _guesses(runner: Runner, sizes: Mapping[str, int]) -> Iterator[Feeds]:
    for seed, plan in enumerate(_SIZE_PLANS):
        with contextlib.suppress(RunError):  # Too large; the smaller guesses follow.
            yield runner.generator.generate(sizes, seed=seed, plan=plan)
    yield from runner.generator.candidates(sizes)
