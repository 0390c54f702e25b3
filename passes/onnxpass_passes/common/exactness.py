"""Where a rewrite may change the rounding, and where that would change the result.

`Floor((n - 256) / 100 + 1)` counts frames. For n = 856 the argument is exactly 7, and regrouped as
`n * 0.01 - 1.56` it is 6.9999995. The same regrouping is harmless on the activations of a network,
which land on a step only by chance. Two questions tell these apart:

- Forwards: what can ordinary inputs make a value exactly? Inputs, integers and chosen constants can
  be any round number. Learned weights leave only the zeros, and a learned bias leaves nothing. A
  Relu, a Clip or a mask makes new ones.
- Backwards: how much of that does a step or a singularity depend on, along exact values?

A rule that rounds otherwise than the nodes which it replaces is declared with `rounding_rule`, and
then does not fire where it would blur what a step depends on.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from onnxpass import DType, Node, Pattern, Replacement, Rule, Tensor, Value, ops
from onnxpass.ops import Trait
from onnxpass_passes.common.round_numbers import has_round_number, is_learned
from onnxpass_passes.common.solving import solve
from onnxpass_passes.common.values import uniform_value
from onnxpass_passes.common.variances import guards_variance

_SUMS = ("Add", "Mean", "Sub", "Sum")
_NORMALIZATIONS = (
    "GroupNormalization",
    "InstanceNormalization",
    "LayerNormalization",
    "RMSNormalization",
)
# Each multiplies its first two operands, and adds any others.
_PRODUCTS = ("BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul", *_NORMALIZATIONS)
# Each gives some of its operands' numbers, or their negatives.
_CHOICES = ("Abs", "Cast", "Clip", "Max", "Min", "Neg", "Where")
_RECTIFIERS = ("HardSwish", "Pad", "Relu", "Trilu")
_MAX_REPLACED = 64


class Exact(enum.IntEnum):
    """Which of a value's numbers ordinary inputs can make exact."""

    NOTHING = 0
    ZEROS = 1
    ROUND_NUMBERS = 2


