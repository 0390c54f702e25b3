"""Measure onnxpass beside its peers, and print the tables of docs/benchmarks.md."""

import argparse
import compileall
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import measure
import peers

HERE = Path(__file__).parent
SYNTHETIC = [("deep", "10000"), ("deep", "100000"), ("heavy", "2.2")]


@dataclass(frozen=True)
class Subject:
    """A folder with `model.onnx` and its feeds, and a folder for what the tools make of it."""

    folder: Path
    results: Path

    @property
    def path(self):
        return self.folder / "model.onnx"

    @property
    def feeds_files(self):
        return sorted(self.folder.glob("feeds*.npz"))

    @property
    def feeds(self):
        return [dict(np.load(path)) for path in self.feeds_files]

    def result(self, tool):
        return self.results / tool / self.folder.name / "model.onnx"

    def optimize(self, tool, *flags):
        """Run a tool, and return what that cost, or None if it failed."""
        target = self.result(tool)
        shutil.rmtree(target.parent, ignore_errors=True)
        target.parent.mkdir(parents=True)
        if tool == "onnxpass":
            command = ["-m", "onnxpass", "optimize", self.path, "-o", target, *flags]
        else:
            command = [HERE / "peers.py", tool, self.path, target]
        try:
            return measure.cost_of([sys.executable, *command])
        except subprocess.CalledProcessError:
            return None

    def right_results(self, ours, others):
        """The file of each tool that gets this model right. Peers are pinned, so they run once."""
        self.optimize("onnxpass", *ours)
        for peer in others:
            if not self.result(peer).parent.exists():
                self.optimize(peer)
        original = measure.open_session(self.path)
        paths = {tool: self.result(tool) for tool in ["onnxpass", *others]}
        return {
            t: path for t, path in paths.items() if measure.is_right(path, original, self.feeds)
        }


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(title, first, *columns):
    print(f"\n{title}\n")
    row(first, *columns)
    row("---", *["---:"] * len(columns))


def nodes(corpus, _):
    tools, ratios = [*peers.GENERAL, "onnxpass"], []
    heading("Nodes left", "Model", "Original", *tools, "Against the best", "File size")
    for subject in corpus:
        paths = subject.right_results(["--no-verify"], peers.GENERAL)
        counts = {tool: measure.count_nodes(path) for tool, path in paths.items()}
        ratios.append(counts["onnxpass"] / min(counts[t] for t in counts if t != "onnxpass"))
        size = paths["onnxpass"].stat().st_size / subject.path.stat().st_size
        cells = (counts.get(tool, "wrong") for tool in tools)
        original = measure.count_nodes(subject.path)
        row(subject.folder.name, original, *cells, f"{ratios[-1]:.2f}", f"{size:.1%}")
    row("Geometric mean", "", *[""] * len(tools), f"{statistics.geometric_mean(ratios):.2f}", "")


def latency(corpus, args):
    others = [*peers.GENERAL, *peers.FOR_ONNXRUNTIME]
    settings = {
        "One thread, CPU time": (1, time.thread_time),
        "Default threads, wall time": (0, time.perf_counter),
    }
    tables = {title: {} for title in settings}
    for subject in corpus:
        feeds_flags = [word for path in subject.feeds_files for word in ("--feeds", path)]
        paths = subject.right_results(["--target", "onnxruntime", *feeds_flags], others)
        for title, (threads, clock) in settings.items():
            sessions = [measure.open_session(p, threads) for p in (subject.path, *paths.values())]
            found = [measure.speed_ups(sessions, f, args.seconds, clock) for f in subject.feeds]
            by_tool = dict(zip(paths, zip(*found, strict=True), strict=True))
            tables[title][subject.folder.name] = by_tool
            print(subject.folder.name, title, np.round(by_tool["onnxpass"], 2), file=sys.stderr)
            del sessions
    for title, table in tables.items():
        print_speed_ups(title, table, ["onnxpass", *others])


def print_speed_ups(title, table, tools):
    heading(title, "Model", *tools)
    for name, by_tool in table.items():
        row(name, *(", ".join(f"{r:.2f}" for r in by_tool.get(t, ())) or "wrong" for t in tools))
    ratios = ([r for by_tool in table.values() for r in by_tool.get(t, ())] for t in tools)
    row("Geometric mean", *(f"{statistics.geometric_mean(found):.2f}" for found in ratios))


def cost(corpus, args):
    # A wheel comes compiled, and an editable install may not be.
    for folder in "onnxpass", "passes":
        compileall.compile_dir(HERE.parent / folder, quiet=1)
    tools = {"onnxpass": ["--no-verify"], "onnxsim": []}
    units = [f"{tool}, {unit}" for unit in ("CPU s", "peak MB", "nodes left") for tool in tools]
    heading("The tools' own cost", "Model", "MB", *units)

    def measured(subject):
        costs = [subject.optimize(tool, *flags) for tool, flags in tools.items()]
        size = sum(path.stat().st_size for path in subject.folder.glob("model.onnx*"))
        row(
            subject.folder.name,
            f"{size / 1e6:.0f}",
            *(f"{found.cpu_seconds:.1f}" for found in costs),
            *(f"{found.peak_mb:.0f}" for found in costs),
            *(measure.count_nodes(subject.result(tool)) for tool in tools),
        )
        return [found.cpu_seconds for found in costs]

    totals = np.sum([measured(subject) for subject in corpus], axis=0)
    row("The corpus", "", *(f"{total:.1f}" for total in totals), *[""] * 4)
    for kind, size in SYNTHETIC:
        subject = Subject(args.work / "synthetic" / f"{kind}-{size}", args.work / "results")
        if not subject.path.exists():
            subject.folder.mkdir(parents=True, exist_ok=True)
            command = [sys.executable, HERE / "synth.py", kind, size, subject.path]
            subprocess.run(command, check=True, stdout=sys.stderr)
        measured(subject)


def main():
    tables = {table.__name__: table for table in (nodes, latency, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="for models")
    parser.add_argument("--models", nargs="+", default=[], help="a part of the corpus")
    parser.add_argument("--seconds", type=float, default=3, help="for each timing")
    args = parser.parse_args()
    folder = args.work / "corpus"
    command = [sys.executable, HERE / "corpus.py", folder, *args.models]
    subprocess.run(command, check=True, stdout=sys.stderr)
    names = args.models or sorted(path.parent.name for path in folder.glob("*/model.onnx"))
    tables[args.table]([Subject(folder / name, args.work / "results") for name in names], args)


if __name__ == "__main__":
    main()
