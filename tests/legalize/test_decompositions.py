"""Each decomposition by value, on hard inputs and empty axes, and at a near miss."""

import functools
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxpass
from generated_checks import accepted_runs, assert_close, session
from hard_inputs import hard_array
from onnxpass import Pass, Rule
from onnxpass_passes.legalize.decompositions import LIBRARY
from protos import parse
from rule_cases import build

RULES = {rule.name: rule for rule in LIBRARY}
X, IMAGE = "float[N,4] x", "float[N,4,3,2] x"
PICTURE = "(float[1,4,5,4] x) => (float[?,?,?,?] y)"
SIX = "float[N,2,1,3,2,2] x"

# By rule: graphs that it rewrites, as (inputs, body, opset). The rule is tried at the node of `y`.
HITS = {
    "take_known_branch": [(X, "s = Shape(x)  n = Gather(s, #1)  c = Equal(n, #4)  y = If(c) <then_branch = t () => (float[N,4] a) { a = Neg(x) }, else_branch = e () => (float[N,4] b) { b = Abs(x) }>", 18)],
    "fold_small": [(X, "s = Shape(x)  n = Gather(s, #1)  f = Cast<to=1>(n)  y = Sqrt(f)", 18)],
    "fold_at_any_size": [(X, "y = Expand($2, [30, 40])", 18)],
    "fold_settings": [(X, "p = Concat<axis=0>([0, 1], [0, 2])  y = Pad(x, p)", 18)],
    "merge_casts": [("int32[N] x", "w = Cast<to=7>(x)  y = Cast<to=1>(w)", 18)],
    "merge_reshapes": [(X, "u = Unsqueeze(x, [1])  y = Reshape(u, [0, 2, 2])", 18)],
    "pass_through": [(X, "y, z = Dropout(x)", 13), (X, "n = Neg(x)  y = Identity(n)", 9)],
    "reshape_without_allowzero": [("float[N,M,2] x", "t = Transpose(x)  s = Shape(t)  y = Reshape<allowzero=1>(x, s)", 14)],
    "unsqueeze_one_at_a_time": [(X, "y = Unsqueeze(x, [-1, 0, 2])", 13)],
    "squeeze_one_at_a_time": [("float[1,N,1,1] x", "y = Squeeze<axes=[0,-1]>(x)", 11)],
    "regroup_by_reshape": [("float[N,M,2] x", "y = Flatten<axis=-1>(x)", 13), ("float[N,M] x", "y = Unsqueeze(x, [0, -1])", 13), ("float[1,N,M] x", "y = Squeeze(x, [-3])", 18)],
    "slice_whole_shape": [(IMAGE, "y = Shape<start=-3, end=9>(x)", 15)],
    "size_by_shape": [(X, "y = Size(x)", 13)],
    "split_by_slices": [(X, "y, z = Split<axis=1>(x, [1, 3])", 13), (X, "y, z = Split<num_outputs=2>(x)", 18), (X, "y, z = Split<axis=1>(x)", 9)],
    "tile_by_concat": [(X, "y = Tile(x, [2, 3])", 13)],
    "expand_by_tile": [("float[3,1] x", "y = Expand(x, [2, 1, 4])", 13)],
    "expand_by_product": [("float[N,1] x", "y = Expand(x, [2, 1, 4])", 13), ("bool[N,1] x", "y = Expand(x, [3])", 13)],
    "fill_by_expand": [(X, "s = Shape(x)  y = ConstantOfShape<value=int32[1] {7}>(s)", 13)],
    "move_blocks_by_transpose": [("float[N,8,M,2] x", "y = DepthToSpace<blocksize=2>(x)", 13), ("float[N,8,3,2] x", 'y = DepthToSpace<blocksize=2, mode="CRD">(x)', 13), ("float[N,3,4,6] x", "y = SpaceToDepth<blocksize=2>(x)", 13)],
    "reduce_over_no_axes": [(X, "y = ReduceSum<noop_with_empty_axes=1>(x)", 13)],
    "last_index_by_reversal": [(X, "y = ArgMax<axis=0, select_last_index=1>(x)", 13)],
    "pad_every_axis": [(IMAGE, "y = Pad(x, [1, 2, 3, 0], $2, [-1, 1])", 18)],
    "crop_before_padding": [*(("float[N,6] x", f'y = Pad<mode="{mode}">(x, [0, -2, 0, 3])', 19) for mode in ("constant", "reflect", "edge", "wrap")), (X, "y = Pad<pads=[1,2,0,-1], value=1.5>(x)", 9), (X, "y = Pad(x, [0, -1, 0, -1])", 13)],
    "pad_by_gather": [(IMAGE, f'y = Pad<mode="{mode}">(x, [0, 2, 1, 0, 0, 1, 2, 0])', 19) for mode in ("reflect", "edge", "wrap")],
    "pad_by_concat": [("float[N,M] x", f'y = Pad<mode="{mode}">(x, [0, 2, 1, 1])', 19) for mode in ("reflect", "edge", "wrap")],
    "pad_constant_by_concat": [("int64[N,M] x", "y = Pad(x, [0, 2, 1, 1], #7)", 13), (X, "y = Pad<pads=[1,0,0,2], value=1.5>(x)", 9)],
    "expand_definition": [(X, "y = Gelu(x)", 20), (X, "y = HardSigmoid(x)", 11), (X, "y = RMSNormalization(x, W(4))", 23), (X, "y = LessOrEqual(x, $1)", 16)],
    "expand_attention": [("float[N,4,M,2] x, float[N,2,M,2] k, float[M,M] m", "y = Attention<is_causal=1>(x, k, k, m)", 23)],
    "expand_layer_normalization": [(IMAGE, "big = Add(x, $1000)  y, , z = LayerNormalization<axis=2>(big, W(3, 2), W(3, 2))", 17)],
    "expand_instance_normalization": [(IMAGE, "y = InstanceNormalization(x, W(4), W(4))", 13)],
    "expand_group_normalization": [("float[N,4,M] x", "y = GroupNormalization<num_groups=2>(x, W(4), W(4))", 21)],
    "expand_mean_variance_normalization": [(X, "r = Add(x, W(4))  y = MeanVarianceNormalization<axes=[1]>(r)", 13)],
    "expand_batch_normalization": [(IMAGE, "y = BatchNormalization(x, W(4), W(4), W(4), P(4))", 15), ("float[3,4,2] x", "y, z, v = BatchNormalization<training_mode=1>(x, W(4), W(4), W(4), P(4))", 15), (IMAGE, "y = BatchNormalization<spatial=0>(x, W(4,3,2), W(4,3,2), W(4,3,2), P(4,3,2))", 7)],
    "expand_lp_normalization": [(X, "y = LpNormalization(x)", 13), (X, "y = LpNormalization<p=1, axis=0>(x)", 13)],
    "move_softmax_axis_last": [(IMAGE, "y = Softmax<axis=1>(x)", 13)],
    "expand_old_softmax": [(IMAGE, "y = LogSoftmax<axis=2>(x)", 11), (IMAGE, "y = Softmax(x)", 9)],
    "expand_log_sum_exp": [(X, "y = ReduceLogSumExp<keepdims=0>(x, [1])", 18)],
    "expand_softplus": [(X, "y = Softplus(x)", 13)],
    "nan_by_equal": [(X, "q = Div(x, x)  y = IsNaN(q)", 13)],
    "nan_by_order": [(X, "r = Log(x)  y = IsNaN(r)", 9)],
    "infinity_by_order": [(X, "q = Div(W(4), x)  y = IsInf<detect_negative=0>(q)", 13)],
    "equal_by_order": [(X, "q = Div(x, x)  y = Equal(q, x)", 13)],
    "clip_by_extremes": [("int64[N] x", "y = Clip(x, #-1, #3)", 13), (X, "y = Clip<max=0.5>(x)", 9)],
    "extreme_by_where": [(X, "r = Log(x)  y = Max(x, r, $0.5)", 13), ("int64[N] x", "y = Min(x, #3)", 13)],
    "relu_by_max": [("int32[N] x", "y = Relu(x)", 14)],
    "slope_by_relu": [(X, "y = PRelu(x, W(4))", 13), (X, "y = LeakyRelu(x)", 13)],
    "sum_by_add": [(X, "y = Mean(x, W(4), x)", 13)],
    "negate_by_product": [(X, "y = Neg(x)", 13)],
    "abs_by_max": [("int32[N] x", "y = Abs(x)", 13)],
    "reciprocal_by_division": [(X, "y = Reciprocal(x)", 13)],
    "where_by_logic": [("bool[N] x, bool[N] a, bool[N] b", "y = Where(x, a, b)", 16)],
    "where_by_product": [("bool[N] x, int64[N] a", "y = Where(x, a, #5)", 16), ("bool[N] x", "y = Where(x, $0, $-1e30)", 16)],
    "power_of_one_type": [(X, "y = Pow(x, #3)", 15), ("float[N] x, int64[N] e", "y = Pow(x, e)", 15)],
    "power_by_products": [(X, "y = Pow(x, $3)", 15)],
    "power_of_integer": [("int32[N] x", "y = Pow(x, #2)", 15)],
    "remainder_by_division": [("int64[N,1] x", "y = Mod(x, [3, -3])", 13), ("int64[N,1] x", "y = Mod<fmod=1>(x, [3, -3])", 13)],
    "round_by_floor": [(X, "y = Round(x)", 13)],
    "complement_by_difference": [("int32[N] x", "y = BitwiseNot(x)", 18)],
    "shift_by_power_of_two": [("uint32[N] x", f'n = Constant<value=uint32 {{2}}>()  y = BitShift<direction="{side}">(x, n)', 13) for side in ("LEFT", "RIGHT")],
    "expand_log1p": [(X, "s = Mul(x, $1e-9)  t = Abs(s)  y = Log1p(t)  z = Mul(y, $1e9)", 29)],
    "expand_expm1": [(X, "s = Mul(x, $1e-9)  y = Expm1(s)  z = Mul(y, $1e9)", 29)],
    "erf_by_tanh": [(X, "y = Erf(x)", 13)],
    "gemm_by_matmul": [(X, "y = Gemm<transB=1, alpha=2.0, beta=0.5>(x, W(3, 4), W(3))", 13)],
    "global_pool_by_reduction": [(IMAGE, "y = GlobalMaxPool(x)", 13)],
    "pool_without_ceil_mode": [("float[N,1,5,6] x", "y = MaxPool<ceil_mode=1, kernel_shape=[2,3], strides=[2,2]>(x)", 13), ("float[N,1,5,6] x", "y = AveragePool<ceil_mode=1, kernel_shape=[2,3], strides=[2,2], pads=[0,1,0,1]>(x)", 19)],
    "pool_by_gather": [("float[N,1,5,6] x", f"y = {pool}<ceil_mode=1, kernel_shape=[2,3], strides=[2,1], dilations=[1,2], pads=[1,1,0,1]>(x)", 19) for pool in ("MaxPool", "AveragePool", "LpPool")],
    "grid_sample_by_gather": [("float[N,2,K,4] x, float[N,3,2,2] g", f'p = Mul(g, $0.3)  y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={aligned}>(x, p)', 20) for mode, padding, aligned in (("linear", "zeros", 0), ("nearest", "reflection", 1), ("cubic", "border", 1), ("linear", "reflection", 0))],
    "recur_with_time_first": [("float[2,3,4] x", "y, z = GRU<layout=1, hidden_size=2>(x, W(1, 6, 4), W(1, 6, 2))", 14)],
    "gather_tuples_by_gather": [("float[K,K,N] x", "i = Constant<value=int64[2,2] {0,-1,-1,0}>()  y = GatherND(x, i)", 13), ("float[2,3,2] x", "i = Constant<value=int64[2,1,1] {0,-1}>()  y = GatherND<batch_dims=1>(x, i)", 13)],
    "scatter_tuples_by_elements": [("float[N,3,2] x", "i = Constant<value=int64[2,2] {0,-1,-1,0}>()  y = ScatterND(x, i, W(2, 2))", 13)],
    "gather_elements_by_gather": [(X, "i = Constant<value=int64[1,3] {0,-1,2}>()  y = GatherElements<axis=1>(x, i)", 13)],
    "slice_by_gather": [(X, "y = Slice(x, [-1, 1], [-9, 9], [1, 0], [-2, 1])", 13), ("float[N,M] x", "y = Slice(x, [-2, 1], [-9, -1], [0, 1], [-1, 2])", 13), ("float[N] x, int64[1] s, int64[1] e", "y = Slice(x, s, e)", 13)],
    "one_hot_by_comparison": [("int64[N,2] x", "y = OneHot<axis=1>(x, #4, W(2))", 13)],
    "triangle_by_where": [("float[2,N,M] x, int64 k", "y = Trilu(x, k)", 14), (X, "y = Trilu<upper=0>(x)", 14)],
    "running_total_by_doubling": [("float[N,5] x", f"y = CumSum<exclusive={e}, reverse={r}>(x, #-1)", 14) for e, r in ((0, 0), (1, 1))],
    "running_sum_by_product": [("int64[N,M] x", f"y = CumSum<exclusive={e}, reverse={r}>(x, #0)", 14) for e, r in ((1, 0), (0, 1))],
    "range_by_positions": [("int64 x, int64 e", "y = Range(x, e, #2)", 13), ("float x", "y = Range(x, $-1, $-0.75)", 13)],
    "smallest_by_negation": [(X, "y, z = TopK<largest=0>(x, [2])", 11)],
    "einsum_by_matmul": [
        ("float[2,K,4] x", 'y = Einsum<equation="bsd,dhk->bshk">(x, W(4, 2, 3))', 12),
        ("float[K,2,K,3] x", 'y = Einsum<equation="bhqd,bhkd->bhqk">(x, x)', 12),
        ("float[K,K,3] x", 'y = Einsum<equation="abc,abc->a">(x, x)', 12),
        ("float[2,K,K] x", 'y = Einsum<equation="...ii">(x)', 12),
        ("float[K,1,3] x", 'y = Einsum<equation="...j, ...jK, K">(x, W(1, 2, 3, 4), W(4))', 12),
        ("float[K] x", 'y = Einsum<equation="i,j->ji">(x, W(3))', 12),
    ],
    "resize_every_axis": [(IMAGE, "y = Resize<axes=[3,2]>(x, , , [5, 4])", 18)],
    "resize_by_scales": [("float[N,1,M,2] x", "s = Shape(x)  t = Mul(s, [1, 1, 2, 3])  y = Resize(x, , , t)", 13)],
    "resize_by_gather": [("float[1,2,5,4] x", f"y = Resize<{how}>(x, , , [1, 2, 3, 7])", 18) for how in ('mode="nearest"', 'mode="cubic"', 'mode="linear", antialias=1')],
    "dequantize_by_product": [("int8[N,4] x, int8[4] o", "y = DequantizeLinear(x, P(4), o)", 13), ("int8[2,5] x", "y = DequantizeLinear<block_size=2>(x, P(2, 3))", 21)],
    "quantize_by_division": [("float[4,N] x, int8[4] o", "y = QuantizeLinear<axis=0>(x, P(4), o)", 13), (X, "y = QuantizeLinear(x, $0.5)", 10)],
    "expand_dynamic_quantization": [("float[3,4] x", "y, z, o = DynamicQuantizeLinear(x)", 11)],
    "integer_product_in_float32": [("uint8[N,2] x, uint8 o", "w = Constant<value=int8[2,2] {1,-128,127,4}>()  y = MatMulInteger(x, w, o)", 13), ("uint8[N,1,3] x, uint8 o", "w = Constant<value=uint8[1,1,2] {1,255}>()  y = ConvInteger<pads=[1,1]>(x, w, o)", 13)],
    "integer_product_in_int32": [("uint8[N,2] x, uint8[2,3] w, uint8 o, uint8[3] p", "y = MatMulInteger(x, w, o, p)", 13)],
    "integer_product_rounded": [("uint8[N,2] x, uint8[2,3] w", "y = MatMulInteger(x, w)", 13)],
    "expand_simplified_layer_normalization": [(X, "y = SimplifiedLayerNormalization(x, W(4))", 14)],
    "expand_scaled_activation": [(PICTURE, f"y = {name}<alpha=2.0, beta=0.5>(x)", 9) for name in ("Affine", "ScaledTanh", "ParametricSoftplus")],
    "expand_image_scaler": [(PICTURE, "y = ImageScaler<scale=2.0, bias=[1.0,2.0,3.0,4.0]>(x)", 9)],
    "crop_by_slice": [(PICTURE, "y = Crop<border=[1,2,0,1]>(x)", 9)],
    "reduce_bools_as_numbers": [("bool[N,2] x", "y = ReduceMin(x, [1])", 20)],
    "cast_like_by_cast": [(X, "y = CastLike(x, #1)", 15)],
    "compute_in_int32": [("uint8[N] x", "w = Cast<to=7>(x)  y = Mul(w, #1000003)", 13)],
    "widen_to_int32": [("uint8[N] x", "y = Mul(x, x)", 14)],
    "widen_to_int64": [("int32[N] x", "y = Max(x, x)", 13)],
    "widen_to_float32": [("float16[N] x", "y = Exp(x)", 13), ("int8[N] x", "y = Pad(x, [1, 1])", 13)],
    "widen_to_float64": [("int32[N] x", "y = Pad(x, [1, 1])", 13)],
    "transpose_merged_axes": [(SIX, "y = Transpose<perm=[0,3,4,1,5,2]>(x)", 13)],
    "transpose_one_axis_at_a_time": [("float[2,2,3,2,2,2] x", "y = Transpose<perm=[5,3,1,4,2,0]>(x)", 13)],
    "broadcast_merged_axes": [(SIX, "y = Add(x, W(3, 2, 1))", 13), (SIX, "y = MatMul(x, W(2, 5))", 13), (SIX, "y = Expand(x, [4, 1, 1, 1])", 13)],
    "merge_idle_axes": [(SIX, body, 13) for body in ("y = Softmax<axis=3>(x)", "y = Concat<axis=-1>(x, x)", "y = Gather<axis=1>(x, #1)", "y = ReduceSum<keepdims=0>(x, [3])", "y = Slice(x, [1], [2], [3])", "y, z = Split<axis=1>(x)")],
}  # fmt: skip

