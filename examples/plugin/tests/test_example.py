from onnxpass_example import FuseSubtraction, ScaleOutputs

import onnxpass
from onnxpass.testing import assert_rewrites, assert_unchanged, parse_model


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


def test_a_shape_is_inferred_through_the_declared_op():
    model = parse_model(
        """<ir_version: 10, opset_import: ["": 18, "example": 1]>
        g (float[N, 4] a, float[4] scale) => (float[N, 4] y) {
            n = example.ScaledNorm(a, scale)
            y = Relu(n)
        }"""
    )
    assert str(model.value("n").type) == "float32[N, 4]"


def test_the_target_rewrites_what_it_lacks_and_runs_the_result():
    model = parse_model("g (float[N] a) => (float[N] y) { y = Softsign(a) }", opset=23)
    result = onnxpass.run(model, 'optimize(target="example")', require_verified=True)
    assert (model.opset, set(model.op_counts())) == (21, {"Abs", "Add", "Div"})
    assert "example" in str(result.verdict)
