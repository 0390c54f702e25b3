"""Adding expressions to a graph: at its end, on a tensor, or in place of a node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxpass import (
    Context,
    Contract,
    Edit,
    Feeds,
    Model,
    Outputs,
    PassError,
    Trial,
    UsageError,
    Use,
    Value,
    remove_if_unused,
)
from onnxpass_passes.cleanup import EliminateDeadNodes
from onnxpass_passes.common.contracts import Spliced, fetch
from onnxpass_passes.common.interface import new_output, require_free
from onnxpass_passes.common.lookup import Lookup, dependents
from onnxpass_passes.edit.faults import readers_checked
from onnxpass_passes.edit.planting import Planting


@dataclass(frozen=True)
class Append(Edit):
    """Add a head: new outputs, computed by expressions from any tensors."""

    outputs: Mapping[str, str]
    """An expression for each new output, such as "Softmax(logits)"."""
    keep: bool = False
    """Keep the old outputs too, before the new ones."""

    def apply(self, model: Model, context: Context) -> Contract:
        if not self.outputs:
            raise UsageError('append needs outputs, as in {"probs": "Softmax(logits)"}')
        old = [output.name for output in model.graph.outputs]
        require_free(model, self.outputs, leaving=() if self.keep else old)
        subject = (lambda lookup: lookup.tensor(old[0])) if len(old) == 1 else None
        planting = Planting(model, context, self.outputs, subject=subject)
        kept = {o.name: o.value for o in model.graph.outputs} if self.keep else {}
        planting.raise_opset()
        pairs = zip(self.outputs, planting.plant(), strict=True)
        added = [new_output(model, context, value, name) for name, value in pairs]
        model.graph.set_outputs([*(model.graph.outputs if self.keep else ()), *added])
        context.run(EliminateDeadNodes())
        return _Appended(planting, list(self.outputs), kept)


@dataclass(frozen=True)
class Insert(Edit):
    """Put an expression on a tensor, so that its readers get the result instead."""

    tensor: str
    """The tensor, which the expression calls `_` or by its name."""
    expression: str
    """Such as "Clip(_, 0, 6)"."""
    before: tuple[str, ...] = ()
    """Only these nodes or outputs get the result. By default, all readers do."""

    def apply(self, model: Model, context: Context) -> Contract:
        lookup = Lookup(model)
        uses, scope = self._uses(model, lookup), lookup.tensor(self.tensor).graph
        planting = Planting(
            model,
            context,
            {self.tensor: self.expression},
            subject=lambda lookup: lookup.tensor(self.tensor),
            scope=scope,
        )
        contract = _spliced(model, context, planting, [uses])
        planting.raise_opset()
        uses = self._uses(model, Lookup(model))
        _redirect(model, planting, [uses])
        return contract

    def _uses(self, model: Model, lookup: Lookup) -> list[Use]:
        value, names = lookup.tensor(self.tensor), [output.name for output in model.graph.outputs]
        if not value.uses:
            raise PassError(f"nothing reads {self.tensor!r}. To add an output, use append.")
        chosen: dict[Use, None] = {}
        for name in self.before:
            ends = [u for u in value.uses if u.node.is_return and u.node.graph is model.graph]
            found = [use for use in ends if names[use.slot] == name]
            found = found or [use for use in value.uses if use.node is lookup.node(name)]
            if not found:
                readers = ", ".join(map(str, value.users[:8]))
                raise PassError(
                    f"{name!r} does not read {self.tensor!r}. Its readers are {readers}."
                )
            chosen.update(dict.fromkeys(found))
        return list(chosen) or value.uses


@dataclass(frozen=True)
class Replace(Edit):
    """Replace a node by an expression."""

    node: str
    """The node's name, or its result's."""
    expression: str
    """`_` is the node's first input, as in "Reshape(_, [0, -1])". A tuple gives several results."""

    def apply(self, model: Model, context: Context) -> Contract:
        node = Lookup(model).node(self.node)
        first = node.operands[0].name if node.operands else None
        names = [value.name for value in node.results]
        planting = Planting(
            model,
            context,
            {self.node: self.expression},
            subject=(lambda lookup: lookup.tensor(first, node.graph)) if first else None,
            scope=node.graph,
            several=True,
        )
        count = len(planting.fragment.types)
        if count > len(names) or any(value.user_count for value in node.results[count:]):
            raise PassError(
                f"{node} has {len(names)} results in use, and the expression has {count}"
            )
        contract = _spliced(model, context, planting, [v.uses for v in node.results[:count]])
        planting.raise_opset()
        lookup = Lookup(model)
        olds = [lookup.tensor(name, node.graph) for name in names[:count]]
        results = _redirect(model, planting, [value.uses for value in olds])
        remove_if_unused(olds)
        for old, new in zip(olds, results, strict=True):
            if new.producer and new.id > old.id and not old.alive:
                new.name, new.producer.name = old.name, new.producer.name or node.name
        return contract


@dataclass(frozen=True)
class _Appended(Contract):
    planting: Planting
    names: list[str]
    kept: Mapping[str, Value]

    def expected(self, trial: Trial, feeds: Feeds) -> Outputs:
        found = fetch(trial, feeds, [*self.planting.reads, *self.kept.values()])
        results = self.planting.compute([found[value] for value in self.planting.reads])
        kept = {name: found[value] for name, value in self.kept.items()}
        return kept | dict(zip(self.names, results, strict=True))


def _spliced(
    model: Model, context: Context, planting: Planting, uses: Sequence[Sequence[Use]]
) -> Contract:
    after = dependents((use.node for group in uses for use in group), next_trips=False)
    for value in planting.reads:
        if value in after:
            raise PassError(f"{value.name!r} is computed from what the expression is to change")
    return Spliced(model, context, uses, planting.reads, planting.compute)


def _redirect(model: Model, planting: Planting, uses: Sequence[Sequence[Use]]) -> list[Value]:
    readers = [use.node for group in uses for use in group]
    with readers_checked(model, readers, "Change the expression, or the readers as well."):
        results = planting.plant()
        for group, result in zip(uses, results, strict=True):
            for node, slot in group:
                node.set_input(slot, result)
    return results
