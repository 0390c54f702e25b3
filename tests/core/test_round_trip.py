import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxpass
from node_cases import all_cases, run_proto
from onnxpass import Builder, DType, InvalidModelError, OnnxpassWarning, Tensor
from protos import normalized, parse


def assert_round_trips(proto):
    assert normalized(onnxpass.load(proto).to_proto()) == normalized(proto)


@pytest.mark.filterwarnings("ignore::onnxpass.OnnxpassWarning")
def test_every_node_test_of_onnx_round_trips():
    for case in all_cases():
        assert normalized(onnxpass.load(case.model).to_proto()) == normalized(case.model), case.name


NESTED = """
<ir_version: 10, opset_import: ["" : 18, "local" : 1, "vendor" : 3], producer_name: "maker",
 producer_version: "2", domain: "org.example", model_version: 7, doc_string: "about",
 metadata_props: ["b": "1", "a": "2"]>
main (float[N,2] x, bool flag, int64 n, float gain = {2}) => (float[N,2] z, float[N,2] y, float[N,2] x)
<float top = {6}, float[N,2] c>
{
  c = Clip(x, , top)
  y = If(flag) <
    then_branch = yes () => (float[N,2] t) {
      t = Loop(n, , c) <body = step (int64 i, bool go, float[N,2] s) => (bool go, float[N,2] next) {
        next = local.Scale<by = 0.5>(s, gain)
      }>
    },
    else_branch = no () => (float[N,2] t) { t = Neg(c) }
  >
  z = vendor.Magic<names = ["a", "b"], sizes = [1, 2], mode = "x">(y)
}
<domain: "local", opset_import: ["" : 18], doc_string: "scales">
Scale <by, other: int = 3> (v, w) => (out) { k = Constant<value_float: float = @by>()  m = Mul(v, k)  out = Mul(m, w) }
"""


def test_bodies_functions_and_notes_at_every_level_survive():
    proto = parse(NESTED)
    graph, branch = proto.graph, proto.graph.node[1].attribute[0].g
    noted = [graph, branch, *graph.node, *branch.node, *graph.input[:2], *graph.output[:2]]
    noted += [
        *graph.value_info[-1:],
        *graph.initializer,
        proto.functions[0],
        *proto.functions[0].node,
    ]
    for index, item in enumerate(noted):
        item.doc_string = f"doc {index}"
        item.metadata_props.add(key="k", value=str(index))
    graph.node[2].attribute[0].doc_string = "an attribute's doc"
    graph.node[2].attribute.add(name="none", type=onnx.AttributeProto.FLOATS)
    graph.node[2].attribute.add(name="raw", type=onnx.AttributeProto.STRING, s=b"\xff\0")
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    graph.output[2].CopyFrom(graph.input[0])
    graph.quantization_annotation.add(tensor_name="c")
    proto.training_info.add().update_binding.add(key="a", value="b")
    assert_round_trips(proto)


@pytest.mark.parametrize("count", [3, 5001])
@pytest.mark.parametrize("external", [False, True])
def test_every_dtype_survives_a_file(tmp_path, count, external):
    proto = parse("g () => () {}", opset=onnx.defs.onnx_opset_version())
    arrays = {}
    for dtype in [item for item in list(DType)[1:] if item in onnx.TensorProto.DataType.values()]:
        ones = np.arange(count) % 2 + (dtype is DType.FLOAT8E8M0)
        array = (
            ones.astype(str).astype(object) if dtype is DType.STRING else ones.astype(dtype.numpy)
        )
        arrays[str(dtype)] = array
        proto.graph.initializer.append(numpy_helper.from_array(array, str(dtype)))
        proto.graph.output.append(helper.make_tensor_value_info(str(dtype), dtype, [count]))
    onnxpass.save(onnxpass.load(proto), tmp_path / "m.onnx", external_data=external)
    model = onnxpass.load(tmp_path / "m.onnx")
    assert normalized(model.to_proto()) == normalized(proto)
    assert normalized(onnx.load(tmp_path / "m.onnx")) == normalized(proto)
    for name, array in arrays.items():
        assert np.array_equal(model.value(name).array, array)
        assert model.value(name).constant.digest == Tensor(array).digest


