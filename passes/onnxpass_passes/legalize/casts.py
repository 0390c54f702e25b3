"""Repairing a model whose element types do not fit together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import onnx

from onnxpass import (
    Builder,
    Context,
    Contract,
    DType,
    Edit,
    Function,
    Graph,
    Model,
    Node,
    Output,
    PassError,
    Value,
    remove_if_unused,
)
from onnxpass_passes.common.contracts import OnlyRuns
from onnxpass_passes.common.promotion import (
    common_type,
    convert_exactly,
    is_number,
    promotes,
    with_dtype,
)
from onnxpass_passes.legalize.constraints import mismatches_of, wanted_types


@dataclass(frozen=True)
class InsertCasts(Edit):
    """Repair every mismatch of element types with the fewest Casts, and list each one.

    Mixed operands are promoted, so int32 meets 2.5 as a float. A constant is converted instead
    where that is exact and nothing can overflow by it. Inputs and outputs keep their declared
    types. A Cast that can lose something, because nothing wider is allowed, gets a warning. The
    faulty model gives nothing to compare with, so a repaired one is run and reported as unverified.
    """

    keeps_types = True

    def apply(self, model: Model, context: Context) -> Contract:
        start = model.checkpoint()
        # Callees first: what is wrong in a function whoever calls it is repaired there.
        for root in reversed(model.roots):
            _Repairer(root, context).repair()
        return OnlyRuns() if start.changed else Contract()


class _Repairer:
    """Visits the nodes of one graph in order, so that each sees its operands' final types."""

    def __init__(self, root: Graph, context: Context) -> None:
        self._root, self._context, self._model = root, context, root.module
        self._wanted = wanted_types(root)
        self._copies: dict[Value, dict[DType, Value]] = {}
        self._sound_calls: set[str] = set()

    def repair(self) -> None:
        root = self._root
        self._repair_nodes(root.nodes)
        for slot, output in enumerate(root.outputs):
            reason = f"the output {output.name!r} is declared so"
            self._set_output(root, slot, output, _stated(output.declared), reason)
        values = (value for scope in root.scopes() for value in scope.values())
        stale = [
            (v, v.dtype) for v in values if v.dtype and _stated(v.declared) not in (0, v.dtype)
        ]
        for value, dtype in stale:
            self._context.note(f"declared {value.name!r} as {dtype}, which it is")
            value.declared = with_dtype(value.declared, dtype)

    def _repair_nodes(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            for mismatch in mismatches_of(node):
                dtype = mismatch.choose(self._wanted.get(node.output, ()), self._needs_cast)
                reason = mismatch.problem
                for slot in mismatch.operands:
                    self._set_input(node, slot, dtype, reason)
            if function := self._model.callee(node):
                self._repair_call(node, function)
            elif node.is_op("If"):
                self._repair_if(node)
            elif node.is_op("Loop", "Scan"):
                self._repair_loop(node)
            elif node.is_op("SequenceInsert") and (sequence := node.operands[0].type):
                item = _stated(sequence.to_proto().sequence_type.elem_type)
                self._set_input(node, 1, item, f"{node} adds to a sequence of {item}")
            else:
                for body in node.bodies:
                    self._repair_body(body, f"a body of {node} declares it so")

    def _repair_body(self, body: Graph, reason: str, skip: int = 0) -> None:
        """Repair the nodes, and give all but the first `skip` outputs their declared types."""
        self._repair_nodes(body.nodes)
        for slot, output in list(enumerate(body.outputs))[skip:]:
            self._set_output(body, slot, output, _stated(output.declared), reason)

    def _repair_if(self, node: Node) -> None:
        for body in node.bodies:
            self._repair_nodes(body.nodes)
        for slot, outputs in enumerate(zip(*(body.outputs for body in node.bodies), strict=True)):
            dtype = _joined(node, [_stated(o.declared) or o.value.dtype for o in outputs])
            for body, output in zip(node.bodies, outputs, strict=True):
                self._set_output(body, slot, output, dtype, f"both branches of {node} must give it")

    def _repair_loop(self, node: Node) -> None:
        """Give each carried value one type: on entry, in the body and on the way round."""
        [body] = node.bodies
        if node.is_op("Loop"):
            carried = [(slot, slot - 1) for slot in range(2, node.input_count)]
        elif node.graph.opsets[""] >= 9:
            carried = [(i, i) for i in range(node.input_count - node.get("num_scan_inputs"))]
        else:
            carried = []
        # The first output of a Loop's body is its condition.
        skip = len(carried) + 1 if node.is_op("Loop") else len(carried)
        reason = f"{node} carries it so"

        def widen(results: Sequence[DType]) -> bool:
            start = self._model.checkpoint()
            for slot, back in carried:
                entry = node.inputs[slot]
                dtypes = [entry.dtype if entry else DType.UNDEFINED, results[back]]
                self._set_input(node, slot, _joined(node, dtypes), reason)
            return start.changed

        widen([_stated(output.declared) for output in body.outputs])
        self._repair_body(body, f"the body of {node} declares it so", skip)
        while widen([output.value.dtype for output in body.outputs]):
            self._repair_body(body, f"the body of {node} declares it so", skip)
        for slot, back in carried:
            self._set_output(body, back, body.outputs[back], body.inputs[slot].dtype, reason)
        if node.is_op("Loop"):
            self._set_output(body, 0, body.outputs[0], DType.BOOL, f"it is the condition of {node}")

    def _repair_call(self, node: Node, function: Function) -> None:
        """Inline a call if its operands, and not the function, are what does not fit."""
        key = repr((function.key, [v and v.dtype for v in node.inputs], node.attributes))
        if key in self._sound_calls:
            return
        with self._context.tentatively():
            needs_repair = self._inline_and_repair(node, function)
        if needs_repair:
            self._context.note(f"inlined {node}, whose operands do not fit the function")
            self._inline_and_repair(node, function)
        else:
            self._sound_calls.add(key)

    def _inline_and_repair(self, node: Node, function: Function) -> bool:
        attributes = {**dict(function.defaults), **node.attributes}
        self._model.opsets = {**function.graph.opsets, **self._model.opsets}
        start = self._model.checkpoint()
        results = Builder(node.graph).inline(function.graph, node.inputs, attributes)
        made = start.touched_nodes
        for old, new in zip(node.outputs, results, strict=False):
            if old is not None:
                old.replace_uses(new)
                if old in self._wanted:
                    self._wanted[new] = self._wanted[old]
        node.graph.remove_node(node)
        inlined = self._model.checkpoint()
        self._repair_nodes([new for new in made if new.graph is node.graph])
        return inlined.changed

    def _set_input(self, node: Node, slot: int, dtype: DType, reason: str) -> None:
        if (value := node.input(slot)) and (new := self._as(value, dtype, reason)):
            node.set_input(slot, new)
            _drop_if_constant(value)

    def _set_output(self, graph: Graph, slot: int, old: Output, dtype: DType, reason: str) -> None:
        new = self._as(old.value, dtype, reason)
        if new or (dtype and _stated(old.declared) not in (DType.UNDEFINED, dtype)):
            declared = with_dtype(old.declared, dtype)
            graph.set_output(slot, replace(old, value=new or old.value, declared=declared))
            _drop_if_constant(old.value)

    def _as(self, value: Value, dtype: DType, reason: str) -> Value | None:
        """`value` in another type, or None if it has that type or either is not known."""
        if not dtype or value.dtype in (DType.UNDEFINED, dtype):
            return None
        if known := self._copy(value, dtype):
            return known
        change = f"{value.name!r} from {value.dtype} to {dtype}"
        if not is_number(value.dtype) or not is_number(dtype):
            raise PassError(f"cannot cast {change}, though {reason}: one is not a number")
        # Made in the value's own scope, one Cast serves the readers in every body.
        b, name = Builder(value.graph), f"{value.name}_{dtype}"
        if value.constant and (tensor := convert_exactly(value.constant, dtype)):
            new = b.constant(tensor, name=name)
            self._context.note(f"converted the constant {change}: {reason}")
        else:
            new = b.Cast(value, to=dtype)
            new.name = name
            self._context.note(f"cast {change}: {reason}")
            if dtype is not DType.BOOL and not promotes(value.dtype, dtype):
                self._context.warn(f"the Cast of {change} can change values, but {reason}")
        self._copies[value][dtype] = new
        return new

    def _copy(self, value: Value, dtype: DType) -> Value | None:
        """A Cast or conversion of `value` that is there already, and visible wherever it is."""
        if value not in self._copies:
            casts = (n for n in value.users if n.is_op("Cast") and n.graph is value.graph)
            self._copies[value] = {cast.output.dtype: cast.output for cast in casts}
        known = self._copies[value].get(dtype)
        return known if known and known.alive else None

    def _needs_cast(self, value: Value, dtype: DType) -> bool:
        if value.dtype is dtype or self._copy(value, dtype):
            return False
        return value.constant is None or convert_exactly(value.constant, dtype) is None


def _joined(node: Node, dtypes: Sequence[DType]) -> DType:
    known = set(dtypes) - {DType.UNDEFINED}
    if len(known) > 1 and not all(map(is_number, known)):
        raise PassError(f"{node} mixes {' and '.join(map(str, sorted(known)))}")
    return common_type(known) if known else DType.UNDEFINED


def _stated(declared: onnx.TypeProto | None) -> DType:
    return DType(declared.tensor_type.elem_type if declared else 0)


def _drop_if_constant(value: Value) -> None:
    if value.constant:
        remove_if_unused([value])
