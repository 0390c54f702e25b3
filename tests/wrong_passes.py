"""Passes that make a model wrong, or round it in another way, for tests of verification."""

import warnings
from dataclasses import dataclass
from typing import Any

import onnxpass
from onnxpass import Builder, Pass, VerificationError, remove_if_unused
from onnxpass.testing import parse_model


@dataclass(frozen=True)
class SwapOp(Pass):
    """Put another op in the place of each node of one."""

    old: str
    new: str

    def run(self, model, context):
        for node in [node for node in model.walk() if node.is_op(self.old)]:
            node.output.replace_uses(Builder(node.graph).op(self.new, *node.operands))
            remove_if_unused([node.output])


@dataclass(frozen=True)
class Rebuild(Pass):
    """Compute the tensor of one name anew, by a function of a Builder and the old operands."""

    name: str
    build: Any

    def run(self, model, context):
        value = model.value(self.name)
        uses = value.uses
        value.replace_uses(self.build(Builder(value.graph), *value.producer.operands), uses)
        remove_if_unused([value])


def as_division(name):
    """A right rewrite of the product `name`, which rounds in another way."""
    return Rebuild(name, lambda b, x, k: b.Div(b.Mul(b.Mul(x, 3.0), k), 3.0))


def verdict_of(text, pipeline, weights=None, opset=18, **options):
    model = parse_model(text, weights=weights, opset=opset)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", onnxpass.OnnxpassWarning)
            return onnxpass.run(model, pipeline, **options).verdict
    except VerificationError as error:
        return error.verdict
