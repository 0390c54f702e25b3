"""Putting expressions into a model, whose opset may have to rise for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from onnxpass import Context, Graph, Model, Node, PassError, Value
from onnxpass_passes.common.lookup import Lookup
from onnxpass_passes.common.opsets import require_opset
from onnxpass_passes.common.values import RESHAPES, producer
from onnxpass_passes.edit.expression import SUBJECT, Expression, Fragment


class Planting:
    """Some expressions, checked against a model that has not been changed yet.

    `subject` finds what `_` stands for. It is asked again once the opset has risen.
    """

    def __init__(
        self,
        model: Model,
        context: Context,
        texts: Mapping[str, str],
        *,
        subject: Callable[[Lookup], Value] | None = None,
        scope: Graph | None = None,
        **options: Any,
    ) -> None:
        self._model, self._context, self._subject, self._scope = model, context, subject, scope
        self._expressions = {label: Expression(text) for label, text in texts.items()}
        self._labels_first = bool(options.get("dtypes"))
        reads = self._reads()
        self.fragment = Fragment(model, self._expressions, reads, **options)
        self.reads = [reads[name] for name in self.fragment.inputs]
        """The tensors, as they are now, whose data `compute` takes."""

    def compute(self, arrays: list[Any]) -> list[Any]:
        """The results, worked out apart from the model."""
        named = dict(zip(self.fragment.inputs, arrays, strict=True))
        return self.fragment.run(named, self._context.runtime)

    def raise_opset(self) -> None:
        """Do this before looking up what is to change, because it may replace nodes."""
        reason = f"{self.fragment.description} needs it"
        require_opset(self._model, self._context, self.fragment.model.opset, reason)

    def plant(self) -> list[Value]:
        """Add the nodes, and return the results."""
        graph, position = self._scope or self._model.graph, self._model.journal.position
        results = self.fragment.copy_into(graph, self._reads())
        for node in dict.fromkeys(self._model.journal.subjects_since(position)):
            if isinstance(node, Node) and node.is_op("LogSoftmax", "Softmax"):
                self._warn_if_repeated(node)
        return results

    def _reads(self) -> dict[str, Value]:
        lookup, reads, labels = Lookup(self._model), dict[str, Value](), set[str]()
        for label, expression in self._expressions.items():
            for name in expression.names:
                if name == SUBJECT and self._subject:
                    reads[name] = self._subject(lookup)
                elif name not in labels or (lookup.has_tensor(name) and not self._labels_first):
                    reads[name] = lookup.tensor(name, self._scope)
            labels.add(label)
        for name, value in reads.items():
            if not (self._scope or self._model.graph).sees(value):
                raise PassError(
                    f"{name!r} lies in a body of {value.graph.owner}, out of reach here"
                )
        return reads

    def _warn_if_repeated(self, softmax: Node) -> None:
        value = softmax.operands[0]
        while moved := producer(value, *RESHAPES, "Cast", "Identity", "Transpose"):
            value = moved.operands[0]
        if earlier := producer(value, "Softmax"):
            self._context.warn(
                f"this is a {softmax.op_type} on a Softmax: {earlier} comes before it"
            )
