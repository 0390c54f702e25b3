import numpy as np
import pytest

import onnxpass
from editing import edited, interface, outputs, refused
from networks import encoder, tokens, tree_classifier
from onnxpass import OnnxpassWarning, Runner
from onnxpass.cli import main
from onnxpass.testing import parse_model
from onnxpass_passes import Append, Merge
from onnxpass_passes.edit.expression import Expressions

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
        ('replace(op_types=["Mul", "Add"], expression="_ - _1")', {"y": [[0, -2]]}),
        ('replace(node="d*", expression="HardSwish(_ + 3)")', {"y": [[-6, -6]]}),
        ('replace(node="*", expression="_")', {"y": [[1, 2]]}),
        ('insert(tensor="*", expression="_ + 1", before=["negate", "y"])', {"y": [[-1, -2]]}),
        ('remove_nodes(names=["double", "neg*"])', {"y": [[2, 4]]}),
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
        ('replace(op_types=["Neg"])', "needs an expression"),
        ('replace(op_types=["Mul", "Neg"], expression="_ + b")', "'b' is computed from what"),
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


def test_an_edit_that_breaks_a_node_is_refused_without_verification_too():
    text = (
        "g (float[N,3,8,6] x) => (float[N,1,8,6] y) <float[1,3,1,1] w = {1,2,3}> { y = Conv(x, w) }"
    )
    for verify in True, False:
        edit = 'insert(tensor="x", expression="Transpose(_, perm=[0, 2, 3, 1])")'
        refused(parse_model(text), edit, "Conv 'y' would get", verify=verify)


@pytest.mark.parametrize(
    "pipeline",
    [
        'replace(node="negate", expression="_")',
        'insert(tensor="c", expression="-_")',
        'remove_nodes(names=["negate"])',
    ],
)
def test_the_verdict_says_what_was_compared_and_how_far_outputs_moved(chain, pipeline):
    verdict = str(onnxpass.run(chain, pipeline).verdict)
    assert "the original, run in pieces around" in verdict
    assert "'y' moved" in verdict


def test_a_wrong_connection_at_one_of_several_places_fails(chain, monkeypatch):
    monkeypatch.setattr(Expressions, "replaced", lambda *_: None)
    refused(
        chain, 'replace(op_types=["Dropout", "Neg"], expression="_ + 1")', "verification failed"
    )


def test_set_attributes_of_several_nodes():
    text = "g (float[2] x) => (float[2] y) { [leak0] a = LeakyRelu(x)  [leak1] y = LeakyRelu(a) }"
    model = edited(parse_model(text), 'set_attributes(node="leak*", attributes={"alpha": 0.5})')
    assert outputs(model, x=[-8, 1]) == {"y": [-2, 1]}


def test_zipmap_can_be_bypassed():
    model = edited(tree_classifier(), 'remove_nodes(op_types=["ZipMap"])')
    assert outputs(model, x=[[1, 0]])["output_probability"] == [[0, 0, 1]]


@pytest.mark.parametrize("label", ["ArgMax(x, keepdims=0)", "output_label // 2"])
def test_an_appended_classical_op_gets_an_opset_that_has_its_attributes(label):
    model = tree_classifier() if "label" in label else parse_model(CHAIN)
    text = f'LabelEncoder({label}, keys_int64s=[0, 1], values_strings=["cat", "dog"], domain="ai.onnx.ml")'
    assert outputs(edited(model, Append({"label": text})), x=[[1, 3]]) == {"label": ["dog"]}


def test_a_number_that_is_also_a_name_gets_a_warning():
    def model():
        return parse_model(
            'g (float[2] x) => (float[2] "1329") { "0" = Neg(x)  "1329" = Relu("0") }'
        )

    with pytest.warns(OnnxpassWarning, match=r't\("1329"\)'):
        edited(model(), Append({"doubled": "1329 * 2"}))
    refused(model(), Append({"p": "Softmax(1329)"}), r't\("1329"\)')
    assert not onnxpass.run(model(), Append({"p": 'Concat(t("1329"), x[0:], axis=0)'})).warnings


def test_merge_trees_of_two_ml_opsets():
    def tree(name, version):
        return parse_model(f"""<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : {version}]>
          g (float[N,1] x) => (float[N,1] {name}) {{
            {name} = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1, nodes_treeids = [0,0,0],
              nodes_nodeids = [0,1,2], nodes_featureids = [0,0,0], nodes_values = [0.0,0.0,0.0],
              nodes_modes = ["BRANCH_LEQ","LEAF","LEAF"], nodes_truenodeids = [1,0,0],
              nodes_falsenodeids = [2,0,0], target_treeids = [0,0], target_nodeids = [1,2],
              target_ids = [0,0], target_weights = [10.0,20.0]> (x) }}""")

    for versions in (1, 3), (3, 1):
        merged = edited(tree("a", versions[0]), Merge([tree("b", versions[1])], share=["x"]))
        assert outputs(merged, x=[[-1], [1]]) == {"a": [[10], [20]], "b": [[10], [20]]}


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
