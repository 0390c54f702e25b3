"""convert_floats: what is converted, what must stay, and the way back."""

import numpy as np
import pytest

from onnxpass import DType, OnnxpassWarning, PassError, UsageError
from onnxpass_passes.precision import ConvertFloats
from quantizing import changed, error_of, model_of, outputs_of, samples_of

MLP = "g (float[N, 32] x) => (float[N, 32] y) { a = MatMul(x, w) r = Relu(a) y = MatMul(r, v) }"


def mlp():
    return model_of(MLP, w=(32, 32), v=(32, 32))


def types_by_op(model):
    return {node.op_type: str(node.output.dtype) for node in model.walk() if not node.is_op("Cast")}


def around(body, **constants):
    """`body` computes `b` from `a`, between two products."""
    text = f"g (float[N, 32] x) => (float[N, 32] y) {{ a = MatMul(x, w) {body} y = MatMul(b, w) }}"
    return model_of(text, w=(32, 32), **{name: np.array(c) for name, c in constants.items()})


@pytest.mark.parametrize("to", ["float16", "bfloat16"])
@pytest.mark.parametrize("keep_io", [True, False])
def test_all_is_converted_that_can_be(to, keep_io):
    run = changed(mlp(), ConvertFloats(to=to, keep_io=keep_io), samples_of(4, 32))
    graph = run.model.graph
    assert types_by_op(run.model) == {"MatMul": to, "Relu": to}
    assert {str(value.dtype) for value in graph.initializers} == {to}
    assert run.model.op_counts()["Cast"] == (2 if keep_io else 0)
    assert (
        str(graph.inputs[0].dtype)
        == str(graph.outputs[0].type.dtype)
        == ("float32" if keep_io else to)
    )
    assert 0 < run.result.verdict.error < 0.01


def test_an_overflow_that_the_cpu_would_hide_stays_float32_with_the_fewest_casts():
    body = "big = Mul(a, k) s = Mul(big, big) r = Sqrt(s) n = Neg(r) t = Mul(n, n) b = Div(t, kk)"
    model, samples = around(body, k=np.float32(300), kk=np.float32(9e4)), samples_of(4, 32)
    run = changed(model, ConvertFloats(), samples)
    types = types_by_op(run.model)
    assert (types["MatMul"], types["Sqrt"], types["Neg"]) == ("float16", "float32", "float32")
    assert run.model.op_counts()["Cast"] == 4
    assert "would overflow" in run.notes
    assert error_of(model, run.model, samples) < 0.003
    assert set(types_by_op(changed(model, ConvertFloats("bfloat16"), samples).model).values()) == {
        "bfloat16"
    }


def test_an_epsilon_keeps_its_job_on_inputs_that_no_sample_shows():
    body = "s = Mul(a, a) m = ReduceMean(s) e = Add(m, eps) r = Sqrt(e) b = Div(a, r)"
    run = changed(around(body, eps=np.float32(1e-20)), ConvertFloats(), samples_of(4, 32))
    assert {types_by_op(run.model)[op] for op in ("Add", "Sqrt", "Div")} == {"float32"}
    assert not outputs_of(run.model, [{"x": np.zeros((1, 32), "f")}])[0].any()
    run = changed(around(body, eps=np.float32(1e-3)), ConvertFloats(), samples_of(4, 32))
    assert set(types_by_op(run.model).values()) == {"float16"}


def test_sizes_are_not_rounded():
    text = """g (float[N, 32] x) => (int64 n, float[N, 32] y) <float[2] k = {1, 3}> {
        y = MatMul(x, w)  s = Shape(y)  f = Cast<to=1>(s)  m = Mul(f, k)  t = ReduceSum<keepdims=0>(m)  n = Cast<to=7>(t) }"""
    result = changed(model_of(text, w=(32, 32)), ConvertFloats(), samples_of(4, 32)).model
    assert types_by_op(result)["Mul"] == "float32"
    assert outputs_of(result, samples_of(4099, 32, count=1)) == [4099 + 96]


def test_a_budget_keeps_the_sensitive_nodes_wide():
    model = around("up = Add(a, k) t = Relu(up) b = Sub(t, k)", k=np.full(32, 200, "f"))
    loose, tight = (
        changed(model, ConvertFloats(max_error=e), samples_of(4, 32)) for e in (0.5, 0.005)
    )
    assert types_by_op(loose.model)["Add"] == "float16"
    assert (types_by_op(tight.model)["Add"], types_by_op(tight.model)["MatMul"]) == (
        "float32",
        "float16",
    )
    assert "the budget needs it" in tight.notes
    with pytest.raises(PassError, match="cannot keep the budget"):
        changed(model, ConvertFloats(max_error=1e-7, keep_io=False), samples_of(4, 32))


