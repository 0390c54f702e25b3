"""Accepting shorter inputs by padding them inside the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxpass import (
    Array,
    Builder,
    Context,
    Contract,
    Dim,
    DType,
    Edit,
    Model,
    Output,
    PassError,
    RunError,
    Runner,
    TensorType,
    Tolerance,
    UsageError,
    Value,
    dims,
)
from onnxpass_passes.cleanup import (
    EliminateDeadNodes,
    EliminateNoOps,
    FoldConstants,
    InlineFunctions,
)
from onnxpass_passes.common.lookup import dependents, find_input, select, select_with
from onnxpass_passes.common.opsets import require_opset
from onnxpass_passes.edit.dynamic.contract import ByFrozenModel
from onnxpass_passes.edit.dynamic.frozen import FrozenFacts
from onnxpass_passes.edit.dynamic.guards import guard_length
from onnxpass_passes.edit.dynamic.layouts import Layout, Layouts
from onnxpass_passes.edit.dynamic.padding import NO_LEAK, LeakTest, Padding, frozen_feeds
from onnxpass_passes.edit.dynamic.propagation import Propagation
from onnxpass_passes.edit.dynamic.selection import NewDim, select_axes

_SAMPLES = 4096


@dataclass(frozen=True)
class PadDynamic(Edit):
    """Accept inputs shorter than a fixed size: pad them, and slice the outputs back.

    The result is the original's on padded input, and costs as much. An output that changes with
    what the padding holds is refused. A length baked into a number, as in `sum / 100`, cannot be
    seen by that test: the result still divides by 100.
    """

    keeps_types = True

    axes: Mapping[int | str, str | Mapping[int, str]]
    """Each axis with the name of its new dim: {1: "seq"}, or by input, {"x": {1: "seq"}}."""
    fill: Mapping[str, int | float | bool | str] = field(default_factory=dict)
    """What to pad an input with. By default 0, or the id that the model tests the input for."""
    truncate: bool = False
    """Cut inputs that are too long, instead of failing at run time."""
    inputs: tuple[str, ...] = ()
    """The inputs to pad. By default, all that have the axis."""
    masks: tuple[str, ...] = ()
    """The inputs that define the mask, if the graph does not show which they are."""
    allow_leaks: bool = False
    """Go on, with a warning, although an output changes with the padding."""

    def apply(self, model: Model, context: Context) -> Contract:
        lengths = select_axes(model, self.axes, self.inputs)
        names = [value.name for value in model.graph.inputs]
        fill, masks = select_with(self.fill, names, "input"), select(self.masks, names, "input")
        for name in (*fill, *masks):
            if not any(name in dict(length.axes) for length in lengths):
                raise UsageError(f"the input {name!r} is not one of those that are padded")
            _filler(find_input(model, name), fill.get(name))
        require_opset(model, context, 11, "Pad has to take its sizes at run time")
        with context.tentatively():
            # Inside, the model keeps its frozen sizes, so all that it computes from them is fixed.
            context.run(InlineFunctions(), FoldConstants(), EliminateNoOps(), EliminateDeadNodes())
            propagation = Propagation(model, FrozenFacts(model, context), None, lengths)
            if obstacles := propagation.follow_all():
                context.warn(f"{obstacles[0]}, so outputs that depend on it may keep their padding")
            layouts = {o.name: _sliceable(o, propagation) for o in model.graph.outputs}
            planned = (Padding.plan(model, length, fill, masks) for length in lengths)
            paddings = [self._tested(model, context, p, propagation, fill) for p in planned]
        for padding in paddings:
            fillers = (
                f"{key} with {padding.fill.get(key, 0)!r}" for key in dict(padding.length.axes)
            )
            context.note(f"padded to {padding.length.frozen}: {', '.join(fillers)}")
        self._pad(model, paddings, layouts)
        model.refresh_annotations()  # A stale one may hold a name that now means the new dim.
        frozen = {length.name: length.frozen for length in lengths}
        shorter = [frozen | {p.length.name: n} for p in paddings for n in p.shorter_sizes]
        return ByFrozenModel(paddings, layouts, [frozen, *shorter])

    def _tested(
        self,
        model: Model,
        context: Context,
        padding: Padding,
        propagation: Propagation,
        fill: Mapping[str, object],
    ) -> Padding:
        """`padding` with the fillers that do not leak. Raises `PassError` if all do."""
        runtime, outputs = context.runtime.reference, model.graph.outputs
        layouts = {output.name: propagation.layouts(output.value) for output in outputs}
        tolerance = NO_LEAK if context.tolerance == Tolerance() else context.tolerance
        try:
            feeds = frozen_feeds(Runner(model, runtime), context.feeds[:1], [padding])[0]
            test = LeakTest(model, padding, layouts, runtime, tolerance)
            padding, leaks = test.best(feeds, fill, propagation.frozen_lengths)
        except RunError as error:
            context.warn(f"the model does not run here, so leaks were not tested for: {error}")
            return padding
        found = "; ".join(
            f"output {output.name!r} changes with the padding{_cause(output, propagation)}"
            for output in outputs
            if output.name in leaks
        )
        if leaks and not self.allow_leaks:
            drop = "Drop such outputs with prune_outputs. " if len(leaks) < len(outputs) else ""
            raise PassError(
                f"cannot pad {padding.length.name!r}: {found}. {drop}If an input is a mask, "
                "name it with masks and fill. Or accept the leak with allow_leaks."
            )
        if leaks:
            context.warn(found)
        return padding

    def _pad(
        self, model: Model, paddings: Sequence[Padding], layouts: Mapping[str, Layouts]
    ) -> None:
        b, kinds = Builder(model), [output.value.type for output in model.graph.outputs]
        for padding in paddings:
            padding.length.declare(model)
            for value, axis in padding.length.values(model):
                uses = value.uses
                value.replace_uses(_padded(b, value, axis, padding), uses)
        lengths = {padding.length.name: padding.length for padding in paddings}
        outputs = list(model.graph.outputs)
        for slot, output in enumerate(outputs):
            value, sizes = output.value, [layout.frozen for layout in layouts[output.name]]
            for axis, layout in enumerate(layouts[output.name]):
                if layout.lengths:
                    end = _computed(model, layout.dim, lengths[min(layout.lengths)], output.name)
                    value = b.Slice(value, [0], end, [axis])
                    sizes[axis] = (
                        dims.minimum(layout.dim, sizes[axis]) if self.truncate else layout.dim
                    )
            if value is not output.value and isinstance(kind := kinds[slot], TensorType):
                declared = TensorType(kind.dtype, tuple(sizes)).to_proto()
                outputs[slot] = replace(output, value=value, declared=declared)
        model.graph.set_outputs(outputs)
        if not self.truncate:
            for length in lengths.values():
                guard_length(model, length, length.frozen, equal=True)


def _sliceable(output: Output, propagation: Propagation) -> Layouts:
    """The output's layouts. An axis whose frozen size is not known keeps its padding."""
    layouts = propagation.layouts(output.value)
    if not all(layout.shrinks_from_the_end and len(layout.lengths) < 2 for layout in layouts):
        raise PassError(
            f"output {output.name!r} interleaves the axis with another, so no Slice fits"
        )
    return tuple(
        own if isinstance(own.frozen, int) else Layout.fixed(own.frozen) for own in layouts
    )