# Graphs that a rule must leave, because it would be wrong there or gain nothing.
MISSES = {
    "take_known_branch": ("float x, bool c", "y = If(c) <then_branch = t () => (float a) { a = Neg(x) }, else_branch = e () => (float b) { b = Abs(x) }>", 18),
    "fold_small": (X, "y = Expand($2, [30, 40])", 18),
    "fold_at_any_size": (X, "y = RandomUniformLike(W(2))", 18),
    "fold_settings": (X, "s = Shape(x)  y = Expand(x, s)", 18),
    "merge_casts": (X, "w = Cast<to=7>(x)  y = Cast<to=1>(w)", 18),
    "merge_reshapes": (X, "y = Reshape(x, [0, 2, 2])", 18),
    "pass_through": ("float[N] x, bool t", "y = Dropout(x, $0.5, t)", 13),
    "reshape_without_allowzero": (X, "y = Reshape(x, [0, 2, 2])", 14),
    "unsqueeze_one_at_a_time": (X, "y = Unsqueeze(x, [0])", 13),
    "squeeze_one_at_a_time": ("float[1,2,1] x", "y = Squeeze(x)", 13),
    "slice_whole_shape": (X, "y = Shape(x)", 15),
    "split_by_slices": (X, "y, z = Split(x)", 9),
    "tile_by_concat": (X, "y = Tile(x, [0, 3])", 13),
    "expand_by_tile": ("float[N] x", "y = Expand(x, [4])", 13),
    "expand_by_product": ("string[1] x", "y = Expand(x, [4])", 13),
    "reduce_over_no_axes": (X, "y = ReduceSum(x)", 13),
    "last_index_by_reversal": (X, "y = ArgMax(x)", 13),
    "pad_every_axis": (X, "y = Pad(x, [0, 1, 0, 1])", 18),
    "crop_before_padding": (X, "y = Pad(x, [-2, 0, 3, 0])", 18),
    "pad_by_gather": (X, 'y = Pad<mode="edge">(x, [1, 0, 0, 0])', 18),
    "pad_by_concat": (X, 'y = Pad<mode="edge">(x, [0, -1, 0, 2])', 18),
    "pad_constant_by_concat": (X, 'y = Pad<mode="edge">(x, [0, 1, 0, 2])', 18),
    "expand_definition": (X, "y = Softplus(x)", 18),
    "expand_batch_normalization": (IMAGE, "y, z, a, b, c = BatchNormalization(x, W(4), W(4), W(4), P(4))", 9),
    "move_softmax_axis_last": (IMAGE, "y = Softmax<axis=1>(x)", 11),
    "expand_old_softmax": (IMAGE, "y = Softmax<axis=1>(x)", 13),
    "expand_log_sum_exp": ("int32[N] x", "y = ReduceLogSumExp(x)", 18),
    "nan_by_equal": (X, "y = IsNaN(x)", 9),
    "equal_by_order": ("bool[N] x", "y = Equal(x, x)", 13),
    "where_by_logic": ("bool[N] c, float[N] x", "y = Where(c, x, x)", 16),
    "where_by_product": ("bool[N] x", "y = Where(x, $0, $-inf)", 16),
    "power_of_one_type": (X, "y = Pow(x, $2)", 15),
    "power_by_products": (X, "y = Pow(x, $2.5)", 15),
    "power_of_integer": (X, "y = Pow(x, #2)", 15),
    "remainder_by_division": (X, "y = Mod<fmod=1>(x, $3)", 13),
    "shift_by_power_of_two": ("uint32[N] x", 'y = BitShift<direction="LEFT">(x, x)', 13),
    "gemm_by_matmul": ("int32[2,2] x", "y = Gemm<alpha=0.5>(x, x)", 13),
    "pool_without_ceil_mode": ("float[N,1,6] x", "y = AveragePool<ceil_mode=1, kernel_shape=[3], strides=[2], pads=[1,1], count_include_pad=1>(x)", 19),
    "pool_by_gather": ("float[1,1,6] x", "y, z = MaxPool<kernel_shape=[2]>(x)", 13),
    "grid_sample_by_gather": ("uint8[1,1,2,2] x, float[1,1,1,2] g", "y = GridSample(x, g)", 20),
    "recur_with_time_first": ("float[2,3,4] x", "y = GRU<hidden_size=2>(x, W(1, 6, 4), W(1, 6, 2))", 14),
    "slice_by_gather": ("float[N] x, int64[1] s", "y = Slice(x, [0], [9], [0], s)", 13),
    "running_total_by_doubling": (X, "y = CumSum(x, #0)", 14),
    "running_sum_by_product": (X, "y = CumSum(x, #0)", 14),
    "smallest_by_negation": ("int32[4] x", "y, z = TopK<largest=0>(x, [2])", 11),
    "resize_every_axis": (IMAGE, 'y = Resize<axes=[2,3], keep_aspect_ratio_policy="not_larger">(x, , , [5, 4])', 18),
    "resize_by_scales": ("float[1,1,2,2] x", "y = Resize(x, , , [1, 1, 3, 4])", 13),
    "resize_by_gather": ("float[1,1,M,2] x", "y = Resize(x, , , [1, 1, 3, 4])", 13),
    "quantize_by_division": ("float16[N] x, float16 s", "y = QuantizeLinear(x, s)", 19),
    "integer_product_in_float32": ("uint8[N,2] x, uint8[2,3] w", "y = MatMulInteger(x, w)", 13),
    "reduce_bools_as_numbers": (X, "y = ReduceMin(x, [1])", 20),
    "compute_in_int32": ("int32[N] x", "w = Cast<to=7>(x)  y = Mul(w, #1000003)", 13),
    "widen_to_int32": ("int64[N] x", "y = Mul(x, x)", 14),
    "widen_to_int64": (X, "y = Max(x, x)", 13),
    "widen_to_float32": ("int32[N] x", "y = Pad(x, [1, 1])", 13),
    "widen_to_float64": ("int32[N] x", "y = Div(x, x)", 13),
    "transpose_merged_axes": ("float[2,3,4] x", "y = Transpose(x)", 13),
    "transpose_one_axis_at_a_time": (IMAGE, "y = Transpose(x)", 13),
    "broadcast_merged_axes": ("float[N,2,2] x, float[M,2,2] w", "y = Add(x, w)", 13),
    "merge_idle_axes": (SIX, "y = Softmax<axis=3>(x)", 11),
}  # fmt: skip


