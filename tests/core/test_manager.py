from dataclasses import dataclass, replace

import numpy as np
import pytest

import onnxpass
from onnxpass import (
    Builder,
    Contract,
    DType,
    Edit,
    Hooks,
    InvalidModelError,
    OnnxpassWarning,
    Pass,
    PassError,
    Repeat,
    RulePass,
    Runner,
    Runtime,
    Tolerance,
    VerificationError,
    op,
    rule,
    variables,
)
from onnxpass.testing import parse_model

[x] = variables("x")


@rule(op.Neg(op.Neg(x)))
def double_negation(b, x):
    return x


@rule(op.Identity(x))
def identity(b, x):
    return x


@rule(op.Abs(x))
def wrong_abs(b, x):
    """Right after a Relu, and wrong anywhere else."""
    return x


@rule(op.Tanh(x))
def crashing(b, x):
    b.Relu(x)
    raise KeyError("oops")


@dataclass(frozen=True)
class Good(RulePass):
    rules = (identity,)


@dataclass(frozen=True)
class Mixed(RulePass):
    rules = (double_negation, wrong_abs)


@dataclass(frozen=True)
class Crash(RulePass):
    rules = (identity, crashing)


@dataclass(frozen=True)
class Recovering(Pass):
    recovers = True
    inner: tuple[Pass, ...]

    def run(self, model, context):
        context.run(*self.inner)


@dataclass(frozen=True)
class Calling(Pass):
    function: object

    def run(self, model, context):
        self.function(model)


CHAIN = """g (float[N,8] x) => (float[N,8] y) {
  a = Identity(x)  b = Neg(a)  c = Neg(b)  r = Relu(c)  harmless = Abs(r)
  s = Sub(x, harmless)  harmful = Abs(s)  d = Neg(harmful)  e = Neg(d)  y = Tanh(e) }"""


def proto_bytes(model):
    return model.to_proto().SerializeToString()


def test_a_result_has_each_pass_with_its_changes():
    result = onnxpass.run(parse_model(CHAIN), [Good(), "eliminate_dead_nodes"])
    first, second = result.steps
    assert (first.name, first.changed, first.rules) == ("good", True, {"identity": 1})
    assert (first.nodes_before, first.nodes_after, second.changed) == (10, 9, False)
    assert first.seconds > 0
    assert (result.verdict.status, result.verdict.runs) == ("verified", 4)


def test_blame_names_the_application_of_the_wrong_rule_and_nothing_is_kept():
    model = parse_model(CHAIN)
    before = proto_bytes(model)
    with pytest.raises(
        VerificationError, match="the rule wrong_abs at Abs 'harmful', in the pass mixed"
    ):
        onnxpass.run(model, [Good(), Mixed(), Good()])
    assert proto_bytes(model) == before


def test_a_recovering_pass_leaves_the_wrong_rule_out_and_goes_on():
    model = parse_model(CHAIN)
    with pytest.warns(OnnxpassWarning, match="wrong_abs.*left out"):
        result = onnxpass.run(model, Recovering((Good(), Mixed())))
    assert result.verdict.status == "verified"
    assert result.after.ops == {"Abs": 2, "Relu": 1, "Sub": 1, "Tanh": 1}


def test_a_recovering_pass_leaves_a_wrong_inner_pass_out():
    wrong = Calling(lambda model: model.value("harmful").replace_uses(model.value("s")))
    with pytest.warns(OnnxpassWarning, match="the pass calling.*left out"):
        assert onnxpass.run(parse_model(CHAIN), Recovering((Good(), wrong))).after.nodes == 9


def test_a_rule_that_raises_is_named_and_undone():
    model = parse_model(CHAIN)
    before = proto_bytes(model)
    with pytest.raises(PassError, match="the rule crashing failed at Tanh 'y': KeyError"):
        onnxpass.run(model, Crash())
    assert proto_bytes(model) == before
    with pytest.warns(OnnxpassWarning, match="crashing.*left out"):
        assert onnxpass.run(model, Recovering((Crash(),))).after.nodes == 9


