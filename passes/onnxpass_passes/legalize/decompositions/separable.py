"""Ops that work on each spatial axis by itself, such as Resize and pools, as Gathers.

Which old places each new place reads, and by what weights, has many corner cases. So onnxruntime is
asked: it runs the op along one axis of an identity matrix, and the result is that very table.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from onnxpass import Array, Builder, Model, Node, RunError, Runner, Value
from onnxpass_passes.legalize.building import along

MAX_PROBED = 4096
"""The longest axis for which an identity matrix is made."""
_NEWEST_FORM = 22
"""Resize and the pools are the same at every later opset, which onnxruntime may not run."""


def probed(node: Node, probe: Array, *inputs: Any, **settings: Any) -> Array | None:
    """What the op of `node` gives for `probe`, with these other inputs and attributes."""
    model = Model(min(node.graph.opsets[""], _NEWEST_FORM))
    b = Builder(model)
    b.output(b.op(node.op_type, b.input("x", "float32", probe.shape), *inputs, **settings), "y")
    try:
        return np.asarray(Runner(model, in_process=True).run({"x": probe.astype("f")})["y"])
    except RunError:
        return None


def neighbours(b: Builder, x: Value, weights: Array, axis: int) -> list[tuple[Value, Array]]:
    """Gathers along `axis` with their shares, for a sparse matrix of [old places, new places]."""
    count = np.count_nonzero(weights, axis=0).max(initial=1)
    places = np.argsort(-np.abs(weights), axis=0, kind="stable")[:count]
    shares = np.take_along_axis(weights, places, axis=0)
    # A new place with fewer neighbours reads its nearest several times, each for a part of its
    # share. A share of 0 would make NaN of an infinity.
    is_nearest = shares == 0
    is_nearest[0] = True
    places = np.where(is_nearest, places[0], places)
    shares = np.where(is_nearest, shares[0] / is_nearest.sum(axis=0), shares)
    return [(b.Gather(x, row, axis=axis), share) for row, share in zip(places, shares, strict=True)]


def weighted_sum(b: Builder, x: Value, weights: Array, axis: int) -> Value:
    """`x`, whose rank is known, times a sparse matrix of [old places, new places] along `axis`."""
    assert x.rank is not None
    terms = [
        b.Mul(part, along(b, b.constant(share, x.dtype), axis, x.rank))
        for part, share in neighbours(b, x, weights, axis)
    ]
    return functools.reduce(b.Add, terms)
