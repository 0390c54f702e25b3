"""Before-and-after tests of passes and rules, written in ONNX's text syntax."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxpass.errors import OnnxpassWarning, VerificationError
from onnxpass.ir.graph import Graph, Value
from onnxpass.ir.order import postorder
from onnxpass.ir.tensors import Tensor
from onnxpass.model import Model, load, oldest_ir_version
from onnxpass.ops.table import entry_of
from onnxpass.pipeline.context import Context
from onnxpass.pipeline.manager import run
from onnxpass.pipeline.passes import Pass
from onnxpass.pipeline.result import Result
from onnxpass.rewrite.rules import Rule
from onnxpass.runtime.feeds import Feeds

__all__ = ["Subject", "assert_rewrites", "assert_unchanged", "parse_model"]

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
    imported = {entry.domain for entry in proto.opset_import}
    for domain in dict.fromkeys(node.domain for node in load(proto).walk()):
        if domain not in imported:
            proto.opset_import.add(domain=domain, version=1)
    return load(proto)


def assert_rewrites(
    subject: Subject,
    before: str | Model,
    after: str | Sequence[str] | None = None,
    *,
    opset: int = 18,
    weights: Mapping[str, Any] | None = None,
    feeds: Feeds | Iterable[Feeds] = (),
    custom_ops: Iterable[str] = (),
) -> Model:
    """Check that a rule, pass or pipeline changes a model and keeps its contract when run.

    Args:
        subject: What is tested.
        before: The model, or its ONNX text.
        after: The expected graph, whatever its inner names and order, or just its op types in any
            order, with or without their domains.
        opset: The opset of text that has no header.
        weights: Initializers to add to the text.
        feeds: Inputs to verify on. By default they are generated.
        custom_ops: Libraries of custom ops. A result that holds a custom op which none of them has
            is checked by its graph and types only.

    Returns:
        The changed model.

    Raises:
        AssertionError: Nothing changed, or the result is another graph.
        VerificationError: The result is wrong, or could not be verified.
    """
    model = parse_model(before, opset=opset, weights=weights) if isinstance(before, str) else before
    ops_before = set(model.op_counts())
    result = _run(subject, model, feeds=feeds, custom_ops=custom_ops)
    if not result.changed:
        rules = _rules(subject)
        misses = [
            r.explain(n)
            for r in rules
            for n in model.walk()
            if n.op_type in (r.root_ops or [n.op_type])
        ]
        raise AssertionError("\n".join(["nothing changed", *misses]))
    assert result.verdict is not None
    if result.verdict.status != "verified" and not _adds_custom_op(model, ops_before):
        raise VerificationError(str(result.verdict))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", OnnxpassWarning)
        lowered = load(model.to_proto())
    if isinstance(after, str):
        expected = parse_model(after, opset=model.opset, weights=weights)
        lines = [_canonical(side.graph, {}) for side in (expected, lowered)]
    elif after is not None:
        nodes = [node for node in lowered.walk() if not node.is_op("Constant")]
        own = [node for node in nodes if node.graph.root is lowered.graph]
        found = [node.op_type for node in (own if len(own) == len(after) else nodes)]
        lines = [sorted(name.rpartition(".")[2] for name in after), sorted(found)]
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
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", OnnxpassWarning)
        result = run(model, pipeline, **options)
    # A pass that recovers would otherwise hide a wrong rule.
    if result.left_out:
        raise AssertionError(next(iter(result.left_out.values())))
    return result


def _adds_custom_op(model: Model, known: set[str]) -> bool:
    custom = (n for n in model.walk() if not (n.signature or entry_of(n) or model.callee(n)))
    return any(f"{node.domain}.{node.op_type}" not in known for node in custom)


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
        name_of_op = f"{node.domain}.{node.op_type}".lstrip(".")
        arguments = ", ".join([*map(name, node.inputs), *settings])
        lines.append(f"{', '.join(map(name, node.outputs))} = {name_of_op}({arguments})")
    labels = (f"{o.name}=" * (graph.parent is None) + name(o.value) for o in graph.outputs)
    return [*lines, f"outputs {', '.join(labels)}"]


def _spell(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.type}{{{', '.join(map(_spell, value.array.ravel().tolist()))}}}"
    return f"{value:.5g}" if isinstance(value, float) else repr(value)
