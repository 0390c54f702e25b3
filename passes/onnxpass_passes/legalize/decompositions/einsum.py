"""Einsum as Transposes, sums and MatMuls.

Operands are multiplied in pairs, from the left. In a pair, the letters that both have and nothing
later needs are contracted. One letter of each side becomes the row and the column of a MatMul, and
all the others are batch axes, which broadcast:

    bsd,dhk->bshk    [b, 1, s, d] @ [1, h, d, k] -> [b, h, s, k], then transposed
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from onnxpass import Builder, Node, Value
from onnxpass_passes.legalize import building
from onnxpass_passes.legalize.building import size_of, transposed, unsqueezed
from onnxpass_passes.legalize.decompositions.declaring import decomposition

_ELLIPSIS_LETTERS = "0123456789"
"""They name the axes of `...`, counted from the last, and sort before all real letters."""


@dataclass(frozen=True)
class _Term:
    """A tensor, with a letter for each of its axes."""

    value: Value
    letters: str

    def arranged(self, b: Builder, letters: str) -> Value:
        """The tensor with its axes in this order. A letter that it lacks gets an axis of size 1."""
        own = [self.letters.index(letter) for letter in letters if letter in self.letters]
        added = [axis for axis, letter in enumerate(letters) if letter not in self.letters]
        return unsqueezed(b, transposed(b, self.value, own), added)

    def summed(self, b: Builder, kept: Collection[str]) -> _Term:
        """The sum over every letter but `kept`."""
        axes = [axis for axis, letter in enumerate(self.letters) if letter not in kept]
        value = b.ReduceSum(self.value, axes=axes, keepdims=0) if axes else self.value
        return _Term(value, "".join(letter for letter in self.letters if letter in kept))


@decomposition("Einsum")
def einsum_by_matmul(b: Builder, root: Node) -> Value | None:
    """Einsum -> Transposes, sums and a MatMul for each pair of operands."""
    parsed = _parse(root)
    if parsed is None:
        return None
    terms, wanted = [_without_repeats(b, term) for term in parsed[0]], parsed[1]
    result = terms.pop(0)
    while terms:
        other = terms.pop(0)
        result = _multiply(b, result, other, wanted + "".join(term.letters for term in terms))
    return result.summed(b, wanted).arranged(b, wanted)


def _parse(node: Node) -> tuple[list[_Term], str] | None:
    """The operands with their letters, and the letters of the result."""
    left, arrow, right = "".join(node.get("equation").split()).partition("->")
    terms, widest = [], ""
    for value, text in zip(node.operands, left.split(","), strict=True):
        if value.rank is None or value.rank > len(_ELLIPSIS_LETTERS):
            return None
        broadcast = _ELLIPSIS_LETTERS[: value.rank - len(text.replace("...", ""))][::-1]
        terms.append(_Term(value, text.replace("...", broadcast)))
        widest = max(widest, broadcast, key=len)
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    return terms, right.replace("...", widest)


def _without_repeats(b: Builder, term: _Term) -> _Term:
    """The diagonal along each letter that the term has twice."""
    for letter in dict.fromkeys(term.letters):
        while term.letters.count(letter) > 1:
            first, second = term.letters.index(letter), term.letters.rindex(letter)
            others = [axis for axis in range(len(term.letters)) if axis not in (first, second)]
            size = size_of(b, term.value, first)
            flat = _merge_last(b, transposed(b, term.value, [*others, first, second]), 2)
            if isinstance(size, int):
                places = b.constant(np.arange(size) * (size + 1), "int64")
            else:
                places = b.Mul(building.positions(b, size), b.Add(size, 1))
            letters = "".join(term.letters[axis] for axis in others) + letter
            term = _Term(b.Gather(flat, places, axis=len(others)), letters)
    return term


def _merge_last(b: Builder, x: Value, count: int) -> Value:
    """`x`, whose rank is known, with its last `count` axes made one."""
    if count == 1:
        return x
    sizes = building.sizes_of(b, x)
    merged = [*sizes[:-count], building.product(b, sizes[-count:])]
    return building.reshape(b, x, building.vector(b, merged))


def _multiply(b: Builder, left: _Term, right: _Term, needed: str) -> _Term:
    """The product of two terms, summed over the letters that are not `needed` afterwards."""
    left, right = left.summed(b, needed + right.letters), right.summed(b, needed + left.letters)
    shared = [letter for letter in left.letters if letter in right.letters]
    inner = "".join(letter for letter in shared if letter not in needed)
    every = "".join(dict.fromkeys(left.letters + right.letters))
    if not inner or any(_may_broadcast(left, right, letter) for letter in inner):
        product = b.Mul(left.arranged(b, every), right.arranged(b, every))
        return _Term(product, every).summed(b, needed)
    row = "".join(letter for letter in left.letters if letter not in shared)[-1:]
    column = "".join(letter for letter in right.letters if letter not in shared)[-1:]
    batch = "".join(letter for letter in every if letter not in inner + row + column)
    # A side without a letter of its own gets an axis of size 1 in its place.
    rows = _merge_last(b, left.arranged(b, _trim(batch, left) + (row or "_") + inner), len(inner))
    if len(inner) == 1:
        columns = right.arranged(b, _trim(batch, right) + inner + (column or "_"))
    else:
        letters = _trim(batch, right) + (column or "_")
        merged = _merge_last(b, right.arranged(b, letters + inner), len(inner))
        columns = _Term(merged, letters + "*").arranged(b, letters[:-1] + "*" + letters[-1])
    product = b.MatMul(rows, columns)
    spare = [len(batch) + place for place, letter in enumerate((row, column)) if not letter]
    return _Term(b.Squeeze(product, axes=spare) if spare else product, batch + row + column)


def _trim(batch: str, term: _Term) -> str:
    """The batch letters from the first that `term` has. MatMul broadcasts the ones before."""
    first = next((place for place, c in enumerate(batch) if c in term.letters), len(batch))
    return batch[first:]


def _may_broadcast(left: _Term, right: _Term, letter: str) -> bool:
    """Whether one side may have a single place along `letter` where the other has several."""
    shapes = ((term.value.shape, term.letters.index(letter)) for term in (left, right))
    sizes = {shape[axis] for shape, axis in shapes if shape}
    return len(sizes) > 1 and (letter in _ELLIPSIS_LETTERS or 1 in sizes)


RULES = (einsum_by_matmul,)
