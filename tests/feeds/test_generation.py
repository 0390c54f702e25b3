"""Generated feeds, and the variations that look for trouble."""

import numpy as np
import pytest

import onnxpass
from node_cases import runnable_cases
from onnxpass import RunError, Runner, Runtime
from protos import parse


def runner(text, opset=18):
    return Runner(onnxpass.load(parse(text, opset)), Runtime(threads=1))


def generated_and_varied(model):
    """Each of them has to run."""
    feeds = model.generator.generate()
    every = [feeds, *model.generator.variations(feeds)]
    for each in every:
        model.run(each)
    assert len(every) <= 5
    return every


def explored(model, feeds=None):
    return list(model.generator.explorations(feeds or model.generator.generate()))


def is_binary(array):
    return set(np.unique(array)) <= {0, 1}


def test_onnx_node_tests_with_indices_axes_or_shapes_get_feeds_that_run():
    seen, unusable = set(), []
    for case in runnable_cases():
        ops = tuple(node.op_type for node in case.model.graph.node)
        kinds = tuple(v.dtype.kind for v in case.feeds.values() if isinstance(v, np.ndarray))
        if len(ops) == 1 and "i" in kinds and (ops, kinds) not in seen:
            seen.add((ops, kinds))
            model = Runner(onnxpass.load(case.model), Runtime(threads=1))
            try:
                generated_and_varied(model)
            except RunError:
                unusable.append(case.name)
    assert len(seen) > 50
    assert unusable == []


def test_ids_fit_the_smallest_table_after_their_offset():
    model = runner("""g (int64[B, S] a, float[50, 2] small, float[99, 2] large) => (float[B, S, 2] y) <int64 two = {2}>
      { moved = Add(a, two)  p = Gather(small, moved)  q = Gather(large, a)  y = Add(p, q) }""")
    assert max(feeds["a"].max() for feeds in generated_and_varied(model)) == 47


def test_ids_held_in_floats_are_followed_into_a_function():
    model = runner("""<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
      g (float[B, S] a, float[3, 2] table) => (float[B, S, 2] y) { y = local.Embed(table, a) }
      <domain: "local", opset_import: ["" : 18]>
      Embed (t, x) => (y) { i = Cast<to = 7>(x)  y = Gather(t, i) }""")
    assert {n for feeds in generated_and_varied(model) for n in feeds["a"].flat} == {0, 1, 2}


@pytest.mark.parametrize(
    ("dtype", "body"),
    [
        ("int64", "f = Cast<to = 1>(a)  r = Sub(one, f)  b = Mul(r, fill)  y = Add(x, b)"),
        ("float", "r = Sub(one, a)  b = Mul(r, fill)  y = Add(x, b)"),
        ("int32", "keep = Cast<to = 9>(a)  y = Where(keep, x, fill)"),
        ("int64", "f = Cast<to = 1>(a)  y = Mul(x, f)"),
        ("bool", "y = Where(a, x, fill)"),
    ],
)
def test_a_mask_is_known_by_its_use(dtype, body):
    model = runner(
        f"g (float[B, S] x, {dtype}[B, S] a) => (float[B, S] y) <float one = {{1}}, float fill = {{-1e4}}> {{ {body} }}"
    )
    plain, uneven, *others = (feeds["a"].astype(int) for feeds in generated_and_varied(model))
    assert plain.tolist() == [[1] * 7, [1] * 6 + [0]]
    assert uneven.tolist() == [[0, 0, 1, 1, 1, 0, 1], [1, 1, 1, 0, 1, 1, 0]]
    assert all(map(is_binary, others))


@pytest.mark.parametrize(
    "body",
    [
        "y = Relu(masked_audio)",
        "z = Equal(masked_audio, zero)  t = Tanh(masked_audio)  y = Where(z, zero, t)",
    ],
)
def test_a_name_does_not_make_a_float_input_a_mask(body):
    model = runner(
        f"g (float[2, 9] masked_audio) => (float[2, 9] y) <float zero = {{0}}> {{ {body} }}"
    )
    assert not is_binary(model.generator.generate()["masked_audio"])


def test_lengths_fit_the_range_that_they_are_compared_with():
    model = runner("""g (float[B, S] x, int64[B] a) => (bool[B, S] y) <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}>
      { shape = Shape(x)  n = Gather(shape, one)  steps = Range(zero, n, one)  column = Unsqueeze(a, last)  y = Less(steps, column) }""")
    assert [feeds["a"].tolist() for feeds in generated_and_varied(model)[:2]] == [[7, 6], [4, 6]]


def test_image_sizes_are_multiples_of_the_stride():
    model = runner("""g (float[N, 1, H, W] x) => (float[N, 1, H, W] y) <float[4] up = {1, 1, 24, 24}> {
      a = MaxPool<kernel_shape = [3, 3], strides = [8, 8], pads = [1, 1, 1, 1]>(x)
      b = AveragePool<kernel_shape = [3, 3], strides = [3, 3]>(a)
      c = Resize(b, , up)  y = Add(x, c) }""")
    assert generated_and_varied(model)[0]["x"].shape == (2, 1, 48, 72)


