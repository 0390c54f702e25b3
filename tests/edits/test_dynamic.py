import numpy as np
import pytest

import onnxpass
from editing import edited, interface, outputs, refused
from networks import cnn, encoder, tokens
from onnxpass import OnnxpassWarning, RunError, Runner
from onnxpass.testing import parse_model
from rule_cases import build

PAD = 'pad_dynamic(axes={1: "seq"})'
BATCH = 'unfreeze(axes={0: "batch"})'
LENGTH = 'unfreeze(axes={1: "seq"})'
FIXED = (1, 16)  # As long as the model is wide, so that a size does not tell the axis.


def assert_like_dynamic(model, feeds, **options):
    for name, expected in Runner(encoder(**options)).run(feeds).items():
        np.testing.assert_allclose(Runner(model).run(feeds)[name], expected, atol=1e-5)


@pytest.mark.parametrize("pipeline", [PAD, LENGTH, f"{PAD}, optimize"])
@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize("head", ["hidden", "first", "masked_mean"])
def test_any_length_up_to_the_frozen_one(pipeline, opset, head):
    model = edited(encoder(head, FIXED, opset=opset), pipeline)
    assert interface(model).startswith("ids: int64[1, seq], mask: int64[1, seq] ->")
    assert head != "hidden" or interface(model).endswith("float32[1, seq, 16]")
    for length in 1, 7, 16:
        assert_like_dynamic(model, tokens([[1] * length]), head=head)
    with pytest.raises(RunError, match="seq is too long: the most is 16"):
        Runner(model).run(tokens([[1] * 17]))


@pytest.mark.parametrize("pipeline", [PAD, f"{PAD}, optimize"])
def test_inputs_of_unequal_length_fail_readably(pipeline):
    with pytest.raises(RunError, match="ids and mask must have the same length"):
        outputs(edited(encoder(shape=FIXED), pipeline), ids=[[1, 2, 3]], mask=[[1, 1]])


def test_truncation():
    model, feeds = (
        edited(encoder(shape=FIXED), 'pad_dynamic(axes={1: "seq"}, truncate=True)'),
        tokens([[1] * 20]),
    )
    expected = Runner(encoder()).run({name: array[:, :16] for name, array in feeds.items()})
    np.testing.assert_allclose(Runner(model).run(feeds)["hidden"], expected["hidden"], atol=1e-5)


@pytest.mark.parametrize("pipeline", [PAD, LENGTH])
@pytest.mark.parametrize("mask", [0, 1])
def test_a_mask_that_is_computed_from_the_ids(pipeline, mask):
    model = edited(encoder(shape=FIXED, mask=mask), pipeline)
    assert_like_dynamic(model, {"ids": np.array([[5, 6, 7]])}, mask=mask)


def test_a_mask_that_is_one_at_the_padding():
    model = edited(encoder(shape=FIXED, mask="inverted"), PAD)
    assert_like_dynamic(model, tokens([[0] * 5]), mask="inverted")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": "none"}, "'hidden' changes with the padding, because Softmax"),
        ({"head": "mean"}, "'mean' changes with the padding, because ReduceMean"),
        ({"head": "mean", "mask": 0}, "'mean' changes with the padding"),
        ({"head": "last"}, "'last' changes with the padding, because Gather"),
    ],
)
def test_a_leak_is_refused(options, message):
    refused(encoder(shape=FIXED, **options), PAD, message, verify=False)
    refused(encoder(shape=FIXED, **options), LENGTH, "verification failed")


def test_a_leak_that_saturation_all_but_hides_is_refused():
    # Each padded place adds about 1 to the sum, nearly whatever it holds.
    body = "s = Div(x, $64) a = Add(s, $9) t = Sigmoid(a) y = ReduceSum(t, [1])"
    refused(build("float[1,12] x", body), PAD, "'y' changes with the padding")
    assert onnxpass.run(build("float[1,12] x", body), PAD, rtol=1e-2).verdict.status == "verified"


def test_a_leak_that_only_a_large_filler_shows_is_refused():
    body = "a = Add(x, $40) t = Tanh(a) y = ReduceSum(t, [1])"
    refused(build("float[1,12] x", body), PAD, "'y' changes with the padding")


def test_a_leak_can_be_allowed():
    with pytest.warns(OnnxpassWarning, match="'mean' changes with the padding"):
        edited(encoder("mean", FIXED), 'pad_dynamic(axes={1: "seq"}, allow_leaks=True)')


