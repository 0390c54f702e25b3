"""The options of `optimize` that hold parts of it back."""

import pytest

import onnxpass
from onnxpass import UsageError
from onnxpass.testing import parse_model

DENSE = """g (float[2, 2] x) => (float[2, 2] y) <float[2, 2] w = {1, 2, 3, 4}, float[2] c = {1, 2}> {
    same = Identity(x)  h = MatMul(same, w)  y = Add(h, c) }"""
CALL = """<ir_version: 10, opset_import: ["": 18, "f": 1]>
g (float[2] x) => (float[2] y) { y = f.Block(x) }
<domain: "f", opset_import: ["": 18]>
Block (a) => (b) { same = Identity(a)  b = Relu(same) }"""


def ops_after(text, options):
    model = parse_model(text)
    onnxpass.run(model, f"optimize({options})", require_verified=True)
    return [node.op_type for node in model.walk()]


def test_a_pass_or_a_rule_is_skipped():
    assert ops_after(DENSE, "") == ["Gemm"]
    assert ops_after(DENSE, 'skip=["fuse"]') == ["MatMul", "Add"]
    assert ops_after(DENSE, 'skip=["remove_identity"]') == ["Identity", "Gemm"]
    with pytest.raises(UsageError, match="Did you mean 'fuse'"):
        ops_after(DENSE, 'skip=["fuze"]')


@pytest.mark.parametrize(
    ("name", "body", "left"),
    [
        ("fuse_affine", "h = MatMul(x, w)  y = Mul(h, c)", "Mul"),
        ("eliminate_no_ops", "h = Identity(x)  y = Relu(h)", "Identity"),
        ("fold_constants", "n = Neg(c)  y = Max(x, n)", "Neg"),
    ],
)
def test_a_skipped_pass_takes_its_rules_out_of_the_others(name, body, left):
    text = f"{DENSE.rpartition('{')[0]} {{ {body} }}"
    assert left not in ops_after(text, "")
    assert left in ops_after(text, f'skip=["{name}"]')


def test_functions_are_kept_and_optimized_inside():
    assert ops_after(CALL, "") == ["Relu"]
    assert sorted(ops_after(CALL, "keep_functions=True")) == ["Block", "Relu"]
