import numpy as np
import pytest

import onnxpass
from editing import edited, interface, outputs, refused
from networks import encoder, tokens
from onnxpass import OnnxpassWarning, Runner
from onnxpass.cli import main
from onnxpass.testing import parse_model
from onnxpass_passes import Merge

CHAIN = """g (float[N,2] x) => (float[N,2] y) <float two = {2}> {
  [double] a = Mul(x, two)  [drop] b = Dropout(a)  [negate] c = Neg(b)  [sum] y = Add(c, x) }"""
LOOP = """g (int64 n, float[2] x) => (float[2] y) { e = Abs(x)
  y = Loop(n, "", x) <body = b (int64 i, bool go, float[2] s) => (bool more, float[2] t) {
    more = Identity(go)  [step] u = Add(s, e)  t = Identity(u) }> }"""


@pytest.fixture(params=[9, 21])
def chain(request):
    return parse_model(CHAIN, opset=request.param)


def test_cut_keeps_an_input_that_is_still_needed(chain):
    model = edited(chain, 'cut(inputs=["b"])')
    assert interface(model) == "b: float32[N, 2], x: float32[N, 2] -> y: float32[N, 2]"
    assert outputs(model, b=[[1, 2]], x=[[5, 5]]) == {"y": [[4, 3]]}


def test_cut_at_nodes(chain):
    model = edited(chain, 'cut(inputs=["drop"], outputs=["negate"])')
    assert outputs(model, a=[[1, 2]]) == {"c": [[-1, -2]]}


def test_the_halves_of_a_transformer_make_the_whole():
    front, back = (
        edited(encoder(), 'cut(outputs=["layer0"])'),
        edited(encoder(), 'cut(inputs=["layer0"])'),
    )
    assert interface(back).startswith("layer0: float32[B, S, 16], mask: int64[B, S] ->")
    whole, feeds = edited(front, Merge([back], {"layer0": "layer0"}, ["mask"])), tokens([[1, 1, 0]])
    np.testing.assert_array_equal(
        Runner(whole).run(feeds)["hidden"], Runner(encoder()).run(feeds)["hidden"]
    )


def test_a_cut_reaches_what_a_body_captures():
    assert outputs(edited(parse_model(LOOP), 'cut(inputs=["e"])'), e=[1, 2], n=2, x=[0, 0]) == {
        "y": [2, 4]
    }


@pytest.mark.parametrize(
    ("pipeline", "expected"),
    [
        ("drop_last(count=2)", {"b": [[2, 4]]}),
        ('remove_nodes(op_types=["Dropout"])', {"y": [[-1, -2]]}),
        ('remove_nodes(names=["negate"])', {"y": [[3, 6]]}),
        ('remove_nodes(names=["drop"], mode="drop")', {"a": [[2, 4]]}),
        (
            'append(outputs={"top": "ArgMax(y, keepdims=0)", "next": "top + 1"}, keep=True)',
            {"y": [[-1, -2]], "top": [0], "next": [1]},
        ),
        ('append(outputs={"y": "_ * a"})', {"y": [[-2, -8]]}),
        ('insert(tensor="x", expression="_ + 1")', {"y": [[-2, -3]]}),
        ('insert(tensor="x", expression="x + 1", before=["sum"])', {"y": [[0, -1]]}),
        ('insert(tensor="y", expression="Cast(_, to=\'int32\')[:, ::-1]")', {"y": [[-2, -1]]}),
        ('replace(node="negate", expression="_ * x")', {"y": [[3, 10]]}),
        ('replace(node="sum", expression="Clip(_, -3, 0)")', {"y": [[-2, -3]]}),
    ],
)
def test_by_value(chain, pipeline, expected):
    assert outputs(edited(chain, pipeline), x=[[1, 2]]) == expected


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        ('cut(inputs=["c"], outputs=["a"])', "do not need 'c'"),
        ("drop_last(count=4)", "from 1 to 3"),
        ('remove_nodes(op_types=["Drop"])', "Did you mean 'Dropout'"),
        ('remove_nodes(names=["double"], mode="drop")', "nothing would be left"),
        ('append(outputs={"y": "a"}, keep=True)', "named 'y'"),
        ('append(outputs={"p": "Sofmax(y)"})', "Did you mean 'Softmax'"),
        ('insert(tensor="a", expression="_ + c")', "'c' is computed from what"),
        ('insert(tensor="a", expression="_", before=["sum"])', "does not read 'a'"),
        ('insert(tensor="c", expression="_ > 0")', "Add 'sum' would get bool"),
        ('replace(node="negate", expression="(_, _)")', "the expression has 2"),
    ],
)
def test_what_cannot_be_done_is_named(chain, pipeline, message):
    refused(chain, pipeline, message)


