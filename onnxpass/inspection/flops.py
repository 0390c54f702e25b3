"""An estimate of the arithmetic in one run. A multiply and an add count as two operations."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from onnxpass import dims, ops
from onnxpass.analysis.facts import NotKnown, plain_ints
from onnxpass.errors import UsageError, did_you_mean
from onnxpass.inspection.formatting import op_name
from onnxpass.ir.graph import Graph, Node, Value
from onnxpass.ir.types import Shape, TensorType, type_from_proto
from onnxpass.model import Model

# Like the ops that only move elements, these cost memory traffic and no arithmetic.
_ALSO_FREE = frozenset(
    """Cast CastLike ConcatFromSequence Constant ConstantOfShape Dropout EyeLike NonZero OneHot Pad
    Range ScatterElements ScatterND SequenceAt SequenceConstruct SequenceEmpty SequenceInsert
    SequenceLength Shape Size SplitToSequence Trilu""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Flops:
    """The operations of one run, at the input shapes in `shapes`."""

    total: int | None
    """None while some sizes are `missing`."""
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    missing: tuple[str, ...] = ()
    """The dims that need a size. An unnamed one is given as `input[axis]`."""
    by_op: Mapping[str, int] = field(default_factory=dict)
    uncounted: Mapping[str, int] = field(default_factory=dict)
    """Nodes left out, by op: custom ops, calls, loops, and what has no known shape."""


def estimate_flops(
    model: Model, sizes: Mapping[str, int], shapes: Mapping[str, Sequence[int]]
) -> Flops:
    """Count at these `sizes` of named dims and `shapes` of inputs. A batch is 1 by default."""
    inputs = _ranked_inputs(model)
    known = _given_sizes(inputs, sizes, shapes)
    missing: dict[dims.Dim, str] = {}
    for value, shape in inputs.items():
        for axis, dim in enumerate(shape):
            if isinstance(dim, int) or dim in known:
                continue
            if (axis == 0 and len(shape) != 1) or "batch" in str(dim).lower():
                known[dim] = 1
            else:
                missing[dim] = str(dim) if dims.is_named(dim) else f"{value.name}[{axis}]"
    if needed := tuple(name for dim, name in missing.items() if dim not in known):
        return Flops(None, missing=needed)
    fixed = {v: tuple(plain_ints(known.get(d, d) for d in shape)) for v, shape in inputs.items()}
    checkpoint = model.checkpoint()
    try:
        # Inferring anew settles sizes that were opaque while the inputs were symbolic.
        for value, shape in fixed.items():
            value.declare(TensorType(value.dtype, shape))
        uncounted: Counter[str] = Counter()
        by_op = _count(model.graph, uncounted)
    finally:
        checkpoint.rollback()
    named = {value.name: shape for value, shape in fixed.items()}
    return Flops(by_op.total(), named, (), dict(by_op.most_common()), dict(uncounted.most_common()))


def _ranked_inputs(model: Model) -> dict[Value, Shape]:
    """The declared shapes. Inference does not believe a name that one input has on two axes."""
    types = {v: type_from_proto(v.declared, f"in{v.id}") for v in model.graph.inputs}
    return {
        v: t.shape for v, t in types.items() if isinstance(t, TensorType) and t.shape is not None
    }


def _given_sizes(
    inputs: Mapping[Value, Shape], sizes: Mapping[str, int], shapes: Mapping[str, Sequence[int]]
) -> dict[dims.Dim, int]:
    names = [name for shape in inputs.values() for dim in shape for name in dims.symbols(dim)]
    known: dict[dims.Dim, int] = {}
    for name, size in sizes.items():
        if name not in names:
            raise UsageError(f"no input has the dim {name!r}.{did_you_mean(name, names)}")
        known[dims.symbol(name)] = size
    by_name = {value.name: value for value in inputs}
    for name, shape in shapes.items():
        if name not in by_name:
            raise UsageError(f"no input of known rank is {name!r}.{did_you_mean(name, by_name)}")
        declared = inputs[by_name[name]]
        if len(shape) != len(declared) or any(
            size != (dim if isinstance(dim, int) else known.setdefault(dim, size))
            for dim, size in zip(declared, shape, strict=True)
        ):
            raise UsageError(f"the input {name!r} takes {by_name[name].type}, not {list(shape)}")
    if not all(0 <= size <= dims.MAX_SIZE for size in known.values()):
        raise UsageError(f"a size must be between 0 and {dims.MAX_SIZE}")
    return known


def _count(graph: Graph, uncounted: Counter[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for node in graph.nodes:
        if node.is_op("If"):
            branches = [_count(body, uncounted) for body in node.bodies]
            counts.update(max(branches, key=lambda branch: branch.total()))
        elif not ops.has(node, ops.Trait.MOVING) and op_name(node) not in _ALSO_FREE:
            try:
                counts[op_name(node)] += _cost(node)
            except (NotKnown, LookupError, TypeError):  # The last two mean an invalid node.
                uncounted[op_name(node)] += 1
    return counts


def _cost(node: Node) -> int:
    if formula := _FORMULAS.get(op_name(node)):
        return formula(node)
    if node.domain or node.bodies or node.signature is None:
        raise NotKnown
    if ops.has(node, ops.Trait.REDUCING) or node.op_type.startswith(("Global", "Arg")):
        return _size(node.input(0))
    if node.op_type.endswith("Pool"):
        return _size(node.output) * int(math.prod(node.get("kernel_shape")))
    return _size(node.output)


def _shape(value: Value | None) -> list[int]:
    if value is None or value.shape is None:
        raise NotKnown
    return plain_ints(value.shape)


def _size(value: Value | None) -> int:
    return math.prod(_shape(value))


def _matmul(node: Node) -> int:
    return 2 * _size(node.output) * _shape(node.input(0))[-2 if node.get("transA") else -1]


def _conv(node: Node) -> int:
    weight = node.input(3 if node.is_op("QLinearConv") else 1)
    positions = node.input(0) if node.is_op("ConvTranspose") else node.output
    return 2 * _size(positions) * math.prod(_shape(weight)[1:])


def _recurrent(node: Node) -> int:
    steps = math.prod(_shape(node.input(0))[:2])
    return 2 * steps * (_size(node.input(1)) + _size(node.input(2)))


def _attention(node: Node) -> int:
    past = _shape(node.input(4))[-2] if node.input(4) else 0
    keys = _shape(node.input(1))[-2] + past
    return 2 * keys * (_size(node.input(0)) + _size(node.output))


def _einsum(node: Node) -> int:
    terms = node.get("equation").replace(" ", "").partition("->")[0].split(",")
    extents: dict[str, int] = {}
    for term, value in zip(terms, node.operands, strict=False):
        front, _, back = term.partition("...")
        shape = _shape(value)
        end = len(shape) - len(back)
        sizes = [*shape[: len(front)], math.prod(shape[len(front) : end]), *shape[end:]]
        for letter, size in zip(f"{front}.{back}", sizes, strict=False):
            extents[letter] = max(size, extents.get(letter, 0))
    return len(terms) * math.prod(extents.values())


_FORMULAS: dict[str, Callable[[Node], int]] = {
    **dict.fromkeys(["MatMul", "Gemm", "MatMulInteger", "QLinearMatMul"], _matmul),
    **dict.fromkeys(["Conv", "ConvInteger", "ConvTranspose", "QLinearConv"], _conv),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], _recurrent),
    "Attention": _attention,
    "Einsum": _einsum,
    "com.microsoft.FusedConv": _conv,
    "com.microsoft.FusedMatMul": _matmul,
    "com.microsoft.MatMulNBits": _matmul,
}
