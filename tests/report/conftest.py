import pytest

import networks
import onnxpass


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnxpass.save(networks.cnn("batch"), "cnn.onnx")
