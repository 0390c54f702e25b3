import numpy as np
import pytest

import onnxpass
from documents import python_blocks
from networks import cnn, encoder, tokens, weights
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
        return Runner(onnxpass.load(scope["model"].to_proto()))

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