def test_repeat_stops_when_a_round_changes_nothing():
    steps = onnxpass.run(parse_model(CHAIN), Repeat((Good(),)), verify=False).steps
    assert [(s.name, s.depth, s.changed) for s in steps] == [
        ("repeat", 0, True),
        ("good", 1, True),
        ("good", 1, False),
    ]


def test_hooks_see_passes_and_rewrites_in_order():
    events = []

    class Recorder(Hooks):
        def before_pass(self, step, model):
            events.append(f"before {step.name}")

        def on_rewrite(self, rewrite):
            events.append(f"{rewrite.rule} {rewrite.matched[0]}")

        def after_pass(self, step, model):
            events.append(f"after {step.name}")

    onnxpass.run(parse_model(CHAIN), Good(), hooks=[Recorder()])
    assert events == ["before good", "identity Identity 'a'", "after good"]


def test_lowering_names_the_node_and_the_pass_that_broke_it():
    def mistype(model):
        model.value("s").producer.set_input(1, Builder(model).constant(1, DType.INT64))

    model = parse_model(CHAIN)
    onnxpass.run(model, Calling(mistype), verify=False)
    with pytest.raises(InvalidModelError, match="Sub 's', last touched by the pass calling"):
        model.to_proto()


def test_only_an_edit_may_change_the_interface():
    def rename(model):
        model.graph.set_outputs([replace(model.graph.outputs[0], name="z")])

    with pytest.raises(VerificationError, match=r"outputs \['y'\] became \['z'\]"):
        onnxpass.run(parse_model(CHAIN), Calling(rename))


@dataclass(frozen=True)
class Widen(Edit):
    """Takes doubles, and claims to change nothing else."""

    offset: float = 0

    def apply(self, model, context):
        b, old = Builder(model), model.graph.inputs[0]
        new = b.input("wide", "float64", ["N", 8])
        old.replace_uses(b.Cast(b.Add(new, self.offset), to=DType.FLOAT32))
        model.graph.set_inputs([new])
        return WideFeeds()


class WideFeeds(Contract):
    def new_feeds(self, trial, feeds):
        return {"wide": feeds["x"].astype(np.float64)}


def test_an_edit_is_held_to_its_contract():
    assert onnxpass.run(parse_model(CHAIN), [Good(), Widen()]).verdict.status == "verified"
    with pytest.raises(VerificationError, match="The cause is the pass widen"):
        onnxpass.run(parse_model(CHAIN), [Good(), Widen(offset=1)])


def test_the_users_feeds_are_carried_past_an_edit():
    seen = []

    @dataclass(frozen=True)
    class Look(Pass):
        def run(self, model, context):
            seen.extend(context.feeds)

    x = np.arange(16, dtype=np.float32).reshape(2, 8)
    onnxpass.run(parse_model(CHAIN), [Widen(), Look()], feeds={"x": x})
    assert [list(feeds) for feeds in seen] == [["x"], ["wide"]]
    np.testing.assert_array_equal(seen[1]["wide"], x.astype(np.float64), strict=True)


def test_a_custom_op_leaves_the_result_unverified_if_no_part_can_be_compared():
    text = """<ir_version: 8, opset_import: ["" : 17, "vendor" : 1]>
    g (float[1] x) => (float[1] y) { y = vendor.Magic<level = 1>(x) }"""
    change = Calling(lambda model: model.value("y").producer.set_attribute("level", 2))
    with pytest.warns(OnnxpassWarning, match="unverified.*--custom-ops"):
        assert onnxpass.run(parse_model(text), change).verdict.status == "unverified"
    with pytest.raises(VerificationError, match="unverified"):
        onnxpass.run(parse_model(text), change, require_verified=True)


