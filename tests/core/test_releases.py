"""Programs written against a release keep working, and what it wrote still opens.

Each folder of tests/released holds what that version offered, and the files that it wrote:
`model.onnx` with external data, `pipeline.txt`, and `edited.onnx` and `result.json` from

    onnxpass run model.onnx -o edited.onnx --inline -p @pipeline.txt --json
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxpass
from commands import cli, cli_json
from interface_facts import facts
from protos import normalized

RELEASES = sorted((Path(__file__).parents[1] / "released").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    """Work in a copy of one release's folder."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))


def outputs(path, **feeds):
    session = onnxruntime.InferenceSession(path)
    return dict(zip((o.name for o in session.get_outputs()), session.run(None, feeds), strict=True))


def test_all_that_was_released_is_still_offered():
    # Enums have this parameter from Python 3.11 on.
    offered = {*facts(), "onnxpass.DType takes boundary", "onnxpass.DType may omit boundary"}
    for folder in RELEASES:
        released = (folder / "interface.txt").read_text(encoding="utf-8").splitlines()
        assert [fact for fact in released if fact not in offered] == [], folder.name


@pytest.mark.parametrize("name", ["model.onnx", "edited.onnx"])
def test_a_stored_model_opens_whole(release, name):
    stored = onnx.load(name)
    for tensor in stored.graph.initializer:
        tensor.ClearField("external_data")
    assert normalized(onnxpass.load(name).to_proto()) == normalized(stored)


def test_a_stored_model_is_replaced_with_its_data(release, capsys):
    feeds = {"x": np.ones((3, 16), np.float32), "flip": np.array(True)}
    before = outputs("model.onnx", **feeds)
    assert cli(capsys, "optimize model.onnx -o model.onnx")[0] == 0
    assert len(list(Path().glob("model.onnx*.data"))) == 1
    for name, array in outputs("model.onnx", **feeds).items():
        np.testing.assert_allclose(array, before[name], rtol=1e-5)


def test_a_stored_pipeline_reads_as_it_was_written(release):
    text = Path("pipeline.txt").read_text(encoding="utf-8")
    assert list(map(str, onnxpass.parse_pipeline(text))) == text.splitlines()


def test_a_stored_pipeline_gives_the_stored_model_and_result(release, capsys):
    status, result = cli_json(capsys, "run model.onnx -o again.onnx -p @pipeline.txt")
    stored = json.loads(Path("result.json").read_text(encoding="utf-8"))
    assert status == 0
    assert_has_shape_of(result, stored)
    assert result["before"] == stored["before"]
    assert result["verdict"]["status"] == stored["verdict"]["status"]
    for side in "inputs", "outputs":
        assert result["after"][side] == stored["after"][side]
    assert onnxpass.load("again.onnx").metadata == onnxpass.load("edited.onnx").metadata
    for flip in True, False:
        feeds = {"features": np.eye(2, 16, dtype=np.float32), "flip": np.array(flip)}
        again = outputs("again.onnx", **feeds)
        for name, array in outputs("edited.onnx", **feeds).items():
            np.testing.assert_allclose(again[name], array, rtol=1e-5, atol=1e-6)


def assert_has_shape_of(result, stored):
    """Each stored key is still there, with a value of the same type. Counts by name may differ."""
    assert type(result) is type(stored)
    if isinstance(stored, list) and stored:
        assert_has_shape_of(result[0], stored[0])
    elif isinstance(stored, dict):
        for key in stored.keys() - {"ops", "rules"}:
            assert_has_shape_of(result[key], stored[key])
