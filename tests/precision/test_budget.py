"""The metrics of an error budget, against their definitions."""

import math

import numpy as np
import pytest

from onnxpass import Case, UsageError
from onnxpass.runtime.budget import ErrorBudget, error_metric


def judge(budget, expected, actual, name="y", feeds=None):
    pairs = zip(expected, actual, strict=True)
    return budget.judge((Case(feeds or {}, {name: old}), {name: new}) for old, new in pairs)


def noisy(rng, count, noise=0.01):
    expected = [rng.normal(index % 3, 1, (1 + index % 4, 50)) for index in range(count)]
    return expected, [a + rng.normal(0, noise * rng.lognormal(0, 0.4), a.shape) for a in expected]


def test_the_default_metric_is_pooled_over_samples_of_any_shape():
    expected, actual = noisy(np.random.default_rng(0), 9)
    actual[4] = actual[4] + 0.1
    old, new = np.concatenate(expected), np.concatenate(actual)
    error = np.sqrt(np.mean((old - new) ** 2)) / old.std()
    verdict = judge(ErrorBudget(error * 1.01), expected, actual)
    assert (verdict.status, verdict.runs) == ("verified", 9)
    assert verdict.error == verdict.metrics["error"] == pytest.approx(error)
    assert verdict.metrics["worst_sample"] == 4
    assert verdict.metrics["upper_bound"] > 1.5 * error
    assert judge(ErrorBudget(error * 0.99), expected, actual).status == "failed"


def test_the_upper_bound_holds_on_new_samples():
    rng, budget = np.random.default_rng(1), ErrorBudget(1)
    found = [judge(budget, *noisy(rng, 12)).metrics for _ in range(120)]
    pairs = zip(found[::2], found[1::2], strict=True)
    assert sum(new["error"] > seen["upper_bound"] for seen, new in pairs) <= 6


def test_one_sample_has_no_bound_and_one_number_is_its_own_scale():
    verdict = judge(ErrorBudget(0.1), [np.float32(2)], [np.float32(2.1)])
    assert verdict.error == pytest.approx(0.05)
    assert "upper_bound" not in verdict.metrics
    assert "too few samples" in verdict.notes[0]


def test_the_worst_of_the_chosen_outputs_decides():
    x = np.arange(4.0)
    runs = [(Case({}, {"a": x, "b": x}), {"a": x, "b": x + 1})]
    assert "'b'" in ErrorBudget(0.1).judge(runs).reason
    assert ErrorBudget(0.1, outputs=("a",)).judge(runs).error == 0
    with pytest.raises(UsageError, match="no output 'c'"):
        ErrorBudget(0.1, outputs=("c",)).judge(runs)


def test_top1_and_kl():
    old, new = np.array([[0.6, 0.4], [0.9, 0.1]]), np.array([[0.4, 0.6], [0.9, 0.1]])
    assert judge(ErrorBudget(1, "top1"), [old], [new]).error == 0.5
    assert judge(ErrorBudget(1), [old], [new]).metrics["top1_agreement"] == 0.5
    for form in (np.asarray, np.log):
        verdict = judge(ErrorBudget(1, "kl"), [form(old)], [form(new)], "logits")
        assert verdict.error == pytest.approx(0.1 * math.log(1.5))
    assert "top1_agreement" not in judge(ErrorBudget(9), [old * 2], [new], "embedding").metrics


def test_integers_are_judged_by_agreement_and_a_few_rows_prove_little():
    labels = [np.arange(5), np.arange(5)]
    assert judge(ErrorBudget(1), labels, [np.arange(5), np.array([0, 1, 2, 3, 99])]).error == 0.1
    assert judge(ErrorBudget(1), labels, labels).metrics["upper_bound"] == pytest.approx(1 / 11)


def test_a_mask_leaves_out_padding():
    old = np.arange(12.0).reshape(1, 3, 4)
    new, feeds = old * np.array([1, 1, 0])[:, None], {"mask": np.array([[1, 1, 0]])}
    assert judge(ErrorBudget(0.1, mask="mask"), [old], [new], feeds=feeds).error == 0
    assert judge(ErrorBudget(0.1), [old], [new], feeds=feeds).status == "failed"
    with pytest.raises(UsageError, match="Did you mean 'mask'"):
        judge(ErrorBudget(0.1, mask="masks"), [old], [new], feeds=feeds)


@pytest.mark.parametrize("metric", ["nrmse", "top1", "kl"])
@pytest.mark.parametrize("new", [[[1, np.nan]], [[1, np.inf]], [[1.0, 2, 3]], [[1, 2]]])
def test_no_budget_covers_another_type_or_a_new_nan(metric, new):
    assert judge(ErrorBudget(9, metric), [np.array([[1.0, 2]])], [np.array(new)]).status == "failed"


def test_fill_values_hide_nothing():
    old = np.array([-3e38, -np.inf, 1, 3], np.float32)
    assert judge(ErrorBudget(9), [old], [old + 1]).error == pytest.approx(1)


def test_sequences_of_maps_are_compared_by_their_values():
    verdict = judge(ErrorBudget(9), [[{0: 1.0, 1: 3.0}]], [[{1: 4.0, 0: 2.0}]])
    assert verdict.error == pytest.approx(1)


def test_a_metric_of_the_user():
    @error_metric
    def largest_gap(expected, actual):
        return np.abs(expected - actual).max()

    old, new = [np.zeros(2), np.zeros(2)], [np.array([0, 1.0]), np.array([3.0, 0])]
    for metric in (largest_gap, "largest_gap"):
        assert judge(ErrorBudget(9, metric), old, new).error == 2
    with pytest.raises(UsageError, match="failed"):
        judge(ErrorBudget(9, lambda expected, actual: actual), old, new)
    with pytest.raises(UsageError, match="Did you mean 'largest_gap'"):
        ErrorBudget(9, "largest_gaps")


@pytest.mark.parametrize("max_error", [0, -1, math.nan, math.inf])
def test_a_budget_is_a_positive_number(max_error):
    with pytest.raises(UsageError, match="above 0"):
        ErrorBudget(max_error)


def test_near_duplicates_do_not_narrow_the_bound():
    expected, actual = noisy(np.random.default_rng(0), 5)
    runs = [(Case({}, {"y": old}), {"y": new}) for old, new in zip(expected, actual, strict=True)]
    budget = ErrorBudget(1)
    once = budget.judge(runs).metrics["upper_bound"]
    assert budget.judge(runs * 4).metrics["upper_bound"] < once
    assert budget.judge(runs * 4, [*range(5)] * 4).metrics["upper_bound"] == pytest.approx(once)
