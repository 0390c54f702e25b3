"""Optimizing for a target, in a runtime whose faults the tests choose."""

import json
from pathlib import Path

import numpy as np
import pytest

import onnxpass
from installed_plugin import installed
from onnxpass import FileError, OnnxpassWarning, PassError, Runner, Runtime, Target, UsageError
from onnxpass.cli import main
from onnxpass.testing import parse_model

PROFILE = Path(__file__).parents[2] / "examples" / "profiles" / "small-npu.toml"
PLUGIN = '''
import dataclasses, os, time
import onnx
from onnxpass.runtime.backends import onnxruntime

class Quirky:
    """onnxruntime, but it crashes on Softsign, takes Sin for Cos, fuses Exp and Neg wrongly, has
    no dynamic shapes for Floor, and is slow at Gemm."""

    def load(self, path, settings):
        model = onnx.load(path)
        graph = model.graph
        makers = {name: node for node in graph.node for name in node.output}
        sizes = [dim for value in graph.input for dim in value.type.tensor_type.shape.dim]
        for node in graph.node:
            if node.op_type == "Softsign":
                os._exit(9)
            if node.op_type == "Sin":
                node.op_type = "Cos"
            if node.op_type == "Neg" and getattr(makers.get(node.input[0]), "op_type", "") == "Exp":
                node.op_type = "Identity"
            if node.op_type == "Floor" and not all(dim.dim_value for dim in sizes):
                raise ValueError("no dynamic Floor")
        session = onnxruntime.load(model.SerializeToString(), settings.reference)
        if any(node.op_type == "Gemm" for node in graph.node):
            run = session.run
            session.run = lambda feeds: (sum(range(100_000)), run(feeds))[1]
        return session

def target():
    from onnxpass import Target
    return Target("quirky", backend="quirky")

def absent():
    from onnxpass import Target
    objections = lambda node: "it has no Softsign" if node.is_op("Softsign") else None
    return Target("absent", objections=objections, backend="absent")
'''
ENTRY_POINTS = """
[onnxpass.backends]
quirky = quirky:Quirky
absent = no_such_runtime
[onnxpass.targets]
quirky = quirky:target
absent = quirky:absent
broken = quirky:time
"""


@pytest.fixture(scope="module", autouse=True)
def _plugin(tmp_path_factory):
    with installed(tmp_path_factory.mktemp("site"), "quirky", PLUGIN, ENTRY_POINTS):
        yield


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def chain(*op_types, shape="2, 4"):
    names = ["x", *(f"v{index}" for index in range(1, len(op_types))), "y"]
    nodes = (f"[n{i}] {names[i + 1]} = {op}({names[i]})" for i, op in enumerate(op_types))
    return parse_model(f"g (float[{shape}] x) => (float[{shape}] y) {{ {' '.join(nodes)} }}")


def optimized(model, options="", target="quirky", **settings):
    return onnxpass.run(model, f"optimize(target={json.dumps(str(target))}, {options})", **settings)


def test_all_nodes_like_one_that_crashes_are_decomposed():
    model = chain("Tanh", "Softsign", "Erf", "Softsign")
    result = optimized(model, require_verified=True)
    assert "Softsign" not in model.op_counts()
    assert [note for note in result.notes if "failed at" in note] == [
        "quirky failed at Softsign 'n1' (result 'v2'), now rewritten"
    ]
    assert "quirky" in str(result.verdict)


def test_nodes_that_are_fused_wrongly_are_kept_apart():
    model = chain("Tanh", "Exp", "Neg", "Erf")
    optimized(model, require_verified=True)
    feeds = {"x": np.ones((2, 4), np.float32)}
    assert Runner(model, Runtime(backend="quirky")).run(feeds)["y"].max() < 0


def test_a_node_that_departs_is_named_and_saved_alone():
    model = chain("Tanh", "Exp", "Sin", "Erf", "Sin")
    before = model.to_proto()
    with pytest.raises(PassError, match=r"quirky departs from onnxruntime at Sin 'n2'.*bug\.npz"):
        optimized(model, 'reproducer="bug.onnx"')
    assert model.to_proto() == before
    bug, feeds = onnxpass.load("bug.onnx"), dict(np.load("bug.npz"))
    assert set(bug.op_counts()) - {"Identity"} == {"Sin"}
    here, there = (Runner(bug, Runtime(backend=b)).run(feeds) for b in ("onnxruntime", "quirky"))
    assert not np.allclose(here["out0"], there["out0"], atol=0.01)


def test_the_users_tolerance_counts():
    assert optimized(chain("Sin"), rtol=10).verdict.status == "verified"


def test_it_says_when_only_fixed_shapes_would_work():
    model, feeds = chain("Exp", "Floor", shape="N, 4"), {"x": np.ones((3, 4), np.float32)}
    with pytest.raises(PassError, match=r"fails at Floor 'n1'.*no dynamic Floor.*--static"):
        optimized(model, feeds=feeds)
    with pytest.raises(UsageError, match="--feeds"):
        optimized(model, "static=True")
    optimized(model, "static=True", feeds=feeds, require_verified=True)
    assert model.graph.inputs[0].shape == (3, 4)


