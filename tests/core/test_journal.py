"""However a model is changed, the change is noticed, inferred anew, and can be undone."""

import copy
import operator
import pickle
from dataclasses import dataclass, replace

import networkx as nx
import numpy as np
import onnx
import pytest

import onnxpass
from node_cases import run_proto
from onnxpass import Builder, InvalidModelError, Output, Pass, VerificationError
from protos import parse

TEXT = """<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
g (float[2, 3] x, bool c) => (float[3, 2] y, float[2, 3] z) <float[3, 2] t> {
  t = Transpose<perm = [1, 0]>(x)
  y = LeakyRelu<alpha = 0.1>(t)
  z = If(c) <then_branch = a () => (float[2, 3] p) { p = local.Flip(x) },
             else_branch = b () => (float[2, 3] q) { q = Abs(x) }> }
<domain: "local", opset_import: ["" : 18]> Flip (v) => (w) { w = Neg(v) }"""

METADATA = {
    "model": lambda model: model.metadata,
    "graph": lambda model: model.graph.metadata,
    "function": lambda model: model.roots[1].metadata,
    "node": lambda model: model.value("t").producer.metadata,
    "value": lambda model: model.value("t").metadata,
    "input": lambda model: model.value("x").metadata,
    "output": lambda model: model.graph.outputs[0].metadata,
}
DICT_CHANGES = {
    "add": lambda d: operator.setitem(d, "new", "3"),
    "overwrite": lambda d: operator.setitem(d, "a", "3"),
    "del": lambda d: operator.delitem(d, "a"),
    "update": lambda d: d.update([("a", "3")], new="4"),
    "|=": lambda d: operator.ior(d, {"new": "3"}),
    "setdefault": lambda d: d.setdefault("new", "3"),
    "pop": lambda d: d.pop("a"),
    "popitem": lambda d: d.popitem(),
    "clear": lambda d: d.clear(),
}


@pytest.fixture
def model():
    return onnxpass.load(parse(TEXT))


def saved(model):
    return model.to_proto().SerializeToString()


@dataclass(frozen=True)
class Apply(Pass):
    """Call a function on the model."""

    change: object

    def run(self, model, context):
        self.change(model)


@pytest.mark.parametrize("place", METADATA)
def test_metadata_changes_as_a_dict_does_and_is_undone(model, place):
    METADATA[place](model).update(a="1", b="2")
    model = onnxpass.load(model.to_proto())
    before = saved(model)
    for name, change in DICT_CHANGES.items():
        plain, checkpoint = {"a": "1", "b": "2"}, model.checkpoint()
        assert change(METADATA[place](model)) == change(plain), name
        assert checkpoint.changed, name
        assert METADATA[place](onnxpass.load(model.to_proto())) == plain, name
        checkpoint.rollback()
        assert saved(model) == before, name


def test_no_metadata_is_shared(model):
    other = onnxpass.load(parse(TEXT))
    first, second = model.graph.nodes[:2]
    second.metadata = first.metadata
    output = model.graph.outputs[0]
    model.graph.set_outputs([output, replace(output, name="twin")])
    for place, metadata in METADATA.items():
        metadata(model)[place] = "set"
    for place, metadata in METADATA.items():
        assert metadata(model) == {place: "set"}
        assert metadata(other) == {}
    assert second.metadata == model.graph.outputs[1].metadata == {}


def test_a_change_to_the_same_is_no_change(model):
    node, checkpoint = model.value("y").producer, model.checkpoint()
    node.attributes["alpha"] = 0.1
    node.attributes = dict(node.attributes)
    model.metadata.pop("absent", None)
    model.graph.set_outputs(model.graph.outputs)
    assert not checkpoint.changed
    node.attributes["alpha"] = 0.0
    checkpoint = model.checkpoint()
    node.attributes["alpha"] = -0.0
    assert checkpoint.changed


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda d: pickle.loads(pickle.dumps(d))]
)
def test_a_copy_of_a_dict_belongs_to_no_model(model, duplicate):
    checkpoint = model.checkpoint()
    duplicate(model.value("y").producer.attributes)["alpha"] = 0.5
    assert not checkpoint.changed


def test_an_attribute_item_is_normalized_and_inferred_anew(model):
    t, checkpoint = model.value("t"), model.checkpoint()
    assert model.value("y").shape == (3, 2)
    t.producer.attributes["perm"] = np.array([0, 1])
    assert t.producer.attributes == {"perm": (0, 1)}
    assert model.value("y").shape == (2, 3)
    assert checkpoint.touched_nodes == [t.producer]
    del t.producer.attributes["perm"]
    assert model.value("y").shape == (3, 2)


def test_an_attribute_cannot_change_unnoticed(model):
    before = saved(model)
    poke = Apply(lambda model: model.value("y").producer.attributes.update(alpha=0.9))
    with pytest.raises(VerificationError):
        onnxpass.run(model, ['rename(names={"x": "renamed"})', poke])
    assert saved(model) == before


