"""The pass `quantize`: its samples, its search, what it says, and its plans."""

import json

import numpy as np
import pytest

import onnxpass
from networks import encoder, tokens
from onnxpass import FileError, PassError, UsageError
from onnxpass_passes.common.racing import Gain, Racer
from onnxpass_passes.precision import Quantize, planner, samples
from onnxpass_passes.precision.options import LayerTimer, Option, _Timing
from onnxpass_passes.precision.search import Ladder, Margin
from quantizing import changed, error_of, model_of, samples_of

# The branch through `quiet` hardly reaches the output.
BRANCHES = """g (float[N, 64] x) => (float[N, 64] logits) {
    a = MatMul(x, loud)  n = Sin(x)  q = MatMul(n, quiet)  t = Tanh(q)  s = Mul(t, k)  logits = Add(a, s) }"""
SAMPLES, UNSEEN = samples_of(8, 64, count=16), samples_of(8, 64, seed=2)


def branches():
    return model_of(BRANCHES, loud=(64, 64), quiet=(64, 64), k=np.array(0.02, "f"))


def methods_of(run):
    return {layer["name"]: layer["method"] for layer in run.result.records["quantize"]["layers"]}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """No test depends on the machine: each method saves less than the one before, and races win."""

    def savings(self, layer, seen, encodings):
        return _Timing(1e-5, {name: 1e-6 * (5 - index) for index, name in enumerate(encodings)})

    def race(self, old, new, **_):
        return Gain((speed_up[0],) * len(self._feeds), (0.0,) * len(self._feeds))

    speed_up = [2.0]
    monkeypatch.setattr(LayerTimer, "_time", savings)
    monkeypatch.setattr(onnxpass.Runner, "time", lambda *_, **__: 2e-5)
    monkeypatch.setattr(Racer, "race", race)
    return speed_up


@pytest.mark.parametrize(
    ("goal", "target", "max_error", "loud", "quiet"),
    [
        ("speed", "onnxruntime", 0.05, "int8_static", "int8_static"),
        ("speed", "onnxruntime", 0.003, None, "int8_static"),
        ("speed", "onnx", 0.003, None, "qdq"),
        ("size", "onnxruntime", 0.3, "int4_weights", "int4_weights"),
        ("size", "onnxruntime", 0.02, "int8_weights", "int4_weights"),
        ("size", "onnxruntime", 0.003, "int16_weights", "int4_weights"),
        ("size", "onnx", 0.003, None, "int8_weights"),
    ],
)
def test_the_budget_is_spent_where_it_buys_most(goal, target, max_error, loud, quiet):
    model = branches()
    run = changed(model, Quantize(max_error=max_error, goal=goal, target=target), SAMPLES)
    assert methods_of(run) == {"loud": loud, "quiet": quiet}
    assert 0 < error_of(model, run.model, UNSEEN) < max_error
    metrics = run.result.verdict.metrics
    assert metrics["error"] < metrics["upper_bound"] <= max_error
    assert run.result.verdict.runs == 8
    assert ("too sensitive for the budget: 'loud'" in run.notes) == (loud is None)
    assert all(word in run.notes for word in ("upper bound", "worst", "top-1", "speed-up", "size"))


def test_if_nothing_fits_or_helps_the_result_is_lossless(clock):
    model = branches()
    tight = changed(model, Quantize(max_error=1e-6), SAMPLES)
    clock[0] = 1.0
    slow = changed(model, Quantize(max_error=0.1), SAMPLES)
    for run, cause in ((tight, "exceeds the budget"), (slow, "no faster")):
        assert "best lossless model" in run.notes
        assert cause in run.notes
        assert set(methods_of(run).values()) == {None}
        assert error_of(model, run.model, UNSEEN) < 1e-6


def test_a_quantized_model_is_left_alone():
    once = changed(branches(), Quantize(max_error=0.05, target="onnx"), SAMPLES).model
    assert "no float32 weight" in changed(once, Quantize(max_error=0.05), SAMPLES).notes


