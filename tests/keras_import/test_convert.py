"""These need the keras extra: `make test-keras` installs it and runs them."""

import os
from pathlib import Path

import numpy as np
import pytest

import onnxpass
from commands import cli

os.environ["KERAS_BACKEND"] = "torch"
import keras


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)


def classifier():
    layers = keras.layers
    stack = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.5)]
    return keras.Sequential(
        [keras.Input((8, 8, 3)), *stack, layers.Flatten(), layers.Dense(5, "softmax")]
    )


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_the_result_predicts_as_keras_does_at_any_batch(capsys, suffix):
    source = classifier()
    source.save(f"m.{suffix}")
    status, out, err = cli(capsys, f"convert m.{suffix} -o m.onnx")
    assert status == 0, err
    assert out.splitlines()[-1].startswith("verified")
    runner = onnxpass.Runner(onnxpass.load("m.onnx"))
    for batch in 1, 5:
        images = np.random.default_rng(batch).random((batch, 8, 8, 3), np.float32)
        [actual] = runner.run({runner.inputs[0].name: images}).values()
        np.testing.assert_allclose(actual, source.predict_on_batch(images), atol=1e-5)


def test_several_inputs_and_outputs_keep_their_order():
    a, b = keras.Input((3,), name="z"), keras.Input((3,), name="a")
    source = keras.Model([a, b], [keras.layers.Subtract()([a, b]), keras.layers.Dense(2)(b)])
    source.save("m.keras")
    model, result = onnxpass.from_keras("m.keras")
    runner, data = onnxpass.Runner(model), [np.full((2, 3), n, np.float32) for n in (5, 1)]
    first, second = runner.run(
        {port.name: x for port, x in zip(runner.inputs, data, strict=True)}
    ).values()
    assert (result.verdict.status, first.tolist(), second.shape) == (
        "verified",
        [[4] * 3] * 2,
        (2, 2),
    )


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_safe_mode_stays_on(capsys, suffix):
    keras.Sequential([keras.Input((3,)), keras.layers.Lambda(lambda x: x * 2)]).save(f"m.{suffix}")
    status, _, err = cli(capsys, f"convert m.{suffix} -o m.onnx")
    assert (status, "Lambda" in err, Path("m.onnx").exists()) == (2, True, False)


def test_a_damaged_file_gets_one_line(capsys):
    Path("m.keras").write_text("nothing")
    status, _, err = cli(capsys, "convert m.keras -o m.onnx")
    assert (status, err.count("\n"), "Keras cannot load" in err) == (2, 1, True)
