import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxpass
from editing import edited, refused
from onnxpass import OnnxpassError, Runner
from onnxpass.testing import parse_model
from onnxpass_passes import Append

X = np.array([[-3.5, 0, 2], [4, -1, 7.25]], np.float32)
K = np.array([[-7, 0, 2], [5, -1, 3]])


def model(opset=18):
    return parse_model(
        "g (float[N,3] x, int64[N,3] k) => (float[N,3] y) { y = Abs(x) }", opset=opset
    )


def value_of(text, opset):
    return Runner(edited(model(opset), Append({"out": text}), feeds={"x": X, "k": K})).run(
        {"x": X, "k": K}
    )["out"]


@pytest.mark.parametrize("opset", [9, 13, 21])
@pytest.mark.parametrize(
    "text",
    [
        *("x * 2 - k", "k / 2", "k // 2", "k % 3", "x // 2", "x % 2", "-x ** 2", "2 ** 3 + k"),
        *("k != 0", "(x >= 0) & ~(k < 2)", "(x <= k) | (k == 5)", "(k > 0) + 1"),
        *(
            "x[0]",
            "x[-1, 1:]",
            "x[..., ::-1]",
            "x[:, None, [2, 0]]",
            "x[::2, -2::-1]",
            "x[:, -9:9]",
        ),
    ],
)
def test_operators_and_indices_mean_what_they_do_in_numpy(text, opset):
    np.testing.assert_array_equal(value_of(text, opset), eval(text, {"x": X, "k": K}))


@pytest.mark.parametrize("opset", [9, 21])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('t("x")[:, 0]', X[:, 0]),
        ("ArgMax(x, keepdims=0)", X.argmax(-1)),
        ("TopK(x, k=2)[1]", [[2, 1], [2, 0]]),
        ("ReduceSum(x, axes=0, keepdims=0)", X.sum(0)),
        ("Reshape(x, [Shape(x)[1], -1])", X.reshape(3, 2)),
        ("positions(k, 2)", [[2, 3, 4]] * 2),
        ('ones_like(k) + zeros_like(x, "int64")', np.ones((2, 3))),
        ("l2_normalize(x)", X / np.linalg.norm(X, axis=1, keepdims=True)),
        ("mean_pool(x[:, :, None], k > 0)", [[2], [5.625]]),
        ("mean_pool(x[:, :, None], k > 9)", [[0], [0]]),
    ],
)
def test_ops_and_helpers(text, expected, opset):
    np.testing.assert_allclose(value_of(text, opset), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').system('true')", "only ops and helpers"),
        ("open('f', 'w')", "no op or helper 'open'"),
        ("x.shape", "Shape"),
        ("[a for a in x]", "not part of the language"),
        ("x if k else x", "Use Where"),
        ("ids:0 + 1", r't\("name"\)'),
        ("9 ** 9 ** 9", "not a number"),
        ("-" * 500 + "x", "at most 100 deep"),
        ("x[0, 0, 0]", "too many"),
        ("[0, 'a']", "only numbers or only text"),
        ("Relu(x, alpha=1)", "no attribute 'alpha'"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named(text, message):
    refused(model(), Append({"out": text}), message)


LEAVES = st.sampled_from(
    [
        "x",
        "k",
        "y",
        "_",
        "0",
        "-1",
        "2.5",
        "1e999",
        "True",
        "None",
        "...",
        "'int32'",
        "[]",
        "[0, 1]",
        "9223372036854775807",
    ]
)
FORMS = [
    *(
        "%s + %s",
        "%s // %s",
        "%s ** %s",
        "%s @ %s",
        "(%s < %s)",
        "%s & %s",
        "(%s)[%s]",
        "x[%s:%s]",
        "[%s, %s]",
    ),
    *(
        "Reshape(%s, %s)",
        "Concat(%s, axis=%s)",
        "Cast(%s, to=%s)",
        "Softmax(%s, axis=%s)",
        "Split(%s, outputs=%s)",
    ),
    *(
        "Gather(%s, %s)",
        "Transpose(%s, perm=%s)",
        "positions(%s, %s)",
        "mean_pool(%s, %s)",
        "constant(%s, %s)",
    ),
    *(
        "zeros_like(%s, %s)",
        "l2_normalize(%s, %s)",
        "Squeeze(%s, axes=%s)",
        "Slice(x, %s, %s)",
        "If(%s, then_branch=%s)",
    ),
]
TREES = st.recursive(
    LEAVES,
    lambda inner: st.builds(lambda f, a, b: f % (a, b), st.sampled_from(FORMS), inner, inner),
    max_leaves=4,
)


@settings(max_examples=1500)
@given(TREES | st.text(max_size=12))
def test_any_text_gives_a_model_or_a_clear_error(text):
    subject = model()
    with contextlib.suppress(onnxpass.UsageError):
        try:
            onnxpass.run(subject, Append({"out": text}), verify=False)
            subject.to_proto()
        except OnnxpassError as error:
            assert "crashed" not in str(error)
