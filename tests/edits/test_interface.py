import numpy as np
import pytest

import onnxpass
from editing import edited, interface, outputs, refused
from networks import cnn, encoder, tokens
from onnxpass import DType, Runner
from onnxpass.testing import parse_model

PAIR = """g (float[N,2] a, float[N,2] b) => (float[N,2] y, float[N,2] z) <float[2] w = {1, 2}> {
  [minus] d = Sub(a, b)  y = Mul(d, w)  [leak] z = LeakyRelu<alpha=0.5>(d) }"""
BRANCH = """g (bool c, float[N] x) => (float[N] y) { y = If(c) <
  then_branch = t () => (float[N] p) { inner = Neg(x) p = Add(inner, inner) },
  else_branch = e () => (float[N] q) { q = Identity(x) }> }"""
A, B = [[3, 1]], [[1, 5]]


@pytest.fixture(params=[9, 21])
def pair(request):
    return parse_model(PAIR, opset=request.param)


def test_rename_swaps_and_moves_an_inner_name_aside(pair):
    model = edited(pair, 'rename(names={"a": "b", "b": "a", "y": "d", "N": "batch"})')
    assert (
        interface(model)
        == "b: float32[batch, 2], a: float32[batch, 2] -> d: float32[batch, 2], z: float32[batch, 2]"
    )
    assert outputs(model, b=A, a=B)["d"] == [[2, -8]]
    assert model.node("minus").output.name == "d_old"


def test_rename_to_a_name_that_a_body_uses():
    model = edited(parse_model(BRANCH), 'rename(names={"x": "inner"})')
    assert outputs(model, c=True, inner=[2]) == {"y": [-4]}


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        ('rename(names={"a": "b"})', "two inputs or outputs named 'b'"),
        ('rename(names={"yy": "b"})', "Did you mean 'y'"),
        ('prune_outputs(keep=["zz"])', "no output 'zz'. Did you mean 'z'"),
        ('prune_outputs(drop=["y", "z"])', "every output"),
        ('retype(types={"a": "string"})', "Casts are for numbers"),
        ('retype(types={"a": "in32"})', "Did you mean 'int32'"),
        ('remove_inputs(names=["a"])', "read by Sub 'minus'.*bind_inputs"),
        ('bind_inputs(values={"a": [[1, 2, 3]]})', r"not of shape \[1, 3\]"),
        ('drop_axis(axes={"y": 1})', "axis 1 of 'y' is not 1"),
        ('drop_axis(axes={"y": 0})', "Fix it with set_shape"),
        ('add_axis(axes={"y": 4})', "no axis 4"),
        ('add_outputs(tensors=["y"])', "two inputs or outputs named 'y'"),
        ('add_inputs(inputs={"k": "float32"})', "write a type as in"),
        ('derive_inputs(inputs={"b": "d + 1"})', "inner tensor"),
        ('derive_inputs(inputs={"b": "a[0]"})', r"but its expression gives float32\[2\]"),
        ('replace_weights(weights={"w": [1, 2, 3]})', "Mul 'y' would get"),
        ('replace_weights(weights={"d": [1]})', "no dense weight"),
        ('set_attributes(node="leak", attributes={"alfa": 1})', "Did you mean 'alpha'"),
        ('set_metadata(remove=["k"])', "no metadata key 'k'"),
    ],
)
def test_what_cannot_be_done_is_named(pair, pipeline, message):
    refused(pair, pipeline, message)


def test_prune_outputs_drops_what_only_they_needed(pair):
    model = edited(pair, 'prune_outputs(keep=["z"])')
    assert (set(model.op_counts()), model.graph.initializers) == ({"Sub", "LeakyRelu"}, [])
    assert outputs(model, a=A, b=B) == {"z": [[2, -2]]}


def test_retype(pair):
    model = edited(pair, 'retype(types={"a": "int32", "y": "float64"})')
    assert (
        interface(model) == "a: int32[N, 2], b: float32[N, 2] -> y: float64[N, 2], z: float32[N, 2]"
    )
    assert outputs(model, a=A, b=B)["y"] == [[2, -8]]


def test_int32_is_pushed_through():
    text = """g (int64[N] i) => (float[N] y) <int64 one = {1}, float[4] t = {5, 6, 7, 8}> {
      j = Add(i, one)  k = Abs(j)  y = Gather(t, k) }"""
    model = edited(
        parse_model(text),
        'retype(types={"i": "int32"}, push_int32=True)',
        feeds={"i": np.array([0, -4])},
    )
    assert DType.INT64 not in {value.dtype for value in model.graph.values()}
    assert outputs(model, i=[0, -4]) == {"y": [6, 8]}