class Exactness:
    """The analysis, worked out on demand. It stays true while rules replace values by new ones."""

    def __init__(self) -> None:
        self._exact: dict[Value, Exact] = {}
        self._needed: dict[Value, Exact] = {}
        self._reaches_step: dict[Value, bool] = {}
        self._has_steps: dict[Node, bool] = {}

    def exact(self, value: Value) -> Exact:
        """What ordinary inputs can make exact in `value`."""
        return solve(value, self._exact, self._sources, self._forwards)

    def needed(self, value: Value) -> Exact:
        """What is exact in `value`, and reaches a step or a singularity."""
        if not _may_be_float(value):
            return Exact.NOTHING
        # Most values reach no step at all, which is found out without reading a weight.
        if not solve(value, self._reaches_step, self._successors, self._is_before_step):
            return Exact.NOTHING
        return solve(value, self._needed, self._followers, self._backwards)

    def blurs(self, old: Value, replaced: Sequence[Node] | None, *, keeps_zeros: bool) -> bool:
        """Whether computing `old` with another rounding may move a step.

        Args:
            old: A value of the model.
            replaced: The nodes whose work is done in another way, or None if they are not known.
            keeps_zeros: Whether the new value is known to be zero where `old` is. Otherwise it is
                taken to be so, unless terms may cancel in `replaced`.
        """
        needed = self.needed(old)
        if needed and replaced is not None:
            if _only_shift_exponents(replaced):
                return False
            keeps_zeros = keeps_zeros or all(map(self._passes_zeros, replaced))
            # What the nodes make exact by themselves, by clipping, any way of writing them does.
            given = (v for node in replaced for v in node.operands if v.producer not in replaced)
            needed = min(needed, max(map(self.exact, filter(_is_variable, given)), default=needed))
        return needed > (Exact.ZEROS if keeps_zeros else Exact.NOTHING)

    def forget(self, values: Iterable[Value]) -> None:
        """Drop what is needed of new values, which were looked at before they had their readers."""
        for value in values:
            self._needed.pop(value, None)
            self._reaches_step.pop(value, None)

    def _sources(self, value: Value) -> list[Value]:
        """The values that decide what is exact in `value`."""
        node = value.producer
        if node is None or not _may_be_float(value) or value.constant:
            return []
        if node.is_op("If"):
            return [body.outputs[node.outputs.index(value)].value for body in node.bodies]
        # A learned bias decides by itself, which spares reading the weights and all before them.
        biases = (v for v in _addends(node) if v.constant and not self.exact(v))
        if bias := next(biases, None):
            return [bias]
        floats = [value for value in node.operands if _may_be_float(value)]
        variables = [value for value in floats if not value.constant]
        return variables if variables and node.is_op(*_PRODUCTS) else floats

    def _forwards(self, value: Value, sources: list[Value]) -> Exact:
        node, tensor = value.producer, value.constant or value.initializer
        if isinstance(tensor, Tensor) and tensor.dtype.is_float:
            return _of_constant(tensor)
        if node is None or not sources:
            return Exact.ROUND_NUMBERS
        most = max(map(self.exact, sources))
        if node.is_op("If", *_CHOICES) or ops.has(node, Trait.MOVING):
            return most
        if node.bodies or node.graph.module.callee(node):
            return Exact.ROUND_NUMBERS
        if node.is_op(*_SUMS):
            return Exact.NOTHING if guards_variance(node) else self._sum(Exact.ZEROS, sources)
        if node.is_op("Div", "Mul", *_PRODUCTS) and most:
            return self._sum(self._product(node), _addends(node))
        if node.is_op(*_RECTIFIERS):
            return max(most, Exact.ZEROS)
        if ops.has(node, Trait.STEP) or node.is_op("HardSigmoid"):
            return Exact.ROUND_NUMBERS
        if not most:
            return Exact.NOTHING
        # Any other function may take a round number to another one: the Exp of 0, the Sqrt of 4.
        is_exact = any(self.exact(v) for v in sources if v is node.inputs[0] or not v.constant)
        return Exact.ROUND_NUMBERS if is_exact else Exact.NOTHING

    def _product(self, node: Node) -> Exact:
        factors = node.operands[:2]
        # A zero survives any product, but one of inexact numbers has none unless it is masked.
        if node.is_op("Div"):
            may_be_zero = factors[:1]
        else:
            may_be_zero = [v for v in factors if not v.constant or _is_mask(v, node)]
        variables = [value for value in factors if not value.constant]
        least = min(map(self.exact, variables), default=Exact.ROUND_NUMBERS)
        if least is Exact.ROUND_NUMBERS:  # Only then does a weight matter, which is slow to read.
            least = min(map(self.exact, factors))
        if not least and not any(map(self.exact, may_be_zero)):
            return Exact.NOTHING
        return Exact.ZEROS if node.is_op(*_NORMALIZATIONS) else max(least, Exact.ZEROS)

    def _sum(self, first: Exact, addends: Sequence[Value]) -> Exact:
        """What is exact in a sum, of whose first term `first` is."""
        terms = [first, *map(self.exact, addends)]
        # A bias of one or two numbers is too short to tell by itself that it was learned.
        biases = (array for v in addends if (array := v.array) is not None)
        variables = [first, *(self.exact(v) for v in addends if not v.constant)]
        is_biased = max(variables) is Exact.ZEROS and not all(map(has_round_number, biases))
        return Exact.NOTHING if is_biased or not all(terms) else max(terms)

    def _successors(self, value: Value) -> list[Value]:
        """The floats that `value` flows into, unless it meets a step at once."""
        if self._meets_step(value):
            return []
        results = (result for node, slot in value.uses for result in _reached(node, slot))
        return [v for v in results if _may_be_float(v) and not guards_variance(v.producer)]

    def _is_before_step(self, value: Value, successors: list[Value]) -> bool:
        if successors:
            return any(self._reaches_step[successor] for successor in successors)
        return self._meets_step(value)

    def _meets_step(self, value: Value) -> bool:
        return any(self._is_step(node, slot) for node, slot in value.uses)

    def _followers(self, value: Value) -> list[Value]:
        """The values whose needs may become those of `value`."""
        if not self.exact(value):
            return []
        return [v for v in self._successors(value) if self._reaches_step.get(v, True)]

    def _backwards(self, value: Value, followers: list[Value]) -> Exact:
        exact = self.exact(value)
        if not exact or self._meets_step(value):
            return exact
        needed = Exact.NOTHING
        for follower in filter(self.needed, followers):
            # Where terms cancel, a zero comes from other round numbers.
            passes_zeros = follower.producer and self._passes_zeros(follower.producer)
            needed = max(needed, self.needed(follower) if passes_zeros else Exact.ROUND_NUMBERS)
        return min(exact, needed)

    def _passes_zeros(self, node: Node) -> bool:
        """Whether the node's exact zeros depend on no other numbers of its operands than zeros."""
        if node.is_op("Cast", "Div", "Mul", "Neg", "Relu") or ops.has(node, Trait.MOVING):
            return True
        return all(self.exact(result) < Exact.ROUND_NUMBERS for result in node.results)

    def _is_step(self, node: Node, slot: int) -> bool:
        """Whether the least change of this operand may change the node's results much."""
        if node.is_return:
            owner = node.graph.owner
            if owner is None:
                return node.graph is not node.graph.module.graph  # A function has many callers.
            return not owner.is_op("If") and self._holds_step(owner)  # It may come round again.
        if node.bodies or node.graph.module.callee(node):
            return self._holds_step(node)
        return _is_step(node, slot)

    def _holds_step(self, owner: Node) -> bool:
        """Whether a float meets a step anywhere in the bodies of `owner`, or in what it calls."""
        if owner not in self._has_steps:
            module = owner.graph.module
            graphs = [*owner.bodies, *(f.graph for f in module.called_functions([owner]))]
            self._has_steps[owner] = any(
                value and _may_be_float(value) and not value.constant and _is_step(node, slot)
                for graph in graphs
                for node in graph.walk()
                if not (node.bodies or module.callee(node))
                for slot, value in enumerate(node.inputs)
            )
        return self._has_steps[owner]


