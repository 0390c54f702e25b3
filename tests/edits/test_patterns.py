"""`*` in the options that take names."""

import pytest

from onnxpass import UsageError
from onnxpass_passes.common.lookup import select, select_renamed, select_with

NAMES = ["past.0.key", "past.0.value", "past.1.key", "a[0]", "a0", "b*", "bb"]


@pytest.mark.parametrize(
    ("patterns", "found"),
    [
        (["past.*.key"], ["past.0.key", "past.1.key"]),
        (["bb", "*.value", "b*b"], ["bb", "past.0.value"]),
        (["a[0]*"], ["a[0]"]),
        (["b*"], ["b*"]),
        (["*.*.*e"], ["past.0.value"]),
    ],
)
def test_select(patterns, found):
    assert select(patterns, NAMES, "input") == found


@pytest.mark.parametrize("pattern", ["present*", "a?", "*a" * 40])
def test_a_pattern_that_matches_nothing_is_an_error(pattern):
    with pytest.raises(UsageError, match="input"):
        select(["bb", pattern], [*NAMES, "a" * 200 + "b"], "input")


def test_an_exact_name_wins_and_then_the_first_pattern():
    found = select_with({"*.key": 1, "past*": 2, "past.1.key": 3}, NAMES, "input")
    assert found == {"past.0.key": 1, "past.0.value": 2, "past.1.key": 3}


def test_what_a_star_matched_goes_into_the_new_name():
    found = select_renamed({"past.*.k*": "k*_*", "a0": "a*"}, NAMES, "input")
    assert found == {"past.0.key": "k0_ey", "past.1.key": "k1_ey", "a0": "a*"}
    with pytest.raises(UsageError, match="more"):
        select_renamed({"past*": "*_*"}, NAMES, "input")
