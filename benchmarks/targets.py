"""Measure `optimize --target` in other runtimes, and print the tables of docs/targets.md."""

import argparse
import re
import statistics
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import onnxpass
from onnxpass.runtime.worker import WorkerSession

HERE = Path(__file__).parent
MODELS = (
    *("ppocr-det", "ppocr-rec", "magika", "silero-vad"),
    *("minilm", "minilm-int8", "piper", "whisper-tiny-encoder"),
)
TOLERANCE = 1e-3
"""Of the largest magnitude in onnxruntime's output."""
LOOSER = {"minilm-int8": 5e-2, "piper": 1e-2}
NOISELESS = {"scales": np.array([0, 1, 0], np.float32)}
"""With these, piper draws no noise."""


def is_close(expected, actual, tolerance):
    if expected.shape != actual.shape:
        return False
    expected, actual = expected.astype(float), actual.astype(float)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual, expected, rtol=0, atol=tolerance * scale + 1e-7, equal_nan=True)


def status(run, expected, tolerance=TOLERANCE):
    """Whether `run` gives the expected outputs, in a word."""
    try:
        actual = run()
    except onnxpass.OnnxpassError:
        return "fails"
    is_right = all(is_close(array, actual[name], tolerance) for name, array in expected.items())
    return "right" if is_right else "wrong"


class Subject:
    """A model of the corpus, with its first feeds and what onnxruntime makes of them."""

    def __init__(self, folder, results):
        self.name, self.path, self.results = (
            folder.name,
            folder / "model.onnx",
            results / folder.name,
        )
        self.results.mkdir(parents=True, exist_ok=True)
        feeds = np.load(folder / "feeds0.npz")
        self.feeds = {name: NOISELESS.get(name, array) for name, array in feeds.items()}
        np.savez(self.results / "feeds.npz", **self.feeds)
        self.expected = onnxpass.Runner(onnxpass.load(self.path)).run(self.feeds)
        self.tolerance = LOOSER.get(self.name, TOLERANCE)

    def status(self, path, backend):
        def run():
            session = WorkerSession(path, onnxpass.Runtime(threads=1, backend=backend))
            return session.run(self.feeds, list(self.expected), 120, None)

        return status(run, self.expected, self.tolerance)

    def by_onnxsim(self, python):
        """It is pinned, so it runs once."""
        path = self.results / "onnxsim.onnx"
        if not path.exists():
            subprocess.run([python, HERE / "peers.py", "onnxsim", self.path, path], check=False)
        return path

    def by_onnxpass(self, backend, version):
        """The result and the flag that it needed, or None and the node that the refusal names."""
        path = self.results / f"{backend}-{version}.onnx"
        command = [sys.executable, "-m", "onnxpass", "optimize", self.path, "-o", path]
        command += ["--target", backend, "--feeds", self.results / "feeds.npz"]
        command += ["--rtol", str(LOOSER[self.name])] if self.name in LOOSER else []
        for flags in [], ["--static"]:
            done = subprocess.run([*command, *flags], capture_output=True, text=True)
            path.with_suffix(".log").write_text(done.stdout + done.stderr)
            if done.returncode == 0:
                return path, " ".join(flags)
            if "--static" not in done.stderr:
                break
        named = re.search(r"(?:fails|onnxruntime) at (\w+)", done.stderr)
        return None, named[1] if named else "no node"

    def speed_up(self, path, backend, seconds):
        runtime = onnxpass.Runtime(threads=1, backend=backend)
        runners = [onnxpass.Runner(onnxpass.load(file), runtime) for file in (self.path, path)]
        onnxpass.time_sessions(runners, [self.feeds] * 2, 0)
        batches = [
            onnxpass.time_sessions(runners, [self.feeds] * 2, seconds / 5, "cpu", warm=True)
            for _ in range(5)
        ]
        return onnxpass.SpeedUp.of(*zip(*batches, strict=True)).ratio


