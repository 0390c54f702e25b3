"""The standard ops that keep the shape of their operands, and those that make a tensor anew."""

from __future__ import annotations

from onnxpass.ir.graph import Node
from onnxpass.ir.types import DType
from onnxpass.ops.axes import (
    AxisRule,
    NoRule,
    aligned,
    chosen_axis,
    every_axis,
    relate,
    shape_of,
)
from onnxpass.ops.table import NO_TRAITS, Trait, declare


def _before_broadcasting(node: Node) -> Trait:
    """Up to opset 7, some of these ops broadcast in another way or not at all."""
    if node.attributes.get("broadcast"):
        return Trait.ELEMENTWISE | Trait.COMMUTATIVE
    return Trait.ELEMENTWISE if node.graph.opsets[""] < 8 else NO_TRAITS


def _cast_lacks(node: Node) -> Trait:
    source, target = node.operands[0].dtype, node.output.dtype
    from_whole = source.is_integer or source is DType.BOOL
    return Trait.STEP if from_whole or (target.is_float and target.bits >= 16) else NO_TRAITS


def _dropout_lacks(node: Node) -> Trait:
    is_training = node.get("training_mode", False) not in (False, (False,))
    return NO_TRAITS if is_training or not node.get("is_test", 1) else Trait.RANDOM


def _prelu(node: Node) -> AxisRule:
    if node.graph.opsets[""] < 7:  # Then the slope belongs to the channels.
        raise NoRule
    x, slope = (range(-len(every_axis(value)), 0) for value in node.inputs)
    return relate(node, [x, slope], [max(x, slope, key=len)], broadcasts={0: x, 1: slope})


def _quantization(node: Node) -> AxisRule:
    """The scale and the zero point belong to the whole tensor, to one axis, or to blocks on it."""
    x, scale = every_axis(node.input(0)), shape_of(node.input(1))
    if node.get("block_size"):
        axis = {chosen_axis(node, len(x))}
        return relate(node, [x, x, x], [x], positional=axis, resized=axis)
    if scale in ((), (1,)):
        return relate(node, [x], [x])
    own = [chosen_axis(node, len(x))]
    parameters = [aligned(node.input(slot), own) for slot in (1, 2)]
    return relate(node, [x, *parameters], [x], broadcasts={1: own, 2: own})


def _dynamic_quantization(node: Node) -> AxisRule:
    x = every_axis(node.input(0))
    return relate(node, [x], [x], mixed=x)


declare(
    *("Abs", "Asinh", "Atan", "BitwiseNot", "Cos", "Cosh", "IsInf", "IsNaN", "LeakyRelu", "Neg"),
    *("Not", "RegexFullMatch", "Sin", "Sinh", "Softsign", "Tan"),
    traits=Trait.UNARY,
)
declare(
    *("Celu", "Clip", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "Mish", "Relu"),
    *("Selu", "Sigmoid", "Softplus", "Swish", "Tanh"),
    traits=Trait.UNARY | Trait.MASKING,
)
declare("Identity", traits=Trait.UNARY | Trait.MOVING)
declare("Ceil", "Floor", "Round", "Shrink", "ThresholdedRelu", traits=Trait.UNARY | Trait.STEP)
declare("Sign", traits=Trait.UNARY | Trait.STEP | Trait.SINGULAR)
declare(
    *("Acos", "Acosh", "Asin", "Atanh", "Log", "Reciprocal", "Sqrt"),
    traits=Trait.UNARY | Trait.SINGULAR,
)
declare("Cast", traits=Trait.UNARY | Trait.STEP, lacks=_cast_lacks)
declare("CastLike", traits=Trait.STEP, axes="...->...", lacks=_cast_lacks)

for _traits, _op_types in {
    NO_TRAITS: ("BitShift", "StringConcat", "Sub"),
    Trait.COMMUTATIVE: (
        *("Add", "And", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Mean", "Or", "Sum", "Xor"),
    ),
    Trait.MASKING: ("Where",),
    Trait.MASKING | Trait.COMMUTATIVE: ("Max", "Min", "Mul"),
    Trait.SINGULAR: ("Div", "Pow"),
    Trait.STEP: ("Mod",),
    Trait.COMPARING | Trait.STEP: ("Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    Trait.COMPARING | Trait.STEP | Trait.COMMUTATIVE: ("Equal",),
}.items():
    declare(*_op_types, traits=Trait.ELEMENTWISE | _traits, lacks=_before_broadcasting)

declare("PRelu", axes=_prelu)
declare("QuantizeLinear", traits=Trait.STEP, axes=_quantization)
declare("DequantizeLinear", axes=_quantization)
declare("DynamicQuantizeLinear", traits=Trait.STEP, axes=_dynamic_quantization)

declare("Dropout", traits=Trait.RANDOM, axes="...->...,...", lacks=_dropout_lacks)
declare("Bernoulli", "RandomNormalLike", "RandomUniformLike", traits=Trait.RANDOM, axes="...->...")
declare("Multinomial", traits=Trait.RANDOM, axes="bc->b_")
declare("RandomNormal", "RandomUniform", traits=Trait.RANDOM)

declare("Range", traits=Trait.STEP)
declare("BlackmanWindow", "HammingWindow", "HannWindow")
declare("Constant", "ConstantOfShape", "EyeLike", "Shape", "Size")
