"""The steps from which random graphs grow. Each adds a few nodes and returns their result."""

import math

import numpy as np

from onnxpass import DType

INT64_MAX = 2**63 - 1
STEPS = []


class Unfit(Exception):
    """The graph has no value that this step can use."""


def step(weight=1, *, inexact=False):
    """Register a step. An `inexact` one gives values that land on a threshold only by chance."""

    def register(function):
        function.inexact = inexact
        STEPS.extend([function] * weight)
        return function

    return register


def static(*axes):
    return lambda value: all(isinstance(value.shape[a], int) and value.shape[a] > 0 for a in axes)


def size_of(s, x, axis):
    """One size of `x` as a vector, in one of the ways that exporters write it."""
    b, axis = s.b, axis % x.rank
    if isinstance(x.shape[axis], int) and s.sometimes(0.5):
        return b.constant([x.shape[axis]])
    way = s.rng.randrange(4)
    if way == 0 and b.opset >= 15:
        return b.Shape(x, start=axis, end=axis + 1)
    if way == 1:
        return b.Cast(
            b.Slice(b.Cast(b.Shape(x), to=DType.INT32), [axis], [axis + 1]), to=DType.INT64
        )
    return b.Unsqueeze(b.Gather(b.Shape(x), s.rng.choice([axis, axis - x.rank])), [0])


@step(3)
def unary(s):
    x = s.pick()
    names = (
        ["Relu", "Neg", "Abs", "Identity", "Dropout"]
        if x.dtype.is_float
        else ["Neg", "Abs", "Identity"]
    )
    x = s.b.op(name := s.rng.choice(names), x)
    return s.b.op(name, x) if s.sometimes(0.4) else x


@step(2)
def activation(s):
    x = s.pick(floats=True)
    name = s.rng.choice(
        ["Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Softmax", "LogSoftmax", "swish"]
    )
    if "Softmax" in name:
        return s.b.op(name, x, axis=s.axis(x.rank))
    return s.b.Mul(x, s.b.Sigmoid(x)) if name == "swish" else s.b.op(name, x)


@step(2)
def clip(s):
    x = s.pick(floats=True)
    for _ in range(s.rng.randint(1, 2)):
        low, high = (s.rng.choice([None, -1.0, 0.0, 0.5, 6.0]) for _ in range(2))
        x = s.rng.choice([s.b.Relu, s.b.Identity])(s.b.Clip(x, low, high))
    return x


@step(6)
def affine(s, x=None):
    x = x or s.pick()
    for _ in range(s.rng.randint(1, 3)):
        name = s.rng.choice(["Add", "Add", "Mul", "Mul", "Sub", "Div", "Max", "Min"])
        k = s.weight(x.dtype, s.broadcastable(x.shape), positive=name == "Div")
        x = s.b.op(name, k, x) if name != "Div" and s.sometimes(0.3) else s.b.op(name, x, k)
    return x


@step(4)
def binary(s):
    x = s.pick()
    y = s.pick(
        where=lambda v: (
            v.dtype == x.dtype
            and all(
                a == b or 1 in (a, b) for a, b in zip(v.shape[::-1], x.shape[::-1], strict=False)
            )
        )
    )
    return s.b.op(s.rng.choice(["Add", "Mul", "Sub", "Max", "Min", "Sum"]), x, y)


@step(2)
def twins(s):
    x = s.pick(floats=True)
    return s.b.Sub(s.b.LeakyRelu(x, alpha=0.5), s.b.LeakyRelu(x, alpha=s.either(0.5, 0.25, None)))


@step(3)
def casts(s):
    x = s.pick(exact=True)
    choices = [
        DType.FLOAT16,
        DType.FLOAT32,
        DType.FLOAT64,
        DType.INT8,
        DType.INT32,
        DType.INT64,
        DType.BOOL,
        x.dtype,
    ]
    return s.b.Cast(
        s.b.Cast(x, to=s.rng.choice(choices)), to=s.either(x.dtype, DType.FLOAT32, DType.INT64)
    )


