"""onnxpass inside another program."""

import copy
import gc
import pickle
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxpass
from onnxpass import OnnxpassError, UsageError
from protos import parse


def layer(width=32):
    text = (
        f"g (float[1, {width}] x) => (float[1, {width}] y) {{ h = MatMul(x, w) y = Identity(h) }}"
    )
    proto = parse(text)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(width, dtype="f"), "w"))
    return proto


@pytest.fixture
def tensors(monkeypatch):
    """The tensors that were made and are still alive, while the collector is off."""
    alive, init = weakref.WeakSet(), onnxpass.Tensor.__init__

    def recording(self, *arguments):
        init(self, *arguments)
        alive.add(self)

    monkeypatch.setattr(onnxpass.Tensor, "__init__", recording)
    gc.disable()
    yield alive
    gc.enable()


@pytest.mark.parametrize("verify", [False, True])
def test_optimize_lets_go_of_the_weights_that_it_loaded(tensors, verify):
    onnxpass.optimize(layer(), verify=verify)
    assert not len(tensors)


@pytest.mark.parametrize("verify", [False, True])
def test_a_dropped_model_frees_its_weights_at_once(tensors, tmp_path, verify):
    model = onnxpass.load(layer(512))
    gc.collect()  # As it would have in a longer life.
    model.metadata["key"] = "text"
    result = onnxpass.run(model, "optimize", verify=verify)
    onnxpass.save(model, tmp_path / "m.onnx")
    assert len(tensors)
    del model
    assert not len(tensors)
    assert result.changed


def test_the_parts_of_a_dropped_model_still_work():
    model = onnxpass.load(layer(512))
    graph = model.graph
    assert graph.module is model
    del model
    assert graph.initializers[0].array.trace() == 512
    assert graph.outputs[0].value.shape == (1, 512)
    assert onnxpass.run(graph.module, "optimize").after.nodes == 1


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, onnxpass.load, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_model_can_be_copied(duplicate):
    model = onnxpass.load(layer())
    twin = duplicate(model)
    assert twin.to_proto() == model.to_proto()
    onnxpass.run(twin, "optimize", verify=False)
    assert (len(twin.graph.nodes), len(model.graph.nodes)) == (1, 2)


def test_each_call_takes_each_form_of_a_model(tmp_path):
    proto, path, out = layer(), tmp_path / "m.onnx", tmp_path / "out.onnx"
    onnxpass.save(proto, path)
    optimized = onnxpass.optimize(proto, verify=False)
    for source in path, str(path), path.read_bytes(), proto, onnxpass.load(proto):
        assert onnxpass.optimize(source, verify=False) == optimized
        onnxpass.save(source, out)
        assert out.read_bytes() == path.read_bytes()
        assert onnxpass.info(source).to_json()["ops"] == {"Identity": 1, "MatMul": 1}
        assert onnxpass.check(source) == []
        assert not onnxpass.diff(source, proto, values=False).is_different
        assert "MatMul" in onnxpass.to_text(source)


def test_a_wrong_argument_is_named():
    with pytest.raises(
        UsageError, match="a model is a path, bytes, a ModelProto or a Model, not G"
    ):
        onnxpass.load(layer().graph)
    with pytest.raises(UsageError, match="a model and then a path"):
        onnxpass.save(Path("m.onnx"), layer())


def test_errors_cross_a_process_pool():
    class Swap(onnxpass.Pass):
        def run(self, model, context):
            model.value("y").producer.op_type = "Neg"

    [x] = onnxpass.variables("x")

    @onnxpass.rule(onnxpass.op.Identity(x))
    def crash(b, x):
        raise KeyError

    class Crash(onnxpass.RulePass):
        rules = (crash,)

    for faulty in Swap(), Crash():
        with pytest.raises(OnnxpassError) as caught:
            onnxpass.run(onnxpass.load(layer()), faulty)
        again = pickle.loads(pickle.dumps(caught.value))
        assert (type(again), str(again)) == (type(caught.value), str(caught.value))
