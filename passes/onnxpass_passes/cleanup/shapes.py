"""Rules for arithmetic on shapes, whose results inference knows as expressions."""

from __future__ import annotations

from collections.abc import Hashable

from onnxpass import Builder, DType, Graph, Node, Rule, TensorType, Value, op, rule, variables
from onnxpass_passes.cleanup.duplicates import enclosing_scopes
from onnxpass_passes.common.values import depth, producer

x, shape, index = variables("x shape index")

_MAX_CLIMB = 512
_MAX_STEPS_TO_SHAPE = 6
_SHAPE_RANGES = 15
"""The first opset in which Shape takes a start and an end."""


def equal_shape_value_rule() -> Rule:
    """The rule that merges equal expressions. It remembers them, so make it anew for each run."""
    seen: dict[tuple[Graph, Hashable], Value] = {}

    @rule(op.any)
    def reuse_equal_shape_value(b: Builder, root: Node) -> dict[Value, Value] | None:
        """Compute each size or shape once, however differently the model writes it."""
        if root.output_count != 1 or (key := _key(value := root.output)) is None:
            return None
        for scope in enclosing_scopes(root.graph):
            twin = seen.get((scope, key))
            if twin and twin is not value and twin.alive and twin.user_count and _key(twin) == key:
                if depth(twin) <= depth(value):
                    return None if value.is_output else {value: twin}
                if scope is root.graph and not twin.is_output:
                    seen[scope, key] = value
                    return {twin: value}
        seen[root.graph, key] = value
        joined = assembled(b, root)
        return {value: joined} if joined else None

    def assembled(b: Builder, root: Node) -> Value | None:
        """A vector that took several steps to shuffle, as one Concat of sizes that are at hand."""
        value = root.output
        if not root.is_op("Reshape", "Slice") or value.rank != 1 or value.dtype is not DType.INT64:
            return None
        inner, elements = root.operands[0], value.elements
        if not elements or inner.user_count > 1 or not producer(inner, "Concat", "Transpose"):
            return None
        parts: list[Value | list[int]] = []
        for item in elements:
            key = TensorType(DType.INT64, (1,)), (item,)
            part = seen.get((root.graph, key))
            if isinstance(item, int):
                parts.append([item])
            elif part and part.alive and _key(part) == key and depth(part) < depth(value):
                parts.append(part)
            else:
                return None
        return b.Concat(*(p if isinstance(p, Value) else b.constant(p) for p in parts), axis=0)

    return reuse_equal_shape_value


def _key(value: Value) -> Hashable:
    elements = value.elements if value.dtype in (DType.INT64, DType.INT32) else None
    if not elements or all(isinstance(item, int) for item in elements):
        return None
    return value.type, elements


@rule(op("Cast", "Concat", "Gather", "Reshape", "Shape", "Slice", "Unsqueeze")(...))
def read_sizes_at_source(b: Builder, root: Node) -> Value | None:
    """A run of sizes that an input has, or the tensor whose shape is picked apart, is one Shape."""
    result = root.output
    sizes = result.elements if result.dtype is DType.INT64 and result.rank == 1 else None
    if sizes is None or _key(result) is None:
        return None
    is_shape, main = root.is_op("Shape"), root.graph.module.graph
    if is_shape and root.operands[0].is_input:
        return None
    inputs = main.inputs if root.graph.root is main else ()
    for source in inputs if is_shape else (*inputs, *_measured(root)):
        whole = source.shape
        if whole == sizes:
            return b.Shape(source)
        if whole is None or b.opset < _SHAPE_RANGES:
            continue
        for start in range(len(whole) - len(sizes) + 1):
            if whole[start : start + len(sizes)] == sizes:
                return b.Shape(source, start=start, end=start + len(sizes))
    return None


@rule(op.Shape(x, ...))
def measure_earlier(b: Builder, root: Node, x: Value) -> Value | None:
    """Take a shape from the first tensor that has it, so that it waits for no computation."""
    source, shape = x, x.shape
    if shape is None:
        return None
    for _ in range(_MAX_CLIMB):
        operands = source.producer.operands if source.producer else []
        alike = [v for v in operands if v.shape == shape and v.graph is x.graph]
        if not alike:
            break
        source = min(alike, key=depth)
    return None if source is x else b.like(root, source).output


def _measured(node: Node) -> list[Value]:
    """The tensor whose Shape the first operands of `node` go back to."""
    inner: Node | None = node
    for _ in range(_MAX_STEPS_TO_SHAPE):
        inner = inner.operands[0].producer if inner and inner.operands else None
        if inner and inner.is_op("Shape"):
            return inner.operands
    return []


@rule(op("Unsqueeze", "Reshape")(op.Gather(shape, index), ...))
def gather_as_vector(b: Builder, root: Node, shape: Value, index: Value) -> Value | None:
    """One element of a vector is picked as a vector, instead of as a scalar that gets an axis."""
    if shape.rank != 1 or index.rank != 0 or index.array is None or root.output.shape != (1,):
        return None
    return b.Gather(shape, index.array.reshape(1))


@rule(op("Gather", "Slice", "Squeeze")(x, ...))
def pick_from_concat(b: Builder, root: Node, x: Value) -> Value | None:
    """An element of a shape that was just put together is the value that went into it."""
    joined, wanted = producer(x, "Concat"), _key(root.output)
    if joined is None or wanted is None:
        return None
    for part in joined.operands:
        inner = producer(part, "Unsqueeze", "Reshape")
        for candidate in (part, *(inner.operands[:1] if inner else ())):
            if _key(candidate) == wanted:
                return candidate
    return None


@rule(op.Expand(x, shape))
def make_expansion_constant(b: Builder, root: Node, x: Value, shape: Value) -> Value | None:
    """Where the tensor has a computed size already, the target of an Expand needs only a 1."""
    old, new = x.shape, root.output.shape
    if shape.constant is not None or old is None or new is None:
        return None
    padded = (1,) * (len(new) - len(old)) + old
    sizes = [1 if before == after else after for before, after in zip(padded, new, strict=True)]
    is_fixed = all(isinstance(size, int) for size in sizes)
    return b.Expand(x, sizes) if is_fixed and sizes else None


RULES = (
    read_sizes_at_source,
    measure_earlier,
    gather_as_vector,
    pick_from_concat,
    make_expansion_constant,
)
