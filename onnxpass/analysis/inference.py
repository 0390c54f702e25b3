"""Lazy inference: facts are worked out when asked for, and forgotten when the journal says so."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnxpass import dims

# Importing these registers their rules.
from onnxpass.analysis import compute, control_flow, elementwise, layout  # noqa: F401
from onnxpass.analysis.facts import OMITTED, RULES, Facts, NotKnown, Site
from onnxpass.analysis.generic import infer_without_rule, without_sizes
from onnxpass.dims import Dim
from onnxpass.ir import order
from onnxpass.ir.attributes import AttributeRef
from onnxpass.ir.graph import Graph, Node, Use, Value
from onnxpass.ir.module import Module
from onnxpass.ir.tensors import Tensor
from onnxpass.ir.types import DType, OtherType, TensorType, Type, type_from_proto

# Each call and each trial of a Loop's body is inferred afresh, which multiplies with nesting.
_MAX_NESTING = 4
_MAX_UNKNOWN_ELEMENTS = 8


class _Promise(NamedTuple):
    """The type that a pass gave a custom op's result. It holds while the operands keep theirs."""

    result: Type | None
    operands: list[Type | None]


class Frame:
    """The facts of the values in one graph: of the model, of one call, or of one trial."""

    def __init__(
        self,
        key: str = "",
        attributes: Mapping[str, Any] | None = None,
        nesting: int = 0,
    ) -> None:
        self.contradicted: Collection[str] = ()
        self.promised: Mapping[Value, _Promise] = {}
        self.known: dict[Value, Facts] = {}
        self.depths: dict[Value, int] = {}
        self.calls: set[Node] = set()
        self._key, self._attributes, self._nesting = key, attributes, nesting

    def facts(self, value: Value) -> Facts:
        """What holds for `value`."""
        known = self.known
        if value not in known:
            needs = _needs(value)
            if missing := [needed for needed in needs if needed not in known]:
                # Most are constants, which need nothing themselves and so no search.
                is_deep = any(needed.producer or needed.is_input for needed in missing)
                for pending in order.postorder(missing, self._missing) if is_deep else missing:
                    if pending not in known:
                        self._infer(pending, _needs(pending))
            self._infer(value, needs)
        return known[value]

    def site(self, node: Node) -> Site:
        """`node` as an inference rule sees it. Raises `NotKnown` if it needs a caller."""
        attributes = node.attributes
        if node.has_references:
            if self._attributes is None:
                raise NotKnown
            given = self._attributes
            pairs = (
                (k, given.get(v.name) if isinstance(v, AttributeRef) else v)
                for k, v in attributes.items()
            )
            attributes = {name: value for name, value in pairs if value is not None}
        known = self.known
        inputs = [OMITTED if v is None else known.get(v) or self.facts(v) for v in node.inputs]
        return Site(node, inputs, attributes, f"{self._key}{node.id}")

    def _missing(self, value: Value) -> list[Value]:
        return [needed for needed in _needs(value) if needed not in self.known]

    def _infer(self, value: Value, needs: Sequence[Value]) -> None:
        node, owner = value.producer, value.graph.owner if value.is_input else None
        depth = 1 + max([0, *filter(None, map(self.depths.get, needs))])
        results: Sequence[Facts] = []
        targets: Sequence[Value | None] = [value]
        try:
            if node is not None:
                targets = node.outputs
                results = self._infer_node(self.site(node))
            elif owner is not None:
                targets = value.graph.inputs
                results = control_flow.body_inputs(self.site(owner), value.graph, self._try_body)
            else:
                results = [self._source_facts(value)]
        except NotKnown:
            pass
        for slot, target in enumerate(targets):
            if target is not None:
                found = results[slot] if slot < len(results) else Facts()
                self.known[target], self.depths[target] = self._complete(target, found), depth

    def _infer_node(self, site: Site) -> Sequence[Facts]:
        node = site.node
        if function := node.graph._module.callee(node):
            self.calls.add(node)
            if self._nesting >= _MAX_NESTING:
                return []
            attributes = {**dict(function.defaults), **site.attributes}
            frame = Frame(f"{site.key}/", attributes, nesting=self._nesting + 1)
            given = [*site.inputs, *[OMITTED] * len(function.graph.inputs)]
            return frame._run(function.graph, given)
        if node.bodies:
            return control_flow.owner_outputs(site, self._outputs_of)
        if rule := RULES.get((node.domain, node.op_type)):
            try:
                found = rule(site)
                return [found] if isinstance(found, Facts) else found
            except NotKnown:
                pass
            except Exception as error:
                note = f"This happened while inferring the types of {node}."
                error.__notes__ = [*getattr(error, "__notes__", ()), note]
                raise
        return infer_without_rule(site)

    def _outputs_of(self, graph: Graph) -> list[Facts]:
        return [self.facts(output.value) for output in graph.outputs]

    def _run(self, graph: Graph, inputs: Sequence[Facts]) -> list[Facts]:
        self.known.update(zip(graph.inputs, inputs, strict=False))
        return self._outputs_of(graph)

    def _try_body(self, body: Graph, inputs: Sequence[Facts]) -> list[Facts]:
        if self._nesting >= _MAX_NESTING:
            return [Facts.of(facts.dtype, None) for facts in inputs[1:]]
        frame = Frame(f"{self._key}try/", self._attributes, nesting=self._nesting + 1)
        frame.known.update((value, self.facts(value)) for value in body.captures())
        return frame._run(body, inputs)

    def _source_facts(self, value: Value) -> Facts:
        stored = value.initializer
        if value.is_input:
            # A function serves many callers, whatever its own annotations say.
            binding = value.graph is value.graph.module.graph or value.graph.parent
            stated = type_from_proto(value.declared, f"in{value.id}") if binding else None
            if isinstance(stated, OtherType):
                return Facts(OtherType(without_sizes(stated.proto)))
            return Facts(self._without_doubtful_names(stated, value))
        if isinstance(stored, onnx.SparseTensorProto):
            return Facts.of(DType(stored.values.data_type), stored.dims)
        return Facts.of_constant(stored) if isinstance(stored, Tensor) else Facts()

    def _without_doubtful_names(self, stated: TensorType | None, value: Value) -> Type | None:
        """Exporters write [1, dynamic, dynamic] for sizes that differ, and feeds can show more."""
        if stated is None or stated.shape is None:
            return stated
        shape = list(stated.shape)
        for axis, dim in enumerate(stated.shape):
            is_doubtful = stated.shape.count(dim) > 1 or str(dim) in self.contradicted
            if is_doubtful and not isinstance(dim, int):
                shape[axis] = dims.anonymous(f"in{value.id}.{axis}")
        return TensorType(stated.dtype, tuple(shape))

    def _complete(self, value: Value, facts: Facts) -> Facts:
        promise = self.promised.get(value)
        if promise and promise.operands == _operand_types(value):
            facts = Facts(promise.result)
        if facts is OMITTED or isinstance(facts.type, OtherType):
            return facts
        if not facts.dtype:
            # A stored shape may be stale, but a runtime refuses a wrong stored dtype.
            node, stated = value.producer, type_from_proto(value.declared)
            if node is not None and node.signature and not node.bodies and facts.type:
                return facts
            if isinstance(stated, TensorType):
                return Facts.of(stated.dtype, facts.known_shape)
            return Facts(OtherType(without_sizes(stated.proto))) if stated else facts
        shape = facts.known_shape
        if facts.dtype is DType.INT64 and facts.contents is None and shape is not None:
            # Naming unknown integers shows that two uses of one are equal.
            sizes = [size for size in shape if isinstance(size, int)]
            if len(sizes) == len(shape) and math.prod(sizes) <= _MAX_UNKNOWN_ELEMENTS:
                keys = (f"{self._key}{value.id}.{i}" for i in range(math.prod(sizes)))
                contents = np.array([dims.anonymous(key, signed=True) for key in keys], object)
                return Facts(facts.type, contents.reshape(sizes))
        return facts


