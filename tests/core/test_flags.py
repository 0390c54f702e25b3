"""Flags as people type them give the meant result, or a message that names the cause."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

import onnx
import pytest

import onnxpass
from commands import cli, cli_json
from onnxpass.cli.words import Reader
from protos import parse

IMAGE = "g (float[N, 3, H, W] x) => (float[N, 3, H, W] y, float[N, 3, H, W] z) { y = Relu(x) z = Neg(x) }"
SHAPE = tuple[int | str | None, ...]


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(IMAGE), "m.onnx")


def edited(capsys, command, flags):
    status, _, error = cli(capsys, f"{command} m.onnx -o o.onnx --no-verify", *shlex.split(flags))
    assert status == 0, error
    return onnxpass.load("o.onnx")


def shapes(*words):
    return {key: list(shape) for key, shape in Reader().mapping(words, str, SHAPE).items()}


@pytest.mark.parametrize(
    "word",
    [
        *(
            "x=1,3,8,8",
            "x=[1, 3, 8, 8]",
            "x=(1,3,8,8)",
            "x = 1, 3, 8, 8",
            "x=1,3,8,8,",
            "x=1,3,8,8;",
        ),
        *("x=1x3x8x8", "x=1X3X8X8", "x=1 x 3 x 8 x 8", "x=1*3*8*8", "x=1 3 8 8", "x=1,3,8.0,08"),
        *("x:1,3,8,8", "x:1x3x8x8", "'x':1x3x8x8", "x:[1,3,8,8]", '{"x": [1, 3, 8, 8]}'),
        "x=torch.Size([1, 3, 8, 8])",
    ],
)
def test_a_shape_is_read_as_other_tools_write_it(word):
    assert shapes(word) == {"x": [1, 3, 8, 8]}


@pytest.mark.parametrize(
    "word",
    [
        "in:0=1,3,y=4",
        "in:0=1,3 y=4",
        "in:0=1,3; y=4",
        "in:0:1x3,y:4",
        "in:0:1,3 y:4",
        "in:0=[1, 3], y=[4]",
    ],
)
def test_several_shapes_fit_in_one_word(word):
    assert shapes(word) == {"in:0": [1, 3], "y": [4]}


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("(batch,3,8,8)", ["batch", 3, 8, 8]),
        ("Nx3xHxW", ["N", 3, "H", "W"]),
        ("-1x3x?", [-1, 3, "?"]),
        ("None,max_len", [None, "max_len"]),
        ("max1", ["max1"]),
        ("2*n,past + 1,min(a, 2)", ["2*n", "past + 1", "min(a, 2)"]),
        ('["3d", 2]', ["3d", 2]),
        ("", []),
        ("[]", []),
    ],
)
def test_dims_keep_their_names(text, shape):
    assert shapes(f"x={text}") == {"x": shape}


@pytest.mark.parametrize(
    "text",
    ["1,3,8.5", "1,3,224px", "1,8x8", "(1,3", "1,3]", "1;3", "1,,3", "1,3 8", "1.3.8", "1,1e3"],
)
def test_a_mistyped_size_does_not_become_a_dynamic_dim(text):
    with pytest.raises(ValueError, match=r"neither a whole number|empty item"):
        shapes(f"x={text}")


@pytest.mark.parametrize(
    "expression",
    [
        "Softmax(y, axis=1)",
        "y[:, 0]",
        "a == b",
        "a ==b",
        "a <= b",
        "y if a>=b else z",
        "t('a,b=c') * 2",
        "a !=b",
    ],
)
def test_an_expression_is_not_cut(expression):
    assert Reader().mapping([f"p={expression}"], str, str) == {"p": expression}
    assert Reader("p".__eq__).mapping([f"p={expression}, q=y"], str, str) == {
        "p": expression,
        "q": "y",
    }


def test_values_take_the_type_of_their_option():
    axes = Reader().mapping(
        ["0=batch", "x=0:batch,1:seq", "x=2:width"], int | str, str | Mapping[int, str]
    )
    assert axes == {0: "batch", "x": {0: "batch", 1: "seq", 2: "width"}}
    assert Reader().items(["640x480", "3"], int) == [640, 480, 3]
    anything = Reader().mapping(["a=false,b=1,2,c=ij,jk->ik"], str, Any)
    assert anything == {"a": False, "b": (1, 2), "c": "ij,jk->ik"}


def test_a_shape_reaches_the_model(capsys):
    assert edited(capsys, "set-shape", "--shapes x:1x3x8x8").value("x").shape == (1, 3, 8, 8)
    status, _, error = cli(capsys, "set-shape m.onnx -o o.onnx --shapes x=1,3,8.5,8")
    assert (status, error) == (
        2,
        "error: --shapes: '8.5' is neither a whole number nor the name of a dim\n",
    )


def test_pairs_joined_by_a_comma_are_not_one_name(capsys):
    model = edited(capsys, "rename", "--names x=image,y=scores")
    assert [model.graph.inputs[0].name, model.graph.outputs[0].name] == ["image", "scores"]
    onnx.save(parse("g (float[1, 8] x) => (float[1, 8] y) { y = Relu(x) }"), "m.onnx")
    assert (
        str(edited(capsys, "unfreeze", "--axes 0=batch,1=seq").value("x").type)
        == "float32[batch, seq]"
    )


@pytest.mark.parametrize(
    "flags", ["--keep z --keep y", "--keep z,y", "--keep 'z, y'", """--keep '["z", "y"]'"""]
)
def test_a_list_is_repeated_or_joined(capsys, flags):
    assert [output.name for output in edited(capsys, "prune-outputs", flags).graph.outputs] == [
        "z",
        "y",
    ]


def test_free_text_stays_whole(capsys):
    line = "set-metadata m.onnx -o o.onnx --no-verify --entries a=1,b=2 --entries"
    status, _, error = cli(capsys, line, "names= 0=cat, 1=dog")
    assert (status, error.count("For several pairs, repeat the flag")) == (0, 1)
    assert onnxpass.load("o.onnx").metadata == {"a": "1,b=2", "names": " 0=cat, 1=dog"}


def test_a_name_that_has_a_comma_stays_whole(capsys):
    onnx.save(
        parse(
            'g (float[1] x) => (float[1] "a,b", float[1] a, float[1] b) { "a,b" = Neg(x) a = Abs(x) b = Exp(x) }'
        ),
        "m.onnx",
    )
    assert [
        output.name for output in edited(capsys, "prune-outputs", "--keep a,b").graph.outputs
    ] == ["a,b"]


def test_several_words_after_a_flag_get_the_way_out(capsys):
    status, _, error = cli(capsys, "prune-outputs m.onnx -o o.onnx --keep y z")
    assert status == 2
    assert "repeat the flag" in error


def test_a_value_may_start_with_a_minus(capsys):
    onnx.save(parse("g (float[1, 8] x) => (float[1, 8] y) { y = Relu(x) }"), "m.onnx")
    assert str(edited(capsys, "unfreeze", "--axes -1=seq").value("x").type) == "float32[1, seq]"


@pytest.mark.parametrize(
    "flags", ["--shape x:2x3x4x5", "--shape x=2,3,4,5", "--size N=2,H=4 --size W:5"]
)
def test_sizes_are_read_as_shapes_are(capsys, flags):
    assert cli_json(capsys, f"info m.onnx {flags}")[1]["flops"]["shapes"] == {"x": [2, 3, 4, 5]}


def test_pipeline_text_takes_the_constants_of_json():
    [append] = onnxpass.parse_pipeline('append(outputs={"p": "Softmax(y)"}, keep=true)')
    assert append.keep is True


PLUGIN = """
from dataclasses import dataclass
from onnxpass import Pass

@dataclass(frozen=True)
class ShowSettings(Pass):
    threads: int = 3
    max_error: float | None = None

    def run(self, model, context):
        context.note(f"{self.threads} {context.runtime.threads} {self.max_error} {context.max_error}")
"""


def test_one_flag_serves_the_run_and_an_option_of_its_name(capsys, tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    onnxpass.registry.cache_clear()
    line = "show-settings m.onnx -o o.onnx --no-verify --json --plugin plugin.py"
    for flags, note in ("", "3 0 None None"), ("--threads 2 --max-error 0.5", "2 2 0.5 0.5"):
        assert json.loads(cli(capsys, f"{line} {flags}")[1])["notes"] == [note]
        onnxpass.registry.cache_clear()