def test_held_out_samples_veto_a_plan_that_only_suits_the_others(monkeypatch):
    """They are larger than the fixed ranges that calibration finds."""
    larger = [{"x": 4 * feeds["x"]} for feeds in UNSEEN[:8]]

    def halves(self):
        return tuple(
            samples.Samples(self.file, part) for part in (self.members[:8], self.members[8:])
        )

    monkeypatch.setattr(samples.Samples, "halves", halves)
    monkeypatch.setattr(samples, "_near_duplicates", lambda sketches: range(len(sketches)))
    run = changed(branches(), Quantize(max_error=0.05, target="onnx"), SAMPLES[:8] + larger)
    assert methods_of(run) == {"loud": None, "quiet": "qdq"}
    assert run.result.verdict.metrics["worst_sample"] > 8


@pytest.mark.parametrize("understated", [1, 20])
def test_a_slower_method_is_tried_only_where_the_faster_one_does_harm(monkeypatch, understated):
    """That holds too where the layers do more harm together than their own errors foretell."""
    probed, errors_alone = [], planner.errors_alone

    def spy(model, encodings, *arguments):
        probed.extend(layer.name for layer in encodings)
        return (error / understated for error in errors_alone(model, encodings, *arguments))

    monkeypatch.setattr(planner, "errors_alone", spy)
    run = changed(branches(), Quantize(max_error=0.008), SAMPLES)
    assert (probed.count("loud"), probed.count("quiet")) == (5, 1)
    assert methods_of(run)["quiet"] == "int8_static"
    assert all(
        1 < tried["estimated_gain"] <= 2 for tried in run.result.records["quantize"]["attempts"]
    )


def test_a_plan_that_seems_steady_gets_the_margin_that_the_others_needed():
    margin = Margin(count=16)
    margin.add(4.0, count=4)
    assert margin.factor == pytest.approx(2)
    for _ in range(3):
        margin.add(1.0, count=16)
    assert margin.factor == pytest.approx(2**0.5)


@pytest.mark.parametrize("head", ["t = Transpose(w) y = MatMul(h, t)", "y = Gemm<transB=1>(h, w)"])
def test_a_product_that_reads_an_embedding_table_is_quantized_or_stays_tied(head):
    text = f"""g (int64[N] x) => (float[N, 200] y) {{
        e = Gather(w, x)  p = MatMul(e, quiet)  s = Mul(p, k)  h = Add(e, s)  {head} }}"""
    model = model_of(text, w=(200, 64), quiet=(64, 64), k=np.array(0.02, "f"))
    feeds = [{"x": row} for row in np.random.default_rng(0).integers(0, 200, (20, 40))]
    for max_error, products in ((0.05, 2), (0.002, 1)):
        result = changed(model, Quantize(max_error=max_error), feeds[:16]).model
        assert result.op_counts()["com.microsoft.MatMulIntegerToFloat"] == products
        assert error_of(model, result, feeds[16:]) < max_error
        tables = [v for v in result.graph.initializers if v.constant.nbytes == 200 * 64 * 4]
        assert len(tables) == 1


@pytest.mark.parametrize(("speed_up", "is_used"), [(1.01, True), (0.99, False)])
def test_a_rewrite_that_nearly_won_in_float_runs_before_quantizing(
    monkeypatch, tmp_path, speed_up, is_used
):
    def race(self, old, new, patience=1, **_):
        return Gain((2 if patience > 1 else speed_up,), (0.0,))

    monkeypatch.setattr(Racer, "race", race)
    feeds = [tokens(ids) for ids in np.random.default_rng(0).integers(1, 9, (16, 2, 6))]
    changed(encoder(), Quantize(max_error=0.1, save_plan=tmp_path / "plan.json"), feeds)
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert plan["methods"]
    assert any("attention" in name and "fuse(" not in name for name in plan["passes"]) == is_used


