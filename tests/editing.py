"""Running an edit as the tests of edits do."""

import warnings

import numpy as np
import pytest

import onnxpass
from onnxpass import OnnxpassError, Runner


def edited(model, pipeline, *, verified=True, **options):
    """The model after a pipeline, as it is read back."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "unverified")
        onnxpass.run(model, pipeline, require_verified=verified, **options)
    return onnxpass.load(model.to_proto())


def refused(model, pipeline, message, **options):
    """Check that an edit is refused, and leaves the model as it was."""
    before = model.to_proto()
    with pytest.raises(OnnxpassError, match=message):
        onnxpass.run(model, pipeline, **options)
    assert model.to_proto() == before


def outputs(model, **feeds):
    """The results as lists. Lists among the feeds get the inputs' types."""
    dtypes = {value.name: value.dtype.numpy for value in model.graph.inputs}
    arrays = {name: np.asarray(data, dtypes[name]) for name, data in feeds.items()}
    return {name: array.tolist() for name, array in Runner(model).run(arrays).items()}


def interface(model):
    inputs = ", ".join(f"{value.name}: {value.type}" for value in model.graph.inputs)
    return f"{inputs} -> " + ", ".join(f"{o.name}: {o.type}" for o in model.graph.outputs)


def assert_same(actual, expected, atol=1e-5):
    """Check that two sets of outputs agree in their names, order, shapes and values."""
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, atol=atol, strict=True, err_msg=name)