@step(2)
def select(s):
    x = s.pick(exact=True)
    condition = s.b.op(s.rng.choice(["Less", "Greater", "Equal"]), x, s.weight(x.dtype, []))
    for _ in range(s.rng.randrange(3)):
        condition = s.b.Not(condition)
    condition = s.weight(DType.BOOL, s.broadcastable(x.shape)) if s.sometimes(0.3) else condition
    return s.b.Where(condition, x, s.rng.choice([x, s.weight(x.dtype, s.broadcastable(x.shape))]))


@step(5)
def transposes(s):
    x = s.pick(rank=range(2, 6))
    perm = s.rng.sample(range(x.rank), x.rank)
    x = s.b.Transpose(x, perm=s.either(perm, None))
    middle = s.rng.choice([None, None, affine, reduce, concat, pad, slices, by_channel, shared])
    x = middle(s, x) if middle else s.b.Neg(x)
    return (
        s.b.Transpose(x, perm=np.argsort(perm).tolist())
        if x.rank == len(perm) and s.sometimes(0.7)
        else x
    )


def by_channel(s, x):
    """An op that has a setting or a parameter for some axis."""
    b, axis = s.b, s.axis(x.rank)
    way = s.rng.randrange(5)
    if way == 0:
        return b.Tile(x, np.array([s.rng.choice([1, 2]) for _ in x.shape], np.int64))
    if way == 1 and b.opset >= 11:
        scales = np.float32([s.rng.choice([1, 1, 2]) for _ in x.shape])
        return b.Resize(x, roi=np.float32([]), scales=scales)
    if way == 2:
        return b.PRelu(x, s.weight(x.dtype, s.broadcastable(x.shape)))
    if way == 3 and static(axis)(x) and x not in s.inexact:
        scale = s.weight(x.dtype, [x.shape[axis]], positive=True)
        zero = np.zeros(x.shape[axis], np.int8)
        small = b.QuantizeLinear(x, scale, zero, axis=axis)
        return b.DequantizeLinear(small, scale, zero, axis=axis)
    return b.Softmax(x, axis=axis)


def shared(s, x):
    """A residual connection, one side of which is transposed there and back."""
    perm, x = s.rng.sample(range(x.rank), x.rank), s.b.Abs(x)
    side = s.b.CumSum(s.b.Transpose(x, perm=perm), np.int64(0))
    return s.b.Add(x, s.b.Transpose(side, perm=np.argsort(perm).tolist()))


@step(6)
def reshape(s):
    x, b = s.pick(rank=range(1, 6)), s.b
    parts = [size_of(s, x, axis) for axis in range(x.rank)]
    axis, way = s.rng.randrange(x.rank), s.rng.randrange(6)
    if way == 0 and axis:
        parts[axis - 1 : axis + 1] = [b.Mul(parts[axis - 1], parts[axis])]
    elif way == 1 and x.shape[axis] in (2, 4, 6):
        parts[axis : axis + 1] = [b.constant([2]), b.Div(parts[axis], 2)]
    elif way == 2:
        parts.insert(axis, b.constant([1]))
    elif way == 3:
        s.rng.shuffle(parts)
    elif way == 4:
        parts[axis:] = [b.constant([-1])]
    if way != 4 and s.sometimes(0.3):
        parts[s.rng.randrange(len(parts))] = b.constant([-1])
    elif way in (4, 5) and len(parts) > 1 and s.sometimes(0.3):
        parts[0] = b.constant([0])
        return b.Reshape(x, b.Concat(*parts, axis=0))
    return b.Reshape(
        x, b.Concat(*parts, axis=0), allowzero=1 if b.opset >= 14 and s.sometimes(0.3) else None
    )


@step(4)
def unit_axes(s):
    x = s.pick()
    for _ in range(s.rng.randint(1, 3)):
        units = [axis for axis, size in enumerate(x.shape) if size == 1]
        if units and s.sometimes(0.5):
            axes = s.rng.sample(units, s.rng.randint(1, len(units)))
            is_negative = s.b.opset >= 11 and s.sometimes(0.5)
            x = s.b.Squeeze(x, [axis - x.rank for axis in axes] if is_negative else axes)
        elif x.rank and s.sometimes():
            x = s.b.Flatten(x, axis=s.axis(x.rank))
        else:
            x = s.b.Unsqueeze(x, [s.axis(x.rank + 1)])
    return x


