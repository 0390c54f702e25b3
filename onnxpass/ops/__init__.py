"""What each op does: its traits, how axes pass through it, and the types that it takes.

This is the only place that names families of ops. A pass asks here, and so it also handles an op
that a plugin adds with `declare`. What is not declared has no trait, and no axis is followed
through it.
"""

# Importing these fills the table.
from onnxpass.ops import classical, contrib, elementwise, layers, movement  # noqa: F401
from onnxpass.ops.axes import Axis, AxisRule, Places
from onnxpass.ops.constraints import TypeConstraint, has_kernel, type_constraints
from onnxpass.ops.table import Trait, axis_rule, data_slots, declare, has, named, source_axes
from onnxpass.ops.validity import fault

__all__ = [
    "Axis",
    "AxisRule",
    "Places",
    "Trait",
    "TypeConstraint",
    "axis_rule",
    "data_slots",
    "declare",
    "fault",
    "has",
    "has_kernel",
    "named",
    "source_axes",
    "type_constraints",
]