def test_a_signal_is_long_enough_for_its_windows():
    model = runner(
        "g (float[N, 1, T] x) => (float[N, 1, U] y) { y = MaxPool<kernel_shape = [400], strides = [160]>(x) }"
    )
    assert model.run(model.generator.generate())["y"].size


def test_axes_that_share_a_name_are_unequal_first():
    model = runner("g (float[1, side, side] x) => (float[1, side, side] y) { y = Relu(x) }")
    assert [feeds["x"].shape for feeds in model.usable_feeds()] == [(1, 7, 9), (1, 7, 7)]
    assert {feeds["x"].shape for feeds in model.usable_feeds(sizes={"side": 4})} == {(1, 4, 4)}


def test_the_limit_is_for_all_inputs_together(monkeypatch):
    model = runner("g (float[100] a, float[100] b) => (float[100] y) { y = Add(a, b) }")
    monkeypatch.setattr("onnxpass.runtime.generate.MAX_FEED_BYTES", 800)
    assert model.generator.generate()
    monkeypatch.setattr("onnxpass.runtime.generate.MAX_FEED_BYTES", 799)
    with pytest.raises(RunError, match="would take over"):
        model.usable_feeds()


def test_defaults_are_overridden_but_not_a_shape_or_the_sign_of_a_variance():
    model = runner("""g (float[2, 2] x, float[2] gain, float[2] bias, float[2] mean, float[2] spread, int64[1] flat) => (float[4] y)
      <float[2] gain = {1, -1}, float[2] bias = {0, 0}, float[2] mean = {1, 2}, float[2] spread = {1, 1}, int64[1] flat = {4}>
      { n = BatchNormalization(x, gain, bias, mean, spread)  y = Reshape(n, flat) }""")
    (feeds,) = (feeds for feeds in generated_and_varied(model) if "gain" in feeds)
    assert feeds.keys() == {"x", "gain", "bias", "mean", "spread"}
    assert feeds["bias"].all()
    assert np.isfinite(model.run(feeds)["y"]).all()


def test_floats_get_rows_of_other_scales_whole_numbers_and_zeros():
    model = runner("g (float[2, 64] x) => (float[2, 64] y) { y = Relu(x) }")
    _, scaled, whole = (feeds["x"] for feeds in generated_and_varied(model))
    assert scaled[0].std() > 20 * scaled[1].std()
    assert (whole == whole.round()).all()
    assert 0 < np.count_nonzero(whole) < whole.size


def test_a_batch_of_one_gets_a_second_row_that_selects_less():
    model = runner(
        "g (float[N, 8] x) => (int64[2, K] y) <float high = {1}> { keep = Greater(x, high)  y = NonZero(keep) }"
    )
    varied = next(model.generator.variations({"x": np.full((1, 8), 2, np.float32)}))
    assert (varied["x"] > 1).sum(axis=1).tolist() == [8, 0]


def test_integers_get_large_unless_a_size_depends_on_them():
    model = runner("""g (int64[3] key, int64[1] n) => (int64[3] y, float[K] z) <int64 buckets = {7}>
      { y = Mod(key, buckets)  square = Mul(n, n)  z = ConstantOfShape(square) }""")
    every = generated_and_varied(model)
    assert max(feeds["key"].max() for feeds in every) > 2**24
    assert max(feeds["n"].max() for feeds in every + explored(model)) < 10


def test_floats_on_which_a_size_depends_never_grow():
    model = runner(
        "g (float[1] x) => (float[K] y) { e = Exp(x)  n = Cast<to = 7>(e)  y = ConstantOfShape(n) }"
    )
    assert max(feeds["x"].max() for feeds in explored(model, {"x": np.float32([2])})) <= 2


def test_explorations_flip_flags_and_straddle_thresholds():
    model = runner("""g (bool flag, int64 rate, float[4] x) => (bool a, bool b, bool[1] c)
      <bool flag = {1}, int64 wide = {16000}, float high = {500}>
      { a = Not(flag)  b = Equal(rate, wide)  top = ReduceMax(x)  c = Greater(top, high) }""")
    early = explored(model)[:7]
    assert not early[0]["flag"]
    assert {int(feeds["rate"]) for feeds in early} == {15999, 16000, 16001}
    assert any((feeds["x"] > 500).all() for feeds in early)


def test_explorations_straddle_the_sizes_that_are_compared():
    model = runner(
        "g (float[N, 4] x) => (bool y) <int64 chunk = {4000}> { n = Size(x)  y = Greater(n, chunk) }"
    )
    assert [len(feeds["x"]) for feeds in explored(model)[:3]] == [1001, 1000, 999]


def test_explorations_try_other_trip_counts():
    model = runner("""g (int64 trips, float[2] x) => (float[2] y) { y = Loop(trips, , x)
      <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] u) { d = Identity(c)  u = Neg(v) }> }""")
    feeds = {"trips": np.array(0), "x": np.float32([1, 2])}
    assert {0, 1, 3} <= {int(each["trips"]) for each in explored(model, feeds)}
