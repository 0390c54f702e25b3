"""One self-contained HTML page about a run or a benchmark, and tables for notebooks."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxpass.errors import printable
from onnxpass.io.files import atomic_file
from onnxpass.pipeline.result import Hooks, Result
from onnxpass.report.page.drawing import Drawing, draw_rewrite
from onnxpass.report.page.tradeoff import tradeoff_chart
from onnxpass.report.run import merged_steps
from onnxpass.rewrite.driver import Rewrite
from onnxpass.runtime.latency import Benchmark, Workload

if TYPE_CHECKING:
    import jinja2

_BINS = 48


class Report(Hooks):
    """Writes a run, a benchmark or both as a page. Among a run's hooks, it also draws rewrites."""

    def __init__(self, title: str = "onnxpass report") -> None:
        self._title = title
        self._examples: dict[str, tuple[Drawing, Drawing]] = {}

    def on_rewrite(self, rewrite: Rewrite) -> None:
        if rewrite.rule not in self._examples:
            self._examples[rewrite.rule] = draw_rewrite(rewrite)

    def save(
        self,
        path: str | os.PathLike[str],
        result: Result | None = None,
        benchmark: Benchmark | None = None,
    ) -> None:
        """Write the page. It has no script, and loads nothing."""
        steps = merged_steps(result) if result else []
        fired = {name for step in steps for name in step.rules}
        quantized = result.records.get("quantize") if result else None
        text = (
            _templates()
            .get_template("report.html")
            .render(
                title=self._title,
                result=result,
                steps=steps,
                examples={name: pair for name, pair in self._examples.items() if name in fired},
                quantized=quantized,
                tradeoff=tradeoff_chart(quantized) if quantized else None,
                benchmark=benchmark,
                charts=[_chart(workload) for workload in benchmark.workloads] if benchmark else [],
            )
        )
        with atomic_file(Path(path)) as file:
            file.write(text.encode())

    @staticmethod
    def tables(result: Result) -> str:
        """A run's tables alone, as a notebook shows them."""
        template = _templates().get_template("result.html")
        return template.render(result=result, steps=merged_steps(result))


def table_html(rows: Iterable[tuple[str, Sequence[str]]]) -> str:
    """Headings with their lines, for a notebook."""
    return _templates().get_template("table.html").render(rows=rows)


def _chart(workload: Workload) -> dict[str, Any]:
    """Histograms on one axis, which runs from 0 to 1. The slowest runs share the last bar."""
    samples = [np.array(timing.samples) for timing in workload.timings]
    low, high = 0.95 * min(map(np.min, samples)), 1.05 * max(np.percentile(s, 97) for s in samples)
    rows = []
    for timing, times in zip(workload.timings, samples, strict=True):
        counts = np.histogram(np.minimum(times, high), _BINS, (low, high))[0]
        median = (timing.median - low) / (high - low)
        rows.append({"timing": timing, "bars": (counts / counts.max()).tolist(), "median": median})
    return {"shapes": workload.shapes, "rows": rows, "ticks": np.linspace(low, high, 6).tolist()}


@functools.cache
def _templates() -> jinja2.Environment:
    import jinja2  # Only reports need it.

    def shown(value: object) -> object:
        return value if hasattr(value, "__html__") else printable(value)

    loader = jinja2.PackageLoader(__name__, ".")
    return jinja2.Environment(
        loader=loader, autoescape=True, finalize=shown, trim_blocks=True, lstrip_blocks=True
    )
