import numpy as np
import pytest

import detectors
import onnxpass
from documents import python_blocks
from networks import (
    channels_last,
    cnn,
    decoder,
    detector,
    encoder,
    prompt,
    tokens,
    tree_classifier,
    weights,
)
from onnxpass import Builder, Model, Runner

RECIPES = python_blocks("docs/cookbook.md")
IMAGE = {"image": np.random.default_rng(0).standard_normal((1, 3, 8, 8), np.float32)}


@pytest.fixture
def cook(tmp_path, monkeypatch):
    """Saves models under their names, runs a recipe, and gives a runner of its `model`."""
    monkeypatch.chdir(tmp_path)

    def run(title, **models):
        for name, model in models.items():
            onnxpass.save(model, f"{name}.onnx")
        scope = {"onnxpass": onnxpass}
        exec(next(code for heading, code in RECIPES.items() if heading.startswith(title)), scope)
        run.model = onnxpass.load(scope["model"].to_proto())
        return Runner(run.model)

    return run


pytestmark = pytest.mark.filterwarnings("error::onnxpass.OnnxpassWarning")


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_every_recipe_has_a_test():
    assert len(RECIPES) == sum(name.startswith("test_") for name in globals()) - 1


def test_max_pool(cook):
    x = np.arange(1, 10, dtype="f").reshape(1, 1, 3, 3)
    assert cook("Build").run({"x": x})["y"].tolist() == [[[[1, 3], [7, 9]]]]


def test_cut(cook):
    found = cook("Cut", cnn=cnn()).run(IMAGE)
    assert list(found) == ["features1", "features2"]
    for actual, expected in zip(
        found.values(), Runner(cnn()).fetch(IMAGE, list(found)), strict=True
    ):
        close(actual, expected)


def test_replace(cook):
    close(cook("Replace", cnn=cnn()).run(IMAGE)["logits"], Runner(cnn()).run(IMAGE)["logits"])


def test_bert(cook):
    runner = cook("Give a fixed", bert=encoder(shape=(1, 100), suffix=":0", positions=True))
    feeds = tokens([[1] * 17])
    found = runner.run({name: array.astype(np.int32) for name, array in feeds.items()})
    close(found["hidden"], Runner(encoder()).run(feeds)["hidden"])


def test_insert(cook):
    feeds = tokens([[1] * 5] * 2)
    found = cook("Insert", encoder=encoder()).run(feeds)
    close(found["hidden"], Runner(encoder()).run(feeds)["hidden"][:, 0])
    assert (found["filled"] == np.pad(feeds["ids"], ((0, 0), (0, 27)))).all()


def test_detector(cook):
    model, w = Model(), weights()
    b = Builder(model)
    image = b.input("image", "float32", [1, 3, 8, 8])
    for name, stride in ("p3", 2), ("p4", 4), ("p5", 8):
        b.output(b.Conv(image, w(18, 3, 1, 1), strides=[stride] * 2), name)
    batch = np.random.default_rng(0).standard_normal((3, 3, 8, 8), np.float32)
    rows = (Runner(model).run({"image": row[None]}).values() for row in batch)
    expected = [
        np.concatenate([m[0].transpose(1, 2, 0).reshape(-1, 6) for m in maps]) for maps in rows
    ]
    close(cook("Give a detector", detector=model).run({"image": batch})["boxes"], expected)


def test_tower(cook):
    model = Model(11)
    b = Builder(model)
    x = b.Mul(b.input("x", "float32", [1, 2, 3]), 2.0)
    b.output(x, "1329")
    for _ in range(10):
        x = b.Tanh(x)
    b.output(x, "score")
    given = np.arange(6, dtype="f").reshape(1, 2, 3)
    expected = np.exp(2 * given) / np.exp(2 * given).sum(-1, keepdims=True)
    close(cook("Rename", tower=model).run({"x": given})["probs"], expected)


def test_merge(cook):
    scorer = Model(13)
    b = Builder(scorer)
    b.output(
        b.ReduceMax(b.input("steps", "float32", ["N", "T", 5]), axes=[1, 2], keepdims=0), "best"
    )
    found = cook("Add a unit", cnn=cnn(), scorer=scorer).run(IMAGE)
    close(found["best"], Runner(cnn()).run(IMAGE)["logits"].max(1))


def test_embedder(cook):
    model, feeds = encoder(), tokens([[1, 1, 1], [1, 0, 0]])
    hidden = Runner(model).run(feeds)["hidden"]
    onnxpass.run(
        model,
        'rename(names={"ids": "input_ids", "mask": "attention_mask", "hidden": "last_hidden_state"})',
    )
    means = np.stack([hidden[0].mean(0), hidden[1, 0]])
    found = cook("Turn", minilm=model).run({"input_ids": feeds["ids"] * feeds["mask"]})
    close(found["embedding"], means / np.linalg.norm(means, axis=1, keepdims=True))


