import numpy as np
import onnx
import pytest

import onnxpass
from generated_checks import session
from onnxpass.testing import assert_rewrites, assert_unchanged, parse_model
from rule_cases import build, case, check, table

X = "float[N,M,4] x"
STATIC = "float[N,6,4] x"
NCHW = "float[N,4,6,6] x"
LAST = "l = Transpose<perm=[0,2,3,1]>(x) "
FIRST = "Transpose<perm=[0,3,1,2]>(%s) "


@table(
    case("identity", X, "a = Identity(x) y = Abs(a)", "remove_identity: Abs"),
    case("identity that names an output", X, "y = Identity(x)", None),
    case("same shape", X, "a = Reshape(x, [0, 0, 4]) y = Abs(a)", "remove_same_shape: Abs"),
    case("other shape", X, "y = Reshape(x, [0, 0, 2, 2])", None),
    case("whole slice", X, "a = Slice(x, [0], [9], [2]) y = Abs(a)", "remove_whole_slice: Abs"),
    case("reversing slice", X, "y = Slice(x, [-1], [-9], [2], [-1])", None),
    case("slice that may cut", X, "y = Slice(x, [0], [1000], [1])", None),
    case(
        "whole gather",
        X,
        "a = Gather<axis=2>(x, [0, 1, 2, 3]) y = Abs(a)",
        "remove_whole_gather: Abs",
    ),
    case("shuffling gather", X, "y = Gather<axis=2>(x, [1, 0, 2, 3])", None),
    case("empty pad", X, "a = Pad(x, [0, 0, 0, 0, 0, 0]) y = Abs(a)", "remove_empty_pad: Abs"),
    case("shifting pad", X, "y = Pad(x, [0, 0, 1, 0, 0, -1])", None),
    case("single concat", X, "a = Concat<axis=0>(x) y = Abs(a)", "remove_single_part: Abs"),
    case("dropout", X, "a = Dropout(x) y = Abs(a)", "remove_dropout: Abs"),
    case(
        "unit average pool",
        STATIC,
        "a = AveragePool<kernel_shape=[1]>(x) y = Abs(a)",
        "remove_unit_pool: Abs",
    ),
    case("strided unit pool", STATIC, "y = AveragePool<kernel_shape=[1], strides=[2]>(x)", None),
    case(
        "unit reduction",
        "float[N,1] x",
        "a = ReduceSum(x, [1]) y = Abs(a)",
        "remove_unit_reduction: Abs",
    ),
    case("unit norm", "float[N,1] x", "y = ReduceL2(x, [1])", None),
    case("max of equals", X, "a = Max(x, x) y = Abs(a)", "remove_choice_of_equals: Abs"),
    case("repeated relu", X, "a = Relu(x) y = Relu(a)", "remove_repetition: Relu"),
    case("repeated sigmoid", X, "a = Sigmoid(x) y = Sigmoid(a)", None),
    case("double negation", X, "a = Neg(x) b = Neg(a) y = Abs(b)", "remove_double_negation: Abs"),
    case("times one", X, "a = Mul($1, x) y = Abs(a)", "remove_neutral_operand: Abs"),
    case("one over", X, "y = Div($1, x)", None),
    case("plus zero before a division", X, "a = Add(x, $0) y = Reciprocal(a)", None),
    case("infinite bound", X, "a = Max(x, $-inf) y = Abs(a)", "remove_infinite_bound: Abs"),
    case("wrong infinity", X, "y = Min(x, $-inf)", None),
    case(
        "common subexpression",
        X,
        "a = Exp(x) b = Exp(x) y = Sub(a, b)",
        "merge_common_subexpression: Exp Sub",
    ),
    case("other attribute", X, "a = Elu(x) b = Elu<alpha=2.0>(x) y = Sub(a, b)", None),
)
def test_needless_nodes(inputs, body, after, opset):
    check("simplify", inputs, body, after, opset)


