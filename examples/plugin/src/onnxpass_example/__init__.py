"""For onnxpass: a custom op, an optimization made of one rule, and an edit with a contract."""

from dataclasses import dataclass, replace

from onnxpass import (
    Builder,
    Context,
    Contract,
    Edit,
    Feeds,
    Model,
    Outputs,
    PassError,
    RulePass,
    Trial,
    Value,
    op,
    ops,
    rule,
    variables,
)

x, y = variables("x y")

# With this, shapes are inferred through the op, and passes such as unfreeze follow its axes.
ops.declare("ScaledNorm", domain="example", axes="...c,c->...c", mixed="c")


@rule(x + op.Neg(y))
def subtract_instead(b: Builder, x: Value, y: Value) -> Value:
    return b.Sub(x, y)


@dataclass(frozen=True)
class FuseSubtraction(RulePass):
    """Turn the addition of a negated value into one subtraction."""

    rules = (subtract_instead,)


@dataclass(frozen=True)
class ScaleOutputs(Edit):
    """Multiply every output by a number."""

    factor: float
    """The number to multiply by."""

    def apply(self, model: Model, context: Context) -> Contract:
        b, outputs = Builder(model), model.graph.outputs
        for output in outputs:
            if not output.value.dtype.is_float:
                raise PassError(f"the output {output.name!r} is not a float. Use retype first.")
        model.graph.set_outputs([replace(o, value=b.Mul(o.value, self.factor)) for o in outputs])
        return _Scaled(self.factor)


@dataclass(frozen=True)
class _Scaled(Contract):
    factor: float

    def expected(self, trial: Trial, feeds: Feeds) -> Outputs:
        return {name: array * self.factor for name, array in trial.before.run(feeds).items()}
