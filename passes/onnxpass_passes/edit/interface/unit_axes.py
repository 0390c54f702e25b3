"""Adding and dropping axes of size 1 at the boundary."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import onnx

from onnxpass import (
    Array,
    Builder,
    Case,
    Context,
    Contract,
    Edit,
    Feeds,
    Model,
    Outputs,
    PassError,
    Tensor,
    TensorType,
    Trial,
    UsageError,
    did_you_mean,
)
from onnxpass_passes.common.interface import replace_output


@dataclass(frozen=True)
class _UnitAxis(Edit):
    keeps_types = True
    adds: ClassVar[bool]

    axes: Mapping[str, int]
    """The axis, by the name of an input or output."""

    def apply(self, model: Model, context: Context) -> Contract:
        b, places = Builder(model), {}
        inputs = {value.name: value for value in model.graph.inputs}
        outputs = {output.name: output for output in model.graph.outputs}
        for name, given in self.axes.items():
            if name not in inputs | outputs:
                hint = did_you_mean(name, inputs | outputs)
                raise UsageError(f"the model has no input or output {name!r}.{hint}")
            port = inputs.get(name) or outputs[name]
            axis = places[name] = self._axis(name, port.type, given, is_input=name in inputs)
            assert port.type is not None
            declared = self._restated(port.declared or port.type.to_proto(), axis)
            outward, inward = ("Unsqueeze", "Squeeze") if self.adds else ("Squeeze", "Unsqueeze")
            if value := inputs.get(name):
                uses, value.declared = value.uses, declared
                if isinstance(value.initializer, Tensor):
                    value.initializer = Tensor(_moved(value.initializer.array, axis, self.adds))
                value.replace_uses(b.op(inward, value, axes=[axis]), uses)
            if name in outputs:
                current = next(o.value for o in model.graph.outputs if o.name == name)
                result = value or b.op(outward, current, axes=[axis])
                replace_output(model, name, value=result, declared=declared)
        return _Moved(places, self.adds)

    def _axis(self, name: str, kind: object, axis: int, *, is_input: bool) -> int:
        if not isinstance(kind, TensorType) or kind.shape is None:
            raise PassError(f"{name!r} is {kind}, not a tensor of known rank")
        rank = len(kind.shape) + self.adds
        if not -rank <= axis < rank:
            raise UsageError(f"{name!r} is {kind}, for which there is no axis {axis}")
        size = 1 if self.adds else kind.shape[axis]
        # A dynamic input can be given a size of 1, but nothing holds a dynamic output to it.
        if size != 1 and (isinstance(size, int) or not is_input):
            raise PassError(
                f"axis {axis} of {name!r} is not 1: it is {kind}. Fix it with set_shape."
            )
        return axis % rank

    def _restated(self, declared: onnx.TypeProto, axis: int) -> onnx.TypeProto:
        changed = copy.deepcopy(declared)
        if self.adds:
            changed.tensor_type.shape.dim.insert(axis, onnx.TensorShapeProto.Dimension(dim_value=1))
        else:
            del changed.tensor_type.shape.dim[axis]
        return changed


@dataclass(frozen=True)
class AddAxis(_UnitAxis):
    """Give inputs or outputs a further axis of size 1."""

    adds = True


@dataclass(frozen=True)
class DropAxis(_UnitAxis):
    """Take an axis of size 1 from inputs or outputs."""

    adds = False


@dataclass(frozen=True)
class _Moved(Contract):
    axes: Mapping[str, int]
    adds: bool

    def cases(self, trial: Trial) -> Iterator[Case]:
        given = [*trial.given, *(self._all(f, self.adds) for f in trial.given if self._can_move(f))]
        ports = (port for port in trial.before.inputs if port.name in self.axes and not self.adds)
        ones = {str(getattr(port.type, "shape", ())[self.axes[port.name]]): 1 for port in ports}
        for feeds in trial.after.usable_feeds(given, ones):
            expected = trial.before.run(self._all(feeds, not self.adds))
            yield Case(feeds, self._all(expected, self.adds))

    def _can_move(self, feeds: Feeds) -> bool:
        shapes = (
            (np.shape(feeds[name]), axis) for name, axis in self.axes.items() if name in feeds
        )
        return all(
            len(s) >= axis if self.adds else s[axis : axis + 1] == (1,) for s, axis in shapes
        )

    def _all(self, arrays: Feeds, adds: bool) -> Outputs:
        return {
            k: _moved(v, self.axes[k], adds) if k in self.axes else v for k, v in arrays.items()
        }


def _moved(array: Array, axis: int, adds: bool) -> Array:
    return np.expand_dims(array, axis) if adds else np.squeeze(array, axis)
