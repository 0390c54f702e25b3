import networkx as nx
import numpy as np
import pytest

import onnxpass
from node_cases import run_proto
from onnxpass import Builder, DType, InvalidModelError, Model, Node, Runner, UsageError
from onnxpass.testing import parse_model

BRANCHES = """g (float[2] x, bool c) => (float[2] y) {
  t = Tanh(x)
  y = If(c) <then_branch = a () => (float[2] p) { p = Neg(t) },
             else_branch = b () => (float[2] q) { q = Mul(x, x) }> }"""


def test_a_captured_value_is_an_ordinary_use():
    model = parse_model(BRANCHES)
    assert [node.op_type for node in model.value("t").users] == ["Neg"]
    assert [(use.node.op_type, use.slot) for use in model.value("x").uses] == [
        ("Tanh", 0),
        ("Mul", 0),
        ("Mul", 1),
    ]


def test_the_networkx_view_reaches_through_bodies_and_is_read_only():
    model = parse_model(BRANCHES)
    view = model.graph.networkx
    ancestors = nx.ancestors(view, model.value("y").producer)
    assert {v.op_type for v in ancestors if isinstance(v, Node) and not v.is_return} == {
        "Tanh",
        "Neg",
        "Mul",
    }
    assert nx.is_bipartite(view)
    with pytest.raises(nx.NetworkXError):
        view.add_node("intruder")


def test_writing_data_on_the_view_does_not_reach_other_vertices():
    model = parse_model(BRANCHES)
    with pytest.raises(TypeError):
        model.graph.networkx.nodes[model.value("x")]["colour"] = "red"


def test_replacing_a_value_never_renames_an_output():
    model = parse_model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.value("y").replace_uses(model.value("x"))
    assert Runner(model).run({"x": np.float32([1, 2])})["y"].tolist() == [1, 2]


def test_a_value_of_a_body_cannot_be_read_outside_it():
    model = parse_model(BRANCHES)
    with pytest.raises(InvalidModelError, match="cannot read 'p'"):
        Builder(model).Abs(model.value("p"))


def test_undo_restores_the_same_bytes_and_facts():
    model = parse_model(BRANCHES)
    before, start = model.to_proto().SerializeToString(), model.journal.position
    old = model.value("y")
    old.replace_uses(Builder(model).Cast(model.value("t"), to=DType.INT32))
    onnxpass.remove_if_unused([old])
    model.doc_string = "changed"
    assert model.value("y").dtype is DType.INT32
    assert dict(model.op_counts()) == {"Tanh": 1, "Cast": 1}
    model.journal.rollback(start)
    assert model.to_proto().SerializeToString() == before
    assert model.value("y").dtype is DType.FLOAT32


@pytest.mark.parametrize("opset", [9, 11, 13, 18, 21])
def test_the_builder_hides_the_differences_between_opsets(opset):
    model = Model(opset)
    b = Builder(model)
    x = b.input("x", "float32", ["n", 4])
    y = b.Unsqueeze(b.Clip(x, 0, 5), [0])
    y = b.Pad(b.Slice(y, starts=[1], ends=[3], axes=[2]), pads=[0, 0, 1, 0, 0, 1], value=9.0)
    left, right = b.node("Split", y, axis=2, outputs=2).results
    b.output(b.ReduceSum(b.Sub(left, b.Mul(right, 2)), axes=[0], keepdims=0), "y")
    assert str(model.value("y").type) == "float32[n, 2]"
    [result] = run_proto(model.to_proto(), {"x": np.float32([[0, -1, 7, 0]])})
    assert result.tolist() == [[-1, -18]]


def test_a_model_from_nothing_runs():
    model = Model()
    b = Builder(model)
    x = b.input("x", "float32", [1, 1, 3, 3])
    b.output(b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1]), "y")
    feeds = {"x": np.arange(1, 10, dtype=np.float32).reshape(1, 1, 3, 3)}
    assert run_proto(model.to_proto(), feeds)[0][0, 0].tolist() == [[1, 3], [7, 9]]


def test_bodies_can_be_built():
    model = Model()
    b = Builder(model)
    x, flag = b.input("x", "float32", [2]), b.input("flag", "bool", [])
    yes, no = b.body(), b.body()
    yes.output(yes.Add(x, 1))
    no.output(x)
    b.output(b.If(flag, then_branch=yes.graph, else_branch=no.graph), "y")
    runs = [
        run_proto(model.to_proto(), {"x": np.float32([1, 2]), "flag": np.array(f)})
        for f in (True, False)
    ]
    assert [run[0].tolist() for run in runs] == [[2, 3], [1, 2]]


def test_numbers_take_the_type_of_their_neighbour_and_are_never_truncated():
    b = Builder(Model())
    half, count = b.input("h", "float16", [1]), b.input("i", "int32", [1])
    assert b.Add(half, 1).producer.operands[1].dtype is DType.FLOAT16
    assert b.Add(count, 2.0).producer.operands[1].dtype is DType.INT32
    with pytest.raises(UsageError, match=r"2\.5 cannot be input 1 of Less, which is int32"):
        b.Less(count, 2.5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b, x: b.Rellu(x), "Did you mean 'Relu'"),
        (lambda b, x: b.Gelu(x), "Gelu needs opset 20"),
        (lambda b, x: b.Softmax(x, axes=1), "Did you mean 'axis'"),
        (lambda b, x: b.Softmax(x, axis="last"), "takes int"),
        (lambda b, x: b.Add(x), "needs the inputs A, B"),
    ],
)
def test_the_builder_names_a_mistake(build, message):
    b = Builder(Model(17))
    with pytest.raises(UsageError, match=message):
        build(b, b.input("x", "float32", [1]))


def test_an_unknown_tensor_gets_near_matches():
    with pytest.raises(UsageError, match=r"no tensor 'logit'\. Did you mean 'logits'"):
        parse_model("g (float[1] x) => (float[1] logits) { logits = Neg(x) }").value("logit")


@pytest.mark.parametrize("data", [[0, "a"], np.array([None]), np.array([2**64])])
def test_a_constant_of_mixed_or_odd_items_is_refused(data):
    with pytest.raises(UsageError, match="only numbers or only text"):
        Builder(Model()).constant(data)


def test_a_constant_of_text_keeps_it():
    value = Builder(Model()).constant([["0", "größe"]])
    assert value.array.tolist() == [["0", "größe"]]
