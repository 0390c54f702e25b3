"""Each workaround, in the runtime that needs it."""

import numpy as np
import pytest

import onnxpass
from onnxpass import RunError, Runner, Runtime, Target, backend_version
from onnxpass.testing import assert_rewrites, assert_unchanged, parse_model
from onnxpass_passes.targets import workarounds
from real_runtimes import needs

MASK = """g (float[1, 4] mask) => (float[1, 4] y)
<float one = {1}, float low = {-3.4028235e38}, float[4] table = {1.1, 2.1, 3.1, 4.1}> {
    off = Sub(one, mask)  m = Mul(off, low)  y = Add(table, m) }"""
GELU = """g (float[1, 4, 8] x) => (float[1, 4, 8] y)
<float half = {0.5}, float one = {1}, float c = {0.044715}, float s = {0.7978846}> {
    q = Mul(x, x)  p = Mul(x, q)  k = Mul(c, p)  u = Add(x, k)  v = Mul(s, u)  t = Tanh(v)
    w = Add(one, t)  gate = Mul(half, w)  y = Mul(x, gate) }"""
POOL = """g (float[1, 2, 5, 5] x) => (float[1, 2, H, W] y) {
    y = AveragePool<kernel_shape = [3, 3], pads = [1, 0, 2, 1], count_include_pad = 1>(x) }"""
BACKWARDS = """g (float[3, 1, 2] x) => (float[3, 1, 1, 1] y, float[1, 1, 1] h)
<float[1, 4, 2] w = {1, -1, 0.5, 2, -2, 1, 1, 0.3}, float[1, 4, 1] r = {1, 0.5, -1, 2}> {
    y, h = LSTM<hidden_size = 1, direction = "reverse">(x, w, r) }"""
NAMELESS = "g (float[?, 4] x) => (float[?, 4] y) { y = Relu(x) }"
STALE = "g (float[N, 4] x) => (float[N, 4] y) <float[1, 5] h> { h = Relu(x)  y = Neg(h) }"
UNSQUEEZE = (
    "g (float[2, 3] x) => (float[2, 1, 1, 3] y) <int64[2] a = {1, 2}> { y = Unsqueeze(x, a) }"
)
CLIP = """g (int32[1, 4] x) => (float[1, 4] y) <int32 low = {-1}, int32 high = {2}> {
    c = Clip(x, low, high)  y = Cast<to = 1>(c) }"""
WRAP = """g (float[1, 2, 4, 5] x) => (float[1, 2, 4, 9] y) <int64[8] p = {0, 0, 0, 2, 0, 0, 0, 2}> {
    y = Pad<mode = "wrap">(x, p) }"""
REFLECT = """g (float[1, 8] x) => (float[1, 11] y) <int64[4] p = {0, 0, 0, 3}> {
    y = Pad<mode = "reflect">(x, p) }"""
RMS = "g (float[1, 2, 4] x) => (float[1, 2, 4] y) <float[4] s = {1, 2, 3, 4}> { y = RMSNormalization(x, s) }"
ATTENTION = "g (float[1, 2, 3, 4] q, float[1, 2, 3, 4] k, float[1, 2, 3, 4] v) => (float[1, 2, 3, 4] y) { y = Attention(q, k, v) }"
CAUSAL = """g (float[1, 2, 2, 2] x) => (float[1, 2, 2, 2] y) <bool[2, 2] seen = {1, 0, 1, 1}, float low = {-9}> {
    y = Where(seen, x, low) }"""
FEEDS = {MASK: {"mask": np.array([[1, 1, 0, 0]], np.float32)}}


def case(backend, name, text, opset=17, version=""):
    return pytest.param(backend, text, opset, version, id=f"{backend}-{name}", marks=needs(backend))


def is_right(model, backend, feeds, expected):
    try:
        actual = Runner(model, Runtime(threads=1, backend=backend)).run(feeds)
    except RunError:
        return False
    return all(
        actual[name].shape == array.shape and np.allclose(actual[name], array, 1e-3, 1e-5)
        for name, array in expected.items()
    )


@pytest.mark.parametrize(
    ("backend", "text", "opset", "version"),
    [
        case("openvino", "mask", MASK),
        case("openvino", "wrap", WRAP, 19),
        case("opencv", "gelu", GELU),
        case("opencv", "attention", ATTENTION, 23, version="4."),
        case("opencv", "pool", POOL, version="4."),
        case("opencv", "backwards", BACKWARDS, version="4."),
        case("opencv", "unsqueeze", UNSQUEEZE, version="4."),
        case("opencv", "bools", CAUSAL, version="4."),
        case("opencv", "clip", CLIP, version="4."),
        case("opencv", "reflect", REFLECT, version="4."),
        case("opencv", "rms", RMS, 23, version="4."),
        case("tract", "backwards", BACKWARDS),
        case("tract", "nameless", NAMELESS),
        case("tract", "stale", STALE),
        case("tract", "wrap", WRAP, 19),
    ],
)
@pytest.mark.filterwarnings("ignore:the model was loaded with a fault")
def test_what_a_runtime_gets_wrong_comes_right(backend, text, opset, version):
    if not backend_version(backend).startswith(version):
        pytest.skip(f"it concerns version {version}x")
    model = parse_model(text, opset=opset)
    feeds = FEEDS.get(text) or Runner(model).usable_feeds()[0]
    expected = Runner(model).run(feeds)
    was_right = is_right(model, backend, feeds, expected)
    result = onnxpass.run(
        model, f'optimize(target="{backend}")', feeds=feeds, require_verified=True
    )
    assert is_right(model, backend, feeds, expected)
    assert not [note for note in result.notes if "now rewritten" in note]  # It was known before.
    if was_right:
        pytest.xfail(f"this version of {backend} needs no workaround")


@pytest.mark.parametrize(
    ("rule", "text", "ops"),
    [
        (workarounds.shield_mask_product, MASK, ["Sub", "Min", "Mul", "Add"]),
        (workarounds.store_bools_as_floats, CAUSAL, ["Cast", "Where"]),
        (workarounds.pad_before_pool, POOL, ["Pad", "AveragePool"]),
        (workarounds.reverse_by_slices, BACKWARDS, ["Slice", "LSTM", "Slice"]),
        (
            workarounds.tanh_as_sigmoid,
            "g (float[N] x) => (float[N] y) <float one = {1}> { t = Tanh(x)  y = Add(t, one) }",
            ["Mul", "Sigmoid", "Mul"],
        ),
    ],
)
def test_a_workaround_keeps_the_values(rule, text, ops):
    assert_rewrites(rule, text, ops)


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        (workarounds.shield_mask_product, MASK.replace("-3.4028235e38", "-100")),
        (workarounds.pad_before_pool, POOL.replace("pad = 1", "pad = 0")),
        (workarounds.pad_before_pool, POOL.replace("pad = 1", "pad = 1, ceil_mode = 1")),
        (workarounds.reverse_by_slices, BACKWARDS.replace('"reverse"', '"forward"')),
        (workarounds.reverse_by_slices, BACKWARDS.replace("r)", 'r, "", n)').replace("] x)", "] x, int32[1] n)")),
        (workarounds.tanh_as_sigmoid, GELU.replace("one = {1}", "one = {2}")),
    ],
)  # fmt: skip
def test_a_near_miss_stays(rule, text):
    assert_unchanged(rule, text)


def test_a_target_objects_only_to_what_it_names():
    model = parse_model(GELU)
    assert [node.op_type for node in model.walk() if Target.find("opencv").objections(node)] == [
        "Add"
    ]
    assert not any(map(Target.find("openvino").objections, model.walk()))
