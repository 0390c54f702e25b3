"""Random transformers and convolutional networks, in the forms that the speed passes look for.

Each function takes a numpy generator, and returns a ModelProto and some hard feeds for it. Most
hold a trap or two: a negative axis, an op that goes by position, an inner value that is read too.
"""

import numpy as np

from hard_inputs import hard_array, hard_mask
from onnxpass import Builder, DType, Model

LOWEST = float(np.finfo(np.float32).min)
END = 2**63 - 1


class Network:
    """A builder with random choices and weights."""

    def __init__(self, rng, opsets=(11, 13, 14, 17, 18, 21)):
        self.rng = rng
        self.model = Model(self.pick(*opsets))
        self.b, self.opset = Builder(self.model), self.model.opset

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def maybe(self, chance=0.5):
        return self.rng.random() < chance

    def axis(self, axis, rank):
        return self.pick(axis, axis - rank)

    def weight(self, *shape, fan=1):
        return (self.rng.standard_normal(shape) / np.sqrt(fan)).astype(np.float32)

    def dense(self, x, inputs, outputs):
        product = self.b.MatMul(x, self.weight(inputs, outputs, fan=inputs))
        if self.maybe(0.3):
            return product
        bias = self.weight(*self.pick([outputs], [outputs], [1, outputs], [1]))
        return self.b.Add(*self.pick((product, bias), (bias, product)))

    def activation(self, x):
        b, kind = self.b, self.rng.integers(6)
        if kind == 0:
            return b.Clip(x, -1.0, 2.0)
        if kind == 1:
            return b.Mul(x, b.Sigmoid(x))
        if kind == 2:
            inner = b.Mul(0.7978846, b.Add(x, b.Mul(b.Pow(x, 3.0), 0.044715)))
            return b.Mul(b.Mul(x, 0.5), b.Add(b.Tanh(inner), 1.0))
        return b.op(self.pick("Relu", "Tanh", "LeakyRelu", "Erf"), x)

    def normalized(self, x, width, rank=3):
        b, last, kind = self.b, self.axis(rank - 1, rank), self.rng.integers(4)
        if kind == 0 and self.opset >= 17:
            return b.LayerNormalization(x, self.weight(width), axis=last, epsilon=0.1)
        if kind == 1:
            return b.Softmax(x, axis=last)
        mean_square = b.ReduceMean(b.Pow(x, 2.0), axes=[last])
        return b.Mul(x, b.Reciprocal(b.Sqrt(b.Add(mean_square, 0.1))))

    def across_tokens(self, x):
        """Something that does not treat each token alone."""
        b, length, kind = self.b, self.axis(1, 3), self.rng.integers(6)
        if kind == 0:
            return b.CumSum(x, length)
        if kind == 1 and self.opset >= 14:
            return b.Trilu(x, upper=int(self.maybe()))
        if kind == 2:
            return b.Slice(x, [-1], [-END], [length], [-1])
        if kind == 3:
            return b.Softmax(x, axis=self.pick(length, self.axis(0, 3)))
        return b.Sub(x, b.ReduceMean(x, axes=[self.pick(length, 0)]))

    def finish(self, *outputs):
        for number, value in enumerate(dict.fromkeys(outputs)):
            self.b.output(value, f"y{number}")
        return self.model.to_proto()

    def floats(self, *shape):
        if self.maybe():
            return self.rng.standard_normal(shape).astype(np.float32)
        kind = self.pick("quarters", "tenths", "zeros and ones", "tied")
        return hard_array(self.rng, np.float32, shape, kind)

    def grids(self, batch, length):
        """Sizes to try: ordinary ones, ones and empty axes."""
        sizes = [(3, 5), (2, 4), (1, 1), (4, 2), (0, 3), (2, 0)]
        fixed = (
            (batch if isinstance(batch, int) else n, length if isinstance(length, int) else s)
            for n, s in sizes
        )
        return [size for size in dict.fromkeys(fixed) for _ in range(1 + (min(size) > 1))]


