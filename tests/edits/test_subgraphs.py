"""rewrite, outline and custom ops."""

import numpy as np
import onnx
import pytest

import onnxpass
from editing import assert_same, edited, interface, outputs, refused
from networks import cnn, encoder, tokens
from onnxpass import OnnxpassWarning, Runner, rule, variables
from onnxpass.testing import assert_rewrites, parse_model
from onnxpass_passes import Append, Outline, Replace, Rewrite

SILUS = """g (float[N,2] x, bool c) => (float[N,2] y, float[N,2] s) {
  s = Sigmoid(x)  a = Mul(x, s)  t = Sigmoid(a)  b = Mul(t, a)
  y = If(c) <then_branch = one () => (float[N,2] p) { u = Sigmoid(b)  p = Mul(b, u) },
             else_branch = two () => (float[N,2] q) { v = Sigmoid(x)  q = Mul(b, v) }> }"""
X = np.float32([[-1, 2], [0.5, 0]])
FEEDS = [{"x": X, "c": np.array(flag)} for flag in (True, False)]


def graph(body, opset=18, result="float[?,?] y"):
    return parse_model(f"g (float[2,2] x) => ({result}) {body}", opset=opset)


def custom_nodes(model):
    return [node for node in model.graph.walk() if node.domain]


def test_rewrite_finds_every_site_and_no_near_miss():
    model = edited(parse_model(SILUS), Rewrite("x * Sigmoid(x)", "x / (1 + Exp(-x))"))
    counts = model.op_counts()
    assert (counts["Exp"], counts["Sigmoid"], counts["Mul"]) == (3, 2, 1)
    for feeds in FEEDS:
        assert_same(Runner(model).run(feeds), Runner(parse_model(SILUS)).run(feeds))


@pytest.mark.parametrize(
    ("body", "opset", "pattern", "to", "after"),
    [
        ("{ y = Relu(x) }", 18, "Relu(x)", "Relu(Relu(x))", ["Relu", "Relu"]),
        ("{ y = LeakyRelu<alpha=0.25>(x) }", 18, "LeakyRelu(x, alpha=a)", "Max(x, a * x)", ["Max", "Mul"]),
        ("{ y = Clip<min=0.0, max=6.0>(x) }", 9, "Clip(x, 0, 6)", "Min(Relu(x), 6)", ["Min", "Relu"]),
        ("<float m = {6}> { y = Clip(x, , m) }", 13, "Clip(x, None, 2 * 3)", "Min(x, 6)", ["Min"]),
        ("<float c = {4}> { y = Div(x, c) }", 18, "root * (1 / 4)", "root * 0.25", ["Mul"]),
        ("{ s = Softmax<axis=1>(x)  y = Log(s) }", 18, "Log(Softmax(b))", "LogSoftmax(b)", ["LogSoftmax"]),
        ("<int64[2] s = {1, -1}> { y = Reshape(x, s) }", 18, "Reshape(x, [1, -1])", "Flatten(x, axis=0)", ["Flatten"]),
        ("{ y = ReduceSum<axes=[1]>(x) }", 11, "ReduceSum(x, axes=-1)", "x @ [[1.0], [1.0]]", ["MatMul"]),
        ("{ n = Neg(x)  m = Neg(n)  a = Abs(x)  y = Add(m, a) }", 18, '--t("x")', "x", ["Abs", "Add"]),
        ("{ a, b = Split<num_outputs=2>(x)  y = Sub(a, b) }", 18, "Split(x, ...)", "(x[:1], x[1:])", ["Slice", "Slice", "Sub"]),
        ("{ a = Sin(x)  b = Cos(x)  y = Sub(a, b) }", 18, "(Sin(x), Cos(x))", "(Sin(x), Sin(x + 1.57079633))", ["Add", "Sin", "Sin", "Sub"]),
    ],
)  # fmt: skip
def test_forms_of_a_pattern(body, opset, pattern, to, after):
    model = assert_rewrites(Rewrite(pattern, to), graph(body, opset), after)
    assert_same(Runner(model).run({"x": X}), Runner(graph(body, opset)).run({"x": X}))


def test_rewrite_raises_the_opset_if_it_must():
    model = graph("{ h = HardSigmoid<alpha=0.16666667>(x)  y = Mul(h, x) }", 11)
    result = onnxpass.run(model, Rewrite("x * HardSigmoid(x, alpha=1 / 6)", "HardSwish(x)"))
    assert (result.verdict.status, model.opset, list(model.op_counts())) == (
        "verified",
        14,
        ["HardSwish"],
    )


