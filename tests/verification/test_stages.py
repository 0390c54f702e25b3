"""What a verdict says of edits, whom it blames, and how approximations are judged."""

import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest

import onnxpass
from onnxpass import (
    Builder,
    Contract,
    Edit,
    ErrorBudget,
    Pass,
    PassError,
    RulePass,
    VerificationError,
    op,
    rule,
    variables,
)
from onnxpass.testing import parse_model
from wrong_passes import SwapOp, verdict_of

(x,) = variables("x")

CHAIN = (
    "g (float[N, 16] x) => (float[N, 16] y) { a = Identity(x)  b = Erf(a)  c = Neg(b)  y = Sin(c) }"
)
SAMPLES = [{"x": np.random.default_rng(i).standard_normal((8, 16), np.float32)} for i in range(4)]


@rule(op.Identity(x))
def drop_identity(b, x):
    """Right."""
    return x


@rule(op.Erf(x), approximates=True)
def erf_by_tanh(b, x):
    """Within about 2%."""
    return b.Tanh(b.Mul(x, 1.2))


@rule(op.Neg(x))
def nearly_neg(b, x):
    """Wrong by 0.5%, and not declared to be."""
    return b.Mul(x, -1.005)


@dataclass(frozen=True)
class Approximate(RulePass):
    rules = (drop_identity, erf_by_tanh)


@dataclass(frozen=True)
class Sloppy(RulePass):
    rules = (erf_by_tanh, nearly_neg)


def test_an_edit_says_what_it_was_compared_with_and_how_far_outputs_moved():
    verdict = verdict_of(CHAIN, 'insert(tensor="y", expression="_ + 0.15")')
    assert verdict.status == "verified"
    assert "compared with" in str(verdict)
    assert "'y' moved by up to 0.15" in verdict.notes


@dataclass(frozen=True)
class Before(Edit):
    """Put one op before the only Conv, and promise only that the result runs."""

    op_type: str
    domain: str = ""

    def apply(self, model, context):
        conv = next(node for node in model.walk() if node.is_op("Conv"))
        conv.set_input(0, Builder(model).op(self.op_type, conv.operands[0], domain=self.domain))
        return OnNewFeeds()


class OnNewFeeds(Contract):
    def cases(self, trial):
        return [onnxpass.Case(feeds, {}) for feeds in trial.after.usable_feeds()]


def test_an_edit_that_leaves_an_invalid_graph_fails_and_a_custom_op_does_not():
    text = "g (float[N, 3, 8, 6] x) => (float[N, 1, 8, 6] y) <float[1, 3, 1, 1] w = {1, 2, 3}> { y = Conv(x, w) }"
    verdict = verdict_of(text, Before("Transpose"))
    assert (verdict.status, verdict.reason) == (
        "failed",
        "Conv 'y' is invalid: its weights take 3 channels, not 8",
    )
    assert verdict_of(text, Before("Magic", "vendor")).status == "unverified"


@pytest.mark.parametrize("order", [1, -1])
def test_a_hand_edit_is_not_laid_to_a_rule(order):
    @dataclass(frozen=True)
    class Both(Pass):
        def run(self, model, context):
            steps = [
                lambda: SwapOp("Neg", "Abs").run(model, context),
                lambda: context.apply([drop_identity]),
            ]
            for step in steps[::order]:
                step()

    with pytest.raises(VerificationError, match=r"The cause is the pass both\.$"):
        onnxpass.run(parse_model(CHAIN), Both())


def test_a_rule_that_approximates_needs_a_budget_and_is_held_to_it():
    with pytest.raises(PassError, match=r"erf_by_tanh.*--max-error"):
        onnxpass.run(parse_model(CHAIN), Approximate())
    verdict = verdict_of(CHAIN, Approximate(), feeds=SAMPLES, max_error=0.1)
    assert verdict.status == "verified"
    assert 0.005 < verdict.metrics["error"] < 0.1
    assert verdict_of(CHAIN, Approximate(), feeds=SAMPLES, max_error=0.001).status == "failed"


@pytest.mark.parametrize("pipeline", [[Sloppy()], [Approximate(), Sloppy()]])
def test_a_budget_loosens_nothing_for_exact_rules(pipeline):
    with pytest.raises(VerificationError, match="the rule nearly_neg"):
        onnxpass.run(parse_model(CHAIN), pipeline, feeds=SAMPLES, max_error=0.5)


@dataclass(frozen=True)
class Shrink(Edit):
    """Be 3% off, within a budget of 5%."""

    def apply(self, model, context):
        value = model.graph.outputs[0].value
        value.replace_uses(
            Builder(model).Mul(value, 0.97), [use for use in value.uses if use.node.is_return]
        )
        contract = Contract()
        contract.criterion = ErrorBudget(0.05)
        return contract


def test_lossy_stages_are_judged_together_against_the_last_exact_model():
    assert verdict_of(CHAIN, [Shrink()], feeds=SAMPLES).status == "verified"
    assert (
        verdict_of(CHAIN, [Shrink(), "eliminate_no_ops", Shrink()], feeds=SAMPLES).status
        == "failed"
    )


def test_feeds_that_contradict_a_dim_name_lift_the_assumption():
    model = parse_model(
        "g (float[n] a, float[n] b) => (int64[1] y) { p = Shape(a)  q = Shape(b)  y = Sub(p, q) }"
    )
    feeds = {"a": np.ones(5, np.float32), "b": np.ones(2, np.float32)}
    assert onnxpass.run(model, "optimize", feeds=feeds).verdict.status == "verified"
    assert onnxpass.Runner(model).run(feeds)["y"].tolist() == [3]


def test_two_axes_of_one_name_are_not_taken_for_equal():
    model = parse_model("""g (float[1, dynamic, dynamic] x) => (float[1, a, b] y) <int64[1] one = {1}, int64[1] two = {2}> {
      shape = Shape(x)  height = Gather(shape, one)  width = Gather(shape, two)
      swapped = Concat<axis = 0>(one, width, height)  turned = Reshape(x, swapped)  y = Relu(turned) }""")
    onnxpass.run(model, "optimize", verify=False)
    assert onnxpass.Runner(model).run({"x": np.ones((1, 2, 3), np.float32)})["y"].shape == (1, 3, 2)


def test_many_feeds_are_not_all_held_in_memory():
    count, feeds = 200, ({"x": np.full((1 << 14, 16), i % 7, np.float32)} for i in range(200))
    model = parse_model("g (float[N, 16] x) => (float[N, 16] y) { a = Identity(x)  y = Neg(a) }")
    tracemalloc.start()
    verdict = onnxpass.run(model, "eliminate_no_ops", feeds=feeds).verdict
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert verdict.runs >= count
    assert peak < count * (1 << 20) / 2
