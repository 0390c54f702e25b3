"""Plain `optimize` brings in no node that another runtime gets wrong. The passes themselves do."""

import pytest

import onnxpass
from networks import attention, rotary
from rule_cases import build

IMAGE = "float[N,4,6,6] x"
RMS = "p = Pow(x, $2) v = ReduceMean(p, [-1]) e = Add(v, $1e-5) s = Sqrt(e) y = Div(x, s)"
SWISH = "a = Add(x, $3) c = Clip(a, $0, $6) m = Mul(x, c) y = Div(m, $6)"


def ops_after(pipeline, model):
    onnxpass.run(model, pipeline, verify=False)
    return model.op_counts()


@pytest.mark.parametrize(
    ("body", "opset", "kept"),
    [
        ("p = Pad(x, [0, 0, 1, 1, 0, 0, 1, 1]) y = AveragePool<kernel_shape=[3,3]>(p)", 13, "Pad"),
        ("a = Unsqueeze(x, [1]) y = Unsqueeze(a, [2])", 13, "Unsqueeze"),
        (SWISH, 13, "Clip"),
    ],
)
def test_a_rewrite_that_harms_some_runtime_is_left_to_its_pass(body, opset, kept):
    plain = ops_after("optimize", build(IMAGE, body, opset))
    named = ops_after("simplify, fuse", build(IMAGE, body, opset))
    assert plain[kept] == named[kept] + 1


def test_a_hard_swish_becomes_its_op_where_there_is_one():
    assert ops_after("optimize", build(IMAGE, SWISH, 14)) == {"HardSwish": 1}


@pytest.mark.filterwarnings("ignore:attention was fused")
@pytest.mark.parametrize(
    ("make", "op_type"),
    [
        (attention, "Attention"),
        (rotary, "RotaryEmbedding"),
        (lambda: build(IMAGE, RMS, 23), "RMSNormalization"),
    ],
)
def test_the_fusions_of_opset_23_are_made_on_request(make, op_type):
    assert op_type not in ops_after("optimize", make())
    assert op_type in ops_after("optimize(opset=23)", make())
    assert op_type in ops_after("simplify, fuse", make())


def test_what_the_model_has_already_stands_in_the_way_of_no_rewrite():
    pool = "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>"
    body = f"c = Conv(x, W(4, 4, 1, 1)) p = {pool}(c) y = Mul(p, $3)"
    assert ops_after("optimize", build(IMAGE, body)) == {"Conv": 1, "AveragePool": 1}
