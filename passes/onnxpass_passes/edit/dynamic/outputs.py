"""Where the new dims end up in the outputs, and stating that in their types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from onnxpass import Builder, Dim, Model, TensorType, dims
from onnxpass_passes.common.lookup import dependents
from onnxpass_passes.edit.dynamic.layouts import (
    Factor,
    Layout,
    Layouts,
    NotFollowedError,
    with_batch_alone,
)
from onnxpass_passes.edit.dynamic.limits import Limits
from onnxpass_passes.edit.dynamic.operands import OperandAdapter
from onnxpass_passes.edit.dynamic.propagation import Propagation
from onnxpass_passes.edit.dynamic.selection import NewDim, declared_dims
from onnxpass_passes.edit.dynamic.sizes import RuntimeSizes
from onnxpass_passes.edit.dynamic.targets import restate_reshape


@dataclass(frozen=True)
class Rewritten:
    """Where the new dims ended up, and what that rests on."""

    batch: NewDim | None
    lengths: Sequence[NewDim]
    limits: Limits
    outputs: Mapping[str, Layouts]
    """The layouts of each output, or in a Scan those of one row, if its rank is known."""
    row_axes: Mapping[str, int | None]
    """Where outputs have their rows, or None if on a new first axis. Those left out have none."""
    measuring: frozenset[str]
    """The outputs whose values are computed from a length as a number."""
    warnings: Sequence[str]

    @property
    def guessed(self) -> frozenset[str]:
        """The names of the lengths that rest on a guess."""
        return frozenset(name for guess in self.limits.guesses for name in guess.lengths)


def output_layouts(
    model: Model,
    propagation: Propagation,
    sizes: RuntimeSizes,
    adapter: OperandAdapter,
    batch: NewDim | None,
) -> dict[str, Layouts]:
    """The layouts of the outputs. One that is only made to the inputs' shape gets rows too.

    Rows that share an axis with something else are moved to a unit axis, if there is one.
    """
    graph, found = model.graph, {}
    shaped = dependents(value for value, _ in batch.values(model)) if batch else set()
    for slot, output in enumerate(graph.outputs):
        layouts = propagation.layouts(output.value)
        is_empty = any(layout.frozen == 0 for layout in layouts)
        if not is_empty and (parted := with_batch_alone(layouts)) != layouts:
            reshape = Builder(model).node("Flatten", output.value)
            restate_reshape(Builder(model), sizes, reshape, layouts, parted)
            graph.set_output(slot, replace(output, value=reshape.output))
            layouts = parted
        if any(layout.outside_batch != 1 for layout in layouts):
            raise NotFollowedError(output.value, "interleaves the size with another")
        lacks_rows = output.value in shaped and not any(layout.has_batch for layout in layouts)
        if lacks_rows and len(layouts) > 1 and batch and layouts[0] == Layout.fixed(batch.frozen):
            rows = Layout.of(Factor(batch.frozen, batch.symbol, is_batch=True))
            graph.set_output(slot, replace(output, value=adapter.adapt(output.value, {0: rows})))
            layouts = (rows, *layouts[1:])
        if layouts or propagation.frozen.shapes.get(output.value) is not None:
            found[output.name] = layouts
    return found


def declare_outputs(model: Model, rewritten: Rewritten, fixed: Mapping[str, int]) -> None:
    """State the outputs' dims as they were followed, which reads better than what is inferred.

    `fixed` has the sizes of the new dims that got a number.
    """
    for slot, output in enumerate(model.graph.outputs):
        kind, layouts = output.type, rewritten.outputs.get(output.name)
        if not isinstance(kind, TensorType) or layouts is None:
            continue
        place, batch = rewritten.row_axes.get(output.name, -1), rewritten.batch
        stated = declared_dims(output.declared)[1 if place is None else 0 :]
        sizes: list[Dim | str | None] = []
        for axis, layout in enumerate(layouts):
            dim = batch.symbol if batch and axis == place and not layout.has_batch else layout.dim
            dim = dims.evaluate(dim, fixed)
            own = stated[axis] if len(stated) == len(layouts) else None
            # A size that was dynamic before keeps its name.
            is_old = dim == layout.frozen and not isinstance(dim, int)
            sizes.append(own if is_old and isinstance(own, str) else dim)
        if batch and place is None:
            sizes.insert(0, dims.evaluate(batch.symbol, fixed))
        declared = TensorType.of(kind.dtype, sizes).to_proto()
        model.graph.set_output(slot, replace(output, declared=declared))
