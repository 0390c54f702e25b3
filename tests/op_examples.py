"""Single nodes with operands that onnxruntime takes: onnx's node tests, and more of our own."""

import functools
import itertools
import os
import random
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import onnxpass
from node_cases import all_cases

GENERATED = int(os.environ.get("ONNXPASS_GRAPHS", "25"))
"""How many nodes each generator makes."""


@dataclass
class Example:
    name: str
    node: onnx.NodeProto
    opsets: dict
    operands: list
    """An array for each slot, or None."""

    @property
    def key(self):
        return self.node.domain, self.node.op_type

    def is_setting(self, slot):
        """Whether an operand is a list such as axes or pads, which models keep in a constant."""
        array = self.operands[slot]
        if array is None or array.ndim > 1 or array.size > 16:
            return False
        if self.node.op_type in ("ConstantOfShape", "Range") or "Window" in self.node.op_type:
            return True
        is_list = array.dtype.kind in "ib" or self.node.op_type in ("Resize", "Upsample", "OneHot")
        return slot > 0 and is_list

    @functools.cached_property
    def _session(self):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        proto = self._model(self.operands, lambda slot, array: None, constants=False)
        return ort.InferenceSession(proto.SerializeToString(), options)

    def run(self, operands=None):
        """The results by slot, or None if onnxruntime refuses these operands."""
        arrays = self.operands if operands is None else operands
        feeds = {
            f"i{slot}": np.array(a, order="C") for slot, a in enumerate(arrays) if a is not None
        }
        try:
            results = iter(self._session.run(None, feeds))
        except Exception:
            return None
        return [next(results) if name else None for name in self.node.output]

    def lifted(self, operands=None, *, symbolic=False, constants=True):
        """The node in our IR. A symbolic size is named "i0_1", for axis 1 of operand 0."""

        def shape(slot, array):
            return [f"i{slot}_{a}" for a in range(array.ndim)] if symbolic else array.shape

        arrays = self.operands if operands is None else operands
        [node] = onnxpass.load(self._model(arrays, shape, constants)).graph.nodes
        return node

    def _model(self, operands, shape, constants):
        node, inputs, stored = onnx.NodeProto(), [], []
        node.CopyFrom(self.node)
        node.input[:] = ["" if a is None else f"i{slot}" for slot, a in enumerate(operands)]
        node.output[:] = [name and f"o{slot}" for slot, name in enumerate(node.output)]
        for slot, array in enumerate(operands):
            if constants and self.is_setting(slot):
                stored.append(numpy_helper.from_array(array, f"i{slot}"))
            elif array is not None:
                dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
                inputs.append(helper.make_tensor_value_info(f"i{slot}", dtype, shape(slot, array)))
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opsets = [helper.make_opsetid(*entry) for entry in self.opsets.items()]
        graph = helper.make_graph([node], "g", inputs, outputs, stored)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


@functools.cache
def _all_examples():
    found = {}
    for item in itertools.chain(_from_node_tests(), _written_out(), _generated()):
        found.setdefault(item.key, []).append(item)
    return found


