"""Random valid graphs, biased toward the patterns of the built-in rules and their near misses."""

import contextlib
import math

import numpy as np
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from hard_inputs import FLOAT_KINDS, hard_array, large_integers
from onnxpass import Builder, DType, Model, UsageError, dims
from random_steps import STEPS, Unfit

SIZES = ({"N": 2, "M": 3}, {"N": 1, "M": 1}, {"N": 3, "M": 5}, {"N": 0, "M": 2}, {"N": 2, "M": 0})
DTYPES = [DType.FLOAT32] * 8 + [DType.FLOAT64, DType.FLOAT16, DType.INT64, DType.INT64, DType.INT32]
NEWEST_OPSET = max(
    kernel.version_range[0] for kernel in get_all_opkernel_def() if not kernel.domain
)


class Sketch:
    """A graph under construction, with the values that a next step may read."""

    def __init__(self, rng, b, pool, inexact, steps, depth=0):
        self.rng, self.b, self.pool, self.steps, self.depth = rng, b, pool, steps, depth
        self.inexact = inexact
        """Values that an optimization may round differently. No step thresholds those."""

    def pick(self, *, floats=False, exact=False, rank=None, where=None):
        """A value for a step, mostly the newest that fits."""
        fitting = [
            value
            for value in self.pool
            if (value.dtype.is_float or not floats)
            and not (exact and value in self.inexact)
            and (rank is None or value.rank in rank)
            and (where is None or where(value))
        ]
        if not fitting:
            raise Unfit
        return fitting[-1] if self.rng.random() < 0.65 else self.rng.choice(fitting)

    def sometimes(self, chance=0.15):
        return self.rng.random() < chance

    def either(self, usual, *odd):
        """What a rule looks for, or now and then a near miss."""
        return self.rng.choice(odd) if self.sometimes() else usual

    def axis(self, rank):
        if not rank:
            raise Unfit
        return self.rng.randrange(-rank if self.b.opset >= 11 else 0, rank)

    def weight(self, dtype, shape, *, positive=False):
        data = hard_array(
            np.random.default_rng(self.rng.randrange(8)), dtype.numpy, shape, "quarters"
        )
        if self.sometimes(0.1):
            data = np.full_like(data, self.rng.choice([0, 1, 1, -1]))
        data = np.asarray(np.abs(data) + 1 if positive else data, dtype.numpy)
        return self.b.Constant(value=data) if self.sometimes() else self.b.constant(data)

    def learned(self, dtype, shape):
        """A weight as training leaves it, with no round number in it."""
        generator = np.random.default_rng(self.rng.randrange(2**32))
        return self.b.constant(generator.uniform(0.1, 1, shape), dtype)

    def broadcastable(self, shape):
        """The shape of a scalar, per-channel, last-axis or rank-raising constant."""
        if shape is None or any(dims.known_le(size, -1) for size in shape):
            raise Unfit
        sizes = [d if isinstance(d, int) else 1 for d in shape]
        channel = [*sizes[1:2], *[1] * (len(sizes) - 2)]
        return self.rng.choice(
            [[], [], [1], channel, channel, sizes[-1:], sizes, [1] * (len(sizes) + 1)]
        )

    def grow(self, steps):
        journal = self.b.graph.journal
        for _ in range(steps * 4):
            position = journal.position
            step = self.rng.choice(self.steps)
            with contextlib.suppress(Unfit, UsageError):
                if self._adopt(step, position):
                    steps -= 1
                    position = journal.position
            journal.rollback(position)
            if not steps:
                return

    def nested(self, name):
        body = self.b.body(name)
        return Sketch(self.rng, body, list(self.pool), self.inexact, self.steps, self.depth + 1)

    def _adopt(self, step, position):
        result = step(self)
        graph = self.b.graph
        made = dict.fromkeys(graph.journal.subjects_since(position))
        nodes = [node for node in made if node in graph.unordered_nodes]
        if any(map(graph.module.fault, nodes)) or not _is_small(result):
            return False
        for node in nodes:
            sources = [*node.operands, *(o.value for body in node.bodies for o in body.outputs)]
            # onnxruntime rounds to float16 or not, depending on which nodes are neighbours.
            is_half = any(value.dtype is DType.FLOAT16 for value in node.results)
            if step.inexact or is_half or not self.inexact.isdisjoint(sources):
                self.inexact.update(value for value in node.results if value.dtype.is_float)
        # An inner value that something else reads is the near miss of most fusions.
        inner = [value for node in nodes for value in node.results if self.sometimes(0.06)]
        self.pool += [
            value for value in (*inner, result) if _is_small(value) and value.dtype in DTYPES
        ]
        return True


def _is_small(value):
    if value.shape is None or value.rank > 5:
        return False
    sizes = [dims.evaluate(dim, SIZES[2]) for dim in value.shape]
    return math.prod(size if isinstance(size, int) else 5 for size in sizes) <= 5000


def random_model(rng, newest_opset=NEWEST_OPSET, *, steps=STEPS, sizes=None):
    """A ModelProto. onnxruntime may still lack a kernel for it, or reject some sizes.

    It grows from `steps`. Its inputs have the dims N and M, or the numbers that `sizes` gives
    for those. Raises `InvalidModelError` for a few seeds.
    """
    model = Model(
        rng.choice([rng.randint(9, newest_opset), rng.randint(9, newest_opset), 13, 18, 23])
    )
    b, dtype = Builder(model), rng.choice(DTYPES)
    for index in range(rng.randint(1, 3)):
        shape = [
            rng.choice([1, 2, 3, 4, 4, 6, "M"])
            for _ in range(rng.choice([0, 1, 2, 2, 3, 3, 3, 4, 4, 4]))
        ]
        if shape and rng.random() < 0.8:
            shape[0] = rng.choice(["N", "N", "N", None, 1, 2, 0])
        if sizes:
            shape = [d if isinstance(d, int) else sizes[d or "N"] for d in shape]
        b.input(f"x{index}", dtype if rng.random() < 0.8 else rng.choice(DTYPES), shape)
    sketch = Sketch(rng, b, list(model.graph.inputs), set(), steps)
    sketch.grow(rng.randint(1, 8))
    ends = [
        value for value in sketch.pool[:-1] if sketch.sometimes(0.05 if value.user_count else 0.6)
    ]
    for index, value in enumerate([sketch.pool[-1], *ends]):
        b.output(value, f"y{index}")
    proto = model.to_proto()
    # Stated output sizes would come from the inference that is under test.
    for output in proto.graph.output:
        for dim in output.type.tensor_type.shape.dim:
            dim.Clear()
    return proto


def random_feeds(model, sizes, seed):
    """Hard inputs for a `Model`, with `sizes` for its named dims and that of N for the others."""
    generator = np.random.default_rng([seed, *sizes.values()])
    kind, feeds = generator.choice(FLOAT_KINDS), {}
    for value in model.graph.inputs:
        shape = [d if isinstance(d, int) else sizes.get(str(d), sizes["N"]) for d in value.shape]
        if value.dtype in (DType.INT32, DType.INT64) and generator.random() < 0.15:
            feeds[value.name] = large_integers(generator, shape, value.dtype.numpy)
        else:
            feeds[value.name] = hard_array(generator, value.dtype.numpy, shape, kind)
    return feeds
