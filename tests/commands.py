"""The command line, called in this process."""

import json

from onnxpass.cli import main


def cli(capsys, line, *words):
    status = main([*line.split(), *words])
    return status, *capsys.readouterr()


def cli_json(capsys, line):
    status, out, _ = cli(capsys, line, "--json")
    data = json.loads(out)
    assert data["format_version"] == 1
    return status, data
