"""Images in, detections out, and layouts."""

import numpy as np
import pytest

import onnxpass
from editing import edited, interface, outputs, refused
from networks import channels_last, cnn, detector
from onnxpass import Runner, VerificationError
from onnxpass.testing import parse_model
from onnxpass_passes import AddNms, ImageInput
from onnxpass_passes.edit.vision import pixels


def passing(shape, dtype="float", opset=18):
    """A model that returns its input, and so shows what a network would get."""
    return parse_model(
        f"g ({dtype}[{shape}] x) => ({dtype}[{shape}] y) {{ y = Identity(x) }}", opset=opset
    )


def slope(height, width):
    """An image whose channels are its row, its column and 7. Interpolating that is exact."""
    rows, columns = np.mgrid[:height, :width]
    return np.stack([rows, columns, np.full_like(rows, 7)], -1)[None].astype(np.uint8)


@pytest.mark.parametrize(
    ("resize", "size", "scaled", "offset"),
    [
        ("letterbox", (20, 48), (5, 12), (1, 0)),
        ("letterbox", (4, 3), (8, 6), (0, 3)),
        ("letterbox", (5, 24), (2, 12), (3, 0)),  # 2.5 rounds to even, as in Python.
        ("letterbox", (1, 200), (1, 12), (3, 0)),
        ("letterbox", (8, 12), (8, 12), (0, 0)),
        ("stretch", (20, 7), (8, 12), (0, 0)),
        ("crop", (16, 34), (8, 17), (0, -2)),
        ("crop", (7, 6), (14, 12), (-3, 0)),
    ],
)
@pytest.mark.parametrize(("shape", "opset"), [("N,3,8,12", 9), ("N,8,12,3", 18)])
def test_where_each_pixel_comes_from(resize, size, scaled, offset, shape, opset):
    model = edited(passing(shape, opset=opset), ImageInput("x", 1, resize=resize, geometry=True))
    assert interface(model).startswith(
        f"x: uint8[N, height, width, 3] -> y: float32[{shape.replace(',', ', ')}]"
    )
    found = Runner(model).run({"x": np.repeat(slope(*size), 2, 0)})
    scale = np.divide(scaled, size)
    places = np.moveaxis(np.mgrid[:8, :12], 0, -1) - offset
    sources = np.clip((places + 0.5) / scale - 0.5, 0, np.subtract(size, 1))
    expected = np.dstack([sources, np.full((8, 12), 7)])
    expected[((places < 0) | (places >= scaled)).any(-1)] = 114
    pixels = found["y"][1] if shape.endswith("3") else found["y"][1].transpose(1, 2, 0)
    np.testing.assert_allclose(pixels, expected, atol=1e-4)
    np.testing.assert_allclose(found["image_scale"], scale[::-1], rtol=1e-6)
    assert found["image_offset"].tolist() == list(offset[::-1])


def test_bgr_comes_before_the_options_for_each_channel():
    edit = ImageInput("x", 0.5, (1, 2, 3), (1, 1, 2), "letterbox", bgr=True, fill=(2, 4, 10))
    found = outputs(
        edited(passing("1,3,4,8", "float16"), edit), x=np.tile([30, 20, 10], (1, 4, 4, 1))
    )
    rows = [[0, 0, 4, 4, 4, 4, 0, 0], [0, 0, 8, 8, 8, 8, 0, 0], [1, 1, 6, 6, 6, 6, 1, 1]]
    assert found == {"y": [[[row] * 4 for row in rows]]}


@pytest.mark.parametrize(
    ("model", "image"),
    [
        (channels_last, "uint8[N, 6, 10, 3]"),
        (lambda: cnn(size=4), "uint8[1, 4, 4, 3]"),
        (lambda: passing("1,16,24,1"), "uint8[1, 16, 24, 1]"),
        (lambda: parse_model("g (float[1,16,24,3] x) => (float[1,3,16,24] y) { y = Transpose<perm=[0,3,1,2]>(x) }"), "uint8[1, 16, 24, 3]"),
        # The sizes mislead, and the Conv tells.
        (lambda: parse_model("g (float[1,2,2,5] x) => (float[1,1,2,2] y) <float[1,5,1,1] w = {1,2,3,4,5}> { n = Neg(x) t = Transpose<perm=[0,3,1,2]>(n) y = Conv(t, w) }"), "uint8[1, 2, 2, 5]"),
    ],
)  # fmt: skip
def test_the_layout_is_read_from_the_graph(model, image):
    assert str(edited(model(), 'image_input(input="*")').graph.inputs[0].type) == image


def test_the_layout_can_be_given():
    model = edited(passing("1,2,1,3"), 'image_input(input="x", scale=1, channels="last")')
    assert outputs(model, x=slope(2, 1)) == {"y": slope(2, 1).tolist()}


