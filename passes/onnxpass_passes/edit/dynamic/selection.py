"""Which inputs an `axes` option means."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxpass import Model, PassError, UsageError, Value, dims
from onnxpass_passes.common.lookup import find_input


def select_axes(
    model: Model, axes: Mapping[int, str], inputs: Sequence[str]
) -> dict[str, dict[Value, int]]:
    """For each new name, the axis of each input that gets it. All have one fixed size."""
    if not axes or not all(axes.values()) or len(set(axes.values())) < len(axes):
        raise UsageError('axes gives each axis a name of its own, as in {1: "seq"}')
    chosen = [find_input(model, name) for name in inputs]
    pool = chosen or [value for value in model.graph.inputs if value.initializer is None]
    taken = {n for v in model.graph.inputs for dim in v.shape or () for n in dims.symbols(dim)}
    found: dict[str, dict[Value, int]] = {}
    for axis, name in axes.items():
        having = {v: axis % v.rank for v in pool if v.rank and -v.rank <= axis < v.rank}
        if missing := [value for value in chosen if value not in having]:
            raise UsageError(
                f"the input {missing[0].name!r} is {missing[0].type}: it has no axis {axis}"
            )
        if not having:
            raise UsageError(f"no input is known to have an axis {axis}")
        sizes = {value: (value.shape or ())[own] for value, own in having.items()}
        listing = ", ".join(f"{value.name!r} is {value.type}" for value in having)
        if len(set(sizes.values())) > 1:
            raise PassError(
                f"the inputs differ at axis {axis}: {listing}. Choose with inputs=[...]."
            )
        if not all(isinstance(size, int) and size for size in sizes.values()):
            raise PassError(f"axis {axis} has no fixed size to make dynamic: {listing}")
        if name in taken:
            raise PassError(f"an input has a dim named {name!r} already. Choose another name.")
        if any(other.get(v) == own for other in found.values() for v, own in having.items()):
            raise UsageError(f"axes names the axis {axis} twice")
        found[name] = having
    return found
