"""Edits of random graphs, with verification off: each is right or refuses."""

import random

import numpy as np
import onnx
import pytest

import onnxpass
from generated_checks import accepted_runs, assert_close, check_seeds, session, transformed
from onnxpass_passes import (
    AddAxis,
    BindInputs,
    Cut,
    DropAxis,
    Insert,
    KeepHalf,
    Merge,
    Outline,
    PruneOutputs,
    Rename,
    Reorder,
    Replace,
    Rewrite,
    TransposeIo,
)
from random_graphs import SIZES, random_feeds, random_model


class Subject:
    """A random model, and its outputs by name on each of the hard inputs that it accepts."""

    def __init__(self, seed, **options):
        self.seed, self.rng, self.runs = seed, random.Random(seed), []
        try:
            self.proto = random_model(self.rng, **options)
        except onnxpass.InvalidModelError:
            return
        self.model = onnxpass.load(self.proto)
        self.inputs, self.outputs = names(self.proto.graph.input), names(self.proto.graph.output)
        feeds = [random_feeds(self.model, sizes, seed) for sizes in SIZES]
        self.runs = [
            (given, dict(zip(self.outputs, results, strict=True)))
            for given, results in accepted_runs(self.proto, feeds)
        ]
        self.inner = [v.name for v in self.model.graph.values() if v.producer and not v.constant]

    def some(self, items, most=2):
        return self.rng.sample(items, min(len(items), self.rng.randint(1, most)))

    def is_misinferred(self):
        """Whether onnx infers a wrong size for an output. In an If, onnxruntime relies on it."""
        inferred = onnx.shape_inference.infer_shapes(self.proto, data_prop=True).graph.output
        return any(
            dim.HasField("dim_value") and dim.dim_value != size
            for output in inferred
            for _, results in self.runs
            for dim, size in zip(
                output.type.tensor_type.shape.dim, results[output.name].shape, strict=True
            )
        )

    def judge(self, *protos, feeds=dict, expected=dict):
        """Run the models in turn. `feeds` and `expected` adapt the original's."""
        if None in protos:
            return "refused"
        sessions = [session(proto) for proto in protos]
        for given, results in self.runs:
            found = feeds(given)
            for proto, run in zip(protos, sessions, strict=True):
                outputs = run({name: found[name] for name in names(proto.graph.input)})
                found |= zip(names(proto.graph.output), outputs, strict=True)
            wanted = expected(results)
            assert_close(wanted.values(), [found[name] for name in wanted])
        return "right"


def names(items):
    return [item.name for item in items]


def joined(first, second):
    """Both halves as one model again."""
    if first is None or second is None:
        return None
    taken = names(second.graph.input)
    connect = {name: name for name in names(first.graph.output) if name in taken}
    share = [name for name in names(first.graph.input) if name in taken]
    return transformed(first, Merge([second], connect, share, keep=True))


def cut_then_merge(s):
    at = s.some([name for name in s.inner if name not in s.outputs])
    first, second = transformed(s.proto, Cut(outputs=at)), transformed(s.proto, Cut(inputs=at))
    return s.judge(joined(first, second))


def split(s):
    at = s.some(s.inner)
    halves = [transformed(s.proto, KeepHalf(at, half)) for half in ("first", "second")]
    return s.judge(*halves) if s.rng.random() < 0.6 else s.judge(joined(*halves))


def switch(s):
    other = Subject(s.seed, sizes={"N": s.rng.choice([1, 2]), "M": 3})
    if not other.runs or s.is_misinferred() or other.is_misinferred():
        return "skipped"
    pair = s.rng.sample([s, other], 2)
    merged = transformed(pair[0].proto, Merge([pair[1].proto], switch="flag"))
    outcomes = [
        side.judge(merged, feeds=lambda given, flag=flag: {**given, "flag": np.array([flag])})
        for flag, side in zip((False, True), pair, strict=True)
    ]
    return outcomes[0]


def move_axes(s):
    ranks = {k: v.ndim for side in s.runs[0] for k, v in side.items()}
    perms = {k: s.rng.sample(range(-ranks[k], 0), ranks[k]) for k in s.some(list(ranks), 3)}
    axes = {k: s.rng.randint(-ranks[k] - 1, ranks[k]) for k in s.some(list(ranks), 3)}
    dropped = {name: axis for name, axis in axes.items() if s.rng.random() < 0.3}

    def moved(arrays):
        arrays = {k: v.transpose(perms[k]).copy() if k in perms else v for k, v in arrays.items()}
        added = axes.keys() - dropped.keys()
        return {k: np.expand_dims(v, axes[k]) if k in added else v for k, v in arrays.items()}

    after = transformed(s.proto, [TransposeIo(perms), AddAxis(axes), DropAxis(dropped)])
    return s.judge(after, feeds=moved, expected=moved)


def change_interface(s):
    s.runs = [s.rng.choice(s.runs)]
    bound, kept = s.rng.choice(s.inputs), s.some(s.outputs)
    stolen = s.rng.choice([*s.inner, "y0"])
    edits = [
        Reorder(s.some(s.inputs), s.some(s.outputs)),
        BindInputs({bound: s.runs[0][0][bound]}),
        PruneOutputs(kept),
        Rename({"y*": "z*", kept[0]: stolen}),
    ]

    def renamed(results):
        return {stolen if k == kept[0] else f"z{k[1:]}": results[k] for k in kept}

    return s.judge(transformed(s.proto, edits), expected=renamed)


def outline(s):
    if not s.inner:
        return "skipped"
    if s.rng.random() < 0.5:
        edit = Outline("a::F", inputs=s.some(s.inputs + s.inner[:2]), outputs=s.some(s.inner[-3:]))
    else:
        node = s.rng.choice(list(s.model.walk()))
        inner = node.operands[0].producer if node.operands else None
        first = f"{inner.op_type}(...), " if inner and s.rng.random() < 0.6 else ""
        edit = Outline("a::F", f"{node.op_type}({first}...)")
    return s.judge(transformed(s.proto, edit))


def put_in_the_same(s):
    nodes = list(s.model.walk())
    others = {n.op_type for n in nodes if n.attributes or (n.input_count, n.output_count) != (2, 1)}
    binary = sorted({node.op_type for node in nodes} - others)
    edit = s.rng.choice(
        [
            Insert("*", "Identity(_)"),
            Insert(s.rng.choice(s.inner + s.inputs), "Reshape(_, Shape(_), allowzero=1)"),
            Rewrite("Mul(x, y)", "y * x"),
            *(Replace(op_types=[name], expression=f"{name}(_, _1)") for name in binary[:2]),
        ]
    )
    return s.judge(transformed(s.proto, edit))


@pytest.mark.parametrize(
    "edit", [cut_then_merge, split, switch, move_axes, change_interface, outline, put_in_the_same]
)
def test_an_edit_is_right_or_refuses(edit):
    def check(seed):
        subject = Subject(seed)
        return edit(subject) if subject.runs else "skipped"

    check_seeds(check, 15, least_right=0.2)
