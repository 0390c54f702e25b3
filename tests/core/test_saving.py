"""A save loses nothing: not the files that the run reads, nor the earlier model, nor its mode."""

import errno
import os
import stat
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import onnxpass
from commands import cli
from onnxpass import DType, FileError, OnnxpassWarning, Tensor
from onnxpass.io import external, files, write
from protos import normalized, parse

X = np.ones((1, 32), np.float32)
TEXT_SUFFIXES = [".json", ".textproto", ".onnxtxt"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs file modes and symlinks")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def layer(weight=1.0, activation="Relu"):
    """activation(x @ w), with a weight large enough to go to external data."""
    proto = parse(
        f"g (float[1, 32] x) => (float[1, 32] y) {{ h = MatMul(x, w) y = {activation}(h) }}"
    )
    proto.graph.initializer.append(numpy_helper.from_array(np.full((32, 32), weight, "f"), "w"))
    return proto


def save_as_onnx_does(proto, path, location=None):
    onnx.save(proto, path, save_as_external_data=True, location=location or f"{path}.data")


def output(path):
    return ort.InferenceSession(path).run(None, {"x": X})[0][0, 0]


def contents():
    return {path.name: path.read_bytes() for path in sorted(Path().iterdir())}


@pytest.mark.parametrize(
    "line",
    [
        "optimize a.onnx -o out.onnx --report a.onnx.data",
        "optimize a.onnx -o out.onnx --report ./a.onnx",
        "optimize a.onnx -o a.onnx.data",
        "optimize a.onnx -o out.onnx --report out.onnx",
        "optimize a.onnx -o out.onnx --report out.onnx.data",
        "merge a.onnx b.onnx -o out.onnx --connect y=x --report b.onnx",
        "merge b.onnx a.onnx -o a.onnx.data --connect y=x",
        "export-weights b.onnx -o out.onnx --files w=b.onnx",
        "export-weights a.onnx -o out.onnx --files w=a.onnx.data",
        "export-weights a.onnx -o b.onnx --files w=b.onnx",
        "replace-weights a.onnx -o out.onnx --weights w=w.npy --report w.npy",
        "optimize a.onnx -o out.onnx --feeds f.npz --report f.npz",
        "run a.onnx -o p.txt -p @p.txt",
        "optimize a.onnx -o out.onnx --plugin plugin.py --report plugin.py",
        "bench b.onnx a.onnx --seconds 0.01 --report a.onnx.data",
    ],
)
def test_a_command_does_not_destroy_a_file_that_it_reads(capsys, monkeypatch, line):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    save_as_onnx_does(layer(), "a.onnx")
    onnx.save(layer(), "b.onnx")
    np.savez("f.npz", x=X)
    np.save("w.npy", np.eye(32, dtype="f"))
    Path("p.txt").write_text("simplify")
    Path("plugin.py").write_text("")
    before = contents()
    status, _, error = cli(capsys, line)
    assert status == 2
    assert any(cause in error for cause in ("would overwrite", "cannot both go", "goes there"))
    assert contents() == before


@posix_only
def test_a_file_that_is_read_through_a_link_is_kept(capsys):
    onnx.save(layer(), "m.onnx")
    Path("link.onnx").symlink_to("m.onnx")
    assert cli(capsys, "optimize link.onnx -o out.onnx --report m.onnx")[0] == 2


def test_the_result_may_replace_any_model_that_is_read(capsys):
    save_as_onnx_does(layer(), "a.onnx")
    save_as_onnx_does(layer(2, "Neg"), "b.onnx")
    assert cli(capsys, "merge a.onnx b.onnx -o b.onnx --connect y=x")[0] == 0
    assert list(contents()) == ["a.onnx", "a.onnx.data", "b.onnx", "b.onnx.data"]
    assert (output("a.onnx"), output("b.onnx")) == (32, -2048)


def test_save_does_not_write_a_model_over_its_weights():
    save_as_onnx_does(layer(), "m.onnx")
    with pytest.raises(FileError, match=r"would overwrite the weights of m\.onnx"):
        onnxpass.save(onnxpass.load("m.onnx"), "m.onnx.data")


@pytest.mark.parametrize("out", ["in.onnx", "out.onnx"])
def test_the_same_command_writes_the_same_files_each_time(capsys, out):
    save_as_onnx_does(layer(), "in.onnx")
    save_as_onnx_does(layer(), "layout.onnx")  # Its data's name ends as the result's does.
    results = []
    for _ in range(3):
        assert cli(capsys, f"optimize in.onnx -o {out} --no-verify")[0] == 0
        results.append(contents())
    assert results[0] == results[1] == results[2]
    assert [name for name in results[0] if name.startswith(out)] == [out, f"{out}.data"]
    assert output(out) == 32


@pytest.mark.parametrize("is_windows", [False, True])
def test_a_model_stays_usable_after_it_replaced_its_own_data(monkeypatch, is_windows):
    monkeypatch.setattr(external, "_OPEN_FILES_CAN_GO", not is_windows and os.name != "nt")
    onnxpass.save(layer(), "m.onnx", external_data=True)
    model = onnxpass.load("m.onnx")
    onnxpass.save(layer(5), "m.onnx", external_data=True)
    onnxpass.save(model, "m.onnx")
    assert output("m.onnx") == 32


def test_a_file_system_without_links_will_do(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    for weight in 1, 5:
        onnxpass.save(layer(weight), "m.onnx", external_data=True)
    assert list(contents()) == ["m.onnx", "m.onnx.data"]
    assert output("m.onnx") == 160


def test_data_that_a_copy_of_the_model_reads_is_kept():
    save_as_onnx_does(layer(), "m.onnx")
    Path("m.bak").write_bytes(Path("m.onnx").read_bytes())
    for _ in range(2):
        onnxpass.save(layer(5), "m.onnx", external_data=True)
        assert list(contents()) == ["m.bak", "m.onnx", "m.onnx.1.data", "m.onnx.data"]
        assert (output("m.bak"), output("m.onnx")) == (32, 160)


def test_an_unknown_file_that_has_the_datas_name_is_kept():
    Path("m.onnx.data").write_bytes(b"notes")
    onnxpass.save(layer(), "m.onnx", external_data=True)
    onnxpass.save(layer(), "m.onnx", external_data=False)
    assert list(contents()) == ["m.onnx", "m.onnx.data"]
    assert contents()["m.onnx.data"] == b"notes"


def test_data_that_the_input_in_another_folder_reads_is_kept(capsys):
    Path("sub").mkdir()
    onnxpass.save(layer(), "sub/out.onnx", external_data=True)
    proto = onnx.load("sub/out.onnx", load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = "sub/out.onnx.data"
    Path("in.onnx").write_bytes(proto.SerializeToString())
    np.save("w.npy", np.full((32, 32), 5, "f"))
    assert cli(capsys, "replace-weights in.onnx -o sub/out.onnx --weights w=w.npy")[0] == 0
    assert (output("in.onnx"), output("sub/out.onnx")) == (32, 160)


@pytest.mark.parametrize("failing_sync", [1, 2, 3])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_leaves_the_earlier_model(monkeypatch, error, failing_sync):
    onnxpass.save(layer(), "m.onnx", external_data=True)
    before, calls = contents(), []

    def sync(_):
        calls.append(None)
        if len(calls) == failing_sync:
            raise error

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises((FileError, KeyboardInterrupt)):
        onnxpass.save(layer(5), "m.onnx", external_data=True)
    assert contents() == before


def test_an_export_to_a_full_disk_keeps_the_earlier_file(capsys, monkeypatch):
    def sync(_):
        raise OSError(errno.ENOSPC, "No space left")

    onnx.save(layer(), "m.onnx")
    Path("w.npy").write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", sync)
    assert cli(capsys, "export-weights m.onnx -o out.onnx --files w=w.npy --no-verify")[0] == 2
    assert contents()["w.npy"] == b"earlier"


def test_a_kill_after_any_rename_leaves_a_model_with_its_own_data(monkeypatch):
    onnxpass.save(layer(1, "Relu"), "m.onnx", external_data=True)
    states, replace = [], Path.replace

    def recording(source, target):
        replace(source, target)
        states.append(contents())

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", recording)
        onnxpass.save(layer(2, "Neg"), "m.onnx", external_data=True)
    finished, outputs = contents(), []
    for number, state in enumerate(states):
        folder = Path(f"killed{number}")
        folder.mkdir()
        for name, data in state.items():
            (folder / name).write_bytes(data)
        outputs.append(output(folder / "m.onnx"))
        onnxpass.save(layer(2, "Neg"), folder / "m.onnx", external_data=True)
        assert {path.name: path.read_bytes() for path in folder.glob("m.*")} == finished
    assert outputs == [32, -64, -64, -64]


def test_a_save_that_is_overtaken_does_not_mix_graph_and_weights(monkeypatch):
    write_data = write.write_data

    def overtaken(*arguments):
        """Another run saves its data first, and its model comes into place last."""
        monkeypatch.setattr(write, "write_data", write_data)
        onnxpass.save(layer(2, "Neg"), "out.onnx", external_data=True)
        Path("out.onnx").rename("pending")
        write_data(*arguments)

    monkeypatch.setattr(write, "write_data", overtaken)
    onnxpass.save(layer(1, "Relu"), "out.onnx", external_data=True)
    assert output("out.onnx") == 32
    Path("pending").replace("out.onnx")
    assert output("out.onnx") == -64


def test_saves_at_once_never_mix_graph_and_weights(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    models, seen = [onnxpass.load(layer(1, "Relu")), onnxpass.load(layer(2, "Neg"))], []

    def save_and_look(model):
        for _ in range(10):
            onnxpass.save(model, "m.onnx", external_data=True)
            with files.folder_lock(Path()):
                seen.append(output("m.onnx"))

    threads = [threading.Thread(target=save_and_look, args=[model]) for model in models]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(seen) == 20
    assert set(seen) <= {32, -64}
    assert list(contents()) == ["m.onnx", "m.onnx.data"]


def test_a_load_that_a_save_overtakes_does_not_mix_graph_and_weights(monkeypatch):
    def read_and_be_overtaken(path):
        proto = onnx.load(path, load_external_data=False)
        onnxpass.save(layer(2, "Neg"), path, external_data=True)
        return proto, []

    onnxpass.save(layer(), "m.onnx", external_data=True)
    monkeypatch.setattr("onnxpass.model.read_proto", read_and_be_overtaken)
    with pytest.raises(FileError, match="replaced while it was being read"):
        onnxpass.load("m.onnx")


@posix_only
@pytest.mark.parametrize("location", ["m.onnx.data", "weights"])
def test_private_weights_stay_private(capsys, location):
    save_as_onnx_does(layer(), "m.onnx", location)
    for path in Path().iterdir():
        path.chmod(0o600)
    umask = os.umask(0o022)
    try:
        assert cli(capsys, "optimize m.onnx -o m.onnx --no-verify")[0] == 0
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path().iterdir()} == {0o600}


@pytest.mark.parametrize("out", ["out.ort", "out.ORT", "out.engine", "out.onnx.gz"])
def test_the_suffix_of_another_format_is_refused(capsys, out):
    onnx.save(layer(), "m.onnx")
    status, _, error = cli(capsys, f"optimize m.onnx -o {out}")
    assert (status, list(contents())) == (2, ["m.onnx"])
    assert "Use .onnx" in error


def test_the_streamed_file_is_the_proto():
    onnxpass.save(layer(), "m.onnx")
    assert normalized(onnx.load("m.onnx")) == normalized(layer())


@pytest.mark.parametrize("suffix", TEXT_SUFFIXES)
@pytest.mark.parametrize("external_data", [False, True])
def test_text_formats_load_with_a_bom_and_crlf(suffix, external_data):
    path = Path(f"m{suffix}")
    for weight in 1, 2:
        onnxpass.save(layer(weight), path, external_data=external_data)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert (onnxpass.load(path).value("w").array == 2).all()
    assert len(contents()) == 1 + external_data


def test_a_text_model_in_utf16_is_named():
    Path("m.onnxtxt").write_text(onnxpass.to_text(layer()), encoding="utf-16")
    with pytest.raises(FileError, match="is not UTF-8 text"):
        onnxpass.load("m.onnxtxt")


def hard_values(dtype):
    if dtype is DType.STRING:
        return np.array(['a"b\\', "\n\0é", ""], object)
    if dtype.is_float or "COMPLEX" in dtype.name:
        return np.array([1 / 3, -0.0, np.nan, np.inf, -np.inf, 1e-42, 6]).astype(dtype.numpy)
    return np.array([0, 1, -1, 7, -8, 2**63 - 1, -(2**63)]).astype(dtype.numpy)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("suffix", TEXT_SUFFIXES)
def test_text_formats_keep_every_dtype_and_any_name(suffix):
    model = onnxpass.Model()
    model.ir_version = onnx.IR_VERSION
    b = onnxpass.Builder(model)
    known = [dtype for dtype in list(DType)[1:] if dtype in onnx.TensorProto.DataType.values()]
    for dtype in known:
        array = hard_values(dtype)
        for data in array, array[:1].reshape(()), array[:0]:
            b.output(b.constant(Tensor(data)), f'{dtype} "{data.shape}"\\\né')
    b.output(
        b.op(
            "Odd-op", b.input("inf", "float32", ["a b", 0, None]), domain="my-domain", low=-np.inf
        ),
        "y",
    )
    model.value("y").declare(onnxpass.TensorType.of("float32", []))
    onnxpass.save(model, f"m{suffix}")
    again = onnxpass.load(f"m{suffix}")
    assert repr(again) == repr(model)
    assert again.value("y").producer.attributes == {"low": -np.inf}
    for old in model.graph.outputs[:-1]:
        assert again.value(old.name).constant.digest == old.value.constant.digest, old.name


def test_what_onnx_text_cannot_hold_is_refused_or_named():
    model = onnxpass.load(layer())
    node = model.value("y").producer
    node.doc_string = "The activation."
    with pytest.warns(OnnxpassWarning, match="no doc strings"):
        onnxpass.save(model, "m.onnxtxt")
    before = contents()
    values, indices = (Tensor(array).to_proto() for array in (np.float32([1]), np.int64([0])))
    model.graph.add_source("s", initializer=onnx.helper.make_sparse_tensor(values, indices, [4]))
    with pytest.raises(FileError, match=r"cannot hold .*sparse.*Save it as \.onnx"):
        onnxpass.save(model, "m.onnxtxt")
    assert contents() == before
