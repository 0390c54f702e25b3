"""unfreeze beyond plain networks: detectors, recurrences, random ops, selections and plugins."""

import functools

import numpy as np
import pytest

import onnxpass
from detectors import anchor_based, anchor_free, detector, in_place
from editing import edited, interface, outputs, refused
from generated_checks import assert_close, session
from networks import encoder
from onnxpass import OnnxpassWarning, RunError, VerificationError, ops
from onnxpass.testing import parse_model
from rule_cases import build

BATCH = 'unfreeze(axes={0: "batch"})'
LENGTH = 'unfreeze(axes={1: "seq"})'
IMAGE = 'unfreeze(axes={0: "batch", 2: "height", 3: "width"})'


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("f")


def assert_equal_models(model, other, **feeds):
    assert_close(session(other.to_proto())(feeds), session(model.to_proto())(feeds))


def notes(model, pipeline):
    return onnxpass.run(model, pipeline, verify=False).notes


@pytest.mark.parametrize("head", [anchor_free, anchor_based, in_place])
@pytest.mark.parametrize("first", ["", "optimize, "])
def test_a_detector_takes_any_size(head, first):
    model = detector(head, 1, 16, 16)
    result = onnxpass.run(model, first + IMAGE, require_verified=True)
    assert result.notes == ("height must be a multiple of 8", "width must be a multiple of 8")
    assert "Scan" not in model.op_counts()
    for shape in (2, 8, 40), (1, 48, 24):
        assert_equal_models(model, detector(head, *shape), images=noise(shape[0], 3, *shape[1:]))


def test_the_verdict_says_what_was_compared_and_what_was_only_run():
    verdict = str(onnxpass.run(detector(anchor_free, 1, 16, 16), IMAGE).verdict)
    assert "row by row at batch = 1, 3 and 7, at height = 16, width = 16;" in verdict
    assert "height = 24, width = 32 it is no guide, and the result was only run" in verdict


@pytest.mark.filterwarnings("ignore:the model does not run here")
def test_the_verdict_leaves_out_a_size_whose_padding_the_original_refuses():
    model = build("int64[1,12] x", "y = Gather(W(5), x)")
    verdict = str(onnxpass.run(model, 'pad_dynamic(axes={1: "seq"}, fill={"x": 9})').verdict)
    assert verdict.endswith("compared with the frozen model, at seq = 12")


def test_a_grid_that_is_divided_by_the_size_is_not_extended():
    head = functools.partial(anchor_free, divisor=16)
    refused(detector(head, 1, 16, 16), IMAGE, "holds the size among others", verify=False)


def test_set_shape_rebuilds_a_detector_and_names_its_stride():
    pipeline = 'set_shape(shapes={{"images": [2, 3, {}, 8]}})'
    model = edited(detector(anchor_free, 1, 16, 16), pipeline.format(24), verified=False)
    assert interface(model).endswith("float32[2, 4, 63]")
    assert_equal_models(model, detector(anchor_free, 2, 24, 8), images=noise(2, 3, 24, 8))
    refused(detector(anchor_free, 1, 16, 16), pipeline.format(20), "must be a multiple of 8")


RNN = 't = Transpose<perm=[1,0,2]>(x) y, z = RNN<hidden_size=1, direction="bidirectional">(t, W(2, 1, 1), W(2, 1, 1), W(2, 2), , h)'


@pytest.mark.parametrize(
    "pipeline",
    [
        'unfreeze(axes={"x": {0: "batch", 1: "seq"}, "h*": {-2: "batch"}})',
        'unfreeze(axes={"x": {0: "n", 1: "seq"}, "h": {1: "n"}})',
        'set_shape(shapes={"x": ["batch", "seq", 1], "h": [2, "batch", 1]})',
    ],
)
def test_axes_by_input_through_a_bidirectional_layer(pipeline):
    model = edited(build("float[1,6,1] x, float[2,1,1] h", RNN), pipeline)
    assert "Scan" not in model.op_counts()
    for length in 4, 20:
        other = build(f"float[3,{length},1] x, float[2,3,1] h", RNN)
        assert_equal_models(model, other, x=noise(3, length, 1), h=noise(2, 3, 1))


