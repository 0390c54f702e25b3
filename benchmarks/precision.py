"""Measure `quantize` and `convert_floats` beside onnxruntime's quantizers, on unseen inputs.

Each tool sees a model's calibration set, and is judged on its evaluation set. Results are kept
under --work, so a second run only makes what is missing. --fresh makes onnxpass's anew.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import measure
import quantizers
import tradeoff_chart

HERE = Path(__file__).parent
MODELS = [
    "distilbert-sst2",
    "magika",
    "minilm",
    "ppocr-det",
    "ppocr-rec",
    "resnet50",
    "smollm2-kv",
    "whisper-tiny-encoder",
]
HEADLINE = 0.05
OURS = {
    **{str(e): ["quantize", "--max-error", e] for e in (0.02, HEADLINE, 0.1)},
    "size": ["quantize", "--max-error", HEADLINE, "--goal", "size"],
    "float16": ["convert-floats", "--to", "float16", "--max-error", 0.01],
}
BUDGETS = [name for name in OURS if name[0].isdigit()]
_TIMED_SAMPLES = 4


def pooled_error(expected, actual):
    """The RMS of the differences over the standard deviation, for one output of all samples."""
    if [a.shape for a in expected] != [a.shape for a in actual]:
        return float("inf")
    a, b = (np.concatenate([x.ravel() for x in side]).astype(float) for side in (expected, actual))
    return float(np.nan_to_num(np.sqrt(np.mean((a - b) ** 2)) / a.std(), nan=np.inf))


class Subject:
    """One model of the corpus, and what the tools make of it."""

    def __init__(self, folder, results):
        self.folder, self.results = folder, results
        self.source = folder / "model.onnx"
        self.samples = [dict(np.load(path)) for path in sorted(folder.glob("evaluation/*.npz"))]
        self.original = measure.open_session(self.source)
        self._expected = None

    def measured(self, tool, seconds):
        """A tool's cost, size, error and speed-up. Empty if it fails, or its result does."""
        target = self.results / tool / self.folder.name / "model.onnx"
        record = target.with_name("record.json")
        found = json.loads(record.read_text()) if record.exists() else self._make(tool, target)
        if found and seconds and "speed_up" not in found and tool not in ("size", "float16"):
            sessions = [self.original, measure.open_session(target)]
            found["speed_up"] = statistics.geometric_mean(
                measure.speed_ups(sessions, feeds, seconds / _TIMED_SAMPLES, time.thread_time)[0]
                for feeds in self.samples[:_TIMED_SAMPLES]
            )
        record.write_text(json.dumps(found))
        print(self.folder.name, tool, found, file=sys.stderr, flush=True)
        return found

    def _make(self, tool, target):
        shutil.rmtree(target.parent, ignore_errors=True)
        target.parent.mkdir(parents=True)
        calibration = self.folder / "calibration"
        if tool in OURS:
            name, *flags = OURS[tool]
            command = [
                "-m",
                "onnxpass",
                name,
                self.source,
                "-o",
                target,
                "--feeds",
                calibration,
                *flags,
                "--report",
                target.with_name("report.html"),
            ]
        else:
            command = [HERE / "quantizers.py", tool, self.source, target, calibration]
        try:
            cost = measure.cost_of([sys.executable, *command])
            actual = self._outputs(measure.open_session(target))
        except Exception as error:  # onnxruntime's errors share no narrower base class.
            print(getattr(error, "stderr", None) or error, file=sys.stderr)
            return {}
        self._expected = self._expected or self._outputs(self.original)
        size = sum(path.stat().st_size for path in target.parent.glob("model.onnx*"))
        return {
            "error": max(map(pooled_error, self._expected, actual)),
            "size": size / self.source.stat().st_size,
            "cpu_seconds": cost.cpu_seconds,
            "peak_mb": cost.peak_mb,
        }

    def _outputs(self, session):
        return list(zip(*(session.run(None, feeds) for feeds in self.samples), strict=True))


