"""A builder for ops as users write them: each is checked, and means the same at every opset."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import onnx

from onnxpass import Array, Builder, DType, Model, Node, Tensor, TensorType, UsageError, Value, ops
from onnxpass.ops import Trait
from onnxpass_passes.common.interface import parse_type

Operand: TypeAlias = Any
"""A `Value`, a tuple of an op's several results, or plain data: number, text, None or list."""

MAX_RESULTS = 1024
ML_DOMAIN = "ai.onnx.ml"

_SINGLE_AXIS_SOFTMAX = 13
NEGATIVE_AXES = 11
"""The first opset in which axes and indices may count from the end."""


class Emitter(Builder):
    """Raises `UsageError` for a node that is not valid, or not at this opset."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.model = model

    def node(
        self,
        op_type: str,
        /,
        *inputs: Any,
        outputs: int | None = None,
        domain: str = "",
        name: str = "",
        **settings: Any,
    ) -> Node:
        """Add a node as `Builder.node` does. A custom op also takes `types`, of its results."""
        if not isinstance(domain, str) or not isinstance(name, str):
            raise UsageError("name and domain take text")
        types = []
        if self.is_custom(op_type, domain):
            types = _parse_types(settings.pop("types", []))
            if types and outputs not in (None, len(types)):
                raise UsageError(f"{op_type} has {outputs} outputs, and {len(types)} types")
            outputs = len(types) or outputs
        elif not domain:
            settings = self._standard_settings(op_type, inputs, settings)
            if op_type == "Split" and isinstance(settings.get("split"), list):
                outputs = outputs or len(settings["split"])
            outputs = outputs or settings.get("num_outputs")
            if _is_softmax(op_type) and self._would_flatten(inputs, settings["axis"]):
                return self._softmax_by_transposing(op_type, inputs[0], settings["axis"])
        if outputs is not None and (type(outputs) is not int or not 0 < outputs <= MAX_RESULTS):
            raise UsageError(f"outputs takes a number from 1 to {MAX_RESULTS}")
        made = super().node(op_type, *inputs, outputs=outputs, domain=domain, name=name, **settings)
        if domain == ML_DOMAIN and made.signature is None:
            raise UsageError(f"{ML_DOMAIN} has no op {op_type!r}")
        for result, kind in zip(made.results, types, strict=False):
            result.declare(kind)
        if problem := ops.fault(made):
            given = " and ".join(str(value.type) for value in made.operands)
            raise UsageError(f"{op_type} cannot take {given or 'this'}: {problem}")
        return made

    def is_custom(self, op_type: str, domain: str) -> bool:
        """Whether onnx has no schema for this op."""
        return domain not in ("", ML_DOMAIN) and not onnx.defs.has(op_type, domain)

    def tensor(self, operand: Operand, dtype: DType | None = None) -> Value:
        """`operand` as a tensor. Plain data gets `dtype`, or else the one that it suggests."""
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, tuple):
            raise UsageError(f"the op has {len(operand)} results. Pick one, as in [0].")
        return self.constant(as_array(operand, dtype))

    def cast(self, operand: Operand, dtype: DType) -> Value:
        """`operand` as a tensor of this dtype."""
        value = self.tensor(operand, dtype)
        return value if value.dtype is dtype else self.Cast(value, to=dtype)

    def _standard_settings(
        self, op_type: str, inputs: tuple[Any, ...], settings: dict[str, Any]
    ) -> dict[str, Any]:
        settings = with_implied_settings(op_type, settings)
        if "value" in settings and op_type in ("Constant", "ConstantOfShape"):
            array = self._data(settings["value"])
            settings["value"] = Tensor(array if op_type == "Constant" else array.reshape(-1))
        if self.opset < NEGATIVE_AXES and op_type != "OneHot" and inputs:
            for key in settings.keys() & {"axis", "axes"}:
                settings[key] = _from_the_front(op_type, inputs[0], settings[key])
        return settings

    def _data(self, operand: Operand) -> Array:
        array = self.tensor(operand).array
        if array is None:
            raise UsageError("value must be a constant")
        return array

    def _would_flatten(self, inputs: tuple[Any, ...], axis: Any) -> bool:
        """Before opset 13, a Softmax runs over its axis and all the later ones together."""
        if self.opset >= _SINGLE_AXIS_SOFTMAX or len(inputs) != 1 or axis == -1:
            return False
        rank = inputs[0].rank if isinstance(inputs[0], Value) else None
        if rank is None or type(axis) is not int or not -rank <= axis < rank:
            raise UsageError(f"axis {axis!r} is not known to be an axis of the tensor")
        return axis != rank - 1

    def _softmax_by_transposing(self, op_type: str, x: Value, axis: int) -> Node:
        assert x.rank is not None
        swap = list(range(x.rank))
        swap[axis], swap[-1] = swap[-1], swap[axis]
        return self.node("Transpose", self.op(op_type, self.Transpose(x, perm=swap)), perm=swap)


def with_implied_settings(op_type: str, given: dict[str, Any]) -> dict[str, Any]:
    """The settings of a standard op as ONNX has them, from the shorter forms of the language."""
    settings = {key: item for key, item in given.items() if item is not None}
    if _is_softmax(op_type) or op_type in ("ArgMax", "ArgMin"):
        settings.setdefault("axis", -1)
    for key, item in settings.items():
        if key in ("to", "dtype", "output_dtype") and isinstance(item, str):
            settings[key] = DType.of(item)
        elif key == "axes" and isinstance(item, int):
            settings[key] = [item]
    return settings


def _is_softmax(op_type: str) -> bool:
    return op_type in ops.named(Trait.SOFTMAX)


def as_array(data: Operand, dtype: DType | None = None) -> Array:
    """Plain data as an array. Floats are float32 and integers int64, unless `dtype` is given."""
    try:
        array = np.array(data)
        natural = {"b": np.bool_, "i": np.int64, "f": np.float32, "U": object}[array.dtype.kind]
        if dtype and (dtype is DType.STRING) != (array.dtype.kind == "U"):
            raise ValueError
        with np.errstate(all="raise", under="ignore"):
            return np.array(data, dtype.numpy if dtype else natural if array.size else np.int64)
    except (KeyError, ValueError, TypeError, ArithmeticError):
        wanted = f"a tensor of {dtype}" if dtype else "a tensor"
        raise UsageError(f"{data!r:.60} cannot be {wanted}") from None


def _parse_types(given: Operand) -> list[TensorType]:
    texts = given if isinstance(given, list) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise UsageError('types takes one for each result, as in ["float32[batch, 3]"]')
    return [parse_type(text) for text in texts]


def _from_the_front(op_type: str, operand: Operand, axes: Any) -> Any:
    listed = axes if isinstance(axes, list) else [axes]
    if not all(isinstance(axis, int) for axis in listed) or min(listed, default=0) >= 0:
        return axes
    rank = operand.rank if isinstance(operand, Value) else None
    if rank is None:
        raise UsageError(f"a negative axis needs opset {NEGATIVE_AXES} if the rank is not known")
    if op_type == "Unsqueeze":
        rank += len(listed)
    if min(listed) < -rank:
        raise UsageError(f"there is no axis {min(listed)} among {rank}")
    positive = [axis + rank if axis < 0 else axis for axis in listed]
    return positive if isinstance(axes, list) else positive[0]
