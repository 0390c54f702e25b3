import onnx

from commands import cli_json
from protos import parse

NORMALIZED = """g (float[1,1,4,4] x) => (float[1,1,4,4] y) <float[1,1,1,1] w = {0.5}, float[1] c = {0.3}> {
  t = Conv(x, w)  y = BatchNormalization(t, c, c, c, c) }"""


def test_rules_to_skip_may_be_listed_with_commas(capsys):
    onnx.save(parse(NORMALIZED), "m.onnx")
    for flags, nodes in ("", 1), ("--skip fold_into_layer_before,fold_into_layers_after", 2):
        assert cli_json(capsys, f"optimize m.onnx -o o.onnx --no-verify {flags}")[0] == 0
        assert len(onnx.load("o.onnx").graph.node) == nodes