@pytest.mark.parametrize(
    ("body", "note"),
    [
        ("y = Relu(x)", "seq may have any size"),
        ("r = Reshape(x, [1, 24]) y = Softmax<axis=1>(r)", "seq may have any size"),
        ("y = Slice(x, [-1], [-9223372036854775807], [1], [-1])", "seq may have any size"),
        ("y = Gather<axis=-2>(x, #3)", "seq must be at least 4"),
        ("y = Reshape(x, [1, -1, 6])", "seq must be a multiple of 3"),
        ("n = Shape<start=1, end=2>(x) f = Cast<to=1>(n) y = Div(x, f)", "seq may have any size"),
        (
            "n = Shape<start=1, end=2>(x) p = Concat<axis=0>([0, 0, 0, 0], n, [0]) y = Pad(x, p)",
            "seq may have any size",
        ),
        (
            "n = Shape<start=1, end=2>(x) t = Slice(W(30, 2), [0], n) y = Add(x, t)",
            "seq must be at most 30",
        ),
    ],
)
def test_no_cap_but_what_the_graph_has(body, note):
    model = build("float[1,12,2] x", body)
    result = onnxpass.run(model, 'unfreeze(axes={0: "batch", 1: "seq"})', require_verified=True)
    assert result.notes == (note,)
    other = build("float[1,27,2] x", body.replace("[1, 24]", "[1, 54]"))
    assert_equal_models(model, other, x=noise(1, 27, 2))


def test_a_guess_keeps_its_guard_and_a_table_is_the_limit():
    assert (
        "seq must be at most 16. If the guesses hold" in notes(encoder(shape=(1, 16)), LENGTH)[-1]
    )
    refused(encoder(shape=(1, 16)), 'unfreeze(axes={1: "seq"}, max_length=129)', "at most 128")


def test_a_sum_that_is_divided_by_the_length_is_a_guess():
    model = build("float[1,12] x", "s = ReduceSum(x, [1]) y = Div(s, $12)")
    assert "the 12 in Div 'y' is not the length" in notes(model, LENGTH)[0]
    with pytest.raises(RunError, match="seq is too long"):
        outputs(model, x=noise(1, 13))


def test_a_number_that_equals_the_size_is_warned_of():
    with pytest.warns(OnnxpassWarning, match="Div 'y' holds the number 64"):
        edited(build("float[1,64] x", "y = Div(x, $64)"), LENGTH)


@pytest.mark.parametrize(
    ("inputs", "body", "number"),
    [
        ("float[1,100] x", "y = Mul(x, $0.1)", "the square root of 100"),
        ("float[1,50] x", "s = ReduceSum(x, [1]) y = Div(s, $7.0710678)", "the square root of 50"),
        ("float[1,50] x", "s = ReduceSumSquare(x, [1]) y = Div(s, $49)", "50 - 1"),
        ("float[1,50,3] x", "f = Flatten(x) y = Div(f, $150)", "the number 150"),
    ],
)
def test_a_number_that_is_derived_from_the_size_is_warned_of(inputs, body, number):
    with pytest.warns(OnnxpassWarning, match=f"'y' holds {number} or .* comes from 'seq'"):
        edited(build(inputs, body), LENGTH)


@pytest.mark.parametrize(
    ("body", "number"),
    [
        ("s = ReduceSum(x, [2, 3]) y = Div(s, $6400)", 6400),
        ("p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) y = Div(p, $40)", 40),
    ],
)
def test_the_size_of_a_feature_map_in_a_number_is_warned_of(body, number):
    with pytest.warns(OnnxpassWarning, match=f"Div 'y' holds the number {number}"):
        edited(build("float[1,1,80,80] x", body), IMAGE)


@pytest.mark.parametrize(
    ("inputs", "body", "pipeline"),
    [
        ("float[1,64,64] x", "t = Transpose<perm=[0,2,1]>(x) s = MatMul(x, t) y = Div(s, $8)", LENGTH),
        ("float[1,1,64,64] x", "y = Mul(x, $8)", IMAGE),
        ("float[1,1,256,256] x", "y = Div(x, $255)", IMAGE),
    ],
)  # fmt: skip
def test_common_scales_are_not_taken_for_derived_sizes(inputs, body, pipeline):
    assert not onnxpass.run(build(inputs, body), pipeline).warnings


def test_a_guess_that_cannot_be_confirmed_says_what_to_do():
    model = encoder(shape=(1, 16), mask="none")
    with pytest.raises(VerificationError, match="turn verification off"):
        onnxpass.run(model, LENGTH)
    onnxpass.run(model, LENGTH, verify=False)
    assert_equal_models(model, encoder(mask="none"), ids=np.array([[4, 5, 6]]))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Gather<axis=1>(x, #11)", "position 11 of 12"),
        ("y = Slice(x, [0], [6], [-1])", "position 6 of 12"),
        ("y, z = Split<axis=1>(x, [4, 8])", "parts of fixed sizes"),
        ("y, z = TopK(x, [12])", "has the size among its settings"),
        ("y = Resize(x, , , [1, 5])", "resizes to a fixed size"),
    ],
)
def test_a_setting_that_may_hold_the_length_is_refused(body, message):
    refused(build("float[1,12] x", body), LENGTH, message, verify=False)


