"""An error budget: the criterion for a result that only approximates its original.

Every metric is a ratio of two sums over the samples, such as squared differences over squared
deviations, or disagreements over rows. So a sample leaves only a few numbers behind, and how
much its own ratio departs from the pooled one tells how far other samples could lie.
"""

from __future__ import annotations

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from onnxpass.errors import UsageError, did_you_mean, one_line
from onnxpass.ir.tensors import Array
from onnxpass.runtime.backend import Outputs
from onnxpass.runtime.contracts import Case, Verdict

Metric: TypeAlias = Callable[[Array, Array], float]
_MetricT = TypeVar("_MetricT", bound=Metric)

_BUILT_IN = ("nrmse", "top1", "kl")
_REGISTERED: dict[str, Metric] = {}
_Z = statistics.NormalDist().inv_cdf(0.95)
_FILL_VALUE = 1e30
_SMALLEST_PROBABILITY = 1e-12


def error_metric(function: _MetricT) -> _MetricT:
    """A decorator that makes a function available as a metric, under its own name.

    Args:
        function: takes one output of one sample, first the original's and then the result's, and
            returns an error that is 0 for equal arrays. The budget holds for its mean.

    Raises:
        UsageError: if a built-in metric has that name.
    """
    if function.__name__ in _BUILT_IN:
        raise UsageError(f"the metric {function.__name__!r} is built in. Rename the function.")
    _REGISTERED[function.__name__] = function
    return function


@dataclass(frozen=True)
class ErrorBudget:
    """The criterion that the error, pooled over the samples, is at most `max_error`.

    The worst output decides. Outputs that are not floats are judged by the share of their
    elements that differ.

    Raises:
        UsageError: for a budget that is not positive, or a metric that is not known.
    """

    max_error: float
    metric: str | Metric = "nrmse"
    """`nrmse` is the root mean square of the differences over the standard deviation of the
    original's values. `top1` is the share of rows whose best class changes, and `kl` the mean KL
    divergence of a row; unless `outputs` are named, these two leave outputs that are not class
    scores to `nrmse`. Or else a function as `error_metric` describes it, or its name."""
    outputs: tuple[str, ...] = ()
    """The outputs that count. By default, all."""
    mask: str | None = None
    """An input that is 0 at padding. It applies to the outputs whose shape starts with its own."""

    def __post_init__(self) -> None:
        if not 0 < self.max_error < math.inf:
            raise UsageError(f"max_error must be above 0, such as 0.02, not {self.max_error}")
        known = [*_BUILT_IN, *_REGISTERED]
        if not callable(self.metric) and self.metric not in known:
            hint = did_you_mean(str(self.metric), known)
            raise UsageError(f"there is no metric {self.metric!r}.{hint}")

    def judge(self, runs: Iterable[tuple[Case, Outputs]], groups: Sequence[int] = ()) -> Verdict:
        """Compare what a model returned with what each case expects, one run at a time.

        Args:
            runs: Each case, with the outputs that the model gave for it.
            groups: A number for each run. Runs of one number, such as crops of one photograph,
                count as one sample for the upper bound. By default all are independent.

        Returns:
            A verdict whose `metrics` hold `error`; `worst_sample`, a position in `runs`, and its
            `worst_error`; `top1_agreement` if an output looks like class scores; and, given two
            samples or more, `upper_bound`, which the error on as many new samples is estimated
            to stay under 19 times in 20. The status goes by `error` alone.

        Raises:
            UsageError: if `outputs` or `mask` names nothing, or a user's metric fails.
        """
        tallies: dict[str, _Tally] = defaultdict(_Tally)
        top1: dict[str, _Tally] = defaultdict(_Tally)
        count = 0
        for count, (case, outputs) in enumerate(runs, 1):
            for name in self._judged_names(case):
                if name not in outputs:
                    return Verdict("failed", math.inf, f"the output {name!r} is gone")
                expected, actual = _as_array(case.expected[name]), _as_array(outputs[name])
                if problem := _mismatch(expected, actual):
                    return Verdict("failed", math.inf, f"in the output {name!r}, {problem}")
                are_scores = _looks_like_scores(name, expected)
                expected, actual = self._without_padding(case, expected, actual)
                if expected.size:
                    self._record(tallies[name], count - 1, expected, actual, are_scores)
                    if are_scores:
                        top1[name].add_rate(count - 1, expected.argmax(-1) != actual.argmax(-1))
        if not tallies:
            return Verdict("unverified", reason="no output has values to compare", runs=count)
        return self._verdict(tallies, top1.values(), groups or range(count))

    def _judged_names(self, case: Case) -> Iterable[str]:
        for name in self.outputs:
            if name not in case.expected:
                raise UsageError(f"there is no output {name!r}.{did_you_mean(name, case.expected)}")
        return self.outputs or case.expected

    def _without_padding(self, case: Case, expected: Array, actual: Array) -> tuple[Array, Array]:
        if self.mask is None:
            return expected, actual
        if self.mask not in case.feeds:
            hint = did_you_mean(self.mask, case.feeds)
            raise UsageError(f"the mask {self.mask!r} is not among the inputs.{hint}")
        is_real = np.asarray(case.feeds[self.mask]) != 0
        if expected.shape[: is_real.ndim] != is_real.shape:
            return expected, actual
        return expected[is_real], actual[is_real]

    def _record(
        self, tally: _Tally, sample: int, expected: Array, actual: Array, are_scores: bool
    ) -> None:
        metric = self.metric
        if callable(metric) or metric in _REGISTERED:
            function = metric if callable(metric) else _REGISTERED[metric]
            tally.add(sample, _call(function, expected, actual), 1)
        elif not _is_float(expected):
            tally.add_rate(sample, expected != actual)
        elif metric == "nrmse" or not (are_scores or (self.outputs and expected.ndim)):
            tally.add_differences(sample, expected, actual)
        elif metric == "top1":
            tally.add_rate(sample, expected.argmax(-1) != actual.argmax(-1))
        else:
            divergences = _kl_divergences(expected, actual)
            tally.add(sample, max(float(divergences.sum()), 0), divergences.size)

    def _verdict(
        self, tallies: dict[str, _Tally], top1: Iterable[_Tally], groups: Sequence[int]
    ) -> Verdict:
        count = len(groups)
        name = max(tallies, key=lambda name: tallies[name].error())
        error = tallies[name].error()
        worst_error, worst_sample = max(tally.worst() for tally in tallies.values())
        metrics = {"error": error, "worst_sample": worst_sample, "worst_error": worst_error}
        if disagreements := [tally.error() for tally in top1]:
            metrics["top1_agreement"] = 1 - max(disagreements)
        if len(set(groups)) > 1:
            bounds = [tally.upper_bound(groups) for tally in tallies.values()]
            if all(tally.is_rate for tally in tallies.values()):
                # Nothing shows how near a row came to changing, so count on one more that does.
                bounds += ((sum(t.losses) + 1) / (sum(t.counts) + 1) for t in tallies.values())
            metrics["upper_bound"] = max(bounds)
        if error > self.max_error:
            reason = f"the error in {name!r} is {error:.3g}, over the budget of {self.max_error:g}"
            return Verdict("failed", error, reason, runs=count, metrics=metrics)
        notes: tuple[str, ...] = ()
        if metrics.get("upper_bound", math.inf) > self.max_error:
            notes = (f"too few samples to show that {self.max_error:g} holds on other inputs",)
        return Verdict("verified", error, notes=notes, runs=count, metrics=metrics)


