import json

import numpy as np
import pytest

import onnxpass
from onnxpass import OnnxpassWarning, Runner, SpeedUp, UsageError, bench
from onnxpass.cli import main
from onnxpass.runtime.latency import benchmark
from onnxpass.testing import parse_model


def relu(shape="N, 4", name="x"):
    return parse_model(f"g (float[{shape}] {name}) => (float[{shape}] y) {{ y = Relu({name}) }}")


@pytest.fixture
def path(tmp_path):
    onnxpass.save(relu(), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_takes_paths_models_and_snapshots(path):
    snapshot = Runner(relu())
    result = bench(path, relu(), snapshot, path, seconds=0, sizes={"N": 3})
    assert [m.name for m in result.models] == [str(path), "model 2", "model 3", f"{path} #4"]
    assert result.models[0].size_bytes == path.stat().st_size
    (workload,) = result.workloads
    assert workload.shapes == {"x": (3, 4)}
    assert [t.speed_up is None for t in workload.timings] == [True, False, False, False]
    assert [len(t.samples) for t in workload.timings] == [8] * 4
    assert snapshot.runtime.level == "none"


def test_large_models_take_turns(monkeypatch):
    groups, run_batch = [], benchmark._run_batch
    monkeypatch.setattr(benchmark, "_RESIDENT_BYTES", 0)
    monkeypatch.setattr(
        benchmark, "_run_batch", lambda g, *rest: (groups.append(len(g)), run_batch(g, *rest))
    )
    assert bench(relu(), relu(), seconds=0).workloads[0].timings[1].speed_up
    assert groups == [1] * 16


def test_generated_feeds_fit_every_model():
    assert bench(relu(), relu("5, 4"), seconds=0).workloads[0].shapes == {"x": (5, 4)}
    with pytest.warns(OnnxpassWarning, match="feeds of its own"):
        bench(relu(), relu(name="z"), seconds=0)


def test_shapes_size_unnamed_dims():
    result = bench(relu("?, ?"), shapes={"x": [3, 9]}, seconds=0)
    assert result.workloads[0].shapes == {"x": (3, 9)}


def noisy_batches(rng, seconds):
    """Each session has its own luck, and one run in ten is interrupted."""
    luck = rng.lognormal(0, 0.06, (8, 1))
    return seconds * luck * rng.lognormal(0, 0.05, (8, 30)) * rng.choice([1] * 9 + [5], (8, 30))


@pytest.mark.parametrize(
    ("seconds", "verdict"), [(1, "no measurable difference"), (0.75, "faster"), (1.3, "slower")]
)
def test_interval_is_honest_under_noise(seconds, verdict):
    rng = np.random.default_rng(0)
    found = [SpeedUp.of(noisy_batches(rng, 1), noisy_batches(rng, seconds)) for _ in range(200)]
    assert sum(s.verdict == verdict for s in found) >= 196
    assert sum(s.low <= 1 / seconds <= s.high for s in found) >= 196


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"provider": "NoSuchExecutionProvider"}, "has no NoSuchExecutionProvider"),
        ({"sizes": {"n": 1}}, "no input has a dim named 'n'"),
        ({"shapes": {"x": [1, 5]}}, "takes float32"),
        ({"shapes": {"x": [1 << 40, 4]}}, "would take over"),
        ({"feeds": {"xx": np.zeros((1, 4), "f")}}, "Did you mean 'x'"),
        ({"feeds": {"x": np.zeros((1, 4))}}, "do not fit model 1"),
        ({"feeds": {"x": np.zeros((1, 4), "f")}, "sizes": {"N": 1}}, "for generated feeds"),
        ({"clock": "cpu"}, "one thread"),
        ({"level": "most"}, "no level"),
        ({"threads": -1}, "threads must"),
        ({"seconds": float("nan")}, "seconds must"),
    ],
)
def test_wrong_requests(options, message):
    with pytest.raises(UsageError, match=message):
        bench(relu(), **options)


def test_command(path, tmp_path, capsys):
    np.savez(tmp_path / "f.npz", x=np.ones((50_000, 4), "f"))
    words = ["bench", str(path), str(path), "--seconds", "0", "--profile"]
    assert main([*words, "--feeds", str(tmp_path / "f.npz"), "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    timing = data["workloads"][0]["timings"][1]
    assert data["workloads"][0]["shapes"] == {"x": [50_000, 4]}
    assert list(timing["profile"]) == ["Relu"]
    assert timing["speed_up"]["low"] < timing["speed_up"]["ratio"] < timing["speed_up"]["high"]
    assert main([*words, "--size", "N=2"]) == 0
    assert "feeds: x[2, 4]" in capsys.readouterr().out
    assert main([*words, "--shape", "x=a"]) == 2
