"""Decomposing an op by the function body with which onnx defines it."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

import numpy as np
import onnx
from onnx import inliner

from onnxpass import Builder, Graph, Model, Node, OnnxpassError, Value, op, rule, run
from onnxpass_passes.cleanup import Simplify
from onnxpass_passes.common.ranges import limits
from onnxpass_passes.legalize.decompositions.declaring import decomposition
from onnxpass_passes.legalize.opsets.restating import NoEqualError
from onnxpass_passes.legalize.opsets.switching import (
    alone,
    inputs_when_alone,
    likeness,
    switch_opset,
)

# Ops whose bodies do not compute what the op does in a runtime. We have our own for most.
_UNFAITHFUL = {
    "Attention": "a row that is masked with the lowest float is not seen to be masked",
    "Clip": "Max and Min are simpler",
    "DynamicQuantizeLinear": "an input of zeros gives NaN",
    "GroupNormalization": "E[x^2] - E[x]^2 cancels when the mean is large",
    "LayerNormalization": "E[x^2] - E[x]^2 cancels when the mean is large",
    "MeanVarianceNormalization": "E[x^2] - E[x]^2 cancels when the mean is large",
    "Range": "it is a Loop",
    "ReduceLogSumExp": "Exp overflows",
    "Softplus": "Exp overflows",
}
_HAS_RIGHT_ATTENTION = onnx.defs.onnx_opset_version() > 24
"""In onnx 1.19 its body gives the query heads the wrong shared keys."""
_MASKED_SCORES = 2
"""The qk_matmul_output_mode in which Attention returns its scores with the mask added."""

_bodies: weakref.WeakKeyDictionary[Graph, dict[Hashable, Model | None]] = (
    weakref.WeakKeyDictionary()
)


@rule(op.any)
def expand_definition(b: Builder, root: Node) -> list[Value | None] | None:
    """An op that onnx defines by a function, such as Gelu or HardSwish -> that function's body."""
    return None if root.op_type in _UNFAITHFUL or root.bodies else _inline_body(b, root)


@decomposition("Attention")
def expand_attention(b: Builder, root: Node) -> list[Value | None] | None:
    """Attention -> its body, with masks read as onnxruntime reads them.

    There the lowest float masks as minus infinity does: a row that is all masked gives zeros.
    """
    if not _HAS_RIGHT_ATTENTION:
        return None
    inputs, mask, dtype = list(root.inputs), root.input(3), root.operands[0].dtype
    lowest = np.array(limits(dtype).low, dtype.numpy)
    is_additive = mask is not None and mask.dtype is dtype
    if is_additive:
        inputs[3] = b.Where(b.Greater(mask, lowest), mask, -np.inf)
    labels = [value.name if value else None for value in root.outputs]
    results = _inline_body(b, b.graph.add_node(root.op_type, inputs, root.attributes, labels))
    scores = results[3] if results and len(results) > 3 else None
    if results and scores and root.get("qk_matmul_output_mode") == _MASKED_SCORES:
        is_as_long = mask and mask.shape and scores.shape and mask.shape[-1] == scores.shape[-1]
        results[3] = b.Max(scores, b.Min(mask, lowest) if is_additive and is_as_long else lowest)
    return results


def _inline_body(b: Builder, node: Node) -> list[Value | None] | None:
    known = _bodies.setdefault(node.graph.root, {})
    key = likeness(node)
    if key not in known:
        known[key] = _body(node)
    if (body := known[key]) is None:
        return None
    results = iter(b.inline(body.graph, inputs_when_alone(node)))
    return [value and next(results) for value in node.outputs]


def _body(node: Node) -> Model | None:
    """A model that computes what `node` does in other ops, simplified for its operands' types."""
    if node.signature is None or node.domain:
        return None
    schema, opset = node.signature.schema, node.graph.opsets[""]
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined]
    if not versions:
        return None
    # A body is written in the ops of one opset, which may be newer than the op itself.
    model = alone(node)
    for copy in model.graph.nodes:  # The inliner of onnx 1.19 does not fill in defaults.
        copy.attributes = {**node.signature.defaults, **copy.attributes}
    model.opsets = {"": max((v for v in versions if v <= opset), default=min(versions))}
    try:
        model.transform_proto(_with_body_inlined)
        run(model, Simplify(), verify=False)
        switch_opset(model, "", opset)
    except (NoEqualError, OnnxpassError, RuntimeError, onnx.checker.ValidationError):
        return None
    return None if node.op_type in model.op_counts() else model


def _with_body_inlined(proto: onnx.ModelProto) -> onnx.ModelProto:
    # Some bodies depend on the operands' types, which the inliner does not read from initializers.
    proto.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in proto.graph.initializer
    )
    called = [("", node.op_type) for node in proto.graph.node]
    return inliner.inline_selected_functions(proto, called, inline_schema_functions=True)


RULES = (expand_definition, expand_attention)
