"""The one library of decompositions, which `convert_opset` and all targets share.

Each is an ordinary rule that states a node in other ops, at the model's own opset. None knows of a
target: the legalizer tries them in the order below, and keeps the first whose nodes are accepted.
"""

from onnxpass_passes.legalize.decompositions import (
    arithmetic,
    constants,
    definitions,
    einsum,
    indexing,
    layers,
    layout,
    normalizations,
    padding,
    quantization,
    rank,
    resize,
    runtime_ops,
    sampling,
    types,
)

SHRINKING = constants.RULES
"""These only take work away, so they are kept even if what remains is objected to."""

RETYPING = types.RETYPING
"""These fit almost any node, so they count only if the node is accepted in its new type."""

LOWERING = rank.LOWERING
"""These lower the rank."""

AT_EDGES = {types.compute_in_int32: "Cast"} | dict.fromkeys(LOWERING, "Reshape")
"""These may leave nodes of one op that are objected to, for a neighbour to remove."""

LIBRARY = (
    *constants.RULES,
    types.merge_casts,
    rank.merge_reshapes,
    types.compute_in_int32,
    types.widen_to_int32,
    types.widen_to_float32,
    *layout.RULES,
    *padding.RULES,
    *definitions.RULES,
    *normalizations.RULES,
    *arithmetic.RULES,
    *layers.RULES,
    *indexing.RULES,
    *einsum.RULES,
    *resize.RULES,
    *sampling.RULES,
    *quantization.RULES,
    *runtime_ops.RULES,
    types.reduce_bools_as_numbers,
    types.cast_like_by_cast,
    types.widen_to_int64,
    types.widen_to_float64,
    *rank.LOWERING,
    constants.fold_at_any_size,
    *arithmetic.APPROXIMATIONS,
    *quantization.APPROXIMATIONS,
)
