"""Replacing what a model would compute on every run by its result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxpass import (
    Builder,
    Context,
    DType,
    Model,
    Node,
    OtherType,
    Pass,
    Replacement,
    Rule,
    Tensor,
    TensorType,
    UsageError,
    Value,
    op,
    ops,
    rule,
)
from onnxpass.ops import Trait
from onnxpass_passes.cleanup.branches import inline_known_branch, restating_types
from onnxpass_passes.cleanup.no_ops import remove_identity
from onnxpass_passes.common.evaluation import Evaluator, static_bytes

MAX_GROWTH = 1024
_MAX_GROUP = 64


@dataclass(frozen=True)
class FoldConstants(Pass):
    """Compute now what does not depend on the inputs, static shapes and known branches included.

    Results come from onnxruntime, at the model's opset. Random and unknown ops, inputs with
    defaults and quantized weights are left alone, and a shared weight is never copied. So is a
    node that fails, needs over 64 MB more than its inputs, or loops for over a second.
    """

    max_growth: int = MAX_GROWTH
    """The most bytes that one fold may add to the model."""

    @property
    def rules(self) -> list[Rule]:
        """Made anew for each run."""
        return folding_rules(self.max_growth)

    def run(self, model: Model, context: Context) -> None:
        if self.max_growth < 0:
            raise UsageError(f"max_growth is a number of bytes, so it cannot be {self.max_growth}")
        with restating_types(model):
            context.apply([remove_identity, *self.rules])


def folding_rules(max_growth: int = MAX_GROWTH) -> list[Rule]:
    """The rules that fold. They remember what they have tried, so make them anew for each run."""
    folder = _Folder(max_growth)
    return [store_constant, inline_known_branch, rule(op.any)(folder.fold_constant)]


@rule(op.Constant(...))
def store_constant(b: Builder, root: Node) -> Value | None:
    """Turn a Constant node into an initializer."""
    model, tensor = root.graph.module, root.output.constant
    # Functions have no initializers, and before IR version 4 each would become an input.
    if tensor is None or root.graph.root is not model.graph or model.ir_version < 4:
        return None
    return None if _ends_body(root.output) else b.constant(tensor)


class _Folder:
    def __init__(self, max_growth: int) -> None:
        self._max_growth = max_growth
        self._evaluator = Evaluator()
        self._deferred: set[Node] = set()
        """Nodes that are constant but stay, as too large or no tensor. Their readers may fold."""
        self._unrounded: set[Node] = set()
        """Deferred nodes that give float16, which onnxruntime hands on to the next as float32.

        Folding each by itself would round at every step, so a chain is folded at its end.
        """
        self._tried: set[Node] = set()

    def fold_constant(self, b: Builder, root: Node) -> Replacement:
        """Replace a node by its result, if inference knows that or all its inputs are constant."""
        if root.is_op("Constant", "Identity"):
            return None
        cone = self._cone(root) if all(map(self._is_known, root.operands)) else None
        if cone is None:
            return _fold_inferred(root) or self._end_float16_chains(root)
        self._deferred.add(root)
        if _rounds_to_float16(root) and root not in self._tried:
            self._unrounded.add(root)
            return None
        return self._fold_cone(cone) or self._end_float16_chains(root)

    def _is_known(self, value: Value) -> bool:
        return value.producer in self._deferred or value.constant is not None

    def _fold_cone(self, cone: list[Node]) -> dict[Value, Value] | None:
        root = cone[-1]
        if root in self._tried:
            return None
        return self._fold(cone, [root]) or self._fold_with_siblings(root)

    def _end_float16_chains(self, reader: Node) -> dict[Value, Value] | None:
        """Fold what was left unrounded for the sake of `reader`, which stays."""
        pending = [reader] if self._unrounded else []
        while pending:
            for node in (value.producer for value in pending.pop().operands):
                if node is None or node not in self._unrounded:
                    continue
                self._unrounded.remove(node)
                if (cone := self._cone(node)) and (folded := self._fold_cone(cone)):
                    return folded
                pending.append(node)
        return None

    def _cone(self, root: Node) -> list[Node] | None:
        """`root` and the deferred nodes that it needs, in order, if all else is constant."""
        order: dict[Node, None] = {}
        stack = [root]
        while stack:
            needed = [value.producer for value in stack[-1].dependencies if value.constant is None]
            if not self._deferred.issuperset(needed) or len(order) + len(stack) > _MAX_GROUP:
                return None
            if missing := next((node for node in needed if node not in order), None):
                stack.append(missing)
            else:
                order[stack.pop()] = None
        return list(order) if _is_pure(root) and not _is_quantized_weight(root) else None

    def _fold_with_siblings(self, root: Node) -> dict[Value, Value] | None:
        """Fold all the readers of a weight at once, such as slices that together use it up."""
        weight = max(root.operands, key=_stored_bytes, default=None)
        if weight is None or not 1 < weight.user_count <= _MAX_GROUP or root in self._tried:
            return None
        siblings = weight.users
        if any(node.is_return or self._cone(node) != [node] for node in siblings):
            return None
        return self._fold(siblings, siblings)

    def _fold(self, nodes: Sequence[Node], roots: Sequence[Node]) -> dict[Value, Value] | None:
        wanted = [value for root in roots for value in root.results if value.user_count]
        if not wanted or any(isinstance(value.type, OtherType) for value in wanted):
            return None
        budget = self._max_growth + _freed_bytes(nodes, roots)
        if sum(static_bytes(value) or 0 for value in wanted) > budget:
            return None
        tensors = self._evaluator.evaluate(nodes, wanted)
        if tensors is None or sum(tensor.nbytes for tensor in tensors) > budget:
            self._tried.update(roots)
            return None
        return {value: _place(value, tensor) for value, tensor in zip(wanted, tensors, strict=True)}


def _fold_inferred(node: Node) -> dict[Value, Value] | None:
    """The results that inference knows, although the node's operands are not constant."""
    known = {v: tensor for v in node.results if v.user_count and (tensor := _inferred(v))}
    if not known or not _is_pure(node):
        return None
    return {value: _place(value, tensor) for value, tensor in known.items()}


