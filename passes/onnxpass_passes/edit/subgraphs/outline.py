"""Turning subgraphs into calls of a function, or into a custom op."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnxpass import (
    Builder,
    Case,
    Context,
    Contract,
    DType,
    Edit,
    Function,
    Graph,
    Model,
    Node,
    PassError,
    Runner,
    Trial,
    UnsupportedError,
    UsageError,
    Value,
    ops,
    remove_if_unused,
)
from onnxpass.ops import Trait
from onnxpass_passes.common.interface import unused_name
from onnxpass_passes.common.keys import operation_key
from onnxpass_passes.common.lookup import Lookup, ancestors, dependents, nodes_between
from onnxpass_passes.edit.subgraphs.pattern import Match, TextPattern

_IR_VERSION_WITH_FUNCTIONS = 8
# A constant of integers that is longer than this is no shape or list of axes.
_LONGEST_SETTING = 64


@dataclass(frozen=True)
class Outline(Edit):
    """Turn subgraphs into calls of one function, or into a custom op, as for a TensorRT plugin.

    Give either a pattern, or the inputs and outputs of one subgraph. Weights and other tensors that
    it reads become further inputs, and inner tensors that others read become further results.
    """

    op: str
    """The new op's domain and name, as in "acme::SiLU"."""
    pattern: str = ""
    """Such as "x * Sigmoid(x)". Its names are the op's inputs, in their order."""
    inputs: tuple[str, ...] = ()
    """The tensors at which the subgraph starts."""
    outputs: tuple[str, ...] = ()
    """The tensors at which it ends."""
    function: bool = True
    """Keep the subgraph as the op's function. Without it, the runtime has to have the op."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Attributes for an op without a function. It also gets the settings that the pattern names."""

    def apply(self, model: Model, context: Context) -> Contract:
        has_ends = bool(self.inputs and self.outputs)
        if bool(self.pattern) == has_ends or (self.pattern and (self.inputs or self.outputs)):
            raise UsageError("outline takes either a pattern, or inputs and outputs")
        if self.function and self.attributes:
            raise UsageError("attributes are for a custom op, so pass function=False")
        calls, ir_version = _Calls(model, self.op, self.function), model.ir_version
        if self.pattern:
            pattern = TextPattern(self.pattern, model)
            pattern.matches(context)
            context.apply([pattern.rule("outline", calls.add_for)], once=True)
        else:
            _outline_between(model, context, calls, self.inputs, self.outputs)
        model.ir_version = max(ir_version, _IR_VERSION_WITH_FUNCTIONS)
        nodes = {node: settings for node, settings in calls.made.items() if node.alive}
        context.note(f"made {len(nodes)} of {self.op}")
        names = sorted({node.op_type for node in nodes})
        if self.function:
            if names != [calls.name]:
                context.note(
                    f"subgraphs differ in settings, so the functions are {', '.join(names)}"
                )
            return Contract()
        if len(names) > len({(repr(settings), n.output.dtype) for n, settings in nodes.items()}):
            context.warn(
                f"the subgraphs differ in settings that {self.op} is not given. "
                "Name those in the pattern, as in LeakyRelu(x, alpha=alpha)."
            )
        with_bodies = Runner(model, context.runtime)
        calls.drop_functions(self.attributes)
        model.ir_version = ir_version
        return _ThroughBodies(with_bodies)