def matrix(args):
    """Which models run right: as they are, after onnxsim, and after `optimize --target`."""
    folder = args.corpus or args.work / "corpus"
    if not args.corpus:
        command = [sys.executable, HERE / "corpus.py", folder, *args.models]
        subprocess.run(command, check=True, stdout=sys.stderr)
    subjects = [Subject(folder / name, args.work / "targets") for name in args.models]
    print("| Runtime | Model | Original | onnxsim | `--target` | Speed-up |")
    print("| --- | --- | --- | --- | --- | ---: |")
    for backend in args.runtimes:
        version, ratios, right = onnxpass.backend_version(backend), [], Counter()
        for subject in subjects:
            peer = subject.by_onnxsim(args.onnxsim_python)
            words = [subject.status(path, backend) for path in (subject.path, peer)]
            path, remark = subject.by_onnxpass(backend, version)
            words.append(subject.status(path, backend) if path else "refused at")
            right.update(column for column, word in enumerate(words) if word == "right")
            gain = ""
            if words[0] == words[2] == "right":
                ratios.append(subject.speed_up(path, backend, args.seconds))
                gain = f"{ratios[-1]:.2f}x"
            cells = [
                f"{backend} {version}",
                subject.name,
                *words[:2],
                f"{words[2]} {remark}".strip(),
            ]
            print(f"| {' | '.join(cells)} | {gain} |", flush=True)
        mean = f"{statistics.geometric_mean(ratios):.2f}x" if ratios else ""
        counts = " | ".join(str(right[column]) for column in range(3))
        print(f"| {backend} {version} | **right, of {len(subjects)}** | {counts} | {mean} |")


def node_tests(args):
    """The share of onnx's node tests that each runtime passes, before and after."""
    sys.path.append(str(HERE.parent / "tests"))
    from node_cases import runnable_cases

    def is_plain(case):
        arrays = [*case.feeds.values(), *case.outputs]
        is_numeric = all(isinstance(a, np.ndarray) and a.dtype.kind in "fiub" for a in arrays)
        return is_numeric and "_expanded" not in case.name

    cases = list(filter(is_plain, runnable_cases()))[:: args.every]
    print("| Runtime | Node tests | Right before | Right after | Refused | Written wrong |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for backend in args.runtimes:
        outcomes = [node_test(case, backend) for case in cases]
        before, after = (Counter(words) for words in zip(*outcomes, strict=True))
        shares = [f"{n} ({n / len(cases):.0%})" for n in (before["right"], after["right"])]
        cells = [len(cases), *shares, after["refused"], after["wrong"] + after["fails"]]
        name = f"{backend} {onnxpass.backend_version(backend)}"
        print(f"| {name} | {' | '.join(map(str, cells))} |", flush=True)


def node_test(case, backend):
    """The status of a case before and after. As in a model, inputs after the first are constant."""
    proto, feeds = type(case.model)(), dict(case.feeds)
    proto.CopyFrom(case.model)
    for info in list(proto.graph.input[1:]):
        proto.graph.initializer.append(
            onnx.numpy_helper.from_array(feeds.pop(info.name), info.name)
        )
        proto.graph.input.remove(info)
    proto.ir_version = max(proto.ir_version, 4)
    model, runtime = onnxpass.load(proto), onnxpass.Runtime(threads=1, backend=backend)
    expected = dict(zip((o.name for o in proto.graph.output), case.outputs, strict=True))

    def run():
        return onnxpass.Runner(model, runtime).run(feeds)

    before = status(run, expected)
    try:
        onnxpass.run(model, f'optimize(target="{backend}")', feeds=feeds)
    except onnxpass.OnnxpassError as error:
        print(f"{backend} {case.name} ({before}): {error}", file=sys.stderr)
        return before, "refused"
    if (after := status(run, expected)) != "right":
        print(f"{backend} {case.name} ({before}): WRITTEN {after}", file=sys.stderr)
    return before, after


def main():
    tables = {"matrix": matrix, "node-tests": node_tests}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables, nargs="?", default="matrix")
    parser.add_argument("--runtimes", nargs="+", default=["openvino", "opencv", "tract"])
    parser.add_argument("--models", nargs="+", default=MODELS, help="a part of the corpus")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="for models")
    parser.add_argument("--corpus", type=Path, help="a corpus that is already built")
    parser.add_argument("--onnxsim-python", default=sys.executable, help="one that has onnxsim")
    parser.add_argument("--seconds", type=float, default=3, help="for each timing")
    parser.add_argument("--every", type=int, default=1, help="take every so many node tests")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    tables[args.table](args)


if __name__ == "__main__":
    main()
