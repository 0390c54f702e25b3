"""Each speed rule by itself, and the cases at the edge of what the passes may do."""

import numpy as np
import pytest

import onnxpass
from generated_checks import right_or_refused
from networks import LOWEST, attention, rotary, weights
from onnxpass import Builder, DType, Model
from onnxpass.testing import assert_rewrites, assert_unchanged
from onnxpass_passes.common.exactness import RoundingRule
from onnxpass_passes.speed.candidates import CANDIDATES
from rule_cases import build

RULES = {rule.name: rule for item in CANDIDATES for rule in getattr(item, "rules", ())}

IMAGE, TOKENS = "float[N,8,3,3] x", "float[N,M,4] x"
BETWEEN = "a = Conv(x, W(8, 8, 1, 1)) r = Relu(a) m = %s y = Conv(m, W(2, 8, 1, 1))"
EXAMPLES = {
    "fuse_fast_gelu": (
        TOKENS,
        "p = Pow(x, $3) c = Mul(p, $0.044715) a = Add(x, c) s = Mul($0.7978846, a) t = Tanh(s) o = Add(t, $1) h = Mul(x, $0.5) y = Mul(h, o)",
    ),
    "divide_by_root_mean_square": (
        TOKENS,
        "p = Pow(x, $2) v = ReduceMean(p, [-1]) e = Add(v, $1e-5) s = Sqrt(e) r = Reciprocal(s) y = Mul(x, r)",
    ),
    "factor_out_gated_residual": (
        IMAGE,
        "p = GlobalAveragePool(x) g = Sigmoid(p) m = Mul(x, g) y = Add(x, m)",
    ),
    "lift_convolution": (TOKENS.replace("M,4", "4,T"), "y = Conv(x, W(2, 4, 3))"),
    "keep_lifted": ("float[N,4,1,T] x", "s = Squeeze(x, [-2]) y = Mul(s, W(4, 1))"),
    "use_winograd": ("float[1,128,6] x", "y = Conv(x, W(128, 128, 3))"),
    "conv_transpose_to_depth_to_space": (
        IMAGE,
        "y = ConvTranspose<strides=[2,2]>(x, W(8, 3, 2, 2))",
    ),
    "activate_before_spreading": (IMAGE, "d = DepthToSpace<blocksize=2>(x) y = Tanh(d)"),
    "convolve_before_spreading": (
        IMAGE,
        "d = DepthToSpace<blocksize=2>(x) y = Conv(d, W(1, 2, 1, 1))",
    ),
    "scaling_as_convolution": (IMAGE, BETWEEN % "Mul(r, W(8, 1, 1))"),
    "activation_after_convolution": (IMAGE, BETWEEN % "LeakyRelu(r)"),
    "push_gather_up": (TOKENS, "m = MatMul(x, W(4, 3)) y = Gather<axis=-2>(m, #-1)"),
    "push_slice_up": (TOKENS, "m = MatMul(x, W(4, 3)) y = Slice(m, [1], [3], [-2])"),
    "fuse_runtime_rotary_embedding": lambda: rotary(opset=17),
    "share_key_value_heads": lambda: attention(groups=2, opset=17),
    "fuse_multi_head_attention": lambda: attention(opset=17),
    "merge_sibling_products": (TOKENS, "y = MatMul(x, W(4, 3)) z = MatMul(x, W(4, 2))"),
}


@pytest.mark.parametrize("name", RULES)
def test_each_rule_fires_by_itself(name):
    example = EXAMPLES[name]
    assert_rewrites(RULES[name], example() if callable(example) else build(*example))


def test_every_rule_that_rounds_otherwise_asks_whether_it_may():
    assert {name for name, rule in RULES.items() if not isinstance(rule, RoundingRule)} == {
        # These only move nodes.
        *("activate_before_spreading", "keep_lifted", "push_gather_up", "push_slice_up"),
        "activation_after_convolution",  # It multiplies by 1.
        "use_winograd",  # It asks by itself, below.
    }


