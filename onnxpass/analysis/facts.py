"""What is known about a value, and the view of a node that an inference rule gets."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from onnxpass import dims
from onnxpass.dims import Dim
from onnxpass.ir.graph import Node
from onnxpass.ir.tensors import Array, Tensor
from onnxpass.ir.types import DType, Shape, TensorType, Type

MAX_ELEMENTS = 64
"""The contents of larger tensors are not followed."""

TRACKED_DTYPES = frozenset({DType.INT64, DType.INT32, DType.BOOL})


class NotKnown(Exception):
    """A rule asked for a fact that is missing. Inference goes on with what onnx can tell."""


@dataclass(slots=True)
class Facts:
    """What holds for a value on every valid input."""

    type: Type | None = None
    contents: Array | None = None
    """An object array of dims, for a small integer or bool tensor."""
    tensor: Tensor | None = None

    @classmethod
    def of(cls, dtype: DType, shape: Iterable[Dim] | None) -> Facts:
        """A tensor of this type."""
        return cls(TensorType(dtype, None if shape is None else tuple(map(dims.as_size, shape))))

    @classmethod
    def holding(cls, dtype: DType, contents: Any) -> Facts:
        """A tensor with these dims as its contents."""
        array = np.asarray(contents, object)
        return cls(TensorType(dtype, array.shape), array if array.size <= MAX_ELEMENTS else None)

    @classmethod
    def of_constant(cls, tensor: Tensor) -> Facts:
        """A constant."""
        tracked = tensor.dtype in TRACKED_DTYPES and tensor.size <= MAX_ELEMENTS
        contents = tensor.array.astype(np.int64).astype(object) if tracked else None
        return cls(tensor.type, contents, tensor)

    def equals(self, other: Facts) -> bool:
        """Whether the two say the same."""
        if self.type != other.type or self.tensor is not other.tensor:
            return False
        if self.contents is None or other.contents is None:
            return self.contents is other.contents
        return list(self.contents.flat) == list(other.contents.flat)

    @property
    def dtype(self) -> DType:
        """The element type, or `DType.UNDEFINED`."""
        return self.type.dtype if isinstance(self.type, TensorType) else DType.UNDEFINED

    @property
    def known_shape(self) -> Shape | None:
        """The dims, if the rank is known."""
        return self.type.shape if isinstance(self.type, TensorType) else None

    @property
    def shape(self) -> Shape:
        """The dims. Raises `NotKnown` if the rank is not known."""
        shape = self.known_shape
        if shape is None:
            raise NotKnown
        return shape


@dataclass(slots=True)
class Site:
    """A node with the facts of its inputs. In a function, its attributes are the call's."""

    node: Node
    inputs: Sequence[Facts]
    attributes: Mapping[str, Any]
    key: str
    """Tells this node's anonymous dims from all others."""

    def fresh(self, axis: int, output: int = 0) -> Dim:
        """A size about which nothing is known."""
        return dims.anonymous(f"{self.key}.{output}.{axis}")

    def filled(self, shape: Iterable[Dim | None], output: int = 0) -> list[Dim]:
        """`shape` with a fresh size for each None."""
        return [self.fresh(axis, output) if dim is None else dim for axis, dim in enumerate(shape)]

    def attribute(self, name: str, default: Any = None) -> Any:
        """An attribute, or its schema's default, or `default`."""
        known = self.node.signature
        return self.attributes.get(name, known.defaults.get(name, default) if known else default)

    def operand(self, name: str) -> Facts | None:
        """The input that the schema calls `name`, unless it is omitted."""
        known = self.node.signature
        if known is None or name not in known.input_names[: len(self.inputs)]:
            return None
        facts = self.inputs[known.input_names.index(name)]
        return None if facts is OMITTED else facts

    def dims(self, name: str, default: Sequence[Dim] = ()) -> list[Dim]:
        """A list of integers held by an attribute or an input. Raises `NotKnown`."""
        if name in self.attributes:
            return list(self.attributes[name])
        facts = self.operand(name)
        if facts is None:
            return list(default)
        if facts.contents is None:
            raise NotKnown
        return list(facts.contents.flat)

    def ints(self, name: str, default: Sequence[int] = ()) -> list[int]:
        """As `dims`, for a setting that must be constant."""
        return plain_ints(self.dims(name, default))


OMITTED = Facts()

InferenceRule: TypeAlias = Callable[[Site], Facts | Sequence[Facts]]
RULES: dict[tuple[str, str], InferenceRule] = {}


def infers(*op_types: str, domain: str = "") -> Callable[[InferenceRule], InferenceRule]:
    """Register a function from a `Site` to the `Facts` of its output, or of each output.

    The function raises `NotKnown` where it cannot tell. Any other exception reaches the caller.
    """

    def register(function: InferenceRule) -> InferenceRule:
        RULES.update({(domain, op_type): function for op_type in op_types})
        return function

    return register


def infers_if_valid(*op_types: str, domain: str = "") -> Callable[[InferenceRule], InferenceRule]:
    """As `infers`, for a function that may trip over a node which is not valid.

    Models do hold such nodes, in branches that are never taken. Nothing is known of their results.
    """

    def register(function: InferenceRule) -> InferenceRule:
        @functools.wraps(function)
        def guarded(site: Site) -> Facts | Sequence[Facts]:
            try:
                return function(site)
            except (LookupError, ValueError, ArithmeticError) as error:
                raise NotKnown from error

        infers(*op_types, domain=domain)(guarded)
        return function

    return register


def plain_ints(values: Iterable[Dim]) -> list[int]:
    """`values`, if all are numbers. Raises `NotKnown`."""
    items = list(values)
    numbers = [item for item in items if isinstance(item, int)]
    if len(numbers) != len(items):
        raise NotKnown
    return numbers


def axis_of(axis: int, rank: int) -> int:
    """An axis counted from the front. Raises `NotKnown` if there is no such axis."""
    if not -rank <= axis < rank:
        raise NotKnown
    return axis % rank


def agreed(candidates: Iterable[Dim]) -> Dim:
    """The most telling of some dims that an op requires to be equal."""
    return min(candidates, key=lambda dim: (not isinstance(dim, int), not dims.is_named(dim)))


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    """The shape that these broadcast to."""
    result = shapes[0]
    for shape in shapes[1:]:
        if shape != result:
            extra = len(shape) - len(result)
            result = tuple(map(dims.broadcast, (1,) * extra + result, (1,) * -extra + shape))
    return result