class RoundingRule(Rule):
    """A rule whose result may differ by rounding. `rounding_rule` makes one."""

    keeps_zeros = False
    keeps_bits: Callable[[Sequence[Node]], bool] | None = None

    def _objection(
        self, replacements: Mapping[Value, Value], first_new: int, analyses: dict[Any, Any]
    ) -> str | None:
        exactness = analyses.setdefault(Exactness, Exactness())
        if any(self._blurs(old, new, first_new, exactness) for old, new in replacements.items()):
            return "its rounding could move a step, such as a Floor"
        for new in replacements.values():
            made = _upstream(new, lambda value: value.id > first_new)
            exactness.forget(value for value in made if value.id > first_new)
        return None

    def _blurs(self, old: Value, new: Value, first_new: int, exactness: Exactness) -> bool:
        replaced = _replaced_nodes(old, new, first_new)
        if replaced and self.keeps_bits and self.keeps_bits(replaced):
            return False
        return exactness.blurs(old, replaced, keeps_zeros=self.keeps_zeros)


def rounding_rule(
    *patterns: Pattern,
    since_opset: int = 0,
    shared: bool = False,
    keeps_zeros: bool = False,
    keeps_bits: Callable[[Sequence[Node]], bool] | None = None,
) -> Callable[[Callable[..., Replacement]], Rule]:
    """As `rule`, for a rewrite that changes the rounding. It declines where that may move a step.

    Args:
        patterns: As for `rule`.
        since_opset: As for `rule`.
        shared: As for `rule`.
        keeps_zeros: Whether the new value is exactly zero wherever the old one is, although the
            old nodes add or subtract. That holds where one op computes the same formula.
        keeps_bits: Given the replaced nodes, whether this time the result is the same in every bit.
    """

    def make(build: Callable[..., Replacement]) -> Rule:
        made = RoundingRule(patterns, build, since_opset=since_opset, shared=shared)
        made.keeps_zeros, made.keeps_bits = keeps_zeros, keeps_bits
        return made

    return make


