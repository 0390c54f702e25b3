"""Valid nodes that some widely used runtime refuses, gets wrong or runs slowly.

Plain `optimize` refuses the rewrites that would bring one into a model. Each function here is an
objection for `Context.refusing`.
"""

from __future__ import annotations

import math

from onnxpass import Node

_FIRST_HARD_SWISH = 14


def harms_some_runtime(node: Node) -> str | None:
    """Why a model that runs well in OpenVINO, OpenCV, tract and MNN may not with this node."""
    if node.is_op("AveragePool") and node.get("count_include_pad") and any(node.get("pads", ())):
        return "OpenCV 4 and MNN do not count the padding of an AveragePool"
    if node.is_op("Unsqueeze") and isinstance(axes := node.get("axes"), tuple) and len(axes) > 1:
        return "OpenCV 4 adds one axis at a time"
    is_old = node.graph.opsets.get("", 0) < _FIRST_HARD_SWISH
    if (
        node.is_op("HardSigmoid")
        and is_old
        and math.isclose(node.get("alpha"), 1 / 6, rel_tol=1e-6)
    ):
        return "OpenVINO fuses a hard swish into a Conv only as a HardSwish or with a Clip"
    return None


def is_too_new(node: Node) -> str | None:
    """Why this op of opset 23 should be there only if the user asks for that opset."""
    if node.is_op("Attention", "RMSNormalization", "RotaryEmbedding"):
        return f"OpenCV and MNN cannot run {node.op_type}"
    return None
