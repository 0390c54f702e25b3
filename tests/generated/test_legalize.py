"""On random graphs, converting, legalizing and retyping are right or refuse, and never crash."""

import random

import numpy as np
import onnx

import onnxpass
from generated_checks import (
    accepted_runs,
    assert_close,
    check_seeds,
    right_or_refused,
    session,
    transformed,
)
from hard_inputs import hard_array, hard_ids, hard_mask, large_integers
from onnxpass import Builder, DType, InvalidModelError, Model
from random_graphs import NEWEST_OPSET, SIZES, random_feeds, random_model

STEPS = onnxpass.ops.named(onnxpass.ops.Trait.STEP)


def sample(seed, **options):
    """A random generator, a graph made with it, and hard feeds; or None for an invalid graph."""
    rng = random.Random(seed)
    try:
        proto = random_model(rng, **options)
    except InvalidModelError:
        return None
    model = onnxpass.load(proto)
    # With allowzero, ONNX forbids a 0 beside a -1, although onnxruntime takes it.
    targets = (node.operands[1].elements for node in model.walk() if node.get("allowzero"))
    may_be_empty = not any(entries and -1 in entries for entries in targets)
    usable = [sizes for sizes in SIZES if may_be_empty or all(sizes.values())]
    return rng, proto, [random_feeds(model, sizes, seed) for sizes in usable]


def test_convert_opset():
    def check(seed):
        if not (drawn := sample(seed)):
            return "skipped"
        rng, proto, feeds = drawn
        version = rng.choice([rng.randint(9, 13), rng.randint(9, NEWEST_OPSET)])
        op_types = onnxpass.load(proto).op_counts()
        if "AveragePool" in op_types and not op_types.keys().isdisjoint(STEPS):
            return "skipped"  # onnxruntime's kernel rounds in another way from opset 19 on.
        return right_or_refused(proto, f"convert_opset(version={version})", feeds)

    check_seeds(check, 40)


def test_legalize(tmp_path):
    def check(seed):
        if not (drawn := sample(seed, sizes=SIZES[0] if seed % 2 else None)):
            return "skipped"
        rng, proto, feeds = drawn
        op_types = sorted(onnxpass.load(proto).op_counts())
        limits = [
            f"forbidden_ops = {rng.sample(op_types, (len(op_types) + 1) // 2)}",
            f"max_rank = {rng.choice([3, 4, 9])}",
            rng.choice(["", 'dtypes = ["float32", "int32", "bool"]']),
        ]
        (profile := tmp_path / "profile.toml").write_text("\n".join(limits))
        return right_or_refused(proto, f"legalize(target={str(profile)!r}, partial=True)", feeds)

    check_seeds(check, 20)


def integer_model(rng):
    """Integer arithmetic on ids, a mask and dims, some of which ends in a table."""
    model = Model(18)
    b = Builder(model)
    ids, mask = (b.input(name, "int64", ["N", "M"]) for name in ("ids", "mask"))
    real = b.Cast(b.Not(b.Equal(ids, np.int64(0))), to=DType.INT64)
    length = b.Gather(b.Shape(ids), np.int64(1))
    # Each value has met an int64, so that it would be promoted to one if the inputs were int32.
    pool = [b.Max(ids, np.int64(-9)), b.Mul(mask, np.int64(1)), real, b.Mul(real, length)]

    def number():
        return np.int64(rng.choice([1, 2, 3, 7, 97, 1000003, 2**31 - 1, 2**33]))

    for _ in range(rng.randint(1, 6)):
        x, y = rng.choice(pool[-3:]), rng.choice([*pool, number(), number()])
        steps = [
            lambda x=x, y=y: b.op(rng.choice(["Add", "Sub", "Mul", "Mul", "Max", "Min"]), x, y),
            lambda x=x: b.op(rng.choice(["Div", "Mod"]), x, number()),
            lambda x=x: b.op(rng.choice(["Abs", "Neg", "Identity", "Sign"]), x),
            lambda x=x: b.CumSum(x, np.int64(1)),
            lambda x=x: b.Clip(x, np.int64(0), number()),
            lambda x=x, y=y: b.Where(b.Less(x, y), y, rng.choice(pool)),
            lambda x=x: b.Add(x, b.ReduceMax(x, axes=[1])),
        ]
        pool.append(rng.choice([steps[0], *steps])())
    table = np.arange(500, dtype=np.float32)
    for index, value in enumerate([pool[-1], *rng.sample(pool, rng.randint(0, 1))]):
        dtype = rng.choice([None, None, DType.FLOAT64, DType.INT32, DType.INT64])
        b.output(b.Cast(value, to=dtype) if dtype else b.Gather(table, value), f"y{index}")
    return model


def integer_feeds(seed, largest):
    generator = np.random.default_rng(seed)
    for shape in (2, 4), (1, 1), (2, 0):
        for ids in (
            hard_array(generator, np.int64, shape, "whole"),
            hard_ids(generator, shape, 50_000),
            large_integers(generator, shape, largest).astype(np.int64),
        ):
            yield {"ids": ids, "mask": hard_mask(generator, *shape)}


def narrowed(feeds):
    return {name: array.astype(np.int32) for name, array in feeds.items()}


def test_retype_to_int32():
    def check(seed):
        rng = random.Random(seed)
        proto, option = integer_model(rng).to_proto(), rng.choice(["push_int32", "inside"])
        if option == "push_int32" and rng.random() < 0.5:
            return right_or_refused(proto, "retype(push_int32=True)", integer_feeds(seed, np.int64))
        pipeline = f'retype(types={{"ids": "int32", "mask": "int32"}}, {option}=True)'
        return right_or_refused(proto, pipeline, integer_feeds(seed, np.int32), new_feeds=narrowed)

    check_seeds(check, 40)


def test_retype_any_graph():
    wider = {"float16": "float32", "float32": "float64", "int32": "int64", "int64": "int32"}

    def check(seed):
        if not (drawn := sample(seed)):
            return "skipped"
        rng, proto, feeds = drawn
        if rng.random() < 0.4 or (dtype := wider.get(str(feeds[0]["x0"].dtype))) is None:
            return right_or_refused(proto, "retype(push_int32=True)", feeds)
        # Steps on floats are placed by rounding, so only integers change inside.
        pipeline = f'retype(types={{"x0": "{dtype}"}}, inside={dtype.startswith("int")})'
        held = [given for given in feeds if (given["x0"].astype(dtype) == given["x0"]).all()]
        return right_or_refused(
            proto,
            pipeline,
            held,
            new_feeds=lambda given: {**given, "x0": given["x0"].astype(dtype)},
        )

    check_seeds(check, 30)


def test_insert_casts():
    def check(seed):
        meant = integer_model(random.Random(seed)).to_proto()
        faulty = onnx.ModelProto()
        faulty.CopyFrom(meant)
        for info in faulty.graph.input:
            info.type.tensor_type.elem_type = onnx.TensorProto.INT32
        if not (runs := accepted_runs(meant, integer_feeds(seed, np.int32))):
            return "skipped"
        run = session(transformed(faulty, "insert_casts"))
        for given, expected in runs:
            assert_close(expected, run(narrowed(given)), rtol=0, atol=0)
        return "right"

    check_seeds(check, 40)
