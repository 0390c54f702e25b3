"""Before-and-after tests of passes and rules, written in ONNX's text syntax."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxpass.errors import OnnxpassWarning
from onnxpass.ir.graph import Graph, Value
from onnxpass.ir.order import postorder
from onnxpass.ir.tensors import Tensor
from onnxpass.model import Model, load, oldest_ir_version
from onnxpass.pipeline.context import Context
from onnxpass.pipeline.manager import run
from onnxpass.pipeline.passes import Pass
from onnxpass.pipeline.result import Result
from onnxpass.rewrite.rules import Rule
from onnxpass.runtime.feeds import Feeds

__all__ = ["assert_rewrites", "assert_unchanged", "parse_model"]

Subject = str | Pass | Rule | Sequence[Rule]


def parse_model(text: str, *, opset: int = 18, weights: Mapping[str, Any] | None = None) -> Model:
    """A model from ONNX text, whose header may be left out. `weights` adds initializers."""
    code = "\n".join(line for line in text.splitlines() if not line.lstrip().startswith("#"))
    if not code.lstrip().startswith("<"):
        ir_version = max(oldest_ir_version(opset), 4)
        code = f'<ir_version: {ir_version}, opset_import: ["" : {opset}]>\n{code}'
    proto = onnx.parser.parse_model(code)
    for name, array in (weights or {}).items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return load(proto)


def assert_rewrites(
    subject: Subject,
    before: str | Model,
    after: str | Sequence[str] | None = None,
    *,
    opset: int = 18,
    weights: Mapping[str, Any] | None = None,
    feeds: Feeds | Iterable[Feeds] = (),
) -> Model:
    """Check that a rule, pass or pipeline changes a model and keeps its contract when run.

    `after` is the expected graph, whatever its inner names and order, or just its op types in
    any order. Returns the changed model.
    """
    model = parse_model(before, opset=opset, weights=weights) if isinstance(before, str) else before
    if not _run(subject, model, feeds=feeds, require_verified=True).changed:
        rules = _rules(subject)
        misses = [
            r.explain(n)
            for r in rules
            for n in model.walk()
            if n.op_type in (r.root_ops or [n.op_type])
        ]
        raise AssertionError("\n".join(["nothing changed", *misses]))
    with warnings.catch_warnings(action="ignore", category=OnnxpassWarning):
        lowered = load(model.to_proto())
    if isinstance(after, str):
        expected = parse_model(after, opset=model.opset, weights=weights)
        lines = [_canonical(side.graph, {}) for side in (expected, lowered)]
    elif after is not None:
        ops = [node.op_type for node in lowered.walk() if not node.is_op("Constant")]
        lines = [sorted(after), sorted(ops)]
    else:
        return model
    if lines[0] != lines[1]:
        difference = difflib.unified_diff(
            lines[0], lines[1], "expected", "actual", lineterm="", n=20
        )
        raise AssertionError("\n".join(["the result is another graph", *difference]))
    return model


def assert_unchanged(
    subject: Subject,
    before: str | Model,
    *,
    opset: int = 18,
    weights: Mapping[str, Any] | None = None,
) -> None:
    """Check that a rule, pass or pipeline leaves a valid near miss alone."""
    model = parse_model(before, opset=opset, weights=weights) if isinstance(before, str) else before
    result = _run(subject, model, verify=False)
    if result.changed:
        raise AssertionError("\n".join(["the model became", *_canonical(model.graph, {})]))


@dataclass(frozen=True)
class _Apply(Pass):
    pass_name = "rules"
    rules: tuple[Rule, ...]

    def run(self, model: Model, context: Context) -> None:
        context.apply(self.rules)


def _rules(subject: Subject) -> Sequence[Rule]:
    if isinstance(subject, str | Pass):
        return getattr(subject, "rules", ())
    return [subject] if isinstance(subject, Rule) else subject


def _run(subject: Subject, model: Model, **options: Any) -> Result:
    pipeline = subject if isinstance(subject, str | Pass) else _Apply(tuple(_rules(subject)))
    result = run(model, pipeline, **options)
    # A pass that recovers would otherwise hide a wrong rule.
    if left_out := [message for message in result.warnings if "was left out" in message]:
        raise AssertionError(left_out[0])
    return result


def _canonical(graph: Graph, names: dict[Value, str]) -> list[str]:
    """The graph as lines that do not depend on inner names, node order or where constants live."""

    def name(value: Value | None) -> str:
        if value is None:
            return ""
        return (
            _spell(value.constant) if value.constant else names.setdefault(value, f"%{len(names)}")
        )

    def needs(node: Any) -> list[Any]:
        values = [
            *node.operands,
            *(v for body in node.bodies for v in sorted(body.captures(), key=str)),
        ]
        return [v.producer for v in values if v.producer and v.graph is graph]

    if graph.parent is None:
        names.update((value, value.name) for value in graph.inputs)
    lines = [f"inputs {', '.join(map(name, graph.inputs))}"]
    ends = [o.value.producer for o in graph.outputs if o.value.producer and o.value.graph is graph]
    for node in postorder([*ends, *graph.nodes], needs):
        if node.is_op("Constant") and node.output.constant:
            continue
        defaults = node.signature.defaults if node.signature else {}
        settings = []
        for key, value in sorted(node.attributes.items()):
            if isinstance(value, Graph):
                lines += (f"  {key}: {line}" for line in _canonical(value, names))
            elif defaults.get(key) != value:
                settings.append(f"{key}={_spell(value)}")
        arguments = ", ".join([*map(name, node.inputs), *settings])
        lines.append(f"{', '.join(map(name, node.outputs))} = {node.op_type}({arguments})")
    labels = (f"{o.name}=" * (graph.parent is None) + name(o.value) for o in graph.outputs)
    return [*lines, f"outputs {', '.join(labels)}"]


def _spell(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.type}{{{', '.join(map(_spell, value.array.ravel().tolist()))}}}"
    return f"{value:.5g}" if isinstance(value, float) else repr(value)