@pytest.mark.filterwarnings("ignore::onnxpass.OnnxpassWarning")
@pytest.mark.parametrize(
    ("inputs", "body", "pipeline", "advice", "followed"),
    [
        (
            "float[1,12] x",
            "y = Slice(x, [7], [99], [1])",
            LENGTH,
            "Use pad_dynamic",
            'pad_dynamic(axes={1: "seq"})',
        ),
        (
            "float[1,12] x",
            "y = Gather<axis=1>(x, #11)",
            LENGTH,
            "allow_leaks=True works",
            'pad_dynamic(axes={1: "seq"}, allow_leaks=True)',
        ),
        (
            "float[4,3] x",
            "y = Softmax<axis=0>(x)",
            BATCH,
            'pass batch=""',
            'unfreeze(axes={0: "batch"}, batch="")',
        ),
    ],
)
def test_the_advice_of_a_refusal_works(inputs, body, pipeline, advice, followed):
    refused(build(inputs, body), pipeline, advice)
    edited(build(inputs, body), followed)


def test_the_graph_and_not_the_name_tells_a_length_on_axis_0():
    body = "y = CumSum(x, #0)"
    model = edited(build("float[6,2] x", body), 'unfreeze(axes={0: "n"})')
    assert_equal_models(model, build("float[T,2] x", body), x=noise(9, 2))
    with pytest.warns(OnnxpassWarning, match="in a Scan"):
        model = edited(build("float[1,2] x", body), 'unfreeze(axes={0: "sequences"})')
    assert outputs(model, x=[[1, 2], [3, 4]]) == {"y": [[1, 2], [3, 4]]}


@pytest.mark.filterwarnings("ignore:.*in a Scan")
@pytest.mark.parametrize(
    ("rows", "source", "is_vectorized"),
    [
        (1, "n = RandomNormal<shape=[1, 8]>()", True),
        (1, "u = RandomUniform<shape=[1, 1], dtype=11>() n = Cast<to=1>(u)", True),
        (1, "n = RandomUniformLike(W(1, 8))", True),
        (1, "n = RandomNormalLike(x)", True),
        (1, "n = RandomNormal<shape=[8]>()", False),
        (2, "u = RandomNormal<shape=[2, 8]>() n = Exp(u)", True),
    ],
)
def test_each_row_gets_its_own_noise(rows, source, is_vectorized):
    model = edited(build(f"float[{rows},8] x", f"{source} y = Add(x, n)"), BATCH, verified=False)
    assert ("Scan" not in model.op_counts()) == is_vectorized
    assert len(set(map(tuple, outputs(model, x=np.zeros((5, 8)))["y"]))) == 5


def test_noise_that_two_nodes_read_stays_the_same_noise():
    model = build("float[1,8] x", "n = RandomNormal<shape=[1, 8]>() a = Add(x, n) y = Sub(a, n)")
    assert not np.any(outputs(edited(model, BATCH, verified=False), x=np.zeros((3, 8)))["y"])


@pytest.mark.parametrize(
    "text",
    [
        "g (float[1,32] x) => (int64[2,K] y) { r = Relu(x) y = NonZero(r) }",
        """g (float[1,4] x) => (float[K] y) <float high = {50}, int64[1] all = {4}>
        { flat = Reshape(x, all) keep = Greater(flat, high) y = Compress(flat, keep) }""",
        """g (float[1,9,4] boxes, float[1,1,9] scores) => (int64[2,3] y) <int64[1] quota = {2}>
        { y = NonMaxSuppression(boxes, scores, quota) }""",
        """g (int64[1] n) => (int64[K] y) <int64 zero = {0}, int64 one = {1}>
        { end = Squeeze(n) y = Range(zero, end, one) }""",
    ],
)
def test_rows_of_different_sizes_are_refused(text):
    refused(
        parse_model(text), BATCH, "gives each row of output 'y' a size of its own", verify=False
    )


def test_a_scan_with_rows_on_later_axes_and_an_empty_output():
    body = "y = Trilu(x) z = Slice(y, [1], [1], [0])"
    with pytest.warns(OnnxpassWarning, match="in a Scan"):
        model = edited(build("float[2,1,3] x", body), 'unfreeze(axes={1: "batch"})', verified=False)
    y, z = session(model.to_proto())({"x": noise(2, 4, 3)})
    assert (y.tolist(), z.shape) == (noise(2, 4, 3).tolist(), (0, 4, 3))


