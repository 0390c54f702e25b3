import numpy as np
import onnx

import networks
import onnxpass
from commands import cli, cli_json
from onnxpass.testing import parse_model


def renamed(proto):
    """The same model with other inner names."""
    ports = {value.name for value in [*proto.graph.input, *proto.graph.output]}
    names = {}

    def other(name):
        return name if name in ports else names.setdefault(name, f"other{len(names)}")

    for index, node in enumerate(proto.graph.node):
        node.name = f"node{index}"
        node.input[:], node.output[:] = map(other, list(node.input)), map(other, list(node.output))
    for item in [*proto.graph.initializer, *proto.graph.value_info]:
        item.name = other(item.name)
    return proto


def test_a_model_equals_itself(capsys):
    status, out, _ = cli(capsys, "diff cnn.onnx cnn.onnx")
    assert (status, out) == (0, "structure: same\nvalues: same: largest error 0.0e+00\n")


def test_renaming_alone_is_not_a_wall_of_changes():
    found = onnxpass.diff(networks.encoder(), renamed(networks.encoder().to_proto()))
    assert len(found.changes) <= 2
    assert found.values.status == "same"


def test_one_weight_element_is_found_whatever_the_names(capsys):
    proto = onnx.load("cnn.onnx")
    [tensor] = (item for item in proto.graph.initializer if item.name == "kernel2")
    array = onnx.numpy_helper.to_array(tensor).copy()
    array[5, 1, 2, 0] += 3
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, "kernel2"))
    onnx.save(renamed(proto), "m.onnx")
    status, found = cli_json(capsys, "diff cnn.onnx m.onnx")
    [change] = (str(change) for change in found["changes"] if change["kind"] == "weight")
    assert (status, "kernel2" in change, "5, 1, 2, 0" in change) == (1, True, True)
    assert (
        found["values"]["first_tensor"]
        == onnxpass.load("cnn.onnx").value("features2").producer.inputs[0].name
    )


def test_one_attribute_is_found():
    old, new = networks.encoder(), networks.encoder()
    softmax = [node for node in new.walk() if node.op_type == "Softmax"][1]
    softmax.set_attribute("axis", 2)
    found = onnxpass.diff(old, new)
    assert [change.kind for change in found.changes] == ["attribute"]
    assert "axis" in str(found.changes[0])
    assert "Softmax" in found.values.detail


def test_a_difference_that_heals_is_not_blamed():
    text = "g (float[8] x) => (float[8] y) {{ a = {}(x)  b = Abs(a)  c = {}(b)  y = Neg(c) }}"
    found = onnxpass.diff(
        parse_model(text.format("Neg", "Exp")), parse_model(text.format("Identity", "Sin"))
    )
    assert found.values.first_tensor in ("c", "y")


def test_another_spelling_of_one_function_has_the_same_values():
    optimized = onnxpass.optimize(networks.encoder().to_proto())
    found = onnxpass.diff(networks.encoder(), optimized, feeds=networks.tokens([[1, 1, 0]]))
    assert (found.is_different, found.values.status) == (True, "same")


def test_the_interface_and_metadata_are_compared():
    new = networks.cnn("batch")
    onnxpass.run(new, 'retype(types={"logits": "float64"}), set_metadata(entries={"who": "me"})')
    found = onnxpass.diff("cnn.onnx", new, values=False)
    text = "\n".join(map(str, found.changes))
    assert ("float64" in text, "who" in text, found.values) == (True, True, None)


def test_many_changes_keep_to_one_screen(capsys):
    for name, start in ("a", 0), ("b", 1):
        model = onnxpass.Model()
        b = onnxpass.Builder(model)
        x = b.input("x", "float32", [2])
        for index in range(100):
            x = b.Add(x, np.full(2, start + index, np.float32))
        b.output(x, "y")
        onnxpass.save(model, f"{name}.onnx")
    assert len(cli(capsys, "diff a.onnx b.onnx")[1].splitlines()) < 25
    assert len(cli(capsys, "diff a.onnx b.onnx --all")[1].splitlines()) > 100
