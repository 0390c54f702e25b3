import sys

from commands import cli


def test_without_the_extra_convert_says_what_to_install(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "keras", None)
    status, _, err = cli(capsys, "convert m.keras -o m.onnx")
    assert (status, "pip install 'onnxpass[keras]'" in err) == (2, True)
