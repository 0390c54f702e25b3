import numpy as np
import pytest

import onnxpass
from networks import attention, rotary
from onnxpass import Runner, Tolerance
from onnxpass.testing import assert_rewrites, assert_unchanged
from rule_cases import assert_fired, build, case, check, table

IMAGE = "float[N,4,6,6] x"
ROWS = "float[N,M,4] x"
NORM = "BatchNormalization(%s, W(4), W(4), W(4), P(4))"


@table(
    case(
        "batch norm after conv",
        IMAGE,
        "c = Conv(x, W(4, 4, 3, 3)) y = " + NORM % "c",
        "fold_into_layer_before: Conv",
    ),
    case(
        "after a grouped transposed conv",
        IMAGE,
        "c = ConvTranspose<group=2>(x, W(4, 2, 2, 2)) y = " + NORM % "c",
        "fold_into_layer_before: ConvTranspose",
    ),
    case(
        "batch norm before conv",
        IMAGE,
        "n = " + NORM % "x" + " y = Conv<group=2>(n, W(6, 2, 3, 3))",
        "fold_into_layers_after: Conv",
    ),
    case(
        "shift before a padded conv",
        IMAGE,
        "a = Add(x, $2) y = Conv<pads=[1,1,1,1]>(a, W(4, 4, 3, 3))",
        None,
    ),
    case(
        "scale before a padded conv",
        IMAGE,
        "m = Mul(x, $3) a = Add(m, $2) y = Conv<pads=[1,1,1,1]>(a, W(4, 4, 3, 3))",
        "fold_into_layers_after: Add Conv",
    ),
    case(
        "by channel",
        IMAGE,
        "c = Conv(x, W(4, 4, 3, 3)) m = Mul(c, W(4, 1, 1)) y = Sub(W(1, 4, 1, 1), m)",
        "fold_into_layer_before: Conv",
    ),
    case("by column", IMAGE, "c = Conv(x, W(4, 4, 3, 3)) y = Mul(c, W(4))", None),
    case("result needed elsewhere", IMAGE, "z = Conv(x, W(4, 4, 3, 3)) y = Mul(z, $2)", None),
    case(
        "through a relu",
        IMAGE,
        "c = Conv(x, W(4, 4, 3, 3)) r = Relu(c) y = Mul(r, $2)",
        "fold_into_layer_before: Conv Relu",
    ),
    case(
        "negative through a relu",
        IMAGE,
        "c = Conv(x, W(4, 4, 3, 3)) r = Relu(c) y = Mul(r, $-2)",
        None,
    ),
    case(
        "matmul",
        ROWS,
        "m = MatMul(x, W(4, 3)) a = Add(m, W(3)) y = Div(a, W(3))",
        "fold_into_layer_before: MatMul Add",
    ),
    case(
        "scalings in a row",
        ROWS,
        "a = Mul(x, $2) b = Add(a, $1) y = Mul(b, $3)",
        "merge_scalings: Mul Add",
    ),
    case("a tiny shift survives", ROWS, "a = Sub($1, x) y = Add(a, $1e-12)", None),
    case(
        "both factors of a product",
        "float[N,3,3] x, float[N,3,3] w",
        "a = Mul(x, $2) b = Mul(w, $3) y = MatMul(a, b)",
        "merge_factors_of_product: Mul MatMul",
    ),
    case(
        "gemm",
        "float[N,4] x",
        "m = MatMul(x, W(4, 3)) y = Add(W(3), m)",
        "fold_into_layer_before: Gemm",
    ),
    case(
        "computed bias",
        "float[N,4] x, float[3] w",
        "m = MatMul(x, W(4, 3)) y = Add(m, w)",
        "fuse_bias_into_gemm: Gemm",
    ),
    case(
        "bias that widens",
        "float[1,4] x, float[N,3] w",
        "m = MatMul(x, W(4, 3)) y = Add(m, w)",
        None,
    ),
    case(
        "transposed operand",
        "float[N,4] x, float[M,4] w",
        "t = Transpose(w) y = MatMul(x, t)",
        "fuse_transpose_into_gemm: Gemm",
    ),
    case(
        "pad",
        IMAGE,
        "p = Pad(x, [0, 0, 1, 2, 0, 0, 0, 1]) y = Conv<pads=[1,0,1,0]>(p, W(4, 4, 3, 3))",
        "fuse_pad: Conv",
    ),
    case(
        "pad with axes",
        IMAGE,
        "p = Pad(x, [1, 2], $0, [-1]) y = Conv(p, W(4, 4, 3, 3))",
        "fuse_pad: Conv",
    ),
    case(
        "pad with ones",
        IMAGE,
        "p = Pad(x, [0, 0, 1, 1, 0, 0, 1, 1], $1) y = Conv(p, W(4, 4, 3, 3))",
        None,
    ),
    case(
        "pad of channels",
        IMAGE,
        "p = Pad(x, [0, 1, 0, 0, 0, 0, 0, 0]) y = Conv(p, W(4, 5, 3, 3))",
        None,
    ),
    case(
        "pad before a mean",
        IMAGE,
        "p = Pad(x, [0, 0, 1, 1, 0, 0, 1, 1]) y = AveragePool<kernel_shape=[3,3]>(p)",
        "fuse_pad: AveragePool",
    ),
    case(
        "pad before a mean whose window overhangs",
        "float[N,4,1,6] x",
        "p = Pad(x, [0, 0, 0, 0, 0, 0, 1, 0]) y = AveragePool<kernel_shape=[3,3], strides=[2,2]>(p)",
        None,
    ),
    case(
        "pad before the mean of an image that may be empty",
        "float[N,4,M,6] x",
        "p = Pad(x, [0, 0, 1, 1, 0, 0, 1, 1]) y = AveragePool<kernel_shape=[2,2]>(p)",
        None,
    ),
    case(
        "pad before a maximum",
        IMAGE,
        "p = Pad(x, [0, 0, 1, 1, 0, 0, 1, 1]) y = MaxPool<kernel_shape=[3,3]>(p)",
        None,
    ),
)
def test_layers(inputs, body, after, opset):
    check("fuse", inputs, body, after, opset)


