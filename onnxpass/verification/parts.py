"""Cutting the nodes behind some values out of a model, so that they can be run by themselves."""

from __future__ import annotations

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxpass import dims, ops
from onnxpass.dims import Dim
from onnxpass.errors import RunError
from onnxpass.excerpts import excerpt
from onnxpass.ir.builder import Builder
from onnxpass.ir.graph import Node, Value, remove_if_unused
from onnxpass.ir.order import postorder
from onnxpass.ir.types import DType, TensorType, Type, type_from_proto
from onnxpass.model import Model
from onnxpass.runtime.feeds import Feeds
from onnxpass.runtime.runner import Runner

# For the sizes that no feeds tell: the first one, and how much larger each next one is.
_SIZE_GUESSES = ((2, 1), (3, 0), (1, 0), (32, 0), (64, 0))


@dataclass(frozen=True)
class Part:
    """Nodes of one state of a model, from any of its scopes, and the values at their two ends."""

    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]

    @classmethod
    def behind(cls, outputs: Sequence[Value], is_given: Callable[[Value], bool]) -> Part:
        """All that computes `outputs` from constants, inputs and the values that are given."""

        def needs(value: Value) -> list[Value]:
            if start := _first_value(value):
                return [start]
            return value.producer.dependencies if value.producer and not is_given(value) else []

        values = list(postorder(outputs, needs))
        nodes = dict.fromkeys(v.producer for v in values if v.producer and not is_given(v))
        results = {value for node in nodes for value in node.results}
        inputs = [v for v in values if v not in results and v.constant is None]
        return cls(list(nodes), inputs, list(outputs))

    def to_model(self, outputs: Sequence[Value], inputs: Mapping[str, Type | None]) -> Model:
        """A model of these nodes, whose random numbers are the same in every run.

        Args:
            outputs: They become "out0", "out1" and so on.
            inputs: Its inputs by name. Those that the part does not have stay unused.
        """
        starts = {v: start for v in self.inputs if (start := _first_value(v))}
        wanted = [*outputs, *starts.values()]
        model = excerpt(self.nodes, wanted, self.inputs)
        graph = model.graph
        for index, (value, copy) in enumerate(zip(self.inputs, graph.inputs, strict=True)):
            if value in starts:
                copy.replace_uses(graph.outputs[wanted.index(starts[value])].value)
                copy.name = f"unused {index}"
            else:
                copy.name, copy.initializer = _label(value), value.initializer
        own = {value.name: value for value in graph.inputs}
        graph.set_outputs(graph.outputs[: len(outputs)])
        graph.set_inputs([own.get(name) or graph.add_input(name) for name in inputs])
        for value in graph.inputs:
            value.declare(inputs[value.name])
        nodes = (node for scope in graph.scopes() for node in scope.unordered_nodes)
        for node in [node for node in nodes if ops.has(node, ops.Trait.RANDOM)]:
            _make_repeatable(node)
        return model

    @property
    def can_be_fed(self) -> bool:
        """Whether the inputs have names of their own, and the model as it is now computes them."""
        is_present = all(value.alive for value in self.inputs if not value.is_input)
        return is_present and len(set(map(_label, self.inputs))) == len(self.inputs)

    def input_types(self) -> dict[str, Type | None]:
        """The types to generate the inputs by, which for a custom op's results are guesses."""
        return {
            _label(value): _likely_type(value) for value in self.inputs if not _first_value(value)
        }


