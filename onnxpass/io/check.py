"""Checking a lowered model, and blaming a pass only for what it broke."""

from __future__ import annotations

import warnings

import onnx

from onnxpass import ops
from onnxpass.errors import InvalidModelError, OnnxpassWarning, one_line
from onnxpass.io.lower import LoweredModel, lower
from onnxpass.ir.graph import Node
from onnxpass.ir.module import Module
from onnxpass.ops.validity import SCHEMA_ERRORS


def lower_checked(module: Module) -> LoweredModel:
    """Lower `module`. A new fault is an error, and one that it was loaded with is a warning."""
    lowered = lower(module)
    fault = checker_fault(lowered.proto)
    if fault is None:
        return lowered
    faults = node_faults(module)
    inherited = None
    if module.origin is not None:
        with module.journal.visiting(module.origin):
            inherited = checker_fault(lower(module).proto)
            old_faults = node_faults(module) if inherited else {}
        # A node that was rebuilt from a faulty one is not to blame either.
        old_ops = {node.op_type for node in old_faults}
        faults = {node: text for node, text in faults.items() if node.op_type not in old_ops}
    for node, text in faults.items():
        raise InvalidModelError(f"{_blamed(node)} is invalid: {text}")
    if inherited is None:
        named = (node for node in module.walk() if node.name and f": {node.name}" in fault)
        culprit = max(named, key=lambda node: len(node.name), default=None)
        raise InvalidModelError(
            f"{_blamed(culprit) if culprit else 'the model'} is invalid: {fault}"
        )
    message = f"the model was loaded with a fault that onnx's checker reports: {inherited}"
    warnings.warn(message, OnnxpassWarning, stacklevel=3)
    return lowered


def checker_fault(proto: onnx.ModelProto) -> str | None:
    """The first fault that onnx's checker finds."""
    try:
        onnx.checker.check_model(proto, full_check=True)
    except SCHEMA_ERRORS as error:
        return one_line(error)
    return None


def node_faults(module: Module) -> dict[Node, str]:
    """Each node that does not fit its schema, given the inferred types of its inputs."""
    return {node: fault for node in module.walk() if (fault := ops.fault(node))}


def _blamed(node: Node) -> str:
    return f"{node}, last touched by the pass {node.touched_by}," if node.touched_by else f"{node}"