def test_the_user_names_a_mask_that_looks_like_data():
    model = build("float[1,8] x, float[1,8] w", "m = Mul(x, w) y = ReduceSum(m, [1])")
    refused(model, PAD, "'y' changes")
    assert outputs(
        edited(model, 'pad_dynamic(axes={1: "seq"}, masks=["w"])'), x=[[1, 2]], w=[[3, 4]]
    ) == {"y": [[11]]}


@pytest.mark.parametrize("frozen", [20, 8000])
@pytest.mark.parametrize("name", ["pad_dynamic", "unfreeze"])
def test_an_output_after_a_stride_is_cut_to_its_own_length(name, frozen):
    body = "c = Conv<strides=[2]>(x, W(3, 1, 3)) y = Transpose<perm=[2,0,1]>(c)"
    model, x = (
        edited(build(f"float[1,1,{frozen}] x", body), f'{name}(axes={{2: "T"}})'),
        np.arange(10).reshape(1, 1, 10),
    )
    np.testing.assert_allclose(
        outputs(model, x=x)["y"], outputs(build("float[1,1,T] x", body), x=x)["y"], atol=1e-5
    )


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (PAD, "differ at axis 1.*Choose with inputs"),
        ('pad_dynamic(axes={5: "seq"})', "no input is known to have an axis 5"),
        (
            'pad_dynamic(axes={1: "seq"}, inputs=["x"], fill={"x": "a"})',
            "cannot be padded with 'a'",
        ),
        (BATCH, "no fixed size"),
    ],
)
def test_a_wrong_request(pipeline, message):
    refused(build("float[N,8] x, float[N,3] w", "y = Abs(x) z = Abs(w)"), pipeline, message)


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[1,4,6] x", "r = Reshape(x, [4, 6]) m = MatMul(r, W(6, 6)) y = Reshape(m, [1, 24])"),
        ("float[1,4,6] x", "c = Concat<axis=1>(W(1, 1, 6), x) y = Softmax<axis=1>(c)"),
        (
            "float[1,4,6] x",
            "t = Transpose<perm=[1,0,2]>(x) r = Reshape(t, [4, 2, 3]) p = Transpose<perm=[1,0,2]>(r) a = Add(p, W(2, 4, 3)) y = Reshape(a, [1, -1])",
        ),
        ("float[1,2,3,3] x", "y = Resize(x, , , [1, 2, 6, 6])"),
        ("float[1,1,4] x", "y = Expand(x, [1, 3, 4])"),
        ("float[1,2,1,1] x", "s = Squeeze(x) y = Unsqueeze(s, [0])"),
        (
            "float[1,3,2] x",
            "t = Transpose<perm=[1,0,2]>(x) o, h = GRU<hidden_size=2>(t, W(1, 6, 2), W(1, 6, 2), , , W(1, 1, 2)) y = Squeeze(h, [0])",
        ),
        (
            "float[4,6] x",
            "r = Reshape(x, [4, 2, 3]) e = Expand($2, [4, 1, 3]) y = Concat<axis=1>(r, e)",
        ),
        ("float[1,T,4] x", "s = Shape(x) r = Reshape(x, [-1, 4]) a = Abs(r) y = Reshape(a, s)"),
    ],
)
def test_a_batch_is_vectorized(inputs, body):
    model = edited(build(inputs, body), BATCH)
    assert "Scan" not in model.op_counts()
    assert "batch" in str(model.graph.outputs[0].type)


@pytest.mark.parametrize("mixes_rows", [False, True])
@pytest.mark.filterwarnings("ignore:ReduceMean .* mixes rows, so the model runs in a Scan")
def test_each_row_is_the_frozen_model_on_that_row(mixes_rows):
    model, frozen = edited(cnn(mixes_rows=mixes_rows), BATCH), cnn(mixes_rows=mixes_rows)
    assert ("Scan" in model.op_counts()) == mixes_rows
    assert interface(model) == "image: float32[batch, 3, 8, 8] -> logits: float32[batch, 5]"
    images = np.random.default_rng(0).standard_normal((3, 3, 8, 8)) + np.arange(3).reshape(
        3, 1, 1, 1
    )
    rows = [outputs(frozen, image=[image])["logits"][0] for image in images]
    np.testing.assert_allclose(outputs(model, image=images)["logits"], rows, atol=1e-4)


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis=0>(x)",
        "t = Transpose(x) y = MatMul(x, t)",
        "y = CumSum(x, #0)",
        "y = Gather(x, #0)",
        "y = Concat<axis=0>(x, x)",
    ],
)
def test_rows_that_mix_get_a_scan(body):
    with pytest.warns(OnnxpassWarning, match="in a Scan"):
        assert "Scan" in edited(build("float[1,3] x", body), BATCH).op_counts()


