"""onnx's own node test cases, as far as onnxruntime passes them."""

import functools
import warnings
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from onnx.backend.test.case.node import collect_testcases


class NodeCase(NamedTuple):
    name: str
    model: onnx.ModelProto
    feeds: dict
    outputs: list


def run_proto(model, feeds):
    """The outputs that onnxruntime gives, with none of its own optimizations."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def same(want, got, rtol=1e-3, atol=1e-7):
    if isinstance(want, list) or isinstance(got, list):
        return len(want) == len(got) and all(
            same(a, b, rtol, atol) for a, b in zip(want, got, strict=True)
        )
    if want is None or got is None:
        return want is got
    want, got = np.asarray(want), np.asarray(got)
    if want.shape != got.shape or (want.dtype != got.dtype and want.dtype.kind not in "OU"):
        return False
    if want.dtype.kind in "fc":
        return np.allclose(got, want, rtol, atol, equal_nan=True)
    return np.array_equal(got, want)


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


@functools.cache
def runnable_cases():
    found = []
    for case in all_cases():
        inputs, wanted = ([_plain(item) for item in side] for side in case.data_sets[0])
        feeds = {
            info.name: item for info, item in zip(case.model.graph.input, inputs, strict=False)
        }
        try:
            outputs = run_proto(case.model, feeds)
        except Exception:
            continue
        if same(wanted, outputs, case.rtol, case.atol):
            found.append(NodeCase(case.name, case.model, feeds, outputs))
    return found


def _plain(item):
    if isinstance(item, onnx.TensorProto):
        return onnx.numpy_helper.to_array(item)
    return np.asarray(item) if isinstance(item, np.generic | float | int) else item
