"""The default pipeline."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnxpass import Context, Model, Node, Pass, Repeat, Target, UsageError
from onnxpass_passes.cleanup import InlineFunctions, Simplify
from onnxpass_passes.common.portability import harms_some_runtime, is_too_new
from onnxpass_passes.fuse import Fuse

_MAX_ROUNDS = 50
_PLAIN_TARGETS = ("onnx", "onnxruntime")
_CLEAN_UP = InlineFunctions(), Simplify()
_PLANS = ((*_CLEAN_UP, Repeat((Fuse(), Simplify()))), _CLEAN_UP, ())
"""What is tried for a target: the fusions too, the clean-up alone, and nothing."""


@dataclass(frozen=True)
class Optimize(Pass):
    """Make the model smaller or faster, with the same interface and values."""

    recovers = True

    target: str = "onnx"
    """Where the model is to run. With onnx, only standard ops are used. With onnxruntime, openvino,
    opencv or tract, the result is checked and timed there. Or the path of a .toml profile."""
    opset: int | None = None
    """Convert to this opset first, which unlocks fusions into newer ops."""
    skip: tuple[str, ...] = ()
    """Passes and rules to leave out, by the names that the report of a run shows."""
    keep_functions: bool = False
    """Optimize inside the model's functions, instead of inlining them."""
    static: bool = False
    """Fix the inputs' shapes to those of the first feeds, as some runtimes need."""
    reproducer: str | None = None
    """If the target's runtime fails, save the smallest model that shows it to this .onnx file."""

    def run(self, model: Model, context: Context) -> None:
        kept = [InlineFunctions.pass_name] if self.keep_functions else []
        with context.skipping([*self.skip, *kept]):
            self._optimize(model, context)

    def _optimize(self, model: Model, context: Context) -> None:
        target = None if self.target in _PLAIN_TARGETS else self._find_target()
        if self.static or target:  # Plain optimize does not wait for this import.
            from onnxpass_passes.targets import Adaptation, fix_shapes
        if self.static:
            fix_shapes(model, context)
        if self.opset is not None:
            context.run(f"convert_opset(version={self.opset})")
        if target:
            Adaptation(model, context, target, _PLANS, self.reproducer).run()
            return
        if self.target == "onnxruntime":
            context.run("tune")
            return
        with context.refusing(self._objection):
            context.run(InlineFunctions(), Simplify())
            # Each reaches its own fixed point, so one that changes nothing ends the work.
            for _ in range(_MAX_ROUNDS):
                if not (context.run(Fuse()) and context.run(Simplify())):
                    break
        model.refresh_annotations(only_stale=True)

    def _objection(self, node: Node) -> str | None:
        """Without a target, the result has to suit every runtime that the original suited."""
        return harms_some_runtime(node) or (is_too_new(node) if self.opset is None else None)

    def _find_target(self) -> Target:
        target = Target.find(self.target, others=_PLAIN_TARGETS)
        if self.opset is None:
            return target
        if self.opset not in target.opsets:
            raise UsageError(f"{target.name} does not read opset {self.opset}; leave --opset out")
        return replace(target, opsets=range(self.opset, self.opset + 1))