@dataclass(frozen=True)
class AtY(Pass):
    rule: Rule

    def run(self, model, context):
        context.apply([self.rule], at=model.value("y").producer)


def rewritten(name, proto):
    model = onnxpass.load(proto)
    return model.to_proto() if onnxpass.run(model, AtY(RULES[name]), verify=False).changed else None


def hard_feeds(proto):
    for seed, sizes in enumerate([(2, 3), (3, 5), (1, 4), (4, 4), (0, 3), (3, 0)]):
        generator, named = np.random.default_rng(seed), dict(zip("NM", sizes, strict=True))
        named["K"] = sizes[1] or 1  # For ops on which onnxruntime crashes at an empty axis.
        kind = ("quarters", "whole", "lengths", "tied", "whole", "whole")[seed]
        yield {
            info.name: hard_array(
                generator,
                onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type),
                [named.get(d.dim_param, d.dim_value) for d in info.type.tensor_type.shape.dim],
                kind,
            )
            for info in proto.graph.input
        }


def graph(inputs, body, opset):
    if opset > onnx.defs.onnx_opset_version():
        pytest.skip("this onnx lacks the opset")
    if "=>" in inputs:  # Nothing infers the result of an op that only onnxruntime knows.
        return parse(f"g {inputs} {{ {body} }}", opset)
    return build(inputs, body, opset).to_proto()


