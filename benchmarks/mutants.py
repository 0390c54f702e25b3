"""How sharp is verification? Plant one fault at a time, and count those that it calls verified.

A fault is another op, swapped operands, or one row of a weight that is 5% off. It counts if, on the
feeds0.npz beside the model, an output, or one index along one of its short axes, moves by more than
1% of its own norm. Without that file, the inputs are uniform noise. Verification gets no feeds.
"""

import argparse
import itertools
import random
import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import onnxpass
from onnxpass import Builder, Pass, Runner, Runtime, remove_if_unused

OTHER_OP = {
    "Add": "Sub",
    "Sub": "Add",
    "Mul": "Add",
    "Div": "Mul",
    "Relu": "Abs",
    "Sigmoid": "Tanh",
    "Erf": "Tanh",
}
SHORT_AXIS = 128
RUNTIME = Runtime(threads=1)


@dataclass(frozen=True)
class PlantFault(Pass):
    """Make the model wrong in one place."""

    seed: int

    def run(self, model, context):
        rng, kinds = random.Random(self.seed), (*OTHER_OP, "Conv", "Gemm", "MatMul")
        node = rng.choice([n for n in model.walk() if n.is_op(*kinds) and n.output.dtype.is_float])
        b, operands = Builder(node.graph), list(node.inputs)
        if node.op_type in OTHER_OP and not (node.is_op("Sub", "Div") and rng.random() < 0.5):
            wrong = b.op(OTHER_OP[node.op_type], *operands)
        elif node.is_op("Sub", "Div"):
            wrong = b.op(node.op_type, *operands[::-1])
        elif (weight := node.operands[1].constant) is not None:
            array = weight.array.copy()
            array[rng.randrange(len(array))] *= 1.05
            wrong = b.like(node, operands[0], b.constant(array), *operands[2:]).output
        else:
            return
        node.output.replace_uses(wrong)
        remove_if_unused([node.output])


def has_moved(wanted, got):
    if wanted.shape != got.shape:
        return True
    wanted, gap = wanted.astype(float), np.nan_to_num(got - wanted, nan=np.inf)
    short = [axis for axis, size in enumerate(wanted.shape) if size <= SHORT_AXIS]
    for rest in [None, *(tuple(a for a in range(wanted.ndim) if a != axis) for axis in short)]:
        size, change = (np.sqrt(np.mean(np.square(side), axis=rest)) for side in (wanted, gap))
        if np.any(change > 0.01 * size + 1e-4):
            return True
    return False


def feeds_for(path, model):
    if (stored := path.with_name("feeds0.npz")).exists():
        return dict(np.load(stored))
    made, rng = Runner(model).generator.generate(), np.random.default_rng(0)
    return {name: rng.random(array.shape).astype(array.dtype) for name, array in made.items()}


def verdicts(path, first_seed):
    """The seed and the verdict of one counted fault after another."""
    model = onnxpass.load(path)
    feeds = feeds_for(path, model)
    wanted, original = Runner(model, RUNTIME).run(feeds), model.checkpoint()
    for seed in itertools.count(first_seed):
        original.rollback()
        onnxpass.run(model, PlantFault(seed), verify=False)
        try:
            got = Runner(model, RUNTIME).run(feeds)
        except onnxpass.RunError:  # A model that no longer runs is no test of sharpness.
            continue
        if any(has_moved(wanted[name], got[name]) for name in wanted):
            original.rollback()
            try:
                yield seed, onnxpass.run(model, PlantFault(seed), threads=1).verdict.status
            except onnxpass.VerificationError:
                yield seed, "failed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=50, help="counted faults for each model")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    total = Counter()
    for path in args.models:
        found = dict(itertools.islice(verdicts(path, args.seed), args.count))
        others = {seed: status for seed, status in found.items() if status != "failed"}
        print(path, dict(Counter(found.values())), others or "", flush=True)
        total.update(found.values())
    print(f"{total['verified']} of {total.total()} faults were called verified")
    return int(total["verified"] > 0)


if __name__ == "__main__":
    sys.exit(main())