def test_batch_and_length_at_once_and_longer_if_asked():
    model = edited(encoder(shape=FIXED), 'unfreeze(axes={0: "batch", 1: "seq"}, max_length=40)')
    assert_like_dynamic(model, tokens([[1] * 40, [1] * 9 + [0] * 31, [1] * 30 + [0] * 10]))


def test_a_table_of_positions_is_a_guess_and_a_limit():
    model = build("float[1,8,2] x", "y = Add(x, W(1, 8, 2))")
    refused(model, 'unfreeze(axes={1: "seq"}, max_length=9)', "'c0' has only 8 places")
    assert "'c0' has 8 places, and the first are taken" in onnxpass.run(model, LENGTH).notes[0]


def test_reversed_positions_are_refused():
    refused(
        build("float[1,8] x", "r = Slice(x, [-1], [-99], [1], [-1]) y = Add(r, x)"),
        LENGTH,
        "verification failed",
    )


@pytest.mark.parametrize("shape", [(1, 9), (3, 16), (2, 40)])
@pytest.mark.parametrize("start", [FIXED, ("B", "S")])
def test_set_shape(start, shape):
    model = encoder(shape=start)
    model = edited(
        model,
        f'set_shape(shapes={{"ids": {list(shape)}, "mask": {list(shape)}}})',
        verified=shape[1] <= 16,
    )
    assert interface(model).endswith(f"hidden: float32[{shape[0]}, {shape[1]}, 16]")
    assert_like_dynamic(model, tokens(np.ones(shape)))


@pytest.mark.parametrize("start", [(1, "S"), ("B", 16)])
def test_a_fixed_and_a_dynamic_size_change_at_once(start):
    model = edited(encoder(shape=start), 'set_shape(shapes={"*": [3, 9]})')
    assert interface(model).endswith("hidden: float32[3, 9, 16]")
    assert_like_dynamic(model, tokens(np.ones((3, 9))))


@pytest.mark.filterwarnings("ignore:unverified")
@pytest.mark.parametrize("later", ["", ", optimize", ', rename(names={"y": "z"})'])
@pytest.mark.parametrize("size", [8, 16])
def test_nodes_that_were_not_adapted_are_never_verified(size, later):
    # 7 may have been "the sixth from the end", and the node runs whether it was or not.
    pipeline = f'set_shape(shapes={{"x": [1, {size}]}}){later}'
    inputs, body = "float[1,12] x", "y = Gather<axis=1>(x, #7)"
    with pytest.warns(OnnxpassWarning, match="no constant was adapted"):
        assert onnxpass.run(build(inputs, body), pipeline).verdict.status == "unverified"
    refused(build(inputs, body), pipeline, "unverified", require_verified=True)


GUESSED_MEAN = """g (float[1,12] x) => (float[1,1] y, float[1,12] z) <int64[1] axis = {1}, float n = {12}> {
  s = ReduceSum(x, axis)  y = Div(s, n)  z = Relu(x) }"""


@pytest.mark.parametrize("size", [5, "seq"])
def test_set_shape_is_not_verified_on_a_guess_that_nothing_confirms(size):
    with pytest.warns(OnnxpassWarning, match="padding shows in 'y', so a guess stays unconfirmed"):
        result = onnxpass.run(
            parse_model(GUESSED_MEAN), f'set_shape(shapes={{"x": [1, {size!r}]}})'
        )
    assert result.verdict.status == "unverified"


def test_what_can_be_compared_beside_an_unconfirmed_guess_still_is(monkeypatch):
    def spoil(model, *_):
        model.value("z").producer.op_type = "Neg"

    monkeypatch.setattr("onnxpass_passes.edit.dynamic.set_shape.declare_outputs", spoil)
    refused(parse_model(GUESSED_MEAN), 'set_shape(shapes={"x": [1, 5]})', "verification failed")


def test_inputs_that_share_a_dim_follow():
    model = edited(encoder(), 'set_shape(shapes={"ids": [2, None]})')
    assert interface(model) == "ids: int64[2, S], mask: int64[2, S] -> hidden: float32[2, S, 16]"


