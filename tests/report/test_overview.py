import urllib.request
from pathlib import Path

import numpy as np
import onnx
import pytest

import networks
import onnxpass
from commands import cli, cli_json
from onnxpass.testing import parse_model


def test_info_counts_ops_weights_and_flops(capsys):
    status, found = cli_json(capsys, "info cnn.onnx --size batch=3")
    assert (status, found["opsets"], found["ops"]["Conv"]) == (0, {"ai.onnx": 17}, 2)
    assert found["inputs"][0]["shape"] == ["batch", 3, 8, 8]
    parameters = 4 * 27 + 6 * 36 + 24 * 5 + 5
    assert found["weights"]["float32"] == {
        "tensors": 4,
        "parameters": parameters,
        "bytes": 4 * parameters,
    }
    products = 3 * (64 * 4 * 27 + 16 * 6 * 36 + 24 * 5)
    assert 2 * products <= found["flops"]["total"] <= 2.2 * products


def test_info_tells_numbers_symbols_and_what_is_unknown_apart(capsys):
    text = "g (float[2,N,?] a, int64[] b, bfloat16 c) => (float[2,N,?] y) { y = Relu(a) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> {text}'), "m.onnx")
    _, out, _ = cli(capsys, "info m.onnx")
    assert all(part in out for part in ("float32[2, N, ?]", "unknown rank", "bfloat16[]"))


def test_info_keeps_to_one_screen(capsys):
    model = onnxpass.Model()
    b = onnxpass.Builder(model)
    for index in range(100):
        b.output(b.Relu(b.input(f"x{index}", "float32", [1])), f"y{index}")
    onnxpass.save(model, "m.onnx")
    assert len(cli(capsys, "info m.onnx")[1].splitlines()) < 30
    assert "y99" in cli(capsys, "info m.onnx --all")[1]


@pytest.mark.parametrize("command", ["info", "print"])
def test_external_weights_are_not_needed(capsys, command):
    onnxpass.save(networks.encoder(), "m.onnx", external_data=True)
    [data] = Path().glob("m.onnx*.data")
    data.unlink()
    status, out, _ = cli(capsys, f"{command} m.onnx")
    assert (status, "MatMul" in out) == (0, True)


def test_print_shows_inferred_types_and_leaves_large_weights_out():
    text = onnxpass.to_text("cnn.onnx")
    [line] = (line for line in text.splitlines() if "features2 =" in line)
    assert "[batch, 6, 4, 4]" in line
    assert len(text) < 2000


def test_printed_text_parses_to_the_same_model():
    source = """g (float[N,2] x, bool c) => (float[N,2] y) <float[2] w = {1, 2.5}> {
      s = Add(x, w)
      y = If(c) <then_branch = t () => (float[N,2] a) { a = LeakyRelu<alpha = 0.5>(s) },
                 else_branch = e () => (float[N,2] b) { b = Neg(x) }> }"""
    model = parse_model(source)
    found = onnxpass.diff(model, parse_model(onnxpass.to_text(model)))
    assert (found.changes, found.values.status) == ((), "same")


@pytest.mark.parametrize(
    ("flags", "ops"),
    [
        ("--op Conv --op Gemm", ["Conv", "Conv", "Gemm"]),
        ("--name relu*", ["Relu", "Relu"]),
        ("--name *2 --op Conv", ["Conv"]),
        ("--around features2 --depth 1", ["Relu", "MaxPool"]),
    ],
)
def test_print_filters(capsys, flags, ops):
    assert [node["op"] for node in cli_json(capsys, f"print cnn.onnx {flags}")[1]["nodes"]] == ops


def test_print_suggests_a_tensor(capsys):
    status, _, err = cli(capsys, "print cnn.onnx --around feature2")
    assert (status, "features2" in err) == (2, True)


@pytest.mark.parametrize("suffix", ["onnxtxt", "json", "textproto"])
def test_text_formats_are_read_and_written_by_commands(capsys, suffix):
    assert cli(capsys, f"eliminate-dead-nodes cnn.onnx -o m.{suffix}")[0] == 0
    assert "Conv" in Path(f"m.{suffix}").read_text()
    assert cli(capsys, f"check m.{suffix}")[0] == 0
    assert cli_json(capsys, f"diff cnn.onnx m.{suffix}")[1]["values"]["error"] == 0


def test_what_onnxtxt_cannot_hold_is_named():
    model = networks.cnn()
    model.value("features1").producer.doc_string = "the first"
    with pytest.warns(onnxpass.OnnxpassWarning, match="doc string"):
        onnxpass.save(model, "m.onnxtxt")


def test_view_serves_the_model_alone_on_the_loopback():
    with onnxpass.view("cnn.onnx", browse=False) as viewer:
        assert viewer.url.startswith("http://127.0.0.1:")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{viewer.url}/data/cnn.onnx") as response:
            assert not onnxpass.diff("cnn.onnx", response.read()).is_different


def test_a_notebook_shows_tables_in_which_names_stay_text():
    model = parse_model(
        "g (float[2] x) => (float[2] y) { y = Add(x, w) }", weights={"w": np.ones(2, "f")}
    )
    result = onnxpass.run(model, 'rename(names={"x": "<b>x"})')
    for html in model._repr_html_(), result._repr_html_():
        assert "<table" in html
        assert "&lt;b&gt;x" in html
        assert "<b>x" not in html