def test_sequences_optionals_maps_and_sparse_tensors_survive():
    proto = parse(
        """g (seq(float[N]) s, optional(int64[2]) o, map(string, float[]) m, sparse_tensor(float[4]) p)
        => (seq(float[N]) s, optional(int64[2]) o, map(string, float[]) m) {}"""
    )
    values = numpy_helper.from_array(np.float32([5]), "w")
    proto.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64([2])), [4])
    )
    assert_round_trips(proto)


def test_typed_fields_of_a_large_tensor_keep_their_values(tmp_path):
    proto = parse("g () => (float[600] w) {}")
    proto.graph.initializer.append(helper.make_tensor("w", TensorProto.FLOAT, [600], range(600)))
    assert_round_trips(proto)
    onnxpass.save(onnxpass.load(proto), tmp_path / "m.onnx")
    assert run_proto(onnx.load(tmp_path / "m.onnx"), {})[0].tolist() == list(range(600))


IR3 = """<ir_version: 3, opset_import: ["" : 7]>
g (float[2] w = {1, 2}, float[2] x) => (float[2] y) { y = Add(x, w) }"""


def test_before_ir_4_listed_weights_are_constants():
    model = onnxpass.load(parse(IR3))
    assert [value.name for value in model.graph.inputs] == ["x"]
    assert model.value("w").array.tolist() == [1, 2]
    assert_round_trips(parse(IR3))


def test_before_ir_4_a_new_constant_is_listed_as_an_input():
    model = onnxpass.load(parse(IR3))
    b = Builder(model)
    b.output(b.Mul(model.value("y"), 3), "z")
    proto = model.to_proto()
    assert proto.ir_version == 3
    assert run_proto(proto, {"x": np.float32([1, 1])})[1].tolist() == [6, 9]


def test_unsorted_nodes_are_sorted_with_what_dead_nodes_of_bodies_capture():
    proto = parse(
        """g (float[1] x, bool c) => (float[1] y) {
        y = If(c) <then_branch = a () => (float[1] p) { dead = Abs(late)  p = Neg(mid) },
                   else_branch = b () => (float[1] q) { q = Abs(x) }>
        mid = Relu(first)  first = Exp(x)  late = Tanh(x) }"""
    )
    lowered = onnxpass.load(proto).to_proto()
    assert [node.op_type for node in lowered.graph.node] == ["Tanh", "Exp", "Relu", "If"]


def test_loading_leaves_the_proto_alone_and_does_not_follow_it():
    proto = parse(IR3)
    model = onnxpass.load(proto)
    proto.graph.initializer[0].float_data[0] = 9
    assert model.value("w").array.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Neg(nope)", "Neg 'y' reads 'nope', which nothing defines"),
        ("y = Neg(x)  y = Abs(x)", "two tensors are named 'y'"),
        ("a = Neg(y)  y = Abs(a)", "cycle: .*Abs 'y'"),
        ("a = Neg(x)", "nothing defines the output 'y'"),
    ],
)
def test_a_graph_that_cannot_be_lifted_is_named(body, message):
    with pytest.raises(InvalidModelError, match=message):
        onnxpass.load(parse(f"g (float[1] x) => (float[1] y) {{ {body} }}"))


def test_a_function_that_calls_itself_is_refused():
    text = """<ir_version: 8, opset_import: ["" : 17, "l" : 1]>
    g (float[1] x) => (float[1] y) { y = l.F(x) }
    <domain: "l", opset_import: ["l" : 1]> F (a) => (b) { b = l.F(a) }"""
    with pytest.raises(InvalidModelError, match="'F' calls itself"):
        onnxpass.load(parse(text))


def test_a_fault_that_the_input_had_is_a_warning():
    stale = parse("g (float[3] x) => (float[3] y) <float[1] t> { t = Neg(x)  y = Abs(t) }")
    with pytest.warns(OnnxpassWarning, match="loaded with a fault"):
        assert_round_trips(stale)


def test_a_long_chain_needs_no_recursion():
    model = onnxpass.Model()
    b = Builder(model)
    value = b.input("x", "float32", ["n"])
    for _ in range(3000):
        value = b.Relu(value)
    b.output(value, "y")
    proto = model.to_proto()
    proto.graph.node.reverse()
    assert str(onnxpass.load(proto).value("y").type) == "float32[n]"