class PartFeeds:
    """Feeds for the inputs of a part, whose sizes are related as inference says they are."""

    def __init__(self, types: Mapping[str, Type | None]) -> None:
        self._shapes = {
            k: t.shape for k, t in types.items() if isinstance(t, TensorType) and t.shape
        }
        found = (dim for shape in self._shapes.values() for dim in shape)
        dynamic = dict.fromkeys(dim for dim in found if not isinstance(dim, int))
        self._names: dict[Dim, str] = {dim: f"size {i}" for i, dim in enumerate(dynamic)}
        self.types = {name: self._with_names(kind) for name, kind in types.items()}
        """The same types, with a name of its own for each dynamic dim."""

    def for_runner(self, runner: Runner, real: Sequence[Feeds]) -> list[Feeds]:
        """Feeds that `runner` takes, with as much as possible from each of the `real` ones."""
        found: list[Feeds] = []
        for base in real or [{}]:
            known = {name: base[name] for name in self.types if name in base}
            found += itertools.islice(self._completed(runner, known), 1)
        with contextlib.suppress(RunError):
            found = found or runner.usable_feeds()
        return found

    def _with_names(self, kind: Type | None) -> Type | None:
        if not isinstance(kind, TensorType) or kind.shape is None:
            return kind
        return TensorType.of(kind.dtype, [self._names.get(dim, dim) for dim in kind.shape])

    def _completed(self, runner: Runner, known: Feeds) -> Iterator[Feeds]:
        is_whole = all(info.name in known or info.has_default for info in runner.inputs)
        for first, step in _SIZE_GUESSES[: 1 if is_whole else None]:
            with contextlib.suppress(RunError):
                made = (
                    {} if is_whole else runner.generator.generate(self._sizes(known, first, step))
                )
                runner.run({**made, **known})
                yield {**made, **known}

    def _sizes(self, known: Feeds, first: int, step: int) -> dict[str, int]:
        leaves = sorted({leaf for dim in self._names for leaf in dims.leaves(dim)}, key=str)
        chosen: dict[dims.Sym, Dim] = {leaf: first + step * i for i, leaf in enumerate(leaves)}
        for name in known.keys() & self._shapes.keys():
            pairs = zip(self._shapes[name], getattr(known[name], "shape", ()), strict=False)
            chosen.update((dim, size) for dim, size in pairs if isinstance(dim, dims.Sym))
        sizes = {name: dims.evaluate(dim, chosen) for dim, name in self._names.items()}
        return {name: max(size, 0) for name, size in sizes.items() if isinstance(size, int)}


def _label(value: Value) -> str:
    """The name of a part's input. Those of inner values need not be unique."""
    return value.name if value.is_input else f"{value.name} #{value.id}"


def _first_value(value: Value) -> Value | None:
    """For the state of a Loop or Scan, what it is in the first trip."""
    owner = value.graph.owner if value.is_input else None
    if owner is None:
        return None
    slot = value.graph.inputs.index(value)
    if owner.is_op("Loop"):
        return owner.input(slot) if slot else None
    is_state = owner.is_op("Scan") and slot < owner.input_count - owner.get("num_scan_inputs", 0)
    return owner.input(slot) if is_state else None


def _likely_type(value: Value) -> Type | None:
    """The inferred type, filled in from the stated one, and then from the node's first operand."""
    kind, node = value.type, value.producer
    if kind is not None and not isinstance(kind, TensorType):
        return kind
    guesses = [kind, type_from_proto(value.declared)]
    guesses += (
        [_likely_type(node.operands[0])] if node and node.operands and value.shape is None else []
    )
    tensors = [guess for guess in guesses if isinstance(guess, TensorType)]
    dtype = next((guess.dtype for guess in tensors if guess.dtype), DType.FLOAT32)
    return TensorType(dtype, next((t.shape for t in tensors if t.shape is not None), None))


def _make_repeatable(node: Node) -> None:
    """Put numbers that only look random in place of a uniform or normal draw."""
    if not node.op_type.startswith("Random") or node.graph.opsets[""] < 9:
        return
    b, old, number = Builder(node.graph), node.output, np.float32
    shape = b.Shape(node.operands[0]) if node.operands else b.constant(list(node.get("shape")))
    count = b.Reshape(b.ReduceProd(shape, keepdims=0), np.array([1]))
    places = b.Cast(b.NonZero(b.ConstantOfShape(count, value=[True])), to=DType.FLOAT32)
    phase = zlib.crc32(old.name.encode(errors="surrogateescape")) % 1000
    draws = b.Reshape(b.Sin(b.Add(b.Mul(places, number(12.9898)), number(phase))), shape)
    if "Uniform" in node.op_type:
        low, high = node.get("low"), node.get("high")
        spread, centre = 0.499 * (high - low), (low + high) / 2
    else:
        spread, centre = node.get("scale"), node.get("mean")
    draws = b.Add(b.Mul(draws, number(spread)), number(centre))
    old.replace_uses(b.Cast(draws, to=node.get("dtype") or old.dtype or DType.FLOAT32))
    remove_if_unused([old])
