import numpy as np
import pytest

from onnxpass import PassError, UsageError, constants, op, optional, rule, variables
from onnxpass.testing import assert_rewrites, assert_unchanged, parse_model

x, y, axis, alpha = variables("x y axis alpha")
(c,) = constants("c")
WEIGHTS = {name: np.float32(n) for name, n in {"half": 0.5, "two": 2, "near": 0.501}.items()}


def graph(body, outputs="float[2,3] r"):
    return f"g (float[2,3] a, float[2,3] b) => ({outputs}) {{ {body} }}"


@rule(0.5 * x * op.Sigmoid(x))
def half_swish(b, x):
    return b.Div(b.Div(x, b.Add(b.Exp(b.Neg(x)), 1)), 2)


@pytest.mark.parametrize(
    "body",
    [
        "h = Mul(half, a)  r = Mul(h, s)",
        "h = Mul(s, a)  r = Mul(h, half)",
        "h = Mul(s, half)  r = Mul(a, h)",
        "h = Div(a, two)  r = Mul(s, h)",
    ],
)
def test_a_product_matches_in_any_order_and_grouping(body):
    assert_rewrites(
        half_swish,
        graph(f"s = Sigmoid(a)  {body}"),
        ["Neg", "Exp", "Add", "Div", "Div"],
        weights=WEIGHTS,
    )


@pytest.mark.parametrize(
    "text",
    [
        graph("s = Sigmoid(b)  h = Mul(half, a)  r = Mul(h, s)"),
        graph("s = Sigmoid(a)  h = Mul(near, a)  r = Mul(h, s)"),
        graph("s = Sigmoid(a)  h = Div(two, a)  r = Mul(h, s)"),
        graph("s = Sigmoid(a)  h = Mul(half, a)  r = Mul(h, s)", "float[2,3] r, float[2,3] s"),
        '<ir_version: 8, opset_import: ["" : 18, "mine" : 1]>'
        + graph("s = mine.Sigmoid(a)  h = Mul(half, a)  r = Mul(h, s)"),
    ],
    ids=["another value", "another constant", "a divisor", "another user", "another domain"],
)
def test_a_near_miss_does_not_match(text):
    assert_unchanged(half_swish, text, weights=WEIGHTS)


def test_a_miss_is_explained_by_the_match_that_got_furthest():
    model = parse_model(
        graph("s = Tanh(a)  h = Mul(half, a)  [last] r = Mul(h, s)"), weights=WEIGHTS
    )
    reason = half_swish.explain(model.value("r").producer)
    assert all(word in reason for word in ("half_swish misses", "last", "Sigmoid"))


@rule(op.LeakyRelu(x))
def spell_out_leak(b, x):
    return b.Max(x, b.Mul(x, 0.01))


def test_an_attribute_that_is_not_mentioned_must_have_its_default():
    assert_rewrites(spell_out_leak, graph("r = LeakyRelu<alpha = 0.01>(a)"), ["Mul", "Max"])
    assert_unchanged(spell_out_leak, graph("r = LeakyRelu<alpha = 0.2>(a)"))


@pytest.mark.parametrize(
    ("opset", "node"), [(11, "ReduceSum<axes = [1]>(n)"), (18, "ReduceSum(n, axes)")]
)
def test_a_setting_is_captured_as_an_attribute_or_as_an_input(opset, node):
    @rule(op.ReduceSum(-x, axes=axis))
    def negate_last(b, x, axis):
        return b.Neg(b.ReduceSum(x, axes=axis))

    text = graph(f"n = Neg(a)  r = {node}", "float[2,1] r")
    model = assert_rewrites(negate_last, text, opset=opset, weights={"axes": np.array([1])})
    assert model.graph.outputs[0].value.producer.op_type == "Neg"


def test_alternatives_predicates_and_optional_inputs():
    @rule(
        op.Clip(
            (op.Relu(x) | op.Abs(x)).bind("y"), c.where(lambda c: c.array <= 0), optional(alpha)
        )
    )
    def drop_floor(b, y, alpha):
        return y if alpha is None else b.Min(y, alpha)

    weights = WEIGHTS | {"zero": np.float32(0)}
    assert_rewrites(drop_floor, graph("p = Abs(a)  r = Clip(p, zero)"), ["Abs"], weights=weights)
    assert_rewrites(
        drop_floor, graph("p = Relu(a)  r = Clip(p, zero, half)"), ["Relu", "Min"], weights=weights
    )
    assert_unchanged(drop_floor, graph("p = Relu(a)  r = Clip(p, half)"), weights=weights)


def test_several_roots_are_replaced_at_once():
    @rule(op.ReduceMax(x, axes=[1]), op.ArgMax(x, axis=1))
    def one_top_k(b, x):
        return b.node("TopK", x, [1], axis=1, outputs=2)

    outputs = "float[2,1] m, int64[2,1] i"
    assert_rewrites(
        one_top_k,
        graph("m = ReduceMax<axes = [1]>(a)  i = ArgMax<axis = 1>(a)", outputs),
        ["TopK"],
        opset=13,
    )
    assert_unchanged(
        one_top_k, graph("m = ReduceMax<axes = [1]>(a)  i = ArgMax<axis = 1>(b)", outputs), opset=13
    )


def test_a_rule_applies_inside_bodies():
    text = """g (float[2] a, bool c) => (float[2] r) {
      r = If(c) <then_branch = t () => (float[2] p) { p = LeakyRelu(a) }, else_branch = e () => (float[2] q) { q = Neg(a) }> }"""
    feeds = {"a": np.array([-100, 3], np.float32), "c": np.array(True)}
    assert_rewrites(spell_out_leak, text, ["If", "Mul", "Max", "Neg"], feeds=feeds)


def test_what_a_declining_rule_built_is_undone():
    @rule(op.Relu(x))
    def waver(b, x):
        b.Add(x, 1)

    assert_unchanged(waver, graph("r = Relu(a)"))


def test_a_rule_waits_for_its_opset():
    @rule(x * op.Tanh(op.Softplus(x)), since_opset=18)
    def mish(b, x):
        return b.Mish(x)

    text = graph("s = Softplus(a)  t = Tanh(s)  r = Mul(a, t)")
    assert_rewrites(mish, text, ["Mish"], opset=18)
    assert_unchanged(mish, text, opset=17)


def test_rules_that_never_settle_are_named():
    @rule(x - y)
    def there(b, x, y):
        return b.Add(x, b.Neg(y))

    @rule(x + -y)
    def back(b, x, y):
        return b.Sub(x, y)

    with pytest.raises(PassError, match=r"still fire: (there, back|back, there)"):
        assert_rewrites([there, back], graph("r = Sub(a, b)"))


def test_a_replacement_of_another_type_is_refused():
    @rule(op.Relu(x))
    def wrong(b, x):
        return b.Shape(x)

    with pytest.raises(PassError, match=r"wrong failed at .* float32\[2, 3\] by int64\[2\]"):
        assert_rewrites(wrong, graph("r = Relu(a)"))


def test_a_parameter_that_the_pattern_lacks_is_named():
    with pytest.raises(UsageError, match="does not bind 'y'"):
        rule(op.Relu(x))(lambda b, y: y)