SWISH = "a = Add(x, $3) c = Clip(a, $0, $%s) m = Mul(x, c) y = Div(m, $6)"
GELU = "d = Div(x, $1.4142135) e = Erf(d) p = Add(e, $1) m = Mul(x, p) y = Mul(m, $%s)"
TANH = "p = Pow(x, $3) c = Mul(p, $%s) a = Add(x, c) s = Mul($0.7978846, a) t = Tanh(s) o = Add(t, $1) h = Mul(x, $0.5) y = Mul(h, o)"
SOFTMAX = "m = ReduceMax<keepdims=0>(x, [1]) u = Unsqueeze(m, [1]) d = Sub(x, u) e = Exp(d) s = ReduceSum(e, [%s]) y = Div(e, s)"
CENTRED = "m = ReduceMean(x, [%s]) d = Sub(x, m) p = Pow(d, $2) v = ReduceMean(p, [%s]) e = Add(v, $1e-5) s = Sqrt(e) "
TORCH_NORM = CENTRED + "n = Div(d, s) g = Mul(n, W(4)) y = Add(g, W(4))"
KERAS_NORM = (
    CENTRED
    + "r = Reciprocal(s) f = Mul(r, W(4)) a = Mul(x, f) b = Mul(m, f) c = Sub(W(4), b) y = Add(a, c)"
)
FLAX_NORM = "m = ReduceMean(x, [-1]) q = Mul(x, x) k = ReduceMean(q, [-1]) mm = Mul(m, m) w = Sub(k, mm) v = Max($0, w) e = Add(v, $1e-5) s = Sqrt(e) r = Reciprocal(s) f = Mul(r, W(1, 1, 4)) d = Sub(x, m) g = Mul(d, f) y = Add(g, W(4))"
RMS = "p = Pow(x, $%s) v = ReduceMean(p, [-1]) e = Add(v, $1e-5) s = Sqrt(e) r = Reciprocal(s) n = Mul(x, r) y = Mul(W(4), n)"


@table(
    case(
        "hard swish",
        ROWS,
        SWISH % 6,
        "fuse_hard_sigmoid fold_into_hard_sigmoid: HardSigmoid Mul",
        13,
    ),
    case(
        "hard swish as one op",
        ROWS,
        SWISH % 6,
        "fuse_hard_sigmoid fold_into_hard_sigmoid fuse_hard_swish: HardSwish",
    ),
    case("another ceiling", ROWS, SWISH % 5, None),
    case("gelu", ROWS, GELU % 0.5, "fuse_gelu: Gelu", 20),
    case("gelu before its opset", ROWS, GELU % 0.5, None, 19),
    case("nearly gelu", ROWS, GELU % 0.51, None, 20),
    case("tanh gelu", ROWS, TANH % 0.044715, "fuse_tanh_gelu: Gelu", 20),
    case("nearly tanh gelu", ROWS, TANH % 0.045, None, 20),
    case("mean", ROWS, "s = ReduceSum(x, [2]) y = Mul(s, $0.25)", "fuse_mean: ReduceMean"),
    case("not the count", ROWS, "s = ReduceSum(x, [1]) y = Mul(s, $0.25)", None),
    case("softmax", "float[N,3,4] x", SOFTMAX % 1, "keep_reduced_axes fuse_softmax: Softmax"),
    case(
        "sum over another axis",
        "float[N,3,4] x",
        SOFTMAX % 2,
        "keep_reduced_axes: ReduceMax Sub Exp ReduceSum Div",
    ),
    case(
        "layer norm of PyTorch",
        ROWS,
        TORCH_NORM % (-1, 2),
        "fuse_layer_normalization fuse_into_normalization: LayerNormalization",
    ),
    case(
        "layer norm of Keras",
        ROWS,
        KERAS_NORM % (-1, -1),
        "fuse_layer_normalization: LayerNormalization",
    ),
    case(
        "layer norm of Flax",
        ROWS,
        FLAX_NORM,
        "fuse_layer_normalization fuse_into_normalization: LayerNormalization Squeeze",
    ),
    case("norm of a middle axis", "float[N,4,4] x", TORCH_NORM % (1, 1), None),
    case("variance of another axis", "float[N,4,4] x", TORCH_NORM % (2, 1), None),
    case(
        "rms norm",
        ROWS,
        RMS % 2,
        "fuse_rms_normalization fuse_into_normalization: RMSNormalization",
        23,
    ),
    case("fourth power", ROWS, RMS % 4, None, 23),
)
def test_functions(inputs, body, after, opset):
    check("fuse", inputs, body, after, opset)


