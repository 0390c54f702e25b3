"""A change is verified only if some run executed it, and its value could reach a comparison."""

import numpy as np
import pytest

from wrong_passes import Rebuild, SwapOp, as_division, verdict_of

CONSTANTS = "<float k = {2.3}, float high = {1e12}, float zero = {0}, int64 never = {0}, int64 vast = {2000000000}>"
BRANCHES = "<then_branch = t () => (float[N] a) {{ {} }}, else_branch = e () => (float[N] b) {{ b = Neg(x) }}>"
CUSTOM = '<ir_version: 8, opset_import: ["" : 18, "vendor" : 1]>'

# In each, the product `s` is out of sight for ordinary inputs.
HIDDEN = {
    "empty selection": "keep = Greater(x, high)  s = Mul(x, k)  y = Compress(s, keep)",
    "sum of an empty selection": "keep = Greater(x, high)  s = Mul(x, k)  c = Compress(s, keep)  t = ReduceSum(c)  y = Add(x, t)",
    "dead Relu": "s = Mul(x, k)  a = Sub(s, high)  y = Relu(a)",
    "dead Relu beside a live path": "s = Mul(x, k)  a = Sub(s, high)  r = Relu(a)  y = Add(r, x)",
    "saturated Sigmoid": "s = Mul(x, k)  a = Add(s, high)  y = Sigmoid(a)",
    "side that is never chosen": "s = Mul(x, k)  c = Greater(x, high)  y = Where(c, s, x)",
    "product with zeros": "s = Mul(x, k)  z = Sub(x, x)  m = Min(s, high)  q = Div(z, high)  y = Max(m, high, q)",
    "threshold": "s = Mul(x, k)  c = Greater(s, high)  y = Cast<to = 1>(c)",
    "branch that is not taken": "n = Size(x)  long = Greater(n, vast)  y = If(long) " + BRANCHES.format("s = Mul(x, k)  a = Neg(s)"),
    "branch inside a branch": "n = Size(x)  long = Greater(n, vast)  short = Not(long)  y = If(short) "
    + BRANCHES.format("a = If(long) <then_branch = u () => (float[N] s) { s = Mul(x, k) }, else_branch = v () => (float[N] c) { c = Abs(x) }>"),
    "Loop of no trips": """y = Loop(never, , x) <body = b (int64 i, bool c, float[N] v) => (bool d, float[N] s)
      { d = Identity(c)  s = Mul(v, k) }>""",
    "noise": "s = Mul(x, k)  n = RandomNormalLike(x)  y = Add(s, n)",
    "before a custom op": "s = Mul(x, k)  y = vendor.Magic(s)",
    "after a custom op": "m = vendor.Magic(x)  s = Mul(m, k)  y = Neg(s)",
}  # fmt: skip


def model_text(body):
    return f"{CUSTOM} g (float[N] x) => (float[M] y) {CONSTANTS} {{ {body} }}"


@pytest.mark.parametrize("case", HIDDEN)
def test_a_wrong_change_out_of_sight_fails(case):
    assert verdict_of(model_text(HIDDEN[case]), SwapOp("Mul", "Add")).status == "failed"


@pytest.mark.parametrize("case", HIDDEN)
def test_a_right_change_out_of_sight_is_verified(case):
    assert verdict_of(model_text(HIDDEN[case]), as_division("s")).status == "verified"


def test_other_inputs_are_tried_where_a_part_hides_its_own_change():
    text = "g (float[8] x) => (float[8] y) <float high = {500}> { a = Sub(x, high)  y = Relu(a) }"

    def scaled(factor):
        return Rebuild("y", lambda b, a: b.Relu(b.Mul(b.Sub(b.Add(a, -20.0), -20.0), factor)))

    assert verdict_of(text, scaled(2.0)).status == "failed"
    assert verdict_of(text, scaled(1.0)).status == "verified"


