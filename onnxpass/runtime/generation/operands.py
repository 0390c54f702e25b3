"""Which values are valid in the operands that do not take just any number."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from onnxpass.ir.graph import Node


class Role(enum.Enum):
    """What an input is for."""

    DATA = enum.auto()
    MASK = enum.auto()
    INDEX = enum.auto()
    """Picks places, as token ids and labels do."""
    POSITION = enum.auto()
    """An index that counts up along its last axis."""
    LENGTH = enum.auto()
    """How much of an axis is in use."""
    SETTING = enum.auto()
    """Steers an op, as an axis, a ratio or a variance does."""
    SIZE = enum.auto()
    """A setting on which the size of a result or a number of trips depends."""


class Interval(NamedTuple):
    """The numbers from `low` to `high`, both included. Either may vary along the last axis."""

    low: Any
    high: Any


@dataclass(frozen=True)
class Call:
    """A node at given input sizes, one of whose operands is to be made up."""

    shapes: tuple[tuple[int, ...], ...]
    """The shape of each operand. A size that is not known is 1."""
    settings: Mapping[str, Any]
    """The attributes, and the operands that are constant, by name."""
    shape: tuple[int, ...]
    """The shape of the input to be made up."""

    @property
    def count(self) -> int:
        """How many numbers are wanted."""
        return math.prod(self.shape)

    @property
    def data(self) -> tuple[int, ...]:
        """The shape of the first operand."""
        return self.shapes[0]

    def length(self, default_axis: int = 0, setting: str = "axis") -> int:
        """The size of the axis of the first operand along which the node works."""
        return self.data[int(self.settings.get(setting, default_axis))]

    def lengths(self) -> list[int]:
        """The sizes of the `axes` of the first operand, or else of its first `count` axes."""
        return [self.data[axis] for axis in self.settings.get("axes", range(self.count))]


Maker: TypeAlias = Callable[[Call], Interval | ArrayLike]


class Requirement(NamedTuple):
    """What an operand is for, and the interval or the very values that suit it."""

    role: Role
    make: Maker


def requirement(node: Node, slot: int) -> Requirement | None:
    """What `node` asks of an operand, unless any number will do."""
    if node.signature is None:
        return _CONTRIB.get((node.op_type, slot)) if node.domain == "com.microsoft" else None
    names = node.signature.input_names
    name = names[min(slot, len(names) - 1)]
    return _STANDARD.get(f"{node.op_type}.{name}") or _STANDARD.get(name)


def _index(bound: Callable[[Call], Any]) -> Requirement:
    return Requirement(Role.INDEX, lambda call: Interval(0, np.subtract(bound(call), 1)))


def _length(bound: Callable[[Call], int]) -> Requirement:
    return Requirement(Role.LENGTH, lambda call: Interval(1, bound(call)))


def _setting(make: Maker) -> Requirement:
    return Requirement(Role.SETTING, make)


def _size(make: Maker) -> Requirement:
    return Requirement(Role.SIZE, make)


def _between(low: float, high: float) -> Maker:
    return lambda _: Interval(low, high)


def _always(values: ArrayLike) -> Maker:
    return lambda _: values


def _first_axes(call: Call) -> ArrayLike:
    """What most ops mean when they are given no axes, so that their other operands agree."""
    return np.arange(call.count)


def _indexed_sizes(call: Call) -> tuple[int, ...]:
    first = call.settings.get("batch_dims", 0)
    return call.data[first : first + call.shapes[1][-1]]


def _distinct_coordinates(call: Call) -> ArrayLike:
    """A scatter that writes one place twice has no defined result."""
    sizes = _indexed_sizes(call)
    places = np.arange(call.count // len(sizes))[::-1] % math.prod(sizes)
    return np.stack(np.unravel_index(places, sizes), axis=-1)


def _distinct_along_axis(call: Call) -> ArrayLike:
    return np.asarray(np.indices(call.shape).sum(axis=0) % call.length())


def _reshaped(call: Call) -> ArrayLike:
    """The operand's own sizes, with the last ones merged or with ones added."""
    kept = call.data[: call.count - 1]
    ones = [1] * (call.count - 1 - len(kept))
    return [*kept, *ones, math.prod(call.data[len(kept) :])]


