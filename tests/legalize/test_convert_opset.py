import numpy as np
import onnx
import pytest

import onnxpass
from generated_checks import assert_close, session, transformed
from onnxpass import PassError, UsageError
from onnxpass.testing import assert_rewrites, assert_unchanged, parse_model
from onnxpass_passes.legalize.opsets.convert import is_runnable
from protos import parse

IMAGE = "g (float[N,3,4,6] x) => (float[?,?,?,?] y)"


def convert(text, source, target, after=None, **options):
    model = assert_rewrites(
        f"convert_opset(version={target})", text, after, opset=source, **options
    )
    assert model.opset == target
    return model


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("axis", ["", "<axis=1>", "<axis=-2>", "<axis=3>"])
@pytest.mark.parametrize(("source", "target"), [(11, 14), (13, 11)])
def test_softmax_keeps_its_meaning_across_13(op, axis, source, target):
    convert(f"{IMAGE} {{ y = {op}{axis}(x) }}", source, target)


def test_softmax_on_the_last_axis_stays_one_node():
    convert("g (float[N,5] x) => (float[N,5] y) { y = Softmax(x) }", 9, 17, ["Softmax"])


def test_flattened_softmax_takes_an_empty_tensor():
    text = "g (float[A,B,C] x) => (float[A,B,C] y) { y = Softmax(x) }"
    convert(text, 11, 17, feeds={"x": np.zeros((2, 3, 0), np.float32)})


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scales", ["2.5,3", "0.6,0.7", "0.6,2.5"])
@pytest.mark.parametrize("target", [11, 18])
def test_resize_samples_the_same_places(mode, scales, target):
    convert(
        f'{IMAGE} <float[4] s = {{1,1,{scales}}}> {{ y = Resize<mode="{mode}">(x, s) }}', 10, target
    )


@pytest.mark.parametrize(("source", "target", "inputs"), [(10, 13, "x, s"), (13, 10, "x, , s")])
def test_a_resize_that_resamples_an_axis_at_its_old_size_is_refused(source, target, inputs):
    text = f"{IMAGE} <float[4] s = {{1,1,0.5,1.15}}> {{ y = Resize({inputs}) }}"
    with pytest.raises(PassError, match="cannot convert Resize"):
        onnxpass.run(
            parse_model(text, opset=source), f"convert_opset(version={target})", verify=False
        )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("target", [9, 10, 13])
def test_upsample(mode, target):
    convert(f'{IMAGE} {{ y = Upsample<mode="{mode}", scales=[1.,1.,2.5,3.]>(x) }}', 7, target)


def test_settings_that_become_inputs_take_the_type_of_the_data():
    text = "g (double[N] x) => (double[?] y) { y = Pad<pads=[1,2], value=1.5>(x) }"
    convert(text, 9, 13, ["Pad"])


@pytest.mark.parametrize(
    ("body", "source", "target"),
    [
        ("y = Gelu(x)", 20, 13),
        ("y = HardSwish(x)", 14, 11),
        ("y = LayerNormalization(x, w, w)", 17, 13),
        ("y = Pow(x, two)", 17, 11),
        ("a, b = Split<axis=1, num_outputs=2>(x) y = Concat<axis=1>(b, a)", 18, 11),
        ("s = Shape<start=-1>(x) y = Expand(x, s)", 17, 13),
        ("y = ReduceMean(x, axes)", 18, 11),
        ("y = ReduceMean<axes=[1]>(x)", 11, 18),
    ],
)
def test_ops_that_change_form(body, source, target):
    weights = {"w": np.arange(6, dtype="f"), "two": np.float32(2), "axes": np.array([1])}
    convert(f"{IMAGE} {{ {body} }}", source, target, weights=weights)


def test_bodies_and_functions_are_converted():
    text = """<ir_version: 8, opset_import: ["" : 12, "local" : 1]>
    g (float[N,3,2] x, bool c) => (float[?,?,?,?] y) {
      s = local.F<slope = 0.3>(x)
      y = If(c) <then_branch = t () => (float[?,?,?,?] a) { a = Unsqueeze<axes=[0]>(s) },
                 else_branch = e () => (float[?,?,?,?] b) { b = Unsqueeze<axes=[1]>(s) }>
    }
    <domain: "local", opset_import: ["" : 12]>
    F <slope> (v) => (w) { u = LeakyRelu<alpha: float = @slope>(v)  w = Softmax(u) }"""
    [function] = convert(text, 12, 18).to_proto().functions
    assert [(entry.domain, entry.version) for entry in function.opset_import] == [("", 18)]


