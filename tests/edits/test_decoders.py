"""Merging by a switch, and splitting in two."""

import numpy as np
import pytest

import onnxpass
from commands import cli, cli_json
from editing import assert_same, edited, interface, outputs, refused
from networks import WIDTH, decoder, prompt
from onnxpass import Runner
from onnxpass.testing import parse_model
from onnxpass_passes import KeepHalf, Merge


def names(items):
    return [item.name for item in items]


def stored_bytes(model):
    return sum(value.constant.nbytes for value in model.graph.initializers)


def test_a_switch_picks_either_model_and_the_weights_are_stored_once():
    model = edited(
        decoder(cache=False),
        Merge([decoder()], switch="use_cache"),
        feeds=[prompt(2), prompt(1, past=2)],
    )
    assert [node.op_type for node in model.graph.nodes] == ["If"]
    assert stored_bytes(model) < 1.01 * stored_bytes(decoder())
    assert interface(model).startswith(
        "input_ids: int64[batch, seq], attention_mask: int64[batch, total], position_ids: int64[batch, seq], "
        f"past_key_values.0.key: float32[batch, 1, past, {WIDTH}]"
    )
    assert "use_cache: bool[1] ->" in interface(model)
    for merged in model, edited(model.copy(), "optimize"):
        first = Runner(merged).run({**prompt(3, past=0), "use_cache": np.array([False])})
        assert_same(first, Runner(decoder(cache=False)).run(prompt(3)))
        later = Runner(merged).run({**prompt(1, past=3), "use_cache": np.array([True])})
        assert_same(later, Runner(decoder()).run(prompt(1, past=3)))


def test_the_inputs_of_a_switch_suit_both_models():
    first = parse_model(
        """g (float[N,N] x, float[2] k) => (float[N,N] y, float[N,N] extra) <float[1] w = {2}> {
      y = Mul(x, w)  extra = Identity(x) }""",
        opset=11,
    )
    second = parse_model(
        "g (float[N,M] x, float[3] k) => (float[N,M] y) <float[1] w = {3}> { y = Mul(x, w) }"
    )
    model = edited(first, Merge([second], switch="flag"))
    assert interface(model).startswith("x: float32[N, M], k: float32[?], flag: bool[1] ->")
    assert outputs(model, x=[[1]], k=[0, 0], flag=[False]) == {"y": [[2]], "extra": [[1]]}
    assert outputs(model, x=[[1, 2]], k=[0, 0, 0], flag=[True]) == {"y": [[3, 6]], "extra": []}


def test_the_branches_of_a_switch_may_differ_in_shape_at_any_opset():
    first = parse_model("g (float[2] x) => (float[2] y) { y = Neg(x) }", opset=9)
    second = parse_model("g (float[2] x) => (float[1] y) { y = ReduceSum(x) }", opset=10)
    model = edited(first, Merge([second], switch="flag"))
    assert [outputs(model, x=[1, 2], flag=[flag])["y"] for flag in (0, 1)] == [[-1, -2], [3]]


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        ("g (double[2] x) => (float[2] y) { y = Cast<to=1>(x) }", {}, r"'x' is float32\[2\] in the first"),
        ("g (float[2] x) => (float[2] z) { z = Neg(x) }", {}, "none of the first model's outputs"),
        ("g (float[2] flag) => (float[2] y) { y = Neg(flag) }", {}, "named 'flag'"),
        ("g (float[2] x) => (float[2] y) { y = Neg(x) }", {"connect": {"y": "x"}}, "none of connect"),
    ],
)  # fmt: skip
def test_what_a_switch_refuses(other, options, message):
    model = parse_model("g (float[2] x) => (float[2] y) { y = Abs(x) }")
    refused(model, Merge([parse_model(other)], switch="flag", **options), message)


def in_turn(first, second, feeds):
    found = dict(feeds)
    for half in first, second:
        found |= Runner(half).run({name: found[name] for name in names(half.graph.inputs)})
    return found


def halves(build, *at):
    return [edited(build(), KeepHalf(at, half)) for half in ("first", "second")]


