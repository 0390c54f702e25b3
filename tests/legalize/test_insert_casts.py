import numpy as np
import onnx
import pytest

import onnxpass
from onnxpass import OnnxpassWarning, PassError, Runner
from onnxpass.cli import main
from onnxpass.testing import assert_unchanged, parse_model


def repair(text, casts, opset=18, **feeds):
    """The first output and the result of the run. The repaired model must pass the checker."""
    model = parse_model(text, opset=opset)
    declared = [str(output.type) for output in model.graph.outputs]
    with pytest.warns(OnnxpassWarning, match="unverified: the result runs"):
        result = onnxpass.run(model, "insert_casts")
    onnx.checker.check_model(model.to_proto(), full_check=True)
    assert model.op_counts()["Cast"] == casts
    assert [str(output.type) for output in model.graph.outputs] == declared
    assert_unchanged("insert_casts", model)
    arrays = {v.name: np.array(feeds[v.name], v.dtype.numpy) for v in model.graph.inputs}
    return next(iter(Runner(model).run(arrays).values())).tolist(), result


@pytest.mark.parametrize(
    ("x", "constant", "op", "y", "casts", "expected"),
    [
        ("int32", "float c = {2.5}", "Less", "bool", 1, [True, False]),
        ("int32", "float c = {3}", "Less", "bool", 0, [True, False]),
        ("uint8", "int64 c = {-1}", "Greater", "bool", 1, [True, True]),
        ("uint8", "int64 c = {258}", "Less", "bool", 1, [True, True]),
        ("int32", "float c = {2}", "Div", "float", 1, [1, 1.5]),
        ("int32", "int64 c = {2}", "Div", "float", 1, [1, 1]),
        ("int64", "float c = {2}", "Add", "int64", 0, [4, 5]),
        ("float", "int64 c = {2}", "Mul", "float", 0, [4, 6]),
        ("float", "double c = {0.5}", "Mul", "float", 0, [1, 1.5]),
        ("float", "double c = {0.1}", "Add", "double", 1, [2.1, 3.1]),
        ("uint8", "int64 c = {200}", "Mul", "int64", 1, [400, 600]),
        ("int32", "int64 c = {2147483647}", "Add", "int64", 1, [2**31 + 1, 2**31 + 2]),
    ],
)
def test_an_operand_meets_a_constant(x, constant, op, y, casts, expected):
    text = f"g ({x}[2] x) => ({y}[2] y) <{constant}> {{ y = {op}(x, c) }}"
    assert repair(text, casts, x=[2, 3])[0] == expected


@pytest.mark.parametrize(
    ("a", "b", "y", "casts", "values"),
    [
        ("int32", "int64", "int64", 1, (1, 2**40)),
        ("int64", "float", "float", 1, (1, 0.5)),
        ("float16", "float", "float", 1, (1, 100000)),
        ("int32", "float16", "float", 2, (100000, 0.5)),
        ("int8", "uint8", "int32", 2, (-100, 255)),
        ("bool", "float", "float", 1, (1, 0.5)),
    ],
)
def test_two_operands_are_promoted(a, b, y, casts, values):
    text = f"g ({a} a, {b} b) => ({y} y) {{ y = Add(a, b) }}"
    assert repair(text, casts, a=values[0], b=values[1])[0] == sum(values)


def test_a_type_that_the_op_does_not_take():
    assert repair("g (int64 x) => (float y) { y = Sqrt(x) }", 1, x=4)[0] == 2
    text = "g (float[4] x, int32[2] s) => (float[?,?] y) { y = Reshape(x, s) }"
    model = parse_model(text)
    onnxpass.run(model, "insert_casts", verify=False)
    assert [node.op_type for node in model.walk()] == ["Cast", "Reshape"]
    text = "g (int64[2] m, float[2] a) => (float[2] y) <int64 z = {0}> { y = Where(m, a, z) }"
    assert repair(text, 1, m=[5, 0], a=[1.5, 2])[0] == [1.5, 0]


def test_a_shape_stays_an_integer():
    text = """g (float[N,2] x) => (float[?,?,?] y) <float[1] one = {1}> {
      s = Shape(x)  t = Concat<axis=0>(s, one)  y = Reshape(x, t) }"""
    assert repair(text, 0, x=[[1, 2]])[0] == [[[1], [2]]]


def test_one_cast_serves_all_readers_and_an_old_one_is_reused():
    text = "g (int32 i, float f) => (float y) { a = Add(i, f)  b = Mul(a, i)  y = Sub(b, i) }"
    assert repair(text, 1, i=2, f=0.5)[0] == 3
    text = "g (int32 i, float f) => (float y) { a = Add(i, f)  c = Cast<to=1>(i)  y = Mul(a, c) }"
    assert repair(text, 1, i=2, f=0.5)[0] == 5


def test_a_shared_constant_keeps_its_type_for_its_other_readers():
    text = """g (float[3] x) => (float y) <int64 c = {2}> { a = Mul(x, c)  y = Gather(a, c) }"""
    assert repair(text, 0, x=[1, 2, 3])[0] == 6


def test_each_cast_is_listed_and_a_lossy_one_is_warned_of():
    text = "g (int32 i, float f) => (int32 y) { [sum] y = Add(i, f) }"
    found, result = repair(text, 2, i=2, f=1.5)
    assert found == 3
    assert result.notes == (
        "cast 'i' from int32 to float32: Add 'sum' mixes int32 and float32",
        "cast 'y' from float32 to int32: the output 'y' is declared so",
    )
    assert "the Cast of 'y' from float32 to int32 can change values" in result.warnings[0]


