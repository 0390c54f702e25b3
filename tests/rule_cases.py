"""Tables of small graphs for rules: each with what it becomes, or None for a near miss."""

import re
import warnings

import numpy as np
import pytest

import onnxpass
from onnxpass import RunError, Runner, Tolerance
from onnxpass.testing import assert_rewrites, assert_unchanged, parse_model


def case(name, inputs, body, after, opset=18):
    """A graph from `inputs` to `y`, and to `z` if it computes one.

    In `body`, `[1, 2]` is an int64 constant, `#0` an int64 scalar, `$0.5` a float scalar, and
    `W(3, 4)` a random float weight, or with P a positive one. `after` has the ops that remain,
    after the rules that must fire if it names any: "merge_transposes: Transpose".
    """
    return pytest.param(inputs, body, after, opset, id=name)


def build(inputs, body, opset=18):
    weights, rng = {}, np.random.default_rng(0)

    def store(array):
        twins = (name for name, known in weights.items() if repr(known) == repr(array))
        name = next(twins, f"c{len(weights)}")
        weights[name] = array
        return name

    def numbers(text):
        return [int(word) for word in text.split(",") if word.strip()]

    body = re.sub(
        r"W\(([\d, ]*)\)",
        lambda m: store(
            rng.uniform(0.2, 1, numbers(m[1])).astype("f")
            * rng.choice([-1, 1], numbers(m[1])).astype("f")
        ),
        body,
    )
    body = re.sub(
        r"P\(([\d, ]*)\)", lambda m: store(rng.uniform(0.5, 1, numbers(m[1])).astype("f")), body
    )
    body = re.sub(
        r"(?<=[(,] )\[([-\d, ]*)\]|(?<=\()\[([-\d, ]*)\]",
        lambda m: store(np.array(numbers(m[1] or m[2] or ""), np.int64)),
        body,
    )
    body = re.sub(r"#(-?\d+)", lambda m: store(np.int64(m[1])), body)
    body = re.sub(r"\$(-?(?:inf|[\d.]+(?:e-?\d+)?))", lambda m: store(np.float32(m[1])), body)
    outputs = ", ".join(name for name in "yz" if re.search(rf"\b{name}\b[\w, ]* = ", body))
    model = parse_model(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset=opset, weights=weights)
    typed = [onnxpass.Output(o.name, o.value, o.value.type.to_proto()) for o in model.graph.outputs]
    model.graph.set_outputs(typed)
    with warnings.catch_warnings():  # The outputs had no types when it was parsed.
        warnings.simplefilter("ignore")
        return onnxpass.load(model.to_proto())


def check(subject, inputs, body, after, opset):
    model = build(inputs, body, opset)
    if after is None:
        assert_unchanged(subject, model)
        return
    original = Runner(model)
    rules, _, ops = after.rpartition(":")
    assert_rewrites(subject, model, ops.split())
    assert_fired(model, *rules.split())
    assert_same_when_empty(original, Runner(model))


def assert_fired(model, *rules):
    """Each of these rules has changed the model, so that no other one passes its test."""
    fired = {mark.rule for mark in model.journal.marks}
    assert fired.issuperset(rules), f"these fired instead: {sorted(fired - {''})}"


def assert_same_when_empty(original, result):
    """Each named dim in turn is 0, where the original takes that."""
    shapes = (port.type.shape or () for port in original.inputs)
    for name in {name for shape in shapes for dim in shape for name in onnxpass.dims.symbols(dim)}:
        feeds = original.generator.generate({name: 0})
        try:
            expected = original.run(feeds)
        except RunError:
            continue
        for key, actual in result.run(feeds).items():
            assert Tolerance().compare(expected[key], actual).problem is None, name


def table(*cases):
    return pytest.mark.parametrize(("inputs", "body", "after", "opset"), cases)