@pytest.mark.parametrize(
    ("model", "options", "message", "advised", "result"),
    [
        (passing("N,3,height,width"), {}, "as in size=", {"size": (4, 6)}, "float32[N, 3, 4, 6]"),
        (passing("1,4,6,3", "uint8"), {}, "pass scale=1", {"scale": 1}, "uint8[1, 4, 6, 3]"),
        (passing("1,3,4,6"), {"size": (6, 4)}, "Leave size out", {}, "float32[1, 3, 4, 6]"),
    ],
)
def test_the_advice_of_a_refusal_works(model, options, message, advised, result):
    refused(model, ImageInput("x", resize="stretch", **options), message)
    assert interface(edited(model, ImageInput("x", resize="stretch", **advised))).endswith(result)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ("1,1,8,8", "bgr=True", "bgr is for 3 channels"),
        ("1,3,8,8", "mean=[1, 2]", "one for each of 3 channels"),
        ("1,3,8,8", "std=0", "std cannot be 0"),
        ("1,3,8,8", "geometry=True", "need resize"),
        ("3,8,8", "", r"not \[batch"),
    ],
)
def test_what_image_input_refuses(shape, options, message):
    refused(passing(shape), f'image_input(input="x", {options})', message)


def test_a_misplaced_border_fails_verification(monkeypatch):
    bordered = pixels._bordered
    monkeypatch.setattr(
        pixels,
        "_bordered",
        lambda b, x, before, after, plan: bordered(b, x, b.Add(before, after), [0, 0], plan),
    )
    with pytest.raises(VerificationError):
        onnxpass.run(cnn(), 'image_input(input="image", resize="letterbox")')


CANDIDATES = """g (float[B,N,4] b, float[B,N,C] s) => (float[B,N,4] boxes, float[B,N,C] scores, float[B,N,C] other) {
  boxes = Identity(b)  scores = Identity(s)  other = Neg(s) }"""
BOXES = [[0, 0, 10, 10], [0, 0, 10, 9], [20, 20, 30, 30], [0, 5, 10, 15]]
SCORES = [[0.875, 0], [0.75, 0.625], [0.25, 0.5], [0.375, 0]]
NOTHING = [0, 0, 0, 0]


@pytest.mark.parametrize("opset", [9, 12, 21])
def test_nms_by_image_and_class(opset):
    model = edited(parse_model(CANDIDATES, opset=opset), AddNms("boxes", "scores", max_boxes=5))
    assert interface(model).endswith(
        "count: int64[B], boxes: float32[B, 5, 4], scores: float32[B, 5], classes: int64[B, 5], other: float32[B, N, C]"
    )
    found = outputs(model, b=[BOXES] * 3, s=[np.zeros((4, 2)), SCORES, np.eye(4, 2)[::-1]])
    assert found["count"] == [0, 4, 2]
    assert found["scores"] == [[0] * 5, [0.875, 0.625, 0.5, 0.375, 0], [1, 1, 0, 0, 0]]
    assert found["classes"] == [[0] * 5, [0, 1, 1, 0, 0], [0, 1, 0, 0, 0]]
    assert found["boxes"] == [
        [NOTHING] * 5,
        [*BOXES, NOTHING],
        [BOXES[3], BOXES[2], *[NOTHING] * 3],
    ]
    for batch, boxes in (2, 0), (0, 4), (1, 4):
        empty = outputs(model, b=np.zeros((batch, boxes, 4)), s=np.zeros((batch, boxes, 2)))
        assert (empty["count"], empty["boxes"]) == ([0] * batch, [[NOTHING] * 5] * batch)


def test_nms_of_centres_with_other_limits():
    edit = AddNms("boxes", "scores - 1", "cxcywh", iou=0.95, min_score=-0.5, max_boxes=2)
    centres = [[5, 5, 10, 10], [5, 4.5, 10, 9], [25, 25, 10, 10], [5, 10, 10, 10]]
    found = outputs(edited(parse_model(CANDIDATES), edit), b=[centres], s=[SCORES])
    assert (found["boxes"], found["scores"]) == ([BOXES[:2]], [[-0.125, -0.25]])


def test_wrong_suppression_fails_even_if_the_detector_finds_nothing(monkeypatch):
    suppressed = AddNms._suppressed
    monkeypatch.setattr(
        AddNms, "_suppressed", lambda self, *rest: suppressed(AddNms("", "", iou=0.9), *rest)
    )
    with pytest.raises(VerificationError):
        onnxpass.run(parse_model(CANDIDATES), AddNms("boxes", "Sigmoid(scores) * 0.1"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ('boxes="_[:, :4]", scores="_[:, 4:]"', r"must be \[B, N, 4\].*Transpose"),
        ('boxes="_", scores="_", iou=45', "from 0 to 1"),
        ('boxes="_", scores="_", max_boxes=0', "max_boxes"),
    ],
)
def test_what_add_nms_refuses(options, message):
    refused(detector(), f"add_nms({options})", message)


def test_transpose_io():
    model = parse_model("g (float[N,2,3] a, float[N,2,3] b) => (float[N,2,3] y) { y = Sub(a, b) }")
    model = edited(model, 'transpose_io(perms={"*": [0, -1, 1], "y": [1, 2, 0]})')
    assert interface(model) == "a: float32[N, 3, 2], b: float32[N, 3, 2] -> y: float32[2, 3, N]"
    old = np.arange(6).reshape(1, 2, 3)
    found = outputs(model, a=old.transpose(0, 2, 1), b=np.ones((1, 3, 2)))
    assert found == {"y": (old - 1).transpose(1, 2, 0).tolist()}
    refused(model, 'transpose_io(perms={"a": [0, 1, 1]})', "each of its 3 axes once")