def test_near_duplicates_share_a_group():
    random = np.random.default_rng(0)
    sketches = [*random.normal(size=(7, 64))] * 2 + random.normal(0, 0.1, (14, 64))
    assert samples._near_duplicates(list(sketches)) == [*range(7)] * 2
    assert samples._near_duplicates(list(sketches[:7])) == [*range(7)]


def test_the_ladder_takes_the_cheapest_steps_first():
    fine, coarse, useless = (Option("", None, saving) for saving in (3, 4, 2))
    ladder = Ladder({"a": {coarse: 3, useless: 2, fine: 1}, "b": {fine: 2}})
    plans = [{}, {"a": fine}, {"a": fine, "b": fine}, {"a": coarse, "b": fine}]
    assert [ladder.plan(rung) for rung in range(ladder.top + 1)] == plans
    for best in range(4):
        assert ladder.climb(lambda rung, best=best: 0.9 if rung <= best else 1.1, 0) == best


@pytest.mark.parametrize("feeds", [[], SAMPLES[:7], SAMPLES[:2] * 8])
def test_too_few_different_samples_are_refused(feeds):
    with pytest.raises(UsageError, match="at least 8"):
        changed(branches(), Quantize(max_error=0.05), feeds)


def test_options():
    with pytest.raises(UsageError, match="needs an error budget"):
        changed(branches(), Quantize(), SAMPLES)
    with pytest.raises(UsageError, match="Did you mean 'logits'"):
        changed(branches(), Quantize(max_error=0.1, outputs=("logit",)), SAMPLES)
    run = changed(
        branches(), 'quantize(exclude=["lo*"], metric="kl")', iter(SAMPLES), max_error=0.01
    )
    assert methods_of(run) == {"loud": None, "quiet": "int8_static"}

    def largest(expected, actual):
        return np.abs(expected - actual).max()

    run = changed(branches(), Quantize(max_error=0.003, metric=largest), SAMPLES)
    assert methods_of(run) == {"loud": None, "quiet": "int8_static"}
    assert "largest" in run.notes


def test_a_model_with_only_labels_is_judged_by_agreement():
    text = "g (float[N, 64] x) => (int64[N, 1] y) { a = MatMul(x, w) y = ArgMax<axis=1>(a) }"
    run = changed(model_of(text, w=(64, 32)), Quantize(max_error=0.1), samples_of(64, 64))
    assert methods_of(run) == {"w": "int8_static"}
    assert 0 < run.result.verdict.error < 0.1


def test_a_saved_plan_gives_the_same_model_without_a_search(tmp_path, monkeypatch):
    path = tmp_path / "plan.json"
    first = changed(branches(), Quantize(max_error=0.003, save_plan=path), SAMPLES)
    monkeypatch.delattr(LayerTimer, "options")
    again = changed(branches(), Quantize(max_error=0.003, plan=path), SAMPLES)
    assert again.model.to_proto() == first.model.to_proto()
    with pytest.raises(PassError, match="over the budget"):
        changed(branches(), Quantize(max_error=1e-6, plan=path), SAMPLES)
    plan = json.loads(path.read_text())
    for change, error, message in [
        ({"methods": {"other": "int8"}}, PassError, "for another model"),
        ({"methods": {"quiet": "int3"}}, PassError, "does not suit"),
        ({"methods": []}, FileError, "not a plan"),
        ({"passes": ["convert_floats"]}, FileError, "names an edit"),
        ({"version": 2}, FileError, "newer"),
    ]:
        path.write_text(json.dumps(plan | change))
        with pytest.raises(error, match=message):
            changed(branches(), Quantize(max_error=0.1, plan=path), SAMPLES)


def test_the_report_draws_plans_and_layers(tmp_path):
    result = changed(branches(), Quantize(max_error=0.003), SAMPLES).result
    onnxpass.Report().save(tmp_path / "report.html", result)
    page, record = (tmp_path / "report.html").read_text(), result.records["quantize"]
    assert page.count('<g class="plan') == len(record["attempts"]) > 1
    assert page.count('class="sensitivity"') == 2
    assert "too sensitive for the budget" in page
    json.dumps(result.to_json(), allow_nan=False)
