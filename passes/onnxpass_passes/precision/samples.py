"""The user's samples: a half to work with, and a half that is held out to judge the result."""

from __future__ import annotations

import hashlib
import pickle
import random
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO

import numpy as np

from onnxpass import (
    Array,
    Case,
    Context,
    Contract,
    ErrorBudget,
    Feeds,
    Outputs,
    PassError,
    RunError,
    Runner,
    Trial,
    UsageError,
    Verdict,
    misfit,
)

_FEWEST_GROUPS = 6
_SKETCH_SIZE = 64
_NEAR = 0.5
"""Samples are near duplicates when their distance is under this share of the usual one."""


@dataclass(frozen=True)
class Sample:
    """Where a sample lies in the file of its `Samples`."""

    number: int
    """Its place among the user's feeds, from 1."""
    offset: int
    size: int
    """The number of elements of its outputs."""
    group: int = 0
    """Near duplicates share it."""


@dataclass(frozen=True)
class Samples:
    """Feeds with the exact model's outputs, which wait in a temporary file."""

    file: IO[bytes]
    members: Sequence[Sample]

    @staticmethod
    def collect(context: Context, exact: Runner, fewest: int, purpose: str) -> Samples:
        """Run the exact model on each distinct set of the user's feeds that fits it.

        Raises:
            UsageError: There are fewer than `fewest`, which `purpose` needs.
            PassError: The model fails on one.
        """
        file = tempfile.TemporaryFile(prefix="onnxpass-")  # noqa: SIM115
        weakref.finalize(context, file.close)
        members, sketches, digests = [], [], set()
        for number, feeds in enumerate(context.feeds, 1):
            context.progress("running the original", number, len(context.feeds))
            if misfit(feeds, exact.inputs) or (digest := _digest(feeds)) in digests:
                continue
            digests.add(digest)
            try:
                outputs = exact.run(feeds)
            except RunError as error:
                raise PassError(f"the model fails on sample {number}: {error}") from error
            members.append(Sample(number, file.tell(), sum(map(np.size, _arrays(outputs)))))
            sketches.append(_sketch(outputs))
            pickle.dump((dict(feeds), outputs), file)
        exact.close()
        if len(members) < fewest:
            raise UsageError(
                f"{purpose} needs real samples: at least {fewest} different, and best 32 or more, "
                f"but got {len(members)}. Pass a folder with an .npz file for each as --feeds."
            )
        groups = _near_duplicates(sketches)
        return Samples(file, [replace(m, group=g) for m, g in zip(members, groups, strict=True)])

    def __len__(self) -> int:
        return len(self.members)

    @property
    def group_count(self) -> int:
        """The number of samples, with near duplicates counted once."""
        return len({member.group for member in self.members})

    def __iter__(self) -> Iterator[Case]:
        for member in self.members:
            self.file.seek(member.offset)
            yield Case(*pickle.load(self.file))  # The file has no name, so only we wrote to it.

    def halves(self) -> tuple[Samples, Samples]:
        """Two halves that share no near duplicates. A typical sample leads the first."""
        groups = sorted({member.group for member in self.members})
        random.Random(0).shuffle(groups)  # The order of the files may follow a pattern.
        rank = {group: index for index, group in enumerate(groups)}
        members = sorted(self.members, key=lambda member: rank[member.group])
        first, second = ([m for m in members if rank[m.group] % 2 == side] for side in (1, 0))
        typical = sorted(first, key=lambda member: member.size)[len(first) // 2]
        first.sort(key=lambda member: member is not typical)
        return Samples(self.file, first), Samples(self.file, second)

    def unlike_first(self) -> Samples:
        """Without the first sample and its near duplicates."""
        return Samples(self.file, [m for m in self.members if m.group != self.members[0].group])

    def some(self, count: int) -> Samples:
        """At most `count`, from as many groups as possible."""
        places: dict[int, int] = {}

        def place_in_group(member: Sample) -> int:
            places[member.group] = places.get(member.group, 0) + 1
            return places[member.group]

        return Samples(self.file, sorted(self.members, key=place_in_group)[:count])

    def judge(self, runner: Runner, budget: ErrorBudget, settings: Feeds | None = None) -> Verdict:
        """The verdict on a model that also takes the inputs `settings`."""
        runs = ((case, runner.run({**case.feeds, **(settings or {})})) for case in self)
        return BudgetContract(self, budget).judge(runs)


class BudgetContract(Contract):
    """The result keeps a budget on some samples. It is its own criterion."""

    def __init__(self, samples: Samples, budget: ErrorBudget, compared_with: str = "") -> None:
        self.criterion, self.compared_with = self, compared_with
        self._samples, self._budget = samples, budget

    def cases(self, trial: Trial) -> Iterable[Case]:
        return self._samples

    def judge(self, runs: Iterable[tuple[Case, Outputs]]) -> Verdict:
        """As the budget judges, and `worst_sample` counts the user's feeds from 1."""
        members = self._samples.members
        verdict = self._budget.judge(runs, [member.group for member in members])
        if "worst_sample" not in verdict.metrics:
            return verdict
        worst = members[int(verdict.metrics["worst_sample"])]
        return replace(verdict, metrics={**verdict.metrics, "worst_sample": worst.number})


def _digest(feeds: Feeds) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(feeds):
        digest.update(pickle.dumps((name, feeds[name])))
    return digest.digest()


def _arrays(outputs: Outputs) -> list[Array]:
    return [output for output in outputs.values() if isinstance(output, np.ndarray)]


def _sketch(outputs: Outputs) -> Array | None:
    """A few numbers that are alike for like samples: the mean row of the first wide output."""
    for array in _arrays(outputs):
        if array.dtype.kind == "f" and array.size and array.shape[-1:] >= (_SKETCH_SIZE,):
            columns = np.linspace(0, array.shape[-1] - 1, _SKETCH_SIZE).astype(int)
            rows = array[..., columns].reshape(-1, _SKETCH_SIZE)
            return np.asarray(np.nan_to_num(rows.mean(0, np.float64)).clip(-1e30, 1e30))
    return None


def _near_duplicates(sketches: Sequence[Array | None]) -> list[int]:
    """A group for each sample. Crops of one photograph would vouch for each other too well."""
    alone = list(range(len(sketches)))
    points = np.array([sketch for sketch in sketches if sketch is not None])
    if len(points) < max(len(sketches), _FEWEST_GROUPS):
        return alone
    others = points[np.random.default_rng(0).choice(len(points), min(len(points), 32), False)]
    usual = np.median([np.linalg.norm(points - other, axis=1) for other in others])
    groups = np.array(alone)
    for index, point in enumerate(points[1:], 1):
        distances = np.linalg.norm(points[:index] - point, axis=1)
        if distances.min() < _NEAR * usual:
            groups[index] = groups[distances.argmin()]
    # So few groups are classes, of which both halves should hold some.
    return list(map(int, groups)) if len(set(groups)) >= _FEWEST_GROUPS else alone