def test_set_shape_names_what_holds_the_old_size():
    refused(
        encoder(shape=FIXED),
        'set_shape(shapes={"ids": [1, 9]})',
        "'mask' is an input that has to change as well",
    )
    refused(cnn(), 'set_shape(shapes={"image": [1, 3, 16, 16]})', "Gemm 'head' would get")
    refused(encoder(), 'set_shape(shapes={"ids": [1, 200]})', "would not run")


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[1,10] masked_audio", "y = ReduceMean(masked_audio, [1])"),
        ("bool[1,10] mask", "f = Cast<to=1>(mask) y = ReduceMean(f, [1])"),
        ("float[1,10,2] a, float[1,10,2] b", "s = Add(a, b) y = ReduceMean(s, [1])"),
        (
            "int32[1,10] a, int32[1,10] b",
            "f = Cast<to=1>(a) g = Cast<to=1>(b) s = Add(f, g) y = ReduceMean(s, [1])",
        ),
    ],
)
def test_data_is_not_taken_for_a_mask(inputs, body):
    refused(build(inputs, body), PAD, "'y' changes with the padding")


def test_a_mask_is_known_by_its_use_under_any_name():
    body = "g = Unsqueeze(w, [-1]) m = Mul(x, g) y = ReduceSum(m, [1])"
    model = edited(build("float[1,8,2] x, float[1,8] w", body), 'pad_dynamic(axes={"*": {1: "n"}})')
    assert outputs(model, x=[[[1, 2], [3, 4]]], w=[[1, 0]]) == {"y": [[[1, 2]]]}


def test_set_shape_to_names_has_no_cap_where_no_constant_holds_the_size():
    model = edited(
        build("float[1,3,32,32] x", "y = Relu(x)"), 'set_shape(shapes={"x": [1, 3, "h", "w"]})'
    )
    assert np.shape(outputs(model, x=np.ones((1, 3, 64, 48)))["y"]) == (1, 3, 64, 48)


def test_an_image_that_needs_multiples_of_its_stride():
    body = "d = MaxPool<kernel_shape=[1,1], strides=[8,8]>(x) u = Resize(d, , , [1, 1, 32, 32]) y = Concat<axis=1>(u, x)"
    model = edited(build("float[1,1,32,32] x", body), 'unfreeze(axes={2: "h", 3: "w"})')
    assert np.shape(outputs(model, x=np.ones((1, 1, 16, 24)))["y"]) == (1, 2, 16, 24)


@pytest.mark.parametrize(
    ("dims", "expected"),
    [
        ({"B": 1}, "ids: int64[1, S], mask: int64[1, S] -> hidden: float32[1, S, 16]"),
        ({"*": 5, "B": 2}, "ids: int64[2, 5], mask: int64[2, 5] -> hidden: float32[2, 5, 16]"),
        (
            {"*": "n_*"},
            "ids: int64[n_B, n_S], mask: int64[n_B, n_S] -> hidden: float32[n_B, n_S, 16]",
        ),
    ],
)
def test_set_dims(dims, expected):
    assert interface(edited(encoder(), f"set_dims(dims={dims})")) == expected


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"b": 1}, "no dim 'b'"),
        ({"x*": 1}, "no dim matches"),
        ({"B": -3}, "cannot be -3"),
        ({"S": 200}, "would not run"),
    ],
)
def test_set_dims_refuses(dims, message):
    refused(encoder(), f"set_dims(dims={dims})", message)


def test_one_name_on_two_axes_may_get_two_sizes():
    model = edited(build("float[1,D,D] x", "y = Abs(x)"), 'set_shape(shapes={"x*": [1, 4, 6]})')
    assert interface(model) == "x: float32[1, 4, 6] -> y: float32[1, 4, 6]"


def test_padding_is_followed_through_a_slice_to_the_length_that_was_read():
    model = build("float[1,8] x", "n = Shape<start=1>(x) s = Slice(x, [0], n, [1]) y = Neg(s)")
    assert outputs(edited(model, PAD), x=[[1, 2]]) == {"y": [[-1, -2]]}


def test_a_leak_at_odd_lengths_only_is_refused():
    model = build("float[1,1,24] x", "y = Conv<pads=[1,1], strides=[2]>(x, W(1, 1, 3))")
    refused(model, 'pad_dynamic(axes={2: "n"})', "'y' changes with the padding", verify=False)
