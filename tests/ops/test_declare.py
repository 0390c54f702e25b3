"""A plugin's op, once declared, is handled as a standard one is."""

import pytest

from onnxpass import DType, Facts, NotKnown, UsageError, infers, ops
from onnxpass.ops import Places, Trait
from onnxpass.ops.table import TABLE
from onnxpass.testing import parse_model


@pytest.fixture(autouse=True)
def _table_as_it_was():
    before = dict(TABLE)
    yield
    TABLE.clear()
    TABLE.update(before)
    ops.named.cache_clear()


def node_of(inputs, call):
    return (
        parse_model(f"g ({inputs}) => (float[?] y) {{ r = {call}  y = Shape(r) }}")
        .value("r")
        .producer
    )


def test_an_equation_gives_the_axes_and_the_type():
    ops.declare("Norm", domain="acme", axes="...c,c->...c", mixed="c")
    node = node_of("float[B, S, 8] x, float[8] gain", "acme.Norm(x, gain)")
    assert str(node.output.type) == "float32[B, S, 8]"
    assert [ops.source_axes(node, axis) for axis in range(3)] == [{0: 0}, {0: 1}, None]
    channels = ops.axis_rule(node).of_operand(1, 0)
    assert (channels.places, channels.operands, channels.results) == (
        Places.MIXED,
        {0: 2, 1: 0},
        {0: 2},
    )


def test_sizes_that_an_equation_ties_together_are_checked():
    ops.declare("Norm", domain="acme", axes="...c,c->...c", mixed="c")
    node = node_of("float[B, 8] x, float[7] gain", "acme.Norm(x, gain)")
    assert ops.fault(node) == "axis 1 of input 0 is 8 but axis 0 of input 1 is 7"


def test_an_elementwise_op_needs_only_its_trait():
    ops.declare("Near", domain="acme", traits=Trait.ELEMENTWISE | Trait.STEP, dtype=DType.BOOL)
    node = node_of("float[B, 1] a, float[5] b", "acme.Near(a, b)")
    assert str(node.output.type) == "bool[B, 5]"
    assert (ops.has(node, Trait.STEP), ops.has(node, Trait.UNARY)) == (True, False)
    assert ops.named(Trait.STEP, "acme") == ("Near",)


def test_nothing_is_known_of_an_op_that_is_not_declared():
    node = node_of("float[B, 8] x", "acme.Relu(x)")
    assert (ops.axis_rule(node), ops.has(node, Trait.ELEMENTWISE), node.output.shape) == (
        None,
        False,
        None,
    )


@pytest.mark.parametrize(
    ("axes", "mixed"), [("ab", ""), ("a->b->c", ""), ("a1->a", ""), ("a->a", "z")]
)
def test_a_bad_equation_is_refused(axes, mixed):
    with pytest.raises(UsageError, match="equation"):
        ops.declare("Bad", domain="acme", axes=axes, mixed=mixed)


@pytest.mark.parametrize("error", [KeyError, ValueError, ZeroDivisionError])
@pytest.mark.parametrize(
    "call",
    [
        "r = broken.Op(x)",
        "r = If(c) <then_branch = t () => (float[2] a) { a = broken.Op(x) }, else_branch = e () => (float[2] b) { b = Neg(x) }>",
    ],
)
def test_an_error_in_an_inference_function_is_not_swallowed(error, call):
    @infers("Op", domain="broken")
    def infer(site):
        raise error

    model = parse_model(f"g (float[2] x, bool c) => (float[2] r) {{ {call} }}")
    with pytest.raises(error):
        _ = model.value("r").type


def test_an_inference_function_may_not_know():
    @infers("Op", domain="unsure")
    def infer(site):
        if site.inputs[0].shape != (2,):
            raise NotKnown
        return Facts.of(DType.INT32, [7])

    assert node_of("float[2] x", "unsure.Op(x)").output.shape == (7,)
    assert node_of("float[3] x", "unsure.Op(x)").output.shape is None
