"""Symbolic dims against plain integers: whatever `dims` proves must hold at every size."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxpass import dims

NAMES = ("a", "b", "c")
A, B, C = map(dims.symbol, NAMES)
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (operator.floordiv, operator.floordiv),
    (dims.minimum, min),
    (dims.maximum, max),
]

trees = st.recursive(
    st.sampled_from(NAMES) | st.integers(-4, 6),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=7,
)
sizes = st.sampled_from([0, 1, 2, 3, 5, 8, 512, dims.MAX_SIZE])
assignments = st.lists(st.fixed_dictionaries(dict.fromkeys(NAMES, sizes)), min_size=6, max_size=6)
thorough = settings(max_examples=150)


def symbolic(tree):
    if isinstance(tree, tuple):
        return tree[0][0](symbolic(tree[1]), symbolic(tree[2]))
    return dims.symbol(tree) if isinstance(tree, str) else tree


def plain(tree, at):
    if isinstance(tree, tuple):
        return tree[0][1](plain(tree[1], at), plain(tree[2], at))
    return at.get(tree, tree)


def cases(some_trees, all_sizes):
    """The dims, the sizes, and the integers there, for each size at which nothing divides by 0."""
    for at in all_sizes:
        try:
            numbers = [plain(tree, at) for tree in some_trees]
        except ZeroDivisionError:
            continue
        yield [symbolic(tree) for tree in some_trees], at, numbers


@thorough
@given(trees, assignments)
def test_a_dim_has_the_value_and_the_bounds_of_its_arithmetic(tree, all_sizes):
    for [dim], at, [number] in cases([tree], all_sizes):
        low, high = dims.bounds(dim)
        assert low <= number <= high
        if dims.is_named(dim):  # A large expression becomes opaque.
            assert dims.evaluate(dim, at) == number
            assert dims.symbols(dim) == set(map(str, dims.leaves(dim)))


@thorough
@given(trees, trees, assignments)
def test_what_is_proven_of_two_dims_holds(first, second, all_sizes):
    for (a, b), at, (x, y) in cases([first, second], all_sizes):
        assert a != b or x == y
        assert not dims.known_le(a, b) or x <= y
        assert not dims.known_different(a, b) or x != y
        quotient = dims.exact_quotient(a, b)
        if quotient is not None and dims.is_named(quotient):
            assert dims.evaluate(quotient, at) * y == x


@thorough
@given(trees, trees, assignments)
def test_broadcasting_and_reshaping_of_sizes(first, second, all_sizes):
    for (a, b), at, (x, y) in cases([first, second], all_sizes):
        if 0 <= x <= dims.MAX_SIZE and 0 <= y <= dims.MAX_SIZE and dims.is_named(a * b + a + b):
            assert dims.evaluate(dims.nonzero_or(a, b), at) == (x or y)
            if x == y or 1 in (x, y):
                assert dims.evaluate(dims.broadcast(a, b), at) == (y if x == 1 else x)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ((A + B) * (A - B), A * A - B * B),
        (A + 1 - A, 1),
        ((4 * A + 3) // 2, 2 * A + 1),
        (A // 2 // 3, A // 6),
        (A * B * 6 // (B * 2), 3 * A),
        (dims.minimum(A, dims.minimum(B, C)), dims.minimum(dims.minimum(C, A), B)),
        (dims.maximum(A + 1, 1), A + 1),
        (dims.broadcast(A, dims.minimum(A, 512)), A),
        (dims.nonzero_or(A, A * B), A),
        (dims.product([A, 2, B]), B * A * 2),
        (dims.anonymous("k"), dims.anonymous("k")),
    ],
)
def test_equal_dims_have_one_form(one, other):
    assert one == other
    assert hash(one) == hash(other)


def test_what_is_not_proven_is_neither_equal_nor_different():
    for one, other in (A, B), (A // 2 * 2, A), (dims.anonymous("k"), dims.anonymous("l")):
        assert one != other
        assert not dims.known_different(one, other)
    assert dims.known_different(A + 1, A)
    assert dims.known_le(dims.minimum(A, B), dims.maximum(A, C))
    assert dims.broadcast(A, B) != dims.maximum(A, B)


def test_dims_print_as_arithmetic():
    assert [str(d) for d in (2 * A - B + 1, -A, (A + 1) // 2, dims.anonymous("k"))] == [
        "2*a - b + 1",
        "-a",
        "((a + 1)//2)",
        "?",
    ]


def test_the_cases_of_emptiness_tell_zero_from_other_sizes():
    found = dims.emptiness_cases([A, A * B, C + 1])
    assert sorted(case.empty for case in found) == [0, 1, 1, 1, 2, 2, 2, 3]
    for case in found:
        a, product = case([A, A * B])
        assert a == 0 or dims.known_different(a, 0)
        assert (product == 0) == (0 in case([A, B]))
    assert dims.emptiness_cases([dims.symbol(f"s{i}") for i in range(6)]) is None


def test_a_long_chain_stays_small():
    dim = A
    for step in range(300):
        dim = dims.minimum(dim * B + step, C) // 2
    assert len(str(dim)) < 2000
