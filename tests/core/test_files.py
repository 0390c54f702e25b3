import gzip
import io
import os
import pickle
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxpass
from onnxpass import FileError, Tensor
from onnxpass.cli import main
from onnxpass.io import external
from onnxpass.ir import spill
from onnxpass.testing import parse_model
from protos import normalized, parse

ONES = np.ones(512, np.float32)


def weighted(value=1):
    text = "g (float[512] x) => (float[512] y) { t = Mul(x, a)  y = Max(t, b) }"
    return parse_model(text, weights={"a": ONES * 2 * value, "b": ONES})


def first_output(path):
    return ort.InferenceSession(path).run(None, {"x": ONES})[0][0]


def save_as_onnx_does(path, **options):
    onnx.save(weighted().to_proto(), path, save_as_external_data=True, size_threshold=0, **options)


def optimize(source, target, *flags):
    return main(
        ["optimize", str(source), "-o", str(target), "--require-verified", *map(str, flags)]
    )


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def test_external_weights_are_not_read_until_they_are_needed(tmp_path, monkeypatch):
    onnxpass.save(weighted(), tmp_path / "m.onnx", external_data=True)
    with monkeypatch.context() as patch:
        patch.setattr(external.DataFile, "read", lambda *_: pytest.fail("read"))
        model = onnxpass.load(tmp_path / "m.onnx")
        assert str(model.value("t").type) == "float32[512]"
    assert model.value("a").array[0] == 2


def test_storage_follows_the_input_unless_told(tmp_path):
    onnxpass.save(weighted(), tmp_path / "a.onnx")
    assert optimize(tmp_path / "a.onnx", tmp_path / "b.onnx", "--external-data") == 0
    assert optimize(tmp_path / "b.onnx", tmp_path / "c.onnx") == 0
    assert optimize(tmp_path / "c.onnx", tmp_path / "d.onnx", "--inline") == 0
    assert [name for name in listing(tmp_path) if "data" in name] == ["b.onnx.data", "c.onnx.data"]
    assert first_output(tmp_path / "d.onnx") == 2


def test_a_model_past_the_protobuf_limit_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxpass.model.MAX_PROTO_BYTES", 3000)
    onnxpass.save(weighted(), tmp_path / "m.onnx")
    assert listing(tmp_path) == ["m.onnx", "m.onnx.data"]


def test_the_hugging_face_cache_layout_works(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    save_as_onnx_does(snapshot / "model.onnx", location="model.onnx_data")
    for index, path in enumerate(list(snapshot.iterdir())):
        path.rename(blobs / str(index))
        path.symlink_to(f"../../blobs/{index}")
    assert optimize(snapshot / "model.onnx", tmp_path / "out.onnx") == 0
    assert first_output(tmp_path / "out.onnx") == 2


def test_several_hard_linked_data_files_work(tmp_path):
    save_as_onnx_does(tmp_path / "m.onnx", all_tensors_to_one_file=False)
    os.link(tmp_path / "a", tmp_path / "twin")
    assert optimize(tmp_path / "m.onnx", tmp_path / "out.onnx") == 0
    assert first_output(tmp_path / "out.onnx") == 2


def test_spaces_chinese_and_upper_case_in_names_work(tmp_path):
    model = weighted()
    model.value("a").name = "权重 A"
    onnxpass.save(model, tmp_path / "我的 模型.ONNX", external_data=True)
    assert optimize(tmp_path / "我的 模型.ONNX", tmp_path / "新 模型.ONNX") == 0
    assert onnxpass.load(tmp_path / "新 模型.ONNX").value("权重 A").array[0] == 2


def test_weights_that_change_under_a_loaded_model_are_noticed(tmp_path):
    onnxpass.save(weighted(), tmp_path / "m.onnx", external_data=True)
    model = onnxpass.load(tmp_path / "m.onnx")
    (tmp_path / "m.onnx.data").write_bytes(bytes(9000))
    with pytest.raises(FileError, match="changed after the model was loaded"):
        model.to_proto()


def zipped(name, content=b""):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr(name, content)
    return data.getvalue()


def tarred():
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.onnx"))
    return data.getvalue()


def without_opset():
    proto = weighted().to_proto()
    proto.ClearField("opset_import")
    return proto.SerializeToString()


def assert_one_error(capsys, status, cause):
    out, err = capsys.readouterr()
    assert (status, out, err.count("\n")) == (2, "", 1), err
    assert cause in err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"", "is empty"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (lambda: b"\n<!DOCTYPE html><html></html>", "HTML page"),
        (lambda: weighted().to_proto().SerializeToString()[:999], "cut short"),
        (without_opset, "cut short"),
        (lambda: Tensor(ONES).to_proto().SerializeToString(), "not a"),
        (lambda: zipped("model.onnx"), "zip archive"),
        (lambda: gzip.compress(b"model"), "gzip archive"),
        (tarred, "tar archive"),
        (lambda: b"\x14\0\0\0ORTM" + bytes(20), ".ort format"),
        (lambda: zipped("archive/data.pkl"), "PyTorch"),
        (lambda: pickle.dumps({}, 2), "PyTorch"),
        (lambda: zipped("metadata.json", b'{"keras_version": "3"}'), "Keras"),
        (lambda: b"\x89HDF\r\n\x1a\n" + bytes(20), "Keras"),
    ],
)
def test_a_file_that_is_no_model_is_named(tmp_path, capsys, content, cause):
    (tmp_path / "m.onnx").write_bytes(content())
    assert_one_error(capsys, optimize(tmp_path / "m.onnx", tmp_path / "out.onnx"), cause)
    assert listing(tmp_path) == ["m.onnx"]