class _Calls:
    """Makes calls that stand for subgraphs. Subgraphs that compute alike share a function."""

    def __init__(self, model: Model, op: str, keeps_functions: bool) -> None:
        self.domain, _, self.name = op.rpartition("::")
        if not self.name.isidentifier() or self.domain in ("", "ai.onnx", "ai.onnx.ml"):
            raise UsageError(
                f'op takes a domain of your own and a name, as in "acme::SiLU", not {op!r}'
            )
        self.made: dict[Node, dict[str, Any]] = {}
        """Each call, with the settings that the pattern named there."""
        self._model = model
        self._known = dict(model.functions)
        self._numbers: dict[Hashable, int] = {}
        self._functions: dict[Hashable, Function] = {}
        defined = model.functions.get((self.domain, self.name, ""))
        if defined and not keeps_functions:
            raise PassError(f"the model has a function {op} already. Choose another name.")
        if defined:
            graph = defined.graph
            ends = [output.value for output in graph.outputs]
            self._functions[self._key(graph.nodes, graph.inputs, ends)] = defined
        self._taken = {node.op_type for node in model.walk() if node.domain == self.domain}
        self._taken |= {name for domain, name, _ in model.functions if domain == self.domain}

    def add_for(self, b: Builder, match: Match) -> list[Value]:
        """The results of a call that stands for a match."""
        inputs = [*(v for v in match.bindings.values() if isinstance(v, Value)), *match.unnamed]
        call = self.add(b, inputs, match.results)
        self.made[call] = {k: v for k, v in match.bindings.items() if not isinstance(v, Value)}
        return call.results

    def add(self, b: Builder, inputs: Sequence[Value], results: Sequence[Value]) -> Node:
        """A call that computes `results` from `inputs`. All else that they need is constant."""
        nodes = nodes_between(inputs, results)
        key = self._key(nodes, inputs, results)
        if key not in self._functions:
            self._functions[key] = self._function(nodes, inputs, results)
        function = self._functions[key]
        if function.key not in self._model.functions:
            self._model.functions = {**self._model.functions, function.key: function}
        call = b.node(function.name, *inputs, outputs=len(results), domain=self.domain)
        self.made[call] = {}
        return call

    def drop_functions(self, attributes: Mapping[str, Any]) -> None:
        """Make a custom op of each call, with the types that its function gave."""
        calls = [call for call in self._model.graph.walk() if call in self.made]
        types = {value: value.type for call in calls for value in call.results}
        self._model.functions = self._known
        for call in calls:
            call.op_type = self.name
            for name, setting in {**self.made[call], **attributes}.items():
                call.set_attribute(name, setting)
            for value in call.results:
                value.declare(types[value])

    def _function(
        self, nodes: list[Node], inputs: Sequence[Value], results: Sequence[Value]
    ) -> Function:
        name = unused_name(self.name, self._taken)
        self._taken.add(name)
        graph = Graph(self._model, name)
        graph.own_opsets = dict(self._model.opsets)
        b = Builder(graph)
        copies = {value: graph.add_input(f"input{slot}") for slot, value in enumerate(inputs)}
        for value in (value for node in nodes for value in node.dependencies):
            if value.constant and value not in copies:
                copies[value] = b.constant(value.constant)
        copies = b.copy(nodes, copies)
        for slot, value in enumerate(results):
            b.output(copies[value], f"output{slot}")
        return Function(name, self.domain, graph)

    def _key(
        self, nodes: list[Node], inputs: Sequence[Value], results: Sequence[Value]
    ) -> Hashable:
        """Equal for subgraphs that are the same but for names and swapped operands."""
        numbers: dict[Value | None, int] = {None: -1}

        def number(description: Hashable) -> int:
            return self._numbers.setdefault(description, len(self._numbers))

        numbers |= {value: number(("input", slot)) for slot, value in enumerate(inputs)}
        for node in (node for node in nodes if not node.is_op("Constant")):
            for value in node.dependencies:
                if value not in numbers:
                    numbers[value] = number(value.constant.digest if value.constant else value)
            operands = [numbers[value] for value in node.inputs]
            if len(operands) == 2 and ops.has(node, Trait.COMMUTATIVE):
                operands.sort()
            # Two draws of a random op are not one.
            draw = None if self._model.is_deterministic(node) else len(numbers)
            own = operation_key(node), tuple(operands), draw
            numbers |= {value: number((own, slot)) for slot, value in enumerate(node.results)}
        return len(inputs), tuple(numbers.get(value) for value in results)


def _outline_between(
    model: Model, context: Context, calls: _Calls, starts: Sequence[str], ends: Sequence[str]
) -> None:
    lookup = Lookup(model)
    inputs = list(dict.fromkeys(value for name in starts for value in lookup.tensors(name)))
    results = list(dict.fromkeys(value for name in ends for value in lookup.results(name)))
    scope, after = results[0].graph, dependents(inputs, next_trips=False) - set(inputs)
    for value in results:
        if value not in after or value.graph is not scope or not value.producer:
            raise PassError(
                f"{value.name!r} is not computed from the inputs, in one graph with them"
            )
    sources = (value for graph in model.graph.scopes() for value in graph.values())
    unfixed = dependents(v for v in sources if not _is_fixed_part(v, model))
    outer = (
        v for v in unfixed if isinstance(v, Value) and (v not in after or v.graph is not scope)
    )
    edge = {*inputs, *outer}
    reached = ancestors(results, edge.__contains__)
    for value in inputs:
        if value not in reached:
            raise PassError(f"the outputs do not need {value.name!r}, so it cannot be an input")
    nodes = nodes_between(list(reached & edge), results)
    read = (value for node in nodes for value in node.dependencies if value in edge)
    more_inputs = [value for value in dict.fromkeys(read) if value not in inputs]
    computed = dependents(node for node in nodes if node in after)
    for value in (*inputs, *more_inputs):
        if value in computed:
            raise PassError(
                f"{value.name!r} is computed inside the subgraph, so it cannot be an input"
            )
    inside = set(nodes)
    outside_reads = {v for node in scope.nodes if node not in inside for v in node.dependencies}
    more_results = [
        value
        for node in nodes
        for value in node.results
        if value in after and value not in results and (value in outside_reads or value.is_output)
    ]
    for kind, values in ("inputs", more_inputs), ("results", more_results):
        if values:
            context.note(f"further {kind}: {', '.join(repr(value.name) for value in values)}")
    results += more_results
    call = calls.add(Builder(scope), [*inputs, *more_inputs], results)
    for old, new in zip(results, call.results, strict=True):
        new.name = old.name
        old.replace_uses(new)
    remove_if_unused(value for node in nodes for value in node.results)


def _is_fixed_part(value: Value, model: Model) -> bool:
    """Whether `value` may be copied into a function, as far as its own node or data goes."""
    tensor = value.constant
    if tensor is None:
        return value.producer is not None and model.is_deterministic(value.producer)
    return tensor.size <= (_LONGEST_SETTING if tensor.dtype is DType.INT64 else 1)


class _ThroughBodies(Contract):
    """The original's values. Where the runtime lacks the op, its subgraph runs in its place."""

    def __init__(self, with_bodies: Runner) -> None:
        self._with_bodies = with_bodies

    def cases(self, trial: Trial) -> Iterable[Case]:
        try:
            trial.after.load()
        except UnsupportedError:
            self.compared_with = "the original, with the custom op's subgraph run in its place"
            return (replace(case, runner=self._with_bodies) for case in super().cases(trial))
        return super().cases(trial)