def _expanded(call: Call) -> ArrayLike:
    aligned = [*[1] * call.count, *call.data][-call.count :]
    return [2 if size == 1 else size for size in aligned]


def _parts(call: Call) -> ArrayLike:
    if not call.shape:
        return 1
    return [len(part) for part in np.array_split(np.arange(call.length()), call.count)]


def _doubled_spatially(call: Call) -> list[int]:
    """Resize's kernels leave the batch and the channels alone."""
    rank = len(call.data)
    axes = call.settings.get("axes", range(call.count))
    return [2 if axis % rank >= min(2, rank - 2) else 1 for axis in axes]


def _resized(call: Call) -> ArrayLike:
    return np.multiply(call.lengths(), _doubled_spatially(call))


def _unpooled(call: Call) -> list[int]:
    kernel = call.settings["kernel_shape"]
    strides = call.settings.get("strides", [1] * len(kernel))
    windows = zip(call.data[2:], strides, kernel, strict=True)
    return [*call.data[:2], *((size - 1) * stride + width for size, stride, width in windows)]


def _regions(call: Call) -> ArrayLike:
    """Rows of x1, y1, x2, y2, which MaxRoiPool leads with the index in the batch."""
    height, width = call.data[2:]
    return [0, 0, 0, width - 1, height - 1][-call.shapes[1][-1] :]


def _block_shape(call: Call) -> list[int]:
    """All of a column of Col2Im lies along the last axis."""
    return list(call.settings.get("block_shape", [*[1] * (call.count - 1), call.data[1]]))


def _image_shape(call: Call) -> ArrayLike:
    """The image that holds Col2Im's blocks in a single line along its first axis."""
    rank = call.count
    blocks = np.array([call.data[2], *[1] * (rank - 1)])
    pads = np.reshape(call.settings.get("pads", [0] * 2 * rank), (2, rank)).sum(axis=0)
    extent = np.subtract(_block_shape(call), 1) * call.settings.get("dilations", 1) + 1
    return np.asarray((blocks - 1) * call.settings.get("strides", 1) + extent - pads)


