"""Giving a dynamic size to a tensor that holds the frozen one, such as a table of positions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from onnxpass import Builder, Node, Value, dims, ops
from onnxpass.ops import Places, Trait
from onnxpass_passes.edit.dynamic import formulas
from onnxpass_passes.edit.dynamic.layouts import Layout, Layouts, NotFollowedError, lengths_of
from onnxpass_passes.edit.dynamic.limits import Guess
from onnxpass_passes.edit.dynamic.positions import limit_to_table
from onnxpass_passes.edit.dynamic.propagation import Propagation
from onnxpass_passes.edit.dynamic.sizes import RuntimeSizes
from onnxpass_passes.edit.dynamic.targets import filled_to

_MAX_DEPTH = 50


class OperandAdapter:
    """Builds the dynamic form of such tensors. The originals stay, for their other readers."""

    def __init__(self, b: Builder, propagation: Propagation, sizes: RuntimeSizes) -> None:
        self.redrawn: Counter[Node] = Counter()
        """How often each random node was copied."""
        self._b, self._propagation, self._sizes = b, propagation, sizes
        self._adapted: dict[tuple[Value, Layouts, bool], Value] = {}
        self._origins: dict[Value, tuple[Value, Mapping[int, Layout]]] = {}

    def adapt(
        self, value: Value, wanted: Mapping[int, Layout], *, is_weight: bool = False, depth: int = 0
    ) -> Value:
        """`value` with the `wanted` layouts on some axes, where it has the frozen sizes.

        A weight, whose places are summed over, is never more than a guess.

        Raises:
            NotFollowedError: If nothing tells what it holds at another size.
        """
        if value in self._origins:
            value, earlier = self._origins[value]
            wanted = {**earlier, **wanted}
        old = self._propagation.layouts(value)
        layouts = tuple(wanted.get(axis, own) for axis, own in enumerate(old))
        if layouts == old:
            return value
        if value.is_input and value.initializer is None:
            raise NotFollowedError(value, "is an input that has to change as well")
        key = value, layouts, is_weight
        if key not in self._adapted:
            self._adapted[key] = (
                self._repeated_for_rows(value, wanted, is_weight, depth)
                or self._recognized(value, layouts, is_weight)
                or self._recomputed(value, wanted, is_weight, depth)
                or self._first_places(value, wanted)
            )
            self._origins[self._adapted[key]] = value, wanted
            self._propagation.dynamic[self._adapted[key]] = layouts
        return self._adapted[key]

    def _repeated_for_rows(
        self, value: Value, wanted: Mapping[int, Layout], is_weight: bool, depth: int
    ) -> Value | None:
        """With a batch frozen at 1, each row saw this very tensor."""
        for axis, layout in wanted.items():
            batch = layout.batch
            if batch.has_batch and batch.frozen == 1:
                if layout.outside_batch != 1:
                    raise NotFollowedError(value, "holds the size among others")
                own = self._propagation.layouts(value)
                row = {**wanted, axis: own[axis] if own[axis].lengths else layout.one_row}
                repeats = [batch if a == axis else Layout.fixed(1) for a in range(len(own))]
                one = self.adapt(value, row, is_weight=is_weight, depth=depth)
                return self._b.Tile(one, self._sizes.shape(repeats))
        return None

    def _recognized(self, value: Value, layouts: Layouts, is_weight: bool) -> Value | None:
        propagation = self._propagation
        is_live = value in propagation.dynamic or value in propagation.measured
        array = None if is_live else propagation.frozen.array(value)
        formula = None if array is None else formulas.recognize(array, layouts)
        if formula is None:
            return None
        if formulas.counts_places(formula):
            self._guess(value, layouts, is_weight, "counts the positions, and became a Range")
        else:
            self._guess(value, layouts, is_weight, "is the same at every place, and is repeated")
        return formulas.build(self._b, self._sizes, formula)

    def _recomputed(
        self, value: Value, wanted: Mapping[int, Layout], is_weight: bool, depth: int
    ) -> Value | None:
        """A copy of the producer that computes the new places too, as it did the old ones."""
        node, propagation = value.producer, self._propagation
        if node is None or depth == _MAX_DEPTH or node.bodies:
            return None
        rule, slot = propagation.frozen.rules.get(node), node.outputs.index(value)
        sources: dict[int, dict[int, Layout]] = {}
        filled: dict[int, Layout] = {}
        for place, layout in wanted.items():
            axis = rule and rule.of_result(slot, place)
            found = self._sources(node, axis, layout) if axis else {}
            if not found:
                filled[place] = layout
            elif not axis or axis.places is not Places.INDEPENDENT:
                return None
            elif axis.stated:
                filled[place] = layout
            for own, source in found.items():
                sources.setdefault(own, {})[source] = layout
        limit_to_table(propagation, node, list(sources.get(1, {}).values()))
        inputs = [
            self.adapt(operand, sources[own], is_weight=is_weight, depth=depth + 1)
            if operand and own in sources
            else operand
            for own, operand in enumerate(node.inputs)
        ]
        if ops.has(node, Trait.RANDOM):
            self.redrawn[node] += 1
        if not filled:
            return self._b.like(node, *inputs).results[slot]
        old = propagation.layouts(value)
        layouts = tuple(wanted.get(axis, own) for axis, own in enumerate(old))
        if ops.has(node, Trait.RESHAPING):
            is_kept = len(sources.get(0, ())) == len(wanted)
            return self._b.Reshape(inputs[0], self._sizes.shape(layouts)) if is_kept else None
        made = filled_to(self._b, self._sizes, node, inputs, layouts, filled)
        if made and not sources:
            self._guess(value, layouts, is_weight, "is filled to that size, and now follows it")
        return made

    def _sources(self, node: Node, axis: ops.Axis, layout: Layout) -> dict[int, int]:
        """By slot, where the operands have more than one place on an axis that is to change."""
        own = {s: self._propagation.layouts(node.inputs[s])[a] for s, a in axis.operands.items()}
        return {
            slot: place
            for slot, place in axis.operands.items()
            if own[slot].frozen != 1 or layout.frozen == 1
        }

    def _first_places(self, value: Value, wanted: Mapping[int, Layout]) -> Value:
        old, result = self._propagation.layouts(value), value
        for axis, layout in wanted.items():
            if layout.has_batch:
                raise NotFollowedError(value, "differs from row to row")
            if old[axis].is_dynamic or not layout.shrinks_from_the_end:
                raise NotFollowedError(value, "holds the size among others")
            text = f"{value.name!r} has {layout.frozen} places, and the first are taken"
            self._propagation.limits.guesses.append(Guess(layout.lengths, text, value.name))
            result = self._b.Slice(result, [0], self._sizes.of(layout), [axis])
        return result

    def _guess(self, value: Value, layouts: Layouts, is_weight: bool, text: str) -> None:
        """Note how a constant was read, unless it lies over a feature map.

        Along an input's own length, numbers that count may be anything, such as indices into a
        table that ends. Over a strided map or an image, they are its coordinates.
        """
        lengths = lengths_of(layouts)
        factors = [factor for layout in layouts for factor in layout.factors if factor.lengths]
        is_strided = not any(_is_shifted_length(factor.dim, lengths) for factor in factors)
        if lengths and (is_weight or (len(lengths) == 1 and not is_strided)):
            self._propagation.limits.guesses.append(Guess(lengths, f"{value.name!r} {text}"))


def _is_shifted_length(dim: dims.Dim, lengths: frozenset[str]) -> bool:
    return any(isinstance(dim - dims.symbol(name), int) for name in lengths)
