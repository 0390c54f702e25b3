from onnxpass_example import FuseSubtraction, ScaleOutputs

from onnxpass.testing import assert_rewrites, assert_unchanged


def test_a_negated_term_is_subtracted():
    assert_rewrites(
        FuseSubtraction(),
        "g (float[N] a, float[N] b) => (float[N] y) { n = Neg(b)  y = Add(n, a) }",
        "g (float[N] a, float[N] b) => (float[N] y) { y = Sub(a, b) }",
    )


def test_a_negation_that_is_needed_anyway_stays():
    assert_unchanged(
        FuseSubtraction(),
        "g (float[N] a) => (float[N] y, float[N] n) { n = Neg(a)  y = Add(a, n) }",
    )


def test_outputs_are_scaled():
    assert_rewrites(
        ScaleOutputs(factor=2),
        "g (float[N] a) => (float[N] y) { y = Relu(a) }",
        ["Relu", "Mul"],
    )