def test_a_type_that_onnxruntime_cannot_run_is_not_chosen():
    text = "g (float[1,1,2] x, double[1,1,1] w) => (float[1,1,2] y) { y = Conv(x, w) }"
    assert repair(text, 1, x=[[[1, 2]]], w=[[[0.5]]])[0] == [[[0.5, 1]]]


@pytest.mark.parametrize(("condition", "expected"), [(1, 2.5), (0, 2)])
def test_branches(condition, expected):
    text = """g (int32 c, int32 i, float f) => (float y) {
      y = If(c) <then_branch = t () => (float a) { a = Add(i, f) },
                 else_branch = e () => (int32 b) { b = Identity(i) }> }"""
    assert repair(text, 3, c=condition, i=2, f=0.5)[0] == expected


@pytest.mark.parametrize("carried", ["float", "int64"])
def test_a_carried_value_is_promoted(carried):
    text = f"""g (int32 n, float f) => (float y) <int64 zero = {{0}}> {{
      y = Loop(n, "", zero) <body = b (int64 i, bool go, {carried} s) => (bool more, {carried} t) {{
        more = Identity(go)  t = Add(s, f) }}> }}"""
    model = parse_model(text)
    onnxpass.run(model, "insert_casts", verify=False)
    onnx.checker.check_model(model.to_proto(), full_check=True)
    assert Runner(model).run({"n": np.int32(3), "f": np.float32(0.5)})["y"] == 1.5


def test_scan():
    text = """g (int32[3] xs) => (float y) <float start = {0.5}> {
      y = Scan(start, xs) <num_scan_inputs = 1,
                           body = b (float s, int32 x) => (float t) { t = Add(s, x) }> }"""
    assert repair(text, 1, xs=[1, 2, 3])[0] == 6.5


def test_only_the_call_that_does_not_fit_is_inlined():
    text = """<ir_version: 8, opset_import: ["" : 18, "local" : 1]>
    g (int32 i, float f) => (float y) { a = local.Plus(i, f)  y = local.Plus(a, f) }
    <domain: "local", opset_import: ["" : 18]>
    Plus (a, b) => (c) { c = Add(a, b) }"""
    found, result = repair(text, 1, i=2, f=0.25)
    assert found == 2.5
    assert [note for note in result.notes if "inlined" in note] == [
        "inlined Plus 'a', whose operands do not fit the function"
    ]


def test_a_stale_annotation_is_corrected():
    text = "g (int32 i, float f) => (float y) <int32 a> { a = Add(i, f)  y = Neg(a) }"
    assert repair(text, 1, opset=9, i=2, f=0.5)[0] == -2.5


def test_a_valid_model_is_left_alone_and_verified():
    model = parse_model("g (float[2] x, int64 p) => (float[2] y) { y = Pow(x, p) }")
    result = onnxpass.run(model, "insert_casts")
    assert (result.changed, result.verdict.status) == (False, "verified")


def test_text_is_not_cast():
    model = parse_model("g (string s, float f) => (bool y) { [same] y = Equal(s, f) }", opset=19)
    with pytest.raises(PassError, match="Equal 'same' mixes string and float32"):
        onnxpass.run(model, "insert_casts")


def test_subcommand_loads_what_the_checker_rejects(tmp_path, capsys):
    text = '<ir_version: 8, opset_import: ["" : 18]> g (int32 i, float f) => (float y) { y = Add(i, f) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "in.onnx")
    assert main(["insert-casts", str(tmp_path / "in.onnx"), "-o", str(tmp_path / "out.onnx")]) == 0
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    assert "cast 'i' from int32 to float32" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("p = Mul(x, nano)", 5e9),
        ("m = Max(x, one)  k = Mul(m, m)  q = Mul(k, k)  r = Mul(q, q)  p = Mul(r, r)", 5**16),
        ("m = Mul(x, nano)  p = Min(m, nano)", 1e9),
    ],
)
def test_a_constant_is_not_narrowed_where_the_result_could_overflow(body, expected):
    text = f"""g (int32[1] x) => (double[1] y) <int64 nano = {{1000000000}}, int64 one = {{1}}> {{
      {body}  y = Cast<to=11>(p) }}"""
    assert repair(text, 2, x=[5])[0] == [expected]


def test_a_narrow_output_does_not_narrow_a_product_before_a_minimum():
    text = """g (int32[1] x) => (int32[1] y) <int64 nano = {1000000000}, int64 cap = {7}> {
      p = Mul(x, nano)  y = Min(p, cap) }"""
    assert repair(text, 2, x=[3])[0] == [7]


def test_positions_of_a_mask_need_no_cast():
    text = """g (int32[3] mask) => (float[3] y) <int64 axis = {0}, int64 one = {1}, float[4] table = {0, 10, 20, 30}> {
      count = CumSum(mask, axis)  place = Mul(count, mask)  row = Add(place, one)  y = Gather(table, row) }"""
    assert repair(text, 0, mask=[0, 1, 1])[0] == [10, 20, 30]


@pytest.mark.parametrize(("factor", "casts"), [(0.5, 1), (1024, 2)])
def test_a_half_is_promoted_if_a_constant_could_make_it_overflow(factor, casts):
    text = f"g (float16 x) => (double y) <float c = {{{factor}}}> {{ p = Mul(x, c)  y = Cast<to=11>(p) }}"
    assert repair(text, casts, x=1000)[0] == 1000 * factor
