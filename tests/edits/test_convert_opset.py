import numpy as np
import onnx
import pytest

import onnxpass
from onnxpass import PassError, UsageError
from onnxpass.testing import assert_rewrites, assert_unchanged, parse_model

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