@pytest.mark.parametrize(
    ("pattern", "to", "message"),
    [
        ("Softmax(x)", "x", "nothing matches.*Softmax 'y'"),
        ("Tanh(x)", "x", "no Tanh node"),
        ("Softmax(x, axis=0)", "Relu(x)", "verification failed"),
        ("Softmax(x, axis=0)", "x[0]", r"replaces float32\[2, 2\] by float32\[2\]"),
        ("Softmax(x, axis=0)", "y", "not in the pattern"),
        ("x", "x", "must end in an op"),
        ("Sofmax(x)", "x", "no op 'Sofmax'"),
        ("x[0] + 1", "x", "as the ops that the graph has"),
        ("+".join("abcdefghijklmnopqrstuvwxyz"), "a", "at most 8 terms"),
    ],
)
def test_what_rewrite_refuses(pattern, to, message):
    refused(graph("{ y = Softmax<axis=0>(x) }"), Rewrite(pattern, to), message)


def test_a_site_inside_a_function_is_reached_as_advised():
    model, rewrite = (
        edited(graph("{ y = Relu(x) }"), Outline("a::F", "Relu(x)")),
        Rewrite("Relu(x)", "Max(x, 0)"),
    )
    refused(model, rewrite, "inline_functions")
    assert list(edited(model, ["inline_functions", rewrite]).op_counts()) == ["Max"]


CALLS = """<ir_version: 10, opset_import: ["": 18, "a": 1]>
  g (float[2,2] x) => (float[2,2] y) <float six = {6}> {
    s = a.Gate(x)  m = Mul(x, s)  r = Sigmoid(m)  y = a.Scale(r, six) }
  <domain: "a", opset_import: ["": 18]> Gate (p) => (q) { q = Sigmoid(p) }
  <domain: "a", opset_import: ["": 18]> Scale (p, k) => (q) { q = Div(p, k) }"""


@pytest.mark.parametrize(
    "edit",
    [
        Rewrite("x * Sigmoid(x)", "x / (1 + Exp(-x))"),
        Rewrite("x / 6", "x * (1 / 6)"),
        Outline("b::SiLU", "x * Sigmoid(x)"),
        Replace(op_types=["Div"], expression="_ * (1 / _1)"),
        'remove_nodes(op_types=["Div"])',
    ],
)
def test_a_site_that_only_inlining_shows_is_named(edit):
    refused(parse_model(CALLS), edit, "only inside functions. Run inline_functions first")
    before = edited(parse_model(CALLS), "inline_functions").op_counts()
    assert edited(parse_model(CALLS), ["inline_functions", edit]).op_counts() != before


@pytest.mark.parametrize(
    "edit",
    [
        Rewrite("Sigmoid(x)", "1 / (1 + Exp(-x))"),
        Replace(op_types=["Sigm*"], expression="1 / (1 + Exp(-_))"),
    ],
)
def test_sites_that_stay_inside_functions_are_warned_of(edit):
    with pytest.warns(OnnxpassWarning, match="stays as it is inside functions"):
        counts = edited(parse_model(CALLS), edit).op_counts()
    assert (counts["Exp"], counts["Sigmoid"], counts["a.Gate"]) == (1, 1, 1)


def test_outline_makes_calls_of_one_function():
    model = edited(parse_model(SILUS, opset=13), Outline("acme::SiLU", "x * Sigmoid(x)"))
    assert [key[:2] for key in model.functions] == [("acme", "SiLU")]
    assert [node.op_type for node in custom_nodes(model)] == ["SiLU"] * 3
    for feeds in FEEDS:
        assert_same(Runner(model).run(feeds), Runner(parse_model(SILUS)).run(feeds))


def test_a_bare_custom_op_is_verified_through_its_body_and_keeps_the_types():
    model = parse_model(SILUS)
    edit = Outline(
        "acme::SiLU", "x * Sigmoid(x)", function=False, attributes={"plugin_version": "1"}
    )
    onnxpass.run(model, edit, require_verified=True)
    proto = model.to_proto()
    onnx.checker.check_model(proto, full_check=True)
    assert not proto.functions
    assert interface(onnxpass.load(proto)) == interface(parse_model(SILUS))
    found = [(n.op_type, dict(n.attributes), str(n.output.type)) for n in custom_nodes(model)]
    assert found == [("SiLU", {"plugin_version": "1"}, "float32[N, 2]")] * 3
    assert {"a", "b"} <= {info.name for info in proto.graph.value_info}


def test_an_op_that_the_runtime_has_is_run_itself():
    def outlined(alpha):
        return Outline(
            "com.microsoft::QuickGelu",
            "x * Sigmoid(x)",
            function=False,
            attributes={"alpha": alpha},
        )

    refused(parse_model(SILUS), outlined(2.0), "verification failed")
    assert edited(parse_model(SILUS), outlined(1.0)).op_counts()["com.microsoft.QuickGelu"] == 3


LEAKS = "{ a = LeakyRelu<alpha=0.5>(x)  b = LeakyRelu<alpha=0.25>(a)  y = LeakyRelu<alpha=0.5>(b) }"