@table(
    case("same type", X, "a = Cast<to=1>(x) y = Abs(a)", "remove_same_type_cast: Abs"),
    case(
        "through a wider type",
        X,
        "a = Cast<to=11>(x) b = Cast<to=1>(a) y = Abs(b)",
        "merge_casts: Abs",
    ),
    case("through a narrower type", X, "a = Cast<to=10>(x) y = Cast<to=1>(a)", None),
    case(
        "int32 through int64",
        "int32[N] x",
        "a = Cast<to=7>(x) y = Cast<to=1>(a)",
        "merge_casts: Cast",
    ),
    case("int32 through float", "int32[N] x", "a = Cast<to=1>(x) y = Cast<to=7>(a)", None),
    case("signed through unsigned", "int8[N] x", "a = Cast<to=4>(x) y = Cast<to=6>(a)", None),
    case("cast like", "int32[N] x, float[N] f", "y = CastLike(x, f)", "cast_to_known_type: Cast"),
    case(
        "negated choice",
        "bool[N] c, float[N] x",
        "n = Not(c) y = Where(n, x, $2)",
        "swap_negated_choice: Where",
    ),
    case(
        "plus a negation",
        "float[N] x, float[N] w",
        "n = Neg(w) y = Add(n, x)",
        "absorb_negation: Sub",
    ),
    case("negation minus", "float[N] x, float[N] w", "n = Neg(w) y = Sub(n, x)", None),
    case("relu and clip", X, "a = Relu(x) y = Clip(a, $-1, $0.5)", "merge_clips: Clip"),
    case("disjoint clips", X, "a = Clip(x, $1, $2) y = Clip(a, $-2, $-1)", None),
)
def test_casts_and_algebra(inputs, body, after, opset):
    check("simplify", inputs, body, after, opset)


@table(
    case(
        "copied sizes",
        X,
        "s = Shape<end=2>(x) t = Concat<axis=0>(s, [2, 2]) y = Reshape(x, t)",
        "make_target_constant: Reshape",
    ),
    case(
        "exporter's view",
        X,
        "s = Shape(x) g = Gather(s, #0) u = Unsqueeze(g, [0]) t = Concat<axis=0>(u, [-1]) y = Reshape(x, t)",
        "make_target_constant: Reshape",
    ),
    case(
        "a -1 would fail on an empty batch",
        X,
        "n = Shape<end=1>(x) m = Shape<start=1, end=2>(x) k = Mul(m, [4]) t = Concat<axis=0>(n, k) y = Reshape<allowzero=1>(x, t)",
        None,
    ),
    case(
        "unrelated size",
        "float[N,4] x, float[K] w",
        "k = Shape(w) t = Concat<axis=0>(k, [-1]) y = Reshape(x, t)",
        None,
    ),
    case(
        "one size spelled twice",
        X,
        "e = Exp(x) a = Shape<end=1>(e) s = Shape(x) b = Slice(s, [0], [1]) y = Add(a, b)",
        "reuse_equal_shape_value read_sizes_at_source: Shape Add",
    ),
    case(
        "unnamed sizes", "float[?] x, float[?] w", "a = Shape(x) b = Shape(w) y = Add(a, b)", None
    ),
    case(
        "shape of a tensor that was made earlier",
        X,
        "c = Concat<axis=1>(x, x) e = Exp(c) y = Shape(e)",
        "measure_earlier: Concat Shape",
    ),
    case(
        "pick a scalar from a concat",
        "float[N] x, float[M] w",
        "a = Size(x) b = Size(w) p = Mul(a, b) u = Unsqueeze(p, [0]) z = Concat<axis=0>(u, [3]) y = Gather(z, #0)",
        "pick_from_concat: Size Size Mul Unsqueeze Concat",
    ),
    case(
        "shape of a later tensor", X, "e = Exp(x) y = Shape(e)", "read_sizes_at_source: Shape", 11
    ),
    case(
        "scalar that gets an axis",
        X,
        "s = Shape(x) g = Gather(s, #1) y = Unsqueeze<axes=[0]>(g)",
        "gather_as_vector: Shape Gather",
        11,
    ),
    case(
        "pick from a concat",
        "float[N] x, float[M] w",
        "a = Shape(x) b = Shape(w) p = Mul(a, b) c = Concat<axis=0>(a, p) g = Gather(c, [1]) y = Neg(g)",
        "reuse_equal_shape_value: Shape Shape Mul Neg",
    ),
    case(
        "PyTorch's pads",
        "float[N] x",
        "n = Shape(x) c = Concat<axis=0>([0], n, [0, 0]) r = Reshape(c, [-1, 2]) t = Transpose(r) p = Reshape(t, [-1]) y = Neg(p)",
        "reuse_equal_shape_value: Shape Concat Neg",
    ),
    case(
        "expand to own sizes",
        "float[N,1] x",
        "n = Shape<end=1>(x) t = Concat<axis=0>(n, [3]) y = Expand(x, t)",
        "make_expansion_constant: Expand",
    ),
    case(
        "expand left to broadcasting",
        "float[N,1] x, float[N,3] w",
        "e = Expand(x, [1, 3]) a = Exp(e) b = Add(a, w) y = Mul(b, a)",
        "leave_to_broadcasting: Exp Add Mul",
    ),
    case(
        "expand that gives the shape",
        "float[N,1] x, float[N,1] w",
        "e = Expand(x, [1, 3]) y = Add(e, w)",
        None,
    ),
    case(
        "filled like the other operand",
        X,
        "s = Shape(x) f = ConstantOfShape<value=float[1]{2}>(s) y = Mul(x, f)",
        "leave_to_broadcasting: Mul",
    ),
)
def test_shape_arithmetic(inputs, body, after, opset):
    check("simplify", inputs, body, after, opset)