class Inference:
    """The facts of a model's values, kept true as the model changes."""

    def __init__(self, module: Module) -> None:
        self._is_paused = False
        self._contradicted: set[str] = set()
        self._promised: dict[Value, _Promise] = {}
        self.forget()
        module.journal.listeners.append(self._on_change)

    def type_of(self, value: Value) -> Type | None:
        """The type of `value`."""
        return (self.frame.known.get(value) or self.frame.facts(value)).type

    def elements_of(self, value: Value) -> tuple[Dim, ...] | None:
        """The contents of a small integer or bool tensor."""
        contents = self.frame.facts(value).contents
        return None if contents is None else tuple(contents.flat)

    def depth_of(self, value: Value) -> int:
        """A number that is greater than that of every value which `value` depends on."""
        self.frame.facts(value)
        return self.frame.depths[value]

    def forget(self) -> None:
        """Drop every fact."""
        self.frame = Frame()
        self.frame.contradicted, self.frame.promised = self._contradicted, self._promised

    def distrust(self, names: Collection[str]) -> None:
        """From now on, do not take two dims for equal because both have one of these names."""
        if not self._contradicted.issuperset(names):
            self._contradicted.update(names)
            self.forget()

    def trust(self, value: Value, stated: Type | None) -> None:
        """Believe a type that is stated now, if `value` is the result of a custom op."""
        node = value.producer
        if node and not (node.signature or node.graph.module.callee(node)):
            self._promised[value] = _Promise(stated, _operand_types(value))
            self._on_change(value)

    def substitute(self, old: Value, new: Value, uses: Sequence[Use]) -> None:
        """Make `uses` read `new` for `old`. If the same is known of both, no fact is forgotten."""
        frame = self.frame
        before, after = frame.known.get(old), frame.known.get(new)
        is_alike = before is not None and after is not None and before.equals(after)
        self._is_paused = is_alike and frame.depths[new] <= frame.depths[old]
        try:
            old.replace_uses(new, uses)
        finally:
            self._is_paused = False

    def _on_change(self, subject: object) -> None:
        known = self.frame.known
        if not known or self._is_paused:
            return
        if not isinstance(subject, Node | Value):
            if isinstance(subject, Module) or (isinstance(subject, Graph) and subject.own_opsets):
                self.forget()
            return
        stale = [subject] if isinstance(subject, Value) else _affected(subject)
        if self.frame.calls and subject.graph.root is not subject.graph.module.graph:
            stale += (value for call in self.frame.calls for value in call.results)
            self.frame.calls.clear()
        while stale:
            value = stale.pop()
            if known.pop(value, None) is not None:
                for user in value.graph.topology.targets(value):
                    stale += _affected(user)


def _operand_types(result: Value) -> list[Type | None]:
    return [value.type for value in result.producer.operands] if result.producer else []


def _needs(value: Value) -> list[Value]:
    if node := value.producer:
        if not node.bodies:
            return node.operands
        return node.operands + [output.value for body in node.bodies for output in body.outputs]
    owner = value.graph.owner if value.is_input else None
    return order.dependencies(owner) if owner else []


def _affected(node: Node) -> list[Value]:
    if node.is_return:
        owner = node.graph.owner
        return owner.results if owner else []
    results = list(node.graph.topology.targets(node))
    return results + [value for body in node.bodies for value in body.inputs]
