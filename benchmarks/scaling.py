"""Check that each command's CPU time grows about as the graph does: scaling.py [SIZE [WORD...]].

Each runs in this process on a deep, a wide and a many-output graph of SIZE nodes, and of ten times
that. The exit status is 1 if one takes over 25 times as long. WORDs choose among the commands.
"""

import contextlib
import gc
import io
import sys
import tempfile
import time

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxpass.cli import main as onnxpass

MOST_GROWTH = 25
_NOISE_SECONDS = 0.02

# Each graph has the input x, the inner tensors t0, t1..., and outputs whose names start with y.
INSPECTING = [
    "info IN",
    "print IN",
    "check IN",
    "diff IN IN --no-values",
    "diff IN OTHER --no-values",
]
TRANSFORMING = [
    "optimize IN",
    "optimize IN --report report.html",
    "infer-shapes IN",
    "convert-opset IN --version 21",
    "convert-opset IN --version 11",
    "insert-casts IN",
    "rename IN --names y*=z*",
    "retype IN --types y*=float16",
    "add-axis IN --axes y*=0",
    "transpose-io IN --perms y*=1,0",
    "add-outputs IN --tensors t*",
    "prune-outputs IN --keep y*",
    "reorder IN --outputs y0",
    "cut IN --outputs t1*",
    "insert IN --tensor x --expression x*2",
    "append IN --outputs p=y0*2 --keep",
    "remove-nodes IN --op-types Tanh",
    "replace IN --op-types Tanh --expression Relu(x)",
    "set-shape IN --shapes x=2,8",
    "unfreeze IN --axes 0=batch",
    "pad-dynamic IN --axes 0=batch",
    "merge IN OTHER --connect y0=x",
]


def deep(size):
    names = ["x", *(f"t{i}" for i in range(size))]
    nodes = [layer(i, names[i], names[i + 1]) for i in range(size)]
    return [*nodes, helper.make_node("Neg", names[-1:], ["y0"])], ["y0"]


def wide(size):
    nodes = [layer(i, "x", f"t{i}") for i in range(size)]
    return [*nodes, helper.make_node("Sum", [f"t{i}" for i in range(size)], ["y0"])], ["y0"]


def many_outputs(size):
    nodes = [layer(i, "x", f"t{i}") for i in range(size // 2)]
    nodes += (helper.make_node("Neg", [f"t{i}"], [f"y{i}"]) for i in range(size // 2))
    return nodes, [f"y{i}" for i in range(size // 2)]


def layer(index, source, result):
    if index % 2:
        return helper.make_node("Tanh", [source], [result])
    return helper.make_node("Add", [source, f"w{index}"], [result])


def save(shape, size, path, output_prefix="y", seed=0):
    nodes, outputs = shape(size)
    for node in nodes:
        node.output[0] = node.output[0].replace("y", output_prefix)
    random = np.random.default_rng(seed)
    names = [name for node in nodes for name in node.input if name.startswith("w")]
    weights = [numpy_helper.from_array(random.random(8, np.float32), name) for name in names]
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [4, 8]) for name in side]
        for side in (["x"], [name.replace("y", output_prefix) for name in outputs])
    )
    graph = helper.make_graph(nodes, "g", inputs, outputs, weights)
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path)


def cpu_seconds(command, size):
    words = command.replace("IN", f"{size}.onnx").replace("OTHER", f"other{size}.onnx").split()
    if command in TRANSFORMING:
        words += ["-o", "out.onnx", "--no-verify"]
    gc.collect()
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        start = time.process_time()
        onnxpass(words)
        seconds = time.process_time() - start
    return seconds, err.getvalue().partition("error: ")[2][:60].strip()


def main(size="1000", *chosen):
    small, large, is_linear = int(size), 10 * int(size), True
    gc.disable()  # As in the command line's own process.
    print(f"| Command | Graph | CPU s at {small} | At {large} | Growth | |\n{'| --- ' * 6}|")
    for shape in deep, wide, many_outputs:
        for count in 20, small, large:
            save(shape, count, f"{count}.onnx")
            save(shape, count, f"other{count}.onnx", "z", seed=1)
        for command in [*INSPECTING, *TRANSFORMING]:
            if not chosen or any(word in command for word in chosen):
                cpu_seconds(command, 20)  # Imports stay out of the measurement.
                (before, _), (after, error) = (cpu_seconds(command, n) for n in (small, large))
                growth = after / max(before, _NOISE_SECONDS)
                is_linear &= growth <= MOST_GROWTH
                figures = f"{before:.2f} | {after:.2f} | {growth:.0f}"
                print(f"| {command} | {shape.__name__} | {figures} | {error} |", flush=True)
    return 0 if is_linear else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        status = main(*sys.argv[1:])
    sys.exit(status)
