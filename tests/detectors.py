"""Small detectors with the heads of three families, at a fixed size, with their grids baked in."""

import numpy as np

from networks import weights
from onnxpass import Builder, Model

STRIDES, CLASSES = (2, 4, 8), 2


def detector(head, batch, height, width, *, opset=13):
    """The same network at any size, as an export at that size would be."""
    model, w = Model(opset), weights()
    b = Builder(model)
    x, maps = b.input("images", "float32", [batch, 3, height, width]), []
    for _ in STRIDES:
        x = b.Tanh(b.Conv(x, w(4, x.shape[1], 3, 3), pads=[1] * 4, strides=[2, 2]))
        maps.append(x)
    for level in 1, 0:
        coarse = b.Resize(maps[level + 1], np.zeros(0, "f"), np.float32([1, 1, 2, 2]))
        maps[level] = b.Conv(b.Concat(coarse, maps[level], axis=1), w(4, 8, 1, 1))
    b.output(head(b, w, maps), "boxes")
    return model


def cells(feature):
    """The x and y of each cell of a feature map, as [height, width, 2]."""
    return np.stack(np.indices(feature.shape[2:])[::-1], -1).astype("f")


def flattened(b, w, maps):
    channels = 2 + CLASSES
    parts = (b.Conv(feature, w(channels, 4, 1, 1)) for feature in maps)
    joined = b.Concat(*(b.Reshape(part, [part.shape[0], channels, -1]) for part in parts), axis=2)
    points = np.concatenate([cells(feature).reshape(-1, 2) for feature in maps])
    counts = [feature.shape[2] * feature.shape[3] for feature in maps]
    return joined, points, np.repeat(np.float32(STRIDES), counts)


def anchor_free(b, w, maps, *, divisor=None):
    """As YOLOv8: one list of anchor points and strides for all levels."""
    joined, points, strides = flattened(b, w, maps)
    offsets, scores = b.node("Split", joined, [2, CLASSES], axis=1, outputs=2).results
    points = (points + 0.5) / (divisor or 1)
    return b.Concat(b.Mul(b.Sub(points.T[None], offsets), strides[None]), b.Sigmoid(scores), axis=1)


def anchor_based(b, w, maps):
    """As YOLOv5: a grid for each level, and anchor sizes that are repeated over it."""
    rows = []
    for feature, stride in zip(maps, STRIDES, strict=True):
        batch, _, height, width = feature.shape
        raw = b.Reshape(b.Conv(feature, w(12, 4, 1, 1)), [batch, 3, 4, height, width])
        xy, wh = b.node(
            "Split", b.Transpose(raw, perm=[0, 1, 3, 4, 2]), [2, 2], axis=4, outputs=2
        ).results
        full = (1, 3, height, width, 2)
        xy = b.Mul(b.Add(xy, np.broadcast_to(cells(feature) - 0.5, full)), float(stride))
        wh = b.Mul(wh, np.broadcast_to(w(3, 1, 1, 2), full))
        rows.append(b.Reshape(b.Concat(xy, wh, axis=4), [batch, 3 * height * width, 4]))
    return b.Concat(*rows, axis=1)


def in_place(b, w, maps):
    """As YOLOX: `out[..., :2] = (out[..., :2] + grid) * strides`, with a grid left unfolded."""
    joined, points, strides = flattened(b, w, maps)
    out = b.Transpose(joined, perm=[0, 2, 1])
    grid = b.Cast(
        b.Concat(*(b.constant(p[None, :, None].astype(np.int64)) for p in points.T), axis=2), to=1
    )
    xy = b.Mul(b.Add(b.Slice(out, [0], [2], [2]), grid), strides[None, :, None])
    return b.ScatterND(out, np.stack(np.indices(xy.shape), -1), xy)