def test_opsets_and_functions_are_journalled(model):
    before, checkpoint = saved(model), model.checkpoint()
    assert model.value("p").shape == (2, 3)
    model.roots[1].own_opsets["other"] = model.graph.opsets["other"] = 1
    model.functions.clear()
    assert model.value("p").shape is None
    checkpoint.rollback()
    assert saved(model) == before


def test_bodies_can_be_swapped_and_replaced(model):
    def z(flag):
        feeds = {"x": np.full((2, 3), 2, np.float32), "c": np.array(flag)}
        return run_proto(model.to_proto(), feeds)[1][0, 0]

    before, checkpoint = saved(model), model.checkpoint()
    bodies = model.value("z").producer.attributes
    bodies["then_branch"], bodies["else_branch"] = bodies["else_branch"], bodies["then_branch"]
    assert (z(True), z(False)) == (2, -2)
    body = Builder(model).body()
    body.output(Builder(model).Mul(model.value("x"), 5))
    bodies["else_branch"] = body.graph
    assert (z(True), z(False)) == (2, 10)
    checkpoint.rollback()
    assert saved(model) == before
    with pytest.raises(InvalidModelError, match="needs a new body"):
        bodies["else_branch"] = model.graph


@pytest.mark.parametrize(
    "holder", [lambda m: m.value("x"), lambda m: m.value("t"), lambda m: m.graph.outputs[0]]
)
def test_a_type_that_is_changed_in_place_is_noticed_and_undone(model, holder):
    before = saved(model)
    dim = holder(model).declared.tensor_type.shape.dim[0]
    checkpoint = model.checkpoint()
    for name in "rows", "batch":
        step = model.checkpoint()
        dim.dim_param = name
        assert step.changed
    assert b"batch" in saved(model)
    checkpoint.rollback()
    assert saved(model) == before


def test_a_type_that_is_changed_in_place_is_inferred_anew(model):
    def loosen(model):
        model.value("x").declared.tensor_type.shape.dim[0].dim_param = "batch"

    assert str(model.value("t").type) == "float32[3, 2]"
    assert onnxpass.run(model, Apply(loosen), verify=False).changed
    assert str(model.value("t").type) == "float32[3, batch]"


def test_leftovers_are_watched(model):
    model.leftovers = onnx.ModelProto()
    before, checkpoint = saved(model), model.checkpoint()
    model.leftovers.configuration.add(name="cluster", num_devices=2)
    assert checkpoint.changed
    checkpoint.rollback()
    assert saved(model) == before


@pytest.mark.parametrize("view", ["networkx", "topology"])
def test_networkx_cannot_change_the_model(model, view):
    graph, x = getattr(model.graph, view), model.value("x")
    for change in lambda: graph.remove_node(x), lambda: graph.add_edge(x, x), graph.clear:
        with pytest.raises(nx.NetworkXError):
            change()
    with pytest.raises(TypeError):
        graph.nodes[x].update(colour="red")


def test_a_copy_of_the_networkx_view_is_an_ordinary_graph(model):
    graph, x = model.graph.networkx.copy(), model.value("x")
    graph.nodes[x]["colour"] = "red"
    graph.remove_node(x)
    assert x.alive
    assert len(graph) == len(model.graph.networkx) - 1


def test_one_output_is_replaced_or_added(model):
    before, checkpoint = saved(model), model.checkpoint()
    t, y = model.value("t"), model.value("y")
    y.replace_uses(t)
    model.graph.set_output(0, Output("first", y))
    model.graph.set_output(2, Output("third", t))
    assert [(o.name, o.value.name) for o in model.graph.outputs] == [
        ("first", "y"),
        ("z", "z"),
        ("third", "t"),
    ]
    with pytest.raises(IndexError):
        model.graph.set_output(4, Output("far", t))
    checkpoint.rollback()
    assert saved(model) == before


def test_called_functions_come_after_those_that_they_call():
    text = """<ir_version: 10, opset_import: ["" : 18, "f" : 1]> g (float[2] x) => (float[2] y) { y = f.Outer(x) }
    <domain: "f", opset_import: ["" : 18, "f" : 1]> Outer (v) => (w) { u = f.Inner(v) w = f.Inner(u) }
    <domain: "f", opset_import: ["" : 18]> Unused (v) => (w) { w = Neg(v) }
    <domain: "f", opset_import: ["" : 18]> Inner (v) => (w) { w = RandomUniformLike(v) }"""
    model = onnxpass.load(parse(text))
    inner, outer = model.called_functions()
    assert (inner.name, outer.name) == ("Inner", "Outer")
    assert model.called_functions(outer.graph.nodes) == [inner]
    assert not model.is_deterministic(model.graph.nodes[0])
    outer.graph.nodes[0].op_type = "Outer"
    with pytest.raises(InvalidModelError, match="function 'Outer' calls itself"):
        model.called_functions()