HEADS = "s = Shape<start=2, end=3>(x) t = Concat<axis=0>([-1], s, [4]) r = Reshape(x, t) p = Transpose<perm=%s>(r) n = Shape<end=2>(x) u = Concat<axis=0>(n, [4], s) y = Reshape(p, u)"


@table(
    case(
        "two unsqueezes",
        X,
        "a = Unsqueeze(x, [1]) y = Unsqueeze(a, [-1])",
        "merge_reshapes: Unsqueeze",
    ),
    case(
        "there and back",
        X,
        "a = Unsqueeze(x, [1]) b = Squeeze(a, [1]) y = Abs(b)",
        "merge_reshapes: Abs",
    ),
    case(
        "two reshapes",
        STATIC,
        "a = Reshape(x, [0, 24]) y = Reshape(a, [0, 2, 12])",
        "merge_reshapes: Reshape",
    ),
    case(
        "a 0 copies from the inner reshape",
        X,
        "a = Reshape(x, [-1, 2]) y = Reshape(a, [0, 1, 2])",
        "merge_reshapes: Reshape",
    ),
    case(
        "transpose of a unit axis",
        "float[N,1,4] x",
        "a = Transpose<perm=[1,0,2]>(x) y = Squeeze(a, [0])",
        "merge_reshapes: Squeeze",
    ),
    case("real transpose", STATIC, "a = Transpose<perm=[0,2,1]>(x) y = Reshape(a, [0, 24])", None),
    case(
        "joined, moved and parted",
        "float[N,3,M,4] x",
        HEADS % "[0,2,1]",
        "transpose_without_reshaping: Transpose",
    ),
    case(
        "parted otherwise",
        "float[2,3,4] x",
        "r = Reshape(x, [6, 4]) t = Transpose(r) y = Reshape(t, [4, 3, 2])",
        None,
    ),
    case(
        "two transposes",
        X,
        "a = Transpose<perm=[1,0,2]>(x) y = Transpose<perm=[0,2,1]>(a)",
        "merge_transposes: Transpose",
    ),
    case(
        "transposes meet",
        STATIC,
        "a = Transpose<perm=[0,2,1]>(x) s = Sigmoid(a) m = Mul(a, s) b = Add(m, W(6)) y = Transpose<perm=[0,2,1]>(b)",
        "move_transpose_down: Sigmoid Mul Add",
    ),
    case(
        "across concat, pad and slice",
        STATIC,
        "a = Transpose<perm=[2,0,1]>(x) c = Concat<axis=0>(a, a) p = Pad(c, [1, 0, 0, 0, 0, 2]) s = Slice(p, [1], [5], [2]) r = ReduceMax(s, [0]) y = Transpose<perm=[1,2,0]>(r)",
        "move_transpose_down: Concat Pad Slice ReduceMax",
    ),
    case(
        "an inner value is needed",
        STATIC,
        "a = Transpose<perm=[0,2,1]>(x) z = Exp(a) y = Transpose<perm=[0,2,1]>(z)",
        "move_transpose_down: Exp Transpose",
    ),
    case("nothing to meet", STATIC, "z = Exp(x) y = Transpose<perm=[0,2,1]>(z)", None),
    case(
        "idle transpose",
        X,
        "a = Transpose<perm=[0,1,2]>(x) y = Abs(a)",
        "remove_identity_transpose: Abs",
    ),
    case(
        "a transpose meets a constant",
        "float[N,4,1] x",
        "m = Mul(x, W(1, 4, 6)) c = Concat<axis=0>(m, W(2, 4, 6)) y = Transpose<perm=[0,2,1]>(c)",
        "move_transpose_up: Transpose Mul Concat",
    ),
    case(
        "softmax of the last axis",
        NCHW,
        LAST + "s = Softmax<axis=-1>(l) y = " + FIRST % "s",
        "move_transpose_down: Softmax",
    ),
    case(
        "one transpose is not worth a slower softmax",
        NCHW + ", float[N,4,6,6] w",
        LAST + "k = Transpose<perm=[0,2,3,1]>(w) s = Softmax<axis=-1>(l) y = Add(s, k)",
        None,
    ),
    case(
        "residual block",
        NCHW,
        LAST + "r = PRelu(l, W(4)) f = " + FIRST % "r" + "c = Conv(f, W(4, 4, 1, 1)) "
        "t = Transpose<perm=[0,2,3,1]>(c) a = Add(t, r) y = " + FIRST % "a",
        "move_transpose_down: PRelu Conv Add",
    ),
    case(
        "pooling head",
        NCHW,
        LAST + "r = Relu(l) y = ReduceMean<keepdims=0>(r, [1, -2])",
        "move_transpose_down: Relu ReduceMean",
    ),
    case(
        "the axes that remain are swapped", NCHW, LAST + "y = ReduceSum<keepdims=0>(l, [1])", None
    ),
    case(
        "split into two outputs",
        NCHW,
        LAST + "a, b = Split<axis=-1>(l, [1, 3]) y = " + FIRST % "a" + "z = " + FIRST % "b",
        "move_transpose_down: Split",
    ),
    case(
        "resize and tile",
        NCHW,
        LAST + "k = Constant<value_floats=[1.,2.,3.,1.]>() r = Resize(l, , k) "
        "t = Tile(r, [1, 2, 1, 3]) y = " + FIRST % "t",
        "move_transpose_down: Resize Tile",
    ),
    case(
        "quantized by channel",
        NCHW,
        LAST + "s = Identity(P(4)) q = QuantizeLinear<axis=-1>(l, s) "
        "d = DequantizeLinear<axis=3>(q, s) y = " + FIRST % "d",
        "move_transpose_down: QuantizeLinear DequantizeLinear",
    ),
    case(
        "a normalization minds the layout",
        NCHW,
        LAST + "n = LayerNormalization(l, W(4)) y = " + FIRST % "n",
        None,
    ),
    case(
        "an old softmax minds the layout",
        STATIC,
        "a = Transpose<perm=[0,2,1]>(x) s = Softmax<axis=1>(a) y = Transpose<perm=[0,2,1]>(s)",
        None,
        11,
    ),
)
def test_layout(inputs, body, after, opset):
    check("simplify", inputs, body, after, opset)