def _frame_length(call: Call) -> int:
    window = call.shapes[2]
    return window[0] if window else max(call.data[1] // 2, 1)


def _steps(call: Call) -> int:
    """The number of time steps of a recurrent layer."""
    return call.length(0, "layout")


_POSITIVE = _setting(_between(0.05, 2))
_FRACTION = _setting(_between(0.05, 0.95))
_SMALL_SIZE = _size(_between(2, 4))
_AXIS = _setting(lambda call: Interval(0, len(call.data) - 1))
_CLASS = _index(lambda call: call.data[1])
_ALONG_AXIS = _index(Call.length)
_SCATTERED = _setting(_distinct_along_axis)

# By "Op.operand", or by the operand's name alone where it means the same in every schema.
_STANDARD: dict[str, Requirement] = {
    "ArrayFeatureExtractor.Y": _index(lambda call: call.data[-1]),
    "Gather.indices": _ALONG_AXIS,
    "GatherElements.indices": _ALONG_AXIS,
    "GatherND.indices": _index(_indexed_sizes),
    "GroupedMatMul.group_indices": _index(lambda call: call.shapes[1][0]),
    "MaxUnpool.I": _setting(lambda call: np.arange(call.count)),
    "NegativeLogLikelihoodLoss.target": _CLASS,
    "OneHot.indices": _index(lambda call: np.ravel(call.settings.get("depth", 2))[0]),
    "RoiAlign.batch_indices": _index(lambda call: call.data[0]),
    "RotaryEmbedding.position_ids": _index(lambda call: call.shapes[1][0]),
    "Scatter.indices": _SCATTERED,
    "ScatterElements.indices": _SCATTERED,
    "ScatterND.indices": _setting(_distinct_coordinates),
    "SoftmaxCrossEntropyLoss.labels": _CLASS,
    "TensorScatter.write_indices": _index(
        lambda call: call.length(-2) - call.shapes[1][call.settings.get("axis", -2)] + 1
    ),
    "position": _index(lambda _: 1),
    # Lengths
    "Attention.nonpad_kv_seqlen": _length(lambda call: call.shapes[1][-2]),
    "ReverseSequence.sequence_lens": _length(lambda call: call.length(0, "time_axis")),
    "sequence_lens": _length(_steps),
    # Axes
    "DFT.axis": _setting(lambda call: len(call.data) - 2),
    "Squeeze.axes": _setting(lambda call: np.flatnonzero(np.equal(call.data, 1))),
    "axes": _setting(_first_axes),
    "axis": _AXIS,
    # Shapes and counts
    "AffineGrid.size": _size(lambda call: [call.data[0], *range(2, call.count + 1)]),
    "Col2Im.block_shape": _size(_block_shape),
    "Col2Im.image_shape": _size(_image_shape),
    "ConstantOfShape.input": _SMALL_SIZE,
    "Expand.shape": _size(_expanded),
    "Loop.M": _SMALL_SIZE,
    "MaxUnpool.output_shape": _size(_unpooled),
    "MelWeightMatrix.dft_length": _size(_always(16)),
    "MelWeightMatrix.lower_edge_hertz": _setting(_always(0)),
    "MelWeightMatrix.sample_rate": _setting(_always(8192)),
    "MelWeightMatrix.upper_edge_hertz": _setting(_always(4096)),
    "Range.delta": _size(_between(1, 2)),
    "Range.limit": _size(_between(4, 9)),
    "Range.start": _size(_between(0, 2)),
    "Reshape.shape": _size(_reshaped),
    "Resize.roi": _setting(lambda call: np.repeat([0, 1], call.count // 2)),
    "Resize.sizes": _size(_resized),
    "STFT.frame_length": _size(_frame_length),
    "Slice.ends": _size(lambda call: Interval(np.minimum(call.lengths(), 2), call.lengths())),
    "Slice.starts": _size(lambda call: Interval(0, np.greater(call.lengths(), 1).astype(int))),
    "Slice.steps": _size(_between(1, 2)),
    "TopK.K": _size(lambda call: Interval(1, call.length(-1))),
    "Unpack.count": _size(_always(1)),
    "depth": _SMALL_SIZE,
    "dft_length": _SMALL_SIZE,
    "frame_step": _SMALL_SIZE,
    "max_output_boxes_per_class": _setting(_between(2, 4)),
    "num_mel_bins": _SMALL_SIZE,
    "pads": _size(_between(0, 1)),
    "repeats": _size(_between(1, 2)),
    "scales": _size(_doubled_spatially),
    "shape": _SMALL_SIZE,
    "size": _SMALL_SIZE,
    "split": _size(_parts),
    # Numbers with a limited domain
    "Acos.input": _FRACTION,
    "Acosh.input": _setting(_between(1.05, 3)),
    "Asin.input": _FRACTION,
    "Atanh.input": _FRACTION,
    "BatchNormalization.input_var": _POSITIVE,
    "BatchNormalization.var": _POSITIVE,
    "Bernoulli.input": _FRACTION,
    "BitShift.Y": _setting(_between(0, 3)),
    "Dropout.ratio": _FRACTION,
    "Trilu.k": _setting(_between(-1, 1)),
    "iou_threshold": _FRACTION,
    "rois": _setting(_regions),
    "score_threshold": _setting(_between(0, 0.3)),
    **dict.fromkeys(["a_scale", "b_scale", "w_scale", "x_scale", "y_scale"], _POSITIVE),
}

# onnx has no schemas for onnxruntime's own ops, so these go by slot.
_CONTRIB: dict[tuple[str, int], Requirement] = {
    ("EmbedLayerNormalization", 0): _index(lambda call: call.shapes[2][0]),
    ("EmbedLayerNormalization", 1): _index(lambda call: call.shapes[4][0]),
    ("GatherBlockQuantized", 1): _index(lambda call: call.length(0, "gather_axis")),
    ("RotaryEmbedding", 1): _index(lambda call: call.shapes[2][0]),
}
