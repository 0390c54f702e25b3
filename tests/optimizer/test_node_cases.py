"""onnx's node test cases, through `optimize` without verification."""

import warnings

import numpy as np
import onnx

import onnxpass
from node_cases import run_proto, runnable_cases, same
from old_versions import IS_OLD


def with_constant_inputs(case):
    """The model with each tensor input stored, and the feeds that remain."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.ir_version = max(model.ir_version, 4)
    stored = [
        i.name
        for i in model.graph.input
        if i.type.HasField("tensor_type") and isinstance(case.feeds.get(i.name), np.ndarray)
    ]
    kept = [info for info in case.model.graph.input if info.name not in stored]
    del model.graph.input[:]
    model.graph.input.extend(kept)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(case.feeds[name], name) for name in stored
    )
    return model, {name: data for name, data in case.feeds.items() if name not in stored}


def optimized(case, model, feeds, faults):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", ".*left out")
            result = onnxpass.optimize(model, verify=False)
        if not same(case.outputs, run_proto(result, feeds), atol=1e-7):
            faults[case.name] = "wrong result"
        return result
    except Exception as error:
        faults[case.name] = repr(error)[:200]
        return model


def test_none_goes_wrong_and_most_fold_completely():
    cases, faults, folded = runnable_cases(), {}, 0
    for case in cases:
        optimized(case, case.model, case.feeds, faults)
        result = optimized(case, *with_constant_inputs(case), faults)
        folded += all(node.op_type in ("Constant", "Identity") for node in result.graph.node)
    print(f"{len(cases)} cases, {folded} folded completely")
    assert not faults
    assert len(cases) > (1100 if IS_OLD else 1600)
    assert folded >= 0.94 * len(cases)