@table(
    case(
        "slices of two axes",
        X,
        "a = Slice(x, [1], [3], [1]) y = Slice(a, [-2], [9], [-1])",
        "merge_slices: Slice",
    ),
    case(
        "slices of one axis",
        X,
        "a = Slice(x, [1], [9], [1], [2]) y = Slice(a, [1], [3], [-2])",
        "merge_slices: Slice",
    ),
    case(
        "the second counts from the end",
        X,
        "a = Slice(x, [1], [5], [1]) y = Slice(a, [-2], [9], [1])",
        None,
    ),
    case(
        "slices that share out",
        STATIC,
        "y = Slice(x, [0], [2], [1]) z = Slice(x, [2], [99], [-2])",
        "slices_to_split: Split",
    ),
    case(
        "slices with a gap", STATIC, "y = Slice(x, [0], [2], [1]) z = Slice(x, [3], [6], [1])", None
    ),
    case(
        "slice and squeeze",
        STATIC,
        "a = Slice(x, [-1], [6], [1]) y = Squeeze(a, [1])",
        "slice_to_gather: Gather",
    ),
    case(
        "slice undoes concat",
        "float[N,2] x, float[N,3] w",
        "c = Concat<axis=1>(x, w) s = Slice(c, [2], [5], [1]) y = Abs(s)",
        "slice_undoes_concat: Abs",
    ),
    case(
        "slice across parts",
        "float[N,2] x, float[N,3] w",
        "c = Concat<axis=1>(x, w) y = Slice(c, [1], [4], [1])",
        None,
    ),
    case(
        "nested concats",
        X,
        "e = Exp(x) a = Concat<axis=1>(x, e) y = Concat<axis=-2>(e, a)",
        "simplify_concat: Exp Concat",
    ),
    case("concats of two axes", X, "a = Concat<axis=1>(x, x) y = Concat<axis=0>(a, a)", None),
    case(
        "concat undoes split",
        STATIC,
        "a, b = Split<axis=1>(x, [2, 4]) c = Concat<axis=1>(a, b) y = Abs(c)",
        "simplify_concat: Abs",
    ),
    case(
        "concat swaps the parts",
        STATIC,
        "a, b = Split<axis=1>(x, [2, 4]) y = Concat<axis=1>(b, a)",
        None,
    ),
    case(
        "item of a new sequence",
        X,
        "e = Exp(x) s = SequenceConstruct(x, e) a = SequenceAt(s, #-1) y = Abs(a)",
        "pick_from_sequence: Exp Abs",
    ),
    case(
        "concat of a new sequence",
        X,
        "e = Exp(x) s = SequenceConstruct(x, e) a = ConcatFromSequence<axis=1>(s) y = Reshape(a, [-1])",
        "concat_without_sequence: Exp Concat Reshape",
    ),
    case(
        "uneven chunks",
        STATIC,
        "s = SplitToSequence<axis=1>(x, #4) a = SequenceAt(s, #1) y = Reshape(a, [-1])",
        "split_without_sequence: Split Reshape",
    ),
    case(
        "chunks of an unknown size",
        X,
        "s = SplitToSequence<axis=1>(x, #4) a = SequenceAt(s, #0) y = Reshape(a, [-1])",
        None,
    ),
)
def test_cutting_and_joining(inputs, body, after, opset):
    check("simplify", inputs, body, after, opset)