def relocate(path, location):
    proto = onnx.load(path, load_external_data=False)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = str(location)
    path.write_bytes(proto.SerializeToString())


def link_out(path, data):
    data.symlink_to(data.rename(path.parent.parent / "elsewhere"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path, data: data.unlink(), "is missing"),
        (lambda path, data: os.truncate(data, 3000), "too short"),
        (
            lambda path, data: data.write_text("version https://git-lfs.github.com/spec/v1"),
            "Git LFS",
        ),
        (lambda path, data: relocate(path, data), "absolute path"),
        (lambda path, data: relocate(path, Path("..", "in", data.name)), "through '..'"),
        (link_out, "link that leads out"),
    ],
)
def test_weights_that_cannot_be_trusted_are_named(tmp_path, capsys, damage, cause):
    (tmp_path / "in").mkdir()
    path = tmp_path / "in" / "m.onnx"
    save_as_onnx_does(path, location="weights")
    damage(path, tmp_path / "in" / "weights")
    assert_one_error(capsys, optimize(path, tmp_path / "out.onnx"), cause)


@pytest.mark.parametrize("flags", [[], ["--no-verify"]])
@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"xx": ONES}, "no input 'xx'. Did you mean 'x'?"),
        ({}, "'x' is missing"),
        ({"x": np.ones(512)}, "takes float32[512], not float64[512]"),
        ({"x": ONES[:3]}, "takes float32[512], not float32[3]"),
        ({"x": np.array([{}], object)}, "pickled array"),
    ],
)
def test_feeds_that_do_not_fit_are_named(tmp_path, capsys, arrays, cause, flags):
    onnxpass.save(weighted(), tmp_path / "m.onnx")
    np.savez(tmp_path / "f.npz", **arrays)
    words = [
        "optimize",
        tmp_path / "m.onnx",
        "-o",
        tmp_path / "o.onnx",
        "--feeds",
        tmp_path / "f.npz",
    ]
    assert_one_error(capsys, main([*map(str, words), *flags]), cause)


def test_bodies_nested_past_the_limit_are_refused():
    proto = parse("g (bool c) => (bool y) {}")
    graph = proto.graph
    for _ in range(60):
        node = graph.node.add(op_type="If", input=["c"], output=["y"])
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    for source in proto, proto.SerializeToString():
        with pytest.raises(FileError, match="nests bodies"):
            onnxpass.load(source)


def test_computed_weights_past_the_budget_leave_memory_and_keep_their_values(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "MEMORY_BUDGET", 3 << 20)
    model = onnxpass.Model()
    b, weights = onnxpass.Builder(model), np.arange(4 << 19, dtype=np.float32).reshape(4, -1)
    b.output(b.Sum(b.input("x", "float32", [1]), *weights), "y")
    held = [value for value in model.graph.initializers if value.constant.extent is None]
    assert len(held) <= 1
    onnxpass.save(model, tmp_path / "m.onnx")
    (y,) = ort.InferenceSession(tmp_path / "m.onnx").run(None, {"x": np.zeros(1, np.float32)})
    assert np.array_equal(y, weights.sum(axis=0))


def test_a_loaded_model_outlives_changes_to_its_file(tmp_path):
    path, weights = tmp_path / "own.onnx", np.arange(100_000, dtype=np.float32)
    model = onnxpass.Model()
    b = onnxpass.Builder(model)
    b.output(b.Add(b.input("x", "float32", [1]), b.constant(weights, name="w")), "y")
    onnxpass.save(model, path)
    loaded = onnxpass.load(path)
    path.write_bytes(b"")
    np.testing.assert_array_equal(loaded.value("w").array, weights)


def large_weights():
    proto = parse("g (float[1] x) => (float[1] y) <float[1] small = {3}> { y = Add(x, small) }")
    for name, dtype in ("a", np.float32), ("odd", np.uint8), ("b", np.float64):
        tensor = onnx.numpy_helper.from_array(np.arange(70_001).astype(dtype), name)
        tensor.doc_string = "It follows the data in the file."
        proto.graph.initializer.append(tensor)
    proto.graph.initializer.append(onnx.helper.make_tensor("typed", 1, [20_000], np.ones(20_000)))
    return proto


def test_large_weights_are_read_round_protobuf(tmp_path):
    onnx.save(large_weights(), tmp_path / "m.onnx")
    model = onnxpass.load(tmp_path / "m.onnx")
    held = [v.name for v in model.graph.initializers if v.constant.proto.ByteSize() > 100]
    assert held == ["typed"]
    assert model.value("b").array.flags.aligned
    assert normalized(model.to_proto()) == normalized(large_weights())


def test_a_file_with_large_weights_that_is_damaged_is_named(tmp_path):
    path, proto = tmp_path / "m.onnx", large_weights()
    data = proto.SerializeToString()
    for length in 9, 5000, 300_000, len(data) - 7:
        path.write_bytes(data[:length])
        with pytest.raises(FileError, match="cut short"):
            onnxpass.load(path)
    proto.graph.initializer[1].dims[0] += 1
    onnx.save(proto, path)
    assert [fault.kind for fault in onnxpass.check(path)] == ["weights"]
