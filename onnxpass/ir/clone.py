"""Copying a graph into another scope or another model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnxpass.ir.attributes import AttributeRef
from onnxpass.ir.graph import Graph, Node, Value


class Cloner:
    """One copy. Values that the source captures from outer scopes are read as they are."""

    def __init__(self, attributes: Mapping[str, Any] | None = None) -> None:
        self._attributes = attributes
        self.copies: dict[Value | None, Value | None] = {}

    def inline(self, source: Graph, target: Graph, inputs: Sequence[Value | None]) -> list[Value]:
        """Copy the nodes of `source` into `target`, and return the copies of its outputs."""
        omitted = [None] * (len(source.inputs) - len(inputs))
        self.copies.update(zip(source.inputs, [*inputs, *omitted], strict=True))
        for value in source.initializers:
            if self.copies.get(value) is None:
                copy = target.root.add_source(value.name, initializer=value.initializer)
                self.copies[value] = _annotate(copy, value)
        self.copy(source.nodes, target)
        return [self.copies.get(output.value) or output.value for output in source.outputs]

    def copy(self, nodes: Iterable[Node], target: Graph) -> None:
        """Copy nodes, which are in order, into `target`."""
        for node in nodes:
            settings = {name: self._setting(v, target) for name, v in node.attributes.items()}
            made = target.add_node(
                node.op_type,
                [self.copies.get(value, value) for value in node.inputs],
                {name: value for name, value in settings.items() if value is not None},
                [value.name if value else None for value in node.outputs],
                node.name,
                domain=node.domain,
                overload=node.overload,
                doc_string=node.doc_string,
                metadata=node.metadata,
                leftovers=node.leftovers,
            )
            for old, new in zip(node.results, made.results, strict=True):
                self.copies[old] = _annotate(new, old)
                if node.signature is None:
                    new.declared = old.declared  # Nothing else tells an unknown op's type.

    def _setting(self, value: Any, target: Graph) -> Any:
        if isinstance(value, AttributeRef) and self._attributes is not None:
            given = self._attributes.get(value.name)
            return Cloner()._setting(given, target)
        if isinstance(value, Graph):
            return self._body(value, target)
        if isinstance(value, tuple) and value and isinstance(value[0], Graph):
            return tuple(self._body(body, target) for body in value)
        return value

    def _body(self, source: Graph, parent: Graph) -> Graph:
        body = Graph(parent.module, source.name, parent)
        body.doc_string, body.metadata = source.doc_string, source.metadata
        for value in source.inputs:
            _annotate(body.add_input(value.name), value).declared = value.declared
        results = zip(source.outputs, self.inline(source, body, body.inputs), strict=True)
        body.set_outputs([replace(output, value=value) for output, value in results])
        return body


def _annotate(copy: Value, original: Value) -> Value:
    copy.doc_string, copy.metadata = original.doc_string, original.metadata
    return copy
