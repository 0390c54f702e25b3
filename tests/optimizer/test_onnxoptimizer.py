import numpy as np
import onnx
import pytest

import onnxpass
from onnxpass import PassError, UsageError
from onnxpass.testing import assert_rewrites, parse_model
from onnxpass_passes.cleanup import onnxoptimizer as foreign
from protos import parse
from rule_cases import build

pytest.importorskip("onnxoptimizer")


def test_a_named_pass_runs_on_large_weights():
    model = build(
        "float[N,16,4,4] x",
        "c = Conv(x, W(16, 16, 3, 3)) y = BatchNormalization(c, W(16), W(16), W(16), P(16))",
    )
    assert_rewrites('onnxoptimizer(passes=["fuse_bn_into_conv"]), fold_constants', model, ["Conv"])


def test_external_weights_are_hidden_from_it(tmp_path):
    weights = {"a": np.full(512, 1, "f"), "b": np.full(512, 100, "f")}
    text = "g (float[512] x) => (float[512] y) { i = Identity(x) p = Add(i, a) y = Add(p, b) }"
    onnxpass.save(parse_model(text, weights=weights), tmp_path / "m.onnx", external_data=True)
    model = assert_rewrites("onnxoptimizer", onnxpass.load(tmp_path / "m.onnx"), ["Add", "Add"])
    assert onnxpass.Runner(model).run({"x": np.zeros(512, "f")})["y"][0] == 101


def test_what_it_drops_is_put_back():
    proto = parse(
        "g (seq(float[N]) s, float[N] x) => (float[N] y, seq(float[N]) t) <float[N] e> { i = Identity(x) e = Exp(i) y = Abs(e) t = SequenceInsert(s, x) }"
    )
    for part in (
        proto,
        proto.graph,
        proto.graph.node[1],
        proto.graph.value_info[0],
        proto.graph.input[1],
    ):
        part.metadata_props.add(key="k", value="v")
    result = assert_rewrites("onnxoptimizer", onnxpass.load(proto)).to_proto()
    assert (result.graph.input, result.graph.output) == (proto.graph.input, proto.graph.output)
    exp = next(node for node in result.graph.node if node.op_type == "Exp")
    for part in (result, result.graph, exp, result.graph.value_info[0]):
        assert [entry.key for entry in part.metadata_props] == ["k"]


def test_ir_version_3_stays():
    text = '<ir_version: 3, opset_import: ["" : 8]> g (float[2] x, float[2] w = {1, 2}) => (float[2] y) { i = Identity(x) y = Add(i, w) }'
    model = assert_rewrites("onnxoptimizer", text, ["Add"])
    assert (model.ir_version, [value.name for value in model.graph.inputs]) == (3, ["x"])


def test_sparse_weights_survive():
    proto = parse("g (float[4] x) => (float[4] y) { i = Identity(x) y = Add(i, w) }")
    parts = (
        onnx.numpy_helper.from_array(np.array([5], "f"), "w"),
        onnx.numpy_helper.from_array(np.array([2])),
    )
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [4]))
    model = onnxpass.load(proto)
    onnxpass.run(model, "onnxoptimizer", require_verified=True)
    assert onnxpass.Runner(model).run({"x": np.zeros(4, "f")})["y"].tolist() == [0, 0, 5, 0]


def test_an_unknown_pass_gets_near_names():
    with pytest.raises(UsageError, match="Did you mean 'fuse_bn_into_conv'"):
        onnxpass.run(build("float[2] x", "y = Abs(x)"), 'onnxoptimizer(passes=["fuse_bn_to_conv"])')


def test_a_crash_of_the_library_is_an_error(monkeypatch):
    monkeypatch.setattr(foreign, "_CHILD", "import os; os.abort()")
    with pytest.raises(PassError, match="onnxoptimizer was ended by signal"):
        onnxpass.run(build("float[2] x", "y = Abs(x)"), "onnxoptimizer")
