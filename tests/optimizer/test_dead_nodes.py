from onnxpass.testing import assert_rewrites, assert_unchanged

UNUSED_INPUT = "g (float[1] x, float[1] spare, float gain = {1}) => (float[1] y) { y = Neg(x) }"


def test_dead_nodes_and_initializers_go_in_bodies_too():
    model = assert_rewrites(
        "eliminate_dead_nodes",
        """g (float[1] x, bool c) => (float[1] y) <float k = {1}, float unread = {2}> {
        captured = Add(x, k)
        y = If(c) <then_branch = a () => (float[1] p) <float inner = {3}> { dead = Mul(captured, inner)  p = Neg(x) },
                   else_branch = b () => (float[1] q) { q = Abs(x) }> }""",
        ["If", "Neg", "Abs"],
    )
    assert not [value for scope in model.graph.scopes() for value in scope.initializers]


def test_functions_that_only_dead_code_calls_go():
    model = assert_rewrites(
        "eliminate_dead_nodes",
        """<ir_version: 8, opset_import: ["" : 17, "l" : 1]>
        g (float[1] x) => (float[1] y) { y = l.Outer(x)  dead = l.Unused(x) }
        <domain: "l", opset_import: ["l" : 1]> Outer (a) => (b) { b = l.Inner(a)  dead = l.Unused(a) }
        <domain: "l", opset_import: ["" : 17]> Inner (a) => (b) { b = Neg(a) }
        <domain: "l", opset_import: ["" : 17]> Unused (a) => (b) { b = Abs(a) }""",
    )
    assert [function.name for function in model.functions.values()] == ["Outer", "Inner"]


def test_a_node_with_one_live_result_stays():
    assert_unchanged(
        "eliminate_dead_nodes",
        "g (float[4] x) => (float[2] b) { a, b = Split<num_outputs = 2>(x) }",
    )


def test_unused_inputs_stay_unless_asked():
    assert_unchanged("eliminate_dead_nodes", UNUSED_INPUT)
    assert_rewrites(
        "eliminate_dead_nodes(inputs=True)",
        UNUSED_INPUT,
        "g (float[1] x) => (float[1] y) { y = Neg(x) }",
    )