def test_names_notes_and_weights_stay():
    weight = np.random.default_rng(0).random((3, 400), np.float32)
    text = "g (float[N,3] x) => (float[N] y) { m = MatMul(x, w) [sum] y = ReduceSum<axes=[1], keepdims=0>(m) }"
    model = parse_model(text, opset=11, weights={"w": weight})
    for item in (model, model.graph, model.node("sum"), model.value("m")):
        item.doc_string, item.metadata = "doc", {"key": "value"}
    tensor = model.value("w").constant
    assert convert(model, 11, 21).value("w").constant is tensor
    again = onnxpass.load(model.to_proto())
    for item in (again, again.graph, again.node("sum"), again.value("m")):
        assert (item.doc_string, item.metadata) == ("doc", {"key": "value"})


def test_weights_of_ir_3_do_not_become_inputs():
    text = """<ir_version: 3, opset_import: ["" : 7]>
    g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }"""
    proto = convert(text, 7, 17).to_proto()
    assert (proto.ir_version, [info.name for info in proto.graph.input]) == (8, ["x"])


def test_the_same_opset_changes_nothing():
    assert_unchanged("convert_opset(version=18)", f"{IMAGE} {{ y = Relu(x) }}")


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (
            "y = BitwiseAnd(axes, axes)",
            "BitwiseAnd 'culprit' to opset 11: that opset has no such op",
        ),
        ("y = ReduceSum(x, axes)", "ReduceSum 'culprit' to opset 11: .*constant"),
    ],
)
def test_refusal_names_the_node_and_changes_nothing(node, message):
    model = parse_model(
        f"g (float[N,3] x, int64[1] axes) => (double[?,?] z) {{ [culprit] {node} d = Cast<to=11>(y) z = Flatten(d) }}"
    )
    before = model.to_proto()
    with pytest.raises(PassError, match=message):
        onnxpass.run(model, "convert_opset(version=11)")
    assert model.to_proto() == before


def test_a_version_that_does_not_exist_is_wrong_usage():
    model = parse_model(f"{IMAGE} {{ y = Relu(x) }}")
    with pytest.raises(UsageError, match="there is no opset"):
        onnxpass.run(model, f"convert_opset(version={onnx.defs.onnx_opset_version() + 1})")


def test_an_opset_at_which_onnxruntime_lacks_the_op_is_refused():
    with pytest.raises(PassError, match=r"Relu 'y' to opset 5: onnxruntime cannot load"):
        onnxpass.run(parse_model(f"{IMAGE} {{ y = Relu(x) }}", opset=7), "convert_opset(version=5)")


def test_an_op_that_onnxruntime_runs_by_its_definition_still_loads():
    if onnx.defs.onnx_opset_version() < 25 or not is_runnable(25):
        pytest.skip("this onnxruntime lacks opset 25")
    assert_converts(parse(f"{IMAGE} {{ y = Swish(x) }}", 24), 25, x=ramp(1, 3, 4, 6))


def ramp(*shape):
    """Distinct float32 values of both signs."""
    size = np.prod(shape)
    return (np.arange(size) - size / 2 + 0.25).astype(np.float32).reshape(shape)


def converted(before, version, domain=""):
    after = transformed(before, f"convert_opset(version={version}, domain={domain!r})")
    assert {entry.domain: entry.version for entry in after.opset_import}[domain] == version
    onnx.checker.check_model(after, full_check=True)
    return after


def assert_converts(before, version, domain="", **feeds):
    """Plain onnxruntime gives the same before and after. Returns the op types of the result."""
    after = converted(before, version, domain)
    assert_close(session(before)(feeds), session(after)(feeds), rtol=1e-5)
    return sorted(node.op_type for node in after.graph.node)


DOUBLED = "<float[0] roi = {}, float[4] s = {1,1,2,2}>"
SHIFTED = 'coordinate_transformation_mode = "tf_half_pixel_for_nn"'
ASYMMETRIC = 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'