def test_subgraphs_that_differ_get_a_function_each():
    model = edited(graph(LEAKS), Outline("a::Leak", "LeakyRelu(x, ...)"))
    assert [node.op_type for node in custom_nodes(model)] == ["Leak", "Leak_2", "Leak"]
    assert outputs(model, x=X) == {"y": [[-0.0625, 2], [0.5, 0]]}


def test_a_custom_op_gets_the_settings_that_the_pattern_names():
    with pytest.warns(OnnxpassWarning, match="differ in settings"):
        edited(graph(LEAKS), Outline("a::Leak", "LeakyRelu(x, ...)", function=False))
    model = edited(graph(LEAKS), Outline("a::Leak", "LeakyRelu(x, alpha=slope)", function=False))
    assert [node.get("slope") for node in custom_nodes(model)] == [0.5, 0.25, 0.5]


def test_weights_become_inputs():
    model = edited(cnn(), Outline("a::ConvRelu", "Relu(Conv(x, ...))"))
    assert [node.operands[1].name for node in custom_nodes(model)] == ["kernel1", "kernel2"]
    assert len(model.functions) == 1


def test_a_layer_between_two_tensors():
    model = edited(encoder(), Outline("a::Layer", inputs=["layer0"], outputs=["hidden"]))
    [call] = custom_nodes(model)
    assert (call.operands[0].name, call.output_count) == ("layer0", 1)
    assert sum(node.is_op("Softmax") for node in model.graph.nodes) == 1
    feeds = tokens([[1, 1, 0]])
    assert_same(Runner(model).run(feeds), Runner(encoder()).run(feeds))


PARTS = "{ a = Sin(x)  b = Cos(x)  c = Mul(a, b)  y = Sub(c, a) }"


@pytest.mark.parametrize(
    "where",
    [
        {"pattern": "(Sin(x), Cos(x))"},
        {"inputs": ["x"], "outputs": ["a", "b"]},
        {"inputs": ["x"], "outputs": ["c"]},
    ],
)
def test_several_results_come_from_one_node(where):
    [call] = custom_nodes(edited(graph(PARTS), Outline("a::Both", **where, function=False)))
    assert call.output_count == 2
    assert_same(
        Runner(edited(graph(PARTS), Outline("a::Both", **where))).run({"x": X}),
        Runner(graph(PARTS)).run({"x": X}),
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op": "Both", "pattern": "Sin(x)"}, "a domain of your own"),
        ({"op": "a::F"}, "either a pattern"),
        ({"op": "a::F", "inputs": ["b"], "outputs": ["a"]}, "'a' is not computed from the inputs"),
        ({"op": "a::F", "inputs": ["x", "c"], "outputs": ["y"]}, "'c' is computed inside"),
        ({"op": "a::F", "pattern": "Sin(x)", "attributes": {"k": 1}}, "function=False"),
    ],
)
def test_what_outline_refuses(options, message):
    refused(graph(PARTS), Outline(**options), message)


def test_a_custom_op_in_an_expression_takes_the_types_of_what_it_replaces():
    model = parse_model("""g (float[N,5] x) => (float[N,2] y, int64[N,2] at) <int64[1] k = {2}> {
      r = Relu(x)  [top] y, at = TopK(r, k) }""")
    edits = [
        Replace("top", 'Top(_, domain="a")'),
        Replace(op_types=["Relu"], expression='R(_, domain="a")'),
    ]
    before = interface(model)
    assert interface(edited(model, edits, verified=False)) == before
    assert [(node.op_type, node.output_count) for node in model.graph.nodes] == [
        ("R", 1),
        ("Top", 2),
    ]


def test_a_custom_op_that_is_an_output_is_given_types():
    model = graph("{ y = Relu(x) }")
    refused(model, Append({"p": 'Pick(y, domain="a")'}), "types=")
    call = 'Pick(y, domain="a", types=["float32[2, kept]", "int64[]"])'
    model = edited(model, Append({"p": f"{call}[0]", "n": f"{call}[1] + 1"}), verified=False)
    assert interface(model).endswith("p: float32[2, kept], n: int64[]")
    assert model.op_counts()["a.Pick"] == 1


def test_a_rule_that_makes_a_custom_op_can_be_tested():
    (x,), shapes = variables("x"), []

    @rule(onnxpass.op.Relu(x))
    def to_plugin(b, x):
        shapes.append(x.shape)
        return b.MyRelu(x, domain="trt")

    assert_rewrites(
        to_plugin,
        "g (float[2,8] a) => (float[2,8] y) { r = Relu(a)  n = Neg(r)  y = Relu(n) }",
        "g (float[2,8] a) => (float[2,8] y) { r = trt.MyRelu(a)  n = Neg(r)  y = trt.MyRelu(n) }",
    )
    assert shapes == [(2, 8), (2, 8)]