def _of_constant(tensor: Tensor) -> Exact:
    array = tensor.array
    if is_learned(array):
        return Exact.NOTHING if array.all() else Exact.ZEROS
    return Exact.ROUND_NUMBERS if array.any() else Exact.ZEROS


def _may_be_float(value: Value) -> bool:
    return value.dtype.is_float or value.dtype is DType.UNDEFINED


def _is_variable(value: Value) -> bool:
    return _may_be_float(value) and value.constant is None


def _is_mask(constant: Value, reader: Node) -> bool:
    array = constant.array if reader.is_op("Mul") else None
    return array is not None and not array.all()


def _addends(node: Node) -> list[Value]:
    """What a sum, or a layer after its product, adds up. A batch's variance is not among them."""
    if node.is_op(*_SUMS):
        return node.operands
    return node.operands[2:4] if node.is_op(*_PRODUCTS) and node.get("beta", 1) else []


def _reached(node: Node, slot: int) -> list[Value]:
    """The results that an operand of `node` flows into."""
    owner = node.graph.owner if node.is_return else node
    if owner is None:
        return []
    if node.is_return and owner.is_op("If"):
        return [result for result in owner.outputs[slot : slot + 1] if result]
    return owner.results


def _is_step(node: Node, slot: int) -> bool:
    if node.is_op("Shape", "Size") or (slot and node.is_op("CastLike")):
        return False
    if node.is_op("Div", "Resize", "Upsample"):
        return slot > 0  # The divisor, or the scales, which are rounded to sizes.
    if node.is_op("Pow") and slot == 0:
        exponent = uniform_value(node.operands[1])
        return exponent is None or float(exponent.item()) < 1 or bool(exponent.item() % 1)
    is_unknown = node.signature is None and ops.axis_rule(node) is None
    gives_integers = bool(node.results) and not _may_be_float(node.output)
    return is_unknown or gives_integers or ops.has(node, Trait.STEP | Trait.SINGULAR)


def _only_shift_exponents(nodes: Iterable[Node]) -> bool:
    """Whether all `nodes` but one Mul scale by powers of two, which may be done in any order."""
    rounding = [node for node in nodes if not _scales_by_power_of_two(node)]
    return len(rounding) <= 1 and all(node.is_op("Mul") for node in rounding)


def _scales_by_power_of_two(node: Node) -> bool:
    factors = node.operands[1:] if node.is_op("Div") else node.operands
    numbers = map(uniform_value, factors if node.is_op("Div", "Mul") else [])
    return any(n is not None and abs(math.frexp(float(n.item()))[0]) == 0.5 for n in numbers)


def _replaced_nodes(old: Value, new: Value, first_new: int) -> list[Node] | None:
    """The nodes that compute `old` from what `new` is built on, unless they are too many."""
    kept = set(_upstream(new, lambda value: value.id > first_new))
    nodes: dict[Node, None] = {}
    for value in _upstream(old, lambda value: value not in kept and _is_variable(value)):
        if value.producer and value not in kept and _is_variable(value):
            nodes[value.producer] = None
        if len(nodes) > _MAX_REPLACED:
            return None
    return list(nodes)


def _upstream(start: Value, goes_on: Callable[[Value], bool]) -> Iterator[Value]:
    """`start`, and the operands behind each value at which the search `goes_on`."""
    pending, seen = [start], {start}
    while pending:
        yield (value := pending.pop())
        if value.producer and goes_on(value):
            unseen = [v for v in dict.fromkeys(value.producer.operands) if v not in seen]
            seen.update(unseen)
            pending += unseen
