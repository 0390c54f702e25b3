from pathlib import Path

import onnx
import pytest

import networks
import onnxpass
from commands import cli, cli_json


def model(body, opset=18, types=""):
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "mine" : 1]>'
    return onnx.parser.parse_model(
        f"{header} g (float[2] x, int32[2] n) => (float[2] y) {types} {{ {body} }}"
    )


def test_a_sound_model_has_no_faults(capsys):
    assert cli(capsys, "check cnn.onnx") == (0, "no faults\n", "")


@pytest.mark.parametrize(
    ("proto", "kind", "words"),
    [
        (model("[bad] y = Add(x, absent)"), "dangling_name", ["bad", "absent"]),
        (model("a = Relu(x)  [bad] a = Neg(x)  y = Abs(a)"), "duplicate_name", ["bad", "'a'"]),
        (model("[bad] a = Add(x, y)  y = Abs(a)"), "cycle", ["bad"]),
        (model("[bad] y = Abs(a)  a = Neg(x)"), "order", ["bad"]),
        (model("[bad] y = Add(x, n)"), "dtype", ["bad", "insert"]),
        (model("[bad] a = Neg(x)  y = Abs(a)", types="<float[3] a>"), "stale_type", ["[3]", "[2]"]),
        (model("[bad] y = mine.Magic(x)"), "runtime", ["Magic", "--custom-ops"]),
        (model("y = Abs(x)", opset=99), "opset", ["99"]),
    ],
)
def test_a_fault_is_named_with_its_place_and_a_fix(proto, kind, words):
    [fault] = onnxpass.check(proto)
    assert fault.kind == kind
    assert fault.fix
    assert all(word in f"{fault} {fault.fix}" for word in words), fault


def test_all_faults_come_at_once(capsys):
    onnx.save(model("y = Abs(b)  a = Add(x, n)  b = Mul(x, absent)  a = Neg(x)"), "m.onnx")
    status, found = cli_json(capsys, "check m.onnx")
    kinds = {fault["kind"] for fault in found["faults"]}
    assert (status, kinds) == (1, {"order", "dtype", "dangling_name", "duplicate_name"})


def test_missing_weights_are_one_fault():
    onnxpass.save(networks.encoder(), "m.onnx", external_data=True)
    assert onnxpass.check("m.onnx") == []
    [data] = Path().glob("m.onnx*.data")
    data.unlink()
    [fault] = onnxpass.check("m.onnx")
    assert (fault.kind, data.name in fault.problem) == ("weights", True)
