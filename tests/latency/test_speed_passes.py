import numpy as np
import pytest

import onnxpass
from networks import attention, encoder, rotary, tokens
from onnxpass import Runner
from onnxpass.testing import assert_rewrites, assert_unchanged
from rule_cases import assert_same_when_empty, build, case, check, table

MASKS = [
    [[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]],
    [[0, 0, 1, 1], [1, 0, 1, 0]],
    [[0, 0, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0]],
    [[1]],
    [[2, 1, 0], [-1, 0, 1]],
]


def rewritten(pipeline, model, feeds=()):
    original = Runner(model)
    assert_rewrites(pipeline, model, feeds=feeds)
    assert_same_when_empty(original, Runner(model))
    return model


def product_rows(model, feeds):
    """How many rows each product with a weight computes."""
    products = [
        n.output for n in model.walk() if n.is_op("Gemm", "MatMul") and n.operands[1].constant
    ]
    return [array.size // array.shape[-1] for array in Runner(model).fetch(feeds, products)]


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("head", ["first", "last", "masked_mean"])
@pytest.mark.parametrize("before", ["simplify", "optimize, push_down_slices"])
def test_skipping_padding_is_right_for_any_mask(head, opset, before):
    model = encoder(head, opset=opset)
    onnxpass.run(model, before, verify=False)
    rewritten("skip_padding", model, [tokens(mask) for mask in MASKS])
    assert max(product_rows(model, tokens(MASKS[0]))) == (9 if head == "last" else 7)


@pytest.mark.parametrize(
    "options", [{"head": "hidden"}, {"head": "mean"}, {"head": "first", "mask": "none"}]
)
def test_padding_that_reaches_an_output_is_not_skipped(options):
    assert_unchanged("skip_padding", encoder(**options))


def test_a_token_behind_a_weak_mask_is_still_computed():
    model = rewritten("skip_padding", encoder("first", hidden=-2.0), tokens(MASKS[0]))
    assert max(product_rows(model, tokens(MASKS[0]))) == 12


def test_the_last_layer_of_a_classifier_computes_one_row():
    model = rewritten("push_down_slices", encoder("first"))
    assert sorted(product_rows(model, tokens([[1] * 5]))) == [1] * 5 + [5] * 8


@table(
    case(
        "a range of rows",
        "float[N,M,4] x",
        "m = MatMul(x, W(4, 3)) s = Softmax(m) y = Slice(s, [1], [3], [1])",
        "Slice MatMul Softmax",
    ),
    case(
        "rows that are mixed",
        "float[N,M,4] x",
        "m = MatMul(x, W(4, 3)) s = Softmax<axis=1>(m) y = Gather<axis=1>(s, #0)",
        None,
    ),
    case(
        "all rows are needed",
        "float[N,M,4] x",
        "z = MatMul(x, W(4, 3)) y = Gather<axis=1>(z, #0)",
        None,
    ),
)
def test_push_down(inputs, body, after, opset):
    check("push_down_slices", inputs, body, after, opset)


@pytest.mark.parametrize("opset", [11, 17])
def test_flattened_tokens_make_gemms(opset):
    assert rewritten("flatten_tokens", encoder(opset=opset)).op_counts()["Gemm"] == 12


@table(
    case(
        "siblings",
        "float[N,M,4] x",
        "a = MatMul(x, W(4, 3)) y = Add(a, W(3)) z = MatMul(x, W(4, 2))",
        "MatMul Add Split",
    ),
    case(
        "a scaled product",
        "float[N,4] x",
        "y = Gemm<alpha=2.0>(x, W(4, 3)) z = MatMul(x, W(4, 2))",
        None,
    ),
)
def test_merge_projections(inputs, body, after, opset):
    check("merge_projections", inputs, body, after, opset)


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize(
    "body",
    [
        "m = MatMul(x, W(64, 72)) a = Add(m, W(72)) r = Erf(a) h = Mul(a, r) y = MatMul(h, W(72, 65))",
        "g = MatMul(x, W(64, 80)) u = MatMul(x, W(64, 80)) h = Mul(g, u) y = MatMul(h, W(80, 64))",
        "m = MatMul(x, W(64, 64)) a = Add(m, x) n = MatMul(a, W(64, 64)) y = Add(n, a)",
        "m = MatMul(x, W(64, 64)) s = Softmax<axis=-1>(m) y = MatMul(s, W(64, 64))",
    ],
    ids=["activation", "gate", "residuals", "softmax"],
)
@pytest.mark.parametrize("inputs", ["float[N,M,64] x", "float[N,64] x"])
def test_dense_layers_become_convolutions(inputs, body, opset):
    counts = rewritten("dense_as_convolution", build(inputs, body, opset)).op_counts()
    assert (counts["Conv"], counts["MatMul"] + counts["Gemm"]) == (body.count("MatMul"), 0)


@table(
    case(
        "transposed weights and one bias for all",
        "float[N,64] x",
        "y = Gemm<transB=1>(x, W(70, 64), W(1))",
        "Shape Gather Equal Where Concat Reshape Transpose Unsqueeze Conv Transpose Reshape",
    ),
    case("a scaled product", "float[N,64] x", "y = Gemm<alpha=2.0>(x, W(64, 64))", None),
    case("transposed rows", "float[64,N] x", "y = Gemm<transA=1>(x, W(64, 64))", None),
    case("too narrow to block", "float[N,8] x", "y = Gemm(x, W(8, 64))", None),
)
def test_dense_as_convolution(inputs, body, after, opset):
    check("dense_as_convolution", inputs, body, after, opset)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fuse_multi_head_attention", {}),
        ("fuse_multi_head_attention", {"guard": True, "groups": 2}),
        ("share_key_value_heads", {"groups": 2}),
        ("share_key_value_heads", {"groups": 1, "guard": True}),
    ],
)
def test_attention_is_right_for_any_mask(name, options):
    model = attention(opset=17, **options)
    feeds = Runner(model).generator.generate({"B": 3, "S": 2})
    low = np.finfo("f").min
    feeds["bias"] = np.array([[0, low], [low, low], [-np.inf, -np.inf]], "f").reshape(3, 1, 1, 2)
    rewritten(name, model, feeds)


