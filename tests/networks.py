"""Small networks in the shapes that exporters give them."""

import numpy as np

from onnxpass import Builder, Model

WIDTH, HEADS, VOCABULARY = 16, 4, 50
LOWEST = float(np.finfo(np.float32).min)


def weights(seed=0):
    rng = np.random.default_rng(seed)
    return lambda *shape: (rng.standard_normal(shape) / np.sqrt(shape[0])).astype(np.float32)


def attention(groups=HEADS, guard=False, axis=-1, opset=23, length="S"):
    model = Model(opset)
    b = Builder(model)
    query = b.input("q", "float32", ["B", HEADS, length, 8])
    keys, values = (b.input(name, "float32", ["B", groups, length, 8]) for name in "kv")
    if groups < HEADS:
        spread = (
            b.Expand(b.Unsqueeze(x, [2]), [1, 1, HEADS // groups, 1, 1]) for x in (keys, values)
        )
        keys, values = (b.Reshape(x, b.Shape(query), allowzero=1) for x in spread)
    scores = b.MatMul(b.Mul(query, 0.35), b.Transpose(keys, perm=[0, 1, 3, 2]))
    shares = b.Softmax(b.Add(scores, b.input("bias", "float32", ["B", 1, 1, length])), axis=axis)
    b.output(b.MatMul(b.Where(b.IsNaN(shares), 0.0, shares) if guard else shares, values), "y")
    return model


def rotary(equal_halves=True, opset=23):
    model = Model(opset)
    b = Builder(model)
    x, half = (
        b.input("x", "float32", ["B", HEADS, "S", 8]),
        b.input("angle", "float32", [1, "S", 4]),
    )
    angles = b.Concat(half, half if equal_halves else b.Neg(half), axis=-1)
    cos, sin = (b.Unsqueeze(b.op(name, angles), [1]) for name in ("Cos", "Sin"))
    turned = b.Concat(b.Neg(b.Slice(x, [4], [8], [3])), b.Slice(x, [0], [4], [3]), axis=-1)
    b.output(b.Add(b.Mul(x, cos), b.Mul(turned, sin)), "y")
    return model


def encoder(
    head="hidden",
    shape=("B", "S"),
    *,
    mask="input",
    hidden=LOWEST,
    opset=17,
    suffix="",
    positions=False,
):
    """A BERT of two layers. With a fixed `shape`, every size is baked in.

    `mask` is "input", "inverted", "none", or the id of padding from which it is computed.
    """
    model, w = Model(opset), weights()
    b, length = Builder(model), shape[1]
    sizes = [size if isinstance(size, int) else 0 for size in shape]
    ids = b.input(f"ids{suffix}", "int64", shape)
    if mask in ("input", "inverted"):
        real = b.Cast(b.input(f"mask{suffix}", "int64", shape), to=1)
        real = b.Sub(1.0, real) if mask == "inverted" else real
    else:
        real = None if mask == "none" else b.Cast(b.Not(b.Equal(ids, mask)), to=1)
    if positions:
        places = b.input(f"positions{suffix}", "int64", shape)
    elif isinstance(length, int):
        places = np.arange(length)[None]
    else:
        places = b.Range(0, b.Gather(b.Shape(ids), 1), 1)
    x = b.Add(b.Gather(w(VOCABULARY, WIDTH) * 5, ids), b.Gather(w(128, WIDTH) * 5, places))

    def dense(x, width=WIDTH):
        return b.Add(b.MatMul(x, w(x.shape[-1], width)), w(width))

    def heads(x, perm):
        return b.Transpose(b.Reshape(dense(x), [*sizes, HEADS, WIDTH // HEADS]), perm=perm)

    def normalized(x):
        centred = b.Sub(x, b.ReduceMean(x, axes=[-1]))
        return b.Div(centred, b.Sqrt(b.Add(b.ReduceMean(b.Pow(centred, 2.0), axes=[-1]), 1e-5)))

    bias = real and b.Unsqueeze(b.Mul(b.Sub(1.0, real), hidden), axes=[1, 2])
    for layer in range(2):
        scores = b.Div(b.MatMul(heads(x, [0, 2, 1, 3]), heads(x, [0, 2, 3, 1])), 2.0)
        shares = b.Softmax(b.Add(scores, bias) if bias else scores, axis=3)
        mixed = b.Transpose(b.MatMul(shares, heads(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        x = normalized(b.Add(x, dense(b.Reshape(mixed, [*sizes, WIDTH]))))
        x = normalized(b.Add(x, dense(b.Tanh(dense(x, 2 * WIDTH)))))
        x.name = f"layer{layer}"
    if head == "masked_mean":
        gate = b.Unsqueeze(real, axes=[2])
        x = b.Div(
            b.ReduceSum(b.Mul(x, gate), axes=[1], keepdims=0),
            b.ReduceSum(gate, axes=[1], keepdims=0),
        )
    elif head == "mean":
        x = b.ReduceMean(x, axes=[1], keepdims=0)
    elif head != "hidden":
        x = dense(b.Gather(x, {"first": 0, "last": -1}[head], axis=1), 3)
    b.output(x, head)
    return model


def tokens(mask, seed=0):
    mask = np.array(mask, np.int64)
    return {"ids": np.random.default_rng(seed).integers(2, VOCABULARY, mask.shape), "mask": mask}


def cnn(batch=1, size=8, *, mixes_rows=False, opset=17):
    model, w = Model(opset), weights()
    b = Builder(model)
    x = b.input("image", "float32", [batch, 3, size, size])
    x = b.Sub(x, b.ReduceMean(x)) if mixes_rows else x
    for index, (old, new) in enumerate([(3, 4), (4, 6)], 1):
        x = b.Relu(
            b.Conv(
                x,
                b.constant(w(new, old, 3, 3), name=f"kernel{index}"),
                pads=[1] * 4,
                name=f"conv{index}",
            ),
            name=f"relu{index}",
        )
        x.name = f"features{index}"
        x = b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    x = b.Dropout(b.Reshape(x, [batch if isinstance(batch, int) else 0, -1]), name="dropout")
    b.output(b.Gemm(x, w(6 * (size // 4) ** 2, 5), w(5), name="head"), "logits")
    return model