@pytest.mark.parametrize(
    ("source", "target", "body", "after"),
    [
        (13, 11, DOUBLED + "{ y = Resize(x, , s) }", "Resize"),
        (19, 9, DOUBLED + "{ y = Resize(x, , s) }", "Upsample"),
        (11, 9, DOUBLED + f"{{ y = Resize<{ASYMMETRIC}>(x, roi, s) }}", "Upsample"),
        (13, 10, "<int64[4] s = {1,2,6,9}> { y = Resize(x, , , s) }", "Resize"),
        (13, 10, "<int64[4] s = {1,2,5,2}> { y = Resize(x, , , s) }", "Gather Gather"),
        (11, 13, DOUBLED + f'{{ y = Resize<{SHIFTED}, nearest_mode = "floor">(x, roi, s) }}', "Resize"),
        (11, 13, DOUBLED + f"{{ y = Resize<{SHIFTED}>(x, roi, s) }}", "Resize"),
        (11, 13, DOUBLED + f'{{ y = Resize<{SHIFTED}, nearest_mode = "ceil">(x, roi, s) }}', "Gather Gather"),
        (18, 13, "<int64[4] s = {1,1,2,9}> { y = Reshape<allowzero = 1>(x, s) }", "Reshape"),
        (11, 10, "<int64[2] i = {1,-2}> { y = Gather<axis = -3>(x, i) }", "Gather"),
        (13, 11, "<int64[1,1] i = {0}> { y = GatherND(x, i) }", "GatherND"),
        (13, 11, "{ y = Dropout(x) }", "Dropout"),
        (13, 11, "<int64 two = {2}> { y = Pow(x, two) }", "Pow"),
        (13, 11, "<float s = {0.1}, int8 z = {0}> { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }", "DequantizeLinear QuantizeLinear"),
        (20, 17, '<float[1,1,2,2] g = {0.1,0.2,-0.5,0.7}> { y = GridSample<mode = "linear">(x, g) }', "GridSample"),
        (16, 22, '<float[1,1,2,2] g = {0.1,0.2,-0.5,0.7}> { y = GridSample<mode = "bicubic">(x, g) }', "GridSample"),
        (22, 17, "{ y = MaxPool<ceil_mode = 1, kernel_shape = [2,2], strides = [2,2], pads = [1,1,1,1]>(x) }", "MaxPool"),
        (19, 18, '{ y = AveragePool<auto_pad = "SAME_UPPER", kernel_shape = [1,1], strides = [3,3]>(x) }', None),
        (13, 9, "<int64[2] a = {5,0}> { u = Unsqueeze(x, a)  y = Squeeze(u, a) }", "Squeeze Unsqueeze"),
        (17, 13, "<float[3] g = {1,2,3}> { y = LayerNormalization<stash_type = 0>(x, g) }", None),
        (14, 17, "<float[3] g = {1,2,3}> { y = SimplifiedLayerNormalization<axis = -1>(x, g) }", None),
        (14, 23, "<float[3] g = {1,2,3}> { y = SimplifiedLayerNormalization<axis = -1>(x, g) }", "RMSNormalization"),
        (14, 17, "<float[3] g = {1,2,3}> { y = LayerNormalization(x, g) }", "LayerNormalization"),
        (9, 13, "{ y = ImageScaler<scale = 2.0, bias = [1.0, 2.0]>(x) }", "Add Mul"),
    ],
)  # fmt: skip
def test_an_exact_equal_is_found(source, target, body, after):
    before = parse("g (float[1,2,3,3] x) => (float[?,?,?,?] y)" + body, source)
    op_types = assert_converts(before, target, x=ramp(1, 2, 3, 3))
    assert after is None or op_types == after.split()


def test_a_pool_with_ceil_mode_keeps_its_stated_shape():
    text = """g (float[1,1,5,5] x) => (float[1,1,3,3] y) {
      y = MaxPool<ceil_mode = 1, kernel_shape = [2,2], strides = [2,2], pads = [1,1,1,1]>(x) }"""
    assert_converts(parse(text, 22), 17, x=ramp(1, 1, 5, 5))