NOISY = "g (float[64] x) => (float[64] y) { a = Identity(x)  y = RandomNormalLike(a) }"


def test_a_random_output_is_checked_for_shape_and_type_only():
    verdict = onnxpass.run(parse_model(NOISY), Good()).verdict
    assert (verdict.status, verdict.notes[0]) == ("verified", "'y' is random: shape and type only")


def test_removing_randomness_fails():
    with pytest.raises(VerificationError):
        onnxpass.run(parse_model(NOISY), Calling(lambda m: m.value("y").replace_uses(m.value("x"))))


def test_outputs_that_are_all_nan_verify_nothing():
    text = "g (float[4] x) => (float[4] y) { a = Identity(x)  z = Sub(a, a)  y = Div(z, z) }"
    with pytest.warns(OnnxpassWarning, match="NaN.*--feeds"):
        assert onnxpass.run(parse_model(text), Good()).verdict.status == "unverified"


def test_a_loop_that_never_ends_is_stopped():
    model = parse_model(
        """g (float[1] x) => (float[1] y) <bool yes = {1}> {
        y = Loop(, yes, x) <body = b (int64 i, bool c, float[1] s) => (bool d, float[1] t) {
          d = Identity(c)  t = Neg(s) }> }"""
    )
    with pytest.raises(onnxpass.RunError, match="did not end"):
        Runner(model, Runtime(loop_seconds=0.05)).usable_feeds()


def test_generated_feeds_make_sense():
    model = parse_model(
        """g (int64[B,S] tokens, int64[B,S] keep) => (float[B,S] y) {
        e = Gather(table, tokens)  m = Cast<to = 1>(keep)  y = Mul(e, m) }""",
        weights={"table": np.ones(50, np.float32)},
    )
    first, second = Runner(model).usable_feeds()
    assert all(a != b for a, b in zip(first["tokens"].shape, second["tokens"].shape, strict=True))
    for feeds in first, second:
        assert 0 <= feeds["tokens"].min() < feeds["tokens"].max() < 50
        assert len(np.unique(feeds["tokens"], axis=0)) == len(feeds["tokens"])
        assert set(feeds["keep"].flat) == {0, 1}
        assert feeds["keep"][:, 0].all()


def test_a_huge_input_is_not_generated():
    model = parse_model("g (float[99999,99999] x) => (float[99999,99999] y) { y = Identity(x) }")
    with pytest.raises(onnxpass.RunError, match="would take over 1 GB"):
        Runner(model).usable_feeds()


@pytest.mark.parametrize(
    ("expected", "actual", "is_equal"),
    [
        (np.float32([1000, 0]), np.float32([1000, 0.1]), True),
        (np.float32([1, 0]), np.float32([1, 0.1]), False),
        (np.float32([1e-5, 0]), np.float32([2e-5, 0]), False),
        (np.float32([-3e38, 1]), np.float32([-3e38, 2]), False),
        (np.float32([np.nan, np.inf, 1]), np.float32([np.nan, np.inf, 1.000001]), True),
        (np.float32([np.nan]), np.float32([0]), False),
        (np.float32([np.inf]), np.float32([-np.inf]), False),
        (np.int64([10**17]), np.int64([10**17 + 1]), False),
        (np.float32([1]), np.float64([1]), False),
        (np.float32([1]), np.float32([[1]]), False),
        ([np.int64([1])], [np.int64([1]), np.int64([1])], False),
        ([{"a": 0.5}], [{"a": 0.5000001}], True),
    ],
)
def test_results_are_compared_by_dtype_and_magnitude(expected, actual, is_equal):
    assert (Tolerance().compare(expected, actual).problem is None) == is_equal


def test_rtol_and_atol_override_the_defaults():
    assert Tolerance(atol=0.2).compare(np.float32([1]), np.float32([1.1])).problem is None
    assert Tolerance(rtol=0, atol=0).compare(np.float32([1]), np.float32([1.000001])).problem