@dataclass
class _Tally:
    """One output's error, as a loss and a weight for each sample."""

    samples: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    moments: list[tuple[float, float]] = field(default_factory=list)
    """The mean and variance of the original's values, if the losses are squared differences."""
    is_rate: bool = False

    def add(self, sample: int, loss: float, count: int) -> None:
        self.samples.append(sample)
        self.losses.append(math.inf if math.isnan(loss) else loss)
        self.counts.append(count)

    def add_rate(self, sample: int, differs: Array) -> None:
        self.is_rate = True
        self.add(sample, float(np.sum(differs)), np.size(differs))

    def add_differences(self, sample: int, expected: Array, actual: Array) -> None:
        values, differences = expected.astype(np.float64).ravel(), actual.astype(np.float64).ravel()
        # A mask's huge fill value would hide every difference in the rest.
        if not _is_plain(expected):
            is_plain = np.abs(values) < _FILL_VALUE
            values, differences = values[is_plain], differences[is_plain]
        if values.size:
            differences -= values
            self.add(sample, _sum_of_squares(differences), values.size)
            mean = float(values.mean())
            self.moments.append((mean, _sum_of_squares(values - mean) / values.size))

    def error(self) -> float:
        """The error of all the samples together."""
        return self._as_error(sum(self.losses), float(self._weights().sum()))

    def worst(self) -> tuple[float, int]:
        """The largest error of one sample, on the scale of them all, and that sample."""
        scale = float(self._weights().sum()) / max(sum(self.counts), 1)
        parts = zip(self.losses, self.counts, self.samples, strict=True)
        return max(((self._as_error(loss, n * scale), s) for loss, n, s in parts), default=(0, 0))

    def upper_bound(self, groups: Sequence[int]) -> float:
        """A one-sided prediction interval for the error of as many samples again."""
        members = np.unique([groups[i] for i in self.samples], return_inverse=True)[1]
        losses, weights = np.bincount(members, self.losses), np.bincount(members, self._weights())
        loss, count = float(losses.sum()), len(losses)
        if count > 1 and 0 < loss < math.inf and weights.any():
            shares = losses / loss - weights / weights.sum()
            spread = math.sqrt(float(shares @ shares) * count / (count - 1))
            # New samples vary as much as these did. Losses are skewed, so the margin is a factor.
            loss *= math.exp(min(_student_t(count - 1) * math.sqrt(2) * spread, 20))
        bound = self._as_error(loss, float(weights.sum()))
        return min(bound, 1) if self.is_rate else bound

    def _weights(self) -> Array:
        counts = np.array(self.counts, np.float64)
        if not self.moments:
            return counts
        means, variances = np.array(self.moments).T
        deviations = variances + (means - np.average(means, weights=counts)) ** 2
        # Values that never vary, such as one sample's one number, are their own scale.
        varies = deviations.max() > 1e-14 * np.square(means).max()
        return np.asarray(counts * (deviations if varies else means**2))

    def _as_error(self, loss: float, weight: float) -> float:
        if not weight:
            return math.inf if loss else 0.0
        return math.sqrt(loss / weight) if self.moments else loss / weight


