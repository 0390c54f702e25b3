"""Rounding a matrix of weights so that its product with real inputs changes least.

Rows are rounded one after another, and each takes over the part of the earlier rows' errors that
its input can make up for (GPTQ, in the form that needs only a Cholesky factor). If two inputs are
always equal, the weights 0.4 and 0.4 become 0 and 1, where plain rounding would lose both.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxpass import Array

_PAIR_LIMIT = 128
"""Without VNNI, x86 adds the products of two neighbouring rows in 16 bits: 255 * 128 fits."""
_DAMPING = 0.01
_QUIETEST = 0.05
_BATCH = 32


@dataclass(frozen=True)
class Moments:
    """How the inputs of a matrix go together."""

    blocks: Sequence[Array]
    """The blocks on the diagonal of the mean of `outer(input, input)`."""
    count: int
    """The number of inputs that this is the mean of."""
    samples: int
    """The number of unlike samples that those came from."""

    @property
    def powers(self) -> Array:
        """The mean square of each input."""
        return np.concatenate([block.diagonal() for block in self.blocks]).clip(0)

    def scaled(self, factors: Array) -> Moments:
        """The moments of inputs that are multiplied by `factors`."""
        parts = np.split(factors, np.cumsum([len(block) for block in self.blocks[:-1]], dtype=int))
        pairs = zip(self.blocks, parts, strict=True)
        return replace(self, blocks=[block * np.outer(part, part) for block, part in pairs])


def balancing_factors(matrix: Array, moments: Moments, taps: int) -> Array:
    """What to multiply each input channel by, so that it is as large as its weights then are.

    The noise of a product grows with the size of the inputs times that of the weights, and this
    makes that least (SmoothQuant). `matrix` has `taps` rows for each channel.
    """
    by_row = moments.powers, np.einsum("ro,ro->r", matrix, matrix)
    sizes = (powers.reshape(-1, taps).mean(1) for powers in by_row)
    # A channel that was quiet in a few samples may not always be.
    floor = _QUIETEST + 4 / moments.samples**2
    inputs, weights = (size / (size.mean() + 1e-30) + floor for size in sizes)
    return np.asarray((weights / inputs) ** 0.25, np.float32)


def positive(scales: Array) -> Array:
    """Scales that can be divided by. Those of all-zero weights do not matter."""
    return np.maximum(scales, 1e-30).astype(np.float32)


def round_weights(
    matrix: Array, scales: Array, moments: Moments | None, low: int, high: int
) -> Array:
    """`matrix / scales` as int8 from `low` to `high`. Without `moments`, to the nearest."""
    if moments is None:
        return np.asarray(np.rint(matrix / scales).clip(low, high), np.int8)
    scales = np.broadcast_to(scales, matrix.shape)
    rounded, start = np.empty(matrix.shape, np.int8), 0
    for block in moments.blocks:
        # Weak inputs come last: the last rows' errors remain, and there they do least harm.
        order = np.argsort(-block.diagonal(), kind="stable")
        feedback, rows = _feedback(block[np.ix_(order, order)], moments.count), start + order
        rounded[rows] = _round_in_turn(matrix[rows], scales[rows], feedback, low, high)
        start += len(block)
    return rounded


def round_for_kernel(
    matrix: Array, moments: Moments, taps: int, *, portable: bool, least_scales: Array | float = 0
) -> tuple[Array, Array]:
    """The weights in int8 for onnxruntime's kernels, and each column's scale.

    With `portable`, no sum overflows on a CPU without VNNI, which costs about half a bit.
    """
    order = by_tap(np.arange(len(matrix))[:, None], taps).ravel()
    first, second = order[: len(order) - 1 : 2], order[1::2]
    scales = np.abs(matrix).max(0) / 127
    if portable:
        pairs = np.abs(matrix[first] + matrix[second]).max(0, initial=0)
        scales = np.maximum(scales, pairs / _PAIR_LIMIT)
    scales = positive(np.maximum(scales, least_scales))
    rounded = round_weights(matrix, scales, moments, -127, 127)
    if portable:  # Rounding has pushed a few pairs over the limit.
        sums = rounded[first].astype(np.int16) + rounded[second]
        rounded[first] -= (sums - sums.clip(-_PAIR_LIMIT, _PAIR_LIMIT)).astype(np.int8)
    return rounded, scales


def by_tap(rows: Array, taps: int) -> Array:
    """Rows that are ordered by channel, in the order of a patch, as the kernels read them."""
    return rows.reshape(-1, taps, rows.shape[1]).transpose(1, 0, 2).reshape(rows.shape)


def _feedback(moments: Array, count: int) -> Array:
    """`[k, j]` is the share of row j's error that the later row k takes over."""
    diagonal = np.maximum(moments.diagonal(), 0)
    # Few inputs show correlations that are chance, so those are trusted less.
    damping = diagonal * len(moments) / count / 2 + _DAMPING * diagonal.mean() + 1e-30
    try:
        upper = np.linalg.cholesky((moments + np.diag(damping))[::-1, ::-1])[::-1, ::-1]
    except np.linalg.LinAlgError:  # Constant inputs, once centred, leave only rounding noise.
        return np.zeros(moments.shape, np.float32)
    return np.ascontiguousarray((upper / upper.diagonal()).T, np.float32)


def _round_in_turn(matrix: Array, scales: Array, feedback: Array, low: int, high: int) -> Array:
    rounded, errors = np.empty_like(matrix), np.empty_like(matrix)
    for start in range(0, len(matrix), _BATCH):
        batch = slice(start, start + _BATCH)
        targets = matrix[batch] + feedback[batch, :start] @ errors[:start]
        for row, target in enumerate(targets, start):
            target += feedback[row, start:row] @ errors[start:row]
            np.rint(target / scales[row], out=target)
            np.maximum(np.minimum(target, high, out=target), low, out=rounded[row])
            np.subtract(matrix[row], rounded[row] * scales[row], out=errors[row])
    return rounded