@table(
    case(
        "constant node", X, "k = Constant<value_float=2.0>() y = Add(x, k)", "store_constant: Add"
    ),
    case("constants", X, "a = Sqrt(P(4)) y = Add(x, a)", "fold_constant: Add"),
    case(
        "static shape",
        STATIC,
        "s = Shape<start=2>(x) f = Cast<to=1>(s) y = Add(x, f)",
        "fold_constant: Add",
    ),
    case("too large", X, "e = Expand($2, [1000, 4]) y = MatMul(e, P(4, 1)) z = Abs(x)", None),
    case("random", X, "r = RandomUniformLike(P(4)) y = Add(x, r)", None),
    case(
        "a shared weight is not copied",
        "float[N,40] x",
        "w = Identity(W(40, 40)) t = Transpose(w) a = MatMul(x, w) y = MatMul(a, t)",
        "remove_identity: Transpose MatMul MatMul",
    ),
    case(
        "known branch",
        X,
        "c = Less(#1, #2) y = If(c) <then_branch = t () => (float[N,M,4] a) { a = Exp(x) }, else_branch = e () => (float[N,M,4] b) { b = Abs(x) }>",
        "inline_known_branch: Exp",
    ),
)
def test_folding(inputs, body, after, opset):
    check("fold_constants", inputs, body, after, opset)


