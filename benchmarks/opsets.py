"""Convert each of onnx's node tests to every opset, and list what is wrong or left.

    python benchmarks/opsets.py [--every N] [--opsets 9 13] [--match TEXT]

onnxruntime judges, on the test's own inputs. Each test is converted twice: as it is, and with its
small inputs but the first made constants, as real models have their axes, pads and scales.
"""

import argparse
import re
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx

import onnxpass
from onnxpass_passes.legalize.opsets.convert import is_runnable

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from node_cases import run_proto, runnable_cases, same

OLDEST = 9
SETTING_ELEMENTS = 16


def with_constant_settings(case):
    """The case with its small inputs as initializers, or None if it has none."""
    model, feeds = onnx.ModelProto(), dict(case.feeds)
    model.CopyFrom(case.model)
    for info in list(model.graph.input[1:]):
        array = feeds.get(info.name)
        if isinstance(array, np.ndarray) and array.size <= SETTING_ELEMENTS:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, info.name))
            model.graph.input.remove(info)
            del feeds[info.name]
    model.ir_version = max(model.ir_version, 4)
    if len(feeds) == len(case.feeds):
        return None
    try:
        return case._replace(model=model, feeds=feeds, outputs=run_proto(model, feeds))
    except Exception:  # onnx's inference fails on some constants that it never saw as inputs.
        return None


def outcome(case, version):
    """Whether the result is "right", "refused" or "WRONG", with the reason."""
    model = onnxpass.load(case.model)
    try:
        onnxpass.run(model, f"convert_opset(version={version})", verify=False)
    except onnxpass.PassError as error:
        is_crash = error.__cause__ is not None
        return "WRONG" if is_crash else "refused", str(error)
    try:
        proto = model.to_proto()
        outputs = run_proto(proto, case.feeds)
    except Exception as error:  # onnxruntime's errors share no narrower base.
        return "WRONG", str(error)
    # Sums are taken in another order, which shows in float16 and near zero.
    is_half = any(getattr(array, "dtype", None) == np.float16 for array in case.feeds.values())
    is_same = same(case.outputs, outputs, *((1e-2, 2e-3) if is_half else (1e-3, 1e-5)))
    return ("right", "") if is_same else ("WRONG", "other values")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="take only every Nth test")
    parser.add_argument("--opsets", type=int, nargs="+", help="by default, all from 9 on")
    parser.add_argument("--match", default="", help="take only the tests that this matches")
    args = parser.parse_args()
    known = range(OLDEST, onnx.defs.onnx_opset_version() + 1)
    versions = args.opsets or list(filter(is_runnable, known))
    # An expanded test is another test with its op's body inlined, which converting does as well.
    cases = [
        c for c in runnable_cases() if re.search(args.match, c.name) and "_expanded" not in c.name
    ]
    counts, left = defaultdict(Counter), defaultdict(lambda: defaultdict(set))
    for plain in cases[:: args.every]:
        source = onnxpass.load(plain.model).opset
        forms = {"as they are": plain, "with constants": with_constant_settings(plain)}
        for version in (version for version in versions if source not in (0, version)):
            for form, case in forms.items():
                if case is not None:  # Otherwise the outcome before it counts again.
                    status, reason = outcome(case, version)
                counts[form][status] += 1
                if status == "WRONG":
                    print(f"WRONG {plain.name} {form} to {version}: {reason[:200]}", flush=True)
                elif status == "refused" and form == "with constants":
                    found = re.match(r"cannot convert (\w+) .* to opset \d+: (.{,90})", reason)
                    left[found[1]][re.sub(r"'[^']+' is", "it is", found[2])].add(version)
    for op_type, reasons in sorted(left.items()):
        for reason, refused in reasons.items():
            print(f"{op_type}, to {min(refused)}-{max(refused)}: {reason}")
    for form, count in counts.items():
        print(
            f"{len(cases[:: args.every])} tests {form}: {count.total()} conversions, {dict(count)}"
        )
    return any(count["WRONG"] for count in counts.values())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(main())
