"""What differs between two models, short of running them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from onnxpass import ops
from onnxpass.inspection.difference.alignment import Alignment, pair_names, settings
from onnxpass.inspection.formatting import attribute_text, op_name
from onnxpass.ir.graph import Node, Value
from onnxpass.ir.tensors import Tensor
from onnxpass.ir.types import type_from_proto
from onnxpass.model import Model

ChangeKind = Literal["interface", "metadata", "attribute", "weight", "node", "name"]


@dataclass(frozen=True)
class Change:
    """One difference."""

    kind: ChangeKind
    where: str
    what: str

    def __str__(self) -> str:
        return f"{self.where}: {self.what}"


def structural_changes(old: Model, new: Model, alignment: Alignment) -> list[Change]:
    """Each difference once, although several nodes may read one weight."""
    found = [*_interface(old, new, alignment), *_entries("metadata", _header(old), _header(new))]
    for a in alignment.old:
        found += _node(a, alignment.nodes[a], alignment) if a in alignment.nodes else ()
    found += (Change("node", str(node), "removed") for node in alignment.removed)
    found += (Change("node", str(node), "added") for node in alignment.added)
    found += _loose_weights(old, new)
    pairs = [(a.name, b.name) for a, b in alignment.nodes.items()]
    pairs += (
        (a.name, b.name) for a, b in alignment.values.items() if not (a.is_input or a.is_output)
    )
    if renamed := [pair for pair in pairs if pair[0] != pair[1]]:
        example = "{!r} -> {!r}".format(*renamed[0])
        found.append(Change("name", "inner names", f"{len(renamed)} differ, such as {example}"))
    return list(dict.fromkeys(found))


def _interface(old: Model, new: Model, alignment: Alignment) -> Iterator[Change]:
    inputs = (
        {v.name: str(type_from_proto(v.declared)) for v in m.graph.inputs} for m in (old, new)
    )
    outputs = ({o.name: str(o.type) for o in m.graph.outputs} for m in (old, new))
    for kind, (a, b) in ("input", inputs), ("output", outputs):
        pairs = pair_names(list(a), list(b))
        yield from (
            Change("interface", f"{kind} {x!r}", f"renamed to {y!r}")
            for x, y in pairs.items()
            if x != y
        )
        before = {f"{kind} {pairs.get(name, name)!r}": text for name, text in a.items()}
        yield from _entries(
            "interface", before, {f"{kind} {name!r}": text for name, text in b.items()}
        )
        paired = set(pairs.values())
        if list(pairs.values()) != (order := [name for name in b if name in paired]):
            yield Change("interface", f"{kind}s", f"now in the order {', '.join(order)}")
    first, second = ({o.name: o.value for o in m.graph.outputs} for m in (old, new))
    for x, y in pair_names(list(first), list(second)).items():
        yield from _operand(f"output {y!r}", first[x], second[y], alignment)


def _header(model: Model) -> dict[str, Any]:
    fields = (
        "ir_version",
        "producer_name",
        "producer_version",
        "domain",
        "model_version",
        "doc_string",
    )
    return (
        {name.replace("_", " "): getattr(model, name) for name in fields}
        | {"graph name": model.graph.name, "graph doc string": model.graph.doc_string}
        | {f"opset {domain or 'ai.onnx'}": version for domain, version in model.opsets.items()}
        | {f"metadata {key!r}": text for key, text in model.metadata.items()}
        | {f"graph metadata {key!r}": text for key, text in model.graph.metadata.items()}
        | {
            f"function {f.domain}.{f.name}": attribute_text(f.defaults)
            for f in model.functions.values()
        }
    )


def _entries(kind: ChangeKind, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[Change]:
    for key in {**old, **new}:
        if key not in new:
            yield Change(kind, key, "removed")
        elif key not in old:
            yield Change(kind, key, f"added as {new[key]}")
        elif old[key] != new[key]:
            yield Change(kind, key, f"{old[key] or 'none'} -> {new[key] or 'none'}")


def _node(a: Node, b: Node, alignment: Alignment) -> Iterator[Change]:
    if op_name(a) != op_name(b):
        yield Change("node", str(a), f"became {op_name(b)}")
        return
    before, after = settings(a), settings(b)
    for name in (name for name in {**before, **after} if before.get(name) != after.get(name)):
        x, y = a.get(name), b.get(name)
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            yield Change("attribute", str(a), f"{name}: {_tensor_change(x, y)}")
        elif (name in a.attributes or name in b.attributes) and (
            x != y or name in before.keys() & after.keys()
        ):
            yield Change("attribute", str(a), f"{name}: {attribute_text(x)} -> {attribute_text(y)}")
    slots = range(max(a.input_count, b.input_count))
    can_swap = ops.has(a, ops.Trait.COMMUTATIVE) and a.input_count == 2
    orders, label = [slots, slots[::-1]] if can_swap else [slots], str(a)
    differences = [
        [
            c
            for i, j in enumerate(order)
            for c in _operand(f"input {i} of {label}", a.input(i), b.input(j), alignment)
        ]
        for order in orders
    ]
    if differences[0] and not differences[-1]:
        yield Change("node", str(a), "has its operands swapped")
    yield from min(differences, key=len)
    for old, new in zip(a.bodies, b.bodies, strict=False):
        for slot, ends in enumerate(zip(old.outputs, new.outputs, strict=False)):
            yield from _operand(
                f"output {slot} of a body of {a}", ends[0].value, ends[1].value, alignment
            )
    if [bool(value) for value in a.outputs] != [bool(value) for value in b.outputs]:
        yield Change("node", str(a), "has other results")
    if (a.doc_string, a.metadata) != (b.doc_string, b.metadata):
        yield Change("metadata", "nodes", "some have other doc strings or metadata")


def _operand(
    where: str, a: Value | None, b: Value | None, alignment: Alignment
) -> Iterator[Change]:
    if a and b and a.constant and b.constant:
        if a.constant.digest != b.constant.digest:
            yield Change("weight", f"{a.name!r}, {where}", _tensor_change(a.constant, b.constant))
    elif a and b and a.is_input and b.is_input and a.graph.root is not a.graph.module.graph:
        if alignment.slots[a] != alignment.slots.get(b):
            yield Change("node", where, f"was {a.name!r}, is {b.name!r}")
    elif (alignment.values.get(a) if a else None) is not b or (a is None) != (b is None):
        # Where a producer came or went, that is the change.
        went = a and a.producer and not a.constant and a not in alignment.values
        if not went and not (b and b.producer and alignment.is_added(b.producer)):
            yield Change("node", where, f"was {a and a.name!r}, is {b and b.name!r}")


def _loose_weights(old: Model, new: Model) -> Iterator[Change]:
    """Defaults of inputs, and what no node reads as a constant."""
    first, second = (
        {v.name: v.initializer for v in m.graph.initializers if not (v.constant and v.user_count)}
        for m in (old, new)
    )
    for name in {**first, **second}:
        a, b = first.get(name), second.get(name)
        if a is None or b is None:
            yield Change("weight", repr(name), "removed" if b is None else "added")
        elif not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            if a != b:
                yield Change("weight", repr(name), "the sparse data differs")
        elif a.digest != b.digest:
            yield Change("weight", repr(name), _tensor_change(a, b))


def _tensor_change(old: Tensor, new: Tensor) -> str:
    if old.type != new.type:
        return f"{old.type} -> {new.type}"
    a, b = old.array, new.array
    differs = np.asarray((a != b) & ((a == a) | (b == b)))
    if not differs.any():
        return "only the signs of zeros or the bits of NaN differ"
    index = np.unravel_index(differs.argmax(), a.shape)
    first = f"{a[index]!s} -> {b[index]!s}"
    place = f"{differs.sum()} of {a.size} elements differ, first at {list(map(int, index))}"
    return f"{place}: {first}" if a.size > 1 else first
