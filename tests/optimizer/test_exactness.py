"""Rewrites leave alone the whole numbers and zeros that reach a step, and nothing else."""

import numpy as np
import pytest

import onnxpass
from generated_checks import session
from onnxpass.testing import assert_unchanged, parse_model
from onnxpass_passes import fuse
from onnxpass_passes.common.exactness import RoundingRule
from onnxpass_passes.common.round_numbers import is_learned
from rule_cases import build, case, check, table

FRAMES = "a = Sub(x, $256) b = Div(a, $100) c = Add(b, $1) "
LENGTHS = np.float32([856, 956, 3256, 156, 256])
BRANCHES = (
    "<then_branch = t () => (float[N] p) { p = %s(c) }, "
    "else_branch = e () => (float[N] q) { q = %s(c) }>"
)
LOOP = "<body = l (int64 i, bool go, float[N] s) => (bool on, float[N] t) { on = Identity(go) %s }>"


def optimized(model):
    onnxpass.run(model, "optimize", verify=False)
    return model


def assert_same_bits(model, **feeds):
    expected = session(model.to_proto())(feeds)
    for wanted, got in zip(expected, session(optimized(model).to_proto())(feeds), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    "tail",
    [
        "y = Floor(c)",
        "n = Neg(c) y = Ceil(n)",
        "h = Max(c, $-9) g = Sub(h, $0.5) y = Round(g)",
        "y = Mod<fmod=1>(c, $1)",
        "y = Sign(c)",
        "y = Cast<to=7>(c)",
        "y = Cast<to=9>(c)",
        "y = GreaterOrEqual(c, $7)",
        "y = Sqrt(c)",
        "y = Log(c)",
        "y = Div($1, c)",
        "y = Pow(c, $0.5)",
        "y = Pow($-2, c)",
        "y = NonZero(c)",
        "g = Gather(c, #0) r = Add(g, $1e-7) y = Range($0, r, $1)",
        "g = Gather(c, [0]) y = Resize(x, , g)",
        "s = CumSum(c, #0) u = Unsqueeze(s, [0]) m = ReduceMin(u) y = Floor(m)",
        "q = Mul(c, c) s = ReduceSum(q) e = Add(s, $1e-12) r = Sqrt(e) y = Floor(r)",
        "e = Exp(c) l = Log(e) y = Floor(l)",
        "k = Size(x) w = Greater(k, #2) y = If(w) " + BRANCHES % ("Floor", "Neg"),
        "k = Size(x) w = Greater(k, #2) r = If(w) " + BRANCHES % ("Abs", "Neg") + " y = Floor(r)",
        "y = Loop(#2, , c) " + LOOP % "t = Floor(s)",
        "r = Loop(#2, , c) " + LOOP % "t = Neg(s)" + " y = Floor(r)",
    ],
)
def test_a_count_reaches_its_step_as_it_was(tail):
    assert_unchanged("fuse", build("float[N] x", FRAMES + tail))
    assert_same_bits(build("float[N] x", FRAMES + tail), x=LENGTHS)


def test_a_frame_count_and_a_resampled_length():
    frames = "x = Cast<to=1>(n) " + FRAMES + "y = Floor(c)"
    assert_same_bits(build("int64[3] n", frames), n=np.int64([856, 956, 3256]))
    length = "f = Cast<to=1>(n) a = Mul(f, $160) b = Div(a, $441) c = Ceil(b) y = Cast<to=7>(c)"
    assert_same_bits(build("int64[1] n", length), n=np.int64([1323]))


def test_a_value_that_a_loop_carries_round_to_a_step():
    body = "f = Floor(s) a = Sub(f, $256) b = Div(a, $100) t = Add(b, $1)"
    assert_unchanged("fuse", build("float[N] x", "y = Loop(#2, , x) " + LOOP % body))


@pytest.mark.parametrize(
    ("main", "function"),
    [
        ("c = local.F(x) y = Floor(c)", "b = Div(a, three) r = Mul(b, seven)"),
        ("b = Div(x, three) c = Mul(b, seven) y = local.F(c)", "r = Floor(a)"),
        ("b = Div(x, three) c = Mul(b, seven) d = local.F(c) y = Floor(d)", "r = Abs(a)"),
        ("b = Div(x, three) c = Mul(b, seven) y = local.Unknown(c)", "r = Abs(a)"),
    ],
)
def test_steps_behind_calls(main, function):
    numbers = "three = Constant<value_float=3.0>() seven = Constant<value_float=7.0>()"
    text = f"""<ir_version: 8, opset_import: ["" : 18, "local" : 1]>
    g (float[N] x) => (float[N] y) {{ {numbers} {main} }}
    <domain: "local", opset_import: ["" : 18]>
    F (a) => (r) {{ {numbers} {function} }}"""
    assert_unchanged("fuse", parse_model(text))


@pytest.mark.parametrize(
    "tail",
    [
        "y = Sqrt(h)",
        "y = Greater(h, $0)",
        "y = ArgMax<axis=1>(h)",
        "e = Add(h, $1.1920929e-7) y = Log(e)",
    ],
)
@pytest.mark.parametrize(
    "layer",
    [
        "n = Mul(P(16), $0) h = Gemm(r, P(64, 16), n)",
        "m = MatMul(r, P(64, 16)) t = Relu(m) h = MatMul(t, P(16, 16))",
        "u = Unsqueeze(r, [2]) h = Conv(u, P(16, 64, 1))",
    ],
)
def test_an_exact_zero_survives_learned_weights(layer, tail):
    model = build("float[N,64] p", f"r = Sub($1, p) {layer} {tail}")
    assert_same_bits(model, p=np.ones((2, 64), np.float32))


