"""The standard ops that combine places: products, windows, reductions and whole layers."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace

from onnxpass.errors import UsageError
from onnxpass.ir.graph import Node
from onnxpass.ops.axes import (
    AxisRule,
    Equation,
    Labels,
    NoRule,
    aligned,
    chosen_axes,
    chosen_axis,
    every_axis,
    relate,
    shape_of,
)
from onnxpass.ops.table import NO_TRAITS, Trait, declare


def _with_parameters(
    node: Node, main: Mapping[int, Labels], own: Mapping[int, str]
) -> list[Labels]:
    """The labels of all operands, where those in `own` are scalars or lie along one axis."""
    return [
        aligned(value, [own[slot]]) if slot in own else main.get(slot, ())
        for slot, value in enumerate(node.inputs)
    ]


def product(node: Node, right: int = 1, parameters: Mapping[int, str] | None = None) -> AxisRule:
    """The rule of a MatMul. `parameters` has the slots of vectors along the rows m or columns n."""
    own = parameters or {}
    ranks = [len(shape_of(node.input(slot))) for slot in (0, right)]
    a, b = (range(2 - rank, 0) for rank in ranks)
    rows, columns = ["m"] if ranks[0] > 1 else [], ["n"] if ranks[1] > 1 else []
    operands = _with_parameters(node, {0: [*a, *rows, "k"], right: [*b, "k", *columns]}, own)
    result = [*max(a, b, key=len), *rows, *columns]
    stretched: dict[int, Labels] = {0: a, right: b, **{slot: [x] for slot, x in own.items()}}
    return relate(node, operands, [result], broadcasts=stretched)


def _gemm(node: Node) -> AxisRule:
    a, b = "km" if node.get("transA") else "mk", "nk" if node.get("transB") else "kn"
    return Equation(f"{a},{b},mn->mn", broadcasts=[2])(node)


def einsum_equation(text: str) -> Equation:
    """An Einsum's equation, with its result written out. Raises `NoRule`."""
    if "->" not in text:
        once = sorted(letter for letter in text if letter.isalpha() and text.count(letter) == 1)
        text = f"{text}->{'...' if '...' in text else ''}{''.join(once)}"
    try:
        return Equation(text)
    except UsageError:
        raise NoRule from None


def _einsum(node: Node) -> AxisRule:
    rule = einsum_equation(node.get("equation"))(node)
    # onnxruntime broadcasts along letters too.
    return AxisRule(tuple(replace(axis, broadcasts=frozenset(axis.operands)) for axis in rule))


def _convolution(node: Node, weight: int, parameters: Mapping[int, str]) -> AxisRule:
    """`parameters` has the slots of the vectors along the output channels, which are labelled o."""
    space = every_axis(node.input(0))[2:]
    filters = ["i", "o"] if node.is_op("ConvTranspose") else ["o", "i"]
    operands = _with_parameters(node, {0: ["n", "i", *space], weight: filters}, parameters)
    # With groups, the weights have the channels of one group on their second axis.
    grouped = filters if node.get("group") != 1 else []
    return relate(
        node,
        operands,
        [["n", "o", *space]],
        mixed=space,
        positional=grouped,
        resized=[*space, *grouped[1:]],
        broadcasts={slot: ["o"] for slot in parameters if not node.is_op("Conv", "ConvTranspose")},
    )


def _pool(node: Node) -> AxisRule:
    labels = every_axis(node.input(0))
    counted = labels[:2] if len(node.results) > 1 else ()  # Indices count across the whole batch.
    space = labels[2:]
    return relate(node, [labels], [labels] * 2, mixed=space, positional=counted, resized=space)


def _global_pool(node: Node) -> AxisRule:
    labels = every_axis(node.input(0))
    return relate(node, [labels], [labels[:2]])


def _reduced(node: Node, gone: list[int]) -> AxisRule:
    labels = every_axis(node.input(0))
    result = [None if axis in gone else axis for axis in labels]
    kept = result if node.get("keepdims") else [axis for axis in result if axis is not None]
    return relate(node, [labels], [kept])


def _reduction(node: Node) -> AxisRule:
    labels = every_axis(node.input(0))
    by_default = [] if node.get("noop_with_empty_axes") else list(labels)
    return _reduced(node, chosen_axes(node, "axes", len(labels)) or by_default)


def _arg_reduction(node: Node) -> AxisRule:
    return _reduced(node, [chosen_axis(node, len(shape_of(node.input(0))))])


def _along_axis(node: Node) -> AxisRule:
    labels = every_axis(node.input(0))
    axis = chosen_axis(node, len(labels))
    cut = [axis] if node.is_op("TopK") else []
    return relate(node, [labels], [labels] * 2, mixed=[axis], resized=cut)


def _softmax(node: Node) -> AxisRule:
    if node.graph.opsets[""] >= 13:
        return _along_axis(node)
    labels = every_axis(node.input(0))
    return relate(node, [labels], [labels], mixed=labels[chosen_axis(node, len(labels)) :])


def _cumulative(node: Node) -> AxisRule:
    labels = every_axis(node.input(0))
    return relate(node, [labels], [labels], positional=[chosen_axis(node, len(labels))])


def layer_normalization(node: Node) -> AxisRule:
    """The rule of a normalization over `axis` and all axes after it."""
    labels = every_axis(node.input(0))
    axis = chosen_axis(node, len(labels), -1)
    parameters = [aligned(value, labels) for value in node.inputs[1:]]
    results = [labels, labels[:axis], labels[:axis]]
    stretched = {1: labels, 2: labels}
    return relate(node, [labels, *parameters], results, mixed=labels[axis:], broadcasts=stretched)