@step(4)
def slices(s, x=None):
    x = x or s.pick(rank=range(1, 6))
    for _ in range(s.rng.randint(1, 2)):
        axis = s.axis(x.rank)
        start = s.rng.choice([0, 0, 1, 2, -1, -2, 9])
        end = s.rng.choice([INT64_MAX, INT64_MAX, 1, 2, 3, -1, 0, -9, -INT64_MAX])
        ends = size_of(s, x, axis) if s.sometimes() else [end]
        x = s.b.Slice(x, [start], ends, [axis], [s.rng.choice([1, 1, 1, 2, -1])])
    return x


@step(2)
def halves(s):
    x = s.pick(rank=range(1, 6))
    axis, middle = s.axis(x.rank), s.rng.randint(1, 2)
    left = s.b.Slice(x, [0], [middle], [axis])
    right = s.b.Slice(x, [s.either(middle, 1, 3)], [INT64_MAX], [axis])
    return s.b.Concat(*s.rng.choice([(left, right), (s.b.Neg(right), left)]), axis=axis)


@step(3)
def concat(s, x=None):
    x = x or s.pick(rank=range(1, 6))
    axis = s.axis(x.rank)
    inner = s.b.Concat(*s.rng.choice([(x,), (x, s.b.Neg(x))]), axis=axis)
    if s.sometimes(0.3) and inner.producer.input_count == 2:
        return s.rng.choice(s.b.node("Split", inner, axis=axis, outputs=2).results)
    return s.b.Concat(s.b.Abs(x), inner, axis=axis) if s.sometimes(0.6) else inner


@step(2)
def gather(s):
    x = s.pick(rank=range(1, 6))
    axis = s.axis(x.rank)
    everything = list(range(x.shape[axis])) if isinstance(x.shape[axis], int) else [0]
    indices = s.rng.choice([0, -1, [0], [-1, 0], everything, everything[::-1], [[0]]])
    return s.b.Gather(x, np.array(indices, np.int64), axis=axis)


@step(3)
def expand(s):
    x, like, b = s.pick(), s.pick(rank=range(1, 6)), s.b
    if s.sometimes(0.3):
        return b.Tile(x, np.array([s.rng.choice([1, 1, 2]) for _ in x.shape], np.int64))
    if s.sometimes(0.3):
        return b.Expand(x, np.array([s.rng.choice([1, 1, 2])] + [1] * x.rank, np.int64))
    target = b.Concat(*(size_of(s, like, axis) for axis in range(like.rank)), axis=0)
    fill = np.array([s.rng.choice([0, 1, 2])], like.dtype.numpy)
    filled = b.ConstantOfShape(target, value=fill) if s.sometimes(0.5) else b.Expand(fill, target)
    other = x if x.dtype == like.dtype and not x.rank else like
    return b.op(s.rng.choice(["Add", "Mul"]), other, filled)


@step(3)
def shape_arithmetic(s):
    x, b = s.pick(rank=range(1, 6)), s.b
    size = size_of(s, x, s.axis(x.rank))
    for _ in range(s.rng.randint(1, 3)):
        name = s.rng.choice(["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Less", "Equal"])
        other = (
            s.rng.choice([2, 3, -2])
            if name in ("Div", "Mod") or s.sometimes(0.6)
            else size_of(s, x, 0)
        )
        result = b.op(name, size, other)
        size = b.Where(result, size, 7) if result.dtype is DType.BOOL else result
    return (
        b.Range(s.either(0, 1, -1), b.Squeeze(size, [0]), s.either(1, 2, -1))
        if s.sometimes(0.4)
        else size
    )


@step(1)
def pad(s, x=None):
    x = x or s.pick(floats=True, rank=range(1, 6))
    if s.b.opset >= 18 and s.sometimes(0.3):
        return s.b.Pad(x, pads=[1, 0], axes=[s.axis(x.rank)])
    return s.b.Pad(
        x, pads=[s.rng.choice([0, 0, 0, 1]) for _ in range(2 * x.rank)], value=s.either(None, 1.0)
    )


