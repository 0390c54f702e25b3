"""The result of a pipeline, for the terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

from rich.console import Group, RenderableType

from onnxpass.errors import printable
from onnxpass.pipeline.result import Result, Step
from onnxpass.report.terminal import line, table

_MOST_NAMES = 8


def render_result(result: Result) -> RenderableType:
    """What changed, and the verdict."""
    passes = table("pass", "seconds", "nodes", "rules", numeric=(1, 2))
    for step in merged_steps(result):
        if step.changed or not step.depth:
            change = f"{step.nodes_after - step.nodes_before:+}" if step.changed else "no change"
            passes.add_row(
                "  " * step.depth + step.name, f"{step.seconds:.2f}", change, _tally(step.rules)
            )
    before, after = result.before, result.after
    ops = {op: after.ops.get(op, 0) - before.ops.get(op, 0) for op in {**before.ops, **after.ops}}
    lines = [
        *_interface_changes("input", before.inputs, after.inputs),
        *_interface_changes("output", before.outputs, after.outputs),
        *result.notes,
        f"nodes: {before.nodes} -> {after.nodes}"
        + (f" ({_tally(ops, '+')})" if any(ops.values()) else ""),
    ]
    verdict = result.verdict
    style = "green" if verdict and verdict.status == "verified" else "yellow"
    ending = line(verdict or "unverified: verification was turned off", style)
    return Group(passes, *map(line, lines), ending)


def merged_steps(result: Result) -> list[Step]:
    """The steps with the rounds of an inner pass added up, each rule under its innermost pass."""
    merged: dict[tuple[object, ...], Step] = {}
    path: tuple[object, ...] = ()
    for index, step in enumerate(result.steps):
        path = (*path[: step.depth], step.name if step.depth else index)
        total = merged.setdefault(path, Step(step.name, step.text, step.depth, 0))
        total.nodes_after += step.nodes_after - step.nodes_before
        total.seconds += step.seconds
        total.changed |= step.changed
        total.rules = dict(Counter(total.rules) + Counter(step.rules))
        if outer := merged.get(path[:-1]):
            outer.rules = dict(Counter(outer.rules) - Counter(step.rules))
    order = list(merged)
    ranked = sorted(order, key=lambda path: [order.index(path[: i + 1]) for i in range(len(path))])
    return [merged[path] for path in ranked]


def _tally(counts: Mapping[str, int], sign: str = "") -> str:
    ranked = sorted((item for item in counts.items() if item[1]), key=lambda item: -abs(item[1]))
    shown = [f"{printable(name)} {count:{sign}}" for name, count in ranked[:_MOST_NAMES]]
    if len(ranked) > len(shown):
        shown.append(f"{len(ranked) - len(shown)} more")
    return ", ".join(shown)


def _interface_changes(kind: str, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    for name in {**old, **new}:
        if name not in new:
            yield f"{kind} {name}: removed"
        elif name not in old:
            yield f"{kind} {name}: added as {new[name]}"
        elif old[name] != new[name]:
            yield f"{kind} {name}: {old[name]} -> {new[name]}"