def _rounds_to_float16(node: Node) -> bool:
    """Whether `node` computes a float16 tensor for other nodes alone."""
    if node.output_count != 1 or node.output.dtype is not DType.FLOAT16 or node.output.is_output:
        return False
    return not (ops.has(node, Trait.MOVING) and all(value.constant for value in node.operands))


def _is_pure(node: Node) -> bool:
    inner = (inner for body in node.bodies for inner in body.walk())
    if any(item.has_references or item.graph.module.callee(item) for item in (node, *inner)):
        return False
    return node.graph.module.is_deterministic(node)


def _is_quantized_weight(node: Node) -> bool:
    """Runtimes find their integer kernels by these nodes."""
    if node.is_op("QuantizeLinear"):
        return any(user.is_op("DequantizeLinear") for user in node.output.users)
    return node.is_op("DequantizeLinear")


def _inferred(value: Value) -> Tensor | None:
    """The data of a value that is empty, or all of whose elements inference knows."""
    kind = value.type
    if not isinstance(kind, TensorType) or kind.shape is None or not kind.dtype:
        return None
    shape, dtype = kind.shape, kind.dtype
    elements = () if 0 in shape else value.elements
    if elements is None or not all(isinstance(item, int) for item in (*shape, *elements)):
        return None
    return Tensor(np.array(elements, dtype.numpy).reshape(np.array(shape, int)))


def _stored_bytes(value: Value) -> int:
    tensor = value.constant
    return tensor.nbytes if tensor else 0


def _freed_bytes(nodes: Sequence[Node], roots: Sequence[Node]) -> int:
    """The size of the constants that nothing needs once `roots`, among `nodes`, are folded."""
    gone = set(roots)

    def is_freed(value: Value) -> bool:
        return value.user_count <= len(gone) and gone.issuperset(value.users)

    for node in reversed(nodes):
        if all(map(is_freed, node.results)):
            gone.add(node)
    return sum(map(_stored_bytes, {v for node in gone for v in node.operands if is_freed(v)}))


def _ends_body(value: Value) -> bool:
    return value.graph.parent is not None and value.is_output


def _place(old: Value, tensor: Tensor) -> Value:
    b = Builder(old.graph)
    # A body can return only what a node of its own makes, so an initializer would cost an Identity.
    # Before opset 9, a Constant node holds only floats.
    return b.Constant(value=tensor) if _ends_body(old) and b.opset >= 9 else b.constant(tensor)
