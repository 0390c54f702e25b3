"""Inference for If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxpass import dims
from onnxpass.analysis.facts import Facts, NotKnown, Site, agreed, axis_of
from onnxpass.ir.graph import Graph
from onnxpass.ir.types import DType, OtherType, TensorType, type_from_proto

RunBody = Callable[[Graph, Sequence[Facts]], Sequence[Facts]]
"""Infers a body's outputs from facts assumed of its inputs."""


def join(a: Facts, b: Facts, key: str) -> Facts:
    """What holds for a value that is one of two."""
    if not isinstance(a.type, TensorType) or not isinstance(b.type, TensorType):
        return Facts(a.type if isinstance(a.type, OtherType) and a.type == b.type else None)
    left, right = a.known_shape, b.known_shape
    if left is None or right is None or len(left) != len(right):
        return Facts.of(a.dtype or b.dtype, None)
    pairs = enumerate(zip(left, right, strict=True))
    shape = [x if x == y else dims.anonymous(f"{key}.{axis}") for axis, (x, y) in pairs]
    return Facts.of(a.dtype or b.dtype, shape)


def body_inputs(site: Site, body: Graph, run: RunBody) -> list[Facts]:
    """What holds for a body's inputs in every iteration."""
    _require_counts(site)
    declared = [Facts(type_from_proto(value.declared)) for value in body.inputs]
    if site.node.is_op("Loop"):
        # onnxruntime gives these two the rank that the body declares.
        fixed = [
            Facts.of(dtype, None if stated.known_shape is None else (1,) * len(stated.shape))
            for dtype, stated in zip((DType.INT64, DType.BOOL), declared, strict=False)
        ]
        return [*fixed, *_invariants(site, body, fixed, run)]
    if _is_scan(site):
        states = len(site.inputs) - site.attributes["num_scan_inputs"]
        items = []
        for facts, axis in zip(site.inputs[states:], _scan_input_axes(site), strict=True):
            shape = facts.known_shape
            axis = axis_of(axis, len(shape)) if shape else 0
            items.append(Facts.of(facts.dtype, shape and shape[:axis] + shape[axis + 1 :]))
        return [*(Facts(facts.type) for facts in site.inputs[:states]), *items]
    return [Facts.of(facts.dtype, None) if facts.dtype else Facts() for facts in declared]


def owner_outputs(site: Site, outputs_of: Callable[[Graph], list[Facts]]) -> list[Facts]:
    """The facts of the outputs of a node that has bodies."""
    _require_counts(site)
    if site.node.is_op("If"):
        yes, no = (outputs_of(site.attributes[name]) for name in ("then_branch", "else_branch"))
        condition = site.inputs[0].contents
        if condition is not None and condition.size == 1 and isinstance(condition.item(), int):
            return yes if condition.item() else no
        return [join(*pair, f"{site.key}.{i}") for i, pair in enumerate(zip(yes, no, strict=True))]
    if site.node.is_op("Loop"):
        body, initial = site.attributes["body"], site.inputs[2:]
        results = outputs_of(body)[1:]
        finals = [join(facts, results[i], f"{site.key}.{i}") for i, facts in enumerate(initial)]
        trips = site.fresh(0, -1)
        stacked = range(len(initial), len(results))
        return finals + [_stack(site, body, results[i], i + 1, trips, 0) for i in stacked]
    if _is_scan(site):
        body = site.attributes["body"]
        results, states = outputs_of(body), len(site.inputs) - site.attributes["num_scan_inputs"]
        scanned = zip(site.inputs[states:], _scan_input_axes(site), strict=True)
        lengths = (f.shape[axis_of(axis, len(f.shape))] for f, axis in scanned if f.known_shape)
        length = agreed([*lengths, site.fresh(0)])
        axes = site.ints("scan_output_axes", [0] * (len(results) - states))
        stacks = [_stack(site, body, results[i], i, length, a) for i, a in enumerate(axes, states)]
        return [Facts(facts.type) for facts in site.inputs[:states]] + stacks
    return []


def _require_counts(site: Site) -> None:
    """Raise `NotKnown` unless the node and its bodies agree on how many values they pass."""
    node, operands = site.node, len(site.inputs)
    counts = [len(body.outputs) for body in node.bodies]
    if node.is_op("If"):
        fits = operands == 1 and {"then_branch", "else_branch"} <= site.attributes.keys()
        fits = fits and counts[0] == counts[1]
    elif node.is_op("Loop"):
        fits = "body" in site.attributes and counts[0] >= operands - 1
    elif _is_scan(site):
        scanned = site.attributes.get("num_scan_inputs", 0)
        stacked = counts[0] - operands + scanned
        fits = "body" in site.attributes and 0 < scanned <= operands and stacked >= 0
        fits = fits and len(_scan_input_axes(site)) == scanned
        fits = fits and len(site.ints("scan_output_axes")) in (0, stacked)
    else:
        fits = True
    if not fits:
        raise NotKnown


def _is_scan(site: Site) -> bool:
    return site.node.is_op("Scan") and site.node.graph.opsets[""] >= 9


def _scan_input_axes(site: Site) -> list[int]:
    return site.ints("scan_input_axes", [0] * site.attributes["num_scan_inputs"])


def _invariants(site: Site, body: Graph, fixed: list[Facts], run: RunBody) -> list[Facts]:
    """Assume that the carried values keep their first shapes, and weaken that until it holds."""
    assumed = [Facts(facts.type) for facts in site.inputs[2:]]
    while True:
        results = run(body, [*fixed, *assumed])[1:]
        weaker = [join(facts, results[i], f"{site.key}.in{i}") for i, facts in enumerate(assumed)]
        if [facts.type for facts in weaker] == [facts.type for facts in assumed]:
            return assumed
        assumed = weaker


def _stack(site: Site, body: Graph, item: Facts, slot: int, count: dims.Dim, axis: int) -> Facts:
    # After no iteration, onnxruntime takes the item's shape from what the body declares.
    stated = Facts(type_from_proto(body.outputs[slot].declared))
    shape = join(item, stated, f"{site.key}.stack{slot}").known_shape
    if shape is None:
        return Facts.of(item.dtype, None)
    sizes = [d if isinstance(d, int) else site.fresh(a + 1, slot) for a, d in enumerate(shape)]
    sizes.insert(axis_of(axis, len(sizes) + 1), count)
    return Facts.of(item.dtype, sizes)
