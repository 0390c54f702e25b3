"""Adding expressions to a graph: at its end, on a tensor, or in place of a node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxpass import (
    Context,
    Contract,
    Edit,
    Feeds,
    Model,
    Node,
    Outputs,
    PassError,
    Trial,
    UsageError,
    Use,
    Value,
    remove_if_unused,
)
from onnxpass_passes.cleanup import EliminateDeadNodes
from onnxpass_passes.common.contracts import fetch
from onnxpass_passes.common.interface import new_outputs, require_free
from onnxpass_passes.common.lookup import Lookup, dependents, matching
from onnxpass_passes.edit.expression import SUBJECT, Expressions, Fragment
from onnxpass_passes.edit.faults import readers_checked
from onnxpass_passes.edit.nodes import chosen_nodes, results_in_use
from onnxpass_passes.edit.splices import Splice, Spliced

_ADVICE = "Change the expression, or the readers as well."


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
        old = {output.name: output.value for output in model.graph.outputs}
        require_free(model, self.outputs, leaving=() if self.keep else old)
        expressions = Expressions(model, context, self.outputs)
        fragment = expressions.bind(sole_output(model))
        expressions.raise_opsets()
        results = dict(zip(self.outputs, expressions.build(fragment), strict=True))
        added = new_outputs(model, context, results)
        model.graph.set_outputs([*model.graph.outputs, *added] if self.keep else added)
        context.run(EliminateDeadNodes())
        return _Appended(fragment, list(self.outputs), old if self.keep else {})


@dataclass(frozen=True)
class Insert(Edit):
    """Put an expression on a tensor, so that its readers get the result instead."""

    tensor: str
    """The tensor, which the expression calls `_` or by its name. A pattern means several."""
    expression: str
    """Such as "Clip(_, 0, 6)"."""
    before: tuple[str, ...] = ()
    """Only these nodes or outputs get the result. By default, all readers do."""

    def apply(self, model: Model, context: Context) -> Contract:
        expressions = Expressions(model, context, {self.tensor: self.expression})
        values = expressions.lookup.tensors(self.tensor, lambda value: value.user_count)
        uses = self._uses(model, expressions.lookup, values)
        fragments = {value: expressions.bind({SUBJECT: value}, value.graph) for value in uses}
        splices = [
            Splice([value], fragment.inputs, _computing(fragment, context), uses[value])
            for value, fragment in fragments.items()
        ]
        _refuse_cycles(splices, own=[[value] for value in uses])
        contract = Spliced(model, context, splices, "the expression")
        expressions.raise_opsets(uses)
        values = [expressions.current(value) for value in uses]
        uses = self._uses(model, expressions.lookup, values)
        readers = [use.node for group in uses.values() for use in group]
        with readers_checked(model, readers, _ADVICE):
            for value, fragment in zip(values, fragments.values(), strict=True):
                [result] = expressions.build(fragment, value.graph)
                _hand_over(value, result, uses.get(value, []))
        return contract

    def _uses(self, model: Model, lookup: Lookup, values: list[Value]) -> dict[Value, list[Use]]:
        """The readers that get the result, for each tensor that has some."""
        uses = {value: value.uses for value in values}
        if not any(uses.values()):
            raise PassError(f"nothing reads {self.tensor!r}. To add an output, use append.")
        if not self.before:
            return uses
        every = [use for group in uses.values() for use in group]
        names = [output.name for output in model.graph.outputs]
        ends = {names[u.slot]: u for u in every if u.node.is_return and u.node.graph is model.graph}
        chosen: set[Use] = set()
        for pattern in self.before:
            found = [ends[name] for name in matching(pattern, ends)]
            if not found:
                nodes = set(lookup.nodes(pattern))
                found = [use for use in every if use.node in nodes]
            if not found:
                readers = ", ".join(map(str, values[0].users[:8]))
                raise PassError(
                    f"{pattern!r} does not read {self.tensor!r}. Its readers are {readers}."
                )
            chosen.update(found)
        uses = {value: [use for use in group if use in chosen] for value, group in uses.items()}
        return {value: group for value, group in uses.items() if group}


@dataclass(frozen=True)
class Replace(Edit):
    """Replace nodes by an expression."""

    node: str = ""
    """The node's name, or its result's. A pattern means several."""
    expression: str = ""
    """`_` is the node's first input and `_1` its second, as in "Reshape(_, [0, -1])". A tuple gives
    several results."""
    op_types: tuple[str, ...] = ()
    """Op types, all of whose nodes are replaced."""

    def apply(self, model: Model, context: Context) -> Contract:
        if not self.expression or not (self.node or self.op_types):
            raise UsageError("replace needs an expression, and node or op_types")
        nodes = chosen_nodes(model, context, [self.node] if self.node else [], self.op_types)
        expressions = Expressions(model, context, {self.node: self.expression})
        fragments = [_bound_at(node, expressions) for node in nodes]
        splices = [
            Splice(node.results[: len(found.types)], found.inputs, _computing(found, context))
            for node, found in zip(nodes, fragments, strict=True)
        ]
        _refuse_cycles(splices, own=[node.operands for node in nodes])
        contract = Spliced(model, context, splices, "the expression")
        expressions.raise_opsets(value for splice in splices for value in splice.old)
        groups = [[expressions.current(value) for value in splice.old] for splice in splices]
        readers = [user for olds in groups for old in olds for user in old.users]
        built: list[tuple[Node, Value, Value]] = []
        with readers_checked(model, readers, _ADVICE):
            for node, fragment, olds in zip(nodes, fragments, groups, strict=True):
                uses = [old.uses for old in olds]
                read = set(map(expressions.current, fragment.tensors))
                results = expressions.build(fragment, olds[0].graph)
                for old, new, group in zip(olds, results, uses, strict=True):
                    _hand_over(old, new, group)
                    if new not in read:
                        built.append((node, old, new))
                    expressions.replaced(old, new)
            remove_if_unused([*(old for olds in groups for old in olds), *(v for _, _, v in built)])
        for node, old, new in built:
            if new.alive and new.producer and not old.alive:
                new.name, new.producer.name = old.name, new.producer.name or node.name
        return contract


def sole_output(model: Model) -> dict[str, Value]:
    """What `_` means in an expression at the end of the model: its output, if it has just one."""
    outputs = model.graph.outputs
    return {SUBJECT: outputs[0].value} if len(outputs) == 1 else {}


@dataclass(frozen=True)
class _Appended(Contract):
    fragment: Fragment
    names: list[str]
    kept: Mapping[str, Value]

    compared_with = "the expressions, run by themselves on the original's tensors"

    def expected(self, trial: Trial, feeds: Feeds) -> Outputs:
        found = fetch(trial, feeds, [*self.fragment.inputs, *self.kept.values()])
        arrays = [found[value] for value in self.fragment.inputs]
        results = self.fragment.compute(trial.before.runtime, arrays)
        kept = {name: found[value] for name, value in self.kept.items()}
        return kept | dict(zip(self.names, results, strict=True))


def _bound_at(node: Node, expressions: Expressions) -> Fragment:
    """The expression in the place of `node`."""
    given = {
        name: value
        for slot, value in enumerate(node.inputs)
        if value and not expressions.lookup.has_tensor(name := f"{SUBJECT}{slot}")
    }
    if node.operands:
        given[SUBJECT] = node.operands[0]
    needed = len(results_in_use(node))
    fragment = expressions.bind(given, node.graph, needed)
    if not needed <= len(fragment.types) <= len(node.results):
        raise PassError(
            f"{node} has {needed} results in use, and the expression has {len(fragment.types)}"
        )
    return fragment


def _computing(fragment: Fragment, context: Context) -> Callable[[list[Any]], list[Any]]:
    return functools.partial(fragment.compute, context.runtime.reference)


def _refuse_cycles(splices: list[Splice], own: Sequence[Sequence[Value]]) -> None:
    """Refuse if a tensor that the expression names, beside each place's `own`, comes after one."""
    readers = (use.node for splice in splices for use in splice.all_uses)
    after = dependents(readers, next_trips=False)
    for splice, given in zip(splices, own, strict=True):
        for value in splice.reads:
            if value in after and value not in given:
                raise PassError(f"{value.name!r} is computed from what the expression is to change")


def _hand_over(old: Value, new: Value, uses: list[Use]) -> None:
    """Have `uses` read `new`, which takes the old type if it comes from a custom op."""
    if new.type is None and new.producer:
        new.declare(old.type)
    old.replace_uses(new, uses)