def test_a_wrong_weight_in_a_dead_channel():
    text = "g (float[N, 4] x) => (float[N, 3] y) { h = Gemm(x, w, bias)  y = Relu(h) }"
    weights = {"w": np.ones((4, 3), np.float32), "bias": np.float32([9, -1e3, 9])}
    spoil = Rebuild("h", lambda b, x, w, bias: b.Gemm(x, w.array * np.float32([1, 2, 1]), bias))
    assert verdict_of(text, spoil, weights).status == "failed"


@pytest.mark.parametrize(("factor", "status"), [(1, "verified"), (2, "failed")])
def test_a_layer_of_another_rank_with_a_channel_that_never_opens(factor, status):
    text = "g (float[N, 4] x) => (float[N, 3] y) { h = Gemm(x, w, bias)  y = Relu(h) }"
    w, bias = np.float32([[1, 0, 1]] * 4), np.float32([9, -1, -30])

    def lifted(b, h):
        rows = b.Unsqueeze(h.producer.operands[0], axes=[0])
        moved = b.Conv(
            b.Transpose(rows, perm=[0, 2, 1]),
            (w * [1, 1, factor]).T[..., None].astype(w.dtype),
            bias,
        )
        return b.Transpose(b.Squeeze(b.Relu(moved), axes=[0]))  # fmt: skip

    assert verdict_of(text, Rebuild("y", lifted), {"w": w, "bias": bias}).status == status


def test_a_change_whose_operand_is_always_empty_is_compared_on_generated_tensors():
    text = model_text(
        "keep = Greater(x, high)  m = Neg(x)  c = Compress(m, keep)  s = Mul(c, k)  y = Neg(s)"
    )
    assert verdict_of(text, SwapOp("Mul", "Add")).status == "failed"
    assert verdict_of(text, as_division("s")).status == "verified"


def test_a_change_that_nothing_can_show_is_named():
    text = model_text("s = Mul(x, k)  y = Neg(s)")
    hidden = Rebuild("s", lambda b, x, k: b.Add(b.Mul(x, k), b.Relu(b.Sub(b.Cos(x), 2.0))))
    verdict = verdict_of(text, hidden)
    assert verdict.status == "unverified"
    assert "Cos" in verdict.reason


def test_a_new_branch_that_is_not_taken_counts_if_it_is_right_anyway():
    def guarded(fallback):
        def build(b, x, k):
            usual, rare = b.body(), b.body()
            usual.output(usual.Mul(x, k))
            rare.output(rare.op(fallback, k, x))
            is_usual = b.Less(b.Size(x), 2_000_000_000)
            return b.If(is_usual, then_branch=usual.graph, else_branch=rare.graph)

        return verdict_of(model_text("s = Mul(x, k)  y = Neg(s)"), Rebuild("s", build))

    assert guarded("Mul").status == "verified"
    assert guarded("Add").status == "unverified"


def test_a_default_input_is_also_overridden():
    text = "g (float[4] x, float temperature) => (float[4] y) <float temperature = {1}> { y = Div(x, temperature) }"
    assert verdict_of(text, SwapOp("Div", "Mul")).status == "failed"


def test_feeds_of_zeros_are_not_enough():
    text = "g (float[4] x) => (float[4] y) <float k = {2}> { y = Mul(x, k) }"
    assert (
        verdict_of(text, SwapOp("Mul", "Div"), feeds={"x": np.zeros(4, np.float32)}).status
        == "failed"
    )


def test_a_mask_gets_holes_that_the_users_feeds_lack():
    text = """g (float[B, S] x, bool[B, S] mask) => (float[B, S] y) <float zero = {0}, int64 one = {1}>
      { m = Cast<to = 1>(mask)  n = CumSum(m, one)  p = Mul(n, x)  y = Where(mask, p, zero) }"""
    feeds = {"x": np.float32([[1, 2, 3, 4, 5, 6]]), "mask": np.bool([[1, 1, 1, 1, 1, 0]])}
    right_padded_only = Rebuild("n", lambda b, m, axis: b.CumSum(b.Max(m, 1.0), axis))
    assert verdict_of(text, right_padded_only, feeds=feeds).status == "failed"
