"""Random networks with every size baked in, as exporters write them. One seed gives the same
network at any size, which is what a model that was made dynamic has to equal."""

import math
import random

import numpy as np

from onnxpass import Builder, Model

END = 2**63 - 1
STEPS = []


def step(function):
    STEPS.append(function)
    return function


class Network:
    """`x` is [batch, channels, *lengths]. No choice may depend on the batch or on a length."""

    def __init__(self, seed, batch, lengths):
        self.rng = random.Random(seed)
        self.model = Model(self.rng.choice([11, 13, 17, 18, 21]))
        self.b = Builder(self.model)
        self.x = self.b.input("x", "float32", [batch, self.rng.choice([1, 2, 4]), *lengths])
        self.space = range(2, self.x.rank)

    def axis(self, axis=None):
        """A length's axis, or the given one, counted from either end."""
        axis = self.rng.choice(self.space) if axis is None else axis
        return self.rng.choice([axis, axis - self.x.rank])

    def weight(self, *shape):
        generator = np.random.default_rng(self.rng.randrange(2**32))
        return generator.uniform(-1, 1, shape).astype("f")

    def along(self, axis, numbers):
        return np.asarray(numbers, "f").reshape(-1, *[1] * (self.x.rank - 1 - axis % self.x.rank))

    def reshape(self, value, shape):
        """To a constant target, one entry of which may be -1."""
        target, free = list(shape), self.rng.randrange(2 * len(shape))
        if free < len(shape):
            target[free] = -1
        return self.b.Reshape(value, target)

    def size(self, axis):
        """A length as the model reads it, as a vector of one element."""
        return self.b.Gather(self.b.Shape(self.x), [axis])


def sized_model(seed, batch, lengths):
    net = Network(seed, batch, lengths)
    for _ in range(net.rng.randint(1, 4)):
        net.x = net.rng.choice(STEPS)(net, net.b, net.x)
    net.b.output(net.rng.choice(HEADS)(net, net.b, net.x), "y")
    return net.model.to_proto()


@step
def activation(net, b, x):
    return b.op(
        net.rng.choice(["Tanh", "Relu", "Abs"]), b.Add(x, net.along(1, net.weight(x.shape[1])))
    )


@step
def convolution(net, b, x):
    count, rng = len(net.space), net.rng
    kernel, pad = rng.choice([(1, 0), (3, 1), (3, 1), (2, 0)])
    weight = net.weight(rng.choice([2, 4]), x.shape[1], *[kernel] * count)
    return b.Conv(x, weight, pads=[pad] * 2 * count, strides=[rng.choice([1, 1, 2])] * count)


@step
def pool_and_upsample(net, b, x):
    two = [2] * len(net.space)
    small = b.op(net.rng.choice(["MaxPool", "AveragePool"]), x, kernel_shape=two, strides=two)
    nothing = np.zeros(0, "f")
    if net.rng.random() < 0.5:
        return b.Add(x, b.Resize(small, nothing, np.float32([1, 1, *two])))
    return b.Add(x, b.Resize(small, nothing, nothing if b.opset < 13 else None, list(x.shape)))


@step
def squeeze_and_excite(net, b, x):
    pooled = b.GlobalAveragePool(x)
    return b.Mul(x, b.Expand(pooled, list(x.shape)) if net.rng.random() < 0.5 else pooled)


@step
def along_a_length(net, b, x):
    axis = net.axis()
    if net.rng.random() < 0.5:
        return b.CumSum(x, axis, reverse=net.rng.randrange(2))
    return b.Softmax(x, axis=axis)


@step
def positions(net, b, x):
    axis = net.axis()
    count = x.shape[axis]
    kinds = [
        np.arange(count),
        np.arange(count) * 2 + 0.5,
        np.full(count, 3),
        net.weight(200)[:count],
    ]
    return b.Add(x, net.along(axis, net.rng.choice(kinds)))


@step
def looked_up_positions(net, b, x):
    return b.Mul(x, b.Gather(net.weight(200), np.arange(x.shape[-1])))


@step
def prefix_token(net, b, x):
    axis = net.axis()
    shape = [1 if a == axis % x.rank else size for a, size in enumerate(x.shape)]
    token = b.Expand(net.along(1, net.weight(x.shape[1])), shape)
    return b.Concat(*net.rng.sample([token, x], 2), axis=axis)


