"""Small models in `cases/`, each a trap that an optimizer can fall into.

A case's comments may hold `feeds: JSON` (one run: a shape or a value by input), `expect: random`,
and `max-bytes: N`.
"""

import itertools
import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxpass
from node_cases import run_proto, same

CASES = sorted((Path(__file__).parents[1] / "cases").glob("*.onnxtxt"))


def tensor_type(kind):
    field = kind.WhichOneof("value")
    return (
        kind.tensor_type if field == "tensor_type" else tensor_type(getattr(kind, field).elem_type)
    )


def make_feeds(model, spec, seed):
    rng, feeds = np.random.default_rng(seed), {}
    stored = {tensor.name for tensor in model.graph.initializer} - spec.keys()
    for info in (info for info in model.graph.input if info.name not in stored):
        kind, entry = tensor_type(info.type), spec.get(info.name, {})
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        if "value" not in entry:
            sizes = [
                d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else 2
                for d in kind.shape.dim
            ]
            data = rng.standard_normal(entry.get("shape", sizes))
            feeds[info.name] = np.asarray(
                data if dtype.kind == "f" else data > 0 if dtype.kind == "b" else np.abs(4 * data),
                dtype,
            )
        elif info.type.HasField("sequence_type"):
            feeds[info.name] = [np.array(item, dtype) for item in entry["value"]]
        else:
            feeds[info.name] = None if entry["value"] is None else np.array(entry["value"], dtype)
    return feeds


def interface(model):
    weights = {tensor.name for tensor in model.graph.initializer} if model.ir_version < 4 else ()
    return [info for info in model.graph.input if info.name not in weights], [
        info.name for info in model.graph.output
    ]


@pytest.mark.filterwarnings("ignore:the model was loaded with a fault")
@pytest.mark.filterwarnings("error:.*left out")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_optimize_keeps_the_meaning(path):
    text = path.read_text(encoding="utf-8")
    specs, expects, limits = (
        re.findall(rf"^# {key}: (.+)$", text, re.M) for key in ("feeds", "expect", "max-bytes")
    )
    before = onnx.parser.parse_model(text)
    after = onnxpass.optimize(before, verify=False)
    assert interface(after) == interface(before)
    assert all(after.ByteSize() <= int(limit) for limit in limits)
    for seed, spec in enumerate(specs or ["{}"]):
        feeds = make_feeds(before, json.loads(spec), seed)
        wanted, got = run_proto(before, feeds), run_proto(after, feeds)
        if expects:
            assert [a.shape for a in got] == [a.shape for a in wanted]
            assert not any(itertools.starmap(np.array_equal, itertools.combinations(got, 2)))
            assert {
                "Bernoulli",
                "Dropout",
                "RandomNormal",
                "RandomNormalLike",
                "RandomUniform",
                "RandomUniformLike",
            } & {node.op_type for node in after.graph.node}
        else:
            is_half = any(getattr(item, "dtype", None) == np.float16 for item in wanted)
            assert same(wanted, got, *((1e-2, 1e-2) if is_half else (1e-4, 1e-5)))
