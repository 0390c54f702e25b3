"""Accepting shorter inputs by padding them inside the model."""

from __future__ import annotations

from collections.abc import Mapping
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
    TensorType,
    UsageError,
    Value,
    dims,
)
from onnxpass_passes.common.lookup import dependents, find_input
from onnxpass_passes.common.opsets import require_opset
from onnxpass_passes.edit.dynamic.contract import ByFrozenModel
from onnxpass_passes.edit.dynamic.flow import Flow, Marks
from onnxpass_passes.edit.dynamic.guards import guard_lengths
from onnxpass_passes.edit.dynamic.marks import thawed_shape
from onnxpass_passes.edit.dynamic.padding import LeakTest, Padding, plan_padding
from onnxpass_passes.edit.dynamic.selection import select_axes
from onnxpass_passes.edit.dynamic.thaw import declare_dim, settle_shapes

_SAMPLES = 4096


@dataclass(frozen=True)
class PadDynamic(Edit):
    """Accept inputs shorter than a fixed size: pad them, and slice the outputs back.

    The result is the original's on padded input, and costs as much. An output that changes with
    what the padding holds is refused. A length baked into a number, as in `sum / 100`, cannot be
    seen by that test: the result still divides by 100.
    """

    keeps_types = True

    axes: Mapping[int, str]
    """The axes to open, each with the name of its new dim."""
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
        select_axes(model, self.axes, self.inputs)
        require_opset(model, context, 11, "Pad has to take its sizes at run time")
        chosen = select_axes(model, self.axes, self.inputs)
        for name in (*self.fill, *self.masks):
            value = find_input(model, name)
            if not any(value in axes for axes in chosen.values()):
                raise UsageError(f"the input {name!r} is not one of those that are padded")
            _filler(value, self.fill.get(name))
        paddings = [self._plan(model, context, name, axes) for name, axes in chosen.items()]
        for padding in paddings:
            self._pad(model, padding)
        return ByFrozenModel(paddings)

    def _plan(
        self, model: Model, context: Context, name: str, axes: Mapping[Value, int]
    ) -> Padding:
        with context.tentatively():
            settle_shapes(context)
            flow = Flow(model.graph, axes, name, is_batch=False)
            outputs = {o.name: _sliceable(o, flow) for o in model.graph.outputs}
            padding = plan_padding(name, axes, outputs, self.fill, self.masks)
            try:
                padding, leaks = LeakTest(model, context, padding).best(self.fill)
            except RunError as error:
                leaks = []
                context.warn(f"the model does not run here, so leaks were not tested for: {error}")
            causes = {o.name: _cause(o, flow) for o in model.graph.outputs if o.name in leaks}
        for obstacle in flow.obstacles[:1]:
            context.warn(f"{obstacle}, so outputs that depend on it may keep their padding")
        if causes:
            found = "; ".join(
                f"output {n!r} changes with the padding{c}" for n, c in causes.items()
            )
            if not self.allow_leaks:
                raise PassError(
                    f"cannot pad {name!r}: {found}. Drop such outputs with prune_outputs, name "
                    "the mask with masks and fill, or accept it with allow_leaks."
                )
            context.warn(found)
        fillers = ", ".join(f"{key} with {padding.fill.get(key, 0)!r}" for key in padding.axes)
        context.note(f"padded to {padding.frozen}: {fillers}")
        return padding

    def _pad(self, model: Model, padding: Padding) -> None:
        b = Builder(model)
        axes = {find_input(model, name): axis for name, axis in padding.axes.items()}
        stated = [output.type for output in model.graph.outputs]
        for value, axis in axes.items():
            uses = value.uses
            declare_dim(value, axis, padding.name)
            value.replace_uses(_padded(b, value, axis, padding), uses)
        first, axis = next(iter(axes.items()))
        length = b.Gather(b.Shape(first), [axis])
        outputs = []
        for output, kind in zip(model.graph.outputs, stated, strict=True):
            value, marks = output.value, padding.outputs[output.name]
            for mark in marks:
                end = _computed(b, mark.size.dim * mark.inner, padding, length, output.name)
                value = b.Slice(value, [0], end, [mark.axis])
            if marks and isinstance(kind, TensorType):
                shape = output.value.shape or kind.shape or ()
                sizes = list(thawed_shape(shape, marks))
                for mark in marks if self.truncate else ():
                    sizes[mark.axis] = dims.minimum(sizes[mark.axis], shape[mark.axis])
                output = replace(output, declared=TensorType(kind.dtype, tuple(sizes)).to_proto())
            outputs.append(replace(output, value=value))
        model.graph.set_outputs(outputs)
        if not self.truncate:
            guard_lengths(axes, padding.name, padding.frozen, equal=True)


def _sliceable(output: Output, flow: Flow) -> Marks:
    marks, shape = flow.marks.get(output.value, ()), output.value.shape or ()
    if not all(mark.is_outermost(shape) and isinstance(mark.inner, int) for mark in marks):
        raise PassError(
            f"output {output.name!r} interleaves the axis with another, so no Slice fits"
        )
    return marks


def _cause(output: Output, flow: Flow) -> str:
    """Which node lets the padding in: the last that ends the axis, or else the first to mix it."""
    mixers = flow.mixers if output.value in flow.marks else reversed(flow.mixers)
    node = next((node for node in mixers if output.value in dependents([node])), None)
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
    length = b.Gather(b.Shape(value), [axis])
    if value.dtype is DType.STRING:  # onnxruntime has no Pad for these.
        sizes = b.Where(np.arange(rank) == axis, padding.frozen, b.Shape(value))
        return b.Slice(
            b.Concat(value, b.Expand(fill, sizes), axis=axis), [0], [padding.frozen], [axis]
        )
    pads = b.Where(np.arange(2 * rank) == rank + axis, b.Sub(padding.frozen, length), 0)
    if value.dtype.is_float or value.dtype in (DType.INT32, DType.INT64):
        return b.Pad(value, pads, fill)
    return b.Cast(b.Pad(b.Cast(value, to=DType.INT64), pads, fill.astype(np.int64)), to=value.dtype)


def _computed(b: Builder, dim: Dim, padding: Padding, length: Value, output: str) -> Value:
    """`dim` at run time. After strides and windows it rises by the same steps in each period."""
    if dim == dims.symbol(padding.name):
        return length
    sizes = [
        dims.evaluate(dim, {padding.name: n}) for n in range(min(padding.frozen, _SAMPLES) + 1)
    ]
    if not all(isinstance(size, int) for size in sizes):
        raise PassError(f"cannot tell how long output {output!r} is for a shorter input")
    table = np.array(sizes, np.int64)
    if padding.frozen <= _SAMPLES:
        return b.Gather(np.maximum(table, 0), _at_most(b, length, padding.frozen))
    for period in range(1, _SAMPLES // 2):
        rises = table[period:] - table[:-period]
        if (rises == rises[0]).all():
            whole = b.Mul(b.Div(length, period), int(rises[0]))
            size = b.Add(whole, b.Gather(table[:period], b.Mod(length, period)))
            return b.Where(b.Less(size, 0), 0, size)
    raise PassError(f"cannot tell how long output {output!r} is for a shorter input")


def _at_most(b: Builder, size: Value, limit: int) -> Value:
    return b.Where(b.Greater(size, limit), limit, size)