def best_stock(by_tool, budget):
    """The best speed-up within the budget, chosen in hindsight. Leaving the model alone counts."""
    stock = (by_tool.get(tool) for tool in quantizers.SETTINGS)
    return max([1, *(r.get("speed_up", 1) for r in stock if r and r["error"] <= budget)])


def print_table(title, columns, rows):
    print(f"\n{title}\n")
    for cells in [["Model", *columns], ["---", *["---:"] * len(columns)], *rows]:
        print(f"| {' | '.join(cells)} |")


def cell(record, key="speed_up"):
    if not record:
        return "fails"
    gain = f"{record[key]:.2f} / " if key in record else ""
    return f"{gain}{record['error']:.4f}"


def mean(table, tool, key):
    found = [by_tool[tool].get(key) for by_tool in table.values()]
    return f"{statistics.geometric_mean(found):.2f}" if all(found) else ""


def print_tables(table, tools):
    if budgets := [tool for tool in BUDGETS if tool in tools]:
        stock = {name: best_stock(by_tool, HEADLINE) for name, by_tool in table.items()}
        rows = [
            [
                name,
                *(cell(by_tool[budget]) for budget in budgets),
                f"{stock[name]:.2f}",
                f"{max(by_tool[budget].get('cpu_seconds', 0) for budget in budgets):.0f}",
            ]
            for name, by_tool in table.items()
        ]
        means = [mean(table, budget, "speed_up") for budget in budgets]
        rows.append(
            ["Geometric mean", *means, f"{statistics.geometric_mean(stock.values()):.2f}", ""]
        )
        columns = [*budgets, f"Best stock within {HEADLINE}", "CPU s"]
        print_table("quantize, by budget: speed-up / error", columns, rows)
        shares = [t[b].get("error", np.inf) / float(b) for t in table.values() for b in budgets]
        kept = sum(share <= 1 for share in shares)
        print(f"\nBudgets kept: {kept} of {len(shares)}. Worst: {max(shares):.2f} of the budget.")
    if sizes := [tool for tool in ("size", "float16") if tool in tools]:
        rows = [[name, *(cell(t[tool], "size") for tool in sizes)] for name, t in table.items()]
        rows.append(["Geometric mean", *(mean(table, tool, "size") for tool in sizes)])
        print_table("File size / error", sizes, rows)
    if settings := [tool for tool in quantizers.SETTINGS if tool in tools]:
        rows = [[name, *(cell(t[tool]) for tool in settings)] for name, t in table.items()]
        print_table("onnxruntime's quantizers: speed-up / error", settings, rows)


def main(arguments=None):
    tools = [*OURS, *quantizers.SETTINGS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="for models")
    parser.add_argument("--corpus", type=Path, help="one that is built already, with samples")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--tools", nargs="+", choices=tools, default=tools)
    parser.add_argument("--seconds", type=float, default=4, help="for each timing; 0 skips it")
    parser.add_argument("--fresh", action="store_true", help="run onnxpass again")
    args = parser.parse_args(arguments)
    corpus, results = args.corpus or args.work / "corpus", args.work / "precision"
    if not args.corpus:  # Piper speaks Whisper's samples.
        for script, extra in (("corpus.py", ["piper"]), ("corpus_samples.py", [])):
            command = [sys.executable, HERE / script, corpus, *extra, *args.models]
            subprocess.run(command, check=True, stdout=sys.stderr)
    table = {}
    for name in args.models:
        for tool in OURS.keys() & args.tools if args.fresh else ():
            shutil.rmtree(results / tool / name, ignore_errors=True)
        subject = Subject(corpus / name, results)
        table[name] = {tool: subject.measured(tool, args.seconds) for tool in args.tools}
    print_tables(table, args.tools)
    if args.seconds and str(HEADLINE) in args.tools:
        ours = {name: by_tool[str(HEADLINE)] for name, by_tool in table.items()}
        stock = [t[tool] for t in table.values() for tool in quantizers.SETTINGS if t.get(tool)]
        (args.work / "precision.svg").write_text(tradeoff_chart.draw(ours, stock, HEADLINE))


if __name__ == "__main__":
    main()