@pytest.mark.filterwarnings("ignore:the model was loaded with a fault")
@pytest.mark.parametrize(
    ("name", "case"), [pytest.param(name, case, id=name) for name in HITS for case in HITS[name]]
)
def test_a_decomposition_keeps_the_values(name, case):
    before = graph(*case)
    feeds = list(hard_feeds(before))
    after = rewritten(name, before)
    assert after is not None
    runs = accepted_runs(before, feeds)
    if runs:
        run = session(after)
    else:  # onnxruntime lacks the op, so onnx's reference is the judge.
        runs = [(given, ReferenceEvaluator(before).run(None, given)) for given in feeds[:3]]
        run = functools.partial(ReferenceEvaluator(after).run, None)
    for given, expected in runs:
        assert_close(expected, run(given), atol=4e-4 if RULES[name].approximates else 1e-5)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("name", "body"), [
    ("expand_lp_normalization", "y = LpNormalization(x)"),
    ("clip_by_extremes", "y = Clip(x, $0)"),
    ("clip_by_extremes", "y = Clip(x, , $0)"),
    ("pool_by_gather", "y = AveragePool<kernel_shape=[2], pads=[1,1]>(x)"),
])  # fmt: skip
def test_nan_and_infinity_are_neither_added_nor_removed(name, body, special):
    before, feeds = graph("float[1,1,3] x", body, 17), {"x": np.float32([[[special, 1, 2]]])}
    [expected], [actual] = session(before)(feeds), session(rewritten(name, before))(feeds)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("name", MISSES)
def test_a_near_miss_stays(name):
    assert rewritten(name, graph(*MISSES[name])) is None


def test_every_decomposition_is_tested():
    assert HITS.keys() == RULES.keys()


@pytest.mark.filterwarnings("ignore:the model was loaded with a fault")
@pytest.mark.parametrize("name", sorted(HITS.keys() - MISSES.keys()))
def test_a_rule_without_conditions_leaves_a_namesake_of_another_domain(name):
    proto = graph(*HITS[name][0])
    next(node for node in proto.graph.node if "y" in node.output).domain = "acme"
    proto.opset_import.add(domain="acme", version=1)
    assert rewritten(name, proto) is None