def test_yolo(cook):
    # Halving an image of doubled pixels is exact, and leaves a border of 4 above and below.
    small = np.random.default_rng(0).integers(0, 256, (2, 8, 16, 3), np.uint8)
    found = cook("Run YOLO", yolo=detector()).run({"images": small.repeat(2, 1).repeat(2, 2)})
    assert list(found) == ["count", "boxes", "scores", "classes"]
    boxed = np.pad(small[..., ::-1], [(0, 0), (4, 4), (0, 0), (0, 0)], constant_values=114)
    raw = Runner(detector()).run({"images": boxed.transpose(0, 3, 1, 2) / np.float32(255)})

    def iou(a, b):
        shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
        return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)

    for image, table in enumerate(raw["output0"]):
        boxes = np.concatenate([table[:2] - table[2:4] / 2, table[:2] + table[2:4] / 2]).T
        kept = []
        for (label, anchor), score in sorted(np.ndenumerate(table[4:]), key=lambda item: -item[1]):
            rivals = (box for box, _, other in kept if other == label)
            if score > 0.25 and all(iou(box, boxes[anchor]) <= 0.45 for box in rivals):
                kept.append((boxes[anchor], score, label))
        count = found["count"][image]
        assert 0 < count == len(kept) < (table[4:] > 0.25).sum()
        boxes, scores, labels = map(np.array, zip(*kept, strict=True))
        close(found["boxes"][image, :count], (boxes - [0, 4, 0, 4]) * 2)
        close(found["scores"][image, :count], scores)
        close(found["classes"][image, :count], labels)


def test_any_size(cook):
    runner = cook("Let a detector", yolo=detectors.detector(detectors.anchor_free, 1, 16, 16))
    feeds = {"images": np.random.default_rng(0).random((2, 3, 24, 8), np.float32)}
    exported = detectors.detector(detectors.anchor_free, 2, 24, 8)
    close(
        runner.run(feeds)["boxes"], Runner(onnxpass.load(exported.to_proto())).run(feeds)["boxes"]
    )


def test_one_decoder(cook):
    runner = cook("Make one decoder", prefill=decoder(cache=False), decode=decoder())
    whole, start = prompt(4), prompt(4, past=0)
    start |= {name: array[:, :3] for name, array in whole.items()}
    first = runner.run({**start, "use_cache": np.array([False])})
    step = {k.replace("present", "past_key_values"): v for k, v in first.items() if k != "logits"}
    step |= {name: array if "mask" in name else array[:, 3:] for name, array in whole.items()}
    last = runner.run({**step, "use_cache": np.array([True])})
    close(last["logits"], Runner(decoder(cache=False)).run(whole)["logits"][:, 3:])


def test_no_cache(cook):
    found = cook("Take the KV", decode=decoder()).run(prompt(3))
    assert list(found) == ["logits"]
    close(found["logits"], Runner(decoder(cache=False)).run(prompt(3))["logits"])


def test_static_cache(cook):
    runner, whole = cook("Fix the length", decode=decoder()), prompt(8, batch=1)
    assert all(isinstance(size, int) for spec in runner.outputs for size in spec.type.shape)
    expected = Runner(decoder(cache=False)).run(whole)["logits"]
    feeds = {name: np.zeros_like(array) for name, array in prompt(1, past=7, batch=1).items()}
    for step in range(8):
        feeds["attention_mask"][:, 7 - step] = 1
        feeds |= {name: whole[name][:, [step]] for name in ("input_ids", "position_ids")}
        found = runner.run(feeds)
        close(found.pop("logits"), expected[:, [step]])
        feeds |= {k.replace("present", "past_key_values"): v for k, v in found.items()}


def test_layout(cook):
    x = np.random.default_rng(0).standard_normal((2, 6, 10, 3), np.float32)
    found = cook("Go from", nhwc=channels_last()).run({"input_1:0": x.transpose(0, 3, 1, 2)})
    expected = Runner(channels_last()).run({"input_1:0": x})["Identity:0"]
    close(found["Identity:0"], expected.transpose(0, 3, 1, 2))
    assert "Transpose" not in cook.model.op_counts()


def test_plugin(cook):
    cook("Swap in", yolo=detector())
    assert cook.model.op_counts()["acme.SiLU"] == 1
    edit = 'replace(op_types=["SiLU"], expression="_ * Sigmoid(_)")'
    onnxpass.run(cook.model, edit, verify=False)
    feeds = {"images": np.random.default_rng(0).random((1, 3, 16, 16), np.float32)}
    close(Runner(cook.model).run(feeds)["output0"], Runner(detector()).run(feeds)["output0"])


def test_zipmap(cook):
    found = cook("Remove the ZipMap", sklearn=tree_classifier()).run({"x": np.float32([[1, 0]])})
    assert found["output_probability"].tolist() == [[0, 0, 1]]