@pytest.mark.parametrize("name", ["fuse_multi_head_attention", "share_key_value_heads"])
def test_a_softmax_over_the_queries_stays(name):
    assert_unchanged(name, attention(groups=2, axis=2))


def test_rotary_embedding():
    assert (
        rewritten("fuse_rotary_embedding", rotary(opset=17)).op_counts()[
            "com.microsoft.RotaryEmbedding"
        ]
        == 1
    )
    assert_unchanged("fuse_rotary_embedding", rotary(equal_halves=False))


RMS = "p = Pow(x, $2) v = ReduceMean(p, [-1]) e = Add(v, $%s) s = Sqrt(e) r = Reciprocal(s) y = Mul(x, r)"
GATED = "p = %s(x) g = Sigmoid(p) m = Mul(x, g) y = Add(x, m)"


@table(
    case(
        "gelu",
        "float[N,4] x",
        "p = Pow(x, $3) c = Mul(p, $0.044715) a = Add(x, c) s = Mul($0.7978846, a) t = Tanh(s) o = Add(t, $1) h = Mul(x, $0.5) y = Mul(h, o)",
        "FastGelu",
    ),
    case("rms", "float[N,4] x", RMS % 1e-5, "Pow ReduceMean Add Sqrt Div"),
    case("rms that may overflow", "float[N,4] x", RMS % 0, None),
    case(
        "gated residual",
        "float[N,4,3,3] x",
        GATED % "GlobalAveragePool",
        "GlobalAveragePool Sigmoid Add Mul",
    ),
    case("gate as large", "float[N,4,3,3] x", GATED % "Abs", None),
)
def test_runtime_idioms(inputs, body, after, opset):
    check("fuse_runtime_idioms", inputs, body, after, opset)


