"""Upsampling as late as possible, so that the convolutions around it work on the small image."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxpass import (
    Builder,
    DType,
    Node,
    RulePass,
    Value,
    constants,
    op,
    ops,
    optional,
    rule,
    variables,
)
from onnxpass.ops import Trait
from onnxpass_passes.common.exactness import rounding_rule
from onnxpass_passes.common.shapes import known_shape

x, size = variables("x size")
weight, bias = constants("weight bias")

_spread = op.DepthToSpace(x, blocksize=size)


@rounding_rule(op.ConvTranspose(x, weight, optional(bias), ...), since_opset=11, keeps_zeros=True)
def conv_transpose_to_depth_to_space(
    b: Builder, root: Node, x: Value, weight: Value, bias: Value | None
) -> Value | None:
    """A ConvTranspose whose windows just tile the result is a 1x1 Conv and a DepthToSpace."""
    kernel, strides = known_shape(weight)[2:], root.get("strides", ())
    if len(kernel) != 2 or len({*kernel, *strides}) != 1 or not strides or not _is_plain(root):
        return None
    by_place = np.asarray(weight.array).transpose(2, 3, 1, 0)
    filters = by_place.reshape(-1, by_place.shape[-1], 1, 1)
    offsets = None if bias is None else np.tile(np.asarray(bias.array), strides[0] ** 2)
    return b.DepthToSpace(b.Conv(x, filters, offsets), blocksize=strides[0])


@rule(op(*ops.named(Trait.UNARY))(_spread, ...))
def activate_before_spreading(b: Builder, root: Node, x: Value, size: int) -> Value | None:
    """An activation comes before a DepthToSpace, where the runtime can fuse it with the Conv."""
    if root.output.dtype is not x.dtype:  # DepthToSpace has kernels for few types.
        return None
    return b.DepthToSpace(b.like(root, x, *root.inputs[1:]).output, blocksize=size)


@rounding_rule(op.Conv(_spread, weight, optional(bias), ...), keeps_zeros=True)
def convolve_before_spreading(
    b: Builder, root: Node, x: Value, size: int, weight: Value, bias: Value | None
) -> Value | None:
    """A 1x1 Conv that has fewer channels out than in comes before a DepthToSpace."""
    filters = np.asarray(weight.array)
    if filters.shape[2:] != (1, 1) or filters.shape[0] >= filters.shape[1] or not _is_plain(root):
        return None
    if set(root.get("strides", ())) - {1}:
        return None
    offsets = None if bias is None else np.tile(np.asarray(bias.array), size**2)
    grouped = b.Conv(x, np.tile(filters, (size**2, 1, 1, 1)), offsets, group=size**2)
    return b.DepthToSpace(grouped, blocksize=size)


def _is_plain(node: Node) -> bool:
    extras = (*node.get("pads", ()), *node.get("output_padding", ()))
    if any(extras) or set(node.get("dilations", ())) - {1} or node.get("output_shape"):
        return False
    is_float32 = node.output.dtype is DType.FLOAT32
    return is_float32 and node.get("group") == 1 and node.get("auto_pad") in ("NOTSET", "VALID")


@dataclass(frozen=True)
class UpsampleLast(RulePass):
    """Turn ConvTranspose into Conv and DepthToSpace, and do the work that follows before that."""

    rules = (conv_transpose_to_depth_to_space, activate_before_spreading, convolve_before_spreading)
