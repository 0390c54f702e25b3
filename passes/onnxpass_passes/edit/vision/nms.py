"""Non-maximum suppression behind a detector, with results of a fixed size.

NonMaxSuppression lists what it keeps of all images together, as rows of (image, class, box). Each
image then takes the best `max_boxes` of its own rows. The list is first lengthened by that many
rows of zeros which belong to no image, so that there is always enough to take, and K is a constant.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from onnxpass import (
    Array,
    Builder,
    Case,
    Context,
    Contract,
    DType,
    Edit,
    Model,
    Outputs,
    PassError,
    Runner,
    TensorType,
    Trial,
    UsageError,
    Value,
    dims,
    excerpt,
)
from onnxpass_passes.cleanup import EliminateDeadNodes
from onnxpass_passes.common.contracts import fetch
from onnxpass_passes.common.interface import new_outputs, require_free
from onnxpass_passes.common.lookup import dependents, nodes_between
from onnxpass_passes.edit.expression import Expressions, Fragment
from onnxpass_passes.edit.structure.extend import sole_output

_OUTPUTS = ("count", "boxes", "scores", "classes")
_MOST_BOXES = 1_000_000
_GATHER_ND = 11


@dataclass(frozen=True)
class AddNms(Edit):
    """End a detector with non-maximum suppression, class by class.

    The new outputs are `count` of [B], `boxes` of [B, max_boxes, 4] as xyxy, and `scores` and
    `classes` of [B, max_boxes]: best first, and padded with zeros. They take the place of the
    outputs that come from what the expressions read.
    """

    boxes: str
    """An expression for [B, N, 4], such as "Transpose(output0[:, :4], perm=[0, 2, 1])"."""
    scores: str
    """An expression for [B, N, classes]."""
    box_format: Literal["xyxy", "cxcywh"] = "xyxy"
    """Whether those boxes are two corners, or a centre and a size."""
    iou: float = 0.45
    """A box goes if it overlaps a better one of its class by more than this."""
    min_score: float = 0.25
    """Only scores above this count."""
    max_boxes: int = 100
    """The most boxes for one image."""
    keep: bool = False
    """Keep all the old outputs, after the new ones."""

    def apply(self, model: Model, context: Context) -> Contract:
        if not 0 <= self.iou <= 1:
            raise UsageError(f"iou is a share from 0 to 1, not {self.iou}")
        if not 0 < self.max_boxes <= _MOST_BOXES:
            raise UsageError(f"max_boxes must be from 1 to {_MOST_BOXES:,}")
        if not abs(self.min_score) <= float(np.finfo(np.float32).max):
            raise UsageError("min_score must be a finite float32")
        texts = {"(boxes)": self.boxes, "(scores)": self.scores}
        expressions = Expressions(model, context, texts, dict.fromkeys(texts, DType.FLOAT32))
        fragment = expressions.bind(sole_output(model))
        replaced = set() if self.keep else dependents(fragment.tensors)
        kept = {o.name: o.value for o in model.graph.outputs if o.value not in replaced}
        require_free(model, _OUTPUTS, {o.name for o in model.graph.outputs} - kept.keys())
        expressions.raise_opsets(at_least=_GATHER_ND)
        boxes, scores = expressions.build(fragment)
        _check_shapes(boxes, scores)
        results = self._suppressed(Builder(model), boxes, scores)
        old = [output for output in model.graph.outputs if output.name in kept]
        added = new_outputs(model, context, dict(zip(_OUTPUTS, results, strict=True)))
        model.graph.set_outputs([*added, *old])
        context.run(EliminateDeadNodes())
        return _ChosenInNumpy(self, fragment, kept, _alone(context, boxes, scores, results))

    def _suppressed(self, b: Builder, boxes: Value, scores: Value) -> list[Value]:
        if self.box_format == "cxcywh":
            centre, size = (b.Slice(boxes, [start], [start + 2], [2]) for start in (0, 2))
            half = b.Mul(size, 0.5)
            boxes = b.Concat(b.Sub(centre, half), b.Add(centre, half), axis=2)
        by_class = b.Transpose(scores, perm=[0, 2, 1])
        most = self.max_boxes
        kept = b.NonMaxSuppression(boxes, by_class, [most], [self.iou], [self.min_score])

        def lengthened(rows: Value, filler: float = 0) -> Value:
            assert rows.shape is not None
            shape = [most, *(4 for _ in rows.shape[1:])]
            fill = np.array([filler], rows.dtype.numpy)
            return b.Concat(rows, b.ConstantOfShape(shape, value=fill), axis=0)

        kept_boxes = lengthened(b.GatherND(boxes, b.Gather(kept, [0, 2], axis=1)))
        kept_scores = lengthened(b.GatherND(by_class, kept))
        kept_classes = lengthened(b.Gather(kept, 1, axis=1))
        owners = lengthened(b.Gather(kept, 0, axis=1), -1)
        images = b.Unsqueeze(b.Range(0, b.Gather(b.Shape(scores), 0), 1), axes=[1])
        own_scores = b.Where(b.Equal(owners, images), kept_scores, -np.inf)
        best = b.node("TopK", own_scores, [most], axis=1, outputs=2).results[1]
        is_own = b.Equal(b.Gather(owners, best), images)
        rows = b.Where(is_own, best, b.Gather(b.Shape(kept), 0))
        count = b.ReduceSum(b.Cast(is_own, to=DType.INT64), axes=[1], keepdims=0)
        return [count, *(b.Gather(item, rows) for item in (kept_boxes, kept_scores, kept_classes))]


def _check_shapes(boxes: Value, scores: Value) -> None:
    a, b = boxes.shape, scores.shape
    if a is None or b is None:
        raise PassError("the ranks of boxes and scores are not known. State them with a Reshape.")
    if len(a) != 3 or len(b) != 3 or any(map(dims.known_different, a, (*b[:2], 4))):
        raise PassError(
            f"boxes must be [B, N, 4] and scores [B, N, classes], not {boxes.type} and "
            f"{scores.type}. Transpose(x, perm=[0, 2, 1]) swaps two axes; x[..., None] adds one."
        )


def _alone(context: Context, boxes: Value, scores: Value, results: list[Value]) -> Runner:
    """The new nodes by themselves, for any number of images, boxes and classes."""
    inputs = list(dict.fromkeys([boxes, scores]))
    alone = excerpt(nodes_between(inputs, results), results, inputs)
    for value in alone.graph.inputs:
        value.declare(TensorType.of(DType.FLOAT32, [None] * 3))
    names = zip(_OUTPUTS, alone.graph.outputs, strict=True)
    alone.graph.set_outputs([replace(output, name=name) for name, output in names])
    return Runner(alone, context.runtime)


@dataclass(frozen=True)
class _ChosenInNumpy(Contract):
    """Suppression in numpy: of the original's boxes, and of crowded ones that are made up.

    A detector finds nothing in generated noise, so its own boxes may not put the new nodes to work.
    """

    edit: AddNms
    fragment: Fragment
    kept: Mapping[str, Value]
    alone: Runner

    compared_with = "suppression in numpy, of the original's boxes and of crowded ones"

    def cases(self, trial: Trial) -> Iterator[Case]:
        for feeds in trial.feeds:
            found = fetch(trial, feeds, [*self.fragment.inputs, *self.kept.values()])
            arrays = [found[value] for value in self.fragment.inputs]
            boxes, scores = self.fragment.compute(trial.before.runtime, arrays)
            chosen = self._chosen(boxes, scores)
            yield Case(feeds, chosen | {name: found[value] for name, value in self.kept.items()})
        boxes, scores = self._crowded()
        # If one tensor is both the boxes and the scores, the nodes have just one input.
        inputs = dict(zip((spec.name for spec in self.alone.inputs), (boxes, scores), strict=False))
        yield Case(inputs, self._chosen(boxes, inputs.get("in1", boxes)), runner=self.alone)

    def _crowded(self) -> tuple[Array, Array]:
        """Overlapping boxes in three images: with many good scores, with none, and with a few."""
        rng = np.random.default_rng(0)
        boxes = rng.uniform([0, 0, 30, 30], [30, 30, 60, 60], (3, 40, 4))
        margins = rng.uniform(-1, 1, (3, 40, 3)) - np.reshape([0, 1.5, 0.9], (3, 1, 1))
        scores = self.edit.min_score + margins
        return boxes.astype(np.float32), scores.astype(np.float32)

    def _chosen(self, boxes: Array, scores: Array) -> Outputs:
        edit, shape = self.edit, (len(scores), self.edit.max_boxes)
        if edit.box_format == "cxcywh":
            centres, halves = boxes[..., :2], boxes[..., 2:] / 2
            boxes = np.concatenate([centres - halves, centres + halves], -1)
        count, classes = np.zeros(len(scores), np.int64), np.zeros(shape, np.int64)
        best_boxes, best_scores = np.zeros((*shape, 4), np.float32), np.zeros(shape, np.float32)
        for image, (corners, table) in enumerate(zip(boxes, scores, strict=True)):
            found = [
                (column[box], label, box)
                for label, column in enumerate(table.T)
                for box in _survivors(corners, column, edit)
            ]
            found = sorted(found, key=lambda entry: -entry[0])[: edit.max_boxes]
            count[image] = len(found)
            for rank, (score, label, box) in enumerate(found):
                best_scores[image, rank], classes[image, rank] = score, label
                best_boxes[image, rank] = corners[box]
        return dict(zip(_OUTPUTS, (count, best_boxes, best_scores, classes), strict=True))


def _survivors(corners: Array, scores: Array, edit: AddNms) -> list[int]:
    """The boxes that stay in one class of one image, best first."""
    waiting = np.flatnonzero(scores > np.float32(edit.min_score))
    waiting = waiting[np.argsort(-scores[waiting], kind="stable")]
    low, high = (
        np.minimum(corners[:, :2], corners[:, 2:]),
        np.maximum(corners[:, :2], corners[:, 2:]),
    )
    areas = (high - low).prod(1)
    kept: list[int] = []
    while len(waiting) and len(kept) < edit.max_boxes:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        sides = np.minimum(high[best], high[waiting]) - np.maximum(low[best], low[waiting])
        shared = sides.clip(0).prod(1)
        with np.errstate(all="ignore"):  # Two boxes of no area do not overlap.
            overlaps = shared / (areas[best] + areas[waiting] - shared) > np.float32(edit.iou)
        waiting = waiting[~overlaps]
    return kept
