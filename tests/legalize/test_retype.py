import numpy as np
import pytest

import onnxpass
from editing import edited, interface, outputs, refused
from onnxpass import DType
from onnxpass.testing import parse_model

TABLE = {"table": np.arange(12, dtype="f")}


def dtypes(model, op_type):
    return {str(node.operands[0].dtype) for node in model.walk() if node.op_type == op_type}


def pushed(text, types="{}", **options):
    model = parse_model(text, weights=TABLE if "table" in text else None)
    return edited(model, f"retype(types={types}, push_int32=True)", **options)


@pytest.mark.parametrize("types", ["{}", '{"ids": "int32"}'])
def test_a_hash_is_not_narrowed(types):
    text = """g (int64[3] ids) => (int64[3] bucket) <int64 prime = {1000003}, int64 count = {97}> {
      mixed = Mul(ids, prime)  bucket = Mod(mixed, count) }"""
    ids = [5, 30_000, 50_000]
    assert outputs(pushed(text, types), ids=ids) == {"bucket": [i * 1000003 % 97 for i in ids]}


def test_a_hash_into_a_table_is_narrowed_only_after_its_remainder():
    text = """g (int64[2] ids) => (float[2] y) <int64 prime = {1000003}, int64 count = {11}, int64 one = {1}> {
      mixed = Mul(ids, prime)  bucket = Mod(mixed, count)  row = Add(bucket, one)  y = Gather(table, row) }"""
    model = pushed(text)
    assert (dtypes(model, "Mul"), dtypes(model, "Add")) == ({"int64"}, {"int32"})
    assert outputs(model, ids=[7, 2**33])["y"] == [i * 1000003 % 11 + 1 for i in (7, 2**33)]


@pytest.mark.parametrize(
    "mask", ["mask = Identity(x)", "pad = Equal(x, zero)  real = Not(pad)  mask = Cast<to=7>(real)"]
)
def test_positions_of_a_mask_are_narrowed(mask):
    text = f"""g (int64[B,S] x) => (float[B,S] y) <int64 zero = {{0}}, int64 one = {{1}}> {{
      {mask}  count = CumSum(mask, one)  place = Mul(count, mask)  row = Add(place, one)  y = Gather(table, row) }}"""
    model = pushed(text, '{"x": "int32"}', feeds={"x": np.array([[0, 1, 1, 0]])})
    assert all(v.dtype is not DType.INT64 for v in model.graph.values() if v.uses)
    assert outputs(model, x=[[0, 1, 1, 0]])["y"] == [[1, 2, 3, 1]]


def test_a_sum_that_another_reader_needs_whole_is_not_narrowed():
    text = """g (int64[1] a, int64[1] b) => (float[1] y, int64[1] sum) {
      sum = Add(a, b)  row = Sub(sum, a)  y = Gather(table, row) }"""
    model = pushed(text, feeds={"a": np.array([2**40]), "b": np.array([3])})
    assert (dtypes(model, "Add"), dtypes(model, "Sub")) == ({"int64"}, {"int32"})
    assert outputs(model, a=[2**40], b=[3]) == {"y": [3], "sum": [2**40 + 3]}


def test_a_table_in_a_branch_bounds_nothing():
    text = """g (int64[1] i, bool c) => (float[1] y) <int64 two = {2}> { j = Mul(i, two)
      y = If(c) <then_branch = t () => (float[1] a) { a = Gather(table, j) },
                 else_branch = e () => (float[1] b) { b = Cast<to=1>(j) }> }"""
    model = edited(parse_model(text, weights=TABLE), "retype(push_int32=True)", verified=False)
    assert outputs(model, i=[2**32], c=False)["y"] == [2**33]


def test_a_dim_is_narrowed_but_not_a_product_of_dims():
    text = """g (float[A,B] x) => (float[2] half, float[2] square) <int64 two = {2}> {
      s = Shape(x)  h = Div(s, two)  q = Mul(s, s)  half = Cast<to=1>(h)  square = Cast<to=1>(q) }"""
    model = pushed(text)
    assert (dtypes(model, "Div"), dtypes(model, "Mul")) == ({"int32"}, {"int64"})


def test_an_input_that_is_only_cast_does_not_pass_through_int64():
    model = pushed(
        "g (int64[2] mask) => (float[2] y) { y = Cast<to=1>(mask) }", '{"mask": "int32"}'
    )
    assert model.op_counts() == {"Cast": 1}