@table(
    case(
        "chain",
        "float[N,4,T] x",
        "a = Conv<pads=[2,1], dilations=[2], strides=[2]>(x, W(4, 4, 3)) r = Mul(a, W(4, 1)) y = Conv(r, W(2, 4, 1))",
        "Unsqueeze Unsqueeze Conv Unsqueeze Mul Unsqueeze Conv Squeeze",
    ),
    case("already 2-D", "float[N,4,3,3] x", "y = Conv(x, W(4, 4, 1, 1))", None),
)
def test_lift_convolutions(inputs, body, after, opset):
    check("lift_convolutions", inputs, body, after, opset)


BETWEEN = (
    "a = Conv(x, W(%d, 3, 1, 1)) r = Relu(a) m = %s y = Conv<pads=[1,1,1,1]>(m, W(2, %d, 3, 3))"
)


@table(
    case("shift", "float[N,3,4,4] x", BETWEEN % (8, "Add(r, $2)", 8), "Conv Relu Conv Conv"),
    case(
        "activation",
        "float[N,3,4,4] x",
        BETWEEN % (8, "LeakyRelu(r)", 8),
        "Conv Relu Conv LeakyRelu Conv",
    ),
    case("shift by column", "float[N,3,4,4] x", BETWEEN % (8, "Add(r, W(4))", 8), None),
    case("no whole blocks", "float[N,3,4,4] x", BETWEEN % (6, "Add(r, $2)", 6), None),
)
def test_keep_blocked_layout(inputs, body, after, opset):
    check("keep_blocked_layout", inputs, body, after, opset)


@table(
    case(
        "twice",
        "float[N,4,H,3] x",
        "a = ConvTranspose<strides=[2,2]>(x, W(4, 6, 2, 2), W(6)) r = Relu(a) y = ConvTranspose<strides=[2,2]>(r, W(6, 1, 2, 2), W(1))",
        "Conv Relu Conv DepthToSpace DepthToSpace",
    ),
    case(
        "windows overlap",
        "float[N,4,3,3] x",
        "y = ConvTranspose<strides=[2,2]>(x, W(4, 6, 3, 3))",
        None,
    ),
    case(
        "cropped",
        "float[N,4,3,3] x",
        "y = ConvTranspose<strides=[2,2], pads=[1,0,0,0]>(x, W(4, 6, 2, 2))",
        None,
    ),
)
def test_upsample_last(inputs, body, after, opset):
    check("upsample_last", inputs, body, after, opset)


@pytest.mark.parametrize("taps", [3, 4, 5])
@pytest.mark.parametrize("layout", ["%s", "1,%s", "%s,1"])
def test_winograd_at_any_length_and_with_values_that_are_not_finite(taps, layout):
    pads = ",".join(layout.replace("1", "0") % pad for pad in (2, 1))
    model = build(
        f"float[N,128,{layout % 'T'}] x",
        f"y = Conv<pads=[{pads}]>(x, W(130, 128, {layout % taps}), W(130))",
    )
    generator = Runner(model).generator
    feeds = [generator.generate({"T": length}) for length in (2, 5, 6, 7, 8, 13)]
    feeds[-1]["x"].reshape(-1)[5] = np.inf
    assert rewritten("use_winograd", model, feeds).op_counts()["If"] == 1


def test_winograd_leaves_a_dilated_convolution():
    assert_unchanged(
        "use_winograd", build("float[N,128,T] x", "y = Conv<dilations=[2]>(x, W(128, 128, 3))")
    )


def test_zero_padded_outputs():
    model, feeds = encoder(), tokens(MASKS[0])
    expected = Runner(model).run(feeds)["hidden"] * feeds["mask"][..., None]
    assert_rewrites(
        'zero_padded_outputs(mask="mask")', model, feeds=[tokens(mask) for mask in MASKS[:4]]
    )
    np.testing.assert_allclose(Runner(model).run(feeds)["hidden"], expected, atol=1e-5)
    assert max(product_rows(model, feeds)) == 7


def test_last_token_only():
    model, feeds = encoder(), tokens([[1] * 5] * 2)
    expected = Runner(model).run(feeds)["hidden"][:, -1:]
    assert_rewrites('last_token_only(output="hidden")', model)
    np.testing.assert_allclose(Runner(model).run(feeds)["hidden"], expected, atol=1e-5)
    assert str(model.graph.outputs[0].type) == "float32[B, 1, 16]"
    assert min(product_rows(model, feeds)) == 2