def transformer(rng, head=None):
    """An encoder with inputs x and mask. `head` is "hidden", "picking", or by default any."""
    net = Network(rng)
    b, pick, maybe = net.b, net.pick, net.maybe
    batch, length = pick(("B", "S"), ("B", "S"), (1, "S"), ("B", 4), (4, 4), (1, 1))
    heads, size = pick((2, 4), (1, 4), (4, 1), (2, 2), (4, 16))
    width = heads * size
    x = b.input("x", "float32", [batch, length, pick(width, width, width, "W")])
    real = b.Cast(b.input("mask", "int64", [batch, length]), to=DType.FLOAT32)
    gate = b.Unsqueeze(real, axes=[net.axis(2, 3)])
    padded = b.Unsqueeze(b.Sub(1.0, real), axes=[1, 2])
    fill = pick(LOWEST, LOWEST, LOWEST, -np.inf, -3.0)
    bias = b.Where(b.Cast(padded, to=DType.BOOL), np.float32(fill), np.float32(0))
    if maybe(0.25):
        places = b.Range(0, b.Gather(b.Shape(real), 1), 1)
        is_later = b.Less(b.Unsqueeze(places, axes=[1]), places)
        bias = b.Min(bias, b.Where(is_later, np.float32(fill), np.float32(0)))
    x, extra = net.dense(x, width, width) if x.shape[2] != width or maybe(0.2) else x, []

    def split(x, perm):
        return b.Transpose(b.Reshape(net.dense(x, width, width), [0, 0, heads, size]), perm=perm)

    for _ in range(pick(1, 1, 2)):
        keys, values = split(x, [0, 2, 3, 1]), split(x, [0, 2, 1, 3])
        scores = b.Mul(b.MatMul(split(x, [0, 2, 1, 3]), keys), size**-0.5)
        shares = b.Softmax(b.Add(scores, bias) if maybe(0.95) else scores, axis=net.axis(3, 4))
        if maybe(0.3):
            shares = b.Where(b.IsNaN(shares), 0.0, shares)
        mixed = b.Transpose(b.MatMul(shares, values), perm=[0, 2, 1, 3])
        x = b.Add(x, net.dense(b.Reshape(mixed, [0, 0, width]), width, width))
        x = net.across_tokens(x) if maybe(0.12) else net.normalized(x, width)
        inner = net.activation(net.dense(x, width, 2 * width))
        x = b.Add(x, net.dense(inner, 2 * width, width))
        x = b.Mul(x, gate) if maybe(0.1) else x
        if maybe(0.1):
            extra.append(pick(keys, values, shares, inner))
    if head == "hidden":
        return net.finish(x), _token_feeds(net, batch, length, width)
    kinds = rng.integers(4, size=1) if head == "picking" else rng.integers(9, size=pick(1, 1, 1, 2))
    pooled = [_pooled(net, x, gate, width, kind) for kind in kinds]
    return net.finish(*pooled, *extra), _token_feeds(net, batch, length, width)


def _pooled(net, x, gate, width, kind):
    b, length = net.b, net.axis(1, 3)
    if kind < 2:
        return net.dense(
            b.Gather(x, net.pick(0, -1, [0], [-1], [0, -1], [[0]]), axis=length), width, 3
        )
    if kind < 4:
        start, end, step = net.pick(
            (0, 1, 1), (1, 2, 1), (-2, END, 1), (1, END, 2), (-1, -3, -1), (7, 9, 1)
        )
        return b.Slice(x, [start], [end], [length], [step])
    if kind == 4:
        return b.ReduceSum(b.Mul(*net.pick((x, gate), (gate, x))), axes=[length], keepdims=0)
    if kind == 5:
        return b.Where(b.Cast(gate, to=DType.BOOL), *net.pick((x, -1.0), (-1.0, x)))
    if kind == 6:
        return b.Slice(x, [0], [1], [net.axis(net.pick(0, 2), 3)])
    return b.Gather(x, 0, axis=net.axis(net.pick(0, 1, 2), 3)) if kind == 7 else x


