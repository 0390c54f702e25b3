"""Changing the element types of inputs and outputs, at the edge of the graph or inside it too."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from onnxpass import (
    Builder,
    Case,
    Context,
    Contract,
    Criterion,
    DType,
    Edit,
    ErrorBudget,
    Feeds,
    Model,
    Node,
    Outputs,
    PassError,
    Tensor,
    TensorType,
    Trial,
    UsageError,
    Value,
    ops,
    remove_if_unused,
)
from onnxpass.ops import Trait
from onnxpass_passes.common.lookup import select_with
from onnxpass_passes.common.promotion import convert_exactly, holds_exactly, is_number, with_dtype
from onnxpass_passes.common.retyping import Plan, Retyper, constraints_with, operands_of

_ROUNDING_BUDGETS = {DType.FLOAT16: 0.01, DType.FLOAT32: 1e-4, DType.FLOAT64: 1e-12}
"""The error that is allowed, without --max-error, if the graph computes to or from this float."""
_COARSEST = 0.1


@dataclass(frozen=True)
class Retype(Edit):
    """Give inputs or outputs another element type (dtype), with Casts at the boundary."""

    types: Mapping[str, str] = field(default_factory=dict)
    """The new dtype of each input or output, such as "int32". A name may have `*` in it."""
    push_int32: bool = False
    """Also compute in int32 wherever the numbers are proven to fit. Shapes need int64 in ONNX."""
    inside: bool = False
    """Also change the type of the tensors and weights that shared the old one, as far as the
    nodes then compute the same. Other floats round differently: `--max-error` limits that."""

    def apply(self, model: Model, context: Context) -> Contract:
        if not (self.types or self.push_int32):
            raise UsageError('retype needs types, as in {"input_ids": "int32"}')
        graph = model.graph
        kinds = {output.name: output.type for output in graph.outputs}
        kinds |= {value.name: value.type for value in graph.inputs}
        chosen = select_with(self.types, kinds, "input or output")
        new = {name: DType.of(text) for name, text in chosen.items()}
        old = {}
        for name, dtype in new.items():
            kind = kinds[name]
            if not (isinstance(kind, TensorType) and is_number(kind.dtype) and is_number(dtype)):
                raise PassError(
                    f"cannot make {name!r} {dtype}: it is {kind}, and Casts are for numbers"
                )
            old[name] = kind.dtype
        retyper = Retyper()
        changed = {name: dtype for name, dtype in new.items() if dtype is not old[name]}
        edges = _cast_at_edges(model, context, retyper, changed)
        budgets: list[float] = []
        if self.inside:
            for (source, dtype), values in edges.items():
                plan = _plan_inside(model, retyper, values, source, dtype)
                retyper.carry_out(plan)
                if plan and source.is_float and dtype.is_float:
                    budgets += (_ROUNDING_BUDGETS.get(each, _COARSEST) for each in (source, dtype))
            retyper.skip_casts_back()
        if self.push_int32:
            _push_int32(model, context)
        criterion = ErrorBudget(context.max_error or max(budgets)) if budgets else None
        return _Retyped(old, new, criterion)


@dataclass(frozen=True)
class _Retyped(Contract):
    old: Mapping[str, DType]
    new: Mapping[str, DType]
    criterion: Criterion | None = None

    compared_with = "the original, with inputs and outputs cast in numpy"

    def new_feeds(self, trial: Trial, feeds: Feeds) -> Feeds:
        return _cast(feeds, self.new)

    def expected(self, trial: Trial, feeds: Feeds) -> Outputs:
        return _cast(trial.before.run(_cast(_cast(feeds, self.new), self.old)), self.new)

    def cases(self, trial: Trial) -> Iterable[Case]:
        # Feeds may be written for the new types.
        given = [_cast(feeds, self.old) for feeds in trial.given]
        return super().cases(Trial(trial.before, trial.after, given))


def _cast(arrays: Feeds, types: Mapping[str, DType]) -> Outputs:
    with np.errstate(all="ignore"):
        return {
            k: np.asarray(v).astype(types[k].numpy) if k in types else v for k, v in arrays.items()
        }


def _cast_at_edges(
    model: Model, context: Context, retyper: Retyper, types: Mapping[str, DType]
) -> dict[tuple[DType, DType], list[Value]]:
    """Retype inputs and outputs. Returns the tensors just inside them, by old and new type."""
    b, graph, edges = Builder(model), model.graph, defaultdict(list)
    inputs = {value.name: value for value in graph.inputs if value.name in types}

    def note_loss(name: str, source: DType, target: DType) -> None:
        if not holds_exactly(target, source):
            context.note(
                f"{name!r} is cast from {source} to {target}, which does not hold every value"
            )

    for name, value in inputs.items():
        uses, old, new = value.uses, value.dtype, types[name]
        note_loss(name, new, old)
        if isinstance(value.initializer, Tensor):
            if (default := convert_exactly(value.initializer, new)) is None:
                raise PassError(f"{new} does not hold the default of the input {name!r}")
            value.initializer = default
        value.declared = with_dtype(value.declared, new)
        if uses:
            edges[old, new].append(cast := retyper.cast_back(b, value, old))
            value.replace_uses(cast, uses)
    for slot, output in enumerate(graph.outputs):
        if new := types.get(output.name, DType.UNDEFINED):
            if output.name not in inputs:
                old = getattr(output.type, "dtype", output.value.dtype)
                note_loss(output.name, old, new)
                edges[old, new].append(output.value)
            value = inputs.get(output.name) or b.Cast(output.value, to=new)
            declared = with_dtype(output.declared, new)
            graph.set_output(slot, replace(output, value=value, declared=declared))
    remove_if_unused(value for values in edges.values() for value in values)
    return edges


def _plan_inside(
    model: Model, retyper: Retyper, edges: Collection[Value], old: DType, new: DType
) -> Plan:
    """The nodes that can compute in `new`, and that share a type with one of `edges`."""
    nodes = list(model.graph.walk())
    possible = retyper.plan(nodes, old, new)
    # Whatever its numbers, an input can be moved about in its new type.
    moved = {value for value in edges if retyper.is_cast_back(value)}
    for node in (node for node in nodes if ops.has(node, Trait.MOVING)):
        for constraint in constraints_with(node, old):
            dtypes = {**possible.get(node, {}), constraint.variable: new}
            is_data = 0 in constraint.results and moved.issuperset(operands_of(node, constraint))
            if is_data and new in constraint.allowed and ops.has_kernel(node, dtypes):
                possible[node] = dtypes
                moved.update(node.results)
    plan: dict[Node, dict[str, DType]] = defaultdict(dict)
    pending, seen = [value for value in edges if value.alive], set(edges)
    while pending:
        value = pending.pop()
        for node in filter(None, (value.producer, *value.users)):
            for constraint in constraints_with(node, old) if node in possible else ():
                results = (node.outputs[slot] for slot in constraint.results)
                group = {*operands_of(node, constraint), *filter(None, results)}
                if value in group and constraint.variable in possible[node]:
                    plan[node][constraint.variable] = new
                    pending += (other for other in group - seen if other.constant is None)
                    seen |= group
    return {node: plan[node] for node in nodes if node in plan}


def _push_int32(model: Model, context: Context) -> None:
    retyper, nodes = Retyper(), list(model.graph.walk())
    retyper.adopt_casts(nodes, DType.INT64)
    retyper.carry_out(retyper.plan(nodes, DType.INT64, DType.INT32))
    retyper.skip_casts_back()
    computing = (n for n in model.graph.walk() if n.results and not n.is_op("Constant"))
    left = Counter(node.op_type for node in computing if node.output.dtype is DType.INT64)
    if left:
        listed = ", ".join(f"{count} {op_type}" for op_type, count in left.most_common())
        context.note(f"int64 remains where ONNX needs it, or the numbers may be large: {listed}")
