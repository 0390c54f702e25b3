import re

import pytest

import onnxpass
from editing import edited, refused
from onnxpass import OnnxpassWarning
from onnxpass.testing import assert_unchanged
from rule_cases import build


@pytest.fixture
def legalize(tmp_path):
    """The pipeline text for a profile with these lines."""

    def text(*lines, options=""):
        (profile := tmp_path / "npu.toml").write_text("\n".join(lines))
        return f"legalize(target={str(profile)!r}{options})"

    return text


def test_only_what_the_target_objects_to_is_rewritten(legalize):
    model = build("float[N,4] x", "g = Gelu(x)  y = HardSwish(g)", 20)
    assert_unchanged(legalize('forbidden_ops = ["Erf"]'), model)
    model = edited(model, legalize('forbidden_ops = ["HardSwish"]'))
    assert set(model.op_counts()) == {"Gelu", "HardSigmoid", "Mul"}


def test_what_a_decomposition_builds_is_legalized_too(legalize):
    allowed = {"Mul", "Add", "Where", "Greater", "Less", "Or", "Not"}
    model = edited(
        build("float[N,4] x", "y = HardSwish(x)", 14), legalize(f"allowed_ops = {sorted(allowed)}")
    )
    assert set(model.op_counts()) <= allowed


def test_a_decomposition_that_leads_nowhere_is_undone(legalize):
    model = build("float[N,4] x", "y = Gelu(x)", 20)
    with pytest.warns(OnnxpassWarning, match="Gelu 'y': the op Gelu is not allowed"):
        result = onnxpass.run(
            model, legalize('forbidden_ops = ["Gelu", "Erf"]', options=", partial=True")
        )
    assert not result.changed


def test_an_approximation_needs_an_error_budget(legalize):
    pipeline = legalize('forbidden_ops = ["Gelu", "Erf"]')
    model = edited(build("float[N,4] x", "y = Gelu(x)", 20), pipeline, max_error=0.01)
    assert "Tanh" in model.op_counts()


@pytest.mark.parametrize(("source", "target"), [(9, 11), (12, 12), (20, 13)])
def test_the_nearest_opset_is_taken(legalize, source, target):
    model = build("float[N,4] x", "y = Softmax(x)", source)
    assert edited(model, legalize("min_opset = 11", "max_opset = 13")).opset == target


def test_the_opset_is_raised_if_a_decomposition_needs_it(legalize):
    model = edited(build("float[N,4] x", "y = Abs(x)", 8), legalize('forbidden_ops = ["Abs"]'))
    assert (model.opset, set(model.op_counts())) == (13, {"Max", "Neg"})


@pytest.mark.parametrize("limit", [5, 4])
def test_a_chain_of_high_rank_leaves_no_such_tensor(legalize, limit):
    body = """r = Reshape(x, [2, 2, 2, 3, 4, 5])  t = Transpose<perm=[0,3,4,1,5,2]>(r)
      a = Add(t, W(5, 2))  s = Softmax<axis=3>(a)  y = Reshape(s, [2, 3, 8, 10])"""
    model = edited(build("float[2,12,4,5] x", body), legalize(f"max_rank = {limit}"))
    assert max(value.rank for value in model.graph.values()) <= limit


def test_int64_goes_where_its_numbers_fit(legalize):
    body = """real = Cast<to=7>(x)  count = CumSum(real, #1)  place = Mul(count, real)
      row = Add(place, #1)  y = Gather(W(9, 2), row)"""
    model = edited(build("bool[2,5] x", body), legalize('dtypes = ["float32", "int32", "bool"]'))
    assert {str(node.output.dtype) for node in model.walk()} == {"int32", "float32"}


def test_an_if_with_a_known_condition_goes(legalize):
    body = """s = Shape(x)  n = Gather(s, #1)  c = Equal(n, #4)
      y = If(c) <then_branch = t () => (float[N,4] a) { a = Softsign(x) }, else_branch = e () => (float[N,4] b) { b = Neg(x) }>"""
    pipeline = legalize("control_flow = false", 'forbidden_ops = ["Softsign"]')
    assert set(edited(build("float[N,4] x", body), pipeline).op_counts()) == {"Abs", "Add", "Div"}


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("a = Relu(x)  b = Tanh(a)  c = NonZero(b)  y = Neg(c)", {"Relu", "Tanh"}),
        ("c = NonZero(x)  f = Cast<to=1>(c)  a = Relu(f)  y = Tanh(a)", {"Cast", "Relu", "Tanh"}),
    ],
)
def test_the_cut_that_is_advised_works(legalize, body, kept):
    model, pipeline = build("float[3,4] x", body), legalize('forbidden_ops = ["NonZero"]')
    with pytest.raises(
        onnxpass.PassError, match="NonZero 'c': the op NonZero is not allowed"
    ) as error:
        onnxpass.run(model, pipeline)
    cut = re.search(r"cut\(.*\)", str(error.value))[0]
    assert set(edited(model, [cut, pipeline]).op_counts()) == kept


def test_dynamic_inputs_are_named_if_shapes_must_be_fixed(legalize):
    refused(
        build("float[N,4] x", "y = Relu(x)"),
        legalize("fixed_shapes = true"),
        "Fix 'x' with set_shape",
    )