@functools.cache
def examples_of(key):
    """Those of an op, given as its domain and name, that onnxruntime runs."""
    found = _all_examples().get(key, [])
    # A few ops have a hundred node tests, of which a quick run takes every n-th.
    return [item for item in found[:: len(found) // (2 * GENERATED) + 1] if item.run() is not None]


def _from_node_tests():
    seen = set()
    for case in all_cases():
        graph, arrays = case.model.graph, case.data_sets[0][0]
        arrays = [
            numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else a for a in arrays
        ]
        arrays = [np.asarray(a) if isinstance(a, np.generic | int | float) else a for a in arrays]
        if len(graph.node) != 1 or not all(map(_is_plain, arrays)) or graph.initializer:
            continue
        [node], by_name = graph.node, dict(zip((i.name for i in graph.input), arrays, strict=False))
        operands = [by_name.get(name) for name in node.input]
        # Many cases differ only in their element type.
        forms = [
            None
            if a is None
            else (a.shape, a.dtype.kind in "iu", a.size < 5 and a.dtype.kind == "i" and a.tobytes())
            for a in operands
        ]
        if (form := (node.op_type, str(node.attribute), len(node.output), str(forms))) not in seen:
            seen.add(form)
            opsets = {entry.domain: entry.version for entry in case.model.opset_import}
            yield Example(case.name, node, _runnable(opsets), operands)


def _runnable(opsets):
    return {
        "": 21,
        **{domain: min(v, _newest_opset()) if not domain else v for domain, v in opsets.items()},
    }


@functools.cache
def _newest_opset():
    def runs(version):
        return example("Identity", floats(1), opset=version).run() is not None

    return next(filter(runs, range(onnx.defs.onnx_opset_version(), 0, -1)))


def _is_plain(array):
    is_native = isinstance(array, np.ndarray) and array.dtype.isbuiltin == 1
    return is_native and array.size < 20_000


def example(op, *operands, outputs=1, opset=21, **attributes):
    domain, _, op_type = op.rpartition(".")
    node = helper.make_node(
        op_type, [], [f"o{i}" for i in range(outputs)], domain=domain, **attributes
    )
    arrays = [None if a is None else np.asarray(a) for a in operands]
    opsets = {"": opset, **({domain: 3 if domain == "ai.onnx.ml" else 1} if domain else {})}
    return Example(f"{op}{attributes}{[np.shape(a) for a in operands]}", node, opsets, arrays)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def integers(limit, *shape, dtype=np.int64):
    return np.random.default_rng(shape).integers(0, limit, shape).astype(dtype)


def _written_out():
    """What onnx's tests leave out, and the ops that they cannot know."""
    x, rows, one = floats(2, 3, 4), floats(3, 2), np.float32([0.5])
    for op in "Bernoulli", "RandomNormalLike", "RandomUniformLike":
        yield example(op, np.full((2, 3, 8), 0.5, np.float32))
    for op in "RandomNormal", "RandomUniform":
        yield example(op, shape=[2, 3])
    yield example("Multinomial", floats(3, 5), sample_size=8)
    yield example("GlobalLpPool", floats(2, 3, 4, 5))
    yield example("LpNormalization", x, axis=1)
    yield example("PRelu", floats(3, 1), floats(2, 3, 4))
    yield example("PRelu", floats(2, 3, 4), floats(3, 1))
    for op in "And", "Or", "Xor":
        yield example(op, x > 0, floats(4) > 0)
    yield example("Cast", x, to=onnx.TensorProto.INT64)
    yield example("CastLike", x, np.int32([0]))
    yield example("Mod", x * 3, np.float32(1), fmod=1)
    yield example("Equal", x, floats(4))
    yield example("Unsqueeze", x, [-1, 1])
    yield example("Squeeze", floats(2, 1, 3))
    yield example("Reshape", x, [2, 1, 12])
    yield example("Expand", floats(3, 1), [2, 1, 4])
    yield example("Tile", x, [1, 2, 1])
    yield example("Upsample", floats(2, 3, 2, 2), np.float32([1, 1, 2, 2]), opset=9)
    yield example("GatherElements", x, integers(3, 2, 5, 2), axis=1)
    yield example("NonZero", np.float32([[0, 1], [2, 0]]))
    yield example("QuantizeLinear", x, np.float32(2), np.int8(0))
    yield example(
        "DequantizeLinear",
        integers(9, 2, 3, 4, dtype=np.int8),
        floats(3),
        integers(3, 3, dtype=np.int8),
        axis=-2,
    )
    yield example(
        "DequantizeLinear", integers(9, 2, 4, dtype=np.int8), floats(2, 2), axis=1, block_size=2
    )
    yield example(
        "RoiAlign",
        floats(2, 3, 6, 6),
        np.float32([[0, 0, 4, 4], [1, 0, 3, 5]]),
        [1, 0],
        output_height=2,
        output_width=2,
    )
    yield example("Range", np.float32(0), np.float32(3), np.float32(1))
    yield example(
        "MatMulInteger",
        integers(9, 2, 3, 4, dtype=np.uint8),
        integers(9, 4, 5, dtype=np.int8),
        np.uint8(1),
        integers(3, 5, dtype=np.int8),
    )
    for op in "Softmax", "LogSoftmax", "Hardmax":
        yield example(op, x, axis=1, opset=11)
    for op, gates in ("RNN", 1), ("GRU", 3), ("LSTM", 4):
        weights = (
            floats(2, 2 * gates, 4),
            floats(2, 2 * gates, 2),
            None,
            np.int32([2, 1, 2]),
            floats(2, 3, 2),
        )
        yield example(op, x, *weights, outputs=2, hidden_size=2, direction="bidirectional")

    ml = "ai.onnx.ml."
    tree = {
        "nodes_treeids": [0, 0, 0], "nodes_nodeids": [0, 1, 2], "nodes_featureids": [0, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "nodes_values": [0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0],
    }  # fmt: skip
    leaves = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 1], "weights": [1.0, 2.0]}
    classes, targets = (
        {f"{kind}_{k}": v for k, v in leaves.items()} for kind in ("class", "target")
    )
    weights = [1.0, 2.0, -1.0, 0.5, 0.0, 1.0]
    yield example(
        ml + "TreeEnsembleClassifier",
        rows,
        outputs=2,
        classlabels_int64s=[0, 1, 2],
        **tree,
        **classes,
    )
    yield example(ml + "TreeEnsembleRegressor", rows, n_targets=2, **tree, **targets)
    yield example(
        ml + "LinearClassifier",
        rows,
        outputs=2,
        classlabels_ints=[0, 1, 2],
        coefficients=weights,
        intercepts=[0.0] * 3,
    )
    yield example(
        ml + "LinearRegressor", rows, coefficients=weights, intercepts=[0.0] * 3, targets=3
    )
    yield example(
        ml + "SVMClassifier",
        rows,
        outputs=2,
        classlabels_ints=[0, 1, 2],
        coefficients=weights,
        rho=[0.0],
        kernel_params=[1.0, 0.0, 1.0],
    )
    yield example(
        ml + "SVMRegressor", rows, coefficients=[1.0, 2.0], rho=[0.0], kernel_params=[1.0, 0.0, 1.0]
    )
    yield example(ml + "Scaler", rows, offset=[1.0, 2.0], scale=[3.0, 4.0])
    yield example(ml + "Imputer", rows, imputed_value_floats=[5.0, 6.0], replaced_value_float=0.0)
    yield example(ml + "Normalizer", rows, norm="L2")
    yield example(ml + "OneHotEncoder", np.abs(rows), cats_int64s=[0, 1, 2], zeros=1)
    yield example(ml + "FeatureVectorizer", rows, floats(3, 4), inputdimensions=[2, 4])
    yield example(ml + "ArrayFeatureExtractor", x, [3, 0])
    yield example(
        ml + "CategoryMapper", integers(2, 3, 2), cats_int64s=[0, 1], cats_strings=["a", "b"]
    )
    yield example(ml + "LabelEncoder", rows, keys_floats=[0.0, 1.0], values_int64s=[3, 4])
    yield example(ml + "ZipMap", rows, classlabels_int64s=[0, 1])

    ms = "com.microsoft."
    for op in "Gelu", "QuickGelu", "FastGelu":
        yield example(ms + op, x)
    for op in "FastGelu", "BiasGelu":
        yield example(ms + op, x, floats(4))
    yield example("SimplifiedLayerNormalization", x, floats(4), axis=-1)
    yield example(ms + "SkipLayerNormalization", x, -x[::-1], floats(4), floats(4))
    for causal, mask in itertools.product((0, 1), (None, floats(1, 2, 3, 5))):
        yield example(
            ms + "MultiHeadAttention",
            x,
            floats(2, 5, 4),
            floats(2, 5, 4)[::-1],
            None,
            None,
            mask,
            num_heads=2,
            unidirectional=causal,
        )
    for heads in x, floats(2, 5, 3, 4):
        yield example(ms + "RotaryEmbedding", heads, integers(9, 2, 3), floats(9, 2), -floats(9, 2))
    left, right = integers(200, 2, 3, 4, dtype=np.uint8), integers(100, 4, 5, dtype=np.int8)
    for scale in one, np.abs(floats(2, 3, 1)):
        yield example(
            ms + "MatMulIntegerToFloat",
            left,
            right,
            scale,
            floats(5),
            np.uint8([3]),
            None,
            floats(5),
        )
    yield example(ms + "DynamicQuantizeMatMul", x, right, floats(5), None, floats(5))
    yield example(
        ms + "MatMulNBits",
        floats(2, 3, 32),
        integers(255, 5, 1, 16, dtype=np.uint8),
        floats(5),
        K=32,
        N=5,
        bits=4,
        block_size=32,
    )
    yield example(
        ms + "GatherBlockQuantized",
        integers(255, 9, 16, dtype=np.uint8),
        integers(9, 2, 3),
        floats(9, 1),
        block_size=32,
    )


def _generated():
    for make, seed in itertools.product((_window, _einsum, _slice, _resize), range(GENERATED)):
        yield from make(random.Random(seed))


def _window(rng):
    rank = rng.choice([1, 2])
    x, kernel = floats(2, 4, *rng.choices(range(1, 10), k=rank)), rng.choices([1, 2, 3], k=rank)
    settings = {
        "strides": rng.choices([1, 2, 3], k=rank),
        "dilations": rng.choices([1, 1, 2], k=rank),
    }
    if rng.random() < 0.5:
        settings["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        settings["pads"] = [rng.randrange(size) for size in kernel * 2]
    for op in "MaxPool", "AveragePool", "LpPool":
        yield example(
            op,
            x,
            kernel_shape=kernel,
            ceil_mode=rng.randrange(2),
            opset=rng.choice([19, 22]),
            **settings,
        )
    group = rng.choice([1, 2, 4])
    yield example("Conv", x, floats(8, 4 // group, *kernel), floats(8), group=group, **settings)
    yield example(
        "ConvTranspose", x, floats(4, 3, *kernel), floats(3 * group), group=group, **settings
    )


def _einsum(rng):
    terms = ["".join(rng.sample("abcd", rng.randint(1, 3))) for _ in range(rng.randint(1, 2))]
    letters = sorted(set("".join(terms)))
    result = "".join(rng.sample(letters, rng.randint(0, len(letters))))
    dots = rng.choice(["", "..."])
    equation = ",".join(dots + term for term in terms) + rng.choice(["", f"->{dots}{result}"])
    sizes = dict(zip("abcd", (2, 3, 4, 5), strict=True))
    shapes = [
        [rng.choice([1, 6])] * len(dots[:1]) + [rng.choice([sizes[c]] * 5 + [1]) for c in term]
        for term in terms
    ]
    yield example("Einsum", *(floats(*shape) for shape in shapes), equation=equation)


def _slice(rng):
    x, axes = floats(3, 4, 5), [axis - rng.choice([0, 3]) for axis in rng.sample(range(3), 2)]
    bounds = [0, 0, 1, -1, -2, 9, -9, 2**63 - 1, -(2**63)]
    yield example(
        "Slice",
        x,
        rng.choices(bounds, k=2),
        rng.choices(bounds, k=2),
        axes,
        rng.choices([1, 1, 2, -1], k=2),
    )
    yield example(
        "Pad",
        x,
        rng.choices([0, 0, 1, -1], k=4),
        None,
        axes,
        mode=rng.choice(["constant", "edge", "reflect"]),
    )
    yield example(
        rng.choice(["ReduceSum", "ReduceMax"]),
        x,
        axes[: rng.randrange(3)] or np.int64([]),
        keepdims=rng.randrange(2),
    )
    yield example("CumSum", x, axes[0], reverse=rng.randrange(2))
    yield example("TopK", x, [2], axis=axes[0], outputs=2)


def _resize(rng):
    x = floats(2, 3, 4, 5)
    modes = [
        "half_pixel",
        "asymmetric",
        "align_corners",
        "pytorch_half_pixel",
        "half_pixel_symmetric",
    ]
    settings = {
        "mode": rng.choice(["nearest", "linear"]),
        "coordinate_transformation_mode": rng.choice(modes),
    }
    if rng.random() < 0.5:
        yield example(
            "Resize", x, None, np.float32([1, 1, *rng.choices([1, 2, 0.6, 1.1], k=2)]), **settings
        )
    else:
        yield example(
            "Resize",
            x,
            None,
            None,
            [2, rng.choice([4, 7]), rng.choice([5, 2])],
            axes=[0, -2, 3],
            **settings,
        )
