"""tract, as version 0.23 behaves."""

from __future__ import annotations

from onnxpass import Node, Target
from onnxpass_passes.targets import workarounds
from onnxpass_passes.targets.candidates import CANDIDATES

_LACKING = (
    *("AffineGrid", "BitCast", "CausalConvWithState", "CenterCropPad", "Col2Im", "Compress"),
    *("CumProd", "DeformConv", "Det", "LinearAttention", "Loop", "LpPool", "MaxUnpool"),
    *("NegativeLogLikelihoodLoss", "ReverseSequence", "SoftmaxCrossEntropyLoss", "TensorScatter"),
    *("Unique", "Upsample"),
)


def _objection(node: Node) -> str | None:
    if node.is_op(*_LACKING):
        return f"tract has no {node.op_type}"
    if node.is_op("Pad") and node.get("mode") == "wrap":
        return "tract has no Pad that wraps"
    if workarounds.runs_backwards(node):
        return "tract runs a reverse layer forwards"
    return None


TARGET = Target(
    "tract",
    objections=_objection,
    decompositions=(workarounds.reverse_by_slices,),
    candidates=CANDIDATES,
    backend="tract",
    preparations=(workarounds.NameDims(), workarounds.DropStatedShapes()),
)