def _token_feeds(net, batch, length, width):
    return [
        {"x": net.floats(*size, width), "mask": hard_mask(net.rng, *size)}
        for size in net.grids(batch, length)
    ]


def decoder_attention(rng):
    """Grouped-query attention with rotary embeddings, over more keys than queries."""
    net = Network(rng, (13, 14, 17, 18, 21))
    b, pick, maybe = net.b, net.pick, net.maybe
    batch, (heads, groups), size = (
        pick("B", "B", 1),
        pick((4, 2), (3, 1), (2, 2), (6, 2)),
        pick(2, 4, 8),
    )
    value_size, angle_batch = pick(size, size, 3), pick(1, batch)
    query = b.input("q", "float32", [batch, heads, "S", size])
    angle = b.input("angle", "float32", [angle_batch, "S", size // 2])
    angles = b.Concat(angle, angle if maybe(0.9) else b.Neg(angle), axis=net.axis(2, 3))
    cos, sin = (b.Unsqueeze(b.op(name, angles), axes=[1]) for name in ("Cos", "Sin"))
    front = b.Slice(query, [0], [size // 2], [net.axis(3, 4)])
    back = b.Slice(query, [size // 2], [pick(size, END)], [net.axis(3, 4)])
    turned = b.Concat(b.Neg(back), front, axis=net.axis(3, 4))
    query = b.Add(b.Mul(query, cos), b.Mul(turned, sin))

    def repeated(name, width):
        x = b.input(name, "float32", [batch, groups, "T", width])
        if groups == heads:
            return x
        place = 2 if maybe(0.9) else 1
        repeats = [heads // groups if axis == place else 1 for axis in range(5)]
        spread = b.Expand(b.Unsqueeze(x, axes=[place]), repeats)
        target = b.Concat(
            b.Gather(b.Shape(x), [0]), [heads], b.Gather(b.Shape(x), [2]), [width], axis=0
        )
        return b.Reshape(spread, target, **({"allowzero": 1} if net.opset >= 14 else {}))

    scores = b.MatMul(query, b.Transpose(repeated("k", size), perm=[0, 1, 3, 2]))
    scores = pick(lambda x: b.Div(x, 3.0), lambda x: b.Mul(x, 0.25), lambda x: x)(scores)
    layout = pick(
        None,
        [batch, 1, 1, "T"],
        [batch, 1, "S", "T"],
        ["S", "T"],
        [1, heads, "S", "T"],
        ["T"],
        [heads, 1, 1],
        [],
    )
    if layout is not None:
        scores = b.Add(scores, b.input("bias", "float32", layout))
    shares = b.Softmax(scores, axis=net.axis(3 if maybe(0.95) else 2, 4))
    if maybe(0.4):
        shares = b.Where(b.IsNaN(shares), 0.0, shares)
    proto = net.finish(b.MatMul(shares, repeated("v", value_size)))

    def feeds(count, length, total):
        sizes = {"B": count, "S": length, "T": total}
        shapes = {
            value.name: [sizes.get(str(d), d) for d in value.shape]
            for value in net.model.graph.inputs
        }
        arrays = {name: net.floats(*shape) for name, shape in shapes.items()}
        if layout is not None:
            arrays["bias"] = np.asarray(
                rng.choice(np.float32([0, 0, -1, pick(LOWEST, -np.inf)]), shapes["bias"])
            )
        return arrays

    return proto, [
        feeds(*sizes)
        for sizes in [(2, 3, 5), (3, 1, 4), (1, 1, 1), (2, 2, 2), (0, 2, 3), (2, 0, 3), (2, 2, 0)]
    ]


def dense_layers(rng):
    """Wide layers on a matrix or on tokens, with gates, residuals and siblings."""
    net = Network(rng)
    b, pick, maybe = net.b, net.pick, net.maybe
    leading, width = (
        pick(["B"], ["B", "S"], ["B", "S"], [1, 1], [3], [], [2, "B", "S"]),
        pick(64, 68),
    )
    x, outputs = b.input("x", "float32", [*leading, pick(width, width, "W")]), []
    rank, first_width = len(leading) + 1, width

    def layer(x, inputs, new):
        if rank != 2 or maybe():
            return net.dense(x, inputs, new)
        transposed = maybe()
        weight = net.weight(*((new, inputs) if transposed else (inputs, new)), fan=inputs)
        bias = pick(None, net.weight(new), net.weight(1, 1), x if new == inputs else None)
        scaling = pick({}, {}, {}, {"alpha": 0.5}, {"beta": 2.0})
        return b.Gemm(x, weight, bias, transB=int(transposed), **scaling)

    for _ in range(pick(1, 2, 3)):
        new, kind = pick(width, 64, 66, 72), rng.integers(6)
        y = layer(x, width, new)
        if kind == 0:
            y = b.Mul(net.activation(y), layer(x, width, pick(new, new, 1)))
        elif kind == 1 and new == width:
            y = b.Add(x, y)
        elif kind == 2:
            y = net.normalized(y, new, rank)
        elif kind == 3 and rank == 3:
            y = net.across_tokens(y)
        else:
            y = net.activation(y)
        if maybe(0.4):
            outputs.append(pick(y, layer(x, width, pick(1, 5, 64))))
        x, width = y, new
    if maybe(0.3):
        x = b.Slice(
            x, [pick(0, 1, -1)], [pick(1, 2, END)], [net.axis(int(rng.integers(rank)), rank)]
        )
    shapes = ([{"B": n, "S": s}.get(d, d) for d in leading] for n, s in net.grids("B", "S")[1:])
    return net.finish(x, *outputs), [{"x": net.floats(*shape, first_width)} for shape in shapes]


def counting_layer(rng):
    """A layer of round weights on whole numbers, whose result decides a step."""
    net = Network(rng)
    b, pick = net.b, net.pick
    if net.maybe():
        shape, taps = ["N", 128, "T"], pick(3, 4, 5)
        weight = rng.choice(np.float32([0, 0, 0, 1, -1]), (128, 128, taps))
        y = b.Conv(b.input("x", "float32", shape), weight, pads=[2, 2])
    else:
        shape = ["N", 8, "T", 2]
        x = b.Conv(b.input("x", "float32", shape), rng.choice(np.float32([0, 1, 2]), (8, 8, 1, 1)))
        y = b.MaxPool(b.Div(x, pick(3.0, 7.0, 41.0, 49.0)), kernel_shape=[1, 1])
    y = pick(b.Floor, b.Ceil, b.Sign, lambda y: b.Greater(y, 0.0))(y)
    shapes = ([{"N": 2, "T": length}.get(d, d) for d in shape] for length in (9, 4))
    return net.finish(y), [{"x": hard_array(rng, np.float32, shape, "lengths")} for shape in shapes]


def signal_network(rng, wide=0.2):
    """1-D convolutions, some of them wide, on a signal or on an image of one row or column."""
    net = Network(rng)
    b, pick, maybe = net.b, net.pick, net.maybe
    layout, is_wide = pick("T", "T", "T", "1T", "T1"), maybe(wide)
    channels = first = 128 if is_wide else pick(1, 4, 6)

    def laid_out(along, across):
        return [along if letter == "T" else across for letter in layout]

    x = b.input("x", "float32", ["N", channels, *laid_out(pick("T", "T", 9), 1)])
    fixed = x.shape[2 + layout.index("T")]
    for _ in range(pick(1, 2)):
        new, taps = pick(128, 130) if is_wide else pick(2, 4, 8), pick(1, 2, 3, 3, 3, 4, 4, 5, 5, 7)
        group = 2 if channels % 2 == 0 and maybe(0.15) else 1
        settings = pick(
            {},
            {"pads": laid_out(pick(0, 1, 4), 0) + laid_out(pick(0, 2), 0)},
            {
                "pads": laid_out(1, pick(0, 0, 1)) + laid_out(1, 0),
                "kernel_shape": laid_out(taps, 1),
            },
            {"auto_pad": pick("SAME_UPPER", "SAME_LOWER", "VALID")},
        )
        if maybe(0.25):
            settings[pick("strides", "strides" if "auto_pad" in settings else "dilations")] = (
                laid_out(2, 1)
            )
        weight = net.weight(new, channels // group, *laid_out(taps, 1), fan=channels * taps)
        x = b.Conv(x, weight, pick(None, net.weight(new)), group=group, **settings)
        channels, kind = new, rng.integers(5)
        if kind == 0:
            x = b.Mul(
                x, net.weight(*pick([new, *laid_out(1, 1)], [1], [1, new, *laid_out(1, 1)], []))
            )
        elif kind == 1:
            x = b.Add(x, b.ReduceMean(x, axes=[pick(0, 1, 2, -1)]))
        else:
            x = net.activation(x)
    sizes = [(2, 13), (1, 8), (1, 7), (3, 6), (1, 1), (0, 9), (1, 0)]
    feeds = [{"x": net.floats(n, first, *laid_out(9 if fixed == 9 else t, 1))} for n, t in sizes]
    feeds[1]["x"].flat[5] = np.nan if is_wide else 0
    return net.finish(x), feeds


def image_network(rng, upsampling=0.5):
    """Convolutions with scalings, gates and upsampling between them."""
    net = Network(rng)
    b, pick, maybe = net.b, net.pick, net.maybe
    x, channels, outputs = b.input("x", "float32", ["N", 3, "H", "W"]), 3, []
    for _ in range(pick(2, 3, 4)):
        new = pick(8, 8, 8, 16, 6, 2)
        bias = pick(None, net.weight(new))
        if maybe(upsampling):
            stride = pick(2, 2, 3, 1)
            kernel = pick([stride] * 2, [stride] * 2, [stride] * 2, [stride, stride + 1], [3, 3])
            extras = pick(
                {},
                {},
                {},
                {"kernel_shape": kernel},
                {"auto_pad": "SAME_UPPER"},
                {"pads": [0, 1, 0, 0]},
                {"dilations": [1, 2]},
            )
            x = b.ConvTranspose(
                x,
                net.weight(channels, new, *kernel, fan=channels),
                bias,
                strides=[stride] * 2,
                **extras,
            )
        else:
            taps = pick(1, 1, 3)
            extras = pick({}, {}, {"strides": [2, 1]}) | {
                "pads": [pick(taps // 2, taps // 2, 1)] * 4
            }
            x = b.Conv(
                x, net.weight(new, channels, taps, taps, fan=channels * taps**2), bias, **extras
            )
        channels = new
        for kind in rng.integers(7, size=pick(0, 1, 2, 2)):
            if kind < 2:
                amount = net.weight(*pick([], [channels, 1, 1], [1, channels, 1, 1], [1]))
                x = b.op(pick("Add", "Sub", "Mul"), *pick((x, amount), (amount, x)))
            elif kind == 2:
                x = b.Add(x, b.Mul(x, b.op(pick("Sigmoid", "HardSigmoid"), b.GlobalAveragePool(x))))
            elif kind == 3 and channels % 4 == 0:
                x, channels = (
                    b.DepthToSpace(x, blocksize=2, **pick({}, {"mode": "DCR"}, {"mode": "CRD"})),
                    channels // 4,
                )
            elif kind == 4:
                x = b.Div(x, pick(3.0, -0.7))
            else:
                x = net.activation(x)
        if maybe(0.1):
            outputs.append(x)
    if maybe(0.15):
        x = pick(b.IsNaN, lambda x: b.Cast(x, to=DType.FLOAT16))(x)
    shapes = [(2, 3, 3, 2), (1, 3, 1, 1), (0, 3, 2, 2), (1, 3, 0, 2)]
    return net.finish(x, *outputs), [{"x": net.floats(*shape)} for shape in shapes]
