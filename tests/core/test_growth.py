"""Work that has to grow only as the graph does, counted in calls. benchmarks/scaling.py times it."""

import cProfile
import pstats

import pytest

import onnxpass
from onnxpass import Builder, Model


def wide(width):
    model = Model()
    b = Builder(model)
    parts = b.node("Split", b.input("x", "float32", [width]), outputs=width).results
    b.output(b.Concat(*parts, axis=0), "y")
    return model


def many_outputs(count):
    model = Model()
    b = Builder(model)
    x = b.input("x", "float32", [4])
    for index in range(count):
        b.output(b.Relu(x), f"y{index}")
    return model


def replace_every_operand(model):
    for value in model.value("y").producer.operands:
        value.replace_uses(Builder(model).Neg(value), value.uses[:1])


def calls(work, model):
    with cProfile.Profile() as profile:
        work(model)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize(
    ("graph", "work"),
    [
        (wide, lambda model: onnxpass.diff(model, model.copy(), values=False)),
        (wide, replace_every_operand),
        (many_outputs, lambda model: onnxpass.diff(model, model.copy(), values=False)),
        (many_outputs, lambda model: model.graph.set_outputs(model.graph.outputs[::-1])),
        (
            many_outputs,
            lambda model: onnxpass.run(model, 'retype(types={"y*": "float16"})', verify=False),
        ),
    ],
    ids=["diff wide", "rewire wide", "diff outputs", "reverse outputs", "retype outputs"],
)
def test_ten_times_the_graph_is_about_ten_times_the_work(graph, work):
    work(graph(2))  # Imports stay out of the count.
    assert calls(work, graph(400)) < 12 * calls(work, graph(40))
