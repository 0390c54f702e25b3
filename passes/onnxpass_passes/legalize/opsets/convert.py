"""The pass that converts a model to another opset.

It treats the opset as a target. Nodes that have no equal there are first decomposed, at the model's
own opset, into nodes that have. Then the opset is switched, and each node is restated.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import onnx

from onnxpass import Builder, Context, Model, Node, Pass, PassError, UsageError, did_you_mean
from onnxpass_passes.cleanup import InlineFunctions
from onnxpass_passes.legalize.decompositions import LIBRARY
from onnxpass_passes.legalize.legalizer import Legalizer
from onnxpass_passes.legalize.opsets import classical
from onnxpass_passes.legalize.opsets.restating import NoEqualError
from onnxpass_passes.legalize.opsets.switching import Probe, load_fault, switch_opset

_EXACT = [rule for rule in LIBRARY if not rule.approximates]


@dataclass(frozen=True)
class ConvertOpset(Pass):
    """Convert the model, with its subgraphs and functions, to another opset.

    An op or option that the opset lacks is decomposed into ops that it has. The IR version is
    raised if the opset needs it. A node that has no exact equal at that opset, or that onnxruntime
    could no longer run, is named and nothing is changed.
    """

    version: int
    """The version to convert to, higher or lower."""
    domain: str = ""
    """The standard domain, or "ai.onnx.ml" for classical models."""

    def run(self, model: Model, context: Context) -> None:
        domain = "" if self.domain == "ai.onnx" else self.domain
        if model.opsets.get(domain) == self.version:
            return
        _require_runnable(domain, self.version)
        probe = Probe(domain, self.version)
        if model.functions and _needs_types_of_calls(model, context, probe):
            context.run(InlineFunctions())
            context.note("inlined the functions, whose conversion depends on how they are called")
        if left := Legalizer(model, context, probe, _EXACT).run():
            raise PassError(_refusal(left, self.version))
        try:
            switch_opset(model, domain, self.version)
        except NoEqualError as error:
            assert error.node is not None
            raise PassError(_refusal({error.node: str(error)}, self.version)) from None
        model.refresh_annotations(only_stale=True)


def _needs_types_of_calls(model: Model, context: Context, probe: Probe) -> bool:
    """Whether the functions, in which no type is known, cannot be converted as they stand."""
    with context.tentatively():
        left = Legalizer(model, context, probe, _EXACT).run()
        if any(node.graph.root is not model.graph for node in left):
            return True
        context.run(InlineFunctions())
        return not left and any(map(probe, model.graph.walk()))


def _refusal(left: dict[Node, str], version: int) -> str:
    node, reason = next(iter(left.items()))
    root = node.graph.root
    place = "" if root is root.module.graph else f" in the function {root.name!r}"
    others = sorted({other.op_type for other in left} - {node.op_type})
    more = f". Nor can {', '.join(others)}" if others else ""
    return f"cannot convert {node}{place} to opset {version}: {reason.rstrip('.')}{more}"


def _require_runnable(domain: str, version: int) -> None:
    newest = {
        "": onnx.defs.onnx_opset_version(),
        classical.DOMAIN: onnx.defs.onnx_ml_opset_version(),
    }
    if domain not in newest:
        hint = did_you_mean(domain, ["ai.onnx", classical.DOMAIN])
        raise UsageError(f"onnx does not define the opsets of {domain!r}.{hint}")
    if not 1 <= version <= newest[domain]:
        raise UsageError(f"there is no opset {version}; onnx knows 1 to {newest[domain]}")
    if not domain and not is_runnable(version):
        usable = next(filter(is_runnable, range(version, 0, -1)))
        raise PassError(f"this onnxruntime cannot run opset {version}; choose {usable} or lower")


@functools.cache
def is_runnable(version: int) -> bool:
    """Whether onnxruntime loads models of this version of the standard opset."""
    model = Model(version)
    b = Builder(model)
    b.output(b.Identity(b.input("x", "float32", [1])))
    return load_fault(model) is None