@pytest.mark.parametrize("pipeline", ["fold_constants", "optimize"])
def test_a_known_branch_under_an_output_of_another_rank(pipeline):
    # onnx's checker takes this, because the branches differ in rank.
    text = """g (float[3,4] x) => (float y) <bool known = {1}> {
      y = If(known) <then_branch = t () => (float[3,4] a) { a = Neg(x) },
                     else_branch = e () => (float b) { b = ReduceSum<keepdims = 0>(x) }> }"""
    model = assert_rewrites(pipeline, text, ["Neg"])
    assert str(model.graph.outputs[0].type) == "float32[3, 4]"


@pytest.mark.parametrize(
    "tail", ["y = Mul(x, d)", "e = Abs(d) y = Mul(x, e)", "e = Expand(d, [2000]) y = Mul(x, e)"]
)
def test_a_chain_of_float16_constants_is_rounded_once(tail):
    # 2048 + 1 is no float16, but onnxruntime hands it on as a float32.
    chain = "a = Cast<to=10>($2048) b = Cast<to=10>($1) c = Add(a, b) d = Sub(c, a) "
    model = build("float16[1] x", chain + tail)
    feeds = {"x": np.float16([3])}
    expected = session(model.to_proto())(feeds)
    onnxpass.run(model, "fold_constants", verify=False)
    assert not model.op_counts().keys() & {"Abs", "Add", "Cast", "Sub"}
    np.testing.assert_array_equal(session(model.to_proto())(feeds), expected)


@pytest.mark.parametrize(
    ("inputs", "node", "shapes"),
    [
        (
            "float[1,2,4] x, float[B,4,5] w",
            'Einsum<equation="...ij,...jk->...ik">(x, w)',
            [(1, 2, 4), (3, 4, 5)],
        ),
        (
            "float[1,1,9] x",
            'MaxPool<kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER">(x)',
            [(1, 1, 9)],
        ),
        ("float[1,D,D] x", "Transpose<perm=[0,2,1]>(x)", [(1, 2, 3)]),
    ],
)
def test_a_shape_that_onnx_or_a_name_gets_wrong_is_not_folded(inputs, node, shapes):
    model = build(inputs, f"p = {node} y = Shape(p)")
    feeds = {name: np.ones(shape, "f") for name, shape in zip("xw", shapes, strict=False)}
    expected = session(model.to_proto())(feeds)
    onnxpass.run(model, "optimize", verify=False)
    np.testing.assert_array_equal(session(model.to_proto())(feeds), expected)