def _batch_normalization(node: Node) -> AxisRule:
    labels = every_axis(node.input(0))
    is_training = node.get("training_mode") or node.output_count > 1 or not node.get("is_test", 1)
    if len(labels) < 2 or not node.get("spatial", 1):
        raise NoRule
    pooled = [axis for axis in labels if axis != 1] if is_training else []
    return relate(node, [labels, *[[1]] * 4], [labels, *[[1]] * 4], mixed=pooled)


def _instance_normalization(node: Node) -> AxisRule:
    labels = every_axis(node.input(0))
    return relate(node, [labels, [1], [1]], [labels], mixed=labels[2:])


def _across_channels(node: Node) -> AxisRule:
    labels = every_axis(node.input(0))
    return relate(node, [labels], [labels], mixed=[1] if node.is_op("LRN") else labels[1:])


def _mean_variance_normalization(node: Node) -> AxisRule:
    labels = every_axis(node.input(0))
    return relate(node, [labels], [labels], mixed=chosen_axes(node, "axes", len(labels)) or labels)


def _recurrent(node: Node) -> AxisRule:
    x, y, state = ("bti", "bt__", "b__") if node.get("layout") else ("tbi", "t_b_", "_b_")
    return Equation(f"{x},__i,,,b,{state},{state}->{y},{state},{state}", mixed="t")(node)


def _attention(node: Node) -> AxisRule:
    q, kv = ("b_q_", "b_k_") if len(shape_of(node.input(0))) == 4 else ("bq_", "bk_")
    operands = f"{q},{kv},{kv},b_qk,b_k_,b_k_,b"
    is_plain = not node.input(6) and not node.get("is_causal")
    has_window = any("window" in name for name in node.attributes)
    return Equation(
        f"{operands}->{q},b_k_,b_k_,b_qk",
        mixed="k",
        positional="" if is_plain and not has_window else "q",
        resized="k",
        broadcasts=[3],
    )(node)


def _rotary_embedding(node: Node) -> AxisRule:
    x = "bhs_" if len(shape_of(node.input(0))) == 4 else "bs_"
    angles = ",,bs" if node.input(3) else "bs_,bs_"
    return Equation(f"{x},{angles}->{x}")(node)


def _grid_sample(node: Node) -> AxisRule:
    image = every_axis(node.input(0))
    points: list[Hashable] = [("point", axis) for axis in image[2:]]
    return relate(node, [image, [0, *points]], [[0, 1, *points]], positional=image[2:])


def _fourier(node: Node) -> AxisRule:
    labels = every_axis(node.input(0))
    axis = [chosen_axis(node, len(labels), -2)]
    return relate(node, [labels[:-1]], [labels[:-1]], mixed=axis, resized=axis)


declare("MatMul", axes=product)
declare("MatMulInteger", axes=lambda node: product(node, 1, {2: "m", 3: "n"}))
declare(
    "QLinearMatMul",
    traits=Trait.STEP,
    axes=lambda node: product(node, 3, {1: "m", 2: "m", 4: "n", 5: "n"}),
)
declare("Gemm", axes=_gemm)
declare("Einsum", axes=_einsum)
declare("Det", axes="...rc->...")

declare("Conv", "ConvTranspose", axes=lambda node: _convolution(node, 1, {2: "o"}))
declare("ConvInteger", axes=lambda node: _convolution(node, 1, {3: "o"}))
declare(
    "QLinearConv",
    traits=Trait.STEP,
    axes=lambda node: _convolution(node, 3, {4: "o", 5: "o", 8: "o"}),
)
declare("AveragePool", "LpPool", axes=_pool)
declare(
    "MaxPool",
    traits=Trait.STEP,
    axes=_pool,
    lacks=lambda node: NO_TRAITS if len(node.results) > 1 else Trait.STEP,
)
declare("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", axes=_global_pool)
declare("GridSample", traits=Trait.STEP, axes=_grid_sample)
declare("RoiAlign", traits=Trait.STEP, axes="nchw,r_,r->rc__", positional="nhw")
declare("AffineGrid", "DeformConv", "MaxUnpool")

declare(
    *("ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin"),
    *("ReduceProd", "ReduceSum", "ReduceSumSquare"),
    traits=Trait.REDUCING,
    axes=_reduction,
)
declare("ReduceLogSum", traits=Trait.REDUCING | Trait.SINGULAR, axes=_reduction)
declare("ArgMax", "ArgMin", traits=Trait.STEP, axes=_arg_reduction)
declare("TopK", traits=Trait.STEP, axes=_along_axis)
declare("CumProd", "CumSum", axes=_cumulative)

declare("LogSoftmax", traits=Trait.SOFTMAX, axes=_softmax)
declare("Softmax", traits=Trait.SOFTMAX | Trait.MASKING, axes=_softmax)
declare("Hardmax", traits=Trait.SOFTMAX | Trait.STEP, axes=_softmax)
declare("LpNormalization", traits=Trait.SINGULAR, axes=_along_axis)
declare("MeanVarianceNormalization", traits=Trait.SINGULAR, axes=_mean_variance_normalization)
declare("LayerNormalization", "RMSNormalization", axes=layer_normalization)
declare("BatchNormalization", axes=_batch_normalization)
declare("InstanceNormalization", axes=_instance_normalization)
declare("GroupNormalization", "LRN", axes=_across_channels)

declare("GRU", "LSTM", "RNN", axes=_recurrent)
declare("Attention", axes=_attention)
declare("RotaryEmbedding", axes=_rotary_embedding)
declare("DFT", axes=_fourier)
declare("STFT", axes="bt_->bt__", mixed="t", resized="t")
declare("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", traits=Trait.SINGULAR)