COMPARED = "u = Unsqueeze(ids, [-1]) e = Equal(u, %s) c = Cast<to=1>(e) y = MatMul(c, W(3, 5))"
ONE_HOT = "v = Cast<to=1>(%s) h = OneHot(ids, #3, v) y = MatMul(h, W(3, 5))"


@pytest.mark.parametrize(
    ("body", "rule"),
    [(COMPARED % "[0, 1, 2]", "comparison_to_gather"), (ONE_HOT % "[0, 1]", "one_hot_to_gather")],
)
def test_a_one_hot_product_is_a_lookup_for_any_id(body, rule):
    model = assert_rewrites(
        "optimize", build("int64[N] ids", body), feeds={"ids": np.arange(-6, 6)}
    )
    assert_fired(model, rule)
    assert "MatMul" not in model.op_counts()


@pytest.mark.parametrize("body", [COMPARED % "[0, 2, 1]", ONE_HOT % "[1, 2]"])
def test_other_products_are_not_lookups(body):
    model = build("int64[N] ids", body)
    onnxpass.run(model, "fold_constants")
    assert_unchanged("fuse_tables", model)


@table(
    case(
        "into the table",
        "int64[N,M] ids",
        "g = Gather(W(9, 4), ids) a = Add(g, W(1, 1, 4)) t = Tanh(a) y = Mul(a, t)",
        "fold_into_table: Gather",
    ),
    case(
        "differs by position",
        "int64[N,3] ids",
        "g = Gather(W(9, 4), ids) y = Add(g, W(3, 4))",
        None,
    ),
    case("lookup needed as it is", "int64[N] ids", "z = Gather(W(9, 4), ids) y = Tanh(z)", None),
)
def test_tables(inputs, body, after, opset):
    check("fuse_tables", inputs, body, after, opset)


def test_rotary_embedding():
    model = assert_rewrites("optimize(opset=23)", rotary())
    assert_fired(model, "fuse_rotary_embedding")
    assert model.op_counts()["RotaryEmbedding"] == 1


def test_a_rotation_whose_halves_have_other_angles_stays():
    assert_unchanged("fuse_attention", rotary(equal_halves=False))


@pytest.mark.filterwarnings("ignore:attention was fused")
@pytest.mark.parametrize(
    "options", [{}, {"groups": 2}, {"guard": True}, {"guard": True, "groups": 2}]
)
@pytest.mark.parametrize("hidden", [-1e4, np.finfo("f").min, -np.inf, np.nan])
def test_attention_treats_a_row_that_is_all_masked_as_softmax_does(options, hidden):
    model = attention(**options)
    original = Runner(model)
    assert_rewrites("optimize(opset=23)", model)
    assert_fired(model, "fuse_attention")
    assert model.op_counts()["Attention"] == 1
    assert "Expand" not in {n.op_type for n in model.walk() if n.output.rank == 5}
    feeds = original.generator.generate({"B": 2, "S": 3})
    feeds["bias"] = np.array([[0, 0, hidden], [hidden] * 3], "f").reshape(2, 1, 1, 3)
    assert (
        Tolerance(1e-2).compare(original.run(feeds)["y"], Runner(model).run(feeds)["y"]).problem
        is None
    )


def test_attention_on_no_tokens_is_not_fused():
    assert_unchanged("fuse_attention", attention(length=0))


def test_a_softmax_over_the_queries_is_no_attention():
    assert_unchanged("fuse_attention", attention(axis=2))