@step(2)
def reduce(s, x=None):
    x = x or s.pick(floats=True)
    name, axis = s.rng.choice(["ReduceSum", "ReduceMean", "ReduceMax"]), s.axis(x.rank)
    keep = s.sometimes(0.5)
    x = s.b.op(name, x, axes=[axis], keepdims=keep)
    return (s.b.Squeeze if keep else s.b.Unsqueeze)(x, [axis]) if s.sometimes(0.4) else x


def batch_norm(s, x):
    scale, bias, mean = (s.weight(x.dtype, [x.shape[1]]) for _ in range(3))
    return s.b.BatchNormalization(
        x, scale, bias, mean, s.weight(x.dtype, [x.shape[1]], positive=True)
    )


@step(7)
def conv(s):
    x = s.pick(rank=(3, 4), where=lambda v: v.dtype is DType.FLOAT32 and static(1)(v))
    channels, count = x.shape[1], x.rank - 2
    if s.sometimes(0.3):
        edges = [
            [s.either(0, 1), 0, *(s.rng.choice([0, 1, 1, -1]) for _ in range(count))]
            for _ in range(2)
        ]
        x = s.b.Pad(
            x, pads=edges[0] + edges[1], mode=s.either(None, "edge"), value=s.either(None, 1.0)
        )
    elif s.sometimes(0.4):
        x = batch_norm(s, x) if s.sometimes(0.3) else affine(s, x)
    group, kernel = s.rng.choice([1, 1, channels]), [s.rng.randint(1, 3)] * count
    settings = {"strides": [s.rng.randint(1, 2)] * count}
    settings |= s.rng.choice([{}, {"pads": [1] * 2 * count}, {"auto_pad": "SAME_UPPER"}])
    name = s.rng.choice(["Conv", "Conv", "Conv", "ConvTranspose", "AveragePool", "MaxPool"])
    if "Pool" in name:
        return s.b.op(name, x, kernel_shape=kernel, ceil_mode=s.either(None, 1), **settings)
    shape = [2 * group, channels // group] if name == "Conv" else [channels, 2]
    bias = s.weight(x.dtype, [2 * group]) if s.sometimes(0.5) else None
    x = s.b.op(name, x, s.weight(x.dtype, shape + kernel), bias, group=group, **settings)
    if not isinstance(x.rank and x.shape[1], int):
        raise Unfit
    return batch_norm(s, x) if s.sometimes(0.4) else affine(s, x)


@step(6)
def matmul(s):
    x, b = s.pick(rank=range(1, 5), where=lambda v: v.rank and static(-1)(v)), s.b
    depth, width = x.shape[-1], s.rng.choice([1, 2, 4])
    x = affine(s, x) if s.sometimes(0.3) else x
    if x.rank == 2 and s.sometimes(0.4):
        flip = s.sometimes(0.5)
        weight = s.weight(x.dtype, [width, depth] if flip else [depth, width])
        x = b.Gemm(
            x,
            weight,
            s.weight(x.dtype, [width]),
            transB=flip,
            alpha=s.either(None, 0.5),
            beta=s.either(None, 2.0, 0.0),
        )
        return batch_norm(s, x) if s.sometimes(0.4) else affine(s, x)
    return affine(
        s, b.MatMul(x, s.weight(x.dtype, s.either([depth, width], [depth], [1, depth, width])))
    )


@step(2)
def gelu(s):
    x, b = s.pick(floats=True), s.b
    if s.sometimes(0.5):
        gate = b.Erf(b.Div(x, s.either(math.sqrt(2), 1.5)))
    else:
        cube = b.Pow(x, 3.0) if s.sometimes(0.5) else b.Mul(x, b.Mul(x, x))
        gate = b.Tanh(b.Mul(b.Add(x, b.Mul(cube, s.either(0.044715, 0.1))), math.sqrt(2 / math.pi)))
    factors = s.rng.sample(
        [x, b.Add(gate, 1), b.constant(s.either(0.5, 0.6, [[[[[0.5]]]]]), x.dtype)], 3
    )
    return b.Mul(b.Mul(*factors[:2]), factors[2])


@step(2)
def hard_swish(s):
    x, b = s.pick(floats=True), s.b
    return b.Div(
        b.Mul(x, b.Clip(b.Add(x, s.either(3.0, 1.0)), 0.0, s.either(6.0, 2.0))), s.either(6.0, 3.0)
    )


@step(4, inexact=True)
def normalize(s):
    x, b = s.pick(floats=True, rank=range(1, 6)), s.b
    axes = [s.either(s.rng.choice([x.rank - 1, -1]), s.axis(x.rank))]
    x = b.Sub(x, b.ReduceMean(x, axes=axes)) if s.sometimes(0.6) else x
    square = b.Pow(x, 2.0) if s.sometimes(0.5) else b.Mul(x, x)
    root = b.Sqrt(b.Add(b.ReduceMean(square, axes=s.either(axes, [0])), 0.25))
    x = b.Div(x, root) if s.sometimes(0.5) else b.Mul(x, b.Reciprocal(root))
    last = [size if isinstance(size, int) else 1 for size in x.shape[-1:]]
    for name in ("Mul", "Add")[: s.rng.randrange(3)]:
        x = b.op(name, x, s.weight(x.dtype, s.either(last, s.broadcastable(x.shape))))
    return x


@step(1)
def spelled_softmax(s):
    x, b = s.pick(floats=True), s.b
    axes = [s.axis(x.rank)]
    powers = b.Exp(b.Sub(x, b.ReduceMax(x, axes=axes)))
    return b.Div(powers, b.ReduceSum(powers, axes=s.either(axes, [0])))


@step(2)
def attention(s):
    x, b = s.pick(floats=True, rank=(4,), where=static(3)), s.b
    scores = b.Mul(
        b.MatMul(b.Tanh(x), b.Transpose(b.Sigmoid(x), perm=[0, 1, 3, 2])), s.either(0.5, -1.0)
    )
    scores = (
        b.Add(scores, s.weight(x.dtype, s.broadcastable(scores.shape)))
        if s.sometimes(0.5)
        else scores
    )
    return b.MatMul(b.Softmax(scores, axis=s.either(s.rng.choice([3, -1]), 2, -2)), x)


@step(1)
def one_hot(s):
    ids, b = s.pick(where=lambda v: v.dtype.is_integer), s.b
    if s.sometimes(0.5):
        hot = b.OneHot(ids, np.int64(4), np.float32(s.either([0, 1], [1, 2])))
    else:
        hot = b.Cast(
            b.Equal(b.Unsqueeze(ids, [ids.rank]), np.arange(4, dtype=ids.dtype.numpy)),
            to=DType.FLOAT32,
        )
    return affine(s, b.MatMul(hot, s.weight(DType.FLOAT32, [4, 2])))


def threshold(s, x):
    """A step or a singularity, at which the least change of an exact `x` shows."""
    b = s.b
    name = s.rng.choice(
        ["Floor", "Ceil", "Round", "Sign", "Mod", "Cast", "Greater", "Less", "Sqrt", "Log", "Div"]
    )
    if name == "Mod":
        return b.Mod(x, s.rng.choice([1.0, 2.0]), fmod=1)
    if name == "Cast":
        return b.Cast(b.Clip(x, -1e6, 1e6), to=s.rng.choice([DType.INT64, DType.INT32]))
    if name in ("Greater", "Less"):
        return b.Cast(b.op(name, x, s.rng.choice([0.0, 0.0, 1.0, 0.5])), to=x.dtype)
    if name in ("Sqrt", "Log"):
        return b.op(name, b.Add(b.Abs(x), 1e-12))
    return b.Div(1e-6, b.Add(b.Abs(x), 1e-9)) if name == "Div" else b.op(name, x)


def detour(s, x):
    """`x` after nodes or bodies that leave its numbers as they are."""
    b, way = s.b, s.rng.randrange(6)
    if way == 0:
        return b.Max(b.Unsqueeze(x, [0]), -1e4)
    if way == 1:
        bodies = b.body("yes"), b.body("no")
        for body, name in zip(bodies, ["Neg", "Abs"], strict=True):
            body.output(body.op(name, x), "result")
        condition = b.Greater(b.Cast(b.Size(x), to=DType.FLOAT32), 6)
        return b.If(condition, then_branch=bodies[0].graph, else_branch=bodies[1].graph)
    if way == 2:
        body = b.body("step")
        body.input("i", "int64", [])
        going, state = body.input("going", "bool", []), body.input("state", x.dtype, x.shape)
        body.output(going, "still_going")
        body.output(body.Neg(state), "next")
        return b.Loop(np.int64(2), np.True_, x, body=body.graph)
    return x


@step(8)
def counting(s):
    """Arithmetic on lengths, such as the number of frames, which ends in a step."""
    x, b = s.pick(exact=True, where=lambda v: v.dtype is not DType.FLOAT16), s.b
    x = x if x.dtype.is_float else b.Cast(x, to=DType.FLOAT32)
    for _ in range(s.rng.randint(2, 4)):
        name = s.rng.choice(["Add", "Sub", "Mul", "Div", "Div"])
        x = b.op(name, x, s.rng.choice([1.0, 2.0, 3.0, 7.0, 10.0, 49.0, 0.1, 0.3, 0.5]))
    return threshold(s, detour(s, x))


@step(3)
def ends_in_threshold(s):
    x = s.pick(floats=True, exact=True, where=lambda v: v.dtype is not DType.FLOAT16)
    return threshold(s, detour(s, x))


@step(3, inexact=True)
def zero_through_layer(s):
    """`(1 - p) @ w` is exactly 0 where p is 1, whatever the weights."""
    b = s.b
    x = s.pick(exact=True, rank=(2, 3), where=lambda v: v.dtype is DType.FLOAT32 and static(1)(v))
    x = b.Sub(s.rng.choice([1.0, 3.0]), x)
    x = b.Mul(x, 0.3) if s.sometimes(0.4) else x
    if x.rank == 2:
        x = b.Gemm(x, s.learned(x.dtype, [x.shape[1], 4]), np.zeros(4, np.float32))
    else:
        x = b.Conv(x, s.learned(x.dtype, [4, x.shape[1], 1]))
    return b.Sign(detour(s, b.Mul(x, 0.7) if s.sometimes(0.4) else x))


@step(3, inexact=True)
def learned_layer(s):
    x = s.pick(floats=True, rank=range(2, 5), where=static(-1))
    x = s.b.MatMul(affine(s, x), s.learned(x.dtype, [x.shape[-1], 4]))
    return affine(s, s.b.Add(x, s.learned(x.dtype, [4])))


def like(s, inner, x):
    """A value of the body `inner` that has the type of `x`."""
    if s.depth > 1:
        raise Unfit
    inner.grow(s.rng.randint(1, 2))
    return inner.pick(where=lambda value: value.type == x.type)


@step(2)
def branch(s):
    x, b = s.pick(rank=range(1, 6)), s.b
    bodies = s.nested("yes"), s.nested("no")
    for body in bodies:
        body.b.output(like(s, body, x), "result")
    known = s.sometimes(0.3)
    condition = (
        np.bool_(s.sometimes(0.5)) if known else b.Greater(b.Cast(b.Size(x), to=DType.FLOAT32), 6)
    )
    return b.If(condition, then_branch=bodies[0].b.graph, else_branch=bodies[1].b.graph)


@step(1)
def loop(s):
    x, body = s.pick(), s.nested("step")
    body.b.input("i", "int64", [])
    going, state = body.b.input("going", "bool", []), body.b.input("state", x.dtype, x.shape)
    body.pool.append(state)
    s.inexact.update([state] if x.dtype.is_float else [])
    result = like(s, body, state)
    grows = x.rank and s.sometimes(0.3) and not state.user_count
    body.b.output(going, "still_going")
    body.b.output(body.b.Concat(result, state, axis=0) if grows else result, "next")
    if grows:
        state.declare(type(x.type).of(x.dtype, [None, *x.shape[1:]]))
    return s.b.Loop(np.int64(s.rng.randrange(3)), np.True_, x, body=body.b.graph)