def _sum_of_squares(vector: Array) -> float:
    return float(np.einsum("i,i", vector, vector))  # `@` would wake the threads of BLAS.


def _student_t(freedom: int) -> float:
    """The quantile that goes with `_Z`, by Fisher's expansion."""
    first, second = (_Z**3 + _Z) / 4, (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96
    return _Z + first / freedom + second / freedom**2


def _as_array(output: Any) -> Array:
    """A tensor as it is, and the values of a map or a sequence as one."""
    if isinstance(output, dict):
        return np.array([output[key] for key in sorted(output)])
    if isinstance(output, list):
        parts = [_as_array(item) for item in output]
        if len({part.shape for part in parts}) > 1:
            return np.concatenate([part.ravel() for part in parts])
        return np.array(parts)
    return np.asarray([] if output is None else output)


def _is_float(array: Array) -> bool:
    return array.dtype.kind == "f" or "float" in array.dtype.name


def _is_plain(array: Array) -> bool:
    """Whether there is no NaN, infinity or fill value in it."""
    return float(array.min(initial=0)) > -_FILL_VALUE and float(array.max(initial=0)) < _FILL_VALUE


def _mismatch(expected: Array, actual: Array) -> str | None:
    """A difference that no budget covers."""
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return f"{expected.dtype}{list(expected.shape)} became {actual.dtype}{list(actual.shape)}"
    if not _is_float(expected) or (_is_plain(expected) and _is_plain(actual)):
        return None
    old, new = (side.astype(np.float64, copy=False) for side in (expected, actual))
    is_special = ~((np.abs(old) < _FILL_VALUE) & (np.abs(new) < _FILL_VALUE))
    old, new = old[is_special], new[is_special]
    is_kept = np.isclose(new, old, rtol=0.5, equal_nan=True)
    return None if is_kept.all() else f"{old[~is_kept][0]:g} became {new[~is_kept][0]:g}"


def _are_probabilities(rows: Array) -> bool:
    return bool((rows >= 0).all() and np.allclose(rows.sum(-1, dtype=np.float64), 1, atol=1e-2))


def _looks_like_scores(name: str, array: Array) -> bool:
    if not _is_float(array) or array.ndim not in (1, 2, 3) or array.shape[-1] < 2:
        return False
    if re.search("logit|prob|class", name, re.IGNORECASE) or _are_probabilities(array):
        return True
    return array.ndim == 2 and not re.search(
        "embed|feat|hidden|pool|state|box", name, re.IGNORECASE
    )


def _kl_divergences(expected: Array, actual: Array) -> Array:
    """For each row of probabilities or logits, in nats."""
    old, new = expected.astype(np.float64), actual.astype(np.float64)
    if not _are_probabilities(old):
        old, new = (np.exp(side - side.max(-1, keepdims=True)) for side in (old, new))
    old, new = (np.maximum(side, _SMALLEST_PROBABILITY) for side in (old, new))
    old, new = (side / side.sum(-1, keepdims=True) for side in (old, new))
    return np.asarray((old * np.log(old / new)).sum(-1))


def _call(function: Metric, expected: Array, actual: Array) -> float:
    name = getattr(function, "__name__", function)
    try:
        error = float(function(expected, actual))
    except Exception as cause:  # A metric is anybody's code.
        raise UsageError(f"the metric {name} failed: {one_line(cause)}") from cause
    if error < -1e-6:
        raise UsageError(f"the metric {name} returned {error:g}, but an error cannot be negative")
    return 0.0 if error < 0 else error
