"""The one check of a node."""

import pytest

import onnxpass
from onnxpass import DType, ops
from onnxpass.testing import parse_model


def node_of(inputs, call, constants=""):
    text = f"g ({inputs}) => (int64[?] y) <{constants}> {{ r = {call}  y = Shape(r) }}"
    return parse_model(text).value("r").producer


@pytest.mark.parametrize(
    ("inputs", "call", "cause"),
    [
        ("float[2] a", "Gelu(a)", "opset 18 has no op Gelu"),
        ("float[2] a, double[2] b", "Add(a, b)", "must have the same dtype"),
        ("int32[2] a", "Sqrt(a)", "is int32, but the op takes"),
        ("float[2, 3] a, float[4, 5] b", "MatMul(a, b)", "Incompatible dimensions"),
        ("float[1, 4, 8] a, float[6, 1, 3] b", "Conv<group = 2>(a, b)", "take 2 channels, not 4"),
        ("float[2, 3] a", "Reshape(a, five)", "6 elements cannot become 5"),
    ],
)
def test_a_fault_is_named(inputs, call, cause):
    assert cause in ops.fault(node_of(inputs, call, "int64[1] five = {5}"))


def test_sizes_that_may_agree_are_no_fault():
    assert ops.fault(node_of("float[2, K] a, float[L, 5] b", "MatMul(a, b)")) is None


def test_a_kernel_must_take_all_the_types_together():
    node = node_of(
        "int64[3] ids", "OneHot(ids, depth, values)", "int64 depth = {4}, int64[2] values = {0, 1}"
    )
    assert [(c.variable, c.operands, c.results) for c in ops.type_constraints(node)] == [
        ("T1", (0,), ()),
        ("T2", (1,), ()),
        ("T3", (2,), (0,)),
    ]
    assert ops.has_kernel(node)
    assert not ops.has_kernel(node, {"T1": DType.INT32})


def test_check_only_warns_of_a_signal_that_onnxruntime_takes():
    model = parse_model(
        "g (float[1, 64] x) => (float[1, 7, 9, 2] y) <int64 hop = {8}, int64 size = {16}> { y = STFT(x, hop, , size) }"
    )
    assert {fault.severity for fault in onnxpass.check(model)} == {"warning"}
