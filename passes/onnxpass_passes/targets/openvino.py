"""OpenVINO, as version 2026.5 behaves on the CPU."""

from __future__ import annotations

from onnxpass import Node, Target
from onnxpass_passes.targets.candidates import CANDIDATES
from onnxpass_passes.targets.workarounds import is_huge_mask_product, shield_mask_product

_LACKING = ("BitCast", "CausalConvWithState", "CumProd", "Det", "LinearAttention")


def _objection(node: Node) -> str | None:
    if node.is_op(*_LACKING):
        return f"OpenVINO has no {node.op_type}"
    if node.is_op("Pad") and node.get("mode") == "wrap":
        return "OpenVINO has no Pad that wraps"
    if is_huge_mask_product(node):
        return "OpenVINO multiplies this mask out, and so loses what is added to it"
    return None


TARGET = Target(
    "openvino",
    objections=_objection,
    decompositions=(shield_mask_product,),
    candidates=CANDIDATES,
    backend="openvino",
)