def test_a_fusion_that_is_slower_there_is_left_out():
    text = """g (float[2, 2] x) => (float[2, 2] y) <float[2, 2] w = {1, 2, 3, 4}, float[2] c = {1, 2}> {
        h = MatMul(x, w)  same = Identity(h)  y = Add(same, c) }"""
    plain, model = parse_model(text), parse_model(text)
    onnxpass.run(plain, "optimize")
    optimized(model)
    assert "Gemm" in plain.op_counts()
    assert "Gemm" not in model.op_counts()


def test_without_the_runtime_the_rewrites_still_apply():
    model = chain("Softsign")
    with pytest.warns(OnnxpassWarning, match="not installed"):
        result = optimized(model, target="absent")
    assert "Softsign" not in model.op_counts()
    assert "in onnxruntime only" in str(result.verdict)


@pytest.mark.filterwarnings("ignore:onnxruntime gives nothing")
def test_a_model_that_onnxruntime_cannot_run_must_still_load_in_the_target():
    text = '<ir_version: 8, opset_import: ["": 18, "a": 1]> g (float[1] x) => (float[1] y) { y = a.B(x) }'
    with pytest.raises(PassError, match="cannot load"):
        optimized(parse_model(text))


def test_a_provider_may_be_a_backend_and_the_cpu_is_the_reference():
    assert onnxpass.run(chain("Identity", "Exp"), "optimize", provider="quirky").verdict.error == 0
    with pytest.raises(onnxpass.VerificationError):
        onnxpass.run(chain("Identity", "Sin"), "optimize", provider="quirky", require_verified=True)


def test_a_profile_is_met_or_what_is_left_is_named():
    model = chain("Softplus")
    optimized(model, target=PROFILE, require_verified=True)
    assert model.opset == 13
    assert "Softplus" not in model.op_counts()
    with pytest.raises(PassError, match="--static"):
        optimized(chain("Relu", shape="N"), target=PROFILE)
    with pytest.raises(PassError, match="NonZero"):
        optimized(
            parse_model("g (float[4] x) => (int64[1, N] y) { y = NonZero(x) }"), target=PROFILE
        )
    with pytest.raises(UsageError, match="does not read opset 17"):
        optimized(chain("Relu"), "opset=17", target=PROFILE)


def test_check_lists_what_a_target_refuses_and_whether_it_can_be_rewritten(capsys):
    text = "g (float[N] x) => (int64[1, M] y) { [soft] s = Softplus(x)  [where] y = NonZero(s) }"
    onnxpass.save(parse_model(text), "m.onnx")
    assert main(["check", "m.onnx", "--target", str(PROFILE), "--json"]) == 1
    faults = {f["where"]: f["fix"] for f in json.loads(capsys.readouterr().out)["faults"]}
    assert set(faults) == {"the model", "input 'x'", "Softplus 'soft'", "NonZero 'where'"}
    assert "can be rewritten" in faults["Softplus 'soft'"]
    assert "No rewrite" in faults["NonZero 'where'"]
    assert main(["check", "m.onnx", "--target", "quirky"]) == 0


@pytest.mark.parametrize(
    ("line", "text", "reason"),
    [
        ('allowed_ops = ["Relu"]', "g (float[2] x) => (float[2] y) { y = Neg(x) }", "the op Neg"),
        ('dtypes = ["float32"]', "g (int64[2] x) => (int64[2] y) { y = Neg(x) }", "dtype int64"),
        ('dtypes = ["float32"]', "g (float[2] x) => (float[1, 2] y) <int64[2] s = {1, 2}> { y = Reshape(x, s) }", None),
        ("max_rank = 1", "g (float[2, 2] x) => (float[2, 2] y) { y = Neg(x) }", "2 axes"),
        ("fixed_shapes = true", "g (float[2] x) => (int64[1, N] y) { y = NonZero(x) }", "not fixed"),
        ("fixed_shapes = true", "g (float[N] x) => (float[N] y) { y = Neg(x) }", None),
        (
            "control_flow = false",
            "g (bool c, float x) => (float y) { y = If<then_branch = a () => (float p) { p = Neg(x) }, else_branch = b () => (float q) { q = Abs(x) }>(c) }",
            "control flow",
        ),
    ],
)  # fmt: skip
def test_each_limit_of_a_profile(line, text, reason):
    Path("p.toml").write_text(line)
    found = Target.find("p.toml").objections(parse_model(text).graph.nodes[-1])
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("version = 2", "reads 1"),
        ('version = "1"', "must be a positive number"),
        ("max_rnak = 2", "Did you mean 'max_rank'"),
        ('max_rank = "5"', "must be a positive number"),
        ('forbidden_ops = ["Nonzero"]', "Did you mean 'NonZero'"),
        ('dtypes = ["float33"]', "not a dtype"),
        ("min_opset = 13\nmax_opset = 11", "above"),
        ("max_rank = ", "in the profile p.toml"),
    ],
)
def test_a_mistake_in_a_profile_is_named(text, message):
    Path("p.toml").write_text(text)
    with pytest.raises(FileError, match=message):
        Target.find("p.toml")


@pytest.mark.parametrize(
    ("target", "message"),
    [("onnxruntim", "Did you mean 'onnxruntime'"), ("broken", "not a Target"), ("no.toml", "cannot read")],
)  # fmt: skip
def test_a_target_that_is_not_there(target, message):
    with pytest.raises(UsageError, match=message):
        optimized(chain("Relu"), target=target)