def test_one_hot_keeps_a_kernel():
    text = """g (int64[3] ids) => (int64[3,4] y) <int64 depth = {4}, int64[2] values = {0, 1}> {
      y = OneHot(ids, depth, values) }"""
    for types in "{}", '{"ids": "int32"}':
        assert outputs(pushed(text, types), ids=[0, 3, 1])["y"] == np.eye(4)[[0, 3, 1]].tolist()


def test_the_open_end_of_a_slice_is_clipped():
    text = """g (float[N] x) => (float[?] y) <int64[1] start = {1}, int64[1] end = {9223372036854775807}> {
      y = Slice(x, start, end) }"""
    model = pushed(text)
    assert {value.dtype for value in model.graph.initializers} == {DType.INT32}


def test_names_take_patterns():
    text = (
        "g (float[1] a0, float[1] a1) => (float[1] b0, float[1] b1) { b0 = Neg(a0)  b1 = Neg(a1) }"
    )
    model = edited(parse_model(text), 'retype(types={"*1": "float64", "b1": "float16"})')
    assert interface(model) == "a0: float32[1], a1: float64[1] -> b0: float32[1], b1: float16[1]"
    refused(model, 'retype(types={"c*": "int32"})', "c\\*")


def test_inside_a_float_replaces_a_byte_that_is_only_moved_and_cast():
    text = "g (uint8[1,3] x) => (float[3,1] y) { t = Transpose(x)  f = Cast<to=1>(t)  y = Sqrt(f) }"
    model = edited(parse_model(text), 'retype(types={"x": "float32"}, inside=True)')
    assert set(model.op_counts()) == {"Transpose", "Sqrt"}
    assert outputs(model, x=[[0.25, 2.25, 4]])["y"] == [[0.5], [1.5], [2]]


def test_inside_bytes_that_wrap_around_stay_bytes():
    text = "g (uint8[1] x) => (uint8[1] y) <uint8 c = {200}> { y = Add(x, c) }"
    model = edited(parse_model(text), 'retype(types={"*": "float32"}, inside=True)')
    assert outputs(model, x=[100])["y"] == [44]


@pytest.mark.parametrize(
    ("old", "new"), [("double", "float32"), ("float", "float16"), ("float", "float64")]
)
def test_inside_floats_change_with_their_weights(old, new):
    text = f"""g ({old}[N,2] x) => ({old}[N,2] y) <{old}[2,2] w = {{0.1, 0.2, 0.3, 0.4}}> {{
      [dense] m = MatMul(x, w)  y = Relu(m) }}"""
    model = edited(parse_model(text), f'retype(types={{"*": "{new}"}}, inside=True)')
    assert {str(value.dtype) for value in model.graph.values()} == {new}
    assert model.node("dense").output.name == "m"


def test_inside_leaves_what_shares_no_type_with_the_name():
    text = "g (float[2] a, float[2] b) => (float[2] y, float[2] z) { y = Neg(a)  z = Abs(b) }"
    model = edited(parse_model(text), 'retype(types={"y": "float64"}, inside=True)')
    assert (dtypes(model, "Neg"), dtypes(model, "Abs")) == ({"float64"}, {"float32"})


def test_inside_a_constant_too_large_for_the_new_float_keeps_its_node():
    text = "g (float[2] x) => (float[2] y) <float big = {1e30}> { n = Neg(x)  y = Mul(n, big) }"
    model = edited(parse_model(text), 'retype(types={"x": "float16"}, inside=True)')
    assert (dtypes(model, "Neg"), dtypes(model, "Mul")) == ({"float16"}, {"float32"})


def test_retyping_every_output_takes_linear_work(monkeypatch):
    def reads(count):
        names = [f"y{i}" for i in range(count)]
        ends, body = (
            ", ".join(f"int64[4] {n}" for n in names),
            " ".join(f"{n} = Neg(x)" for n in names),
        )
        model, calls = parse_model(f"g (int64[4] x) => ({ends}) {{ {body} }}"), []
        with monkeypatch.context() as patch:
            read = onnxpass.Graph.outputs.fget
            patch.setattr(onnxpass.Graph, "outputs", property(lambda g: calls.append(g) or read(g)))
            onnxpass.run(model, 'retype(types={"y*": "int32"}, push_int32=True)', verify=False)
        assert dtypes(model, "Neg") == {"int32"}
        return len(calls)

    assert reads(40) == reads(4)
