"""Large values hide no error in small ones, and what rounding alone does is told from a fault."""

from dataclasses import dataclass

import numpy as np
import pytest

import onnxpass
from onnxpass import OnnxpassWarning, RulePass, VerificationError, op, rule, variables
from onnxpass.testing import parse_model
from wrong_passes import Rebuild, SwapOp, as_division, verdict_of

x, k = variables("x k")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


DETECTOR = """g (float[1, 2] box, float[1, 1] score) => (float[1, 3] y) <float k = {0.15}>
  { s = Add(score, k)  y = Concat<axis = 1>(box, s) }"""
DETECTION = {"box": np.float32([[640, 300]]), "score": np.float32([[0.4]])}


def test_a_score_beside_pixel_coordinates():
    verdict = verdict_of(DETECTOR, SwapOp("Add", "Sub"), feeds=DETECTION)
    assert verdict.status == "failed"
    assert "0.55 became 0.25" in verdict.reason


def test_a_tolerance_that_the_user_gives_goes_by_the_largest_element():
    big = """g (float[1, 1] score) => (float[1, 3] y) <float k = {0.15}, float[1, 2] box = {640, 300}>
      { s = Add(score, k)  y = Concat<axis = 1>(box, s) }"""
    assert verdict_of(big, SwapOp("Add", "Sub"), rtol=1e-3).status == "verified"
    assert verdict_of(big, SwapOp("Add", "Sub"), rtol=1e-4).status == "failed"


@pytest.mark.parametrize("fill", ["-1e9", "-1e4"])
@pytest.mark.parametrize("masking", ["Where(keep, s, fill)", "Add(s, bias)"])
def test_values_beside_a_fill(fill, masking):
    text = f"""g (float[2, 6] x, bool[2, 6] keep) => (float[2, 6] y)
      <float k = {{0.5}}, float fill = {{{fill}}}, float zero = {{0}}>
      {{ s = Mul(x, k)  bias = Where(keep, zero, fill)  y = {masking} }}"""
    feeds = {"x": noise(2, 6), "keep": np.arange(12).reshape(2, 6) % 2 == 0}
    assert verdict_of(text, SwapOp("Mul", "Add"), feeds=feeds).status == "failed"
    assert verdict_of(text, as_division("s"), feeds=feeds).status == "verified"


@pytest.mark.parametrize("axis", range(3))
def test_one_small_row_column_or_channel(axis):
    gains = np.full(50, 1e4, np.float32)
    gains[7] = 1e-2
    gains = gains.reshape([-1 if own == axis else 1 for own in range(3)])
    wrong = np.where(gains < 1, gains * 1.02, gains)
    text = "g (float[50, 50, 50] x) => (float[50, 50, 50] y) { y = Mul(x, gains) }"
    spoil = Rebuild("y", lambda b, x, _: b.Mul(x, wrong))
    assert verdict_of(text, spoil, {"gains": gains}).status == "failed"
    assert verdict_of(text, as_division("y"), {"gains": gains}).status == "verified"


def test_logits_that_cancel_to_nearly_nothing_raise_no_alarm():
    data, weight = noise(1, 256) * 10, noise(256, 100, seed=1)
    weight[:, 3] -= data[0] * (data[0] @ weight[:, 3]) / (data[0] @ data[0])
    text = "g (float[1, 256] x) => (float[1, 100] y) { y = MatMul(x, w) }"
    rescaled = Rebuild("y", lambda b, x, w: b.MatMul(b.Mul(x, 3.0), b.Div(w, 3.0)))
    assert verdict_of(text, rescaled, {"w": weight}, feeds={"x": data}).status == "verified"


def test_an_output_that_cancels_altogether_raises_no_alarm():
    text = """g (float[64] x) => (float[64] y) <float k = {100.3}>
      { a = Mul(x, k)  b = Mul(k, x)  y = Sub(a, b) }"""
    assert verdict_of(text, as_division("a")).status == "verified"
    assert verdict_of(text, Rebuild("a", lambda b, x, k: b.Mul(x, 100.4))).status == "failed"


def test_a_tie_that_rounding_flips_is_no_failure():
    text = """g (float[200, 1] x) => (int64[200] y) <float k = {0.37}>
      { a = Mul(x, k)  b = Mul(k, x)  both = Concat<axis = 1>(b, a)  y = ArgMax<axis = 1, keepdims = 0>(both) }"""
    data = noise(200, 1)
    rounds_up = data * np.float32(3) * np.float32(0.37) / np.float32(3) > data * np.float32(0.37)
    data[np.flatnonzero(rounds_up)[1:]] = 0
    verdict = verdict_of(text, as_division("a"), feeds={"x": data})
    assert (verdict.status, verdict.notes[0]) == ("verified", "rounding flips a tie in 'y'")


def test_a_count_that_rounding_takes_down_is_no_tie():
    text = """g (int64[3] n) => (float[3] frames) <float w = {256}, float hop = {100}, float one = {1}>
      { f = Cast<to = 1>(n)  a = Sub(f, w)  b = Div(a, hop)  c = Add(b, one)  frames = Floor(c) }"""
    model = parse_model(text)
    blur = Rebuild("c", lambda b, *_: b.Add(b.Mul(model.value("f"), 0.01), -1.56))
    with pytest.raises(VerificationError, match=r"7\.0 became 6\.0") as caught:
        onnxpass.run(model, blur, feeds={"n": np.int64([856, 956, 3256])})
    assert "amplifies" not in str(caught.value)


@rule(op.Div(x, k))
def divide_by_product(b, x, k):
    """Right, but for rounding."""
    return b.Mul(x, np.float32(1 / k.array))


@rule(op.Identity(x))
def drop_identity(b, x):
    """Right in every bit."""
    return x


@dataclass(frozen=True)
class Tidy(RulePass):
    recovers = True
    rules = (divide_by_product, drop_identity)


TOUCHY = """g (float[256] x) => (float[256] y) <float k = {0.37}, float gain = {1e5}>
  { a = Identity(x)  b = Div(a, k)  c = Mul(b, gain)  d = Sin(c)  e = Neg(d)  f = Neg(e)  g = Neg(f)  y = Neg(g) }"""


def test_a_model_that_amplifies_rounding_gets_only_the_rewrites_that_keep_the_bits():
    model = parse_model(TOUCHY)
    with pytest.warns(OnnxpassWarning, match="amplifies rounding.*keep the bits") as caught:
        result = onnxpass.run(model, Tidy())
    assert "divide_by_product" not in str(caught[0].message)
    assert (result.verdict.status, result.verdict.error) == ("verified", 0)
    assert (model.op_counts()["Identity"], model.op_counts()["Div"]) == (0, 1)


def test_a_result_that_differs_is_not_passed_because_the_model_is_touchy():
    verdict = verdict_of(TOUCHY, Rebuild("b", lambda b, x, k: b.Mul(x, 1 / 0.37)))
    assert verdict.status == "failed"
    assert verdict.metrics["rounding_response"] > 5e-4