def test_a_constant_too_large_for_int32_stays():
    text = "g (int64[N] i) => (int64[N] y) <int64 big = {5000000000}> { y = Add(i, big) }"
    assert outputs(edited(parse_model(text), "retype(push_int32=True)"), i=[1]) == {
        "y": [5000000001]
    }


def test_expose_and_reorder(pair):
    model = edited(
        pair,
        'add_outputs(tensors=["minus"], names={"d": "gap"}), reorder(inputs=["b"], outputs=["gap", "z"])',
    )
    assert interface(model).startswith(
        "b: float32[N, 2], a: float32[N, 2] -> gap: float32[N, 2], z:"
    )
    assert outputs(model, a=A, b=B)["gap"] == [[2, -4]]


def test_a_tensor_in_a_body_cannot_be_exposed():
    refused(parse_model(BRANCH), 'add_outputs(tensors=["inner"])', "lies in a body of If")


def test_add_and_remove_an_input(pair):
    before = interface(pair)
    assert "k: int8[N, ?]" in interface(edited(pair, 'add_inputs(inputs={"k": "int8[N, ?]"})'))
    assert interface(edited(pair, 'remove_inputs(names=["k"])')) == before


def test_an_input_becomes_a_constant(pair, tmp_path):
    np.save(tmp_path / "b.npy", np.array(B))
    model = edited(
        pair, onnxpass.registry().create("bind_inputs", values={"b": str(tmp_path / "b.npy")})
    )
    assert outputs(model, a=A)["y"] == [[2, -8]]


def test_a_bound_condition_reaches_the_body():
    assert outputs(edited(parse_model(BRANCH), 'bind_inputs(values={"c": True})'), x=[1]) == {
        "y": [-2]
    }


def test_unit_axes(pair):
    model = edited(pair, 'drop_axis(axes={"a": 0}), add_axis(axes={"b": -1, "y": 0})')
    assert interface(model).startswith("a: float32[2], b: float32[N, 2, 1] -> y: float32[1, N, 2]")
    assert outputs(model, a=A[0], b=[[[1], [5]]])["y"] == [[[2, -8]]]
    assert outputs(edited(model, 'drop_axis(axes={"y": 0})'), a=A[0], b=[[[1], [5]]])["y"] == [
        [2, -8]
    ]


def test_derived_inputs_are_checked_against_the_feeds():
    feeds, pipeline = tokens([[1, 1, 0]]), 'derive_inputs(inputs={"mask": "ids != 0"})'
    refused(encoder(), pipeline, "'mask' would not be what feeds 1 hold: 0 became 1", feeds=feeds)
    feeds["ids"][0, 2] = 0
    found = Runner(edited(encoder(), pipeline, feeds=feeds)).run({"ids": feeds["ids"]})
    np.testing.assert_array_equal(found["hidden"], Runner(encoder()).run(feeds)["hidden"])


def test_deriving_raises_the_opset_if_it_must():
    model = parse_model(
        "g (int64[N,S] ids, int64[N,S] at) => (int64[N,S] y) { y = Add(ids, at) }", opset=9
    )
    result = onnxpass.run(
        model, 'derive_inputs(inputs={"at": "positions(ids)"})', require_verified=True
    )
    assert "raised the opset from 9 to 11" in result.notes[0]
    assert outputs(model, ids=[[5, 5, 5]]) == {"y": [[5, 6, 7]]}


def test_an_image_input():
    model = edited(cnn("N"), 'image_input(input="image", mean=[0.1, 0.2, 0.3], std=0.5)')
    assert interface(model).startswith("image: uint8[N, 8, 8, 3] ->")
    raw = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)
    normalized = ((raw / 255 - [0.1, 0.2, 0.3]) / 0.5).transpose(0, 3, 1, 2).astype("f")
    expected = Runner(cnn("N")).run({"image": normalized})["logits"]
    np.testing.assert_allclose(Runner(model).run({"image": raw})["logits"], expected, atol=1e-5)


def test_metadata(pair):
    pair.metadata = {"old": "1", "gone": "2"}
    model = edited(
        pair, 'set_metadata(entries={"new": "3"}, remove=["gone"], producer="us", doc_string="Hi")'
    )
    assert (model.metadata, model.producer_name, model.doc_string) == (
        {"old": "1", "new": "3"},
        "us",
        "Hi",
    )