def test_a_selection_that_ends_in_a_fixed_size_runs_row_by_row():
    body = "k = Greater(x, $1) s = Squeeze(k, [0]) c = Compress<axis=1>(x, s) y = ReduceSum(c, [1])"
    with pytest.warns(OnnxpassWarning, match="in a Scan"):
        model = edited(build("float[1,3] x", body), BATCH)
    assert outputs(model, x=[[2, 3, 0], [0, 0, 0], [0, 5, 0]]) == {"y": [[5], [0], [5]]}


@pytest.mark.filterwarnings("ignore:.*in a Scan")
@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("g (float[1,4] x) => (float[1,4] y) { y = Trilu(x) }", (3, 4)),
        ("g (float[1,4] x) => (float[1] y) { y = ReduceSum<keepdims=0>(x) }", (3,)),
        ("g (float[1,4] x) => (float[1,4] y) { s = Shape(x) y = ConstantOfShape(s) }", (3, 4)),
        (
            "g (float[1,4] x) => (float[1,4] y) { n = Size(x) f = CastLike(n, x) y = Div(x, f) }",
            (3, 4),
        ),
        (
            "g (float[1,4] x) => (float[1,8] y) <int64[2] s = {8, 1}> { y = Resize<axes=[-1,0]>(x, , , s) }",
            (3, 8),
        ),
        (
            """g (float[1,N] x) => (float[1,M] y) <int64[3] zeros = {0, 0, 0}>
        { n = Shape<start=1>(x) pads = Concat<axis=0>(zeros, n) y = Pad(x, pads) }""",
            (3, 8),
        ),
    ],
)
def test_each_row_is_the_frozen_result(text, shape):
    frozen, x = parse_model(text, opset=18), noise(3, 4)
    rows = [outputs(frozen, x=[row])["y"] for row in x]
    found = outputs(edited(frozen, BATCH), x=x)["y"]
    np.testing.assert_allclose(found, np.reshape(rows, shape), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    "body",
    [
        "r = Reshape(x, [3, 1, 2]) o, h = GRU<hidden_size=2>(r, W(1, 6, 2), W(1, 6, 2)) y = Reshape(o, [1, 3, 2])",
        "s = Slice(x, [0], [1], [0]) y = Abs(s)",
    ],
)
def test_a_batch_is_found_again_after_an_optimizer(body):
    assert interface(edited(build("float[1,3,2] x", body), BATCH)).endswith("float32[batch, 3, 2]")


@pytest.mark.parametrize("zip_map", [False, True])
def test_a_tree_ensemble(zip_map):
    tree = """ai.onnx.ml.TreeEnsembleClassifier<classlabels_int64s = [0, 1, 2], nodes_treeids = [0, 0, 0],
      nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0], nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"],
      nodes_values = [0.0, 0.0, 0.0], nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0],
      class_treeids = [0, 0], class_nodeids = [1, 2], class_ids = [0, 2], class_weights = [1.0, 1.0]>"""
    kind, last = "float[?,?]", "Identity"
    if zip_map:
        kind, last = "seq(map(int64, float[]))", "ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2]>"
    model = parse_model(
        f"""<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]>
        g (float[1,2] x) => (int64[?] label, {kind} y) {{ label, p = {tree}(x) y = {last}(p) }}"""
    )
    model = edited(model, BATCH)
    label, scores = session(model.to_proto())({"x": np.float32([[-1, 0], [1, 0], [-2, 0]])})
    assert (label.tolist(), len(scores)) == ([0, 2, 0], 3)
    assert "Scan" not in model.op_counts()


def test_an_op_that_a_plugin_declares_is_followed(monkeypatch):
    def unfrozen():
        model = parse_model(
            """<ir_version: 8, opset_import: ["": 17, "acme": 1]>
            g (float[1,3,4] x) => (float[1,12] y) <float[4] w = {1, 2, 3, 4}, int64[2] s = {1, 12}>
            { n = acme.ScaledNorm(x, w) y = Reshape(n, s) }"""
        )
        onnxpass.run(model, 'unfreeze(axes={0: "batch", 1: "seq"})', verify=False)
        return model

    with pytest.raises(onnxpass.PassError, match="ScaledNorm 'n' is not understood"):
        unfrozen()
    monkeypatch.setattr(ops.table, "TABLE", dict(ops.table.TABLE))
    ops.declare("ScaledNorm", domain="acme", axes="...c,c->...c", mixed="c")
    assert interface(unfrozen()) == "x: float32[batch, seq, 4] -> y: float32[batch, 4*seq]"


def test_a_contrib_op_is_followed():
    model = parse_model(
        """<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
        g (float[1,4] x) => (float[1,4] y) { y = com.microsoft.FastGelu(x) }"""
    )
    assert set(edited(model, BATCH).op_counts()) == {"com.microsoft.FastGelu"}
