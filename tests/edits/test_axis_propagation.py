"""Where the new dims are found in each tensor, before anything is rewritten."""

import numpy as np
import pytest

import onnxpass
from onnxpass import Pass, dims
from onnxpass_passes.edit.dynamic import formulas
from onnxpass_passes.edit.dynamic.frozen import FrozenFacts
from onnxpass_passes.edit.dynamic.layouts import Factor, Layout
from onnxpass_passes.edit.dynamic.propagation import Propagation
from onnxpass_passes.edit.dynamic.selection import select_axes
from rule_cases import build

H, W = (Factor(3, dims.symbol(name), lengths=frozenset(name)) for name in "hw")


def followed(inputs, body, axes):
    """The propagation through a graph, in which B is the batch, and what stood in its way."""
    model, found = build(inputs, body), []

    class Follow(Pass):
        def run(self, model, context):
            chosen = select_axes(model, axes, ["x"])
            batch = next((new for new in chosen if new.name == "B"), None)
            lengths = [new for new in chosen if new is not batch]
            found.append(Propagation(model, FrozenFacts(model, context), batch, lengths))
            found.append([str(obstacle) for obstacle in found[0].follow_all()])

    before = model.to_proto()
    onnxpass.run(model, Follow(), verify=False)
    assert model.to_proto() == before
    return model, *found


def text(layout):
    def factor(item):
        return f"({' + '.join(map(text, item.parts))})" if item.parts else str(item.dim)

    return " x ".join(map(factor, layout.factors)) or "1"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Transpose<perm=[2,0,1]>(x)", "6, B, T"),
        ("y = Reshape(x, [8, 6])", "B x T, 6"),
        ("y = Reshape(x, [1, 8, 2, 3])", "B, T, 2, 3"),
        (
            "r = Reshape(x, [1, 8, 2, 3]) t = Transpose<perm=[0,2,1,3]>(r) y = Reshape(t, [2, 8, 3])",
            "B x 2, T, 3",
        ),
        ("t = Transpose<perm=[1,0,2]>(x) y = Reshape(t, [8, 6])", "T x B, 6"),
        ("y = Reshape(x, [1, -1, 12])", "B, ((6*T)//12), 12"),
        ("y = Unsqueeze(x, [0])", "1, B, T, 6"),
        ("y = ReduceSum<keepdims=0>(x, [-2])", "B, 6"),
        ("y = Gather<axis=-1>(x, #2)", "B, T"),
        ("t = Transpose<perm=[0,2,1]>(x) y = MatMul(x, t)", "B, T, T"),
        ('y = Einsum<equation="...tc,cd->...dt">(x, W(6, 4))', "B, 4, T"),
        ("y = Concat<axis=-2>(W(1, 1, 6), x)", "B, (1 + T), 6"),
        ("y = Pad(x, [0, 1, 0, 0, 2, 0])", "B, T + 3, 6"),
        ("t = Transpose<perm=[0,2,1]>(x) y = Conv<strides=[2]>(t, W(4, 6, 2))", "B, 4, (T//2)"),
        ("y = Trilu(x)", "B, T, 6"),
    ],
)
def test_the_layout_of_a_result(body, expected):
    model, propagation, obstacles = followed("float[1,8,6] x", body, {0: "B", 1: "T"})
    assert not obstacles
    assert ", ".join(map(text, propagation.layouts(model.value("y")))) == expected


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Softmax<axis=-2>(x)", "mixes rows"),
        ("y = ReduceMax(x, [-2])", "mixes rows"),
        ("y = CumSum(x, #-2)", "counts or picks rows"),
        ("y = Trilu(x)", "counts or picks rows"),
        ("y = Pad(x, [1, 0, -1, 0])", "counts or picks rows"),
        ("y = Gather<axis=-2>(x, [0])", "counts or picks rows"),
        ("t = Transpose(x) y = Mul(x, t)", "repeats a size of 1"),
        ("t = Transpose(x) y = MatMul(x, t)", "pairs each row with the others"),
        ("y = NonZero(x)", "gives each row a result of its own size"),
        ("y = EyeLike(x)", "is not understood"),
        ("n = RandomNormal<shape=[8]>() y = Add(x, n)", "draws numbers that the rows would share"),
    ],
)
def test_what_a_batch_cannot_pass(body, reason):
    assert reason in followed("float[1,8] x", body, {0: "B"})[2][0]


def test_operands_that_hold_the_size_are_named_unless_they_broadcast():
    model, propagation, _ = followed(
        "float[1,8,6] x",
        "y = Sum(x, W(1, 1, 6), W(8, 1)) z = Concat<axis=2>(x, W(1, 8, 1))",
        {0: "B", 1: "T"},
    )
    for name, expected in ("y", {2: {0: "T"}}), ("z", {1: {0: "B", 1: "T"}}):
        needs = propagation.follow(model.value(name).producer)
        assert {
            s: {a: text(own) for a, own in axes.items()} for s, axes in needs.items()
        } == expected


def test_a_reshape_that_cuts_a_length_must_say_which_part_is_dynamic():
    assert "cuts the size" in followed("float[1,8] x", "y = Reshape(x, [1, 2, 4])", {1: "T"})[2][0]


def test_the_places_of_a_shorter_input():
    image = Layout.of(H, W)
    assert image.places({"h": 2, "w": 2}, 9).tolist() == [0, 1, 3, 4]
    both = Layout.concatenated([Layout.of(H), Layout.fixed(1)])
    assert both.places({"h": 1}, 4).tolist() == [0, 3]
    assert not image.shrinks_from_the_end and not both.shrinks_from_the_end
    assert Layout.concatenated([Layout.fixed(1), Layout.of(H)]).shrinks_from_the_end


@pytest.mark.parametrize(
    ("formula", "is_recognized"),
    [
        (lambda y, x: x + 0.5, True),
        (lambda y, x: 8 * y - 22.625, True),
        (lambda y, x: 3 * y + x, True),  # It counts along the whole axis.
        (lambda y, x: 3 * x + y, False),
        (lambda y, x: (x + 0.5) / 3, False),
        (lambda y, x: 2 - x, False),
        (lambda y, x: x - 1, False),
        (lambda y, x: x * x, False),
    ],
)
def test_only_coordinates_that_do_not_hold_the_size_are_recognized(formula, is_recognized):
    array = formula(*np.indices((3, 3))).astype("f").ravel()
    assert bool(formulas.recognize(array, (Layout.of(H, W),))) == is_recognized