IMAGE = "float[N,4,6,6] x"
DENSE = "m = MatMul(x, W(8, 8)) h = Add(m, W(8)) "
NETWORK = (
    "s = Div(x, $255) t = Sub(s, $0.5) c = Conv(t, W(8, 4, 3, 3)) "
    "n = BatchNormalization(c, W(8), W(8), W(8), P(8)) r = Relu(n) "
)
NORM = (
    "m = ReduceMean(x, [-1]) d = Sub(x, m) p = Pow(d, $2) v = ReduceMean(p, [-1]) "
    "e = Add(v, $1e-12) s = Sqrt(e) n = Div(d, s) "
)
GELU = "d = Div(m, $1.4142135) e = Erf(d) p = Add(e, $1) q = Mul(m, p) g = Mul(q, $0.5) "


@table(
    case("no step", "float[N] x", FRAMES + "y = Tanh(c)", "Mul Add Tanh"),
    case("only the shape", "float[N] x", FRAMES + "y = Shape(c)", "Mul Add Shape"),
    case("a dividend", "float[N] x, float[N] w", FRAMES + "y = Div(c, w)", "Mul Add Div"),
    case("a square", "float[N] x", FRAMES + "y = Pow(c, $2)", "Mul Add Pow"),
    case("powers of two", "float[N] x", "a = Mul(x, $3) b = Div(a, $4) y = Floor(b)", "Mul Floor"),
    case("other factors", "float[N] x", "a = Div(x, $3) b = Mul(a, $4) y = Floor(b)", None),
    case("classifier", IMAGE, NETWORK + "y = ArgMax<axis=1>(r)", "Conv Relu ArgMax"),
    case(
        "quantizer",
        IMAGE,
        NETWORK + "k = Mul(r, $3) y = QuantizeLinear(k, $0.1)",
        "Conv Relu QuantizeLinear",
    ),
    case(
        "predicted duration",
        "float[N,8] x",
        "m = MatMul(x, W(8, 1)) h = Add(m, W(1)) e = Exp(h) a = Mul(e, $3) b = Div(a, $7) y = Ceil(b)",
        "Gemm Exp Mul Ceil",
    ),
    case(
        "scaling without a bias",
        "float[N,M,8] x",
        "s = Div(x, $255) m = MatMul(s, W(8, 8)) y = Sign(m)",
        "MatMul Sign",
    ),
    case(
        "whole weights",
        "float[N,M,2] x",
        "k = Constant<value=float[2,2]{1,2,3,4}>() s = Div(x, $3) m = MatMul(s, k) y = Floor(m)",
        None,
    ),
    case(
        "normalization",
        "float[N,8] x",
        NORM + "y = ArgMax<axis=1>(n)",
        "LayerNormalization ArgMax",
    ),
    case(
        "before a spelled-out normalization",
        "float[N,M] w",
        "a = Mul(w, $3) x = Div(a, $7) " + NORM + "y = Identity(n)",
        "Mul ReduceMean Sub Pow ReduceMean Add Sqrt Div Identity",
    ),
    case(
        "activation without biases",
        "float[N,M,8] x",
        "m = MatMul(x, W(8, 8)) " + GELU + "y = ArgMax<axis=2>(g)",
        "MatMul Gelu ArgMax",
        20,
    ),
    case(
        "a division that is fused away",
        "float[N,8] m",
        GELU + "k = ReduceMax(g, [1]) s = Sub(g, k) w = Exp(s) t = ReduceSum(w, [1]) y = Div(w, t)",
        "Gelu Softmax",
        20,
    ),
    case(
        "zeros of a relu",
        "float[N,M,8] x",
        DENSE + "r = Relu(h) a = Add(r, $1) b = Mul(a, $0.3) c = Sub(b, $0.3) y = Sign(c)",
        None,
    ),
    case(
        "zeros of a mask",
        "float[N,M,8] x, float[N,M,1] w",
        DENSE + "r = Mul(h, w) a = Add(r, $1) b = Mul(a, $0.3) c = Sub(b, $0.3) y = Sign(c)",
        None,
    ),
    case(
        "mean of counts", "float[N,7] x", "s = ReduceSum(x, [1]) m = Div(s, $7) y = Floor(m)", None
    ),
)
def test_where_the_line_is(inputs, body, after, opset):
    check("fuse", inputs, body, after, opset)


def test_fusions_that_keep_every_bit_are_the_only_ones_that_do_not_ask():
    families = (getattr(fuse, name) for name in fuse.__all__)
    rules = [rule for family in families for rule in getattr(family, "rules", ())]
    assert {rule.name for rule in rules if not isinstance(rule, RoundingRule)} == {
        "comparison_to_gather",
        "fold_into_table",
        "fuse_pad",
        "keep_reduced_axes",
        "one_hot_to_gather",
    }


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_learned_constants_are_told_from_chosen_ones(dtype):
    generator = np.random.default_rng(0)
    for scale in (0.02, 1):
        assert is_learned((scale * generator.standard_normal(16)).astype(dtype))
    for chosen in (np.arange(64), np.full(9, 1 / 9), np.arange(40) / 4, [np.pi, np.e, 0, 1]):
        assert not is_learned(np.asarray(chosen, dtype))


def test_fractions_and_decimals_are_chosen():
    fractions = [
        160 / 441,
        1 / 255,
        640 / 427,
        1 / 3,
        1 / 22050,
        0.299,
        0.587,
        0.114,
        1e-5,
        0.04472,
    ]
    assert not is_learned(np.float32(fractions))


def test_a_long_chain_is_no_problem():
    model = onnxpass.Model(18)
    b = onnxpass.Builder(model)
    value = b.input("x", "float32", ["N"])
    for _ in range(1500):
        value = b.Div(value, 3.0)
    b.output(b.Floor(value))
    assert_unchanged("fuse_affine", model)
