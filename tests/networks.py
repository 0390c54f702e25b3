"""Small networks in the shapes that exporters give them."""

import numpy as np

from onnxpass import Builder, Model
from onnxpass.testing import parse_model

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


def detector(size=(16, 16), classes=3, *, batch="N", opset=17):
    """A YOLO of one level: `output0` is [batch, 4 + classes, anchors], with boxes as cxcywh."""
    model, w = Model(opset), weights()
    b = Builder(model)
    x = b.Conv(b.input("images", "float32", [batch, 3, *size]), w(8, 3, 4, 4), strides=[4, 4])
    x = b.Conv(b.Mul(x, b.Sigmoid(x)), w(4 + classes, 8, 1, 1) * 2)
    rows, columns = np.mgrid[2 : size[0] : 4, 2 : size[1] : 4].reshape(2, -1).astype("f")
    x = b.Reshape(b.Sigmoid(x), [0, 4 + classes, len(rows)])
    centres = b.Add(b.Slice(x, [0], [2], [1]), np.stack([columns, rows]))
    sizes = b.Add(b.Mul(b.Slice(x, [2], [4], [1]), 8.0), 8.0)
    b.output(b.Concat(centres, sizes, b.Slice(x, [4], [4 + classes], [1]), axis=1), "output0")
    return model


def channels_last(opset=13):
    """A segmenter as tf2onnx writes it: NHWC at both ends, and Transposes around each Conv."""
    model, w = Model(opset), weights()
    b = Builder(model)

    def conv(x, kernel, **settings):
        y = b.Conv(b.Transpose(x, perm=[0, 3, 1, 2]), kernel, **settings)
        return b.Transpose(y, perm=[0, 2, 3, 1])

    x = conv(b.input("input_1:0", "float32", ["N", 6, 10, 3]), w(8, 3, 3, 3), pads=[1] * 4)
    b.output(b.Softmax(conv(b.Relu(b.Add(x, w(8))), w(2, 8, 1, 1)), axis=-1), "Identity:0")
    return model


def decoder(cache=True):
    """A GPT of two layers and one head. As in an export, each layer reads sizes off the inputs."""
    model, w = Model(17), weights()
    b = Builder(model)
    ids = b.input("input_ids", "int64", ["batch", "seq"])
    mask = b.input("attention_mask", "int64", ["batch", "total" if cache else "seq"])
    positions = b.input("position_ids", "int64", ["batch", "seq"])
    names = [f"{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]
    past = {
        name: b.input(f"past_key_values.{name}", "float32", ["batch", 1, "past", WIDTH])
        for name in (names if cache else [])
    }
    batch, length = (b.Gather(b.Shape(ids), [axis]) for axis in (0, 1))
    earlier = b.Gather(b.Shape(past["0.key"]), 2) if cache else b.constant(0)
    total = b.Add(earlier, b.Squeeze(length, axes=[0]))
    causal = b.LessOrEqual(b.Range(0, total, 1), b.Unsqueeze(b.Range(earlier, total, 1), axes=[1]))
    bias = b.Where(b.And(causal, b.Unsqueeze(b.Greater(mask, 0), axes=[1, 2])), 0.0, LOWEST)
    table = b.constant(w(VOCABULARY, WIDTH) * 5)
    x, present = b.Add(b.Gather(table, ids), b.Gather(w(32, WIDTH) * 5, positions)), {}
    for layer in range(2):
        shape = b.Concat(batch, [1], length, [WIDTH], axis=0)
        q, *new = (b.Reshape(b.MatMul(x, w(WIDTH, WIDTH)), shape) for _ in range(3))
        for name, part in zip(names[2 * layer :], new, strict=False):
            present[name] = b.Concat(past[name], part, axis=2) if cache else part
        keys = b.Transpose(present[f"{layer}.key"], perm=[0, 1, 3, 2])
        shares = b.Softmax(b.Add(b.MatMul(b.Mul(q, 0.25), keys), bias), axis=3)
        x = b.Add(x, b.Squeeze(b.MatMul(shares, present[f"{layer}.value"]), axes=[1]))
        x.name = f"layer{layer}"
    b.output(b.MatMul(x, b.Transpose(table)), "logits")
    for name, value in present.items():
        b.output(value, f"present.{name}")
    return model


def prompt(length, past=None, batch=2):
    """Feeds for `decoder`, with a cache of this length, if any."""
    rng, start = np.random.default_rng(0), past or 0
    feeds = {
        "input_ids": rng.integers(0, VOCABULARY, (batch, length)),
        "attention_mask": np.ones((batch, start + length), np.int64),
        "position_ids": np.tile(np.arange(start, start + length), (batch, 1)),
    }
    for name in ("0.key", "0.value", "1.key", "1.value") if past is not None else ():
        feeds[f"past_key_values.{name}"] = rng.standard_normal((batch, 1, past, WIDTH), np.float32)
    return feeds


TREE = """ai.onnx.ml.TreeEnsembleClassifier<classlabels_int64s = [0, 1, 2], nodes_treeids = [0, 0, 0],
  nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0], nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"],
  nodes_values = [0.0, 0.0, 0.0], nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0], class_treeids = [0, 0],
  class_nodeids = [1, 2], class_ids = [0, 2], class_weights = [1.0, 1.0]>"""


def tree_classifier():
    """A decision tree as skl2onnx writes it: class 2 if the first feature is positive, else 0."""
    return parse_model(f"""<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 1]>
      g (float[N, 2] x) => (int64[N] output_label, seq(map(int64, float)) output_probability) {{
        output_label, probabilities = {TREE}(x)
        output_probability = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2]>(probabilities) }}""")