def test_neither_half_of_a_decoder_keeps_an_input_for_its_shape():
    first, second = halves(decoder, "layer0")
    assert names(first.graph.inputs)[3:] == ["past_key_values.0.key", "past_key_values.0.value"]
    assert names(first.graph.outputs) == ["layer0", "present.0.key", "present.0.value"]
    assert names(second.graph.inputs) == [
        "layer0",
        "attention_mask",
        "past_key_values.1.key",
        "past_key_values.1.value",
    ]
    expected, found = (
        Runner(decoder()).run(prompt(2, past=3)),
        in_turn(first, second, prompt(2, past=3)),
    )
    assert_same({name: found[name] for name in expected}, expected)


@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        ("h = MatMul(x, w)  m = Relu(h)  y = Add(m, h)", ["m", "h"]),
        ("h = Neg(x)  m = Relu(h)  y = Add(m, h)", ["m", "x"]),
        ("m = ReduceSum(x)  s = Shape(x)  y = Expand(m, s)", ["m", "s"]),
        ("m = MatMul(x, w)  t = Transpose(w)  y = MatMul(m, t)", ["m"]),
    ],
)
def test_what_the_second_half_is_handed(body, inputs):
    def build():
        return parse_model(
            f"g (float[N,2] x) => (float[N,2] y) <float[2,2] w = {{1, -2, 3, 4}}> {{ {body} }}"
        )

    first, second = halves(build, "m")
    assert names(second.graph.inputs) == inputs
    feeds = {"x": np.float32([[1, 2], [-3, 4], [0, 1]])}
    assert_same({"y": in_turn(first, second, feeds)["y"]}, Runner(build()).run(feeds))


def test_a_random_tensor_is_drawn_once():
    model = parse_model(
        "g (float[2] x) => (float[2] y) { r = RandomNormalLike(x)  m = Add(x, r)  y = Sub(m, r) }"
    )
    onnxpass.run(model, KeepHalf(["m"], "second"), verify=False)
    assert names(model.graph.inputs) == ["m", "r"]


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ("logits", "no second half"),
        ("input_ids", "is not computed"),
        ("x*", "no tensor or node matches"),
    ],
)
def test_where_there_is_no_split(at, message):
    refused(decoder(), KeepHalf([at], "first"), message)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnxpass.save(decoder(), "decode.onnx", external_data=True)
    onnxpass.save(decoder(cache=False), "prefill.onnx")
    return tmp_path


@pytest.mark.parametrize("first", ["a.onnx", "decode.onnx"])
def test_the_split_command_and_merging_its_halves(files, capsys, first):
    status, data = cli_json(capsys, f"split decode.onnx --at layer0 -o {first} -o b.onnx")
    assert (status, [data[half]["verdict"]["status"] for half in ("first", "second")]) == (
        0,
        ["verified"] * 2,
    )
    line = f"merge {first} b.onnx -o whole.onnx --connect layer*=layer* --share *mask --require-verified"
    assert cli(capsys, line)[0] == 0
    feeds = prompt(2, past=3)
    expected, found = Runner(decoder()).run(feeds), Runner(onnxpass.load("whole.onnx")).run(feeds)
    assert found.keys() == expected.keys()
    assert_same({name: found[name] for name in expected}, expected)


@pytest.mark.parametrize(
    ("outs", "message"),
    [
        ("-o a.onnx", "give -o twice"),
        ("-o a.onnx -o a.onnx", "cannot both go"),
        ("-o a.onnx -o decode.onnx.data", "overwrite"),
    ],
)
def test_a_split_that_cannot_be_written_writes_nothing(files, capsys, outs, message):
    before = {path: path.read_bytes() for path in files.iterdir()}
    status, _, error = cli(capsys, f"split decode.onnx --at layer0 {outs}")
    assert (status, message in error) == (2, True)
    assert {path: path.read_bytes() for path in files.iterdir()} == before


def test_the_merge_command_takes_a_switch(files, capsys):
    assert (
        cli(
            capsys,
            "merge prefill.onnx decode.onnx -o both.onnx --switch use_cache --require-verified",
        )[0]
        == 0
    )
    assert onnxpass.load("both.onnx").graph.inputs[-1].name == "use_cache"
