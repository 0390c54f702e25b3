"""The harness of generated tests: a pass is right or refuses, and never crashes.

Plain onnxruntime is the judge, so that no fault of ours can hide another. ONNXPASS_GRAPHS sets how
many seeds each test tries, and ONNXPASS_FIRST_SEED where it starts.
"""

import os
import warnings
from collections import Counter

import numpy as np
import onnxruntime as ort

import onnxpass


def check_seeds(check, count, *, least_right=0.3):
    """Call `check(seed)` for each seed, and fail with the list of those for which it raises.

    `check` returns "right", "refused", "unchanged" or "skipped". A test that judges too few
    results proves nothing, so the share `least_right` of the seeds must be "right".
    """
    first = int(os.environ.get("ONNXPASS_FIRST_SEED", "0"))
    count = int(os.environ.get("ONNXPASS_GRAPHS", count))
    outcomes, faults = Counter(), {}
    for seed in range(first, first + count):
        try:
            outcomes[check(seed)] += 1
        except Exception as error:
            faults[seed] = error
    print(f"seeds {first} to {first + count - 1}: {dict(outcomes)}, {len(faults)} faults")
    if faults:
        lines = [f"seed {seed}: {error!r:.300}" for seed, error in faults.items()]
        raise AssertionError("\n".join(lines)) from next(iter(faults.values()))
    assert outcomes["right"] >= int(least_right * count), outcomes


def right_or_refused(before, pipeline, feeds, *, new_feeds=None, **tolerances):
    """Apply `pipeline` to a ModelProto, and compare the two on those `feeds` that it accepts.

    `new_feeds` maps the old model's feeds to the new one's. Returns what `check_seeds` counts.
    """
    runs = accepted_runs(before, feeds)
    if not runs:
        return "skipped"
    after = transformed(before, pipeline)
    if after is None:
        return "refused"
    run = session(after)
    for given, expected in runs:
        assert_close(expected, run(new_feeds(given) if new_feeds else given), **tolerances)
    return "right" if after.graph != before.graph else "unchanged"


def transformed(proto, pipeline):
    """What `pipeline` makes of a ModelProto without verification, or None if it refuses.

    A crash inside a pass or a rule, and an invalid result, are not refusals: they raise.
    """
    model = onnxpass.load(proto)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".*was left out")
        try:
            onnxpass.run(model, pipeline, verify=False)
        except (onnxpass.UsageError, onnxpass.PassError) as error:
            if error.__cause__ and not isinstance(error.__cause__, onnxpass.OnnxpassError):
                raise
            if hasattr(error, "rule"):
                raise
            return None
        return model.to_proto()


def session(proto):
    """A function from feeds to the list of outputs, with onnxruntime's optimizations off."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    loaded = ort.InferenceSession(proto.SerializeToString(), options)
    return lambda feeds: loaded.run(None, feeds)


def accepted_runs(proto, feeds):
    """Each of `feeds` that onnxruntime runs the model on, with its outputs."""
    runs = []
    try:
        run = session(proto)
    except Exception:  # onnxruntime's errors share no other base class.
        return runs
    for given in feeds:
        try:
            runs.append((given, run(given)))
        except Exception:
            continue
    return runs


def assert_close(expected, actual, *, rtol=1e-3, atol=1e-5):
    """Outputs have the same types and shapes. Floats are close, and all else is equal.

    `atol` is a share of the largest finite number in each output, or of 1 if that is more.
    """
    for wanted, got in zip(expected, actual, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(got, wanted)
            continue
        coarse = 8 * float(np.finfo(wanted.dtype).eps)
        scale = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1))
        np.testing.assert_allclose(got, wanted, max(rtol, coarse), max(atol, coarse) * scale)
