"""Changing the element types of inputs and outputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from onnxpass import (
    Builder,
    Case,
    Context,
    Contract,
    DType,
    Edit,
    Feeds,
    Model,
    Node,
    Outputs,
    PassError,
    Tensor,
    Trial,
    UsageError,
    Value,
    did_you_mean,
    remove_if_unused,
)
from onnxpass_passes.common.interface import replace_output
from onnxpass_passes.common.promotion import (
    convert_exactly,
    has_kernel,
    holds_exactly,
    is_number,
    with_dtype,
)
from onnxpass_passes.common.values import producer
from onnxpass_passes.legalize.constraints import constraints_of


@dataclass(frozen=True)
class Retype(Edit):
    """Give inputs or outputs another element type, with Casts at the boundary."""

    types: Mapping[str, str] = field(default_factory=dict)
    """The new dtype of each input or output, such as "int32"."""
    push_int32: bool = False
    """Also compute in int32 wherever an op allows it. ONNX itself needs int64 for shapes."""

    def apply(self, model: Model, context: Context) -> Contract:
        if not (self.types or self.push_int32):
            raise UsageError('retype needs types, as in {"input_ids": "int32"}')
        b = Builder(model)
        inputs = {value.name: value for value in model.graph.inputs}
        outputs = {output.name: output for output in model.graph.outputs}
        old_types: dict[str, DType] = {}
        for name, text in self.types.items():
            if name not in inputs | outputs:
                hint = did_you_mean(name, inputs | outputs)
                raise UsageError(f"the model has no input or output {name!r}.{hint}")
            port, new = inputs.get(name) or outputs[name], DType.of(text)
            old = old_types[name] = getattr(port.type, "dtype", DType.UNDEFINED)
            if not (is_number(old) and is_number(new)):
                raise PassError(
                    f"cannot make {name!r} {new}: it is {port.type}, and Casts are for numbers"
                )
            source, target = (new, old) if name in inputs else (old, new)
            if source is not target and not holds_exactly(target, source):
                context.note(
                    f"{name!r} is cast from {source} to {target}, which does not hold every value"
                )
            if name in inputs and old is not new:
                _retype_input(b, inputs[name], new)
            if name in outputs and old is not new:
                current = next(o for o in model.graph.outputs if o.name == name)
                value = inputs.get(name) or b.Cast(current.value, to=new)
                replace_output(model, name, value=value, declared=with_dtype(current.declared, new))
        if self.push_int32:
            _push_int32(model, context)
        return _Retyped(old_types, {name: DType.of(text) for name, text in self.types.items()})


@dataclass(frozen=True)
class _Retyped(Contract):
    old: Mapping[str, DType]
    new: Mapping[str, DType]

    def new_feeds(self, trial: Trial, feeds: Feeds) -> Feeds:
        return _cast(feeds, self.new)

    def expected(self, trial: Trial, feeds: Feeds) -> Outputs:
        return _cast(trial.before.run(_cast(_cast(feeds, self.new), self.old)), self.new)

    def cases(self, trial: Trial) -> Iterator[Case]:
        # Feeds may be written for the new types.
        given = [_cast(feeds, self.old) for feeds in trial.given]
        yield from super().cases(Trial(trial.before, trial.after, given))


def _cast(arrays: Feeds, types: Mapping[str, DType]) -> Outputs:
    with np.errstate(all="ignore"):
        return {
            k: np.asarray(v).astype(types[k].numpy) if k in types else v for k, v in arrays.items()
        }


def _retype_input(b: Builder, value: Value, dtype: DType) -> None:
    uses, old = value.uses, value.dtype
    if isinstance(value.initializer, Tensor):
        default = convert_exactly(value.initializer, dtype)
        if default is None:
            raise PassError(f"{dtype} does not hold the default of the input {value.name!r}")
        value.initializer = default
    value.declared = with_dtype(value.declared, dtype)
    if uses:
        value.replace_uses(b.Cast(value, to=old), uses)


def _push_int32(model: Model, context: Context) -> None:
    """Each node that can gets int32 operands, and a Cast back that its readers may then skip."""
    copies: dict[Value, Value | None] = {}
    for node in list(model.graph.walk()):
        for constraint in constraints_of(node) if node.alive and not node.bodies else ():
            if constraint.dtypes != [DType.INT64] or DType.INT32 not in constraint.allowed:
                continue
            if not has_kernel(node, constraint.variable, DType.INT32):
                continue
            for value in constraint.operands.values():
                if not (value in copies and (known := copies[value]) and known.alive):
                    copies[value] = _narrowed(value)
            narrow = {slot: copies[value] for slot, value in constraint.operands.items()}
            if node.is_op("Slice") and 0 not in narrow:
                narrow = {
                    slot: v or _clipped(constraint.operands[slot]) for slot, v in narrow.items()
                }
            if all(narrow.values()):
                _compute_narrow(node, narrow)
    for root in model.roots:
        remove_if_unused(
            v for scope in root.scopes() for v in scope.values() if producer(v, "Cast")
        )
    left = Counter(
        n.op_type for n in model.graph.walk() if n.results and n.output.dtype is DType.INT64
    )
    if left:
        listed = ", ".join(f"{count} {op_type}" for op_type, count in left.most_common())
        context.note(f"int64 remains where ONNX, an output or a large constant needs it: {listed}")


def _narrowed(value: Value) -> Value | None:
    b, cast, fill = (
        Builder(value.graph),
        producer(value, "Cast"),
        producer(value, "ConstantOfShape"),
    )
    if value.constant:
        tensor = convert_exactly(value.constant, DType.INT32)
        return b.constant(tensor, name=value.name) if tensor else None
    if fill:
        tensor = convert_exactly(fill.get("value"), DType.INT32)
        return b.like(fill, *fill.inputs, value=tensor).output if tensor else None
    source = cast.operands[0] if cast else value
    return source if source.dtype is DType.INT32 else b.Cast(source, to=DType.INT32)


def _clipped(bound: Value) -> Value:
    """The end of a Slice, for which any large number means the same."""
    limits = np.iinfo(np.int32)
    return Builder(bound.graph).constant(
        np.clip(np.asarray(bound.array), limits.min, limits.max), "int32"
    )


def _compute_narrow(node: Node, operands: Mapping[int, Value | None]) -> None:
    old, wide = node.operands, [value for value in node.results if value.dtype is DType.INT64]
    for slot, value in operands.items():
        node.set_input(slot, value)
    for value in (value for value in wide if value.dtype is DType.INT32):
        uses = value.uses
        value.replace_uses(Builder(node.graph).Cast(value, to=DType.INT64), uses)
    remove_if_unused(old)