@step
def crop(net, b, x):
    start, end, stride = net.rng.choice([(1, END, 1), (0, -1, 1), (0, END, 2), (-1, -END, -1)])
    return b.Slice(x, [start], [end], [net.axis()], [stride])


@step
def pad(net, b, x):
    axis, pads = net.rng.choice(net.space), np.zeros(2 * x.rank, np.int64)
    if net.rng.random() < 0.5:
        pads[[axis, x.rank + axis]] = net.rng.randrange(3), net.rng.randrange(3)
        return b.Pad(x, pads)
    missing = b.Mod(b.Neg(net.size(axis)), 3)
    padded = b.Pad(x, b.Where(np.arange(2 * x.rank) == x.rank + axis, missing, 0))
    return b.Add(x, b.GlobalAveragePool(padded))


@step
def divide_by_length(net, b, x):
    return b.Div(x, b.Cast(net.size(net.rng.choice(net.space)), to=1))


@step
def attention(net, b, x):
    batch, channels, *lengths = x.shape
    heads, count = math.gcd(channels, 2), math.prod(lengths)
    front = net.rng.choice([[batch, heads], [batch * heads]])
    keys = net.reshape(b.Tanh(x), [*front, channels // heads, count])
    swap = [*range(len(front)), len(front) + 1, len(front)]
    scores = b.MatMul(b.Transpose(keys, perm=swap), keys)
    if net.rng.random() < 0.5 and len(lengths) == 1:
        scores = b.Add(scores, np.tril(np.full((count, count), -1e4, "f"), -1))
    return net.reshape(b.MatMul(keys, b.Softmax(scores, axis=-1)), x.shape)


@step
def dense_over_tokens(net, b, x):
    batch, channels, *lengths = x.shape
    order = net.rng.choice([[0, *net.space, 1], [*net.space, 0, 1]])
    tokens = b.Transpose(x, perm=order)
    mixed = b.Gemm(
        net.reshape(tokens, [batch * math.prod(lengths), channels]), net.weight(channels, 2)
    )
    return b.Transpose(net.reshape(mixed, [*tokens.shape[:-1], 2]), perm=np.argsort(order).tolist())


@step
def recurrence(net, b, x):
    batch, channels, *lengths = x.shape
    count, ways = math.prod(lengths), net.rng.choice([1, 2])
    steps = b.Transpose(net.reshape(x, [batch, channels, count]), perm=[2, 0, 1])
    y = b.GRU(
        *(steps, net.weight(ways, 6, channels), net.weight(ways, 6, 2), net.weight(ways, 12)),
        net.rng.choice([None, np.full(batch, count, np.int32)]),
        np.zeros((ways, batch, 2), "f"),
        hidden_size=2,
        direction="forward" if ways == 1 else "bidirectional",
    )
    return net.reshape(b.Transpose(y, perm=[2, 1, 3, 0]), [batch, 2 * ways, *lengths])


def whole(net, b, x):
    return b.Neg(x)


def reduced(net, b, x):
    op_type = net.rng.choice(["ReduceMean", "ReduceMax", "ReduceSum"])
    return b.op(op_type, x, axes=[net.axis()], keepdims=net.rng.randrange(2))


def one_place(net, b, x):
    axis = net.axis()
    return b.Gather(x, net.rng.choice([0, 1, -1, x.shape[axis] - 1]), axis=axis)


def anchors(net, b, x):
    """Two feature maps, flattened and concatenated, plus a coordinate of each place."""
    count = len(net.space)
    maps = [x, b.MaxPool(x, kernel_shape=[1] * count, strides=[2] * count)]
    flat = [net.reshape(m, [*m.shape[:2], math.prod(m.shape[2:])]) for m in maps]
    axis = net.rng.randrange(count)
    grids = [
        (np.indices(m.shape[2:])[axis].ravel() + 0.5) * s
        for m, s in zip(maps, (8, 16), strict=True)
    ]
    return b.Add(b.Concat(*flat, axis=-1), np.concatenate(grids).astype("f"))


HEADS = [whole, whole, reduced, one_place, anchors]