def test_winograd_leaves_zeros_that_a_step_depends_on():
    assert_unchanged(
        "use_winograd", build("float[1,128,6] x", "c = Conv(x, W(128, 128, 3)) y = Sign(c)")
    )
    learned = build("float[1,128,6] x", "c = Conv(x, W(128, 128, 3), W(128)) y = Sign(c)")
    assert onnxpass.run(learned, "use_winograd", verify=False).changed


@pytest.mark.parametrize(
    ("name", "inputs", "body"),
    [
        ("upsample_last", IMAGE, "d = DepthToSpace<blocksize=2>(x) y = IsNaN(d)"),
        ("upsample_last", IMAGE, 'd = DepthToSpace<blocksize=2, mode="CRD">(x) y = Tanh(d)'),
        ("merge_projections", TOKENS, "y = MatMul(x, W(4, 3)) unused = MatMul(x, W(4, 2))"),
        (
            "push_down_slices",
            TOKENS,
            "m = MatMul(x, W(4, 4)) t = Trilu(m) y = Gather<axis=1>(t, #1)",
        ),
        (
            "push_down_slices",
            TOKENS,
            "m = MatMul(x, W(4, 4)) t = CumSum(m, #-2) y = Gather<axis=1>(t, #1)",
        ),
        ("push_down_slices", "float[N,4] x", "m = Gemm(x, W(4, 4)) y = Gather<axis=1>(m, #1)"),
    ],
    ids=[
        "no kernel for bools",
        "another order",
        "an unused sibling",
        "Trilu",
        "CumSum",
        "a weight's columns",
    ],
)
def test_near_misses(name, inputs, body):
    assert_unchanged(name, build(inputs, body))


def test_flatten_tokens_with_an_unknown_width():
    proto = build(
        "float[1,1,N] x", "h = MatMul(x, W(8, 4)) r = Relu(h) y = MatMul(r, W(4, 2))"
    ).to_proto()
    assert right_or_refused(proto, "flatten_tokens", [{"x": weights()(1, 1, 8)}]) == "right"


def test_flatten_tokens_with_axes_that_are_computed():
    proto = build(TOKENS, "h = MatMul(x, W(4, 3)) a = Add([1], [1]) y = ReduceMax(h, a)").to_proto()
    assert right_or_refused(proto, "flatten_tokens", [{"x": weights()(2, 3, 4)}]) == "right"


def masked_layer(head, *, projects=True):
    """One masked attention and a dense layer. `head` gets the builder, their result and the mask."""
    model, w = Model(17), weights()
    b = Builder(model)
    x = b.input("x", "float32", ["B", "S", 8])
    real = b.Cast(b.input("mask", "int64", ["B", "S"]), to=DType.FLOAT32)

    def heads(perm):
        return b.Transpose(
            b.Reshape(b.MatMul(x, w(8, 8)) if projects else b.Tanh(x), [0, 0, 2, 4]), perm=perm
        )

    bias = b.Unsqueeze(b.Mul(b.Sub(1.0, real), LOWEST), axes=[1, 2])
    shares = b.Softmax(b.Add(b.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), bias), axis=3)
    mixed = b.Transpose(b.MatMul(shares, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    b.output(
        head(b, b.MatMul(b.Reshape(mixed, [0, 0, 8]), w(8, 8)), b.Unsqueeze(real, axes=[2])), "y"
    )
    return model.to_proto()


@pytest.mark.parametrize("projects", [True, False])
@pytest.mark.parametrize(
    "head",
    [
        lambda b, hidden, gate: b.Slice(hidden, [1], [2], [-2]),
        lambda b, hidden, gate: b.Gather(hidden, [1, -1], axis=-2),
        lambda b, hidden, gate: b.Mul(hidden, gate),
    ],
    ids=["Slice", "Gather", "gate"],
)
def test_skip_padding_with_a_negative_axis_and_with_a_row_that_needs_no_token(head, projects):
    feeds = {"x": weights()(3, 4, 8), "mask": np.int64([[1, 1, 1, 1], [0, 0, 1, 1], [0, 0, 0, 0]])}
    assert (
        right_or_refused(masked_layer(head, projects=projects), "skip_padding", [feeds]) == "right"
    )
