"""Each method on each form of layer, by value. Saved plans pick the method, so nothing is timed."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from onnxpass import DType, PassError
from onnxpass_passes.precision import Quantize, rounding
from quantizing import changed, error_of, model_of, outputs_of, samples_of

INT8 = ["int8", "int8_balanced", "int8_rotated"]
STATIC = ["int8_static", "int8_rotated_static"]
SETTINGS = {
    **dict.fromkeys([*INT8, *STATIC], ("speed", "onnxruntime")),
    **dict.fromkeys(["qdq", "qdq_balanced"], ("speed", "onnx")),
    **dict.fromkeys(["int16_weights", "int8_weights", "int4_weights"], ("size", "onnxruntime")),
}
DENSE = "g (float[N, S, 64] x) => (float[N, S, 32] y) { p = MatMul(x, w) y = Add(p, b) }"


@pytest.fixture
def quantized(tmp_path):
    def quantized(model, method, samples, layers=("w",), target=None, portable=True):
        goal, usual = SETTINGS[method]
        plan = {"goal": goal, "target": target or usual, "portable": portable, "passes": []}
        path = tmp_path / "plan.json"
        path.write_text(json.dumps({**plan, "methods": dict.fromkeys(layers, method)}))
        return changed(model, Quantize(max_error=1, plan=path), samples).model

    return quantized


def weights_of(model):
    scopes = model.graph.scopes()
    return [v.constant for scope in scopes for v in scope.initializers if v.constant.size >= 256]


def conv(attributes, x="N, 16, H, W", y="N, 8, A, B"):
    return f"g (float[{x}] x) => (float[{y}] y) {{ y = Conv<{attributes}>(x, w, b) }}"


FORMS = {
    "matmul": (DENSE, (64, 32), (2, 5, 64)),
    "vector": ("g (float[64] x) => (float[32] y) { y = MatMul(x, w) }", (64, 32), (64,)),
    "gemm": ("g (float[N, 64] x) => (float[N, 32] y) { y = Gemm<transB=1>(x, w, b) }", (32, 64), (6, 64)),
    "residual": ("g (float[N, 32] x) => (float[N, 32] y) { y = Gemm(x, w, x) }", (32, 32), (6, 32)),
    "relu": ("g (float[N, 64] x) => (float[N, 32] y) { r = Relu(x) y = MatMul(r, w) }", (64, 32), (6, 64)),
    "padded": (conv("pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2]"), (8, 16, 3, 2), (2, 16, 7, 6)),
    "unpadded": (conv("strides=[2, 3]", "1, 16, 8, 9", "1, 8, 3, 3"), (8, 16, 3, 3), (1, 16, 8, 9)),
    "pointwise": (conv("strides=[2, 2], pads=[1, 1, 0, 0]", "2, 64, H, W", "2, 8, A, B"), (8, 64, 1, 1), (2, 64, 5, 6)),
    "same_upper": (conv('auto_pad="SAME_UPPER"'), (8, 16, 2, 4), (2, 16, 5, 6)),
    "same_lower": (conv('auto_pad="SAME_LOWER", strides=[2, 2]', "N, 16, 6, 7"), (8, 16, 3, 4), (2, 16, 6, 7)),
    "1d": (conv("pads=[2, 2]", "N, 16, L", "N, 8, L"), (8, 16, 5), (3, 16, 9)),
    "3d": (conv("group=1", "N, 16, 3, 3, 3", "N, 8, 2, 2, 2"), (8, 16, 2, 2, 2), (2, 16, 3, 3, 3)),
}  # fmt: skip


def form(name, opset=18):
    text, weight, shape = FORMS[name]
    return model_of(text, opset, w=weight, b=8 if len(weight) > 2 else 32), shape


@pytest.mark.parametrize(
    "method", ["int8", "int8_rotated", "int8_static", "qdq_balanced", "int8_weights"]
)
@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_product(quantized, name, method):
    model, shape = form(name)
    result = quantized(model, method, samples_of(*shape))
    assert any(weight.dtype is DType.INT8 for weight in weights_of(result))
    limit = 0.09 if method in ("int8_static", "qdq_balanced") else 0.02
    assert 1e-4 < error_of(model, result, samples_of(*shape, seed=2)) < limit


@pytest.mark.parametrize("method", INT8)
@pytest.mark.parametrize("name", ["matmul", "padded"])
def test_a_row_depends_on_nothing_else_and_is_never_clipped(quantized, name, method):
    model, shape = form(name, opset=11)
    result = quantized(model, method, samples_of(*shape))
    x = samples_of(*shape, seed=2)[0]["x"]
    x[0] *= 1000
    whole, alone, none = outputs_of(result, [{"x": x}, {"x": x[1:]}, {"x": x[:0]}])
    np.testing.assert_allclose(whole[1:], alone, atol=1e-6)
    assert none.shape == (0, *whole.shape[1:])
    assert error_of(model, result, [{"x": x}, {"x": 0 * x}]) < 0.03


@pytest.mark.parametrize(
    ("name", "method"), [*(("matmul", method) for method in STATIC), ("padded", "int8_static")]
)
def test_a_fixed_range_clips_a_far_larger_row_and_no_other(quantized, name, method):
    model, shape = form(name, opset=11)
    result = quantized(model, method, samples_of(*shape, count=24))
    x = samples_of(*shape, seed=2)[0]["x"]
    x[0] *= 10
    whole, alone, none = outputs_of(result, [{"x": x}, {"x": x[1:]}, {"x": x[:0]}])
    np.testing.assert_allclose(whole[1:], alone, atol=1e-6)
    assert none.shape == (0, *whole.shape[1:])
    assert error_of(model, result, [{"x": x[1:]}]) < 0.03 < error_of(model, result, [{"x": x[:1]}])


def test_a_conv_with_a_computed_bias_has_no_static_form(quantized):
    text = """g (float[N, 8, 5, 5] x) => (float[N, 8, 3, 3] y) <int64[3] axes = {0, 2, 3}> {
        b = ReduceMean<keepdims=0>(x, axes)  y = Conv(x, w, b) }"""
    with pytest.raises(PassError, match="does not suit"):
        quantized(model_of(text, w=(8, 8, 3, 3)), "int8_static", samples_of(2, 8, 5, 5))


@pytest.mark.parametrize("method", ["int8_static", "qdq"])
def test_a_bias_that_dwarfs_its_weights_does_not_overflow(quantized, method):
    weights = np.random.default_rng(0).normal(0, 0.1, (8, 16, 3, 3)).astype("f")
    weights[0] *= 1e-9
    model, samples = (
        model_of(conv("group=1"), w=weights, b=np.ones(8, "f")),
        samples_of(2, 16, 6, 6),
    )
    [y] = outputs_of(quantized(model, method, samples), samples[:1])
    np.testing.assert_allclose(y[:, 0], 1, atol=0.05)


RESIDUAL = """g (float[N, 8, 6, 6] x) => (float[N, 8, 6, 6] y) {
    a = Conv<pads=[1, 1, 1, 1]>(x, u)  r = Relu(a)  c = Conv<pads=[1, 1, 1, 1]>(r, v)
    s = Add(c, x)  t = Relu(s)  d = Conv<pads=[1, 1, 1, 1]>(t, w)  y = Mul(d, t) }"""


@pytest.mark.parametrize("method", ["int8_static", "qdq"])
@pytest.mark.parametrize(("layers", "sums"), [("uvw", 1), ("vw", 0), ("uv", 0)])
def test_a_residual_sum_stays_in_8_bits_between_quantized_convs(
    quantized, tmp_path, method, layers, sums
):
    model = model_of(RESIDUAL, **dict.fromkeys("uvw", (8, 8, 3, 3)))
    result = quantized(model, method, samples_of(4, 8, 6, 6, count=24), layers)
    assert error_of(model, result, samples_of(4, 8, 6, 6, seed=2)) < 0.06
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    ort.InferenceSession(result.to_proto().SerializeToString(), options)
    kernels = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert (kernels.count("QLinearConv"), kernels.count("QLinearAdd")) == (len(layers), sums)


@pytest.mark.parametrize("channels", [3, 16])
def test_a_static_conv_does_not_saturate_on_a_bright_input(quantized, channels):
    """Only a CPU without VNNI can fail the comparison of values."""
    weights = np.random.default_rng(0).uniform(-0.2, 1, (16, channels, 3, 3)).astype("f")
    model = model_of(conv("group=1", f"N, {channels}, 3, 3", "N, 16, 1, 1"), w=weights, b=16)
    brightest = {"x": np.full((1, channels, 3, 3), 1.1, "f")}
    samples = [{"x": np.abs(feeds["x"]).clip(0.9, 1)} for feeds in samples_of(1, channels, 3, 3)]
    result = quantized(model, "int8_static", samples)
    [rounded] = [w.array.astype(int) for w in weights_of(result)]
    rows = rounded.transpose(0, 2, 3, 1).reshape(16, -1)
    assert 255 * np.abs(rows[:, :-1:2] + rows[:, 1::2]).max() < 2**15
    np.testing.assert_allclose(*(outputs_of(m, [brightest]) for m in (result, model)), rtol=0.03)


def test_balancing_and_rotating_tame_outliers(quantized):
    model, samples = model_of(DENSE, w=(64, 32), b=32), samples_of(4, 16, 64, count=16)
    for feeds in samples:
        feeds["x"][..., 3] *= 30
    errors = [error_of(model, quantized(model, m, samples[:12]), samples[12:]) for m in INT8]
    assert errors[0] > 1.2 * errors[1] > 1.4 * errors[2]


@pytest.mark.parametrize(("name", "method"), [("matmul", "int8"), ("padded", "int8_rotated")])
def test_no_pair_of_products_overflows_16_bits(quantized, name, method):
    model, shape = form(name)
    for portable in (True, False):
        result = quantized(model, method, samples_of(*shape), portable=portable)
        [weight] = [w.array.astype(int) for w in weights_of(result) if w.dtype is DType.INT8]
        assert (255 * np.abs(weight[::2] + weight[1::2]).max() < 2**15) == portable


def test_qdq_is_standard_and_has_7_bit_weights(quantized):
    model, shape = form("padded", opset=11)
    result = quantized(model, "qdq", samples_of(*shape))
    assert result.op_counts() == {"Conv": 1, "QuantizeLinear": 2, "DequantizeLinear": 4}
    assert np.abs(weights_of(result)[0].array).max() == 63


def test_error_feedback_beats_plain_rounding():
    random = np.random.default_rng(0)
    x = random.normal(size=(2000, 4)) @ random.normal(size=(4, 70)) + random.normal(
        0, 0.1, (2000, 70)
    )
    matrix, scales = random.normal(0, 9, (70, 20)).astype("f"), np.ones(20, "f")
    errors = [
        np.std(x @ (matrix - rounding.round_weights(matrix, scales, moments, -127, 127)))
        for moments in (None, rounding.Moments([x.T @ x / len(x)], len(x), 20))
    ]
    assert errors[1] < errors[0] / 2


@pytest.mark.parametrize("target", ["onnxruntime", "onnx"])
@pytest.mark.parametrize(("bits", "limit"), [(16, 4e-5), (8, 0.01), (4, 0.13)])
def test_stored_weights(quantized, bits, limit, target):
    random = np.random.default_rng(0)
    table = model_of("g (int64[N] x) => (float[N, 64] y) { y = Gather(w, x) }", 21, w=(50, 64))
    cases = [(table, [{"x": random.integers(-50, 50, 9)} for _ in range(8)])]
    cases += [(m, samples_of(*shape)) for m, shape in (form("matmul", 21), form("gemm", 21))]
    for model, samples in cases:
        result = quantized(model, f"int{bits}_weights", samples, target=target)
        assert limit / 4 < error_of(model, result, samples) < limit
        assert max(w.nbytes for w in weights_of(result)) <= weights_of(model)[0].size * bits / 8
        assert target == "onnxruntime" or not any(node.domain for node in result.walk())


@pytest.mark.parametrize("method", ["int8_rotated", "int8_static", "int8_weights"])
def test_a_shared_weight_is_stored_once(quantized, method):
    text = (
        "g (float[N, 48] x) => (float[N, 48] y) { a = MatMul(x, w) t = Tanh(a) y = MatMul(t, w) }"
    )
    model, samples = model_of(text, w=(48, 48)), samples_of(4, 48)
    result = quantized(model, method, samples)
    assert [w.dtype for w in weights_of(result) if w.shape == (48, 48)] == [DType.INT8]
    assert error_of(model, result, samples) < 0.03


SUBGRAPHS = {
    "if": """g (float[4, 32] x) => (float[4, 32] y) <float zero = {0.3}> {
        m = ReduceMean<keepdims=0>(x)  c = Greater(m, zero)
        y = If(c) <then_branch = t () => (float[4, 32] a) { h = Tanh(x) a = MatMul(h, w) },
                   else_branch = e () => (float[4, 32] n) { n = Neg(x) }> }""",
    "loop": """g (float[4, 32] x) => (float[3, 4, 32] y) <int64 n = {3}> {
        last, y = Loop(n, "", x) <body = l (int64 i, bool c, float[4, 32] s) => (bool d, float[4, 32] t, float[4, 32] o) {
            d = Identity(c)  p = MatMul(s, w)  t = Add(p, x)  o = Tanh(t) }> }""",
    "scan_in_loop": """g (float[4, 32] x) => (float[4, 32] y) <int64 n = {2}> {
        y = Loop(n, "", x) <body = l (int64 i, bool c, float[4, 32] s) => (bool d, float[4, 32] t) {
            d = Identity(c)
            t = Scan(s) <num_scan_inputs=1, scan_output_axes=[0], body = b (float[32] r) => (float[32] o) { o = MatMul(r, w) }> }> }""",
}


@pytest.mark.parametrize("name", SUBGRAPHS)
def test_layers_in_subgraphs_are_calibrated(quantized, name):
    model, samples = model_of(SUBGRAPHS[name], w=(32, 32)), samples_of(4, 32, count=24)
    result = quantized(model, "int8_rotated", samples)
    assert result.op_counts()["com.microsoft.MatMulIntegerToFloat"] == 1
    assert 0 < error_of(model, result, samples) < 0.03
    smallest = changed(model, Quantize(max_error=0.05, goal="size"), samples).model
    assert [weight.dtype for weight in weights_of(smallest)] == [DType.INT8]