@pytest.mark.parametrize(("source", "target", "body"), [
    (11, 13, "y = Softmax<axis = 1>(x)"),
    (11, 13, "y = Hardmax<axis = 0>(x)"),
    (14, 13, "t = Transpose(x)  s = Shape(t)  y = Reshape<allowzero = 1>(x, s)"),
    (18, 13, "a, b = Split<num_outputs = 2>(x)  y = Concat<axis = 0>(b, a)"),
    (14, 9, "y = Trilu(x)"),
])  # fmt: skip
@pytest.mark.parametrize("shape", [(2, 3, 0), (3, 0, 2), (3, 2, 2)])
def test_an_empty_axis_stays_empty(source, target, body, shape):
    before = parse(f"g (float[A,B,C] x) => (float[?,?,?] y) {{ {body} }}", source)
    assert_converts(before, target, x=ramp(*shape))


@pytest.mark.parametrize(
    ("fill", "causal"), [(np.finfo("f").min, 0), (np.finfo("f").min, 1), (-np.inf, 0), (False, 1)]
)
def test_attention_keeps_a_fully_masked_row_and_its_scores(fill, causal):
    kind = "bool" if fill is False else "float"
    text = f"""g (float[1,2,3,4] q, {kind}[3,3] m) => (float[1,2,3,4] y, float[1,2,3,3] scores) {{
      y, , , scores = Attention<is_causal = {causal}, qk_matmul_output_mode = 2>(q, q, q, m) }}"""
    mask = np.ones((3, 3), bool) if fill is False else np.zeros((3, 3), "f")
    mask[1] = mask[2, 0] = fill
    assert_converts(parse(text, 23), 21, q=ramp(1, 2, 3, 4) / 9, m=mask)


def test_half_precision_mean_variance_normalization():
    text = "g (float16[3,4] x) => (float16[3,4] y) { y = MeanVarianceNormalization<axes = [1]>(x) }"
    assert_converts(parse(text, 19), 13, x=ramp(3, 4).astype(np.float16))


@pytest.mark.parametrize(("body", "expected"), [
    ("y = PRelu(x, c)", lambda x, c: np.where(x < 0, x * c, x)),
    ("y = Mul<broadcast = 1, axis = 1>(x, c)", lambda x, c: x * c),
    ("y = BatchNormalization<is_test = 1, epsilon = 0.0>(x, c, c, c, c)", lambda x, c: (x - c) * c**0.5 + c),
])  # fmt: skip
def test_opset_6_aligns_vectors_with_the_channels(body, expected):
    text = f"""<ir_version: 3, opset_import: ["" : 6]>
    g (float[1,2,2,2] x, float[2] c) => (float[1,2,2,2] y) <float[2] c = {{0.5, 0.25}}> {{ {body} }}"""
    x, c = ramp(1, 2, 2, 2), np.float32([0.5, 0.25])[:, None, None]
    assert_close([expected(x, c)], session(converted(parse(text), 13))({"x": x}))


def test_the_upsample_of_opset_6():
    before, x = (
        parse(f"{IMAGE} {{ y = Upsample<height_scale=2.0, width_scale=3.0>(x) }}", 6),
        ramp(1, 3, 4, 6),
    )
    assert_close([x.repeat(2, 2).repeat(3, 3)], session(converted(before, 13))({"x": x}))


def test_branches_of_two_shapes_have_no_equal_before_opset_11():
    text = """g (float[2] x, bool c) => (float[?] y) {
      y = If(c) <then_branch = t () => (float[2] a) { a = Neg(x) },
                 else_branch = e () => (float[4] b) { b = Concat<axis=0>(x, x) }> }"""
    with pytest.raises(PassError, match="If 'y' to opset 10: both branches"):
        onnxpass.run(parse_model(text), "convert_opset(version=10)")


def test_a_loop_carries_no_optional_before_opset_16():
    text = """g (int64 n, optional(float[2]) x) => (float[2] y) { y = Loop(n, , x) <body = b (
      int64 i, bool go, optional(float[2]) s) => (bool go, float[2] t) { t = OptionalGetElement(s) }> }"""
    with pytest.raises(PassError, match="Loop 'y' to opset 15: optional"):
        onnxpass.run(parse_model(text, opset=16), "convert_opset(version=15)")