def test_set_an_attribute(pair):
    assert outputs(edited(pair, 'set_attributes(node="leak", attributes={"alpha": 2})'), a=A, b=B)[
        "z"
    ] == [[2, -8]]


@pytest.mark.parametrize("opset", [11, 18])
def test_a_setting_is_found_as_attribute_or_input(opset):
    model = parse_model("g (float[2,3] x) => (float[1,1] y) { y = ReduceMax(x) }", opset=opset)
    model = edited(model, 'set_attributes(node="y", attributes={"axes": [1]})')
    assert interface(model).endswith("y: float32[2, 1]")
    assert outputs(model, x=[[1, 2, 3], [6, 5, 4]]) == {"y": [[3], [6]]}


def test_a_weight_goes_out_and_comes_back_changed(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    edited(pair, 'export_weights(files={"w": "w.npy"})')
    np.save("w.npy", np.load("w.npy").astype(np.float64) * 10)
    assert outputs(edited(pair, 'replace_weights(weights={"w": "w.npy"})'), a=A, b=B)["y"] == [
        [20, -80]
    ]


def test_weights_go_out_and_come_back_by_a_pattern_that_stays_in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse_model(
        "g (float[1] x) => (float[1] y) <float[1] a = {2}, float[1] b = {3}> { p = Mul(x, a) y = Add(p, b) }"
    )
    model.value("b").name = "../b"
    refused(model, 'export_weights(files={"*": "w.npy"})', "one file")
    edited(model, 'export_weights(files={"*": "*.npy"})')
    assert sorted(path.name for path in tmp_path.iterdir()) == ["__b.npy", "a.npy"]
    np.save("__b.npy", [5.0])
    assert outputs(edited(model, 'replace_weights(weights={"*": "*.npy"})'), x=[1]) == {"y": [7]}


@pytest.mark.parametrize("weights", ["", "<float[2] w = {2, 3}, float[2] unread = {0, 0}>"])
def test_remove_all_inputs_that_have_a_default(weights):
    inputs = "float[2] x, float[2] w, float[2] unread"
    model = parse_model(f"g ({inputs}) => (float[2] y) {weights} {{ y = Mul(x, w) }}")
    model = edited(model, "remove_inputs(defaults=True)")
    assert len(model.graph.inputs) == (1 if weights else 3)
    if weights:
        assert outputs(model, x=[1, 2]) == {"y": [2, 6]}


CACHE = """g (float[N] x, float[N] "past.0.key", float[N] "past.1.key") => (float[N] y, float[N] "present.0", float[N] "present.1") {
  [add0] "present.0" = Add(x, "past.0.key")  [add1] "present.1" = Add(x, "past.1.key")  sum = Add("present.0", "present.1")  y = Neg(sum) }"""


@pytest.mark.parametrize(
    ("pipeline", "names"),
    [
        ('rename(names={"past.*.key": "k_*", "past.1.key": "last", "N*": "batch*"})', "x k_0 last y present.0 present.1"),
        ('prune_outputs(drop=["present*"])', "x past.0.key past.1.key y"),
        ('prune_outputs(keep=["*1", "*"])', "x past.0.key past.1.key present.1 y present.0"),
        ('reorder(inputs=["past*"], outputs=["*.1"])', "past.0.key past.1.key x present.1 y present.0"),
        ('add_outputs(tensors=["*"], names={"s*": "S*"})', "x past.0.key past.1.key y present.0 present.1 Sum"),
        ('bind_inputs(values={"past*": [1]})', "x y present.0 present.1"),
        ('derive_inputs(inputs={"past*": "zeros_like(x)"})', "x y present.0 present.1"),
        ('add_inputs(inputs={"t0": "bool[]", "t1": "bool[]"}), remove_inputs(names=["t*"])', "x past.0.key past.1.key y present.0 present.1"),
        ('cut(inputs=["present*"], outputs=["s*"])', "present.0 present.1 sum"),
        ('cut(outputs=["add*"])', "x past.0.key past.1.key present.0 present.1"),
    ],
)  # fmt: skip
def test_options_take_patterns(pipeline, names):
    graph = edited(parse_model(CACHE), pipeline).graph
    assert [item.name for item in (*graph.inputs, *graph.outputs)] == names.split()
    refused(parse_model(CACHE), pipeline.replace("*", "*!"), "matches")
