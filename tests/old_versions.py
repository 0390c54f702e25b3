"""The tests that meet a fault of onnx 1.19 or onnxruntime 1.23, and so need the newest versions."""

import re

import onnx
import onnxruntime

IS_OLD = any(
    tuple(map(int, library.__version__.split(".")[:2])) < newest
    for library, newest in ((onnx, (1, 24)), (onnxruntime, (1, 32)))
)

_TESTS_BY_FAULT = {
    "onnxruntime fails, crashes or gives a wrong shape on an empty tensor": [
        r"test_table\.py",
        r"generated/",
        r"test_nms_by_image_and_class",
        r"test_attention_is_right_for_any_mask\[fuse_multi_head",
        r"test_a_row_depends_on_nothing_else_and_is_never_clipped\[matmul",
        r"test_layout\[pooling head",
        r"keeps_the_values\[(expand_lp_norm|one_hot_by|smallest_by|reduce_over_no)",
    ],
    "onnx defines Attention wrongly for shared heads and masked rows": [
        r"test_attention_keeps_a_fully_masked_row",
        r"test_attention_treats_a_row_that_is_all_masked.*options[13]",
        r"expand_attention\]",
    ],
    "onnxruntime or onnx's reference computes the original otherwise": [
        r"test_each_row_is_the_frozen_result.*Resize<axes=\[-1",
        r"keeps_the_values\[(expand_layer_norm|pad_by_concat0|recur_with_time)",
        r"test_trees_convert_both_ways\[route1",
        r"test_check_only_warns_of_a_signal",
    ],
    "onnx infers no type for the op": [r"\[expand_(group|mean_variance)_normalization"],
    "onnx prints too few digits, so saving is refused": [r"\[\.?onnxtxt\]", r"test_what_onnxtxt"],
}


def known_fault(test_id):
    """Why this test cannot pass on the installed versions, or None."""
    for fault, patterns in _TESTS_BY_FAULT.items() if IS_OLD else ():
        if re.search("|".join(patterns), test_id):
            return fault
    return None