def test_a_constant_loop_that_never_ends_is_left_alone():
    text = """g () => (float y) <bool yes = {1}, float zero = {0}> {
      y = Loop("", yes, zero) <body = b (int64 i, bool go, float s) => (bool more, float t) {
        more = Identity(go)  t = Cos(s) }> }"""
    model = parse_model(text)
    onnxpass.run(model, "fold_constants", verify=False)
    assert model.op_counts()["Loop"] == 1


def test_only_bitwise_equal_initializers_are_merged():
    text = "g (float[600] x) => (float[600] y) { p = Div(x, a) y = Div(p, b) }"
    zeros = np.zeros(600, np.float32)
    model = assert_rewrites(
        "merge_equal_initializers", text, weights={"a": zeros + 2, "b": zeros + 2}
    )
    assert len(model.graph.initializers) == 1
    assert_unchanged("merge_equal_initializers", text, weights={"a": zeros, "b": -zeros})


def test_functions_are_inlined_with_their_attributes():
    text = """<ir_version: 8, opset_import: ["" : 18, "local" : 1]>
    g (float[N] x) => (float[N] y) { a = local.Leak<slope=0.5>(x)  y = local.Leak<slope=3.0>(a) }
    <domain: "local", opset_import: ["" : 18]>
    Leak <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    model = assert_rewrites("inline_functions", text, ["LeakyRelu", "LeakyRelu"])
    assert not model.functions


def test_the_graph_around_an_unknown_op_is_optimized():
    text = """<ir_version: 8, opset_import: ["" : 18, "vendor" : 1]>
    g (float[N] x) => (float[N] y) {
      a = Identity(x)  b = vendor.Identity(a)  c = vendor.Identity(a)  d = Add(b, c)  y = Dropout(d) }"""
    model = parse_model(text)
    assert "cannot load the model" in str(onnxpass.run(model, "optimize").verdict)
    assert model.op_counts() == {"vendor.Identity": 2, "Add": 1}


def test_infer_shapes_writes_readable_dims():
    model = build(
        "float[B,past,4] x, float[B,S,4] w",
        "c = Concat<axis=1>(x, w) f = Flatten<axis=2>(c) y = Abs(f)",
    )
    onnxpass.run(model, "infer_shapes")
    stated = {
        i.name: [d.dim_param or d.dim_value for d in i.type.tensor_type.shape.dim]
        for i in model.to_proto().graph.value_info
    }
    assert stated == {"c": ["B", "S + past", 4], "f": ["B*S + B*past", 4]}


def test_infer_shapes_replaces_what_is_stale():
    model = parse_model(
        "g (float[N,4] x) => (float[?,?] y) <float[1,4] a> { a = Exp(x) y = Abs(a) }"
    )
    onnxpass.run(model, "infer_shapes")
    assert model.value("a").declared.tensor_type.shape.dim[0].dim_param == "N"
    assert str(model.graph.outputs[0].type) == "float32[N, 4]"


def test_at_opset_10_the_runtime_is_told_that_a_slice_changes_a_dynamic_dim():
    body = "s = Shape(x) same = Reshape(x, s) part = Slice(same, [1], [3], [0]) y = Neg(part)"
    model = build("float[N,3] x", body, opset=10)
    onnxpass.run(model, "optimize")
    [part] = onnx.shape_inference.infer_shapes(model.to_proto()).graph.value_info
    rows, columns = part.type.tensor_type.shape.dim
    assert rows.dim_param not in ("", "N")
    assert columns.dim_value == 3


def test_a_slice_that_ends_far_before_the_front_is_empty():
    body = """
        back = Slice(x, [-2], [-9223372036854775807], [1], [-1])
        none = Slice(back, [2], [-9223372036854775807], [2]) s = Shape(none) y = Gather(s, #2)
    """
    model = build("float[N,M,4] x", body)
    onnxpass.run(model, "optimize", verify=False)
    assert onnxpass.Runner(model).run({"x": np.ones((2, 3, 4), "f")})["y"] == 0
