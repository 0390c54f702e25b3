"""Reading a shape that a match has already shown to be known."""

from __future__ import annotations

from onnxpass import Shape, Value


def known_shape(value: Value) -> Shape:
    """The dims of `value`, whose rank the caller has made sure of."""
    shape = value.shape
    assert shape is not None, f"the rank of {value.name!r} is not known"
    return shape