def test_an_input_that_would_overflow_stays_float32():
    samples = [{"x": feeds["x"] * 1e6} for feeds in samples_of(4, 32)]
    with pytest.warns(OnnxpassWarning, match="stay float32"):
        result = changed(mlp(), ConvertFloats(keep_io=False), samples).model
    assert result.graph.inputs[0].dtype is DType.FLOAT32


def test_subgraphs_are_converted_where_the_samples_go_and_back():
    text = """g (float[4, 32] x) => (float[4, 32] y) <float far = {99}> {
        a = MatMul(x, v)  m = ReduceMean<keepdims=0>(x)  c = Less(m, far)
        y = If(c) <then_branch = t () => (float[4, 32] p) { p = Gemm(a, w) },
                   else_branch = e () => (float[4, 32] n) { n = Exp(a) }> }"""
    model, samples = model_of(text, w=(32, 32), v=(32, 32)), samples_of(4, 32)
    run = changed(model, ConvertFloats(), samples)
    assert (types_by_op(run.model)["Gemm"], types_by_op(run.model)["Exp"]) == ("float16", "float32")
    back = changed(run.model, ConvertFloats("float32")).model
    assert back.op_counts() == model.op_counts()
    assert error_of(model, back, samples) < 0.002


def test_a_16_bit_type_needs_samples():
    with pytest.raises(UsageError, match="needs real samples"):
        changed(mlp(), ConvertFloats())


@pytest.mark.parametrize("keep_io", [True, False])
@pytest.mark.parametrize("old", ["double", "float16"])
def test_float32_throughout(old, keep_io):
    dtype = DType.FLOAT64 if old == "double" else DType.FLOAT16
    text = f"""g ({old}[2] x, int64[2] i) => ({old}[2] y) {{
        f = Cast<to={int(dtype)}>(i)  s = Shape(x)  z = ConstantOfShape<value={old}[1] {{0}}>(s)
        p = Mul(x, w)  y = Sum(p, f, z) }}"""
    model = model_of(text, w=np.array([2, 3], dtype.numpy))
    result = changed(model, f'convert_floats(to="float32", keep_io={keep_io})').model
    assert [weight.dtype for weight in result.graph.initializers] == [DType.FLOAT32]
    assert types_by_op(result)["Sum"] == types_by_op(result)["ConstantOfShape"] == "float32"
    outer = dtype.numpy if keep_io else np.float32
    [y] = outputs_of(result, [{"x": np.array([1, 2], outer), "i": np.array([1, 1])}])
    assert (y.dtype, y.tolist()) == (outer, [3, 7])


def test_a_number_beyond_float32_is_refused():
    model = model_of("g (double[1] x) => (double[1] y) { y = Mul(x, w) }", w=np.array([1e100]))
    with pytest.raises(PassError, match="beyond its range"):
        changed(model, ConvertFloats("float32"))


def test_the_weights_of_a_float32_node_are_still_stored_narrow():
    samples = [{"x": feeds["x"] * 1e6} for feeds in samples_of(4, 32)]
    result = changed(mlp(), ConvertFloats(), samples).model
    assert set(types_by_op(result).values()) == {"float32"}
    assert {weight.dtype for weight in result.graph.initializers} == {DType.FLOAT16}
    assert 0 < error_of(mlp(), result, samples) < 0.002


@pytest.mark.parametrize(("max_error", "small"), [(0.01, DType.FLOAT16), (0.0005, DType.FLOAT32)])
def test_a_weight_is_stored_narrow_only_if_its_bytes_are_worth_its_error(max_error, small):
    text = "g (float[N, 32] x) => (float[N, 1024] y) { a = MatMul(x, w) y = MatMul(a, v) }"
    samples = [{"x": feeds["x"] * 1e6} for feeds in samples_of(4, 32)]
    model = model_of(text, w=(32, 32), v=(32, 1024))
    result = changed(model, ConvertFloats(max_error=max_error), samples).model
    types = {weight.shape: weight.dtype for weight in result.graph.initializers}
    assert types == {(32, 32): small, (32, 1024): DType.FLOAT16}
