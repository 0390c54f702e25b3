"""Each built-in backend, in its real runtime."""

import subprocess
import sys

import numpy as np
import pytest

from onnxpass import RunError, Runner, Runtime, backend_version, bench, save
from onnxpass.cli import main
from onnxpass.testing import parse_model
from real_runtimes import BACKENDS

pytestmark = pytest.mark.parametrize("backend", BACKENDS)

ONLY_ONNXRUNTIME = """<ir_version: 8, opset_import: ["": 13, "ai.onnx.ml": 1]>
g (float[2, 2] x) => (float[2, 2] y) { y = ai.onnx.ml.Binarizer(x) }"""


def dense():
    weight = np.random.default_rng(0).standard_normal((32, 32)).astype(np.float32)
    text = """g (float[2, 3, 32] x, float[2, 3, 32] z) => (float[2, 3, 32] y, float[6] flat)
    <int64[1] all = {-1}, int64[1] last = {2}> {
        h = MatMul(x, w)  y = Sub(z, h)  sums = ReduceSum(y, last)  flat = Reshape(sums, all) }"""
    return parse_model(text, opset=13, weights={"w": weight})


def test_it_returns_what_onnxruntime_does(backend):
    """The feeds come in another order than the inputs, and the weight is large."""
    feeds = dict(reversed(Runner(dense()).usable_feeds()[0].items()))
    expected, actual = (Runner(dense(), Runtime(backend=b)).run(feeds) for b in ("onnxruntime", backend))  # fmt: skip
    assert list(actual) == ["y", "flat"]
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, atol=1e-4, strict=True)
    assert backend_version(backend)[0].isdigit()


def test_an_op_that_it_lacks_is_named(backend):
    text = '<ir_version: 8, opset_import: ["": 13, "a": 1]> g (float[1] x) => (float[1] y) { y = a.Unheard(x) }'
    with pytest.raises(RunError, match="Unheard") as caught:
        Runner(parse_model(text), Runtime(backend=backend)).run({"x": np.ones(1, np.float32)})
    assert ".cpp" not in str(caught.value)


def test_bench_compares_runtimes(backend):
    result = bench(dense(), names=["m"], seconds=0, threads=1, backend=["onnxruntime", backend])
    first, second = result.workloads[0].timings
    assert (first.name, second.name) == ("m in onnxruntime", f"m in {backend}")
    assert second.speed_up.ratio > 0
    assert result.to_json()["backends"][backend] == backend_version(backend)


def test_diff_compares_runtimes(backend, tmp_path):
    save(dense(), path := str(tmp_path / "m.onnx"))
    assert main(["diff", path, path, "--backend", backend]) == 0
    save(parse_model(ONLY_ONNXRUNTIME), path)
    assert main(["diff", path, path]) == 0
    assert main(["diff", path, path, "--backend", backend]) == 1


def test_importing_it_loads_no_telemetry(backend):
    program = (
        f"import sys, onnxpass.runtime.backends.{backend};"
        "assert not [name for name in sys.modules if 'telemetry' in name]"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
