"""Properties that hold for any graph."""

import random
import warnings

import numpy as np
import onnx

import onnxpass
from generated_checks import check_seeds
from onnxpass import RunError, Runner, Runtime, Tolerance, dims
from protos import normalized
from random_graphs import SIZES, random_feeds, random_model

RUNTIME = Runtime(threads=1)
# Plain `optimize` leaves out the rewrites that other runtimes do not take.
PIPELINES = ("optimize", "optimize", "repeat(simplify, fuse)")


def real_runs(model, seed):
    """Feeds that the model accepts, each with all the tensors of the main graph."""
    values, runner = model.graph.values(), Runner(model, RUNTIME)
    values = [value for value in values if value.producer]
    for sizes in SIZES:
        feeds = random_feeds(model, sizes, seed)
        try:
            arrays = runner.fetch(feeds, [*(port.name for port in runner.outputs), *values])
        except RunError:
            continue
        count = len(runner.outputs)
        tensors = dict(zip(values, arrays[count:], strict=True))
        if not any(is_forbidden_reshape(value.producer, tensors) for value in values):
            yield sizes, feeds, arrays[:count], tensors


def is_forbidden_reshape(node, tensors):
    """ONNX forbids a -1 beside a 0. We follow onnxruntime there only while one axis is empty."""
    if not node.is_op("Reshape") or not node.get("allowzero"):
        return False
    target = tensors.get(node.operands[1], node.operands[1].array)
    source = tensors.get(node.operands[0])
    return -1 in target and 0 in target and (source is None or source.shape.count(0) > 1)


def check_inference(sizes, tensors):
    known = {dims.symbol(name): size for name, size in sizes.items()}
    # Inference knows integers only up to their wrapping around.
    wraps = any(a.dtype == np.int64 and (np.abs(a / 2) > 2**52).any() for a in tensors.values())
    for value, array in tensors.items():
        assert value.dtype.numpy == array.dtype, value
        if value.shape is None:
            continue
        assert value.rank == array.ndim, value
        claims = [
            *zip(value.shape, array.shape, strict=True),
            *zip(() if wraps else value.elements or (), array.flat, strict=False),
        ]
        for claim, actual in claims:
            dim = dims.evaluate(claim, known)
            assert not dims.known_different(dim, int(actual)), (
                value,
                value.type,
                value.elements,
                array.shape,
            )
            if dims.leaves(dim) == {dim}:
                known[dim] = int(actual)


def check_graph(seed):
    """Check every property on the graph of this seed."""
    try:
        proto = random_model(random.Random(seed))
    except onnxpass.InvalidModelError:
        return "skipped"
    model = onnxpass.load(proto)
    assert normalized(model.to_proto()) == normalized(proto)
    runs = list(real_runs(model, seed))
    if not runs:
        return "skipped"
    for sizes, _, _, tensors in runs:
        check_inference(sizes, tensors)

    pipeline = PIPELINES[seed % len(PIPELINES)]
    start, original = model.journal.position, model.to_proto().SerializeToString()
    with warnings.catch_warnings():
        warnings.simplefilter("error", onnxpass.OnnxpassWarning)
        warnings.filterwarnings("ignore", "attention was fused")
        onnxpass.run(model, pipeline, verify=False)
        optimized = model.to_proto()
        again = onnxpass.load(optimized)
        onnxpass.run(again, pipeline, verify=False)
        assert again.to_proto() == optimized, "a second run changed it"
    runner = Runner(model, RUNTIME)
    for sizes, feeds, outputs, tensors in runs:
        if "Attention" in model.op_counts() and not all(a.size for a in feeds.values()):
            continue  # onnxruntime refuses that, and the pass has warned of it.
        # An output may be a small difference of large values, or come from half precision.
        floats = [a for a in (*tensors.values(), *feeds.values()) if a.dtype.kind == "f"]
        largest = max((np.abs(a[np.isfinite(a)]).max(initial=0) for a in floats), default=0)
        step = max((np.finfo(a.dtype).eps for a in floats), default=0)
        tolerance = Tolerance(atol=32 * float(step) * float(largest))
        for expected, actual in zip(outputs, runner.run(feeds).values(), strict=True):
            assert tolerance.compare(expected, actual).problem is None, (
                sizes,
                tolerance.compare(expected, actual),
            )

    model.journal.rollback(start)
    assert model.to_proto().SerializeToString() == original, "undo gave other bytes"
    return "right"


def test_a_random_graph_round_trips_is_inferred_and_optimized_rightly():
    check_seeds(check_graph, 300, least_right=0.6)


def show(seed):
    """The graph of a seed that failed, as text."""
    return onnx.printer.to_text(random_model(random.Random(seed)))
