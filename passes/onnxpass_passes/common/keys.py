"""Hashable descriptions of what a node computes, which are equal only if every bit is."""

from __future__ import annotations

import struct
from collections.abc import Hashable
from typing import Any

from onnxpass import Node, Tensor


def operation_key(node: Node) -> Hashable:
    """The op, its attributes and which outputs it has. The node must have no bodies."""
    known = node.signature
    attributes = {**known.defaults, **node.attributes} if known else node.attributes
    settings = frozenset(zip(attributes, map(_exact, attributes.values()), strict=True))
    return node.domain, node.op_type, node.overload, settings, tuple(map(bool, node.outputs))


def _exact(value: Any) -> Hashable:
    if isinstance(value, int | str):
        return value
    if isinstance(value, tuple):
        return tuple(map(_exact, value))
    if isinstance(value, float):
        return float, struct.pack("d", value)  # 0.0 == -0.0, and NaN != NaN.
    if isinstance(value, Tensor):
        return Tensor, value.digest
    if hasattr(value, "SerializeToString"):
        return bytes(value.SerializeToString(deterministic=True))
    exact: Hashable = value
    return exact
