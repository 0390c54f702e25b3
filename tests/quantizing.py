"""Small float models with samples, and running them in plain onnxruntime."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort

import onnxpass
from protos import parse


def model_of(text, opset=18, **shapes):
    """A model from ONNX text, with these weights: arrays, or the shapes of random ones."""
    proto, random = parse(text, opset), np.random.default_rng(0)
    for name, shape in shapes.items():
        array = shape if isinstance(shape, np.ndarray) else random.normal(0, 0.1, shape).astype("f")
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return onnxpass.load(proto)


def samples_of(*shape, count=12, seed=1):
    """Feeds for an input `x`."""
    random = np.random.default_rng(seed)
    return [{"x": random.normal(0.3, 1, shape).astype("f")} for _ in range(count)]


def outputs_of(model, samples):
    """The first output for each sample."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(model.to_proto().SerializeToString(), options)
    return [session.run(None, feeds)[0] for feeds in samples]


def error_of(old, new, samples):
    """The nrmse between two models."""
    expected, actual = outputs_of(old, samples), outputs_of(new, samples)
    assert [a.shape for a in actual] == [a.shape for a in expected]
    a, b = (np.concatenate([x.ravel() for x in side]) for side in (expected, actual))
    return np.sqrt(np.mean((a - b) ** 2)) / a.std()


def changed(model, item, feeds=(), **settings):
    """A copy of the model after a pass, with the run's result."""
    copy = model.copy()
    result = onnxpass.run(copy, item, feeds=feeds, require_verified=True, **settings)
    return SimpleNamespace(model=copy, result=result, notes="\n".join(result.notes))
