"""Where in a tensor a frozen size lies."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnxpass import Dim, Node, PassError, Shape, Value, dims


class NotFollowedError(PassError):
    """The size cannot be followed through a node."""

    def __init__(self, node: Node | Value, reason: str = "is not understood") -> None:
        subject = f"the tensor {node.name!r}" if isinstance(node, Value) else node
        super().__init__(f"{subject} {reason}")


@dataclass(frozen=True)
class Size:
    """A size that is to become dynamic: an input's, or one that follows from that."""

    dim: Dim
    """In terms of the input's new symbol."""
    frozen: int
    holder: Value
    axis: int
    """Where in `holder` it can be read at run time."""


@dataclass(frozen=True)
class Mark:
    """One factor of one axis. In a [batch * 12] axis, the batch has an `inner` of 12."""

    size: Size
    axis: int
    inner: Dim = 1

    def on(self, axis: int) -> Mark:
        """The same factor of another axis."""
        return replace(self, axis=axis)

    def is_outermost(self, shape: Shape) -> bool:
        """Whether no other factor of the axis lies before this one."""
        return shape[self.axis] == self.size.frozen * self.inner

    def is_whole(self, shape: Shape) -> bool:
        """Whether this is the only factor of its axis."""
        return self.inner == 1 and self.is_outermost(shape)

    def regrouped(self, old: Shape, new: Shape) -> Mark | None:
        """This factor after a Reshape, unless that cuts through it."""
        stride = self.inner * dims.product(old[self.axis + 1 :])
        places = []
        for axis, size in enumerate(new):
            inner = dims.exact_quotient(stride, dims.product(new[axis + 1 :]))
            if (
                inner is not None
                and dims.exact_quotient(size, inner * self.size.frozen) is not None
            ):
                places.append(Mark(self.size, axis, inner))

        # A batch of 1 fits in several places. The last axis is usually the features.
        def preference(mark: Mark) -> tuple[bool, ...]:
            is_alone = new[mark.axis] == self.size.frozen
            is_last = mark.axis == len(new) - 1
            return (
                is_alone and mark.axis == self.axis,
                is_alone,
                not is_last,
                mark.is_outermost(new),
            )

        return max(places, key=preference, default=None)


def thawed_shape(shape: Shape, marks: tuple[Mark, ...]) -> Shape:
    """`shape` with the marked factors dynamic."""
    sizes = list(shape)
    for mark in marks:
        sizes[mark.axis] = sizes[mark.axis] // mark.size.frozen * mark.size.dim
    return tuple(sizes)
