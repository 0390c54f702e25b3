"""The worker process, by way of a backend that does as its feeds say."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxpass
from installed_plugin import installed
from onnxpass import RunError, Runner, Runtime, UsageError, time_sessions
from onnxpass.runtime import worker
from onnxpass.runtime.backend import (
    CrashError,
    EndlessRunError,
    LoadError,
    MissingRuntimeError,
    UnknownOpError,
    UnsupportedError,
)
from onnxpass.testing import parse_model

COMMAND = [sys.executable, "-m", "onnxpass"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals")

PLUGIN = """
import os, time
import numpy as np

class Moody:
    version = "1.2"

    def load(self, path, settings):
        print("chatter")
        if settings.threads == 13:
            raise ValueError("unlucky")
        return self

    def run(self, feeds):
        mood = feeds["x"].flat[0]
        if mood == 1:
            os.write(2, b"last words\\n")
            os._exit(3)
        if mood == 2:
            time.sleep(1000)
        if mood == 3:
            np.empty(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 7 // 8, np.uint8)
        return {"y": np.array([os.getpid()])}
"""
ENDLESS = """g (float[1, 32] x) => (float[1, 32] y) <bool go = {1}> {
    h = MatMul(x, w)
    same = Identity(h)
    y = Loop<body = b (int64 i, bool c, float[1, 32] v) => (bool d, float[1, 32] u) {
        d = Identity(c)
        u = Neg(v)
    }>("", go, same)
}"""


def with_weight(text=ENDLESS):
    proto = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 18]>' + text)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((32, 32), "f"), "w"))
    return onnxpass.load(proto)


def relu():
    return parse_model("g (float[1] x) => (float[1] y) { y = Relu(x) }")


def mood(number):
    return {"x": np.array([number], np.float32)}


@pytest.fixture(scope="module")
def moody(tmp_path_factory):
    entries = "[onnxpass.backends]\nmoody = moody:Moody\nabsent = no_such_runtime\n"
    with installed(tmp_path_factory.mktemp("site"), "moody", PLUGIN, entries):
        yield Runtime(backend="moody")


def test_a_provider_may_name_a_backend(moody):
    assert Runtime(provider="moody") == moody
    assert Runtime("all", 2, "moody").reference == Runtime("all", 2)
    assert worker.backend_version("moody") == "1.2"


def test_all_sessions_share_one_other_process(moody):
    first, second = (Runner(relu(), moody).run(mood(0))["y"] for _ in range(2))
    assert first == second != os.getpid()


def test_a_crash_is_an_error_and_other_sessions_go_on(moody):
    bystander, victim = Runner(relu(), moody), Runner(relu(), moody)
    before = bystander.run(mood(0))["y"]
    with pytest.raises(CrashError, match=r"a run in moody crashed \(exit status 3\): last words"):
        victim.run(mood(1))
    assert bystander.run(mood(0))["y"] != before


def test_a_run_that_hangs_is_stopped(moody, monkeypatch):
    runner = Runner(relu(), moody)
    runner.load()
    monkeypatch.setattr(worker, "TIME_LIMIT", 0.2)
    with pytest.raises(EndlessRunError, match=r"did not end within 0\.2 s"):
        runner.run(mood(2))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_the_worker_cannot_take_all_memory(moody):
    with pytest.raises(RunError, match="allocate"):
        Runner(relu(), moody).run(mood(3))


def test_failures_before_a_run_have_classes_of_their_own(moody):
    with pytest.raises(LoadError, match="moody cannot load the model: unlucky"):
        Runner(relu(), Runtime(threads=13, backend="moody")).load()
    with pytest.raises(MissingRuntimeError, match="no_such_runtime"):
        Runner(relu(), Runtime(backend="absent")).load()
    with pytest.raises(UsageError, match="Did you mean 'moody'"):
        Runner(relu(), Runtime(backend="mody")).load()


def test_runners_in_two_processes_are_timed_side_by_side(moody):
    runners = [Runner(relu()), Runner(relu(), moody)]
    here, there = time_sessions(runners, [mood(0)] * 2, 0.01, "cpu")
    assert len(here) == len(there) > 0
    assert min(here + there) > 0


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("g (bfloat16[1] x) => (bfloat16[1] y) { y = Erf(x) }", UnsupportedError),
        ('<ir_version: 10, opset_import: ["": 18, "a": 1]> g (float[1] x) => (float[1] y) { y = a.B(x) }', UnknownOpError),
        ("g (float[2] x, float[3] z) => (float[3] y) { y = Add(x, z) }", LoadError),
    ],
)  # fmt: skip
def test_a_missing_kernel_is_told_from_an_invalid_graph(text, kind):
    runner = Runner(parse_model(text))
    with pytest.raises(LoadError) as caught:
        runner.load()
    assert type(caught.value) is kind


def test_generated_inputs_and_outputs_share_one_limit(monkeypatch):
    monkeypatch.setattr("onnxpass.runtime.generate.MAX_FEED_BYTES", 1 << 20)
    text = "g (float[1] x) => (float[N] y) <int64[1] n = {1000000}> { y = Expand(x, n) }"
    with pytest.raises(RunError, match="memory limit"):
        Runner(parse_model(text)).usable_feeds()


def test_snapshots_share_their_weights_and_take_them_along():
    model = with_weight("g (float[1, 32] x) => (float[1, 32] y) { y = MatMul(x, w) }")
    feeds = {"x": np.ones((1, 32), np.float32)}
    first, second = Runner(model), Runner(model)
    first.run(feeds), second.run(feeds)
    assert first._snapshot._weight_files == second._snapshot._weight_files
    (path,) = [file.path for file in first._snapshot._weight_files]
    assert Runner(first.to_model()).run(feeds)["y"][0, 0] == 32
    del first
    second.close()
    assert second.run(feeds)["y"][0, 0] == 32
    del second
    gc.collect()
    assert not path.exists()


def test_a_crash_of_onnxruntime_does_not_end_the_command(tmp_path):
    """Log makes NaN of negative inputs, Cast makes INT_MIN of it, and INT_MIN / -1 traps on x86."""
    text = """g (float[N, 7] x) => (int32[N, 7] y) <int32 divisor = {-1}> {
        log = Log(x)  whole = Cast<to = 6>(log)  same = Identity(whole)  y = Div(same, divisor) }"""
    onnxpass.save(parse_model(text), tmp_path / "m.onnx")
    np.savez(tmp_path / "f.npz", x=-np.ones((1, 7), np.float32))
    words = ["optimize", "m.onnx", "-o", "o.onnx", "--feeds", "f.npz"]
    done = subprocess.run([*COMMAND, *words], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0
    assert "unverified" not in done.stderr or "onnxruntime crashed" in done.stderr


@pytest.fixture
def stuck(tmp_path):
    """A command that is verifying a model whose Loop never ends, and its temporary folder."""
    onnxpass.save(with_weight(), tmp_path / "m.onnx")
    (scratch := tmp_path / "scratch").mkdir()
    with subprocess.Popen(
        [*COMMAND, "optimize", "m.onnx", "-o", "o.onnx"],
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        start_new_session=True,
    ) as process:
        while not list(scratch.rglob("*.onnx")):
            assert process.poll() is None
            time.sleep(0.02)
        time.sleep(0.5)  # For the worker to reach the Loop.
        yield process, scratch
        process.kill()


@posix_only
@pytest.mark.parametrize("sent", ["SIGINT", "SIGTERM"])
def test_a_signal_ends_a_run_and_leaves_no_weights_and_no_worker(stuck, sent):
    process, scratch = stuck
    process.send_signal(signal.Signals[sent])
    assert process.wait(timeout=10) == 128 + signal.Signals[sent]  # The Loop's own limit is 30 s.
    assert not list(scratch.iterdir())
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_worker_dies_with_its_parent(stuck):
    process, _ = stuck
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    process.kill()
    (child,) = children
    status, deadline = Path(f"/proc/{child}/status"), time.monotonic() + 10
    with contextlib.suppress(OSError):
        while "zombie" not in status.read_text():
            assert time.monotonic() < deadline
            time.sleep(0.02)
