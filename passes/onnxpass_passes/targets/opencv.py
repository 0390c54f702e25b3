"""OpenCV's dnn module, as versions 4.14 and 5.1 behave. They have little in common."""

from __future__ import annotations

from onnxpass import MissingRuntimeError, Node, Target, backend_version
from onnxpass_passes.targets import workarounds
from onnxpass_passes.targets.candidates import CANDIDATES

_LACKING = ("Col2Im", "DeformConv", "ReverseSequence", "RotaryEmbedding", "TensorScatter")
_LACKING_IN_4 = (
    *("AffineGrid", "BitCast", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"),
    *("CastLike", "CausalConvWithState", "CenterCropPad", "Compress", "ConvInteger", "CumProd"),
    *("Det", "EyeLike", "GridSample", "Hardmax", "If", "IsInf", "IsNaN", "LinearAttention", "Loop"),
    *("LpNormalization", "LpPool", "MatMulInteger", "MaxUnpool", "NegativeLogLikelihoodLoss"),
    *("NonMaxSuppression", "NonZero", "OneHot", "Range", "RMSNormalization", "RNN", "Scan", "Size"),
    *("SoftmaxCrossEntropyLoss", "Trilu", "Unique", "Attention"),
)


def _objection(node: Node) -> str | None:
    if node.is_op(*_LACKING):
        return f"OpenCV has no {node.op_type}"
    if workarounds.is_one_plus_tanh(node):
        return "OpenCV can crash on a Gelu that is spelled out with Tanh"
    return None


def _objection_in_4(node: Node) -> str | None:
    if node.is_op(*_LACKING_IN_4):
        return f"OpenCV 4 has no {node.op_type}"
    if node.is_op("Unsqueeze") and len(node.get("axes") or ()) > 1:
        return "OpenCV 4 adds only one axis at a time"
    if node.is_op("Slice") and isinstance(steps := node.get("steps"), tuple) and min(steps) < 0:
        return "OpenCV 4 does not slice backwards"
    if node.is_op("Clip") and node.output.dtype.is_integer:
        return "OpenCV 4 clips only floats"
    if node.is_op("Pad") and node.get("mode") != "constant":
        return "OpenCV 4 pads reliably only with a constant"
    if node.is_op("DynamicQuantizeLinear") or workarounds.runs_backwards(node):
        return f"OpenCV 4 computes this {node.op_type} wrongly"
    if workarounds.counts_its_padding(node):
        return "OpenCV 4 leaves the padding out of an average"
    if workarounds.reads_stored_bools(node):
        return "OpenCV 4 reads no constant of bools"
    return _objection(node)


OPENCV_5 = Target(
    "opencv",
    objections=_objection,
    decompositions=(workarounds.tanh_as_sigmoid,),
    candidates=CANDIDATES,
    backend="opencv",
)
OPENCV_4 = Target(
    "opencv",
    objections=_objection_in_4,
    decompositions=(
        workarounds.tanh_as_sigmoid,
        workarounds.pad_before_pool,
        workarounds.store_bools_as_floats,
        workarounds.reverse_by_slices,
    ),
    candidates=CANDIDATES,
    backend="opencv",
    external_data=False,
)


def installed_target() -> Target:
    """The target for the installed version. Without one it is 4, whose rewrites suit 5 too."""
    try:
        return OPENCV_4 if backend_version("opencv").startswith("4.") else OPENCV_5
    except MissingRuntimeError:
        return OPENCV_4