def _cause(output: Output, propagation: Propagation) -> str:
    """Which node lets the padding in: the last that ends the axis, or else the first to mix it."""
    mixers = propagation.mixers
    ordered = mixers if output.value in propagation.dynamic else reversed(mixers)
    node = next((node for node in ordered if output.value in dependents([node])), None)
    return f", because {node} reads along the axis" if node else ""


def _filler(value: Value, fill: object) -> Array:
    if value.dtype is DType.STRING:
        return np.array("" if fill is None else str(fill), object)
    try:
        with np.errstate(all="raise"):
            array = np.array(fill or 0, value.dtype.numpy)
        if not isinstance(fill, str) and (value.dtype.is_float or array == (fill or 0)):
            return array
    except (ValueError, ArithmeticError):
        pass
    raise UsageError(
        f"the input {value.name!r} is {value.dtype}, so it cannot be padded with {fill!r}"
    )


def _padded(b: Builder, value: Value, axis: int, padding: Padding) -> Value:
    rank, fill = value.rank or 0, _filler(value, padding.fill.get(value.name))
    length, frozen = b.Gather(b.Shape(value), [axis]), padding.length.frozen
    if value.dtype is DType.STRING:  # onnxruntime has no Pad for these.
        sizes = b.Where(np.arange(rank) == axis, frozen, b.Shape(value))
        return b.Slice(b.Concat(value, b.Expand(fill, sizes), axis=axis), [0], [frozen], [axis])
    pads = b.Where(np.arange(2 * rank) == rank + axis, b.Sub(frozen, length), 0)
    if value.dtype.is_float or value.dtype in (DType.INT32, DType.INT64):
        return b.Pad(value, pads, fill)
    return b.Cast(b.Pad(b.Cast(value, to=DType.INT64), pads, fill.astype(np.int64)), to=value.dtype)


def _computed(model: Model, dim: Dim, new: NewDim, output: str) -> Value:
    """`dim` at run time. After strides and windows it rises by the same steps in each period."""
    b, frozen, (holder, axis) = Builder(model), new.frozen, new.values(model)[0]
    length = b.Gather(b.Shape(holder), [axis])
    if dim == new.symbol:
        return length
    sizes = [dims.evaluate(dim, {new.name: n}) for n in range(min(frozen, _SAMPLES) + 1)]
    if not all(isinstance(size, int) for size in sizes):
        raise PassError(f"cannot tell how long output {output!r} is for a shorter input")
    table = np.array(sizes, np.int64)
    if frozen <= _SAMPLES:
        return b.Gather(np.maximum(table, 0), _at_most(b, length, frozen))
    for period in range(1, _SAMPLES // 2):
        rises = table[period:] - table[:-period]
        if (rises == rises[0]).all():
            whole = b.Mul(b.Div(length, period), int(rises[0]))
            size = b.Add(whole, b.Gather(table[:period], b.Mod(length, period)))
            return b.Where(b.Less(size, 0), 0, size)
    raise PassError(f"cannot tell how long output {output!r} is for a shorter input")


def _at_most(b: Builder, size: Value, limit: int) -> Value:
    return b.Where(b.Greater(size, limit), limit, size)