def test_a_function_whose_types_matter_is_inlined():
    text = """<ir_version: 8, opset_import: ["" : 13, "local" : 1]>
    g (int32[2] x) => (int32[2] y) <int32 low = {0}> { y = local.F(x, low) }
    <domain: "local", opset_import: ["" : 13]>
    F (v, least) => (w) { w = Max(v, least) }"""
    assert "F" not in assert_converts(parse(text), 11, x=np.int32([-1, 2**31 - 1]))


def classical(version, text):
    return parse(f'<ir_version: 10, opset_import: ["" : 17, "ai.onnx.ml" : {version}]> {text}')


@pytest.mark.parametrize("route", [(1, 3, 1), (3, 5, 3)])
def test_trees_convert_both_ways(route):
    text = """g (float[N,2] x) => (float[N,1] y) { y = ai.onnx.ml.TreeEnsembleRegressor <
      n_targets = 1, base_values = [0.5], nodes_treeids = [0,0,0,0,0,1], nodes_nodeids = [0,1,2,3,4,0],
      nodes_featureids = [0,0,1,0,0,0], nodes_values = [0.0,0.0,2.0,0.0,0.0,0.0],
      nodes_modes = ["BRANCH_LEQ","LEAF","BRANCH_GT","LEAF","LEAF","LEAF"],
      nodes_missing_value_tracks_true = [1,0,0,0,0,0],
      nodes_truenodeids = [1,0,3,0,0,0], nodes_falsenodeids = [2,0,4,0,0,0],
      target_treeids = [0,0,0,1], target_nodeids = [4,1,3,0], target_ids = [0,0,0,0],
      target_weights = [30.0,10.0,20.0,100.0]> (x) }"""
    before, x = classical(route[0], text), np.float32([[0, 0], [1, 2], [1, 3], [np.nan, 0]])
    assert_converts(before, route[1], "ai.onnx.ml", x=x)
    assert_converts(converted(before, route[1], "ai.onnx.ml"), route[2], "ai.onnx.ml", x=x)


@pytest.mark.parametrize(("types", "x"), [("string[3] x) => (int64", ["b", "a", "?"]), ("int64[3] x) => (string", [1, 0, 7])])  # fmt: skip
def test_a_label_encoder_converts_both_ways(types, x):
    text = f'g ({types}[3] y) {{ y = ai.onnx.ml.LabelEncoder<classes_strings = ["a", "b"]>(x) }}'
    before = classical(1, text)
    assert_converts(before, 4, "ai.onnx.ml", x=np.array(x))
    assert_converts(converted(before, 4, "ai.onnx.ml"), 1, "ai.onnx.ml", x=np.array(x))


def test_a_domain_without_opsets_is_wrong_usage():
    with pytest.raises(UsageError, match=r"'ai\.onnx\.ml'"):
        onnxpass.run(
            parse_model(f"{IMAGE} {{ y = Relu(x) }}"),
            'convert_opset(version=2, domain="ai.onnx.m")',
        )


def test_the_ir_version_is_lowered_once_the_opset_allows_it():
    model = parse_model("g (float[2] x) => (float[2] y) { y = Relu(x) }", opset=21)
    with pytest.raises(PassError, match=r"IR version 10 is needed for opset 21.*version=20"):
        onnxpass.run(model, "set_ir_version(version=9)")
    onnxpass.run(model, "convert_opset(version=20), set_ir_version(version=9)")
    assert model.to_proto().ir_version == 9


@pytest.mark.parametrize(("text", "version", "message"), [
    ("g (float[2] x) => (float[2] y) <int4[2] w = {1, 2}> { y = Relu(x) }", 9, "'w', which is int4"),
    ("g (float[2] x, float w) => (float[2] y) <float w = {1}> { y = Add(x, w) }", 3, "an input with a default"),
    ('g (float[2] x) => (float[2] y) { y = local.F(x) } <domain: "local", opset_import: ["" : 8]> F (v) => (w) { w = Relu(v) }', 7, "inline_functions"),
    ("g (float[2] x) => (float[2] y) { y = Relu(x) }", 99, "there is no IR version 99"),
])  # fmt: skip
def test_an_ir_version_that_cannot_hold_the_model_is_refused(text, version, message):
    model = parse_model('<ir_version: 10, opset_import: ["" : 8, "local" : 1]>' + text)
    with pytest.raises(onnxpass.OnnxpassError, match=message):
        onnxpass.run(model, f"set_ir_version(version={version})")