def test_an_edit_inside_a_body():
    model = edited(parse_model(LOOP), 'replace(node="step", expression="_ * e")', verified=False)
    assert outputs(model, n=2, x=[2, -3]) == {"y": [8, -27]}


@pytest.mark.parametrize("opset", [9, 12, 21])
def test_softmax_means_the_last_axis_and_a_second_one_gets_a_warning(opset):
    model = parse_model("g (float[1,2,2] x) => (float[1,2,2] y) { y = Abs(x) }", opset=opset)
    assert outputs(edited(model, 'append(outputs={"p": "Softmax(y)"})'), x=np.ones((1, 2, 2))) == {
        "p": [[[0.5] * 2] * 2]
    }
    with pytest.warns(OnnxpassWarning, match="Softmax on a Softmax"):
        edited(model, 'append(outputs={"q": "Softmax(p)"})')


def first(opset=11):
    model = parse_model(
        "g (float[N,2,2] x) => (float[N,2,2] y) { t = Neg(x) y = Softmax(t) }", opset=opset
    )
    model.metadata = {"name": "first", "a": "1"}
    return model


def second(inputs="float[N,2,2] u", output="v", opset=18):
    name = inputs.split()[1]
    model = parse_model(
        f"g ({inputs}) => ({inputs.split()[0]} {output}) {{ t = Abs({name}) {output} = Add(t, t) }}",
        opset=opset,
    )
    model.metadata = {"name": "second", "b": "2"}
    return model


def test_merge_in_series_aligns_opsets_and_keeps_metadata():
    model = edited(first(), Merge([second()], {"y": "u"}))
    assert (model.opset, interface(model)) == (18, "x: float32[N, 2, 2] -> v: float32[N, 2, 2]")
    assert model.metadata == {"name": "first", "a": "1", "name.2": "second", "b": "2"}
    assert outputs(model, x=np.ones((1, 2, 2))) == {"v": [[[0.5] * 2] * 2]}


def test_merge_side_by_side():
    apart = edited(first(), Merge([second()]))
    assert interface(apart).startswith("x: float32[N, 2, 2], u: float32[N_2, 2, 2] ->")
    shared = edited(second("float[N,2,2] x"), Merge([first()], share=["x"]))
    assert outputs(shared, x=np.ones((1, 2, 2))) == {"v": [[[2] * 2] * 2], "y": [[[0.25] * 2] * 2]}


def test_merge_casts_only_if_asked():
    refused(
        first(),
        Merge([second("double[N,2,2] u")], {"y": "u"}),
        "takes 'u' as float64.*Ask for a Cast",
    )
    model = edited(first(), Merge([second("double[N,2,2] u")], {"y": "u"}, cast=True))
    assert interface(model).endswith("v: float64[N, 2, 2]")


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (second("float[N,4] u"), {"connect": {"y": "u"}}, "add_axis"),
        (second("float[N,2,2] x"), {}, "has an input 'x' too"),
        (second(output="y"), {}, "the output 'y' of model 2 clashes"),
        (second(), {"connect": {"v": "x"}}, "no output 'v' comes before"),
        (second(), {"share": ["x"]}, "no two models"),
    ],
)
def test_a_merge_that_does_not_fit(other, options, message):
    refused(first(), Merge([other], **options), message)


def test_the_merge_command_chains_three_models(tmp_path, capsys):
    path, out = str(tmp_path / "m.onnx"), str(tmp_path / "out.onnx")
    onnxpass.save(second("float[N] x", "y"), path)
    assert main(["merge", path, path, path, "-o", out, "--connect", "y=x"]) == 0
    assert "verified: largest" in capsys.readouterr().out
    assert outputs(onnxpass.load(out), x=[-1]) == {"y": [8]}
