"""The table of ops, and the questions that passes ask of it."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass

from onnxpass.ir.graph import Node
from onnxpass.ir.types import DType
from onnxpass.ops.axes import AxisRule, Equation, NoRule, Places, every_axis, relate


class Trait(enum.Flag):
    """Something that holds for an op. Join several with `|`."""

    ELEMENTWISE = enum.auto()
    """Each element comes from the same element of the data operands, broadcast as in numpy."""
    UNARY = enum.auto()
    """It is elementwise in its first operand, and any others are scalars."""
    COMMUTATIVE = enum.auto()
    """Two operands may be swapped."""
    COMPARING = enum.auto()
    """It compares two operands, element by element, and gives bools."""
    MOVING = enum.auto()
    """Each element is a copy of an element of a data operand."""
    RESHAPING = enum.auto()
    """It gives the elements of its first operand, in their order, another shape."""
    REDUCING = enum.auto()
    """It reduces its first operand over `axes`, with `keepdims`."""
    SOFTMAX = enum.auto()
    """It normalizes over `axis`, which before opset 13 means that axis and all after it."""
    RANDOM = enum.auto()
    """Equal operands may give different results."""
    STEP = enum.auto()
    """A float that moves by a rounding step may make the result jump, as in Floor or Less."""
    SINGULAR = enum.auto()
    """It is infinitely steep somewhere, usually at zero, as Sqrt, Log and Reciprocal are."""
    MASKING = enum.auto()
    """The result may not follow a change of a float operand: a Relu below 0, a product with 0."""
    DATA_DEPENDENT = enum.auto()
    """The size of a result depends on the data, as in NonZero."""


NO_TRAITS = Trait(0)
# These may hold for a node whose attributes are not known, where the others may not.
_WARNINGS = Trait.RANDOM | Trait.STEP | Trait.SINGULAR | Trait.MASKING | Trait.DATA_DEPENDENT


@dataclass(frozen=True)
class Entry:
    """What the table says of one op."""

    traits: Trait
    axes: Callable[[Node], AxisRule | None] | None
    lacks: Callable[[Node], Trait] | None
    dtype: DType | None


TABLE: dict[tuple[str, str], Entry] = {}


def declare(
    *op_types: str,
    domain: str = "",
    traits: Trait = NO_TRAITS,
    axes: str | Callable[[Node], AxisRule | None] | None = None,
    mixed: str = "",
    positional: str = "",
    resized: str = "",
    lacks: Callable[[Node], Trait] | None = None,
    dtype: DType | None = None,
) -> None:
    """Add ops to the table, so that every pass can reason about them.

        declare("Swish", domain="acme", traits=Trait.UNARY)
        declare("ScaledNorm", domain="acme", axes="...c,c->...c", mixed="c")

    Args:
        op_types: The names of the ops.
        domain: Their domain. The standard one is "".
        traits: What holds for them. An elementwise op needs no `axes`.
        axes: An einsum equation with a term for each operand and result, in which `...` broadcasts
            and `_` is an axis that cannot be followed. The results' shapes are inferred from it.
            Or a function from a node to its `AxisRule`, or to None where it cannot tell.
        mixed: The letters of `axes` whose places are combined. One that a result lacks is, too.
        positional: The letters whose places are treated by their position.
        resized: The letters along which the tensors may differ in size.
        lacks: A function that gives the traits which one node lacks, given its settings.
        dtype: The element type of the results, if onnx has no schema for the op. By default, that
            of the first operand.

    Raises:
        UsageError: If `axes` is not an equation.
    """
    if Trait.UNARY in traits:
        traits, axes = traits | Trait.ELEMENTWISE, axes or "...->..."
    elif Trait.ELEMENTWISE in traits:
        axes = axes or broadcasting
    rule = Equation(axes, mixed, positional, resized) if isinstance(axes, str) else axes
    TABLE.update({(domain, name): Entry(traits, rule, lacks, dtype) for name in op_types})
    named.cache_clear()


def entry_of(node: Node) -> Entry | None:
    """The table's entry, unless a function of the model has taken the op's name."""
    entry = TABLE.get((node.domain, node.op_type))
    module = node.graph.module
    return None if entry is None or (module.functions and module.callee(node)) else entry


def has(node: Node, traits: Trait) -> bool:
    """Whether `node` has any of these traits. A Cast, for one, is a step only into an integer."""
    entry = entry_of(node)
    if entry is None or not (found := entry.traits & traits):
        return False
    if node.attributes and node.has_references:
        return bool(found & _WARNINGS)
    return bool(found & ~entry.lacks(node)) if entry.lacks else True


@functools.cache
def named(traits: Trait, domain: str = "") -> tuple[str, ...]:
    """The ops of a domain that may have any of these traits, as in `op(*named(Trait.UNARY))`."""
    found = (name for (own, name), e in TABLE.items() if own == domain and e.traits & traits)
    return tuple(sorted(found))


def data_slots(node: Node) -> range:
    """The slots of the operands whose elements an elementwise or moving node computes from."""
    takes_all = node.is_op("Concat") or (
        has(node, Trait.ELEMENTWISE) and not has(node, Trait.UNARY)
    )
    return range(node.input_count if takes_all else 1)


def axis_rule(node: Node) -> AxisRule | None:
    """How axes pass through `node`, or None if its op, ranks or settings do not tell."""
    entry = entry_of(node)
    if entry is None or entry.axes is None or node.has_references or not node.results:
        return None
    try:
        return entry.axes(node)
    except NoRule:
        return None


def source_axes(node: Node, axis: int) -> dict[int, int] | None:
    """Follow an axis of a node's only result back to the operands, if its places are independent.

    Returns:
        By slot, the axis of each operand that is proven to have as many places. The other operands
        are the same for every place. None if the places are not independent, or the node is random.
    """
    rule = axis_rule(node) if node.output_count == 1 and not has(node, Trait.RANDOM) else None
    found, shape = rule and rule.of_result(0, axis), rule and node.output.shape
    if not found or not shape or found.places is not Places.INDEPENDENT:
        return None
    if found.stated and not has(node, Trait.RESHAPING):
        return None
    axes = {}
    for slot, source in found.operands.items():
        operand = node.inputs[slot]
        size = operand.shape[source] if operand and operand.shape else None
        if size == shape[axis] or slot not in found.broadcasts or len(found.operands) == 1:
            axes[slot] = source
        elif size != 1:
            return None
    return axes


def broadcasting(node: Node) -> AxisRule:
    """The rule of an op whose operands are all broadcast against each other."""
    if node.attributes.get("broadcast"):  # Before opset 7, this aligns them in another way.
        raise NoRule
    operands = [range(-len(every_axis(value)), 0) for value in node.inputs]
    widest = max(operands, key=len, default=())
    return relate(node, operands, [widest], broadcasts=dict(enumerate(operands)))
