"""A target and its backend: onnx's reference evaluator, as if it had no Softsign."""

from pathlib import Path

import onnx
from onnx.reference import ReferenceEvaluator

from onnxpass import Builder, Feeds, Node, Outputs, Runtime, Target, Value, op, rule, variables

(x,) = variables("x")


class Backend:
    version = onnx.__version__

    def load(self, path: Path, settings: Runtime) -> "Session":
        return Session(path)


class Session:
    def __init__(self, path: Path) -> None:
        self.evaluator = ReferenceEvaluator(onnx.load(path))

    def run(self, feeds: Feeds) -> Outputs:
        return dict(zip(self.evaluator.output_names, self.evaluator.run(None, feeds), strict=True))


def objections(node: Node) -> str | None:
    return "it has no Softsign" if node.is_op("Softsign") else None


@rule(op.Softsign(x))
def expand_softsign(b: Builder, x: Value) -> Value:
    return b.Div(x, b.Add(b.Abs(x), 1.0))


TARGET = Target("example", range(13, 22), objections, (expand_softsign,), backend="example")
