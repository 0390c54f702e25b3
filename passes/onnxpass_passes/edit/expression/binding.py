"""Putting expressions into a model, whose opset may have to rise for them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from onnxpass import Context, DType, Graph, Model, Node, Output, PassError, UsageError, Value, ops
from onnxpass.ops import Trait
from onnxpass_passes.common.interface import unused_name
from onnxpass_passes.common.lookup import Lookup
from onnxpass_passes.common.opsets import require_opset
from onnxpass_passes.common.values import producer
from onnxpass_passes.edit.expression.emitter import Operand
from onnxpass_passes.edit.expression.fragment import Fragment
from onnxpass_passes.edit.expression.syntax import Expression


class Expressions:
    """An edit's expressions by label, and the model whose tensors they name.

    An edit first calls `bind` for each place, which changes nothing, and makes its contract of the
    fragments. Then it calls `raise_opsets`, and `build` for each place.

    A later expression may read an earlier one by its label. `dtypes` has results cast, by label,
    and then a label hides the tensor of its name.
    """

    def __init__(
        self,
        model: Model,
        context: Context,
        texts: Mapping[str, str],
        dtypes: Mapping[str, DType] | None = None,
    ) -> None:
        self._model, self._context, self._dtypes = model, context, dtypes
        self._expressions = {label: Expression(text) for label, text in texts.items()}
        self._fragments: list[Fragment] = []
        self._current: dict[Value, Value] = {}
        self.lookup = Lookup(model)
        numbers = (n for expression in self._expressions.values() for n in expression.numbers)
        self._doubts = [
            f'{number} is read as a number. For the tensor of that name, write t("{number}").'
            for number in dict.fromkeys(numbers)
            if self.lookup.has_tensor(number)
        ]
        for doubt in self._doubts:
            context.warn(doubt)

    @property
    def names(self) -> set[str]:
        """The names that the expressions read."""
        return {name for expression in self._expressions.values() for name in expression.names}

    def bind(
        self, given: Mapping[str, Operand], scope: Graph | None = None, results: int | None = None
    ) -> Fragment:
        """The expressions as they would be in `scope`, where some names have a `given` meaning.

        With `results`, an expression may have several, and a custom op has that many by default.
        """
        reads = self._reads(given, scope or self._model.graph)
        try:
            fragment = Fragment(self._model, self._expressions, reads, results, self._dtypes)
        except UsageError as error:
            raise UsageError(" ".join([str(error), *self._doubts])) from None
        self._fragments.append(fragment)
        return fragment

    def raise_opsets(self, needed: Iterable[Value] = (), at_least: int = 0) -> bool:
        """Raise the opsets to what the fragments need, and say whether that converted the model.

        Afterwards `current` finds the tensors that they read, and those that are `needed`.
        """
        model, reads = self._model, (v for fragment in self._fragments for v in fragment.tensors)
        wanted = {**model.opsets, "": max(model.opset, at_least)}
        for fragment in self._fragments:
            for domain, version in fragment.model.opsets.items():
                wanted[domain] = max(version, wanted.get(domain, 0))
        raised = [domain for domain, version in model.opsets.items() if version < wanted[domain]]
        if raised:
            # A conversion may replace any value, but keeps its name.
            names = _named_apart(model, [*needed, *reads])
            for domain in raised:
                is_own = not domain and wanted[domain] == at_least
                reason = f"{'the edit' if is_own else self._fragments[0].description} needs it"
                require_opset(model, self._context, wanted[domain], reason, domain)
            self.lookup = Lookup(model)
            self._current = {value: self.lookup.tensor(name) for value, name in names.items()}
        if wanted.keys() - model.opsets.keys():
            model.opsets = {**wanted, **model.opsets}
        return bool(raised)

    def current(self, value: Value) -> Value:
        """What has become of a tensor since the expressions were bound."""
        while self._current.get(value, value) is not value:
            value = self._current[value]
        return value

    def replaced(self, old: Value, new: Value) -> None:
        """Have the expressions that are still to be built read `new` in place of `old`."""
        self._current[old] = new

    def build(self, fragment: Fragment, scope: Graph | None = None) -> list[Value]:
        """Add a fragment's nodes to the model, and return its results."""
        start = self._model.checkpoint()
        results = fragment.copy_into(scope or self._model.graph, self.current)
        for node in start.touched_nodes:
            if node.is_op("LogSoftmax", "Softmax"):
                self._warn_if_repeated(node)
            for value in node.results:
                if value.declared:  # The copy of a custom op is held to its given types too.
                    value.declare(Output("", value, value.declared).type)
        return results

    def _reads(self, given: Mapping[str, Operand], scope: Graph) -> dict[str, Operand]:
        reads: dict[str, Operand] = {}
        labels: set[str] = set()
        for label, expression in self._expressions.items():
            for name in expression.names:
                if name in given:
                    reads[name] = given[name]
                elif name not in labels or (self.lookup.has_tensor(name) and not self._dtypes):
                    reads[name] = value = self.lookup.tensor(name, scope)
                    if not scope.sees(value):
                        raise PassError(
                            f"{name!r} lies in a body of {value.graph.owner}, out of reach here"
                        )
            labels.add(label)
        return reads

    def _warn_if_repeated(self, softmax: Node) -> None:
        value = softmax.operands[0]
        while moved := producer(
            value, *ops.named(Trait.RESHAPING), "Cast", "Identity", "Transpose"
        ):
            value = moved.operands[0]
        if earlier := producer(value, "Softmax"):
            self._context.warn(
                f"this is a {softmax.op_type} on a Softmax: {earlier} comes before it"
            )


def _named_apart(model: Model, values: Iterable[Value]) -> dict[Value, str]:
    """Give each of `values` a name that no other tensor has, where it shares one."""
    counts = Counter(value.name for scope in model.graph.scopes() for value in scope.values())
    counts.update(o.name for o in model.graph.outputs if o.name != o.value.name)
    names = {}
    for value in dict.fromkeys(values):
        if counts[value.name] > 1 and value not in model.graph.inputs:
            value.name = unused_name(value.name, counts)
            counts[value.name] = 1
        names[value] = value.name
    return names
